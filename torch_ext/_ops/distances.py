"""Distances between rows, and their gradients."""

import math

from torch_ext._ir.array import Array, NotLoweredError, apply, iota, where, zeros
from torch_ext._ops.elementwise import sign
from torch_ext._ops.indexing import gather, scatter, segment_numbers
from torch_ext._ops.promotion import cast, require_float
from torch_ext._ops.reductions import vector_norm
from torch_ext._ops.table import Rules

rules = Rules()


def _length(differences: Array, p: float) -> Array:
    if not p >= 0:
        raise NotLoweredError
    return vector_norm(differences, p, -1) if differences.size else zeros(differences.shape[:-1], differences.dtype)


def _length_backward(grad: Array, differences: Array, p: float, lengths: Array) -> Array:
    grad, lengths = (x.reshape((*differences.shape[:-1], 1)) for x in (grad, lengths))
    if p == 0:
        return zeros(differences.shape, differences.dtype)
    if p == 1 or math.isinf(p):
        counts = 1 if p == 1 else abs(differences).rounded().eq(lengths).to(grad.dtype)
        return grad * sign(differences) * counts
    share = abs(differences) / lengths
    slope = share if p == 2 else apply("pow", share, cast(p - 1, grad.dtype))
    return where(differences.eq(0) | lengths.eq(0), 0, grad * sign(differences) * slope)


def _all_differences(a: Array, b: Array) -> Array:
    require_float("cdist", a, b)
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1]:
        raise NotLoweredError
    return a.reshape((*a.shape[:-1], 1, a.shape[-1])) - b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))


@rules.lowers("_cdist_forward")
def cdist(a: Array, b: Array, p: float, compute_mode: int | None) -> Array:
    return _length(_all_differences(a, b), p)


@rules.lowers("_cdist_backward")
def cdist_backward(grad: Array, a: Array, b: Array, p: float, lengths: Array) -> Array:
    terms = _length_backward(grad, _all_differences(a, b), p, lengths)
    return terms.reduce("add", [terms.ndim - 2])


def _pairs(x: Array) -> tuple[Array, Array, Array]:
    """Returns each pair of rows once: the earlier one's position, the later one's, and their difference."""
    require_float("pdist", x)
    if x.ndim != 2:
        raise NotLoweredError
    count = x.shape[0]
    row, pair_count = iota([count], 0), count * (count - 1) // 2
    starts = row * (2 * count - 1 - row) / 2
    first = segment_numbers(starts, pair_count)
    second = iota([pair_count], 0) - gather(starts, [0], [first]) + first + 1
    return first, second, gather(x, [0], [first]) - gather(x, [0], [second])


@rules.lowers("_pdist_forward")
def pdist(x: Array, p: float = 2) -> Array:
    return _length(_pairs(x)[2], p)


@rules.lowers("_pdist_backward")
def pdist_backward(grad: Array, x: Array, p: float, lengths: Array) -> Array:
    first, second, differences = _pairs(x)
    terms = _length_backward(grad, differences, p, lengths)
    return scatter(scatter(zeros(x.shape, x.dtype), [0], [first], terms, "add"), [0], [second], -terms, "add")
