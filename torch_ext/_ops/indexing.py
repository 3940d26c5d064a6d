"""Reads and writes at positions that are data. Each index is checked before it is used."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_ext._base.errors import IndexRangeError, OperandError
from torch_ext._ir.arithmetic import floor_divide
from torch_ext._ir.array import (
    Array,
    NotLoweredError,
    Shape,
    WeakScalar,
    broadcast_shape,
    check,
    concat,
    constant,
    emit,
    identity_of,
    iota,
    replaced,
    where,
    zeros,
)
from torch_ext._ir.dtypes import INDEX_DTYPES, MASK_DTYPES
from torch_ext._ir.views import inverse
from torch_ext._ops.elementwise import times
from torch_ext._ops.promotion import Operand, cast_exactly, require_same_dtype, wrap_dim
from torch_ext._ops.table import Rules

rules = Rules()


def checked_index(index: Array, size: int, dim: int, *, wraps: bool) -> Array:
    """Returns the index as int64 in [0, size). With `wraps`, a negative one counts from the end."""
    if index.dtype.is_floating_point or index.dtype is torch.bool:
        raise IndexRangeError.at(f"An index must be an integer, but is {index.dtype}")
    index = index.to(torch.int64)
    lowest, highest = index.reduce("min"), index.reduce("max")
    check(
        (lowest >= (-size if wraps else 0)) & (highest < size),
        IndexRangeError,
        f"Index {{}} is out of range for dimension {dim} with size {size}",
        detail=where(highest < size, lowest, highest) if index.shape else index,
    )
    return where(index < 0, index + size, index) if wraps else index


def _part_shape(x: Array, dims: Sequence[int], index_shape: Shape) -> Shape:
    return index_shape + tuple(extent for dim, extent in enumerate(x.shape) if dim not in dims)


def _box(x: Array, dims: Sequence[int], indices: Sequence[Array]) -> tuple[list[int], list[Array]]:
    """Returns the shape and the starts of what single indices select."""
    starts = dict(zip(dims, (index.reshape(()) for index in indices), strict=True))
    shape = [1 if dim in starts else extent for dim, extent in enumerate(x.shape)]
    return shape, [starts[dim] if dim in starts else constant(0, torch.int64) for dim in range(x.ndim)]


def gather(x: Array, dims: Sequence[int], indices: Sequence[Array]) -> Array:
    """Gathers. The result has the indices' shape, then the other dimensions of `x`."""
    shape = _part_shape(x, dims, indices[0].shape)
    if x.size == 0:
        return zeros(shape, x.dtype)
    if indices[0].size != 1:
        return emit("gather", [x, *indices], dims=dims)
    box, starts = _box(x, dims, indices)
    return emit("dynamic_slice", [x, *starts], shape=box).reshape(shape)


def scatter(x: Array, dims: Sequence[int], indices: Sequence[Array], updates: Array, combiner: str = "copy") -> Array:
    if x.size == 0:
        return x
    if x.dtype is torch.bool:
        combiner = {"add": "max", "mul": "min"}.get(combiner, combiner)
    if indices[0].size != 1 or combiner != "copy":
        return emit("scatter", [x, updates, *indices], dims=dims, combiner=combiner)
    box, starts = _box(x, dims, indices)
    return emit("update_slice", [x, updates.reshape(box), *starts], steps=[1] * x.ndim)


def segment_numbers(starts: Array, count: int) -> Array:
    """Returns for each of `count` positions, the last of these rising starts that is not after it."""
    marks = scatter(
        zeros((count + 1,), torch.int64), [0], [starts], constant(1, torch.int64).expand(starts.shape), "add"
    )
    return running_sum(marks).narrow(0, 0, count) - 1


def running_sum(vector: Array) -> Array:
    return emit("cumulative", [vector], dims=[0], combiner="add") if vector.size > 1 else vector


def to_front(dim: int, rank: int) -> list[int]:
    return [dim, *(other for other in range(rank) if other != dim)]


