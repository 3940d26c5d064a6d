"""Upsampling and its gradients, one dimension at a time: each output is a weighted sum of a few inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_ext._ir.array import Array, NotLoweredError, apply, iota, replaced, where, zeros
from torch_ext._ir.views import inverse
from torch_ext._ops.indexing import gather, scatter
from torch_ext._ops.table import Rules

rules = Rules()


class _Axis(NamedTuple):
    size: int
    outputs: int
    factor: float | None  # as the user gave it
    aligns_corners: bool
    dtype: torch.dtype  # in which ATen computes positions

    @property
    def step(self) -> float:
        """Returns the distance between two outputs, in inputs."""
        if self.aligns_corners:
            return (self.size - 1) / (self.outputs - 1) if self.outputs > 1 else 0.0
        return 1 / self.factor if self.factor and self.factor > 0 else self.size / self.outputs

    def centres(self, taps: int) -> Array:
        outputs = iota((self.outputs, taps), 0).to(self.dtype)
        return outputs * self.step if self.aligns_corners else (outputs + 0.5) * self.step - 0.5

    def clamped(self, positions: Array) -> Array:
        return positions.max(0).min(self.size - 1)


class _Taps(NamedTuple):
    positions: Array  # [outputs, taps]
    weights: Array | None = None  # None: one tap, taken as it is


def _nearest(axis: _Axis, shift: float) -> _Taps:
    # ATen picks among kernels by layout and size. They round differently, and some take shortcuts.
    outputs = np.arange(axis.outputs)
    ways = [np.floor((outputs + shift).astype(kind) * np.array(axis.step, kind)) for kind in ("f4", "f8")]
    if axis.dtype is torch.float32:
        ways.pop()
    if not shift and axis.outputs in (axis.size, 2 * axis.size):
        ways.append(outputs * axis.size // axis.outputs)
    if any((np.minimum(way, axis.size - 1) != np.minimum(ways[0], axis.size - 1)).any() for way in ways):
        raise NotLoweredError
    positions = (iota((axis.outputs, 1), 0).to(torch.float32) + shift) * axis.step
    return _Taps(axis.clamped(positions.to(torch.int64)))


def _linear(axis: _Axis) -> _Taps:
    if axis.outputs == axis.size:
        return _Taps(iota((axis.outputs, 1), 0))
    centres, tap = axis.centres(2).max(0), iota((axis.outputs, 2), 1)
    below = axis.clamped(centres.to(torch.int64))
    fraction = (centres - below.to(axis.dtype)).min(1)
    return _Taps(axis.clamped(below + tap), where(tap.eq(0), 1 - fraction, fraction))


def _cubic_weight(distance: Array, sharpness: float) -> Array:
    """Keys's kernel, for distances up to 2."""
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    return where(distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * sharpness)


def _cubic(axis: _Axis) -> _Taps:
    centres, offsets = axis.centres(4), iota((axis.outputs, 4), 1) - 1
    below = apply("floor", centres).min(axis.size - 1)
    distance = abs((centres - below).min(1) - offsets.to(axis.dtype))
    return _Taps(axis.clamped(below.to(torch.int64) + offsets), _cubic_weight(distance, -0.75))


def _antialiased(axis: _Axis, radius: int, weight_at: Callable[[Array], Array]) -> _Taps:
    """Returns the taps of an antialiasing filter.

    When shrinking, the filter widens by the step. Its weights are scaled to sum to 1.
    """
    if axis.outputs == axis.size:
        if axis.step != 1 and axis.size > 1:
            raise NotLoweredError  # ATen skips such a dimension on the way forward, but not on the way back
        return _Taps(iota((axis.outputs, 1), 0))
    width = max(axis.step, 1)
    shape = axis.outputs, 2 * math.ceil(radius * width) + 1
    centres = (iota(shape, 0).to(axis.dtype) + 0.5) * axis.step
    positions = (centres - radius * width + 0.5).to(torch.int64).max(0) + iota(shape, 1)
    distance = abs(positions.to(axis.dtype) - centres + 0.5) / width
    weights = where((distance < radius) & (positions < axis.size), weight_at(distance), 0)
    total = weights.reduce("add", [1], keepdim=True)
    return _Taps(axis.clamped(positions), weights / where(total.eq(0), 1, total))


