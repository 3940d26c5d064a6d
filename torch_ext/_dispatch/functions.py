"""torch functions that must be caught before dispatch, because they would look at a tensor's value."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from torch_ext import _torch_private as private
from torch_ext._base.errors import DataDependenceError, OperandError
from torch_ext._dispatch import indexing
from torch_ext._dispatch.function_mode import needs_gradient
from torch_ext._ir.array import iota, require
from torch_ext._ir.dtypes import COMPUTED
from torch_ext._ops import promotion
from torch_ext._ops.dynamic import products
from torch_ext._ops.indexing import checked_index
from torch_ext._ops.table import Function, Rules
from torch_ext._storage.aliases import link_undecided
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private import functorch
from torch_ext._tracing.concrete import evaluate
from torch_ext._tracing.dynamic_tensor import DynamicTensor, sizes_of
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording

rules = Rules()


@rules.handles(Tensor.__getitem__)
def _get_item(recording: Recording, func: Function, tensor: Tensor, index: Any) -> Any:
    return func(*indexing.resolve(recording, tensor, index))


@rules.handles(Tensor.__setitem__)
def _set_item(recording: Recording, func: Function, tensor: Tensor, index: Any, value: Any) -> None:
    part, rest = indexing.resolve(recording, tensor, index)
    if isinstance(value, Number) and part.dtype in COMPUTED:
        value = indexing.number_as(recording, value, part.dtype)
    is_basic = all(x is None or x is Ellipsis or isinstance(x, int | slice) for x in private.tree_leaves(rest))
    if isinstance(rest, Tensor) and (rest.dtype, rest.ndim) == (torch.bool, 0) and getattr(value, "ndim", 0) == 0:
        # torch would ask for the mask's value.
        func(part[None], rest[None], value)
    elif not (is_basic and any(isinstance(x, DynamicTensor) for x in (part, value))):
        func(part, rest, value)
    elif isinstance(value, Tensor):
        # torch's own assignment would ask whether the sizes are equal.
        part = part[rest]
        while value.ndim > part.ndim and sizes_of(value)[0].bound == 1:
            value = value.squeeze(0)
        part.copy_(value)
    else:
        part[rest].fill_(value)


@rules.handles(Tensor.__len__)
def _length(recording: Recording, func: Function, tensor: Tensor) -> Any:
    return tensor.sizes[0].assume_usual("len()") if isinstance(tensor, DynamicTensor) else func(tensor)


@rules.handles(torch.nn.functional.multi_head_attention_forward, Tensor.__rmatmul__)
def _calling_matmul(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    with private.symbolic_matmul() if recording.symbols else contextlib.nullcontext():
        return func(*args, **kwargs)


@rules.handles(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    varies = any(isinstance(x, DynamicTensor) for x in args) and all(isinstance(x, Tensor) for x in args)
    if varies and len(args) == 2 and not kwargs:
        return products.matmul(*args)
    return _calling_matmul(recording, func, *args, **kwargs)


@rules.handles(torch.nn.functional.linear)
def _linear(recording: Recording, func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not products.folding_moves_padding(input, weight):
        return _calling_matmul(recording, func, input, weight, bias)
    product = products.matmul(input, weight.t())
    return product if bias is None else product + bias


@rules.handles(Tensor.select, torch.select)
def _select(recording: Recording, func: Function, input: Tensor, dim: int, index: Any) -> Any:
    return indexing.select(recording, input, dim, index) if indexing.is_scalar_index(index) else func(input, dim, index)


@rules.handles(Tensor.narrow, torch.narrow)
def _narrow(recording: Recording, func: Function, input: Tensor, dim: int, start: Any, length: Any) -> Any:
    start, length = (indexing.known_if_possible(recording, bound) for bound in (start, length))
    if any(isinstance(x, Tensor) for x in (start, length)) or isinstance(input, DynamicTensor):
        return indexing.narrowed(recording, input, dim, start, length)
    return func(input, dim, start, length)


@rules.handles(Tensor.item, torch.ops.aten._local_scalar_dense.default)
def _item(recording: Recording, func: Function, tensor: Tensor) -> Any:
    if isinstance(tensor, DynamicTensor):
        tensor = RecordedTensor.over(tensor.fixed_view("item()"))
    if tensor.numel() != 1:
        raise OperandError.at(f"item() needs one element, but the tensor has {tensor.numel()}")
    if tensor.dtype.is_complex:
        return _inspect(recording, func, tensor)
    if tensor.dtype not in COMPUTED:
        tensor = tensor.to(torch.float64 if tensor.dtype.is_floating_point else torch.int64)
    return Number.item_of(recording.read(tensor))


@rules.handles(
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


@rules.handles(Tensor.__contains__)
def _contains(recording: Recording, func: Function, tensor: Tensor, element: Any) -> Any:
    return _inspect(recording, Tensor.__bool__, (tensor == element).any())


@rules.handles(Tensor.__repr__, Tensor.__format__)
def _describe(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    with private.plain_torch():
        return func(*args, **kwargs)


@rules.handles(Tensor.__deepcopy__)
def _deepcopy(recording: Recording, func: Function, tensor: Tensor, memo: Any) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@rules.handles(Tensor.data_ptr, Tensor.untyped_storage, Tensor.__dlpack__)
def _memory(recording: Recording, func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensor, RecordedTensor):
        raise DataDependenceError.at(f"{func.__name__}() needs memory, which a recorded tensor does not have")
    return func(tensor, *args, **kwargs)


@rules.handles(torch.tensor, torch.as_tensor, torch.asarray)
def _construct(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    data = args[0] if args else kwargs.get("data")
    is_list = type(data) in (list, tuple) and indexing.holds_tensor(data)
    if not (is_list or isinstance(data, Number)):
        return func(*args, **kwargs)
    result = indexing.tensor_from(data, args[1] if len(args) > 1 else kwargs.get("dtype"))
    return result.to(kwargs.get("device") or result.device).requires_grad_(bool(kwargs.get("requires_grad")))


@rules.handles(Tensor.new_tensor)
def _new_tensor(recording: Recording, func: Function, tensor: Tensor, data: Any, **kwargs: Any) -> Any:
    return _construct(
        recording,
        torch.tensor,
        data,
        **{"device": tensor.device, **kwargs, "dtype": kwargs.get("dtype") or tensor.dtype},
    )


@rules.handles(torch.where)
def _where(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    """Records `where` with recorded numbers promoted as Python's.

    torch makes tensors of its Python numbers before dispatch, and would take a recorded one for float64.
    """
    if len(args) != 3 or not any(isinstance(x, Number) for x in args):
        return func(*args, **kwargs)
    kinds = [
        x.array() if isinstance(x, Number) else recording.read(x) if isinstance(x, Tensor) else x for x in args[1:]
    ]
    dtype = promotion.result_type(*kinds)
    choices = [x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype) for x in args[1:]]
    plain = [x.clone() if isinstance(x, Number) else x for x in choices]
    return func(torch.tensor(args[0]) if type(args[0]) is bool else args[0], *plain, **kwargs)


@rules.handles(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(recording: Recording, func: Function, tensor: Tensor, data: Tensor) -> None:
    view = recording.view_of(data)
    # `p.data -= g` ends by assigning p's own memory to it.
    if not view.is_same(recording.view_of(tensor)):
        recording.rebind(tensor, view, "Assigning to .data")


@rules.handles(torch.nn.functional.one_hot)
def _one_hot(recording: Recording, func: Function, input: Tensor, num_classes: int = -1) -> Tensor:
    """Records `one_hot` with a run-time check of the classes.

    For a tensor without memory torch skips its check of the classes, and for another it reads them.
    """
    if num_classes < 1 or input.dtype is not torch.int64:
        return func(input, num_classes)  # type: ignore[no-any-return]
    classes = checked_index(recording.read(input), num_classes, input.ndim, wraps=False)
    return recording.new_tensor(
        classes.reshape((*classes.shape, 1)).eq(iota([num_classes], 0)).to(torch.int64), device=input.device
    )


_REDUCTIONS: dict[str, Function] = {"none": lambda x: x, "mean": torch.mean, "sum": torch.sum}


@rules.handles(torch.nn.functional.gaussian_nll_loss)
def _gaussian_nll_loss(
    recording: Recording, func: Function, input: Tensor, target: Tensor, var: Any, **options: Any
) -> Any:
    """Checks the variance when the program runs, where torch's Python would look at it now."""
    reduce = _REDUCTIONS.get(options["reduction"])
    if not isinstance(var, Tensor) or isinstance(var, Number) or reduce is None:
        return func(input, target, var if reduce else 1.0, **options)
    if var.shape == input.shape[:-1] and input.ndim:
        var = var.unsqueeze(-1)
    elif var.ndim != input.ndim or [n for n, m in zip(var.shape, input.shape, strict=True) if n != m] not in ([], [1]):
        raise ValueError(f"A variance of shape {list(var.shape)} does not fit an input of shape {list(input.shape)}")
    require(~recording.read((var < 0).any()), lambda _: ValueError("The variance has a negative element"))
    # In torch a gradient passes through the floor, and a tangent does not.
    if recording.autograd.forward_levels:
        raise functorch.NeedsTorchError("forward mode goes on under no_grad")
    floored = var.clone()
    with torch.no_grad():
        floored.clamp_(min=options["eps"])
    constant = math.log(math.tau) if options["full"] else 0.0
    return reduce((floored.log() + (input - target).square() / floored + constant) / 2)


