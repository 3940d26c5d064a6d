"""Reads and writes at positions that are data. Each index is checked before it is used."""

from collections.abc import Sequence

import torch

from torch_ext._errors import IndexRangeError, OperandError
from torch_ext._ops.promotion import Operand, cast_exactly, require_same_dtype, wrap_dim
from torch_ext._ops.registry import lowers
from torch_ext._record.array import (
    Array,
    NotLoweredError,
    Shape,
    Weak,
    broadcast_shape,
    check,
    constant,
    emit,
    iota,
    replaced,
    where,
    zeros,
)
from torch_ext._record.dtypes import MASK_DTYPES
from torch_ext._record.views import inverse


def checked_index(index: Array, size: int, dim: int, *, wraps: bool) -> Array:
    """The index as int64 in [0, size). With `wraps`, a negative one counts from the end."""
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
    """The shape and the starts of what single indices select."""
    starts = dict(zip(dims, (index.reshape(()) for index in indices), strict=True))
    shape = [1 if dim in starts else extent for dim, extent in enumerate(x.shape)]
    return shape, [starts[dim] if dim in starts else constant(0, torch.int64) for dim in range(x.ndim)]


def gather(x: Array, dims: Sequence[int], indices: Sequence[Array]) -> Array:
    """The result has the indices' shape, then the other dimensions of `x`."""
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


def _to_front(dim: int, rank: int) -> list[int]:
    return [dim, *(other for other in range(rank) if other != dim)]


def _row_index(name: str, x: Array, dim: int, index: Array, *, wraps: bool = False) -> tuple[int, Array]:
    if not x.shape:
        raise NotLoweredError
    if index.ndim > 1 or index.dtype not in (torch.int64, torch.int32):
        raise IndexRangeError.at(f"{name} needs a vector of int64 or int32 indices")
    dim = wrap_dim(dim, x.ndim)
    return dim, checked_index(index.reshape([index.size]), x.shape[dim], dim, wraps=wraps)


@lowers("index_select", any_dtype=True)
def index_select(x: Array, dim: int, index: Array) -> Array:
    dim, index = _row_index("index_select", x, dim, index)
    return gather(x, [dim], [index]).transpose(inverse(_to_front(dim, x.ndim)))


def _update_rows(name: str, x: Array, dim: int, index: Array, source: Array, combiner: str) -> Array:
    require_same_dtype(name, x, source)
    dim, index = _row_index(name, x, dim, index)
    if source.shape != replaced(x.shape, dim, index.size):
        raise NotLoweredError
    return scatter(x, [dim], [index], source.transpose(_to_front(dim, x.ndim)), combiner)


@lowers("index_copy", any_dtype=True)
def index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _update_rows("index_copy", x, dim, index, source, "copy")


@lowers("index_add")
def index_add(x: Array, dim: int, index: Array, source: Array, *, alpha: Operand | None = None) -> Array:
    if alpha is not None and x.dtype is torch.bool:
        raise NotLoweredError
    scaled = source if alpha is None else source * cast_exactly(alpha, source.dtype)
    return _update_rows("index_add", x, dim, index, scaled, "add")


@lowers("index_fill", keeps_strides=True)
def index_fill(x: Array, dim: int, index: Array, value: Operand) -> Array:
    dim, index = _row_index("index_fill", x, dim, index, wraps=True)
    return scatter(x, [dim], [index], cast_exactly(value, x.dtype).expand(_part_shape(x, [dim], index.shape)))


@lowers("embedding", any_dtype=True)
def embedding(weight: Array, indices: Array, *_for_the_gradient: object) -> Array:
    if weight.ndim != 2 or indices.dtype not in (torch.int64, torch.int32):
        raise NotLoweredError
    return gather(weight, [0], [checked_index(indices, weight.shape[0], 0, wraps=False)])


@lowers("take", any_dtype=True)
def take(x: Array, index: Array) -> Array:
    return gather(x.reshape([x.size]), [0], [checked_index(index, x.size, 0, wraps=True)])


def _advanced(x: Array, indices: Sequence[Array | None]) -> tuple[list[int], list[Array], list[int]]:
    """The indexed dimensions, their indices, and the transpose from `gather`'s order to torch's."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype in MASK_DTYPES for index in given.values()):
        raise NotLoweredError
    if len(indices) > x.ndim:
        raise IndexRangeError.at(f"Too many indices for a tensor of rank {x.ndim}")
    dims = list(given)
    shape = broadcast_shape([index.shape for index in given.values()])
    checked = [checked_index(index, x.shape[dim], dim, wraps=True).expand(shape) for dim, index in given.items()]
    # Indices that are next to each other stay in their place. Others go to the front.
    before = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    others = range(len(shape), len(shape) + x.ndim - len(dims))
    return dims, checked, [*others[:before], *range(len(shape)), *others[before:]]


@lowers("index", "_unsafe_index", any_dtype=True)
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    dims, checked, order = _advanced(x, indices)
    return gather(x, dims, checked).transpose(order)


def require_mask_fits(mask: Shape, shape: Shape, first_dim: int) -> None:
    if mask != shape[first_dim : first_dim + len(mask)]:
        raise IndexRangeError.at(f"A mask of shape {list(mask)} does not fit a tensor of shape {list(shape)}")


def _put_by_mask(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    """One mask, and values that are the same for each element or row that it selects."""
    first, mask = next((dim, index) for dim, index in enumerate(indices) if index is not None)
    trailing = x.ndim - first - mask.ndim
    require_mask_fits(mask.shape, x.shape, first)
    row = values.shape[max(values.ndim - trailing, 0) :]
    if values.size != torch.Size(row).numel() or (accumulate and x.dtype is torch.bool):
        raise NotLoweredError
    values = values.reshape(row).expand(x.shape)
    return where(mask.to(torch.bool).reshape(mask.shape + (1,) * trailing), x + values if accumulate else values, x)


@lowers("index_put", "_index_put_impl", "_unsafe_index_put", keeps_strides=True)
def index_put(
    x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False, unsafe: bool = False
) -> Array:
    if isinstance(values, Weak):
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
    if not fits or not x.shape or index.dtype not in (torch.int64, torch.int32):
        raise NotLoweredError
    return [
        checked_index(index, x.shape[dim], dim, wraps=False) if k == dim else iota(index.shape, k)
        for k in range(x.ndim)
    ]


@lowers("gather", any_dtype=True)
def gather_along(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    return gather(x, range(x.ndim), _element_indices(x, dim, index))


def _scatter_along(x: Array, dim: int, index: Array, source: Operand, combiner: str) -> Array:
    indices = _element_indices(x, dim, index)
    if isinstance(source, Array) and source.shape:
        require_same_dtype("scatter", x, source)
        updates = source.slice([0] * source.ndim, index.shape)
    else:
        updates = cast_exactly(source, x.dtype).expand(index.shape)
    return scatter(x, range(x.ndim), indices, updates, combiner)


@lowers("scatter")
def scatter_along(x: Array, dim: int, index: Array, source: Operand, *, reduce: str | None = None) -> Array:
    combiners = {None: "copy", "add": "add", "multiply": "mul"}
    if reduce not in combiners:
        raise OperandError.at(f"scatter's reduce must be 'add' or 'multiply', but is {reduce!r}")
    return _scatter_along(x, dim, index, source, combiners[reduce])


@lowers("scatter_add")
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scatter_along(x, dim, index, source, "add")


@lowers("scatter_reduce")
def scatter_reduce(x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True) -> Array:
    combiners = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}
    if reduce not in combiners or not include_self:
        raise NotLoweredError
    return _scatter_along(x, dim, index, source, combiners[reduce])