def _weighted(terms: Array, taps: _Taps) -> Array:
    return terms if taps.weights is None else terms * taps.weights.broadcast(terms.shape, [0, 1])


def _to_front(dim: int, rank: int) -> list[int]:
    return [dim, *(other for other in range(rank) if other != dim)]


def _resample(x: Array, dim: int, taps: _Taps) -> Array:
    terms = _weighted(gather(x, [dim], [taps.positions]), taps)
    rows = terms.reshape(terms.shape[:1] + terms.shape[2:]) if taps.weights is None else terms.reduce("add", [1])
    return rows.transpose(inverse(_to_front(dim, x.ndim)))


def _resample_gradient(gradient: Array, dim: int, taps: _Taps, size: int) -> Array:
    rows = gradient.transpose(_to_front(dim, gradient.ndim))
    terms = rows.broadcast(taps.positions.shape + rows.shape[1:], [0, *range(2, rows.ndim + 1)])
    total = zeros(replaced(gradient.shape, dim, size), gradient.dtype)
    return scatter(total, [dim], [taps.positions], _weighted(terms, taps), "add")


def _register(name: str, rank: int, taps_of: Callable[[_Axis], _Taps], *, is_nearest: bool = False) -> None:
    def axes_of(x: Array, shape: Sequence[int], counts: Sequence[int], rest: Sequence[Any]) -> list[_Axis]:
        """Returns the resampled axes. `rest` is align_corners, unless the mode is nearest, and then the factors."""
        if (len(shape), len(counts)) != (rank + 2, rank) or min(*shape[1:], *counts) < 1:
            raise NotLoweredError
        if not x.dtype.is_floating_point and not (is_nearest and x.dtype is torch.uint8):
            raise NotLoweredError
        aligns_corners = not is_nearest and rest[0]
        factors = [*rest[not is_nearest :], *[None] * rank]
        dtype = torch.promote_types(x.dtype, torch.float32)
        return [_Axis(shape[k + 2], counts[k], factors[k], aligns_corners, dtype) for k in range(rank)]

    @rules.lowers(f"{name}.", f"{name}.out", keeps_format=True)
    def forward(x: Array, output_size: Sequence[int], *rest: Any) -> Array:
        axes = axes_of(x, x.shape, output_size, rest)
        result = x if is_nearest else x.to(axes[0].dtype)
        for k in reversed(range(rank)):
            result = _resample(result, k + 2, taps_of(axes[k]))
        return result.to(x.dtype)

    @rules.lowers(f"{name}_backward", keeps_format=True)
    def backward(gradient: Array, output_size: Sequence[int], input_size: Sequence[int], *rest: Any) -> Array:
        axes = axes_of(gradient, input_size, output_size, rest)
        if gradient.shape != (*input_size[:2], *output_size):
            raise NotLoweredError
        result = gradient.to(axes[0].dtype)
        for k, axis in enumerate(axes):
            result = _resample_gradient(result, k + 2, taps_of(axis), axis.size)
        return result.to(gradient.dtype)


for _rank, _linear_name in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register(f"upsample_nearest{_rank}d", _rank, lambda axis: _nearest(axis, 0), is_nearest=True)
    _register(f"_upsample_nearest_exact{_rank}d", _rank, lambda axis: _nearest(axis, 0.5), is_nearest=True)
    _register(f"upsample_{_linear_name}{_rank}d", _rank, _linear)
_register("upsample_bicubic2d", 2, _cubic)
_register("_upsample_bilinear2d_aa", 2, lambda axis: _antialiased(axis, 1, lambda distance: 1 - distance))
_register("_upsample_bicubic2d_aa", 2, lambda axis: _antialiased(axis, 2, lambda x: _cubic_weight(x, -0.5)))
