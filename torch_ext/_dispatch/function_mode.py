"""The mode that sees torch functions before dispatch, and gives those in the op table to their handlers."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ext import _torch_private as private
from torch_ext._base.errors import user_line
from torch_ext._ops.table import Function, handler_of
from torch_ext._torch_private import autograd
from torch_ext._tracing import saved_tensors as saving
from torch_ext._tracing.dynamic_tensor import sizes_as_numbers
from torch_ext._tracing.recording import Recording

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
        if not recording.autograd.stand_ins or func in ABOUT_THE_TENSOR_ITSELF:
            return saving_values(self._record, func, args, kwargs)
        given, structure = private.tree_flatten((args, kwargs))
        swapped = [recording.autograd.stand_in_for(x) for x in given]
        result = saving_values(self._record, func, *private.tree_unflatten(swapped, structure))
        return next((x for x, stand_in in zip(given, swapped, strict=True) if stand_in is result), result)

    def _record(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording, handler = self.recording, handler_of(func)
        try:
            if handler is None:
                result = func(*args, **kwargs)
                return sizes_as_numbers(result) if recording.has_dynamic_sizes else result
            recording.builder.set_line(user_line())
            return handler(recording, func, *args, **kwargs)
        except private.ValueNeededError:
            pass
        recording.wants_real_numbers = True
        try:
            return func(*args, **kwargs)
        finally:
            recording.wants_real_numbers = False
