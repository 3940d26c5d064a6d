"""Group normalisation, and batch normalisation by running statistics.

In training, batch normalisation is torch's decomposition, which also updates the statistics.
"""

import functools
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._base.errors import OperandError
from torch_ext._ir.array import Array, NotLoweredError, zeros
from torch_ext._ir.dtypes import computed_as
from torch_ext._ops.promotion import Operand, cast
from torch_ext._ops.special import sqrt
from torch_ext._ops.table import Rules

rules = Rules()

aten = torch.ops.aten


@rules.lowers("_native_batch_norm_legit_no_training.", keeps_format=True)
def batch_norm_by_statistics(
    x: Array, weight: Array | None, bias: Array | None, mean: Array, variance: Array, momentum: Operand, eps: Operand
) -> tuple[Array, Array, Array]:
    terms = [term for term in (weight, bias, mean, variance) if term is not None]
    dtype = torch.promote_types(x.dtype, torch.float32)
    if x.ndim < 2 or not x.dtype.is_floating_point or any(term.size != x.shape[1] for term in terms):
        shapes = [list(term.shape) for term in terms]
        raise OperandError.at(f"batch_norm cannot normalise {x.dtype}{list(x.shape)} by tensors of shapes {shapes}")
    if {term.dtype for term in terms} not in ({x.dtype}, {dtype}):
        raise OperandError.at(f"batch_norm cannot normalise {x.dtype} by {sorted({str(x.dtype) for x in terms})}")

    def by_channel(term: Array) -> Array:
        return term.to(dtype).reshape((term.size, *[1] * (x.ndim - 2)))

    scale = 1 / sqrt(by_channel(variance) + cast(eps, dtype))
    result = (x.to(dtype) - by_channel(mean)) * (scale if weight is None else scale * by_channel(weight))
    # As on the CPU, no statistics of the batch are returned.
    nothing = zeros((0,), mean.dtype)
    return (result if bias is None else result + by_channel(bias)).to(x.dtype), nothing, nothing


def _batch_norm(x: torch.Tensor, *arguments: Any) -> Any:
    *terms, training, momentum, eps = arguments
    if not training:
        if any(statistic is None for statistic in terms[2:]):
            raise OperandError.at("batch_norm needs running_mean and running_var unless it is training")
        return aten._native_batch_norm_legit_no_training(x, *terms, momentum, eps)
    decomposition = private.decomposition_of(aten._native_batch_norm_legit.default, core_only=False)
    assert decomposition is not None
    # The moments have the parameters' dtype, which may be float32 where the input's is narrower.
    result, *moments = decomposition(x.to(computed_as(x.dtype)), *arguments)
    dtype = next((term.dtype for term in terms if term is not None), x.dtype)
    return result.to(x.dtype), *(moment.to(dtype) for moment in moments)


def _with_reserve(x: torch.Tensor, *rest: Any, training: bool) -> tuple[torch.Tensor, ...]:
    """Runs batch norm and adds cuDNN's reserve, which is empty on the CPU."""
    return *aten.native_batch_norm(x, *rest[:4], training, *rest[4:]), x.new_empty(0, dtype=torch.uint8)


_DECOMPOSITIONS: dict[Any, Any] = {
    aten.native_batch_norm.default: _batch_norm,
    aten._native_batch_norm_legit.default: _batch_norm,
    aten._native_batch_norm_legit.no_stats: lambda x, weight, bias, *rest: _batch_norm(
        x, weight, bias, None, None, *rest
    ),
    aten._batch_norm_with_update.default: functools.partial(_with_reserve, training=True),
    aten._batch_norm_no_update.default: functools.partial(_with_reserve, training=False),
    aten.batch_norm_backward.default: lambda *arguments: aten.native_batch_norm_backward(*arguments[:-1]),
}
for _op, _decomposition in _DECOMPOSITIONS.items():
    rules.add(_op, decomposition=_decomposition)


@rules.lowers("native_group_norm.", keeps_format=True)
def group_norm(
    x: Array, weight: Array | None, bias: Array | None, batch: int, channels: int, area: int, groups: int, eps: Operand
) -> tuple[Array, Array, Array]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    terms = [term for term in (weight, bias) if term is not None]
    if not x.dtype.is_floating_point or groups < 1 or channels % groups or x.size != batch * channels * area:
        raise NotLoweredError
    if any(term.shape != (channels,) or term.dtype not in {terms[0].dtype} & {x.dtype, dtype} for term in terms):
        raise NotLoweredError
    count = channels // groups * area
    grouped = x.to(dtype).reshape((batch, groups, channels // groups, area))
    mean = grouped.reduce("add", [2, 3], keepdim=True) / count
    centred = grouped - mean
    scale = 1 / sqrt((centred * centred).reduce("add", [2, 3], keepdim=True) / count + cast(eps, dtype))
    result, by_channel = centred * scale, (groups, channels // groups, 1)
    result = result if weight is None else result * weight.to(dtype).reshape(by_channel)
    result = result if bias is None else result + bias.to(dtype).reshape(by_channel)
    mean, scale = (moment.reshape((batch, groups)).to(terms[0].dtype if terms else x.dtype) for moment in (mean, scale))
    return result.reshape(x.shape).to(x.dtype), mean, scale
