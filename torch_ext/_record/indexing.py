"""`x[i]` where `i` is recorded. torch would ask for the index's value before any op is dispatched."""

from typing import Any

import torch

from torch_ext._errors import IndexRangeError, OperandError, UnsupportedError
from torch_ext._ops.indexing import checked_index
from torch_ext._record.array import Array
from torch_ext._record.dtypes import MASK_DTYPES
from torch_ext._record.inspection import evaluate, is_knowable
from torch_ext._record.number import Number
from torch_ext._record.recording import Recording
from torch_ext._record.tensor import RecordedTensor
from torch_ext._record.views import Pick


def is_scalar_index(index: object) -> bool:
    return (
        isinstance(index, torch.Tensor)
        and index.ndim == 0
        and index.dtype not in MASK_DTYPES
        and not (index.dtype.is_floating_point or index.dtype.is_complex)
    )


def select(recording: Recording, tensor: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """`tensor.select(dim, index)`: a view, so writing to it writes to the tensor."""
    return pick(tensor, dim, checked_index(recording.read(index), tensor.size(dim), dim, wraps=True))


def pick(tensor: torch.Tensor, dim: int, position: Array) -> torch.Tensor:
    """`select` for a position that is known to be in range."""
    size, stride = tensor.size(dim), tensor.stride(dim)
    if size == 0:
        # No position is in range, so only a loop with no steps gets here. The values do not matter.
        return tensor.sum(dim).to(tensor.dtype)
    # Autograd must know that this is a view, so it starts as an ordinary one.
    result = tensor.select(dim, 0)
    assert isinstance(result, RecordedTensor)
    if size > 1 and stride > 0:
        view = result.recorded_view
        result.recorded_view = view._replace(picks=(*view.picks, Pick(position, size, stride)))
    return result


def known_bound(recording: Recording, bound: Any) -> Any:
    if not isinstance(bound, torch.Tensor):
        return bound
    value = recording.read(bound)
    if not is_knowable(value):
        raise UnsupportedError.at(
            "A slice whose bounds depend on the loop is not supported",
            "Index with a tensor, as in x[i + torch.arange(k)], or mask with torch.where.",
        )
    known = evaluate(recording, value, "A slice")
    with recording.running(user_code=False):
        return known.item()


def _dims_taken(index: Any) -> int:
    if index is None or index is Ellipsis or isinstance(index, bool):
        return 0
    if isinstance(index, int | slice) or is_scalar_index(index):
        return 1
    as_tensor = index if isinstance(index, torch.Tensor) else torch.as_tensor(index)
    return as_tensor.ndim if as_tensor.dtype in MASK_DTYPES else 1


def holds_tensor(index: Any) -> bool:
    return isinstance(index, torch.Tensor) or (type(index) in (list, tuple) and any(map(holds_tensor, index)))


def tensor_from(data: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`torch.tensor(data, dtype=dtype)` for a recorded number, or nested lists that hold recorded values."""
    if isinstance(data, Number):
        inferred = torch.get_default_dtype() if data.dtype.is_floating_point else data.dtype
        return data.to(dtype or inferred, copy=True)
    if isinstance(data, torch.Tensor):
        return data.detach().reshape(()).to(dtype or data.dtype)
    if holds_tensor(data):
        items = [tensor_from(item, dtype) for item in data]
        device = next((item.device for item in items if not item.is_cpu), "cpu")
        return torch.stack([item.to(device) for item in items])
    return torch.tensor(data, dtype=dtype)


def resolve(recording: Recording, tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """Applies the recorded integers of an index. Returns the view and what is left of the index."""
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, slice):
            part = slice(*(known_bound(recording, bound) for bound in (part.start, part.stop, part.step)))
        elif isinstance(part, Number) and part.dtype.is_floating_point:
            raise OperandError.at("An index must be an integer, but this one is a float", "Use // to divide.")
        elif type(part) in (list, tuple) and holds_tensor(part):
            part = tensor_from(part)
        parts.append(part)
    if not any(map(is_scalar_index, parts)):
        return tensor, tuple(parts) if isinstance(index, tuple) else parts[0]

    taken = [_dims_taken(part) for part in parts]
    if sum(taken) > tensor.ndim:
        raise IndexRangeError.at(f"Too many indices for a tensor of rank {tensor.ndim}")
    skipped, dim, rest = tensor.ndim - sum(taken), 0, []
    for part, count in zip(parts, taken, strict=True):
        if is_scalar_index(part):
            tensor = select(recording, tensor, dim, part)
        else:
            dim += skipped if part is Ellipsis else count
            rest.append(part)
    return tensor, tuple(rest)
