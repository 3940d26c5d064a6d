"""The composites that ordinary torch calls become."""

import functools
import math
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._base.errors import OperandError
from torch_ext._ir.array import Array, NotLoweredError, constant, zeros
from torch_ext._ir.dtypes import COMPUTED, HALF, computed_as
from torch_ext._library.api import composite
from torch_ext._library.registry import register_lowering, registry
from torch_ext._library.resolution import record_on_arrays
from torch_ext._ops.dynamic.compute import largest_along
from torch_ext._ops.ordering import first_in_order
from torch_ext._ops.promotion import require_float, wrap_dim
from torch_ext._ops.reductions import mean
from torch_ext._ops.special import sqrt
from torch_ext._ops.table import Rules
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.recording import Recording, current

rules = Rules()

_Function = typing.TypeVar("_Function", bound=Callable[..., Any])


def record_builtin(name: str, *operands: Array | None, **attributes: Any) -> list[Array]:
    return record_on_arrays(registry.definitions[f"torch_ext.{name}", 0], operands, **attributes)


def in_float32(decomposition: _Function) -> _Function:
    """Wraps a decomposition to compute float16 and bfloat16 in float32, and round once."""

    @functools.wraps(decomposition)
    def widened(*operands: Tensor | None, **attributes: Any) -> Any:
        first = operands[0]
        if first is None or first.dtype not in HALF:
            return decomposition(*operands, **attributes)
        wide = (x.float() if x is not None and x.dtype in HALF else x for x in operands)
        with torch.autocast(first.device.type, enabled=False):
            return decomposition(*wide, **attributes).to(first.dtype)

    return typing.cast(_Function, widened)


@composite("torch_ext.top_k")
def top_k(x: Tensor, *, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The k largest elements along dim, or the smallest, in order, and their int64 positions.

    NaN is larger than any number. Of equal elements the first comes first.
    """
    positions = x.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k)
    return x.gather(dim, positions), positions


def _select_partially(x: Tensor, *, k: int, dim: int, largest: bool) -> tuple[Tensor, ...]:
    recording = current()
    return tuple(map(recording.new_tensor, first_in_order(recording.read(x), dim, k, largest)))


# Below the default priority, so that a user's lowering wins without a tie.
register_lowering("torch_ext.top_k", _select_partially, priority=-1)


@rules.lowers("topk")
def _lower_top_k(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, ...]:
    dim = wrap_dim(dim, x.ndim)
    if x.dtype is torch.bool or (not x.shape and k != 1):
        raise NotLoweredError
    if not x.shape:
        return x, zeros((), torch.int64)
    if not 0 <= k <= x.shape[dim]:
        raise OperandError.at(f"topk cannot take {k} of {x.shape[dim]} elements")
    return tuple(record_builtin("top_k", x, k=k, dim=dim, largest=largest))


@composite("torch_ext.gelu")
@in_float32
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """x times the standard normal distribution function at x, or with approximate="tanh" its usual approximation."""
    if approximate == "tanh":
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


@rules.elementwise("gelu")
def _lower_gelu(x: Array, *, approximate: str = "none") -> Array:
    require_float("gelu", x)
    if approximate not in ("none", "tanh"):
        raise OperandError.at(f"gelu's approximate must be 'none' or 'tanh', but is {approximate!r}")
    return record_builtin("gelu", x, approximate=approximate)[0]


def softmax_terms(x: Tensor, dim: int, *, allows_empty: bool = False) -> tuple[Tensor, Tensor]:
    """Returns softmax's numerator and denominator. With `allows_empty`, a row that is all -inf gives 0 and 1."""
    largest = largest_along(x, dim) if isinstance(x, DynamicTensor) else x.detach().amax(dim, keepdim=True)
    is_empty = largest == -math.inf if allows_empty else None
    weights = (x - (largest if is_empty is None else largest.masked_fill(is_empty, 0))).exp()
    total = weights.sum(dim, keepdim=True)
    return weights, total if is_empty is None else total.masked_fill(is_empty, 1)


@composite("torch_ext.softmax")
@in_float32
def softmax(x: Tensor, *, dim: int) -> Tensor:
    """exp(x), divided by its sum along dim."""
    weights, total = softmax_terms(x, dim)
    return weights * total.reciprocal()


rules.add("_softmax.", dynamic_decomposition=lambda x, dim, _: softmax(x, dim=wrap_dim(dim, x.ndim)))


@rules.lowers("_softmax")
def _lower_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    require_float("softmax", x)
    return record_builtin("softmax", x, dim=wrap_dim(dim, x.ndim))[0] if x.size else x


def _last_dims(shape: Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0))


@composite("torch_ext.layer_norm")
@in_float32
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * weight + bias.

    The moments are over the last dimensions, those of weight.
    """
    dims = _last_dims(weight.shape)
    centred = x - x.mean(dims, keepdim=True)
    return centred * ((centred * centred).mean(dims, keepdim=True) + epsilon).rsqrt() * weight + bias


@rules.lowers("native_layer_norm")
def _lower_layer_norm(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    affine = [term for term in (weight, bias) if term is not None]
    if not shape or 0 in shape or {x.shape[-len(shape) :], *(term.shape for term in affine)} != {tuple(shape)}:
        raise NotLoweredError
    # float32 parameters go with a float16 or bfloat16 input, and then the moments are float32 too.
    like_affine = x.widened() if affine and affine[0].dtype is torch.float32 else x
    require_float("layer_norm", like_affine, *affine)
    weight = constant(1, x.dtype).expand(tuple(shape)) if weight is None else weight
    (result,) = record_builtin(
        "layer_norm", x, weight, zeros(weight.shape, x.dtype) if bias is None else bias, epsilon=eps
    )
    # Only autograd reads these.
    x = like_affine
    centre = mean(x, _last_dims(shape), True)
    return result, centre, 1 / sqrt(mean((x - centre) * (x - centre), _last_dims(shape), True) + eps)


@composite("torch_ext.rms_norm")
@in_float32
def rms_norm(x: Tensor, weight: Tensor, *, epsilon: float) -> Tensor:
    """x / sqrt(mean(x * x) + epsilon) * weight, with the mean over the last dimensions, those of weight."""
    return x * ((x * x).mean(_last_dims(weight.shape), keepdim=True) + epsilon).rsqrt() * weight


# torch decomposes rms_norm before dispatch, so it is caught as a function.


def _sizes(tensor: Tensor) -> Sequence[object]:
    return tensor.sizes if isinstance(tensor, DynamicTensor) else tensor.shape


def are_plain_floats(*tensors: Tensor) -> bool:
    dtype = tensors[0].dtype
    return (dtype.is_floating_point and dtype in COMPUTED) and all(
        x.dtype is dtype and x.ndim and all(size != 0 for size in _sizes(x)) for x in tensors
    )


def _as_rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    shape = tuple(normalized_shape)
    weight = input.new_ones(shape) if weight is None else weight
    if not (are_plain_floats(input, weight) and input.shape[-len(shape) :] == weight.shape == shape):
        return NotImplemented
    return rms_norm(input, weight, epsilon=torch.finfo(computed_as(input.dtype)).eps if eps is None else eps)


def or_else(convert: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = convert(*args, **kwargs)
    return original(*args, **kwargs) if result is NotImplemented else result


@rules.handles(torch.rms_norm, torch.nn.functional.rms_norm)
def _catch_rms_norm(recording: Recording, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return or_else(_as_rms_norm, func, *args, **kwargs)


rules.add(
    "rms_norm.", device_composite=functools.partial(or_else, _as_rms_norm, torch.ops.aten.rms_norm.default.decompose)
)