def _with_a_dim(x: Array) -> Array:
    """Makes a 0-dim tensor a vector of one, as these ops take it."""
    return x.reshape(x.shape or (1,))


def _row_index(name: str, x: Array, dim: int, index: Array, *, wraps: bool = False) -> tuple[int, Array]:
    if index.ndim > 1 or index.dtype not in INDEX_DTYPES:
        raise IndexRangeError.at(f"{name} needs a vector of int64 or int32 indices")
    dim = wrap_dim(dim, x.ndim)
    return dim, checked_index(index.reshape([index.size]), _with_a_dim(x).shape[dim], dim, wraps=wraps)


@rules.lowers("index_select", any_dtype=True)
def index_select(x: Array, dim: int, index: Array) -> Array:
    dim, index = _row_index("index_select", x, dim, index)
    if not x.shape and index.size != 1:
        raise NotLoweredError
    return gather(x, [dim], [index]).transpose(inverse(to_front(dim, x.ndim))) if x.shape else x


class _Update(NamedTuple):
    """The operands of a `scatter`."""

    dims: Sequence[int]
    indices: Sequence[Array]
    values: Array

    def applied(self, x: Array, combiner: str, values: Array | None = None) -> Array:
        values = self.values if values is None else values.expand(self.values.shape)
        return scatter(_with_a_dim(x), self.dims, self.indices, values, combiner).reshape(x.shape)

    def reduced(self, x: Array, reduce: str, includes_self: bool) -> Array:
        combiner = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}.get(reduce)
        if combiner is None or (reduce == "mean" and x.dtype is torch.bool):
            raise NotLoweredError
        start = x if includes_self else self.applied(x, "copy", constant(identity_of(combiner, x.dtype), x.dtype))
        result = self.applied(start, combiner)
        if reduce != "mean":
            return result
        counts = self.applied(constant(includes_self, torch.int64).expand(x.shape), "add", constant(1, torch.int64))
        counts = counts.max(1).to(x.dtype)
        return result / counts if x.dtype.is_floating_point else floor_divide(result, counts)


def _rows(name: str, x: Array, dim: int, index: Array, source: Array) -> _Update:
    require_same_dtype(name, x, source)
    dim, index = _row_index(name, x, dim, index)
    x, source = _with_a_dim(x), _with_a_dim(source)
    if source.shape != replaced(x.shape, dim, index.size):
        raise NotLoweredError
    return _Update([dim], [index], source.transpose(to_front(dim, x.ndim)))


@rules.lowers("index_copy", any_dtype=True)
def index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _rows("index_copy", x, dim, index, source).applied(x, "copy")


@rules.lowers("index_add")
def index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: Operand | None = None) -> Array:
    scaled = source if alpha is None else times(source, cast_exactly(alpha, source.dtype))
    return _rows("index_add", x, dim, index, scaled).applied(x, "add")


@rules.lowers("index_reduce")
def index_reduce(x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True) -> Array:
    if reduce == "sum":
        raise NotLoweredError
    return _rows("index_reduce", x, dim, index, source).reduced(x, reduce, include_self)


@rules.lowers("index_fill", keeps_strides=True)
def index_fill(x: Array, dim: int, index: Array, value: Operand) -> Array:
    if isinstance(value, Array) and value.shape:
        raise NotLoweredError
    dim, index = _row_index("index_fill", x, dim, index, wraps=True)
    values = cast_exactly(value, x.dtype).expand(_part_shape(_with_a_dim(x), [dim], index.shape))
    return _Update([dim], [index], values).applied(x, "copy")


@rules.lowers("repeat_interleave.Tensor")
def repeated_positions(repeats: Array, *, output_size: int | None = None) -> Array:
    if output_size is None or repeats.ndim != 1 or repeats.dtype not in INDEX_DTYPES:
        raise NotLoweredError
    counts = repeats.to(torch.int64)
    fits = (counts.reduce("min") >= 0) & counts.reduce("add").eq(output_size)
    check(fits, OperandError, "repeat_interleave needs repeats that are not negative and add up to output_size")
    return segment_numbers(running_sum(counts) - counts, output_size).to(repeats.dtype)


