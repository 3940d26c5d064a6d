"""The attention composite, and the torch calls that become it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ext._ir.array import Array, NotLoweredError, iota, where
from torch_ext._ir.dtypes import computed_as
from torch_ext._library.api import composite
from torch_ext._library.builtin import are_plain_floats, in_float32, or_else, record_builtin, softmax_terms
from torch_ext._ops.dynamic.products import matmul
from torch_ext._ops.products import bmm
from torch_ext._ops.reductions import logsumexp
from torch_ext._ops.table import Rules
from torch_ext._tracing.recording import Recording

rules = Rules()


@composite("torch_ext.attention")
@in_float32
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *, scale: float, is_causal: bool
) -> Tensor:
    """softmax(query @ key.mT * scale + mask) @ value, for operands of shape [..., sequence, width].

    A bool mask says where a query may look. With is_causal, query i sees keys 0 to i. A query that sees no key gives 0.
    """
    weights, total = softmax_terms(attention_scores(query, key, mask, scale, is_causal), -1, allows_empty=True)
    return matmul(weights, value) / total


def attention_scores(query: Tensor, key: Tensor, mask: Tensor | None, scale: float, is_causal: bool) -> Tensor:
    """Returns what the softmax is taken of."""
    scores = matmul(query * scale, key.mT)
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(), -math.inf)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    return scores


@rules.lowers("_scaled_dot_product_flash_attention_for_cpu")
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
    """Lowers the op that torch's own Python functions reach, such as that of MultiheadAttention."""
    if dropout_p or query.shape[1] != key.shape[1] or 0 in (query.size, key.size):
        raise NotLoweredError
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    (result,) = record_builtin("attention", query, key, value, attn_mask, scale=scale, is_causal=is_causal)
    # The second result is dropped as a rule, since `_attention_backward` does not read it.
    return result, _log_normaliser(query, key, attn_mask, scale, is_causal)


def _log_normaliser(query: Array, key: Array, mask: Array | None, scale: float, is_causal: bool) -> Array:
    """Returns the logarithm of softmax's denominator, or 0 for a query that sees no key."""
    dtype, shape = computed_as(query.dtype), (*query.shape[:-1], key.shape[-2])
    rows, columns = (x.to(dtype).reshape([shape[0] * shape[1], *x.shape[2:]]) for x in (query, key))
    scores = bmm(rows * scale, columns.transpose([0, 2, 1])).reshape(shape)
    if is_causal:
        scores = where(iota(shape, 3) <= iota(shape, 2), scores, -math.inf)
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype is torch.bool else scores + mask.to(dtype)
    total = logsumexp(scores, [3])
    return where(total.eq(-math.inf), 0, total)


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
    weights, total = softmax_terms(attention_scores(query, key, attn_mask, scale, is_causal), -1, allows_empty=True)
    weights = weights / total
    of_scores = weights * (gradient @ value.mT - (gradient * out).sum(-1, keepdim=True)) * scale
    of_key, of_value = (x.unflatten(1, (-1, groups)).sum(2) for x in (of_scores.mT @ query, weights.mT @ gradient))
    return of_scores @ key, of_key, of_value


def _autocast(x: Tensor) -> Tensor:
    """Casts an operand as autocast would for a product. Functions are caught before autocast sees them."""
    applies = torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and x.dtype is not torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if applies else x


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
        or not are_plain_floats(query, key, value)
        or min(query.ndim, key.ndim, value.ndim) < 2 + enable_gqa
    ):
        return NotImplemented
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    return attention(
        query, key, value, attn_mask, scale=query.size(-1) ** -0.5 if scale is None else scale, is_causal=is_causal
    )


@rules.handles(torch.nn.functional.scaled_dot_product_attention)
def _catch_attention(recording: Recording, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return or_else(_as_attention, func, *args, **kwargs)


rules.add("_scaled_dot_product_flash_attention_for_cpu_backward.", decomposition=_attention_backward)
_PUBLIC_OP = torch.ops.aten.scaled_dot_product_attention.default
rules.add(_PUBLIC_OP, device_composite=functools.partial(or_else, _as_attention, _PUBLIC_OP.decompose))
