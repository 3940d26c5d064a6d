"""`x[i]` and `x[:i]` where `i` is recorded. torch would ask for the index's value before any op is dispatched."""

import operator
from typing import Any, TypeGuard

import torch

from torch_ext import _torch_private as private
from torch_ext._base.errors import IndexRangeError, OperandError, UnsupportedError
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, check, where
from torch_ext._ir.dtypes import COMPUTED, MASK_DTYPES
from torch_ext._ops.indexing import checked_index
from torch_ext._ops.promotion import cast_exactly, wrap_dim
from torch_ext._ops.views import Position
from torch_ext._torch_private.sizes import as_size
from torch_ext._tracing.concrete import evaluate, is_knowable
from torch_ext._tracing.dynamic_tensor import DynamicTensor, sizes_of
from torch_ext._tracing.extent import Extent
from torch_ext._tracing.number import Number, as_python_number
from torch_ext._tracing.recording import Recording, current
from torch_ext._tracing.size_number import SizeNumber
from torch_ext._tracing.slices import extent_of, literal_extent


def is_scalar_index(index: object) -> bool:
    return (
        isinstance(index, torch.Tensor)
        and index.ndim == 0
        and index.dtype not in MASK_DTYPES
        and not (index.dtype.is_floating_point or index.dtype.is_complex)
    )


def is_proven(bound: Any) -> TypeGuard[Number]:
    return isinstance(bound, Number) and bound.span.is_proven