def _ranks_in_mask(mask: Array, shape: Shape) -> tuple[Array, Array]:
    """Returns the flat mask, and the number of true elements before each."""
    if mask.dtype is not torch.bool:
        raise NotLoweredError
    flat = mask.expand(shape).reshape([math.prod(shape)])
    return flat, running_sum(flat.to(torch.int64)) - flat.to(torch.int64)


@rules.lowers("masked_scatter", any_dtype=True)
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    require_same_dtype("masked_scatter", x, source)
    shape = broadcast_shape([x.shape, mask.shape])
    flat, ranks = _ranks_in_mask(mask, shape)
    count = flat.to(torch.int64).reduce("add")
    check(
        count <= source.size, OperandError, f"masked_scatter cannot fill {{}} places from {source.size}", detail=count
    )
    return where(mask, gather(source.reshape([source.size]), [0], [ranks]).reshape(shape), x)


@rules.lowers("masked_scatter_backward")
def masked_scatter_backward(grad: Array, mask: Array, sizes: Sequence[int]) -> Array:
    flat, ranks = _ranks_in_mask(mask, grad.shape)
    terms = where(flat, grad.reshape(flat.shape), 0)
    return scatter(zeros((math.prod(sizes),), grad.dtype), [0], [ranks], terms, "add").reshape(sizes)


@rules.lowers("nonzero_static")
def nonzero_static(x: Array, *, size: int, fill_value: int = -1) -> Array:
    if size < 0:
        raise NotLoweredError
    if not x.shape:
        return zeros((size, 0), torch.int64)
    flat, ranks = _ranks_in_mask(x.to(torch.bool), x.shape)
    positions = concat([iota(x.shape, dim).reshape([x.size, 1]) for dim in range(x.ndim)], 1)
    # One more row takes what is zero or does not fit.
    rows = constant(fill_value, torch.int64).expand((size + 1, x.ndim))
    return scatter(rows, [0], [where(flat, ranks.min(size), size)], positions).narrow(0, 0, size)


