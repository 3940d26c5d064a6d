"""View ops on tensors whose sizes vary. Each is applied to the frame, and the windows follow their dimensions."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from torch_ext import _torch_private as private
from torch_ext._base.errors import OperandError, UnsupportedError
from torch_ext._ir.array import Array, NotLoweredError, constant, iota, zeros
from torch_ext._ir.strides import Geometry
from torch_ext._ir.views import Pick
from torch_ext._ops.indexing import gather
from torch_ext._ops.promotion import wrap_dim
from torch_ext._ops.table import Rules
from torch_ext._ops.views import geometry_after, position_in
from torch_ext._storage.cells import Recast, View
from torch_ext._tracing.dynamic_tensor import (
    ZERO,
    DynamicTensor,
    Sizes,
    Window,
    as_extent,
    bounds_of,
    over,
    parts_of,
    product,
    same_size,
    sizes_of,
)
from torch_ext._tracing.extent import BEYOND_SIZES, Extent
from torch_ext._tracing.slices import checked_position, slice_of

rules = Rules()

aten = torch.ops.aten


def _moved(frame: View, op: private.OpOverload, *args: Any) -> Any:
    result = geometry_after(op, frame.dtype, frame.geometry, args, ())
    if isinstance(result, list):
        return [frame._replace(geometry=geometry) for geometry, _ in result]
    return frame._replace(geometry=result[0])


@rules.field("dynamic_view_rule", "alias", "detach")
def _alias(op: private.OpOverload, x: torch.Tensor) -> torch.Tensor:
    return over(*parts_of(x))


@rules.field("dynamic_view_rule", "permute", "transpose", "t")
def _permute(op: private.OpOverload, x: torch.Tensor, *args: Any) -> torch.Tensor:
    frame, windows, own = parts_of(x)
    args = tuple(tuple(arg) if isinstance(arg, list) else arg for arg in args)
    # With each dimension's number as its stride, the strides show where the dimensions go.
    marked = frame._replace(geometry=Geometry((2,) * len(windows), tuple(range(len(windows)))))
    return over(_moved(frame, op, *args), [windows[dim] for dim in _moved(marked, op, *args).geometry.strides], own)


@rules.field("dynamic_view_rule", "unsqueeze")
def unsqueeze(op: private.OpOverload, x: torch.Tensor, dim: int) -> torch.Tensor:
    frame, windows, own = parts_of(x)
    windows.insert(wrap_dim(dim, len(windows) + 1), None)
    return over(_moved(frame, op, dim), windows, own)


@rules.field("dynamic_view_rule", "squeeze")
def _squeeze(op: private.OpOverload, x: torch.Tensor, dims: int | Sequence[int] | None = None) -> torch.Tensor:
    sizes = sizes_of(x)
    listed = range(len(sizes)) if dims is None else [dims] if isinstance(dims, int) else dims
    for dim in sorted({wrap_dim(dim, len(sizes)) for dim in listed}, reverse=True):
        if sizes[dim].assume_usual("squeeze") == 1:
            x = _select(aten.select.int, x, dim, 0)
    return over(*parts_of(x))


@rules.field("dynamic_view_rule", "expand")
def _expand(op: private.OpOverload, x: torch.Tensor, size: Sequence[Any], *, implicit: bool = False) -> torch.Tensor:
    frame, windows, own = parts_of(x)
    added = len(size) - len(windows)
    if added < 0:
        raise OperandError.at(f"expand needs at least {len(windows)} sizes, but received {len(size)}")
    shape, windows = [1] * added + list(frame.geometry.sizes), [None] * added + windows
    for dim, (before, after) in enumerate(
        zip((Extent.of(1),) * added + sizes_of(x), map(as_extent, size), strict=True)
    ):
        if after in (-1, before):
            continue
        if before.highest == 1 and before.is_usual and after.highest > 1 and (part := windows[dim]):
            before.assume_usual("expand")
            frame, windows[dim] = _picked(frame, dim - added, part.start.array(), keeps_dim=True), None
        elif before != 1:
            same_size(before, after, "expand")
            continue
        shape[dim], windows[dim] = after.bound, Window(ZERO, after) if after.known is None and after.bound else None
    return over(_moved(frame, op, tuple(shape)), windows, own)


@rules.field("dynamic_view_rule", "slice")
def _slice(
    op: private.OpOverload, x: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> torch.Tensor:
    frame, windows, own = parts_of(x)
    dim, step = wrap_dim(dim, len(windows)), int(step)
    bounds = [None if bound is None else as_extent(bound) for bound in (start, end)]
    if windows[dim] is None and not any(isinstance(bound, torch.SymInt) for bound in (start, end)):
        return over(_moved(frame, op, dim, start, end, step), windows, own)
    if step <= 0:
        raise OperandError.at("A slice's step must be positive")
    if type(length := frame.geometry.sizes[dim]) is int:
        step = min(step, max(length, 1))  # a longer one takes the same element, and its stride could overflow
    outer = windows[dim] or Window(ZERO, sizes_of(x)[dim])
    first, count = slice_of(outer.size, bounds[0], None if bounds[1] == BEYOND_SIZES else bounds[1], step)
    windows[dim] = Window(outer.start + first * outer.step, count, outer.step * step) if count.bound else None
    return over(frame if count.bound else _moved(frame, op, dim, 0, 0), windows, own)


def _picked(frame: View, dim: int, position: Array, *, keeps_dim: bool = False) -> View:
    size, stride = frame.geometry.sizes[dim], frame.geometry.strides[dim]
    first: View = _moved(frame, aten.slice.Tensor, dim, 0, 1) if keeps_dim else _moved(frame, aten.select.int, dim, 0)
    return first._replace(picks=(*frame.picks, Pick(position, size, stride))) if size > 1 and stride else first


@rules.field("dynamic_view_rule", "select")
def _select(op: private.OpOverload, x: torch.Tensor, dim: int, index: Any) -> torch.Tensor:
    frame, windows, own = parts_of(x)
    dim = wrap_dim(dim, len(windows))
    part = windows.pop(dim)
    if part is None and isinstance(index, int):
        return over(_moved(frame, op, dim, index), windows, own)
    position = position_in(index)
    if position is None:
        position = checked_position(as_extent(index).array(), sizes_of(x)[dim], dim)
    return over(_picked(frame, dim, position * part.step + part.start.array() if part else position), windows, own)


@rules.field("dynamic_view_rule", "unbind", "split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def _split(op: private.OpOverload, x: torch.Tensor, *args: Any) -> list[torch.Tensor]:
    frame, windows, own = parts_of(x)
    is_unbind = op is aten.unbind.int
    dim = wrap_dim(args[-1] if len(args) > (not is_unbind) else 0, len(windows))
    if windows[dim] or any(isinstance(arg, torch.SymInt) for arg in private.tree_leaves(args)):
        raise NotLoweredError
    kept = [part for other, part in enumerate(windows) if other != dim or not is_unbind]
    parts = _moved(frame, op, *(tuple(arg) if isinstance(arg, list) else arg for arg in args))
    return [over(part, kept, own) for part in parts]


@rules.field("dynamic_view_rule", "diagonal")
def _diagonal(op: private.OpOverload, x: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> torch.Tensor:
    frame, windows, own = parts_of(x)
    dims = wrap_dim(dim1, len(windows)), wrap_dim(dim2, len(windows))
    part = windows[dims[0]]
    if part != windows[dims[1]] or (part and offset):
        raise NotLoweredError
    kept = [other for dim, other in enumerate(windows) if dim not in dims]
    return over(_moved(frame, op, offset, *dims), [*kept, part], own)


def _inferred(sizes: list[Extent], count: Extent) -> Sizes:
    if -1 in sizes:
        others = -product(sizes)
        sizes[sizes.index(Extent.constant(-1))] = count // others
    same_size(product(sizes), count, "reshape")
    return tuple(sizes)


def _reframed(x: torch.Tensor, target: Sizes) -> tuple[list[int], list[Window | None]] | None:
    """Returns the shape of a frame for the reshaped tensor, if each size that varies leads the sizes that it joins."""
    frame, windows, _ = parts_of(x)
    sizes = sizes_of(x)
    shape: list[int] = [size.bound for size in target]
    moved: list[Window | None] = [None] * len(target)
    free = [dim for dim, size in enumerate(target) if size.known is None]
    for dim, part in enumerate(windows):
        if part is None:
            continue
        place = free.pop(0) if free else None
        if place is None or product(target[:place]) != product(sizes[:dim]):
            return None
        grown, shrunk = target[place].divided_exactly(part.size), part.size.divided_exactly(target[place])
        length = frame.geometry.sizes[dim]
        if grown is not None and grown.known and (grown == 1 or part.step == 1):
            shape[place], moved[place] = length * grown.known, Window(part.start * grown, target[place], part.step)
        elif shrunk is not None and shrunk.known and part.step == 1 and length % shrunk.known == 0:
            start = part.start.divided_exactly(shrunk)
            if start is None:
                return None
            shape[place], moved[place] = length // shrunk.known, Window(start, target[place])
        else:
            return None
    return None if free or math.prod(shape) != math.prod(frame.geometry.sizes) else (shape, moved)


def _regrouped(padded: Array, sizes: Sizes, target: Sizes) -> Array:
    """Reshapes by a gather, as the padding moves."""
    shape = bounds_of(target)
    if 0 in shape or padded.size == 0:
        return zeros(shape, padded.dtype)
    flat = constant(0, torch.int64).expand(shape)
    for dim, size in enumerate(target):
        flat = flat * size.array() + iota(shape, dim)
    indices = []
    for size in reversed(sizes[1:]):
        indices.append(flat.rem(size.array()))
        flat = flat / size.array()
    return gather(padded.reshape(padded.shape or (1,)), range(len(indices) + 1), [flat, *reversed(indices)])


def _refuse_write(_: Array) -> NoReturn:
    raise UnsupportedError.at(
        "A write goes through a reshape that joins or splits a size which depends on the loop", "Clone it first."
    )


@rules.field("dynamic_view_rule", "view.", "_unsafe_view")
def view(op: private.OpOverload, x: torch.Tensor, size: Sequence[Any]) -> torch.Tensor:
    frame, _, own = parts_of(x)
    sizes = sizes_of(x)
    target = _inferred(list(map(as_extent, size)), product(sizes))
    if (found := _reframed(x, target)) is not None:
        try:
            return over(_moved(frame, aten.view.default, tuple(found[0])), found[1], own)
        except RuntimeError:
            pass  # the frame's strides do not allow it

    def forward(whole: Array) -> Array:
        padded = x.cut_from(whole, sizes) if isinstance(x, DynamicTensor) else whole
        return _regrouped(padded, sizes, target)

    geometry = Geometry.dense(bounds_of(target))
    view = View(frame.cell, geometry, frame.dtype, recast=Recast(frame, geometry, forward, _refuse_write))
    return over(view, [Window(ZERO, n) if n.known is None and n.bound else None for n in target], target)
