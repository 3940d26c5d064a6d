"""`grid_sample` in three dimensions, and the gradients in two and three. In two it is torch's decomposition."""

import functools
import itertools
from collections.abc import Sequence

import torch

from torch_ext._ir.array import Array, NotLoweredError, apply, iota, where
from torch_ext._ops.chosen_kernels import call_kernel, require_native
from torch_ext._ops.indexing import gather
from torch_ext._ops.table import Rules

rules = Rules()

aten = torch.ops.aten
_LINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2


def _require_grid(rank: int, x: Array, grid: Array) -> None:
    is_shaped = x.ndim == grid.ndim == rank + 2 and (grid.shape[0], grid.shape[-1]) == (x.shape[0], rank)
    if not (is_shaped and x.dtype is grid.dtype and x.dtype.is_floating_point and x.size and grid.size):
        raise NotLoweredError


def _in_elements(unit: Array, size: int, padding: int, aligns_corners: bool) -> Array:
    """Returns the position, in elements, of a coordinate that runs from -1 to 1."""
    place = (unit + 1) / 2 * (size - 1) if aligns_corners else ((unit + 1) * size - 1) / 2
    start, span = (0.0, size - 1) if aligns_corners else (-0.5, size)
    if padding == _REFLECTION and span > 0:
        folded = abs(place - start).rem(2 * span)
        place = folded.min(2 * span - folded) + start
    return place if padding == _ZEROS else place.max(0).min(size - 1)


@rules.lowers("grid_sampler_3d.")
def sample_volume(x: Array, grid: Array, mode: int, padding: int, aligns_corners: bool) -> Array:
    _require_grid(3, x, grid)
    if mode not in (_LINEAR, _NEAREST):
        raise NotLoweredError
    shape, taps = grid.shape[:-1], []
    for axis, size in enumerate(x.shape[2:]):
        place = _in_elements(grid.narrow(4, 2 - axis, 1).reshape(shape).widened(), size, padding, aligns_corners)
        low = apply("floor" if mode == _LINEAR else "round", place)
        pairs = [(low, low + 1 - place), (low + 1, place - low)] if mode == _LINEAR else [(low, low * 0 + 1)]
        taps.append([(at.to(torch.int64), weight, (at >= 0) & (at < size)) for at, weight in pairs])
    terms = []
    for corner in itertools.product(*taps):
        positions, weights, are_inside = zip(*corner, strict=True)
        values = gather(x, [0, 2, 3, 4], [iota(shape, 0), *positions]).widened()
        weight, is_inside = (
            functools.reduce(join, parts).broadcast(values.shape, range(4))
            for join, parts in ((Array.__mul__, weights), (Array.__and__, are_inside))
        )
        terms.append(where(is_inside, values * weight, 0))
    return functools.reduce(Array.__add__, terms).transpose([0, 4, 1, 2, 3]).to(x.dtype)


def _gradients(
    rank: int, gradient: Array, x: Array, grid: Array, mode: int, padding: int, aligns: bool, wanted: Sequence[bool]
) -> tuple[Array, ...]:
    require_native()
    _require_grid(rank, x, grid)
    op = getattr(aten, f"grid_sampler_{rank}d_backward").default
    shapes = [x.shape if wanted[0] else None, grid.shape]
    results = call_kernel(op, [gradient, x, grid, mode, padding, aligns, wanted], shapes)
    return (*[None] * (2 - len(results)), *results)  # type: ignore[arg-type]


for _rank in (2, 3):
    rules.lowers(f"grid_sampler_{_rank}d_backward.")(functools.partial(_gradients, _rank))
