"""Random shapes, grids, tiles and dtypes against the NumPy model."""

import os
from random import Random

import numpy as np
import pytest
import torch
from layout_model import collapsed, model_raw, random_layout, random_shape, random_storage

import torch_ext as tx
from torch_ext import _C
from torch_ext._ir.tiled import Tiled
from torch_ext.layout import Layout, empty, layout_of, raw, stream_layout, to_layout, transfers, view_layout

SEEDS = range(int(os.environ.get("TORCH_EXT_TEST_LAYOUTS", "16")))
DTYPES = [torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool]


def random_tensor(random, shape, dtype):
    """Small integers, whose sums are exact in any order. Its memory may have gaps, or another order."""
    order = random.sample(range(len(shape)), len(shape)) if random.random() < 0.4 else list(range(len(shape)))
    step = random.choice([1, 1, 1, 2])
    memory = torch.randint(0, 2 if dtype is torch.bool else 9, (*(shape[dim] for dim in order), step)).to(dtype)
    return memory[..., -1].permute([order.index(dim) for dim in range(len(shape))])


def assert_stored(stored, x, layout):
    np.testing.assert_array_equal(stored.numpy(), model_raw(x.numpy(), layout), strict=True, err_msg=str(layout))


@pytest.mark.parametrize("seed", SEEDS)
def test_tiling_and_untiling(seed):
    random = Random(seed)
    for _ in range(12):
        shape = random_shape(random)
        x, layout = random_tensor(random, shape, random.choice(DTYPES)), random_layout(random, shape)
        tiled = Tiled.of(x, layout)
        assert_stored(tiled.stored, x, layout)
        assert torch.equal(tiled.tensor, x)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_view_is_its_to_layout(seed):
    random = Random(seed)
    shape = random_shape(random)
    x = random_tensor(random, shape, random.choice(DTYPES))
    first, second = random_layout(random, shape), random_layout(random, shape)
    moved = to_layout(x, first)
    views = [view_layout(x, second), view_layout(moved, second), view_layout(view_layout(moved, Layout()), second)]
    assert_stored(raw(moved), x, first)
    for t in (*views, to_layout(moved, second), to_layout(views[1], second)):
        assert layout_of(t) == second
        assert torch.equal(t.cpu(), x)
        assert_stored(raw(t), x, second)


def consumers(t, other):
    backward = t.flip(list(range(t.ndim)))
    results = [t * other, t.sum(), backward + 1, t.flatten(), (t * t).amax()]
    if t.ndim:
        results += [t.sum(0), t.amax(-1), t @ other.reshape(-1, t.shape[-1])[0], t[..., 1::2] + 1]
        results.append(torch.nn.functional.pad(t, (3, 17)) + 1)
    if t.ndim > 1:
        results += [t.mT + 1, t.mT @ other]
    return results


@pytest.mark.parametrize("seed", SEEDS)
def test_consumers_read_through_the_index_map(seed):
    random = Random(seed)
    shape, dtype = random_shape(random), random.choice([torch.float32, torch.float32, torch.float64, torch.int32])
    x, other = random_tensor(random, shape, dtype), random_tensor(random, shape, dtype)
    layout = random_layout(random, shape)

    def program(x, other):
        t = to_layout(x, layout)
        return raw(t), consumers(t, other)

    stored, results = tx.compile(program)(x, other)
    assert_stored(stored, x, layout)
    torch.testing.assert_close(results, consumers(x, other), rtol=0, atol=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_consumers_of_a_stream(seed):
    random = Random(seed)
    shape, dtype = random_shape(random), random.choice([torch.float32, torch.float32, torch.float64, torch.int32])
    x, other = random_tensor(random, shape, dtype), random_tensor(random, shape, dtype)
    layout = random_layout(random, shape)
    source = random.choice([None, layout, random_layout(random, shape)])
    storage = random_storage(random, shape, dtype, layout, empty)
    multicast = random.choice([None, random.randrange(len(layout.grid))])
    chosen = random.sample(range(len(consumers(x, other))), 3)

    def program(x, other):
        t = stream_layout(to_layout(x, source) if source else x, storage, layout=layout, multicast=multicast)
        results = consumers(t, other)
        return [results[k] for k in chosen]

    expected = consumers(x, other)
    torch.testing.assert_close(tx.compile(program)(x, other), [expected[k] for k in chosen], rtol=0, atol=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_runtime_carries_out_the_list(seed):
    random = Random(seed)
    shape = random_shape(random)
    layout = random_layout(random, shape, pad="zero")
    x = torch.arange(1, 1 + torch.Size(shape).numel(), dtype=torch.int32).reshape(shape)
    source = random.choice([Layout(), layout, random_layout(random, shape, pad="zero")])
    storage = random_storage(random, shape, x.dtype, layout, empty)
    stream = stream_layout(to_layout(x, source), storage, layout=layout)
    listed, memory = transfers(stream), model_raw(x.numpy(), source)

    moved = np.concatenate([memory[t.source // 4 : (t.source + t.nbytes) // 4] for t in listed])
    assert sorted(moved[moved > 0]) == x.flatten().tolist()
    assert all(0 <= t.destination <= storage.nbytes - t.nbytes for t in listed)
    before = _C.layout.transfer_totals()
    assert stream.sum().item() == x.sum().item()
    done = [(after - earlier) % 2**64 for after, earlier in zip(_C.layout.transfer_totals(), before, strict=True)]
    assert done == [len(listed), *(sum(t[field] for t in listed) for field in range(3))]


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_a_stream_that_reduces(seed, backend):
    random = Random(seed)
    shape = random_shape(random)
    x = random_tensor(random, shape, random.choice([torch.float32, torch.int32, torch.float16])) - 9
    layout, how = random_layout(random, shape), random.choice(["sum", "max"])
    axis, storage = random.randrange(len(layout.grid)), random_storage(random, shape, x.dtype, layout, empty)

    def program(x):
        t = stream_layout(to_layout(x, layout), storage, reduce=(how, axis))
        return t, raw(to_layout(x, layout))

    with tx.options(backend=backend):
        result, stored = tx.compile(program)(x)
    assert_stored(stored, x, layout)
    rows = np.moveaxis(collapsed(x.numpy(), layout), axis, 0)
    shard = -(-len(rows) // layout.grid[axis])
    expected = np.stack([getattr(rows[k::shard], how)(0) for k in range(shard)])
    np.testing.assert_array_equal(collapsed(result.numpy(), layout), np.moveaxis(expected, 0, axis))
