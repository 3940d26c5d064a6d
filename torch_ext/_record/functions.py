"""torch functions that must be caught before dispatch, because they would look at a tensor's value."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ext import _torch_private as private
from torch_ext._errors import DataDependenceError, OperandError, user_line
from torch_ext._graph.array import iota
from torch_ext._graph.dtypes import COMPUTED
from torch_ext._ops import promotion
from torch_ext._ops.indexing import checked_index
from torch_ext._record import indexing, saving
from torch_ext._record.inspection import evaluate
from torch_ext._record.number import Number
from torch_ext._record.recording import Recording
from torch_ext._record.tensor import RecordedTensor
from torch_ext._torch_private import autograd
from torch_ext._varying import products
from torch_ext._varying.tensor import VaryingTensor, sizes_as_numbers, sizes_of

Function = Callable[..., Any]
_HANDLERS: dict[Function, Function] = {}
# What records each of torch's own loops and branches. The package that records ours fills it in.
CONTROL_FLOW: dict[str | None, Function] = {}
ABOUT_THE_TENSOR_ITSELF: frozenset[Any] = frozenset(
    (Tensor.grad.__get__, Tensor.grad.__set__, Tensor.__hash__, Tensor.data_ptr, Tensor.untyped_storage)  # type: ignore[union-attr]
)


def handles(*functions: Function) -> Callable[[Function], Function]:
    def register(handler: Function) -> Function:
        _HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def saving_values(function: Function, *args: Any) -> Any:
    """Calls it, with autograd saving the values that tensors have now."""
    if not (torch.is_grad_enabled() and autograd.push_saving_hooks(saving.save, saving.restore)):
        return function(*args)
    try:
        return function(*args)
    finally:
        autograd.pop_saving_hooks()


class FunctionInterceptor(TorchFunctionMode):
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
        if not recording.histories.stand_ins or func in ABOUT_THE_TENSOR_ITSELF:
            return saving_values(self._record, func, args, kwargs)
        given, structure = private.tree_flatten((args, kwargs))
        swapped = [recording.histories.stand_in_for(x) for x in given]
        result = saving_values(self._record, func, *private.tree_unflatten(swapped, structure))
        return next((x for x, stand_in in zip(given, swapped, strict=True) if stand_in is result), result)

    def _record(self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording, handler = self.recording, _HANDLERS.get(func)
        if handler is None and (form := CONTROL_FLOW.get(private.control_flow_name(func))):
            with self:
                return form(*args, **kwargs)
        try:
            if handler is None:
                result = func(*args, **kwargs)
                return sizes_as_numbers(result) if recording.has_varying_sizes else result
            recording.builder.set_line(user_line())
            return handler(recording, func, *args, **kwargs)
        except private.ValueNeededError:
            pass
        recording.wants_real_numbers = True
        try:
            return func(*args, **kwargs)
        finally:
            recording.wants_real_numbers = False


@handles(Tensor.__getitem__)
def _get_item(recording: Recording, func: Function, tensor: Tensor, index: Any) -> Any:
    return func(*indexing.resolve(recording, tensor, index))


@handles(Tensor.__setitem__)
def _set_item(recording: Recording, func: Function, tensor: Tensor, index: Any, value: Any) -> None:
    part, rest = indexing.resolve(recording, tensor, index)
    is_basic = all(x is None or x is Ellipsis or isinstance(x, int | slice) for x in private.tree_leaves(rest))
    if isinstance(rest, Tensor) and (rest.dtype, rest.ndim) == (torch.bool, 0) and getattr(value, "ndim", 0) == 0:
        # torch would ask for the mask's value.
        func(part[None], rest[None], value)
    elif not (is_basic and any(isinstance(x, VaryingTensor) for x in (part, value))):
        func(part, rest, value)
    elif isinstance(value, Tensor):
        # torch's own assignment would ask whether the sizes are equal.
        part = part[rest]
        while value.ndim > part.ndim and sizes_of(value)[0].bound == 1:
            value = value.squeeze(0)
        part.copy_(value)
    else:
        part[rest].fill_(value)


@handles(Tensor.__len__)
def _length(recording: Recording, func: Function, tensor: Tensor) -> Any:
    return tensor.sizes[0].assume_usual("len()") if isinstance(tensor, VaryingTensor) else func(tensor)


@handles(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    varies = any(isinstance(x, VaryingTensor) for x in args) and all(isinstance(x, Tensor) for x in args)
    return products.matmul(*args) if varies and len(args) == 2 and not kwargs else func(*args, **kwargs)


@handles(torch.nn.functional.linear)
def _linear(recording: Recording, func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not products.folds_badly(input, weight):
        return func(input, weight, bias)
    product = products.matmul(input, weight.t())
    return product if bias is None else product + bias


@handles(Tensor.select, torch.select)
def _select(recording: Recording, func: Function, input: Tensor, dim: int, index: Any) -> Any:
    return indexing.select(recording, input, dim, index) if indexing.is_scalar_index(index) else func(input, dim, index)


@handles(Tensor.narrow, torch.narrow)
def _narrow(recording: Recording, func: Function, input: Tensor, dim: int, start: Any, length: Any) -> Any:
    start, length = (indexing.known_if_possible(recording, bound) for bound in (start, length))
    if any(isinstance(x, Tensor) for x in (start, length)) or isinstance(input, VaryingTensor):
        return indexing.narrowed(recording, input, dim, start, length)
    return func(input, dim, start, length)


@handles(Tensor.item, torch.ops.aten._local_scalar_dense.default)
def _item(recording: Recording, func: Function, tensor: Tensor) -> Any:
    if isinstance(tensor, VaryingTensor):
        tensor = RecordedTensor.over(tensor.fixed_view("item()"))
    if tensor.numel() != 1:
        raise OperandError.at(f"item() needs one element, but the tensor has {tensor.numel()}")
    if tensor.dtype.is_complex:
        return _inspect(recording, func, tensor)
    if tensor.dtype not in COMPUTED:
        tensor = tensor.to(torch.float64 if tensor.dtype.is_floating_point else torch.int64)
    return Number.item_of(recording.read(tensor))


@handles(
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__complex__, Tensor.__index__),
    *(Tensor.is_nonzero, torch.is_nonzero, Tensor.tolist, Tensor.numpy, Tensor.__array__),
)
def _inspect(recording: Recording, func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    value = evaluate(recording, recording.read(tensor), f"{func.__name__.strip('_')}() of a tensor")
    with private.plain_torch():
        result = func(value, *args, **kwargs)
    if hasattr(result, "flags"):
        # It is a copy, so a write to it would be lost.
        result.flags.writeable = False
    return result


@handles(Tensor.__contains__)
def _contains(recording: Recording, func: Function, tensor: Tensor, element: Any) -> Any:
    return _inspect(recording, Tensor.__bool__, (tensor == element).any())


@handles(Tensor.__repr__, Tensor.__format__)
def _describe(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    with private.plain_torch():
        return func(*args, **kwargs)


@handles(Tensor.__deepcopy__)
def _deepcopy(recording: Recording, func: Function, tensor: Tensor, memo: Any) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@handles(Tensor.data_ptr, Tensor.untyped_storage, Tensor.__dlpack__)
def _memory(recording: Recording, func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensor, RecordedTensor):
        raise DataDependenceError.at(f"{func.__name__}() needs memory, which a recorded tensor does not have")
    return func(tensor, *args, **kwargs)


@handles(torch.tensor, torch.as_tensor, torch.asarray)
def _construct(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    data = args[0] if args else kwargs.get("data")
    is_list = type(data) in (list, tuple) and indexing.holds_tensor(data)
    if not (is_list or isinstance(data, Number)):
        return func(*args, **kwargs)
    result = indexing.tensor_from(data, args[1] if len(args) > 1 else kwargs.get("dtype"))
    return result.to(kwargs.get("device") or result.device).requires_grad_(bool(kwargs.get("requires_grad")))


@handles(Tensor.new_tensor)
def _new_tensor(recording: Recording, func: Function, tensor: Tensor, data: Any, **kwargs: Any) -> Any:
    return _construct(
        recording,
        torch.tensor,
        data,
        **{"device": tensor.device, **kwargs, "dtype": kwargs.get("dtype") or tensor.dtype},
    )


@handles(torch.where)
def _where(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    """torch makes tensors of its Python numbers before dispatch, and would take a recorded one for float64."""
    if len(args) != 3 or not any(isinstance(x, Number) for x in args):
        return func(*args, **kwargs)
    kinds = [
        x.array() if isinstance(x, Number) else recording.read(x) if isinstance(x, Tensor) else x for x in args[1:]
    ]
    dtype = promotion.result_type(*kinds)
    choices = [x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype) for x in args[1:]]
    plain = [x.clone() if isinstance(x, Number) else x for x in choices]
    return func(torch.tensor(args[0]) if type(args[0]) is bool else args[0], *plain, **kwargs)


@handles(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(recording: Recording, func: Function, tensor: Tensor, data: Tensor) -> None:
    view = recording.view_of(data)
    # `p.data -= g` ends by assigning p's own memory to it.
    if not view.is_same(recording.view_of(tensor)):
        recording.rebind(tensor, view, "Assigning to .data")


@handles(torch.nn.functional.one_hot)
def _one_hot(recording: Recording, func: Function, input: Tensor, num_classes: int = -1) -> Tensor:
    """For a tensor without memory torch skips its check of the classes, and for another it reads them."""
    if num_classes < 1 or input.dtype is not torch.int64:
        return func(input, num_classes)  # type: ignore[no-any-return]
    classes = checked_index(recording.read(input), num_classes, input.ndim, wraps=False)
    return recording.new_tensor(
        classes.reshape((*classes.shape, 1)).eq(iota([num_classes], 0)).to(torch.int64), on_device=not input.is_cpu
    )


@handles(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(recording: Recording, func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch reads a tensor of sections straight from its memory."""
    known = private.tree_map(lambda x: _inspect(recording, Tensor.tolist, x) if isinstance(x, Tensor) else x, args)
    return func(input, *known, **kwargs)


@handles(torch.lstm)
def _lstm(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    """oneDNN's LSTM is one opaque op. Without it, torch spells out the cells."""
    with private.without_onednn():
        return func(*args, **kwargs)
