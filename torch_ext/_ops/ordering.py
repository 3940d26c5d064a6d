"""Sorting, and searching what is sorted."""

import torch

from torch_ext._base.limits import physical_bytes
from torch_ext._base.options import current_options
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, NotLoweredError, constant, emit, iota, where, zeros
from torch_ext._ir.views import inverse
from torch_ext._ops.indexing import checked_index, gather
from torch_ext._ops.promotion import Operand, promote, wrap_dim
from torch_ext._ops.table import Rules

rules = Rules()


def _refuse_rows_beyond_memory(rows: Array) -> None:
    """XLA 0.12 ends the process while it compiles a sort of such a length."""
    length = rows.shape[-1]
    if current_options().backend == "xla" and type(length) is int and length * rows.dtype.itemsize > physical_bytes():
        raise MemoryError(f"A sort of {length:,} elements needs more memory than this machine has")


def first_in_order(x: Array, dim: int, count: int, descending: bool) -> tuple[Array, Array]:
    """Returns the first `count` elements along `dim` in a stable order, and their positions."""
    to_last = [*(other for other in range(x.ndim) if other != dim), dim]
    rows = x.transpose(to_last)
    shape = (*rows.shape[:-1], count)
    if 0 in shape:
        values, positions = zeros(shape, x.dtype), zeros(shape, torch.int64)
    else:
        _refuse_rows_beyond_memory(rows)
        positions = emit("order", [rows], shape=shape, is_descending=descending)
        values = gather(rows, range(x.ndim), [*(iota(shape, k) for k in range(x.ndim - 1)), positions])
    return values.transpose(inverse(to_last)), positions.transpose(inverse(to_last))


@rules.lowers("sort", keeps_strides=True)
def sort(x: Array, *args: int, dim: int = -1, descending: bool = False, stable: bool = False) -> tuple[Array, Array]:
    dim = wrap_dim(args[0] if args else dim, x.ndim)
    if not x.shape:
        return x, zeros((), torch.int64)
    return first_in_order(x, dim, x.shape[dim], bool(args[1]) if len(args) > 1 else descending)


@rules.lowers("searchsorted")
def searchsorted(
    ordered: Array,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    """Bisects with the same probes as torch, so that it agrees on NaNs and on rows that are not in order."""
    ordered, values = promote(ordered, values)
    rows = ordered.shape[:-1]
    fits = ordered.shape and (not rows or (values.shape[:-1] == rows and values.ndim == ordered.ndim))
    if not fits or side not in (None, "right", "right" if right else "left"):
        raise NotLoweredError
    count, dims = ordered.shape[-1], range(ordered.ndim)
    if sorter is not None:
        if sorter.shape != ordered.shape or sorter.dtype is not torch.int64:
            raise NotLoweredError
        positions = checked_index(sorter, count, len(rows), wraps=False)
        ordered = gather(ordered, dims, [*(iota(ordered.shape, k) for k in dims[:-1]), positions])
    start, end = zeros(values.shape, torch.int64), constant(count, torch.int64)
    for _ in range(symbolic.upper_bound(count).bit_length()):
        middle = (start + end) >> 1
        probe = gather(ordered, dims, [*(iota(values.shape, k) for k in dims[:-1]), middle])
        is_before = (probe > values if right or side == "right" else probe >= values) | start.eq(end)
        start, end = where(is_before, start, middle + 1), where(is_before, middle, end)
    return start.to(torch.int32) if out_int32 else start


@rules.lowers("bucketize")
def bucketize(values: Operand, boundaries: Array, *, out_int32: bool = False, right: bool = False) -> Array:
    if boundaries.ndim != 1:
        raise NotLoweredError
    return searchsorted(boundaries, values, out_int32=out_int32, right=right)
