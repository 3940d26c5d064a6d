"""A layout in NumPy alone, by padding and reshaping, and random layouts to try it on."""

import math

import numpy as np

from torch_ext.layout import Layout


def pad_value(pad, dtype):
    if pad in ("inf", "neginf") and dtype.kind != "f":
        lowest, highest = (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return highest if pad == "inf" else lowest
    return {"undef": 0, "zero": 0, "one": 1, "inf": np.inf, "neginf": -np.inf}[pad]


def collapsed(array, layout):
    array = array.reshape((1,) * (2 - array.ndim) + array.shape)
    array = array.transpose(layout.permute or range(array.ndim))
    ranges = sorted((begin % array.ndim, end + array.ndim if end < 0 else end) for begin, end in layout.collapse)
    shape = list(array.shape)
    for begin, end in reversed(ranges):
        shape[begin:end] = [math.prod(shape[begin:end])]
    return array.reshape(shape)


def blocks(array, block, counts, fill):
    """In row-major order, each padded to the full size."""
    for position in np.ndindex(*counts):
        part = array[tuple(slice(k * n, (k + 1) * n) for k, n in zip(position, block, strict=True))]
        whole = np.full(block, fill, array.dtype)
        whole[tuple(map(slice, part.shape))] = part
        yield whole


def divided_up(sizes, divisors):
    return [-(-size // divisor) for size, divisor in zip(sizes, divisors, strict=True)]


def model_raw(array, layout):
    fill, array = pad_value(layout.pad, array.dtype), collapsed(array, layout)
    parts = list(blocks(array, divided_up(array.shape, layout.grid), layout.grid, fill))
    for sizes in filter(None, (layout.tile, layout.faces)):
        block = (1,) * (array.ndim - 2) + sizes
        parts = [inner for part in parts for inner in blocks(part, block, divided_up(part.shape, block), fill)]
    return np.concatenate([part.ravel() for part in parts])


def random_shape(random):
    rank = random.choice([0, 1, 2, 2, 2, 3, 3, 4])
    return tuple(random.randint(1, 70 if rank - dim <= 2 and rank < 4 else 5) for dim in range(rank))


def random_layout(random, shape, **fixed):
    rank = max(len(shape), 2)
    collapse = random.choice([((0, -1),), ((0, -1),), (), ((0, rank),), ((1, rank),), ((0, 1), (-2, rank))[rank < 3 :]])
    axes = collapsed(np.empty((1,) * rank), Layout(collapse=collapse)).ndim
    tile = random.choice([None, (32, 32), (16, 16), (8, 16), (3, 5), (1, 4)]) if axes > 1 else None
    faces = tile and random.choice([None, tuple(random.choice([d for d in (1, 4, 8, 16) if n % d == 0]) for n in tile)])
    chosen = {
        "grid": tuple(random.choice([1, 1, 2, 3]) for _ in range(axes)),
        "tile": tile,
        "faces": faces,
        "collapse": collapse,
        "pad": random.choice(["undef", "zero", "one", "inf", "neginf"]),
        "permute": random.choice([None, random.sample(range(rank), rank)]),
    }
    return Layout(**chosen | fixed)


def random_storage(random, shape, dtype, layout, empty):
    """For a stream in this layout."""
    rows, columns = layout.tile or (random.randint(1, 6), random.randint(4, 40))
    sizes = (1,) * (len(shape) - 2) + (rows * random.randint(1, 3), columns * random.randint(1, 3))
    return empty(sizes, dtype, Layout(tile=layout.tile, faces=layout.faces, memory="l1"))
