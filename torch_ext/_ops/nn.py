"""Activations and normalisations."""

import math
from collections.abc import Sequence

from torch_ext._errors import OperandError
from torch_ext._ops.promotion import Operand, cast, require_float, wrap_dims
from torch_ext._ops.reductions import mean
from torch_ext._ops.registry import elementwise, lowers
from torch_ext._ops.special import erf, exp, expm1, log, log1p, sigmoid, sqrt, tanh
from torch_ext._record.array import Array, NotLoweredError, where


@elementwise("relu")
def relu(x: Array) -> Array:
    return x.max(0)


@elementwise("leaky_relu")
def leaky_relu(x: Array, negative_slope: Operand = 0.01) -> Array:
    require_float("leaky_relu", x)
    return where(x > 0, x, x * cast(negative_slope, x.dtype))


@elementwise("elu")
def elu(x: Array, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Array:
    require_float("elu", x)
    negative = expm1(x * cast(input_scale, x.dtype)) * cast(alpha, x.dtype)
    return where(x > 0, x, negative) * cast(scale, x.dtype)


@elementwise("hardtanh")
def hardtanh(x: Array, min_val: Operand = -1, max_val: Operand = 1) -> Array:
    if not x.dtype.is_floating_point:
        raise NotLoweredError
    return x.max(cast(min_val, x.dtype)).min(cast(max_val, x.dtype))


@elementwise("gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    require_float("gelu", x)
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    if approximate != "none":
        raise OperandError.at(f"gelu's approximate must be 'none' or 'tanh', but is {approximate!r}")
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@elementwise("silu")
def silu(x: Array) -> Array:
    require_float("silu", x)
    return x * sigmoid(x)


@elementwise("softplus")
def softplus(x: Array, beta: Operand = 1, threshold: Operand = 20) -> Array:
    require_float("softplus", x)
    sharpness = cast(beta, x.dtype)
    return where(x * sharpness > cast(threshold, x.dtype), x, log1p(exp(x * sharpness)) / sharpness)


def _shifted(name: str, x: Array, dim: int) -> tuple[Array, list[int]]:
    require_float(name, x)
    dims = wrap_dims(dim, x.ndim)
    return x - x.reduce("max", dims, keepdim=True), dims


@lowers("_softmax")
def softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    shifted, dims = _shifted("softmax", x, dim)
    weights = exp(shifted)
    return weights * (1 / weights.reduce("add", dims, keepdim=True))


@lowers("_log_softmax")
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    shifted, dims = _shifted("log_softmax", x, dim)
    return shifted - log(exp(shifted).reduce("add", dims, keepdim=True))


@lowers("native_layer_norm")
def layer_norm(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    affine = [term for term in (weight, bias) if term is not None]
    if (
        not shape
        or x.size == 0
        or any(found != tuple(shape) for found in (x.shape[-len(shape) :], *(t.shape for t in affine)))
    ):
        raise NotLoweredError
    require_float("layer_norm", x, *affine)
    dims = range(x.ndim - len(shape), x.ndim)
    centre = mean(x, dims, True)
    centred = x - centre
    scale = 1 / sqrt(mean(centred * centred, dims, True) + cast(eps, x.dtype))
    result = centred * scale
    result = result if weight is None else result * weight
    return result if bias is None else result + bias, centre, scale
