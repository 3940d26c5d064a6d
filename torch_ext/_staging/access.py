"""Attributes and items, of values that may be recorded or staged."""

import collections
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_ext._control.optimizers import with_recorded_state
from torch_ext._ir.array import Array
from torch_ext._ir.dtypes import python_type
from torch_ext._staging import calls, iterables, lists, purity
from torch_ext._staging.branches import as_python_number, fork
from torch_ext._staging.operators import binary
from torch_ext._staging.session import Session, current_session, session_now
from torch_ext._staging.values import Choice, Text, has_rows, require_read
from torch_ext._state.places import MISSING
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._tracing.concrete import is_knowable
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.number import Number


def with_optional_gradients(session: Session, function: Callable[[], Any]) -> Any:
    """Calls it so that a gradient which only some runs have is a choice between None and a tensor."""

    def optional(present: Array, gradient: torch.Tensor) -> Any:
        session.has_staged_values = True
        return Choice(Number.holding(present.to(torch.int64)), [None, gradient])

    recording = session.recording
    outer, recording.optional = recording.optional, optional
    try:
        return function()
    finally:
        recording.optional = outer


def _present(value: Any, error: Callable[[], Exception]) -> Any:
    """Returns what an attribute or a key holds, where it may be absent in some runs."""
    if type(value) is not Choice or not any(value.options[k] is MISSING for k in value.allowed):
        return value

    def checked(option: Any) -> Any:
        if option is MISSING:
            raise error()
        return option

    return fork(value, checked, takes_missing=True)


def _converted_property(cls: Any, name: str) -> Callable[[Any], Any] | None:
    member = getattr(cls, name, None)
    is_plain = type(member) is property and cls.__getattribute__ is object.__getattribute__
    return calls.converted(member.fget) if is_plain else None  # type: ignore[union-attr]


def raw_attribute(value: Any, name: str) -> Any:
    session = current_session()
    if session is None:
        return getattr(value, name)
    if isinstance(value, torch.Tensor):
        session.reads_gradient_flags |= name in ("requires_grad", "grad_fn", "is_leaf") and bool(session.regions)
        if name == "grad":
            return with_optional_gradients(session, lambda: value.grad)
        if isinstance(value, Number) and not hasattr(torch.Tensor, name) and hasattr(python_type(value.dtype), name):
            return (lambda: value % 1 == 0) if name == "is_integer" else getattr(value.python_value(), name)
        return getattr(value, name)
    cls = type(value)
    if cls is Choice:
        return fork(value, lambda option: attribute(option, name))
    if cls is Text:
        return functools.partial(calls.callee(calls.RUNTIME.text_method), value, name)
    if (
        isinstance(value, torch.optim.Optimizer)
        and name in ("state", "state_dict")
        and not session.recording.autograd.is_stepping
    ):
        with session.recording.running(user_code=False):
            value = with_recorded_state(session.recording, value)
    elif cls is np.ndarray and name not in ("shape", "dtype", "ndim", "size"):
        calls.note_reads(session, [value])
    elif getter := _converted_property(cls, name):
        try:
            return getter(value)
        except AttributeError:
            if not hasattr(cls, "__getattr__"):
                raise
    return getattr(value, name)


def attribute(value: Any, name: str) -> Any:
    found = raw_attribute(value, name)
    if type(found) is not Choice:
        return found
    return _present(found, lambda: AttributeError(f"'{type(value).__name__}' object has no attribute '{name}'"))


def set_attribute(target: Any, name: str, value: Any) -> None:
    if type(target) is Choice:
        return fork(target, lambda option: set_attribute(option, name, value), value)  # type: ignore[no-any-return]
    member = getattr(type(target), name, None)
    is_plain = type(member) is property and calls.special_method(target, "__setattr__") is None
    setter = calls.converted(member.fset) if is_plain else None  # type: ignore[union-attr]
    setter(target, value) if setter else setattr(target, name, value)
    return None


class Attributes:
    """What an assignment to an attribute of a value, or `del` of one, is made on."""

    def __init__(self, target: Any) -> None:
        vars(self)["target"] = target

    def __setattr__(self, name: str, value: Any) -> None:
        set_attribute(vars(self)["target"], name, value)

    def __delattr__(self, name: str) -> None:
        calls.call_as_is(delattr, vars(self)["target"], name)


def _is_mask(shape: Sequence[int], index: Any) -> bool:
    is_bool = (
        isinstance(index, torch.Tensor) and index.dtype is torch.bool and not isinstance(index, Number | DynamicTensor)
    )
    return is_bool and index.ndim > 0 and index.shape == shape[: index.ndim]


def _is_unknown(mask: torch.Tensor) -> bool:
    return not is_knowable(session_now().recording.read(mask))


