"""Max and average pooling, plain and adaptive, and their gradients.

Each gathers the elements of all windows, as [outputs, taps, planes], and reduces over the taps. A use that is not
plainly valid is left to ATen, which says what is wrong with it.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_ext._ir.array import Array, NotLoweredError, Shape, constant, identity_of, iota, where, zeros
from torch_ext._ops.indexing import checked_index, gather, scatter
from torch_ext._ops.table import Rules

rules = Rules()


class _Axis(NamedTuple):
    """The windows along one dimension."""

    size: int
    positions: Array  # [outputs, taps], perhaps outside the tensor
    is_inside: Array  # [outputs, taps]
    is_counted: Array  # [outputs, taps]: inside the tensor or its padding
    tiles: bool  # the windows cover each element once


def _sliding(size: int, taps: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> _Axis:
    if min(taps, stride, dilation) < 1 or not 0 <= padding <= taps // 2:
        raise NotLoweredError
    count = (size + 2 * padding - (taps - 1) * dilation - 1 + (stride - 1) * ceil_mode) // stride + 1
    count -= ceil_mode and (count - 1) * stride >= size + padding
    starts = range(-padding, min(count * stride - padding, 0), stride)
    if count < 1 or any(start % dilation >= size for start in starts):  # a window that holds only padding
        raise NotLoweredError
    positions = iota((count, taps), 0) * stride + iota((count, taps), 1) * dilation - padding
    tiles = (taps, padding, dilation, count * taps) == (stride, 0, 1, size)
    return _Axis(size, positions, (positions >= 0) & (positions < size), positions < size + padding, tiles)


def _adaptive(size: int, count: int) -> _Axis:
    if count < 1:
        raise NotLoweredError
    taps = max(-(-(k + 1) * size // count) - k * size // count for k in range(count))
    output = iota((count, taps), 0)
    positions = output * size / count + iota((count, taps), 1)
    is_inside = positions * count < (output + 1) * size
    return _Axis(size, positions, is_inside, is_inside, size % count == 0)


def _require_planes(x: Array, rank: int, *, takes_integers: bool = False) -> None:
    is_taken = x.dtype.is_floating_point or (takes_integers and x.dtype is not torch.bool)
    if x.ndim - rank not in (1, 2) or 0 in x.shape[-rank - 1 :] or not is_taken:
        raise NotLoweredError


def _sliding_axes(
    rank: int, x: Array, *lists: Sequence[int] | int, ceil_mode: bool, takes_integers: bool = False
) -> list[_Axis]:
    """Returns the pooled axes, from `lists`: the kernel's size, the stride, the padding and the dilation."""
    _require_planes(x, rank, takes_integers=takes_integers)
    given = [[values] if isinstance(values, int) else list(values) for values in lists]
    given[1] = given[1] or given[0]
    if any(len(values) not in (1, rank) for values in given):
        raise NotLoweredError
    taps, stride, padding, dilation = (values * (rank // len(values)) for values in given)
    return [_sliding(n, taps[k], stride[k], padding[k], dilation[k], ceil_mode) for k, n in enumerate(x.shape[-rank:])]


def _adaptive_axes(rank: int, x: Array, counts: Sequence[int]) -> list[_Axis]:
    _require_planes(x, rank)
    if len(counts) != rank:
        raise NotLoweredError
    return [_adaptive(size, count) for size, count in zip(x.shape[-rank:], counts, strict=True)]


class _Windows:
    """The windows of a plane, whose dimensions are flattened."""

    def __init__(self, x: Array, axes: Sequence[_Axis]) -> None:
        self.axes = axes
        counts, taps = zip(*(axis.positions.shape for axis in axes), strict=True)
        self._space: Shape = counts + taps
        self.shape = math.prod(counts), math.prod(taps)
        self.result_shape: Shape = x.shape[: -len(axes)] + counts
        self.plane_count, self.plane_size = math.prod(x.shape[: -len(axes)]), math.prod(x.shape[-len(axes) :])
        positions = self._spread(0, axes[0].positions)
        for k, axis in enumerate(axes[1:], 1):
            positions = positions * axis.size + self._spread(k, axis.positions)
        self.is_inside = self.all_of([axis.is_inside for axis in axes])
        self.positions = where(self.is_inside, positions.reshape(self.shape), 0)

    def _spread(self, k: int, part: Array) -> Array:
        return part.broadcast(self._space, [k, len(self.axes) + k])

    def all_of(self, flags: Sequence[Array]) -> Array:
        spread = (self._spread(k, flag) for k, flag in enumerate(flags))
        return functools.reduce(Array.__and__, spread).reshape(self.shape)

    def in_each_plane(self, part: Array) -> Array:
        return part.broadcast((*part.shape, self.plane_count), range(part.ndim))

    def read(self, x: Array, fill: float) -> Array:
        elements = gather(x.reshape((self.plane_count, self.plane_size)), [1], [self.positions])
        return where(self.in_each_plane(self.is_inside), elements, fill)

    def as_result(self, outputs: Array) -> Array:
        return outputs.transpose([1, 0]).reshape(self.result_shape)


def _maxima(x: Array, axes: Sequence[_Axis]) -> tuple[Array, Array]:
    """Returns each window's maximum and its position: as in ATen, the first largest element, or the last NaN."""
    windows = _Windows(x, axes)
    elements, positions = windows.read(x, identity_of("max", x.dtype)), windows.in_each_plane(windows.positions)
    largest = elements.reduce("max", [1])
    is_largest = elements.eq(largest.broadcast(elements.shape, [0, 2])) & windows.in_each_plane(windows.is_inside)
    first = where(is_largest, positions, windows.plane_size).reduce("min", [1])
    last_nan = where(elements.ne(elements), positions, 0).reduce("max", [1])
    return windows.as_result(largest), windows.as_result(where(largest.eq(largest), first, last_nan))


def _maxima_gradient(gradient: Array, x: Array, indices: Array, rank: int) -> Array:
    _require_planes(x, rank)
    is_like = (gradient.dtype, gradient.shape[:-rank], gradient.ndim) == (x.dtype, x.shape[:-rank], x.ndim)
    if not is_like or (indices.dtype, indices.shape) != (torch.int64, gradient.shape):
        raise NotLoweredError
    planes, size = math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:])
    shape = planes, math.prod(gradient.shape[-rank:])
    places = [iota(shape, 0), checked_index(indices.reshape(shape), size, x.ndim - rank, wraps=False)]
    return scatter(zeros((planes, size), x.dtype), [0, 1], places, gradient.reshape(shape), "add").reshape(x.shape)


