"""The composites that ordinary torch calls become."""

import functools
import math
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._composites.api import composite
from torch_ext._composites.registry import register_lowering, registry
from torch_ext._composites.resolution import record_on_arrays
from torch_ext._errors import OperandError
from torch_ext._graph.array import Array, NotLoweredError, constant, zeros
from torch_ext._graph.dtypes import COMPUTED, HALF, computed_as
from torch_ext._ops.decompositions import OWN_DECOMPOSITIONS
from torch_ext._ops.ordering import first_in_order
from torch_ext._ops.promotion import require_float, wrap_dim
from torch_ext._ops.reductions import mean
from torch_ext._ops.registry import elementwise, lowers
from torch_ext._ops.special import sqrt
from torch_ext._record.functions import handles
from torch_ext._record.recording import Recording, current
from torch_ext._varying.ops import largest_of_rows
from torch_ext._varying.products import matmul
from torch_ext._varying.tensor import VaryingTensor

_Function = typing.TypeVar("_Function", bound=Callable[..., Any])


def _record(name: str, *operands: Array | None, **attributes: Any) -> list[Array]:
    return record_on_arrays(registry.definitions[f"torch_ext.{name}", 0], operands, **attributes)


def _in_float32(decomposition: _Function) -> _Function:
    """For float16 and bfloat16, which are rounded once, to the dtype of the first operand."""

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


@lowers("topk")
def _lower_top_k(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, ...]:
    dim = wrap_dim(dim, x.ndim)
    if x.dtype is torch.bool or (not x.shape and k != 1):
        raise NotLoweredError
    if not x.shape:
        return x, zeros((), torch.int64)
    if not 0 <= k <= x.shape[dim]:
        raise OperandError.at(f"topk cannot take {k} of {x.shape[dim]} elements")
    return tuple(_record("top_k", x, k=k, dim=dim, largest=largest))


@composite("torch_ext.gelu")
@_in_float32
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """x times the standard normal distribution function at x, or with approximate="tanh" its usual approximation."""
    if approximate == "tanh":
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


@elementwise("gelu")
def _lower_gelu(x: Array, *, approximate: str = "none") -> Array:
    require_float("gelu", x)
    if approximate not in ("none", "tanh"):
        raise OperandError.at(f"gelu's approximate must be 'none' or 'tanh', but is {approximate!r}")
    return _record("gelu", x, approximate=approximate)[0]


@composite("torch_ext.softmax")
@_in_float32
def softmax(x: Tensor, *, dim: int) -> Tensor:
    """exp(x), divided by its sum along dim."""
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights * weights.sum(dim, keepdim=True).reciprocal()


@lowers("_softmax")
def _lower_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    require_float("softmax", x)
    return _record("softmax", x, dim=wrap_dim(dim, x.ndim))[0] if x.size else x


def _last_dims(shape: Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0))


@composite("torch_ext.layer_norm")
@_in_float32
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * weight + bias.

    The moments are over the last dimensions, those of weight.
    """
    dims = _last_dims(weight.shape)
    centred = x - x.mean(dims, keepdim=True)
    return centred * ((centred * centred).mean(dims, keepdim=True) + epsilon).rsqrt() * weight + bias


@lowers("native_layer_norm")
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
    (result,) = _record("layer_norm", x, weight, zeros(weight.shape, x.dtype) if bias is None else bias, epsilon=eps)
    # Only autograd reads these.
    x = like_affine
    centre = mean(x, _last_dims(shape), True)
    return result, centre, 1 / sqrt(mean((x - centre) * (x - centre), _last_dims(shape), True) + eps)


@composite("torch_ext.rms_norm")
@_in_float32
def rms_norm(x: Tensor, weight: Tensor, *, epsilon: float) -> Tensor:
    """x / sqrt(mean(x * x) + epsilon) * weight, with the mean over the last dimensions, those of weight."""
    return x * ((x * x).mean(_last_dims(weight.shape), keepdim=True) + epsilon).rsqrt() * weight


@composite("torch_ext.attention")
@_in_float32
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *, scale: float, is_causal: bool
) -> Tensor:
    """softmax(query @ key.mT * scale + mask) @ value, for operands of shape [..., sequence, width].

    A bool mask says where a query may look. With is_causal, query i sees keys 0 to i. A query that sees no key gives 0.
    """
    weights, total = _attention_weights(query, key, mask, scale, is_causal)
    return matmul(weights, value) / total


def _attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    scores = matmul(query * scale, key.mT)
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(), -math.inf)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    largest = largest_of_rows(scores) if isinstance(scores, VaryingTensor) else scores.detach().amax(-1, keepdim=True)
    sees_nothing = largest == -math.inf
    weights = (scores - largest.masked_fill(sees_nothing, 0)).exp()
    return weights, weights.sum(-1, keepdim=True).masked_fill(sees_nothing, 1)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _lower_attention(
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> tuple[Array, Array]:
    """What torch's own Python functions reach, such as that of MultiheadAttention."""
    if dropout_p or query.shape[1] != key.shape[1] or 0 in (query.size, key.size):
        raise NotLoweredError
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    (result,) = _record("attention", query, key, value, attn_mask, scale=scale, is_causal=is_causal)
    # The second result is for torch's own backward, which `_attention_backward` replaces.
    return result, constant(math.nan, computed_as(query.dtype)).expand(query.shape[:-1])


