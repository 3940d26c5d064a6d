"""Medians, modes and running extremes."""

import functools
import math

import torch

from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, NotLoweredError, constant, emit, iota, replaced, where, zeros
from torch_ext._ops.indexing import gather
from torch_ext._ops.ordering import first_in_order
from torch_ext._ops.promotion import require_float, wrap_dim
from torch_ext._ops.reductions import position_of_extreme
from torch_ext._ops.special import logaddexp
from torch_ext._ops.table import Rules

rules = Rules()

Pair = tuple[Array, Array]


def _rows(x: Array, dim: int) -> tuple[Array, int]:
    """Returns the tensor with at least one dimension, and the dimension. ATen names the fault of an empty one."""
    dim = wrap_dim(dim, x.ndim)
    if x.size == 0 or x.dtype is torch.bool:
        raise NotLoweredError
    return x.reshape(x.shape or (1,)), dim


def _along(x: Array, dim: int, positions: Array) -> Array:
    indices = [positions if k == dim else iota(positions.shape, k) for k in range(x.ndim)]
    return gather(x, range(x.ndim), indices)


def _picked(x: Array, dim: int, positions: Array, keepdim: bool) -> Pair:
    rows, dim = _rows(x, dim)
    shape = positions.shape if keepdim and x.shape else positions.shape[:dim] + positions.shape[dim + 1 :]
    return _along(rows, dim, positions).reshape(shape), positions.reshape(shape)


def _position_of_rank(rows: Array, dim: int, rank: int) -> Array:
    return first_in_order(rows, dim, rank + 1, descending=False)[1].narrow(dim, rank, 1)


@rules.lowers("kthvalue")
def kthvalue(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    rows, along = _rows(x, dim)
    if not 1 <= k <= rows.shape[along]:
        raise NotLoweredError
    return _picked(x, dim, _position_of_rank(rows, along, k - 1), keepdim)


@rules.lowers("median.dim", "median.dim_values")
def median(x: Array, dim: int, keepdim: bool = False) -> Pair:
    rows, along = _rows(x, dim)
    count = rows.shape[along]
    first_nan = where(rows.ne(rows), iota(rows.shape, along), count).reduce("min", [along], keepdim=True)
    return _picked(
        x, dim, where(first_nan < count, first_nan, _position_of_rank(rows, along, (count - 1) // 2)), keepdim
    )


@rules.lowers("nanmedian.dim", "nanmedian.dim_values")
def nanmedian(x: Array, dim: int, keepdim: bool = False) -> Pair:
    rows, along = _rows(x, dim)
    count = rows.eq(rows).to(torch.int64).reduce("add", [along], keepdim=True)
    order = first_in_order(rows, along, (rows.shape[along] + 1) // 2, descending=False)[1]
    return _picked(x, dim, _along(order, along, (count - 1).max(0) >> 1), keepdim)


rules.lowers("median.")(lambda x: median(x.reshape([x.size]), 0)[0])
rules.lowers("nanmedian.")(lambda x: nanmedian(x.reshape([x.size]), 0)[0])


def _running(combiner: str, x: Array, dim: int) -> Array:
    return emit("cumulative", [x], dims=[dim], combiner=combiner) if x.shape[dim] > 1 else x


def _delayed(x: Array, dim: int, distance: int, fill: float) -> Array:
    starts, shape = replaced((0,) * x.ndim, dim, distance), replaced(x.shape, dim, x.shape[dim] + distance)
    return emit("pad", [x, constant(fill, x.dtype)], starts=starts, shape=shape).narrow(dim, 0, x.shape[dim])


@rules.lowers("mode")
def mode(x: Array, dim: int = -1, keepdim: bool = False) -> Pair:
    """Gives the least of the most frequent values, and its last position."""
    rows, along = _rows(x, dim)
    values, order = first_in_order(rows, along, rows.shape[along], descending=False)
    places = iota(rows.shape, along)
    starts = _running("max", where(values.ne(_delayed(values, along, 1, 0)), places, 0), along)
    return _picked(x, dim, _along(order, along, position_of_extreme("max", places - starts, along, True)), keepdim)


def _running_extreme(combiner: str, x: Array, dim: int) -> Pair:
    dim = wrap_dim(dim, x.ndim)
    if not x.shape or x.size == 0:
        return x, zeros(x.shape, torch.int64)
    keys = x.to(torch.uint8) if x.dtype is torch.bool else x
    values = _running(combiner, keys, dim)
    return values.to(x.dtype), _running("max", where(keys.eq(values) | keys.ne(keys), iota(x.shape, dim), 0), dim)


rules.lowers("cummax")(functools.partial(_running_extreme, "max"))
rules.lowers("cummin")(functools.partial(_running_extreme, "min"))


@rules.lowers("logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Array, dim: int) -> Array:
    """Joins each element with the one 1, 2, 4... places before it, so that every pass is vector code."""
    require_float("logcumsumexp", x)
    dim, result = wrap_dim(dim, x.ndim), x.widened()
    for doubling in range((symbolic.upper_bound(x.shape[dim]) - 1).bit_length() if x.shape and x.size else 0):
        result = logaddexp(result, _delayed(result, dim, 1 << doubling, -math.inf))
    return result.to(x.dtype)
