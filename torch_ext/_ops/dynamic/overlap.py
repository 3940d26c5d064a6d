"""An elementwise op that writes to one slice of a tensor while it reads another."""

import functools
import operator

import torch

from torch_ext._base.errors import AliasError
from torch_ext._ir.array import Array, check, constant
from torch_ext._ir.strides import share_elements
from torch_ext._storage.cells import View
from torch_ext._storage.self_overlap import MESSAGE
from torch_ext._tracing.dynamic_tensor import Window, parts_of
from torch_ext._tracing.slices import key_of

# Along one dimension of the storage: the first position, the count, and the dimension from the end and its step.
_Run = tuple[Array, Array, tuple[int, int] | None]


def _runs(frame: View, windows: list[Window | None]) -> list[_Run] | None:
    """Returns the box of the storage that holds the tensor, if its dimensions run along the storage's."""
    base, geometry = frame.cell.geometry, frame.geometry
    offset, runs = geometry.offset - base.offset, []
    dims, picks = geometry.moving_dims(), list(frame.picks)
    for axis in base.moving_dims():
        unit = base.strides[axis]
        first, offset = divmod(offset, unit)
        start, count, walk = constant(first, torch.int64), constant(1, torch.int64), None
        along = [dim for dim in dims if geometry.strides[dim] >= unit]
        moved = [pick for pick in picks if pick.stride >= unit]
        reach = sum((geometry.sizes[dim] - 1) * geometry.strides[dim] for dim in along)
        reach += sum((pick.size - 1) * pick.stride for pick in moved)
        strides = [geometry.strides[dim] for dim in along] + [pick.stride for pick in moved]
        if len(along) > 1 or any(stride % unit for stride in strides) or first + reach // unit >= base.sizes[axis]:
            return None
        for pick in moved:
            start = start + pick.position * (pick.stride // unit)
        for dim in along:
            step, part = geometry.strides[dim] // unit, windows[dim]
            start = start + part.start.array() * step if part else start
            count = part.size.array() if part else constant(geometry.sizes[dim], torch.int64)
            walk = dim - len(windows), step * (part.step if part else 1)
        dims, picks = dims[len(along) :], [pick for pick in picks if pick.stride < unit]
        runs.append((start, count, walk))
    return runs


def _is_apart(first: _Run, second: _Run) -> Array:
    steps = [walk[1] if walk else 1 for _, _, walk in (first, second)]
    distance = first[0] - second[0]
    is_apart = (distance > (second[1] - 1) * steps[1]) | (-distance > (first[1] - 1) * steps[0])
    is_apart = is_apart | first[1].eq(0) | second[1].eq(0)
    return is_apart | distance.rem(steps[0]).ne(0) if steps[0] == steps[1] > 1 else is_apart


def is_same_part(first: torch.Tensor, second: torch.Tensor) -> bool:
    def identity(tensor: torch.Tensor) -> object:
        frame, windows, _ = parts_of(tensor)
        return frame[:3], id(frame.recast), windows, [(key_of(pick.position.value), *pick[1:]) for pick in frame.picks]

    return identity(first) == identity(second)


def refuse_crossing(read: torch.Tensor, written: torch.Tensor) -> None:
    (source, source_windows, _), (target, target_windows, _) = parts_of(read), parts_of(written)
    if source.cell is not target.cell or is_same_part(read, written):
        return
    is_fixed = not (source.picks or target.picks or source.recast or target.recast)
    if is_fixed and not share_elements(source.geometry, target.geometry):
        return
    sources = None if source.recast else _runs(source, source_windows)
    targets = None if target.recast else _runs(target, target_windows)
    if sources is None or targets is None:
        raise AliasError.at("An op writes in place to a slice of a tensor that it also reads", MESSAGE[1])
    pairs = list(zip(sources, targets, strict=True))
    is_aligned = constant(all(a[2] == b[2] for a, b in pairs), torch.bool)
    is_aligned = functools.reduce(operator.and_, (a[0].eq(b[0]) for a, b in pairs), is_aligned)
    # One element is read before it is written.
    is_single = functools.reduce(operator.and_, (run[1] <= 1 for run in targets), constant(True, torch.bool))
    check(
        functools.reduce(operator.or_, (_is_apart(*pair) for pair in pairs), is_aligned | is_single),
        AliasError,
        *MESSAGE,
    )