@rules.handles(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(recording: Recording, func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Evaluates a tensor of sections, which torch would read straight from memory."""
    known = private.tree_map(lambda x: _inspect(recording, Tensor.tolist, x) if isinstance(x, Tensor) else x, args)
    return func(input, *known, **kwargs)


_REAL_FUNCTIONS = "sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh erf sigmoid"


@rules.handles(*(getattr(owner, name) for owner in (torch, Tensor) for name in _REAL_FUNCTIONS.split()))
def _real_function(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    """Keeps a function of a recorded number a number, in double precision."""
    if len(args) != 1 or kwargs or not isinstance(args[0], Number):
        return func(*args, **kwargs)
    return Number.item_of(recording.read(func(args[0].to(torch.float64, copy=True))))


@rules.handles(torch.add, torch.sub, Tensor.add, Tensor.sub, Tensor.add_, Tensor.sub_)
def _add(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    """Multiplies by a recorded `alpha` first where there is a gradient, as torch's formula would ask for its value."""
    if isinstance(kwargs.get("alpha"), Number) and len(args) == 2 and needs_gradient(args):
        return func(args[0], args[1] * kwargs.pop("alpha"), **kwargs)
    return func(*args, **kwargs)


@rules.handles(
    *(torch.reshape, Tensor.reshape, Tensor.reshape_as, torch.flatten, Tensor.flatten, torch.ravel, Tensor.ravel),
    Tensor.contiguous,
)
def _view_or_copy(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    """Records an op that gives a view if the strides allow. Where they are not known, neither is assumed."""
    source = args[0] if args else kwargs.get("input")
    if type(source) is not RecordedTensor or not source.cell.has_unknown_strides or source.ndim < 2:
        return func(*args, **kwargs)
    result = func(source.clone(memory_format=torch.contiguous_format), *args[1:], **kwargs)
    link_undecided(result.cell, source.cell)
    return result
