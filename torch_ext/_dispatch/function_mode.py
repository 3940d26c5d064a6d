"""The mode that sees torch functions before dispatch, and gives those in the op table to their handlers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ext import _torch_private as private
from torch_ext._base.errors import Error, UnsupportedError, user_line
from torch_ext._ops.table import Function, handler_of
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private import autograd, functorch
from torch_ext._tracing import saved_tensors as saving
from torch_ext._tracing.concrete import is_knowable
from torch_ext._tracing.dynamic_tensor import sizes_as_numbers
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording
from torch_ext._tracing.retrace import RunEagerly

ABOUT_THE_TENSOR_ITSELF: frozenset[Any] = frozenset(
    (Tensor.grad.__get__, Tensor.grad.__set__, Tensor.__hash__, Tensor.data_ptr, Tensor.untyped_storage)  # type: ignore[union-attr]
)


def saving_values(function: Function, *args: Any) -> Any:
    """Calls it, with autograd saving the values that tensors have now."""
    if not (torch.is_grad_enabled() and autograd.push_saving_hooks(saving.save, saving.restore)):
        return function(*args)
    try:
        return function(*args)
    finally:
        autograd.pop_saving_hooks()


def needs_gradient(operands: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)


def _loses_tangent(function: Function, arguments: Any) -> bool:
    """Returns whether `no_grad` would hide an op from our forward mode. It hides none from torch's."""
    if torch.is_grad_enabled() or not functorch.is_forward_mode_enabled():
        return False
    is_op = getattr(function, "__name__", "") not in ("detach", "__get__", "size", "dim", "numel", "stride", "__len__")
    return is_op and any(isinstance(x, RecordedTensor) and x.requires_grad for x in private.tree_leaves(arguments))


class FunctionMode(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    @private.hidden_from_dynamo
    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        recording, kwargs = self.recording, kwargs or {}
        if not recording.is_user_code:
            return func(*args, **kwargs)
        for kind in types:
            if not issubclass(kind, RecordedTensor) and private.has_own_torch_function(kind):
                raise RunEagerly(f"a {kind.__name__} has its own __torch_function__")
        if recording.autograd.forward_levels and _loses_tangent(func, (args, kwargs)):
            raise functorch.NeedsTorchError("forward mode goes on under no_grad")
        if not recording.autograd.stand_ins or func in ABOUT_THE_TENSOR_ITSELF:
            return saving_values(self._record, func, args, kwargs)
        given, structure = private.tree_flatten((args, kwargs))
        swapped = [recording.autograd.stand_in_for(x) for x in given]
        result = saving_values(self._record, func, *private.tree_unflatten(swapped, structure))
        return next((x for x, stand_in in zip(given, swapped, strict=True) if stand_in is result), result)

    def _record(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording, handler = self.recording, handler_of(func)
        if handler is None and private.is_higher_order_op(func):
            raise UnsupportedError.at(f"Compiled code cannot use torch's higher-order operator {func.name()}")  # type: ignore[attr-defined]
        outer, recording.operands = recording.operands, args
        try:
            if handler is None:
                result = func(*args, **kwargs)
                return sizes_as_numbers(result) if recording.has_dynamic_sizes else result
            recording.builder.set_line(user_line())
            return handler(recording, func, *args, **kwargs)
        except private.ValueNeededError:
            return self._record_with_real_scalars(func, args, kwargs)
        except (TypeError, RuntimeError, ValueError, AssertionError) as error:
            if private.is_about_missing_memory(error):
                name = getattr(func, "__name__", func)
                raise UnsupportedError.at(f"{name} reads memory, which a recorded tensor does not have") from None
            numbers = [x for x in private.tree_leaves((args, kwargs)) if isinstance(x, Number)]
            is_ours = isinstance(error, Error)
            if not numbers or (is_ours and not all(is_knowable(x.array()) for x in numbers)):
                raise
        finally:
            recording.operands = outer
        # torch took a recorded number for a tensor where only a Python number will do.
        args, kwargs = private.tree_map(lambda x: x.python_value() if isinstance(x, Number) else x, (args, kwargs))
        return self._record(func, args, kwargs)

    def _record_with_real_scalars(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.recording.wants_real_numbers = True
        try:
            return func(*args, **kwargs)
        finally:
            self.recording.wants_real_numbers = False
