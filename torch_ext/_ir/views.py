"""Reads and writes a strided view of a value, as slices where it can and element by element where not."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_ext._base.errors import UnsupportedError
from torch_ext._ir.array import Array, Stretch, check, constant, emit, iota, zeros
from torch_ext._ir.strides import Box, Geometry, find_box
from torch_ext._ir.symbolic import are_same


class Pick(NamedTuple):
    """A dimension that was indexed by a recorded value: the view moves by `position * stride`."""

    position: Array
    size: int
    stride: int


def _with_picks(view: Geometry, picks: Sequence[Pick]) -> Geometry:
    sizes, strides = tuple(pick.size for pick in picks), tuple(pick.stride for pick in picks)
    return Geometry(view.sizes + sizes, view.strides + strides, view.offset)


def inverse(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


def _starts(box: Box, picks: Sequence[Pick]) -> list[Array]:
    starts = [constant(start, torch.int64) for start in box.starts]
    for pick, axis in zip(picks, box.picked_axes, strict=True):
        moved = pick.position if box.steps[axis] == 1 else pick.position * box.steps[axis]
        starts[axis] = moved if are_same(box.starts[axis], 0) else moved + starts[axis]
    return starts


def _element_indices(base: Geometry, view: Geometry, picks: Sequence[Pick]) -> list[Array]:
    """Returns for each element of the view, its index along each dimension of the base."""
    reach = _with_picks(view, picks).span
    is_gapless = base.span == math.prod(base.sizes[dim] for dim in base.moving_dims())
    if view.offset < base.offset or view.offset + reach > base.offset + base.span:
        raise UnsupportedError.at("A strided view reaches outside the tensor that it was made from")
    address = constant(view.offset - base.offset, torch.int64).expand(view.sizes)
    for dim in view.moving_dims():
        address = address + iota(view.sizes, dim) * view.strides[dim]
    for pick in picks:
        address = address + pick.position * pick.stride
    indices = [zeros(view.sizes, torch.int64)] * len(base.sizes)
    inside = None
    for dim in base.moving_dims():
        indices[dim], address = address / base.strides[dim], address.rem(base.strides[dim])
        inside = indices[dim] < base.sizes[dim] if inside is None else inside & (indices[dim] < base.sizes[dim])
    if inside is not None and not is_gapless:
        check(
            inside & address.eq(0), UnsupportedError, "A strided view reaches outside the tensor that it was made from"
        )
    return indices


def read_view(value: Array, base: Geometry, view: Geometry, picks: Sequence[Pick]) -> Array:
    """Returns the elements at `view`, of a storage whose elements at `base` are `value`."""
    if are_same(view, base) and not picks:
        return value
    if 0 in view.sizes or 0 in base.sizes:
        return zeros(view.sizes, value.dtype)
    box = find_box(base, _with_picks(view, picks), len(picks))
    if box is None:
        if not base.sizes:
            return read_view(value.reshape([1]), Geometry((1,), (1,), base.offset), view, picks)
        return emit("gather", [value, *_element_indices(base, view, picks)], dims=range(value.ndim))
    part = value.transpose(box.order).reshape(box.shape)
    if picks:
        spans = [(count - 1) * step + 1 for count, step in zip(box.counts, box.steps, strict=True)]
        part = emit("dynamic_slice", [part, *_starts(box, picks)], shape=spans)
    part = part.slice([0] * part.ndim if picks else box.starts, box.counts, box.steps)
    part = part.reshape([view.sizes[dim] for dim in box.view_dims]).transpose(inverse(box.view_dims))
    return part.broadcast(view.sizes, sorted(box.view_dims)) if view.repeats else part.reshape(view.sizes)


def write_view(value: Array, base: Geometry, view: Geometry, picks: Sequence[Pick], update: Array) -> Array:
    """Returns `value`, after the elements at `view` have become `update`."""
    if are_same(view, base) and not picks:
        return update
    if 0 in view.sizes or 0 in base.sizes:
        return value
    box = find_box(base, _with_picks(view, picks), len(picks))
    if box is None:
        return emit("scatter", [value, update, *_element_indices(base, view, picks)], dims=range(value.ndim))
    part = _in_order_of(box, update).reshape(box.counts)
    if not are_same(box.counts, box.shape):
        whole = value.transpose(box.order).reshape(box.shape)
        part = emit("update_slice", [whole, part, *_starts(box, picks)], steps=box.steps)
    return _as_base(base, box, part)


def _in_order_of(box: Box, update: Array) -> Array:
    moving = sorted(box.view_dims)
    part = update.reshape([update.shape[dim] for dim in moving])
    return part.transpose([moving.index(dim) for dim in box.view_dims])


def _as_base(base: Geometry, box: Box, whole: Array) -> Array:
    return whole.reshape([base.sizes[dim] for dim in box.order]).transpose(inverse(box.order))


def _update_window(whole: Array, part: Array, starts: list[Array], steps: list[int], along: Sequence[Stretch]) -> Array:
    for stretch in along:
        moved = stretch.start if steps[stretch.dim] == 1 else stretch.start * steps[stretch.dim]
        starts[stretch.dim] = starts[stretch.dim] + moved
        steps[stretch.dim] *= stretch.step
    lengths = [stretch.length for stretch in along]
    return emit("update_window", [whole, part, *starts, *lengths], dims=[stretch.dim for stretch in along], steps=steps)


def write_window(
    value: Array, base: Geometry, view: Geometry, picks: Sequence[Pick], stretches: Sequence[Stretch], update: Array
) -> Array:
    """Writes the part of the view that lies in the stretches, as `write_view` does the whole."""
    if update.size == 0:
        return value
    dims = tuple(stretch.dim for stretch in stretches)
    box = find_box(base, _with_picks(view, picks), len(picks), dims)
    if box is None or not set(dims) <= set(box.view_dims):
        starts = [constant(0, torch.int64)] * update.ndim
        whole = _update_window(read_view(value, base, view, picks), update, starts, [1] * update.ndim, stretches)
        return write_view(value, base, view, picks, whole)
    along = [stretch._replace(dim=box.view_axes[box.view_dims.index(stretch.dim)]) for stretch in stretches]
    counts = list(box.counts)
    for stretch in along:
        counts[stretch.dim] = stretch.bound
    whole, part = value.transpose(box.order).reshape(box.shape), _in_order_of(box, update).reshape(counts)
    return _as_base(base, box, _update_window(whole, part, _starts(box, picks), list(box.steps), along))
