"""Ops on tensors whose sizes vary. Each runs its ordinary lowering on padded values, and says what the sizes become.

A rule raises NotLoweredError for a use that it does not cover.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _ops
from torch_ext import _torch_private as private
from torch_ext._errors import IndexRangeError, OperandError
from torch_ext._graph.array import Array, NotLoweredError, Stretch, check, constant, ignoring_padding, window, zeros
from torch_ext._graph.strides import Geometry
from torch_ext._graph.views import write_window
from torch_ext._ops.promotion import require_float, wrap_dim, wrap_dims
from torch_ext._ops.special import exp
from torch_ext._record.number import Number
from torch_ext._record.recording import current
from torch_ext._varying.extent import Extent
from torch_ext._varying.overlap import is_same_part, refuse_crossing
from torch_ext._varying.tensor import (
    ZERO,
    Sizes,
    VaryingTensor,
    as_extent,
    bounds_of,
    masked,
    new_tensor,
    read,
    same_size,
    sizes_of,
)
from torch_ext._varying.views import VIEW_RULES

aten = torch.ops.aten
ONE = Extent.constant(1)


class Call(NamedTuple):
    op: private.OpOverload
    named: dict[str, Any]  # its arguments
    keywords: frozenset[str]  # those that were given by name
    on_device: bool
    compute: Callable[..., Any]  # records an op on tensors of fixed sizes

    @property
    def name(self) -> str:
        return private.schema_of(self.op).name

    def run(self, /, **changed: Any) -> Any:
        """The op with other arguments, among which an Array stands for a tensor."""
        recording = current()
        named = self.named | private.tree_map(
            lambda x: recording.new_tensor(x, on_device=self.on_device) if isinstance(x, Array) else x, changed
        )
        args = tuple(value for name, value in named.items() if name not in self.keywords)
        return self.compute(self.op, args, {name: named[name] for name in self.keywords})

    def result(self, padded: Any, sizes: Sequence[Extent]) -> Any:
        """Gives one or several padded results their sizes."""
        if isinstance(padded, tuple | list):
            return tuple(self.result(part, sizes) for part in padded)
        value = padded if isinstance(padded, Array) else current().read(padded)
        return new_tensor(value, sizes, on_device=self.on_device)


Rule = Callable[[Call], Any]
RULES: dict[str, Rule] = {}
WRITING_RULES: set[Rule] = set()  # those that also serve the forms which write in place


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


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
    """The sizes with which an operand is broadcast to the result."""
    own = sizes_of(tensor)
    pairs = zip(own, result[len(result) - len(own) :], strict=True)
    return tuple(
        ONE if size == 1 or (size.highest == 1 < wanted.highest and size.is_usual) else wanted for size, wanted in pairs
    )


@rule(
    *("clone", "_to_copy", "copy", "fill", "zero", "masked_fill", "tril", "triu", "native_dropout"),
    *("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("bernoulli", "uniform", "normal", "random", "exponential"),
)
def elementwise(call: Call) -> Any:
    schema = private.schema_of(call.op)
    tensors = {name: value for name, value in call.named.items() if _is_tensor(value)}
    if not tensors or "size" in call.named:
        return _create(call)
    if call.name == "copy_" and len(tensors) == 2 and is_same_part(*tensors.values()):
        return tensors["self"]  # as `x[:i] += y` ends
    sizes = _broadcast([sizes_of(tensor) for tensor in tensors.values()], call.name)
    is_lowered = _ops.lowering_for(call.op) is not None
    twins = {}
    for name, tensor in tensors.items():
        fitted = _fitted(tensor, sizes)
        value = read(tensor, fitted)
        # Ones keep the padding from failing a check, such as that of an integer's divisor.
        is_checked = not is_lowered or call.name.startswith("bernoulli") or not value.dtype.is_floating_point
        value = masked(value, fitted, 1) if is_checked and value.dtype is not torch.bool else value
        twins[name] = current().new_tensor(value, on_device=not tensor.is_cpu)
    for name in schema.written:
        if _fitted(tensors[name], sizes) != sizes:
            raise OperandError.at(f"{call.op} cannot write its result of shape {list(sizes)} to {tensors[name]}")
        for other in tensors.values():
            refuse_crossing(other, tensors[name])
    result = call.run(**twins)
    for name in schema.written:
        store(tensors[name], current().read(twins[name]))
    return schema.results_among(call.named) if schema.written else call.result(result, sizes)


WRITING_RULES.add(elementwise)


def store(target: torch.Tensor, value: Array) -> None:
    if isinstance(target, VaryingTensor):
        target.write(current(), value)
    else:
        current().view_of(target).write(current().scope, value)


@rule("zeros", "ones", "empty", "full", "rand", "randn", "randint", "new_zeros", "new_ones", "new_empty", "new_full")
def _create(call: Call) -> Any:
    sizes = [_as_new_size(size) for size in call.named["size"]]
    model = {"self": zeros((), call.named["self"].dtype)} if "self" in call.named else {}
    return call.result(call.run(size=list(bounds_of(sizes)), **model), sizes)


def _as_new_size(size: Any) -> Extent:
    extent = as_extent(size)
    if extent.lowest < 0:
        check(extent.array() >= 0, OperandError, "A tensor cannot have the negative size {}", detail=extent.array())
    return extent.max(0)


@rule("empty_strided", "new_empty_strided")
def _create_strided(call: Call) -> Any:
    """The strides of new memory decide nothing but how it can be viewed."""
    dtype = call.named.get("dtype") or (call.named["self"].dtype if "self" in call.named else torch.get_default_dtype())
    sizes = [_as_new_size(size) for size in call.named["size"]]
    return call.result(zeros(bounds_of(sizes), dtype), sizes)


@rule("arange")
def _arange(call: Call) -> Any:
    start, step = call.named.get("start", 0), call.named.get("step", 1)
    if type(start) is not int or step != 1:
        raise NotLoweredError
    size = _as_new_size(call.named["end"] - start)
    return call.result(call.run(end=start + size.bound), [size])


@rule("eye")
def _eye(call: Call) -> Any:
    sizes = {name: _as_new_size(call.named[name]) for name in ("n", "m") if name in call.named}
    return call.result(
        call.run(**{name: size.bound for name, size in sizes.items()}), [*sizes.values(), sizes["n"]][:2]
    )


_EXTREMES = ("amax", "amin", "aminmax", "argmax", "argmin", "max", "min")


def lengths_of(sizes: Sizes) -> list[Array | None]:
    return [size.array() if size.known is None else None for size in sizes]


@rule(*_EXTREMES, "sum", "prod", "mean", "any", "all", "var", "var_mean", "std", "std_mean")
@rule("linalg_vector_norm", "logsumexp")
def _reduce(call: Call) -> Any:
    lowering = _ops.lowering_for(call.op)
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
        x = VIEW_RULES["view."](aten.view.default, x, [-1])
        sizes = sizes_of(x)
    value = read(x)
    with ignoring_padding(value.shape, lengths_of(sizes)):
        results = call.run(self=value)
    return call.result(private.tree_map(lambda y: current().read(y).reshape(bounds_of(kept)), results), kept)


@rule("_softmax", "_log_softmax")
def _softmax(call: Call) -> Any:
    x, sizes = read(call.named["self"]), sizes_of(call.named["self"])
    dims = wrap_dims(call.named["dim"], x.ndim)
    with ignoring_padding(x.shape, lengths_of(sizes)):
        if call.name == "_log_softmax":
            return call.result(call.run(self=x), sizes)
        require_float("softmax", x)
        weights = exp(x - x.reduce("max", dims, keepdim=True))
        return call.result((weights * (1 / weights.reduce("add", dims, keepdim=True))).rounded(), sizes)


def largest_of_rows(x: VaryingTensor) -> torch.Tensor:
    """Without a gradient, and -inf for an empty row, where `amax` raises."""
    value = read(x)
    with ignoring_padding(value.shape, lengths_of(x.sizes)):
        largest = value.reduce("max", [x.ndim - 1], keepdim=True)
    return new_tensor(largest, (*x.sizes[:-1], ONE), on_device=not x.is_cpu)


@rule("cumsum", "cumprod")
def _cumulative(call: Call) -> Any:
    """No element depends on those after it, so none depends on the padding."""
    return call.result(call.run(self=read(call.named["self"])), sizes_of(call.named["self"]))


@rule("native_layer_norm")
def _layer_norm(call: Call) -> Any:
    x, sizes, rank = call.named["input"], sizes_of(call.named["input"]), len(call.named["normalized_shape"])
    if any(size.known is None for size in sizes[-rank:]):
        raise NotLoweredError
    result, *moments = call.run(input=read(x))
    return call.result(result, sizes), *call.result(moments, sizes[:-rank] + (ONE,) * rank)


@rule("native_layer_norm_backward")
def _layer_norm_backward(call: Call) -> Any:
    """With zeros as their padding, the rows that are not there add nothing to the gradients of the weights."""
    sizes, rank = sizes_of(call.named["input"]), len(call.named["normalized_shape"])
    if any(size.known is None for size in sizes[-rank:]):
        raise NotLoweredError
    rows = {name: _fitted(call.named[name], sizes) for name in ("grad_out", "input", "mean", "rstd")}
    of_input, *others = call.run(**{name: masked(read(call.named[name], own), own, 0) for name, own in rows.items()})
    return None if of_input is None else call.result(of_input, sizes), *others


_PRODUCTS = {"mm": "mk,kn,mn", "bmm": "bmk,bkn,bmn", "mv": "mk,k,m", "dot": "k,k,", "vdot": "k,k,"}
_PRODUCTS |= {"addmm": _PRODUCTS["mm"], "baddbmm": _PRODUCTS["bmm"], "addmv": _PRODUCTS["mv"]}


@rule(*_PRODUCTS)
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


@rule("cat", "stack")
def _join(call: Call) -> Any:
    parts, dim = call.named["tensors"], call.named.get("dim", 0)
    if call.name == "stack":
        parts = [VIEW_RULES["unsqueeze"](aten.unsqueeze.default, part, dim) for part in parts]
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


@rule("flip")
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


@rule("sort", "topk")
def _sort(call: Call) -> Any:
    """The order is stable, so padding that is as late in it as anything can be stays at the end."""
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
    schema, lowering = private.schema_of(op), _ops.lowering_for(op)
    found = RULES.get(schema.name.removesuffix("_") if schema.written else schema.name)
    if found is None and (torch.Tag.pointwise in op.tags or (lowering is not None and lowering.is_elementwise)):
        found = elementwise
    return found if not schema.written or found in WRITING_RULES else None
