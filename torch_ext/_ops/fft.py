"""Fourier transforms, one dimension at a time. The scaling is left outside the kernel, where it can fuse."""

import enum
import math
from collections.abc import Sequence

import torch

from torch_ext._ir.array import Array, NotLoweredError, complex_of, concat, constant, emit, parts_of, replaced
from torch_ext._ir.dtypes import COMPLEX
from torch_ext._ops.chosen_kernels import call_own_kernel
from torch_ext._ops.complex import conjugate
from torch_ext._ops.movement import roll
from torch_ext._ops.special import sqrt
from torch_ext._ops.table import Rules

rules = Rules()


class _Kind(enum.IntEnum):
    """As FftKind in csrc/ir/aten_arguments.h."""

    FORWARD = 0
    BACKWARD = 1
    FROM_REAL = 2
    TO_REAL = 3


def _transform(x: Array, dim: int, kind: _Kind, length: int) -> Array:
    if x.size == 0 or length < 1:
        raise NotLoweredError
    dtype = x.dtype.to_real() if kind is _Kind.TO_REAL else x.dtype.to_complex()
    if x.shape[dim] == length == 1:
        return x.to(dtype)
    outer, inner = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
    arguments = {"input": x.reshape((outer, x.shape[dim], inner)), "kind": int(kind)}
    return call_own_kernel("fft", arguments, dtype, (outer, length, inner)).reshape(replaced(x.shape, dim, length))


def _along_each(x: Array, dims: Sequence[int], kind: _Kind) -> Array:
    for dim in sorted(dims, reverse=True):
        x = _transform(x, dim, kind, x.shape[dim])
    return x


def _scaled(x: Array, lengths: Sequence[int], normalization: int) -> Array:
    if normalization == 0:
        return x
    count = constant(math.prod(lengths), x.dtype.to_real())
    factor = 1 / (sqrt(count) if normalization == 1 else count)
    return complex_of(*(part * factor for part in parts_of(x))) if x.dtype in COMPLEX else x * factor


@rules.lowers("_fft_c2c", takes_complex=True)
def complex_to_complex(x: Array, dims: Sequence[int], normalization: int, is_forward: bool) -> Array:
    if x.dtype not in COMPLEX:
        raise NotLoweredError
    result = _along_each(x, dims, _Kind.FORWARD if is_forward else _Kind.BACKWARD)
    return _scaled(result, [x.shape[dim] for dim in dims], normalization)


@rules.lowers("_fft_r2c")
def real_to_complex(x: Array, dims: Sequence[int], normalization: int, is_one_sided: bool) -> Array:
    if x.dtype not in (torch.float32, torch.float64) or not dims:
        raise NotLoweredError
    *others, last = dims
    length = x.shape[last]
    result = _along_each(_transform(x, last, _Kind.FROM_REAL, length // 2 + 1), others, _Kind.FORWARD)
    if not is_one_sided and length > 2:
        mirrored = emit("reverse", [result.narrow(last, 1, (length - 1) // 2)], dims=sorted(dims))
        result = concat([result, conjugate(roll(mirrored, [1] * len(others), others) if others else mirrored)], last)
    return _scaled(result, [x.shape[dim] for dim in dims], normalization)


@rules.lowers("_fft_c2r", takes_complex=True)
def complex_to_real(x: Array, dims: Sequence[int], normalization: int, length: int) -> Array:
    if x.dtype not in COMPLEX or not dims or x.shape[dims[-1]] < length // 2 + 1:
        raise NotLoweredError
    *others, last = dims
    half = _along_each(x.narrow(last, 0, length // 2 + 1), others, _Kind.BACKWARD)
    result = _transform(half, last, _Kind.TO_REAL, length)
    return _scaled(result, [result.shape[dim] for dim in dims], normalization)