def _divisors(windows: _Windows, dtype: torch.dtype, counts_padding: bool, override: int | None) -> Array:
    """Returns the divisor of each output."""
    if override == 0:
        raise NotLoweredError
    if override is not None or all(axis.tiles for axis in windows.axes):
        return constant(override or windows.shape[1], dtype).expand(windows.shape[:1])
    counted = windows.all_of([axis.is_counted for axis in windows.axes]) if counts_padding else windows.is_inside
    return counted.to(torch.int64).reduce("add", [1]).to(dtype)


def _tiled_shape(x: Array, axes: Sequence[_Axis]) -> tuple[Shape, range]:
    """Returns the shape with each pooled dimension split into outputs and taps, and where the taps are."""
    shape = (*x.shape[: -len(axes)], *(extent for axis in axes for extent in axis.positions.shape))
    return shape, range(x.ndim - len(axes) + 1, len(shape), 2)


def _averages(x: Array, axes: Sequence[_Axis], counts_padding: bool = False, override: int | None = None) -> Array:
    windows = _Windows(x, axes)
    if all(axis.tiles for axis in axes):
        shape, tap_dims = _tiled_shape(x, axes)
        sums = x.reshape(shape).reduce("add", tap_dims)
    else:
        sums = windows.as_result(windows.read(x, 0).reduce("add", [1]))
    return sums / _divisors(windows, x.dtype, counts_padding, override).reshape(sums.shape[-len(axes) :])