def positions_of(mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Returns the indices that select what the mask does."""
    flat, found = lists.positions_in(mask.flatten()), []
    for size in reversed(mask.shape[1:]):
        found.append(flat % size)
        flat = flat // size
    return flat, *reversed(found)


def _without_masks(tensor: torch.Tensor, index: Any) -> Any:
    """Replaces a mask that only the program knows by the positions that it selects."""
    parts = index if type(index) is tuple else (index,)
    for k, part in enumerate(parts):
        if isinstance(part, torch.Tensor) and part.dtype is torch.bool and not isinstance(tensor, DynamicTensor):
            dim = tensor.ndim - len(parts) + k + 1 - part.ndim if any(x is Ellipsis for x in parts[:k]) else k
            if all(x is not None for x in parts) and _is_mask(tensor.shape[dim:], part) and _is_unknown(part):
                return *parts[:k], *positions_of(part), *parts[k + 1 :]
            break
    return index


def _list_index(items: Any, index: Any) -> Any:
    if isinstance(index, slice):
        parts = (index.start, index.stop, index.step)
        return slice(*(_list_index(items, x) for x in parts))
    if not isinstance(index, torch.Tensor):
        return index
    index = as_python_number(index)
    if isinstance(index, Number) and is_knowable(index.array()) and not all(map(lists.is_data, items)):
        return index.python_value()
    return index


def _is_recorded(index: Any) -> bool:
    return any(isinstance(x, Number) for x in ((index.start, index.stop) if isinstance(index, slice) else [index]))


def item(value: Any, index: Any) -> Any:
    session, cls = current_session(), type(value)
    if session is None:
        return value[index]
    if cls is Choice or type(index) is Choice:
        return calls.on_options(item, value, index)
    if isinstance(value, torch.Tensor):
        if isinstance(index, DynamicTensor) and (index.dtype, index.ndim) == (torch.bool, 1):
            return lists.select_by_varying_mask(value, index)
        if isinstance(index, torch.Tensor) and (index.dtype, index.ndim) == (torch.bool, 0) and _is_unknown(index):
            value, index = value[None], index[None]
        part = calls.call_as_is(value.__getitem__, _without_masks(value, index))
        sizes = part.sizes if isinstance(part, DynamicTensor) and not isinstance(value, DynamicTensor) else ()
        if session.on_ragged_slice and any(size.known is None and size.is_usual for size in sizes):
            session.on_ragged_slice()
        return part
    if cls in (list, tuple, collections.deque):
        index = _list_index(value, index)
        if isinstance(index, slice) and (cls is not list or not all(map(lists.is_data, value))) and not has_rows(value):
            return value[index]
        if _is_recorded(index) or (session.has_staged_values and has_rows(value)):
            require_read(value)
            return lists.item_of(value if cls is list else list(value), index)
    elif cls is iterables.StagedRange or (cls is range and isinstance(index, Number)):
        return iterables.item_of_range(value, index)
    elif method := calls.special_method(value, "__getitem__"):
        return method(value, index)
    elif cls is np.ndarray:
        calls.note_reads(session, [value])
        if isinstance(index, Number) and value.ndim == 1 and value.dtype in (np.float64, np.int64):
            return torch.tensor(value)[index].item()
    elif value is os.environ:
        return calls.call_foreign(value.__getitem__, index)
    elif isinstance(value, dict):
        return _present(value[str(index) if type(index) is Text else index], lambda: KeyError(index))
    return (str(value) if cls is Text else value)[index]


def set_item(target: Any, index: Any, value: Any) -> None:
    session = current_session()
    if session is None:
        target[index] = value
    elif type(target) is Choice or type(index) is Choice:
        calls.on_options(set_item, target, index, value)
    elif isinstance(target, torch.Tensor):
        has_rows_to_place = isinstance(value, DynamicTensor) or (isinstance(value, torch.Tensor) and value.numel() != 1)
        is_row = has_rows_to_place and isinstance(index, torch.Tensor) and value.ndim <= target.ndim - index.ndim
        calls.call_as_is(
            target.__setitem__, _without_masks(target, index) if has_rows_to_place and not is_row else index, value
        )
    elif type(target) is list:
        index = _list_index(target, index)
        if _is_recorded(index) or has_rows(target):
            require_read(target)
            lists.set_item(target, index, value)
        else:
            target[index] = value
    elif method := calls.special_method(target, "__setitem__"):
        method(target, index, value)
    elif isinstance(target, purity.UNTRACKED):
        calls.write_array(session, target, lambda: calls.call_as_is(target.__setitem__, index, value))
    else:
        target[index.python_value() if isinstance(index, Number) else str(index) if type(index) is Text else index] = (
            value
        )


class Items:
    """What an assignment to an item of a value, or `del` of one, is made on."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __setitem__(self, index: Any, value: Any) -> None:
        set_item(self._target, index, value)

    def __delitem__(self, index: Any) -> None:
        if has_rows(self._target) and not isinstance(index, slice):
            require_read(self._target)
            lists.pop(self._target, index)
        else:
            calls.call_as_is(lambda target: target.__delitem__(index), self._target)


_MASKED = object()  # for the elements under a mask, which need not be gathered to be updated


def item_to_update(target: Any, index: Any) -> Any:
    is_masked = (
        current_session()
        and isinstance(target, torch.Tensor)
        and not isinstance(target, DynamicTensor)
        and _is_mask(target.shape, index)
    )
    return _MASKED if is_masked else item(target, index)


def _share_storage(part: Any, whole: Any) -> bool:
    session = current_session()
    if session is None or not (isinstance(part, RecordedTensor) and isinstance(whole, torch.Tensor)):
        return False
    with session.recording.running(user_code=False):
        return part.cell is session.recording.cell_of(whole)


def update_item(target: Any, index: Any, name: str, old: Any, operand: Any) -> None:
    if old is _MASKED:
        is_tensor = isinstance(operand, torch.Tensor)
        is_shared = not is_tensor or operand.ndim <= target.ndim - index.ndim
        # Outside the mask, a division could fail or give a gradient of NaN.
        if is_shared and (
            name in ("InAdd", "InSub")
            or (not (target.requires_grad or (is_tensor and operand.requires_grad)) and target.is_floating_point())
        ):
            mask = index.view(*index.shape, *[1] * (target.ndim - index.ndim))
            target.copy_(torch.where(mask, binary(name, target.clone(), operand), target))
            return
        old = item(target, index)
    new = binary(name, old, operand)
    # An op in place on a view has written to the target already.
    if not (new is old and _share_storage(old, target)):
        set_item(target, index, new)
