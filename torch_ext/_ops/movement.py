"""Ops that copy elements to other places."""

import functools
from collections.abc import Sequence

import torch

from torch_ext._base.errors import OperandError
from torch_ext._ir.array import Array, NotLoweredError, concat, emit, iota, where, zeros
from torch_ext._ops.promotion import Operand, cast_exactly, wrap_dim, wrap_dims
from torch_ext._ops.table import Rules

rules = Rules()


def _in_common_dtype(name: str, tensors: Sequence[Array]) -> list[Array]:
    if not tensors:
        raise OperandError.at(f"{name} needs at least one tensor")
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    return [x.to(dtype) for x in tensors]


@rules.lowers("cat", any_dtype=True)
def cat(tensors: Sequence[Array], dim: int = 0) -> Array:
    tensors = _in_common_dtype("cat", tensors)
    if any(not x.shape for x in tensors):
        raise OperandError.at("cat cannot join 0-dim tensors", "Use stack.")
    # torch skips a tensor of shape [0], whatever the rank of the others.
    parts = [x for x in tensors if x.shape != (0,)]
    return concat(parts, wrap_dim(dim, parts[0].ndim)) if parts else tensors[0]


@rules.lowers("stack", any_dtype=True)
def stack(tensors: Sequence[Array], dim: int = 0) -> Array:
    tensors = _in_common_dtype("stack", tensors)
    shape = tensors[0].shape
    if any(x.shape != shape for x in tensors):
        raise OperandError.at(f"stack needs tensors of one shape, but received {[list(x.shape) for x in tensors]}")
    dim = wrap_dim(dim, len(shape) + 1)
    return concat([x.reshape((*shape[:dim], 1, *shape[dim:])) for x in tensors], dim)


@rules.lowers("flip", keeps_strides=True, any_dtype=True)
def flip(x: Array, dims: Sequence[int]) -> Array:
    return emit("reverse", [x], dims=wrap_dims(dims, x.ndim)) if dims else x


@rules.lowers("roll", any_dtype=True)
def roll(x: Array, shifts: Sequence[int], dims: Sequence[int] = ()) -> Array:
    if not dims and len(shifts) == 1:
        return roll(x.reshape([x.size]), shifts, [0]).reshape(x.shape)
    if len(shifts) != len(dims) or not shifts or not x.shape:
        raise NotLoweredError
    for shift, dim in zip(shifts, dims, strict=True):
        dim = wrap_dim(dim, x.ndim)
        extent = x.shape[dim]
        if extent and shift % extent:
            moved = shift % extent
            x = concat([x.narrow(dim, extent - moved, moved), x.narrow(dim, 0, extent - moved)], dim)
    return x


@rules.lowers("repeat", any_dtype=True)
def repeat(x: Array, repeats: Sequence[int]) -> Array:
    if len(repeats) < x.ndim or any(count < 0 for count in repeats):
        raise NotLoweredError
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    interleaved = [extent for pair in zip(repeats, shape, strict=True) for extent in pair]
    tiled = x.reshape(shape).broadcast(interleaved, range(1, len(interleaved), 2))
    return tiled.reshape([count * extent for count, extent in zip(repeats, shape, strict=True)])


@rules.lowers("constant_pad_nd")
def constant_pad(x: Array, pad: Sequence[int], value: Operand = 0) -> Array:
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise NotLoweredError
    starts, shape = [0] * x.ndim, list(x.shape)
    for k, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = x.ndim - 1 - k
        kept = x.shape[dim] + min(before, 0) + min(after, 0)
        if kept < 0:
            raise NotLoweredError
        starts[dim], shape[dim] = max(before, 0), shape[dim] + before + after
        x = x.narrow(dim, max(-before, 0), kept)
    return emit("pad", [x, cast_exactly(value, x.dtype)], starts=starts, shape=shape)


def _register_triangle(name: str, is_lower: bool) -> None:
    @rules.lowers(name, any_dtype=True)
    def triangle(x: Array, diagonal: int = 0) -> Array:
        if x.ndim < 2:
            raise OperandError.at(f"{name} needs a matrix, but received shape {list(x.shape)}")
        above = iota(x.shape[-2:], 1) - iota(x.shape[-2:], 0)
        return where(above <= diagonal if is_lower else above >= diagonal, x, zeros((), x.dtype))


_register_triangle("tril", is_lower=True)
_register_triangle("triu", is_lower=False)
