"""Ops on tensors whose sizes vary. Each runs its ordinary lowering on padded values, and says what the sizes become.

A rule raises NotLoweredError for a use that it does not cover.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _torch_private as private
from torch_ext._base.errors import IndexRangeError, OperandError
from torch_ext._ir.array import Array, NotLoweredError, Stretch, check, constant, ignoring_padding, window, zeros
from torch_ext._ir.strides import Geometry
from torch_ext._ir.views import write_window
from torch_ext._ops.dynamic.overlap import is_same_part, refuse_crossing
from torch_ext._ops.dynamic.views import unsqueeze, view
from torch_ext._ops.promotion import wrap_dim, wrap_dims
from torch_ext._ops.table import Rules, op_info
from torch_ext._tracing.dynamic_tensor import (
    ZERO,
    DynamicTensor,
    Sizes,
    as_extent,
    bounds_of,
    masked,
    new_tensor,
    read,
    same_size,
    sizes_of,
)
from torch_ext._tracing.extent import Extent
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import current

rules = Rules()

aten = torch.ops.aten
ONE = Extent.constant(1)


class Call(NamedTuple):
    op: private.OpOverload
    named: dict[str, Any]  # its arguments
    keywords: frozenset[str]  # those that were given by name
    device: torch.device
    compute: Callable[..., Any]  # records an op on tensors of fixed sizes

    @property
    def name(self) -> str:
        return private.schema_of(self.op).name

    def run(self, /, **changed: Any) -> Any:
        """Records the op with other arguments, among which an Array stands for a tensor."""
        recording = current()
        named = self.named | private.tree_map(
            lambda x: recording.new_tensor(x, device=self.device) if isinstance(x, Array) else x, changed
        )
        args = tuple(value for name, value in named.items() if name not in self.keywords)
        return self.compute(self.op, args, {name: named[name] for name in self.keywords})

    def result(self, padded: Any, sizes: Sequence[Extent]) -> Any:
        """Gives one or several padded results their sizes."""
        if isinstance(padded, tuple | list):
            return tuple(self.result(part, sizes) for part in padded)
        value = padded if isinstance(padded, Array) else current().read(padded)
        return new_tensor(value, sizes, device=self.device)


Rule = Callable[[Call], Any]


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, Number)


def _broadcast(shapes: Sequence[Sizes], what: str) -> Sizes:
    rank = max(map(len, shapes))
    result = []
    for column in zip(*((ONE,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        sizes = list(dict.fromkeys(size for size in column if size != 1))
        # x[i : i + 1] broadcasts as long as it is not empty.
        if any(size.highest > 1 for size in sizes):
            sizes = [size for size in sizes if not (size.highest == 1 and size.is_usual and size.assume_usual(what))]
        result.append(functools.reduce(lambda a, b: same_size(a, b, what), sizes) if sizes else ONE)
    return tuple(result)


def _fitted(tensor: torch.Tensor, result: Sizes) -> Sizes:
    """Returns the sizes with which an operand is broadcast to the result."""
    own = sizes_of(tensor)
    pairs = zip(own, result[len(result) - len(own) :], strict=True)
    return tuple(
        ONE if size == 1 or (size.highest == 1 < wanted.highest and size.is_usual) else wanted for size, wanted in pairs
    )


@rules.field(
    "dynamic_rule",
    *("clone", "_to_copy", "copy", "fill", "zero", "masked_fill", "tril", "triu", "native_dropout"),
    *("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("bernoulli", "uniform", "normal", "random", "exponential", "poisson", "binomial", "_standard_gamma"),
    dynamic_rule_writes=True,
)
def elementwise(call: Call) -> Any:
    schema = private.schema_of(call.op)
    tensors = {name: value for name, value in call.named.items() if _is_tensor(value)}
    if not tensors or "size" in call.named:
        return _create(call)
    if call.name == "copy_" and len(tensors) == 2 and is_same_part(*tensors.values()):
        return tensors["self"]  # as `x[:i] += y` ends
    sizes = _broadcast([sizes_of(tensor) for tensor in tensors.values()], call.name)
    lowering = op_info(call.op).lowering
    takes_any_padding = lowering is not None and not lowering.needs_valid_padding
    twins = {}
    for name, tensor in tensors.items():
        fitted = _fitted(tensor, sizes)
        value = read(tensor, fitted)
        # Ones keep the padding from failing a check, such as that of an integer's divisor.
        is_checked = not takes_any_padding or not value.dtype.is_floating_point
        value = masked(value, fitted, 1) if is_checked and value.dtype is not torch.bool else value
        twins[name] = current().new_tensor(value, device=tensor.device)
    for name in schema.written:
        if _fitted(tensors[name], sizes) != sizes:
            raise OperandError.at(f"{call.op} cannot write its result of shape {list(sizes)} to {tensors[name]}")
        for other in tensors.values():
            refuse_crossing(other, tensors[name])
    result = call.run(**twins)
    for name in schema.written:
        store(tensors[name], current().read(twins[name]))
    return schema.results_among(call.named) if schema.written else call.result(result, sizes)


def store(target: torch.Tensor, value: Array) -> None:
    if isinstance(target, DynamicTensor):
        target.write(current(), value)
    else:
        current().view_of(target).write(current().scope, value)


@rules.field(
    "dynamic_rule",
    "zeros",
    "ones",
    "empty",
    "full",
    "rand",
    "randn",
    "randint",
    "new_zeros",
    "new_ones",
    "new_empty",
    "new_full",
)
def _create(call: Call) -> Any:
    sizes = [_as_new_size(size) for size in call.named["size"]]
    model = {"self": zeros((), call.named["self"].dtype)} if "self" in call.named else {}
    return call.result(call.run(size=list(bounds_of(sizes)), **model), sizes)


def _as_new_size(size: Any) -> Extent:
    extent = as_extent(size)
    if extent.lowest < 0:
        check(extent.array() >= 0, OperandError, "A tensor cannot have the negative size {}", detail=extent.array())
    return extent.max(0)


@rules.field("dynamic_rule", "empty_strided", "new_empty_strided")
def _create_strided(call: Call) -> Any:
    """Makes zeros and ignores the strides, which decide only how new memory can be viewed."""
    dtype = call.named.get("dtype") or (call.named["self"].dtype if "self" in call.named else torch.get_default_dtype())
    sizes = [_as_new_size(size) for size in call.named["size"]]
    return call.result(zeros(bounds_of(sizes), dtype), sizes)


@rules.field("dynamic_rule", "arange")
def _arange(call: Call) -> Any:
    start, step = call.named.get("start", 0), call.named.get("step", 1)
    if type(start) is not int or step != 1:
        raise NotLoweredError
    size = _as_new_size(call.named["end"] - start)
    return call.result(call.run(end=start + size.bound), [size])


@rules.field("dynamic_rule", "eye")
def _eye(call: Call) -> Any:
    sizes = {name: _as_new_size(call.named[name]) for name in ("n", "m") if name in call.named}
    return call.result(
        call.run(**{name: size.bound for name, size in sizes.items()}), [*sizes.values(), sizes["n"]][:2]
    )


_EXTREMES = ("amax", "amin", "aminmax", "argmax", "argmin", "max", "min")


def lengths_of(sizes: Sizes) -> list[Array | None]:
    return [size.array() if size.known is None else None for size in sizes]


@rules.field("dynamic_rule", *_EXTREMES, "sum", "prod", "mean", "any", "all", "var", "var_mean", "std", "std_mean")
@rules.field("dynamic_rule", "linalg_vector_norm", "logsumexp")
def _reduce(call: Call) -> Any:
    lowering = op_info(call.op).lowering
    if lowering is not None and lowering.is_elementwise:
        return elementwise(call)
    x, dim, keepdim = call.named["self"], call.named.get("dim"), call.named.get("keepdim")
    sizes = sizes_of(x)
    dims = [] if dim == [] and call.name in ("any", "all") else wrap_dims(dim, len(sizes))
    kept = [ONE if k in dims else size for k, size in enumerate(sizes) if keepdim or k not in dims]
    if call.name in _EXTREMES or call.named.get("ord") in (math.inf, -math.inf):
        for size in (sizes[k] for k in dims if sizes[k].lowest <= 0):
            check(size.array() > 0, IndexRangeError, f"There is no {call.name} of an empty slice")
    if call.name.startswith("arg") and dim is None:
        x = view(aten.view.default, x, [-1])
        sizes = sizes_of(x)
    value = read(x)
    with ignoring_padding(value.shape, lengths_of(sizes)):
        results = call.run(self=value)
    return call.result(private.tree_map(lambda y: current().read(y).reshape(bounds_of(kept)), results), kept)


@rules.field("dynamic_rule", "_log_softmax")
def _log_softmax(call: Call) -> Any:
    x, sizes = read(call.named["self"]), sizes_of(call.named["self"])
    with ignoring_padding(x.shape, lengths_of(sizes)):
        return call.result(call.run(self=x), sizes)


def largest_along(x: DynamicTensor, dim: int) -> torch.Tensor:
    """Returns `amax` with `keepdim`, but without a gradient, and with -inf for an empty row."""
    value, dim = read(x), wrap_dim(dim, x.ndim)
    with ignoring_padding(value.shape, lengths_of(x.sizes)):
        largest = value.reduce("max", [dim], keepdim=True)
    return new_tensor(largest, (*x.sizes[:dim], ONE, *x.sizes[dim + 1 :]), device=x.device)


@rules.field("dynamic_rule", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
def _cumulative(call: Call) -> Any:
    """Scans the padded values. No element depends on those after it, so none depends on the padding."""
    return call.result(call.run(self=read(call.named["self"])), sizes_of(call.named["self"]))


@rules.field("dynamic_rule", "native_layer_norm")
def _layer_norm(call: Call) -> Any:
    x, sizes, rank = call.named["input"], sizes_of(call.named["input"]), len(call.named["normalized_shape"])
    if any(size.known is None for size in sizes[-rank:]):
        raise NotLoweredError
    result, *moments = call.run(input=read(x))
    return call.result(result, sizes), *call.result(moments, sizes[:-rank] + (ONE,) * rank)


@rules.field("dynamic_rule", "native_layer_norm_backward")
def _layer_norm_backward(call: Call) -> Any:
    """Runs the op with zeros as padding, so that absent rows add nothing to the gradients of the weights."""
    sizes, rank = sizes_of(call.named["input"]), len(call.named["normalized_shape"])
    if any(size.known is None for size in sizes[-rank:]):
        raise NotLoweredError
    rows = {name: _fitted(call.named[name], sizes) for name in ("grad_out", "input", "mean", "rstd")}
    of_input, *others = call.run(**{name: masked(read(call.named[name], own), own, 0) for name, own in rows.items()})
    return None if of_input is None else call.result(of_input, sizes), *others


_PRODUCTS = {"mm": "mk,kn,mn", "bmm": "bmk,bkn,bmn", "mv": "mk,k,m", "dot": "k,k,", "vdot": "k,k,"}
_PRODUCTS |= {"addmm": _PRODUCTS["mm"], "baddbmm": _PRODUCTS["bmm"], "addmv": _PRODUCTS["mv"]}


@rules.field("dynamic_rule", *_PRODUCTS)
def _multiply(call: Call) -> Any:
    *letters, result = _PRODUCTS[call.name].split(",")
    *addend, left, right = [name for name, value in call.named.items() if _is_tensor(value)]
    sizes: dict[str, Extent] = {}
    for name, word in zip((left, right), letters, strict=True):
        if call.named[name].ndim != len(word):
            raise OperandError.at(f"{call.name} cannot multiply {call.named[left]} and {call.named[right]}")
        for letter, size in zip(word, sizes_of(call.named[name]), strict=True):
            sizes[letter] = same_size(sizes.get(letter, size), size, call.name)
    shape = tuple(sizes[letter] for letter in result)
    shape = _broadcast([shape, *(sizes_of(call.named[name]) for name in addend)], call.name)
    sizes |= dict(zip(result, shape, strict=True))
    twins = {name: read(call.named[name], _fitted(call.named[name], shape)) for name in addend}
    for name, word in zip((left, right), letters, strict=True):
        own = [sizes[letter] for letter in word]
        twins[name] = masked(read(call.named[name], own), own, 0)
    return call.result(call.run(**twins), shape)


@rules.field("dynamic_rule", "cat", "stack")
def _join(call: Call) -> Any:
    parts, dim = call.named["tensors"], call.named.get("dim", 0)
    if call.name == "stack":
        parts = [unsqueeze(aten.unsqueeze.default, part, dim) for part in parts]
    parts = [part for part in parts if sizes_of(part) != (ZERO,)]
    if len({part.ndim for part in parts}) != 1:
        raise OperandError.at(f"{call.name} needs tensors of one rank")
    dim = wrap_dim(dim, parts[0].ndim)
    counts = [sizes_of(part)[dim] for part in parts]
    sizes = [
        sum(column, ZERO) if k == dim else functools.reduce(lambda a, b: same_size(a, b, call.name), column)
        for k, column in enumerate(zip(*map(sizes_of, parts), strict=True))
    ]
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
    result, start = zeros(bounds_of(sizes), dtype), ZERO
    geometry = Geometry.dense(result.shape)
    for part, count in zip(parts, counts, strict=True):
        own = [count if k == dim else size for k, size in enumerate(sizes)]
        value = read(part, own).to(dtype)
        value = value.narrow(dim, 0, min(count.bound, result.shape[dim]))
        stretches = [
            Stretch(k, (start if k == dim else ZERO).array(), size.array(), value.shape[k])
            for k, size in enumerate(own)
            if k == dim or size.known is None
        ]
        result, start = write_window(result, geometry, geometry, (), stretches, value), start + count
    return call.result(result, sizes)


@rules.field("dynamic_rule", "flip")
def _flip(call: Call) -> Any:
    sizes = sizes_of(call.named["self"])
    flipped = current().read(call.run(self=read(call.named["self"])))
    dims = [wrap_dim(dim, len(sizes)) for dim in call.named["dims"]]
    stretches = [
        Stretch(dim, (-size + size.bound).array(), size.array(), size.bound)
        for dim, size in enumerate(sizes)
        if dim in dims and size.known is None
    ]
    return call.result(window(flipped, stretches, constant(0, flipped.dtype)) if stretches else flipped, sizes)


@rules.field("dynamic_rule", "sort", "topk")
def _sort(call: Call) -> Any:
    """Sorts with padding that orders last. The sort is stable, so the padding stays at the end."""
    x, sizes = read(call.named["self"]), list(sizes_of(call.named["self"]))
    dim, dtype = wrap_dim(call.named.get("dim", -1), x.ndim), x.dtype
    is_falling = call.named.get("largest", True) if call.name == "topk" else call.named.get("descending")
    if isinstance(call.named.get("k"), torch.SymInt):
        raise NotLoweredError
    ends = (False, True) if dtype is torch.bool else (-math.inf, math.nan)
    if not (dtype is torch.bool or dtype.is_floating_point):
        ends = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    result = call.run(self=masked(x, sizes, ends[not is_falling]))
    if call.name == "topk":
        count, k = sizes[dim].array(), call.named["k"]
        check(count >= k, OperandError, f"topk cannot take {k} of {{}} elements", detail=count)
        sizes[dim] = Extent.constant(k)
    return call.result(result, sizes)


def rule_for(op: private.OpOverload) -> Rule | None:
    """Returns the op's dynamic rule. A pointwise op needs none of its own."""
    info = op_info(op)
    if info.dynamic_rule is not None:
        return info.dynamic_rule if info.dynamic_rule_writes or not private.schema_of(op).written else None
    is_pointwise = torch.Tag.pointwise in op.tags or (info.lowering is not None and info.lowering.is_elementwise)
    return elementwise if is_pointwise else None