def _attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    _logsumexp: Tensor,
    _dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    groups = query.size(1) // key.size(1)
    key, value = (x.repeat_interleave(groups, 1) if groups > 1 else x for x in (key, value))
    weights, total = _attention_weights(query, key, attn_mask, scale, is_causal)
    weights = weights / total
    of_scores = weights * (gradient @ value.mT - (gradient * out).sum(-1, keepdim=True)) * scale
    of_key, of_value = (x.unflatten(1, (-1, groups)).sum(2) for x in (of_scores.mT @ query, weights.mT @ gradient))
    return of_scores @ key, of_key, of_value


OWN_DECOMPOSITIONS[torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = _attention_backward


# torch splits these two before dispatch, so they are caught as functions. Each returns NotImplemented for a use that
# torch's own code should have.


def _sizes(tensor: Tensor) -> Sequence[object]:
    return tensor.sizes if isinstance(tensor, VaryingTensor) else tensor.shape


def _are_plain_floats(*tensors: Tensor) -> bool:
    dtype = tensors[0].dtype
    return (dtype.is_floating_point and dtype in COMPUTED) and all(
        x.dtype is dtype and x.ndim and all(size != 0 for size in _sizes(x)) for x in tensors
    )


def _autocast(x: Tensor) -> Tensor:
    """As autocast gives it to a product. Functions are caught before autocast sees them."""
    applies = torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and x.dtype is not torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if applies else x


def _as_rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    shape = tuple(normalized_shape)
    weight = input.new_ones(shape) if weight is None else weight
    if not (_are_plain_floats(input, weight) and input.shape[-len(shape) :] == weight.shape == shape):
        return NotImplemented
    return rms_norm(input, weight, epsilon=torch.finfo(computed_as(input.dtype)).eps if eps is None else eps)


def _as_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    query, key, value = map(_autocast, (query, key, value))
    attn_mask = None if attn_mask is None else _autocast(attn_mask)
    is_plain_mask = attn_mask is None or (attn_mask.dtype in (torch.bool, query.dtype) and not is_causal)
    if (
        dropout_p
        or not is_plain_mask
        or not _are_plain_floats(query, key, value)
        or min(query.ndim, key.ndim, value.ndim) < 2 + enable_gqa
    ):
        return NotImplemented
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    return attention(
        query, key, value, attn_mask, scale=query.size(-1) ** -0.5 if scale is None else scale, is_causal=is_causal
    )


def _or_else(convert: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = convert(*args, **kwargs)
    return original(*args, **kwargs) if result is NotImplemented else result


@handles(torch.rms_norm, torch.nn.functional.rms_norm)
def _catch_rms_norm(recording: Recording, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _or_else(_as_rms_norm, func, *args, **kwargs)


@handles(torch.nn.functional.scaled_dot_product_attention)
def _catch_attention(recording: Recording, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _or_else(_as_attention, func, *args, **kwargs)


DEVICE_KERNELS = {
    op: functools.partial(_or_else, convert, op.decompose)
    for op, convert in (
        (torch.ops.aten.rms_norm.default, _as_rms_norm),
        (torch.ops.aten.scaled_dot_product_attention.default, _as_attention),
    )
}