@rules.lowers("put", keeps_strides=True)
def put(x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    require_same_dtype("put", x, source)
    if index.size != source.size or index.dtype is not torch.int64:
        raise NotLoweredError
    index = checked_index(index.reshape([index.size]), x.size, 0, wraps=True)
    update = _Update([0], [index], source.reshape(index.shape))
    return update.applied(x.reshape([x.size]), "add" if accumulate else "copy").reshape(x.shape)


@rules.lowers("take", any_dtype=True)
def take(x: Array, index: Array) -> Array:
    return gather(x.reshape([x.size]), [0], [checked_index(index, x.size, 0, wraps=True)])


def _advanced(x: Array, indices: Sequence[Array | None]) -> tuple[list[int], list[Array], list[int]]:
    """Returns the indexed dimensions, their indices, and the transpose from `gather`'s order to torch's."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype in MASK_DTYPES for index in given.values()):
        raise NotLoweredError
    if len(indices) > x.ndim:
        raise IndexRangeError.at(f"Too many indices for a tensor of rank {x.ndim}")
    dims = list(given)
    shape = broadcast_shape([index.shape for index in given.values()])
    if 0 in shape:  # nothing is selected, so no index is checked
        given = {dim: index.expand(shape) for dim, index in given.items()}
    checked = [checked_index(index, x.shape[dim], dim, wraps=True).expand(shape) for dim, index in given.items()]
    # Indices that are next to each other stay in their place. Others go to the front.
    before = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    others = range(len(shape), len(shape) + x.ndim - len(dims))
    return dims, checked, [*others[:before], *range(len(shape)), *others[before:]]


@rules.lowers("index", "_unsafe_index", any_dtype=True)
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    dims, checked, order = _advanced(x, indices)
    return gather(x, dims, checked).transpose(order)


def require_mask_fits(mask: Shape, shape: Shape, first_dim: int) -> None:
    if mask != shape[first_dim : first_dim + len(mask)]:
        raise IndexRangeError.at(f"A mask of shape {list(mask)} does not fit a tensor of shape {list(shape)}")


def _put_by_mask(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    """Writes, through one mask, values that are the same for each element or row that it selects."""
    first, mask = next((dim, index) for dim, index in enumerate(indices) if index is not None)
    trailing = x.ndim - first - mask.ndim
    require_mask_fits(mask.shape, x.shape, first)
    row = values.shape[max(values.ndim - trailing, 0) :]
    if values.size != torch.Size(row).numel() or (accumulate and x.dtype is torch.bool):
        raise NotLoweredError
    values = values.reshape(row).expand(x.shape)
    return where(mask.to(torch.bool).reshape(mask.shape + (1,) * trailing), x + values if accumulate else values, x)


@rules.lowers("index_put", "_index_put_impl", "_unsafe_index_put", keeps_strides=True)
def index_put(
    x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False, unsafe: bool = False
) -> Array:
    if isinstance(values, WeakScalar):
        values = cast_exactly(values, x.dtype)
    require_same_dtype("index_put", x, values)
    given = [index for index in indices if index is not None]
    if len(given) == 1 and given[0].dtype in MASK_DTYPES:
        return _put_by_mask(x, indices, values, accumulate)
    dims, checked, order = _advanced(x, indices)
    part = _part_shape(x, dims, checked[0].shape)
    updates = values.expand(tuple(part[dim] for dim in order)).transpose(inverse(order))
    return scatter(x, dims, checked, updates, "add" if accumulate else "copy")


def _element_indices(x: Array, dim: int, index: Array) -> list[Array]:
    dim = wrap_dim(dim, x.ndim)
    fits = x.ndim == index.ndim and all(k == dim or index.shape[k] <= x.shape[k] for k in range(x.ndim))
    if not fits or index.dtype not in INDEX_DTYPES:
        raise NotLoweredError
    return [
        checked_index(index, x.shape[dim], dim, wraps=False) if k == dim else iota(index.shape, k)
        for k in range(x.ndim)
    ]


@rules.lowers("gather", any_dtype=True)
def gather_along(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    x = _with_a_dim(x)
    if index.size == 0:  # torch then checks only the dimension
        wrap_dim(dim, x.ndim)
        return zeros(index.shape, x.dtype)
    return gather(x, range(x.ndim), _element_indices(x, dim, _with_a_dim(index))).reshape(index.shape)


def _elements(x: Array, dim: int, index: Array, source: Operand) -> _Update:
    x, index = _with_a_dim(x), _with_a_dim(index)
    if index.size == 0:
        index = zeros((0,) * x.ndim, torch.int64)
    indices = _element_indices(x, dim, index)
    if isinstance(source, Array) and not isinstance(source, WeakScalar):
        require_same_dtype("scatter", x, source)
        source = _with_a_dim(source) if index.size else zeros(index.shape, x.dtype)
        if source.ndim != index.ndim or any(
            count > size for count, size in zip(index.shape, source.shape, strict=True)
        ):
            raise NotLoweredError
        return _Update(range(x.ndim), indices, source.slice([0] * source.ndim, index.shape))
    return _Update(range(x.ndim), indices, cast_exactly(source, x.dtype).expand(index.shape))


@rules.lowers("scatter")
def scatter_along(x: Array, dim: int, index: Array, source: Operand, *, reduce: str | None = None) -> Array:
    combiners = {None: "copy", "add": "add", "multiply": "mul"}
    if reduce not in combiners:
        raise OperandError.at(f"scatter's reduce must be 'add' or 'multiply', but is {reduce!r}")
    return _elements(x, dim, index, source).applied(x, combiners[reduce])


@rules.lowers("scatter_add")
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _elements(x, dim, index, source).applied(x, "add")


@rules.lowers("scatter_reduce")
def scatter_reduce(x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True) -> Array:
    return _elements(x, dim, index, source).reduced(x, reduce, include_self)
