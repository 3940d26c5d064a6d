"""Counts of elements by bin."""

import math

import torch

from torch_ext._base.errors import OperandError
from torch_ext._ir.array import Array, NotLoweredError, check, constant, where, zeros
from torch_ext._ops.indexing import scatter
from torch_ext._ops.table import Rules

rules = Rules()


@rules.lowers("histc.")
def histc(x: Array, bins: int = 100, min: float = 0, max: float = 0) -> Array:
    """Counts elements into bins. It takes integers too, as torch does on every device but the CPU."""
    if isinstance(min, Array) or isinstance(max, Array) or x.dtype in (torch.bool, torch.float16, torch.bfloat16):
        raise NotLoweredError
    if bins < 1 or not -math.inf < min <= max < math.inf:
        raise NotLoweredError
    if x.size == 0:
        return zeros((bins,), x.dtype)
    dtype = x.dtype if x.dtype.is_floating_point else torch.float64
    values, low, high = x.reshape([x.size]).to(dtype), constant(min, dtype), constant(max, dtype)
    if min == max:
        low, high = values.reduce("min"), values.reduce("max")
        check((abs(low) < math.inf) & (abs(high) < math.inf), OperandError, "histc needs a range that is finite")
        margin = low.eq(high).to(dtype)
        low, high = low - margin, high + margin
    is_counted = (values >= low) & (values <= high)
    places = where(is_counted, (values - low) * bins / (high - low), 0).to(torch.int64).min(bins - 1)
    return scatter(zeros((bins,), x.dtype), [0], [places], is_counted.to(x.dtype), "add")
