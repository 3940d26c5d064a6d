"""Counts of elements by bin."""

import math

import torch

from torch_ext._base.errors import DataDependenceError, OperandError
from torch_ext._ir.array import Array, NotLoweredError, check, constant, where, zeros
from torch_ext._ops.indexing import scatter
from torch_ext._ops.lowering import Lowering
from torch_ext._ops.table import Rules

rules = Rules()


@rules.lowers("histc.")
def histc(x: Array, bins: int = 100, min: Array | float = 0, max: Array | float = 0) -> Array:
    """Counts elements into bins. It takes integers too, as torch does on every device but the CPU."""
    is_fixed = not (isinstance(min, Array) or isinstance(max, Array))
    if x.dtype in (torch.bool, torch.float16, torch.bfloat16) or bins < 1:
        raise NotLoweredError
    if is_fixed and not -math.inf < min <= max < math.inf:
        raise NotLoweredError
    if x.size == 0:
        return zeros((bins,), x.dtype)
    dtype = x.dtype if x.dtype.is_floating_point else torch.float64
    values = x.reshape([x.size]).to(dtype)
    low, high = (bound.to(dtype) if isinstance(bound, Array) else constant(bound, dtype) for bound in (min, max))
    if not is_fixed or min == max:
        is_open = low.eq(high)
        low, high = where(is_open, values.reduce("min"), low), where(is_open, values.reduce("max"), high)
        is_range = (low > -math.inf) & (low <= high) & (high < math.inf)
        check(is_range, OperandError, "histc needs a range that is finite, with min at most max")
        margin = low.eq(high).to(dtype)
        low, high = low - margin, high + margin
    is_counted = (values >= low) & (values <= high)
    places = where(is_counted, (values - low) * bins / (high - low), 0).to(torch.int64).min(bins - 1)
    return scatter(zeros((bins,), x.dtype), [0], [places], is_counted.to(x.dtype), "add")


def bincount(x: Array, weights: Array | None = None, minlength: int = 0) -> Array:
    """Counts whole numbers, which must fit into `minlength` bins."""
    if x.ndim != 1 or x.dtype.is_floating_point or x.dtype is torch.bool:
        raise OperandError.at(f"bincount takes a vector of integers, not {x.dtype} of shape {list(x.shape)}")
    if weights is not None and weights.shape != x.shape:
        raise OperandError.at(f"bincount has {x.size} values, and weights of shape {list(weights.shape)}")
    if minlength < 1:
        raise NotLoweredError
    if x.size == 0:
        return zeros((minlength,), torch.int64)
    places = x.to(torch.int64)
    lowest, highest = places.reduce("min"), places.reduce("max")
    check(lowest >= 0, OperandError, "bincount has met the negative number {}", detail=lowest)
    advice = "In compiled code its result has exactly minlength bins. Give it more."
    check(highest < minlength, DataDependenceError, "bincount has no bin for the number {}", advice, detail=highest)
    if weights is None:
        amounts = constant(1, torch.int64).expand(x.shape)
    else:
        amounts = weights if weights.dtype is torch.float32 else weights.to(torch.float64)
    return scatter(zeros((minlength,), amounts.dtype), [0], [places], amounts, "add")


rules.add("bincount.", checked_lowering=Lowering(bincount))
