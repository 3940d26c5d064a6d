"""Rows of a table, alone or pooled in bags, and the table's gradient."""

import math
from typing import NamedTuple

import torch

from torch_ext._base.errors import OperandError
from torch_ext._ir.array import Array, NotLoweredError, check, concat, constant, iota, where, zeros
from torch_ext._ir.dtypes import INDEX_DTYPES
from torch_ext._ops.indexing import checked_index, gather, scatter, segment_numbers
from torch_ext._ops.promotion import require_float
from torch_ext._ops.table import Rules

rules = Rules()

_SUM, _MEAN, _MAX = range(3)  # ATen's numbers for a bag's `mode`


@rules.lowers("embedding", any_dtype=True)
def embedding(weight: Array, indices: Array, *_for_the_gradient: object) -> Array:
    if weight.ndim != 2 or indices.dtype not in INDEX_DTYPES:
        raise NotLoweredError
    return gather(weight, [0], [checked_index(indices, weight.shape[0], 0, wraps=False)])


def _column(values: Array) -> Array:
    return values.reshape((*values.shape, 1))


def _sums(count: int, places: Array, terms: Array) -> Array:
    return scatter(zeros((count, *terms.shape[places.ndim :]), terms.dtype), [0], [places], terms, "add")


@rules.lowers("embedding_dense_backward")
def embedding_backward(grad: Array, indices: Array, count: int, padding: int, scales_by_frequency: bool) -> Array:
    if not grad.shape or grad.size != indices.size * grad.shape[-1] or indices.dtype not in INDEX_DTYPES:
        raise NotLoweredError
    rows = checked_index(indices, count, 0, wraps=False)
    grad = grad.reshape(rows.shape + grad.shape[-1:])
    if scales_by_frequency:
        frequencies = _sums(count, rows, constant(1, torch.int64).expand(rows.shape))
        grad = grad / _column(gather(frequencies, [0], [rows])).to(grad.dtype)
    return _sums(count, rows, where(_column(rows.ne(padding)), grad, 0) if padding >= 0 else grad)


class _Bags(NamedTuple):
    rows: Array  # for each index
    owners: Array  # the bag of each index
    counts: Array  # whether each index is not the padding
    sizes: Array  # for each bag, without the padding


def _bags(indices: Array, offsets: Array, row_count: int, bag_count: int, padding: int) -> _Bags:
    if any(x.ndim != 1 or x.dtype not in INDEX_DTYPES for x in (indices, offsets)):
        raise NotLoweredError
    ends = concat([offsets.to(torch.int64), constant(indices.size, torch.int64).reshape([1])], 0)
    starts, lengths = ends.narrow(0, 0, bag_count), ends.narrow(0, 1, bag_count) - ends.narrow(0, 0, bag_count)
    if bag_count:
        are_in_order = (lengths.reduce("min") >= 0) & ends.narrow(0, 0, 1).eq(0) & (ends.reduce("max") <= indices.size)
        check(are_in_order, OperandError, "embedding_bag needs offsets that rise from 0 and stay within the input")
    rows, owners = checked_index(indices, row_count, 0, wraps=False), segment_numbers(starts, indices.size)
    counts = rows.ne(padding) & (iota(rows.shape, 0) < ends.narrow(0, bag_count, 1))
    return _Bags(rows, owners, counts, _sums(bag_count, owners, counts.to(torch.int64)))


def _largest(terms: Array, bags: _Bags) -> tuple[Array, Array]:
    """Returns each bag's largest element in each column, and the row that it is from. An empty bag gives zeros."""
    shape, beyond = (bags.sizes.size, terms.shape[1]), terms.shape[0]

    def combined(values: Array, is_taken: Array, combiner: str, otherwise: float) -> Array:
        start = constant(otherwise, values.dtype).expand(shape)
        return scatter(start, [0], [bags.owners], where(is_taken, values, otherwise), combiner)

    counts, positions = _column(bags.counts), iota(terms.shape, 0)
    largest = combined(terms, counts & terms.eq(terms), "max", -math.inf)
    first_largest = combined(positions, counts & terms.eq(gather(largest, [0], [bags.owners])), "min", beyond)
    # torch starts from a bag's first row and takes only what is greater, so a NaN wins there and nowhere else.
    first, columns = combined(positions, counts, "min", beyond), iota(shape, 1)
    leading = gather(terms, [0, 1], [first, columns])
    chosen, is_empty = where(leading.ne(leading), first, first_largest), first.eq(beyond)
    return where(is_empty, 0, gather(terms, [0, 1], [chosen, columns])), where(
        is_empty, 0, gather(bags.rows, [0], [chosen])
    )


def embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    scales_by_frequency: bool = False,
    mode: int = _SUM,
    is_sparse: bool = False,
    factors: Array | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Array, ...]:
    """Returns the pooled rows, then three results for autograd in the shapes that the CPU gives them."""
    bag_count = offsets.size - has_last_offset
    if weight.ndim != 2 or bag_count < 0 or (factors is not None and (mode != _SUM or factors.shape != indices.shape)):
        raise NotLoweredError
    require_float("embedding_bag", weight, *([] if factors is None else [factors]))
    bags = _bags(indices, offsets, weight.shape[0], bag_count, padding)
    terms = gather(weight, [0], [bags.rows])
    if mode == _MAX:
        pooled, chosen = _largest(terms, bags)
    else:
        terms = where(_column(bags.counts), terms if factors is None else terms * _column(factors), 0)
        pooled, chosen = _sums(bag_count, bags.owners, terms), bags.sizes
    if mode == _MEAN:
        pooled = pooled / _column(bags.sizes.max(1)).to(pooled.dtype)
    has_owners = mode != _SUM or padding >= 0 or weight.dtype is torch.float64
    owners = bags.owners if has_owners else zeros((0,), torch.int64)
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    return pooled, owners.to(dtype), bags.sizes.to(dtype), chosen.to(dtype)


rules.lowers("_embedding_bag", "_embedding_bag_forward_only")(embedding_bag)


@rules.lowers("_embedding_bag_backward")
def embedding_bag_backward(
    grad: Array,
    indices: Array,
    offsets: Array,
    owners: Array,
    sizes: Array,
    chosen: Array,
    count: int,
    scales_by_frequency: bool,
    mode: int,
    is_sparse: bool,
    factors: Array | None,
    padding: int = -1,
) -> Array:
    if is_sparse or scales_by_frequency:
        raise NotLoweredError
    bags = _bags(indices, offsets, count, grad.shape[0], padding)
    if mode == _MAX:
        terms, places = where(_column(bags.sizes > 0), grad, 0), [chosen.to(torch.int64), iota(grad.shape, 1)]
        return scatter(zeros((count, grad.shape[1]), grad.dtype), [0, 1], places, terms, "add")
    shares = grad / _column(bags.sizes.max(1)).to(grad.dtype) if mode == _MEAN else grad
    terms = gather(shares, [0], [bags.owners])
    return _sums(
        count, bags.rows, where(_column(bags.counts), terms if factors is None else terms * _column(factors), 0)
    )


@rules.lowers("_embedding_bag_per_sample_weights_backward")
def factors_backward(
    grad: Array, weight: Array, indices: Array, offsets: Array, owners: Array, mode: int, padding: int = -1
) -> Array:
    bags = _bags(indices, offsets, weight.shape[0], grad.shape[0], padding)
    products = gather(grad, [0], [bags.owners]) * gather(weight, [0], [bags.rows])
    return where(bags.counts, products.reduce("add", [1]), 0)
