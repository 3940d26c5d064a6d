"""Counts of elements by bin."""

import math

import torch

from torch_ext._base.errors import OperandError
from torch_ext._ir.array import Array, NotLoweredError, check, constant, where, zeros
from torch_ext._ops.indexing import scatter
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
