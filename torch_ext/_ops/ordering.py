"""Sorting."""

import torch

from torch_ext._ops.indexing import gather
from torch_ext._ops.promotion import wrap_dim
from torch_ext._ops.registry import lowers
from torch_ext._record.array import Array, emit, iota, zeros
from torch_ext._record.views import inverse


def first_in_order(x: Array, dim: int, count: int, descending: bool) -> tuple[Array, Array]:
    """The first `count` elements along `dim` in a stable order, and their positions."""
    to_last = [*(other for other in range(x.ndim) if other != dim), dim]
    rows = x.transpose(to_last)
    shape = (*rows.shape[:-1], count)
    if 0 in shape:
        values, positions = zeros(shape, x.dtype), zeros(shape, torch.int64)
    else:
        positions = emit("order", [rows], shape=shape, dims=[1] if descending else [])
        values = gather(rows, range(x.ndim), [*(iota(shape, k) for k in range(x.ndim - 1)), positions])
    return values.transpose(inverse(to_last)), positions.transpose(inverse(to_last))


@lowers("sort", keeps_strides=True)
def sort(x: Array, *args: int, dim: int = -1, descending: bool = False, stable: bool = False) -> tuple[Array, Array]:
    dim = wrap_dim(args[0] if args else dim, x.ndim)
    if not x.shape:
        return x, zeros((), torch.int64)
    return first_in_order(x, dim, x.shape[dim], bool(args[1]) if len(args) > 1 else descending)