def _averages_gradient(
    gradient: Array, x: Array, axes: Sequence[_Axis], counts_padding: bool = False, override: int | None = None
) -> Array:
    windows = _Windows(x, axes)
    if (gradient.dtype, gradient.shape) != (x.dtype, windows.result_shape):
        raise NotLoweredError
    shares = gradient / _divisors(windows, x.dtype, counts_padding, override).reshape(gradient.shape[-len(axes) :])
    if all(axis.tiles for axis in axes):
        shape, tap_dims = _tiled_shape(x, axes)
        return shares.broadcast(shape, [dim for dim in range(len(shape)) if dim not in tap_dims]).reshape(x.shape)
    shares = shares.reshape((windows.plane_count, windows.shape[0])).transpose([1, 0])
    is_inside = windows.in_each_plane(windows.is_inside)
    updates = where(is_inside, shares.broadcast(is_inside.shape, [0, 2]), 0)
    planes = zeros((windows.plane_count, windows.plane_size), x.dtype)
    return scatter(planes, [1], [windows.positions], updates, "add").reshape(x.shape)


def _register(rank: int) -> None:
    @rules.lowers(f"max_pool{rank}d_with_indices", keeps_format=True)
    def max_pool(
        x: Array,
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] | int = 0,
        dilation: Sequence[int] | int = 1,
        ceil_mode: bool = False,
    ) -> tuple[Array, Array]:
        return _maxima(
            x, _sliding_axes(rank, x, kernel_size, stride, padding, dilation, ceil_mode=ceil_mode, takes_integers=True)
        )

    @rules.lowers(f"adaptive_max_pool{rank}d", keeps_format=True)
    def adaptive_max_pool(x: Array, output_size: Sequence[int]) -> tuple[Array, Array]:
        return _maxima(x, _adaptive_axes(rank, x, output_size))

    @rules.lowers(f"max_pool{rank}d_with_indices_backward", f"adaptive_max_pool{rank}d_backward", keeps_format=True)
    def max_pool_backward(gradient: Array, x: Array, *rest: Array) -> Array:
        return _maxima_gradient(gradient, x, rest[-1], rank)

    def average_axes(x: Array, kernel_size: Sequence[int], *lists: Sequence[int] | int, ceil_mode: bool) -> list[_Axis]:
        axes = _sliding_axes(rank, x, kernel_size, *lists, 1, ceil_mode=ceil_mode)
        if rank == 3 and any(axis.size < axis.positions.shape[1] for axis in axes):
            raise NotLoweredError
        return axes

    @rules.lowers(f"avg_pool{rank}d", keeps_format=True)
    def avg_pool(
        x: Array,
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] | int = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Array:
        axes = average_axes(x, kernel_size, stride, padding, ceil_mode=ceil_mode)
        return _averages(x, axes, count_include_pad, divisor_override)

    @rules.lowers(f"avg_pool{rank}d_backward", keeps_format=True)
    def avg_pool_backward(
        gradient: Array,
        x: Array,
        kernel_size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None,
    ) -> Array:
        axes = average_axes(x, kernel_size, stride, padding, ceil_mode=ceil_mode)
        return _averages_gradient(gradient, x, axes, count_include_pad, divisor_override)

    @rules.lowers(f"_adaptive_avg_pool{rank}d", keeps_format=True)
    def adaptive_avg_pool(x: Array, output_size: Sequence[int]) -> Array:
        return _averages(x, _adaptive_axes(rank, x, output_size))

    @rules.lowers(f"_adaptive_avg_pool{rank}d_backward", keeps_format=True)
    def adaptive_avg_pool_backward(gradient: Array, x: Array) -> Array:
        return _averages_gradient(gradient, x, _adaptive_axes(rank, x, gradient.shape[-rank:]))


_register(2)
_register(3)
