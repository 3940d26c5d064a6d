"""What autograd dispatches for activations, softmax, layer norm and dropout."""

import math
from collections.abc import Sequence

import torch

from torch_ext._base.errors import OperandError
from torch_ext._ir.array import Array, NotLoweredError, check, where
from torch_ext._ops.elementwise import mul
from torch_ext._ops.promotion import Operand, cast, promote, require_float, wrap_dim, wrap_dims
from torch_ext._ops.reductions import mean
from torch_ext._ops.special import erf, exp, sigmoid, tanh
from torch_ext._ops.table import Rules

rules = Rules()


def _floats(name: str, *operands: Array) -> list[Array]:
    promoted = promote(*operands)
    require_float(name, *promoted)
    return promoted


@rules.elementwise("threshold_backward")
def threshold_backward(grad: Array, x: Array, threshold: Operand) -> Array:
    grad, x = promote(grad, x)
    return where(x <= cast(threshold, x.dtype), 0, grad)


@rules.elementwise("sigmoid_backward")
def sigmoid_backward(grad: Array, y: Array) -> Array:
    grad, y = _floats("sigmoid_backward", grad, y)
    return grad * (1 - y) * y


@rules.elementwise("tanh_backward")
def tanh_backward(grad: Array, y: Array) -> Array:
    grad, y = _floats("tanh_backward", grad, y)
    return grad * (1 - y * y)


@rules.elementwise("silu_backward")
def silu_backward(grad: Array, x: Array) -> Array:
    grad, x = _floats("silu_backward", grad, x)
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@rules.elementwise("gelu_backward")
def gelu_backward(grad: Array, x: Array, *, approximate: str = "none") -> Array:
    grad, x = _floats("gelu_backward", grad, x)
    if approximate == "none":
        density = exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        return grad * (0.5 * (1 + erf(x * math.sqrt(0.5))) + x * density)
    if approximate != "tanh":
        raise NotLoweredError
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    gate = tanh(scale * (x + cubic * (x * x * x)))
    return grad * (0.5 * (1 + gate) + 0.5 * x * (1 - gate * gate) * (scale * (1 + 3 * cubic * (x * x))))


def _require_invertible(name: str, slope: Operand) -> None:
    """Refuses a gradient that the result of an in-place op cannot give.

    After the op has run in place, only the sign of its result says on which side its input was.
    """
    cause = f"{name} in place has no gradient with a negative slope"
    if isinstance(slope, Array):
        check(slope >= 0, OperandError, cause)
    elif slope < 0:
        raise OperandError.at(cause, "Use inplace=False.")


@rules.elementwise("elu_backward")
def elu_backward(grad: Array, alpha: Operand, scale: Operand, input_scale: Operand, is_result: bool, x: Array) -> Array:
    grad, x = _floats("elu_backward", grad, x)
    if is_result:
        _require_invertible("elu", alpha)
    alpha, scale, input_scale = (cast(number, x.dtype) for number in (alpha, scale, input_scale))
    below = x + alpha * scale if is_result else alpha * scale * exp(x * input_scale)
    return grad * where(x <= 0, input_scale * below, scale)


@rules.elementwise("leaky_relu_backward")
def leaky_relu_backward(grad: Array, x: Array, negative_slope: Operand, is_result: bool) -> Array:
    grad, x = _floats("leaky_relu_backward", grad, x)
    if is_result:
        _require_invertible("leaky_relu", negative_slope)
    return where(x > 0, grad, grad * cast(negative_slope, x.dtype))


@rules.elementwise("hardtanh_backward")
def hardtanh_backward(grad: Array, x: Array, min_val: Operand, max_val: Operand) -> Array:
    grad, x = _floats("hardtanh_backward", grad, x)
    return where((x <= cast(min_val, x.dtype)) | (x >= cast(max_val, x.dtype)), 0, grad)


@rules.elementwise("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Array, x: Array, lambd: Operand) -> Array:
    grad, x = _floats("The gradient of a shrink", grad, x)
    return where(abs(x) <= cast(lambd, x.dtype).rounded(), 0, grad)


@rules.elementwise("softplus_backward")
def softplus_backward(grad: Array, x: Array, beta: Operand, threshold: Operand) -> Array:
    grad, x = _floats("softplus_backward", grad, x)
    sharpened = x * cast(beta, x.dtype)
    return where(sharpened > cast(threshold, x.dtype), grad, grad * sigmoid(sharpened))


@rules.elementwise("native_dropout_backward")
def dropout_backward(grad: Array, kept: Array, scale: float) -> Array:
    grad, kept = promote(grad, kept)
    return mul(mul(grad, kept), scale)


def _require_like_result(grad: Array, y: Array, input_dtype: torch.dtype) -> None:
    if not grad.dtype.is_floating_point or grad.type != y.type or input_dtype is not y.dtype:
        raise NotLoweredError


@rules.lowers("_softmax_backward_data")
def softmax_backward(grad: Array, y: Array, dim: int, input_dtype: torch.dtype) -> Array:
    _require_like_result(grad, y, input_dtype)
    return y * (grad - (grad * y).reduce("add", wrap_dims(dim, y.ndim), keepdim=True))


@rules.lowers("_log_softmax_backward_data")
def log_softmax_backward(grad: Array, y: Array, dim: int, input_dtype: torch.dtype) -> Array:
    _require_like_result(grad, y, input_dtype)
    return grad - exp(y) * grad.reduce("add", wrap_dims(dim, y.ndim), keepdim=True)


@rules.lowers("native_layer_norm_backward")
def layer_norm_backward(
    grad: Array,
    x: Array,
    shape: Sequence[int],
    centre: Array,
    inverse_spread: Array,
    weight: Array | None,
    bias: Array | None,
    wanted: Sequence[bool],
) -> tuple[Array | None, ...]:
    outer = x.ndim - len(shape)
    if not shape or grad.shape != x.shape or x.shape[outer:] != tuple(shape):
        raise NotLoweredError
    inner, kept = range(outer, x.ndim), x.shape[:outer] + (1,) * len(shape)
    centre, inverse_spread = (moment.reshape(kept).to(x.dtype) for moment in (centre, inverse_spread))
    normal = (x - centre) * inverse_spread
    scaled = grad if weight is None else grad * weight.to(x.dtype)
    for_input = (scaled - mean(scaled, inner, True) - normal * mean(scaled * normal, inner, True)) * inverse_spread

    def for_parameter(terms: Array, parameter: Array | None) -> Array | None:
        return None if parameter is None else terms.reduce("add", range(outer)).to(parameter.dtype)

    results = for_input, for_parameter(grad * normal, weight), for_parameter(grad, bias)
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True))


@rules.lowers("_weight_norm_interface_backward")
def weight_norm_backward(grad: Array, direction: Array, length: Array, norms: Array, dim: int) -> tuple[Array, Array]:
    others = [k for k in range(grad.ndim) if k != wrap_dim(dim, grad.ndim)]
    along = (grad * direction).reduce("add", others, keepdim=True)
    scale, norms = length.reshape(along.shape), norms.reshape(along.shape).to(grad.dtype)
    return scale / norms * (grad - direction * along / (norms * norms)), (along / norms).reshape(length.shape)
