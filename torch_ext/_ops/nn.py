"""Activations. gelu, softmax and the normalisations are composites."""

import torch

from torch_ext._ir.array import Array, NotLoweredError, where
from torch_ext._ops.promotion import Operand, cast, cast_exactly, require_float, wrap_dims
from torch_ext._ops.special import exp, expm1, log, log1p, sigmoid
from torch_ext._ops.table import Rules

rules = Rules()


@rules.elementwise("relu")
def relu(x: Array) -> Array:
    return x.max(0)


@rules.elementwise("leaky_relu")
def leaky_relu(x: Array, negative_slope: Operand = 0.01) -> Array:
    require_float("leaky_relu", x)
    return where(x > 0, x, x * cast(negative_slope, x.dtype))


@rules.elementwise("elu")
def elu(x: Array, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Array:
    require_float("elu", x)
    negative = expm1(x * cast(input_scale, x.dtype)) * cast(alpha, x.dtype)
    return where(x > 0, x, negative) * cast(scale, x.dtype)


@rules.elementwise("hardtanh")
def hardtanh(x: Array, min_val: Operand = -1, max_val: Operand = 1) -> Array:
    if x.dtype is torch.bool or (
        x.dtype is torch.uint8 and not all(type(n) is int and n >= 0 for n in (min_val, max_val))
    ):
        raise NotLoweredError
    convert = cast if x.dtype.is_floating_point else cast_exactly
    return x.max(convert(min_val, x.dtype)).min(convert(max_val, x.dtype))


@rules.elementwise("silu")
def silu(x: Array) -> Array:
    require_float("silu", x)
    return x * sigmoid(x)


@rules.elementwise("softplus")
def softplus(x: Array, beta: Operand = 1, threshold: Operand = 20) -> Array:
    require_float("softplus", x)
    sharpness = cast(beta, x.dtype)
    return where(x * sharpness > cast(threshold, x.dtype), x, log1p(exp(x * sharpness)) / sharpness)


@rules.lowers("_log_softmax")
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    require_float("log_softmax", x)
    dims = wrap_dims(dim, x.ndim)
    shifted = x - x.reduce("max", dims, keepdim=True, may_drop_nan=True)
    return shifted - log(exp(shifted).reduce("add", dims, keepdim=True))