def select(recording: Recording, tensor: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """Returns `tensor.select(dim, index)`: a view, so writing to it writes to the tensor."""
    if isinstance(tensor, DynamicTensor):
        return torch.ops.aten.select.int(tensor, dim, as_size(extent_of(recording.read(index))))  # type: ignore[no-any-return]
    if type(index) is SizeNumber:
        return torch.ops.aten.select.int(tensor, dim, index.formula)  # type: ignore[no-any-return]
    size = symbolic.as_symbolic(tensor.size(dim))
    if (
        is_proven(index)
        and symbolic.surely_at_most(0, index.span.lowest)
        and symbolic.surely_less(index.span.highest, size)
    ):
        return pick(tensor, dim, recording.read(index))
    return pick(tensor, dim, checked_index(recording.read(index), size, dim, wraps=True))


def pick(tensor: torch.Tensor, dim: int, position: Array) -> torch.Tensor:
    """Selects at a position that is known to be in range."""
    if tensor.size(dim) == 0:
        # No position is in range, so only a loop with no steps gets here. The values do not matter.
        return tensor.sum(dim).to(tensor.dtype)
    index = private.SymbolicNumber(Position(position), int).wrapped()
    return torch.ops.aten.select.int(tensor, dim, index)  # type: ignore[no-any-return]


def known_if_possible(recording: Recording, bound: Any) -> Any:
    """Returns a bound of a slice as a Python number, unless only the running program knows it."""
    if type(bound) is SizeNumber:
        return bound.formula
    if not isinstance(bound, torch.Tensor) or not is_knowable(value := recording.read(bound), keeps_state=True):
        return bound
    known = evaluate(recording, value, "A slice")
    with recording.running(user_code=False):
        return known.item()


def _is_recorded(part: Any) -> bool:
    return isinstance(part, slice) and any(isinstance(x, torch.Tensor) for x in (part.start, part.stop, part.step))


def _recorded_bound(recording: Recording, bound: Any) -> Extent:
    if not isinstance(bound, torch.Tensor):
        return literal_extent(bound if isinstance(bound, torch.SymInt) else operator.index(bound))
    if bound.numel() != 1 or bound.dtype.is_floating_point or bound.dtype.is_complex:
        raise OperandError.at("A slice's bound must be one integer", "Use // to divide.")
    return extent_of(recording.read(bound).reshape(()))


def sliced(recording: Recording, tensor: torch.Tensor, dim: int, part: slice) -> torch.Tensor:
    if isinstance(part.step, torch.Tensor):
        raise UnsupportedError.at("A slice's step cannot depend on the loop", "Index with i * torch.arange(k).")
    bounds = [part.start, part.stop]
    if _is_recorded(part):
        recording.has_dynamic_sizes = True
        extents = [None if bound is None else _recorded_bound(recording, bound) for bound in bounds]
        # With proven ranges, the literals count as constants, so that a slice of fixed length is seen to be one.
        if all(is_proven(bound) for bound in bounds if isinstance(bound, torch.Tensor)):
            extents = [extent and extent.with_source(None) for extent in extents]
        bounds = [None if extent is None else as_size(extent) for extent in extents]
    return torch.ops.aten.slice.Tensor(tensor, dim, *bounds, 1 if part.step is None else part.step)  # type: ignore[no-any-return]


def narrowed(recording: Recording, tensor: torch.Tensor, dim: int, start: Any, length: Any) -> torch.Tensor:
    """Records `narrow`, which refuses what a slice would clamp."""
    first, count = (_recorded_bound(recording, bound) for bound in (start, length))
    size = sizes_of(tensor)[wrap_dim(dim, tensor.ndim)].array()
    position = where(first.array() < 0, first.array() + size, first.array())
    fits = (position >= 0) & (count.array() >= 0) & (count.array() <= size - position)
    check(fits, IndexRangeError, "narrow from {} does not fit the tensor", detail=first.array())
    begin = Number.holding(position)
    return sliced(recording, tensor, dim, slice(begin, begin + length))


def _dims_taken(index: Any) -> int:
    if index is None or index is Ellipsis or isinstance(index, bool):
        return 0
    if isinstance(index, int | slice) or is_scalar_index(index):
        return 1
    as_tensor = index if isinstance(index, torch.Tensor) else torch.as_tensor(index)
    return as_tensor.ndim if as_tensor.dtype in MASK_DTYPES else 1


def holds_tensor(index: Any) -> bool:
    return isinstance(index, torch.Tensor) or (type(index) in (list, tuple) and any(map(holds_tensor, index)))


def number_as(recording: Recording, number: Number, dtype: torch.dtype) -> torch.Tensor:
    """Returns a new 0-dim tensor of the number. As in torch, one that an integer dtype cannot hold is an error."""
    if dtype.is_floating_point or dtype not in COMPUTED:
        return number.to(dtype, copy=True)
    return recording.new_tensor(cast_exactly(number.array(), dtype))


def tensor_from(data: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns `torch.tensor(data, dtype=dtype)` for a recorded number, or nested lists that hold recorded values."""
    if isinstance(data, Number):
        inferred = torch.get_default_dtype() if data.dtype.is_floating_point else data.dtype
        return number_as(current(), data, dtype or inferred)
    if isinstance(data, torch.Tensor):
        return data.detach().reshape(()).to(dtype or data.dtype)
    if holds_tensor(data):
        items = [tensor_from(item, dtype) for item in data]
        device = next((item.device for item in items if not item.is_cpu), "cpu")
        return torch.stack([item.to(device) for item in items])
    return torch.tensor(data, dtype=dtype)


def resolve(recording: Recording, tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """Applies the recorded integers and slices of an index. Returns the view and what is left of the index."""
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, slice):
            part = slice(*(known_if_possible(recording, bound) for bound in (part.start, part.stop, part.step)))
        elif isinstance(part, Number) and part.dtype.is_floating_point:
            raise OperandError.at("An index must be an integer, but this one is a float", "Use // to divide.")
        elif type(part) in (list, tuple) and holds_tensor(part):
            part = tensor_from(part)
        parts.append(part)
    # torch's own indexing would compare its integers with the sizes.
    varies = isinstance(tensor, DynamicTensor) or any(map(_is_recorded, parts))
    if not varies and not any(map(is_scalar_index, parts)):
        return tensor, tuple(parts) if isinstance(index, tuple) else parts[0]

    taken = [_dims_taken(part) for part in parts]
    if sum(taken) > tensor.ndim:
        raise IndexRangeError.at(f"Too many indices for a tensor of rank {tensor.ndim}")
    skipped, dim, rest = tensor.ndim - sum(taken), 0, []
    for part, count in zip(parts, taken, strict=True):
        if is_scalar_index(part):
            tensor = select(recording, tensor, dim, part)
        elif varies and type(as_python_number(part)) is int:
            tensor = tensor.select(dim, part)
        else:
            if varies and isinstance(part, slice):
                tensor, part = sliced(recording, tensor, dim, part), slice(None)
            dim += skipped if part is Ellipsis else count
            rest.append(part)
    return tensor, tuple(rest)
