"""Convolution and its gradients, by ATen's kernels. The bias is added outside them, where it can fuse."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_ext._ir.array import Array, NotLoweredError, Shape, constant, emit, iota, where, zeros
from torch_ext._ir.dtypes import computed_as
from torch_ext._ops.chosen_kernels import call_kernel
from torch_ext._ops.indexing import gather
from torch_ext._ops.table import Rules

rules = Rules()

aten = torch.ops.aten


class _Form(NamedTuple):
    """A convolution's parameters, in the order of ATen's arguments."""

    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: int

    def spans(self, weight: Array) -> list[int]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(weight.shape[2:], self.dilation, strict=True)]

    def result_shape(self, x: Shape, weight: Array) -> Shape:
        axes = zip(x[2:], self.spans(weight), self.stride, self.padding, self.output_padding, strict=True)
        if self.transposed:
            sizes = [(n - 1) * stride + span - 2 * padding + extra for n, span, stride, padding, extra in axes]
            return x[0], weight.shape[1] * self.groups, *sizes
        return x[0], weight.shape[0], *((n + 2 * padding - span) // stride + 1 for n, span, stride, padding, _ in axes)


def _checked_form(x: Array, weight: Array, *arguments: Sequence[int], transposed: bool, groups: int) -> _Form:
    """Returns the convolution's parameters. What is not plainly valid is left to ATen, which names the fault."""
    rank = x.ndim - 2
    if not (1 <= rank <= 3 and weight.ndim == x.ndim and x.dtype is weight.dtype and x.dtype is not torch.bool):
        raise NotLoweredError
    if any(len(values) not in (1, rank) for values in arguments) or 0 in (*x.shape[1:], *weight.shape):
        raise NotLoweredError
    stride, padding, dilation, extra = (tuple(values) * (rank // len(values)) for values in arguments)
    if min(*stride, *dilation, groups) < 1 or min(*padding, *extra) < 0 or weight.shape[0] % groups:
        raise NotLoweredError
    form = _Form(stride, padding, dilation, transposed, extra, groups)
    if (
        x.shape[1] != (weight.shape[0] if transposed else weight.shape[1] * groups)
        or any(n >= (max(steps) if transposed else 1) for n, *steps in zip(extra, stride, dilation, strict=True))
        or min(form.result_shape(x.shape, weight)[2:]) < 1
    ):
        raise NotLoweredError
    return form


def _wide(x: Array) -> Array:
    return x.to(computed_as(x.dtype))


def _convolve_integers(x: Array, weight: Array, form: _Form, shape: Shape) -> Array:
    """Gathers the windows and multiplies them, which every back end can do exactly."""
    taps, rank, groups = weight.shape[2:], len(form.stride), form.groups
    space = (*shape[2:], *taps)
    positions, is_inside = [], constant(1, torch.bool)
    for k, (stride, padding, dilation) in enumerate(zip(form.stride, form.padding, form.dilation, strict=True)):
        output, reach = iota(space, k), iota(space, rank + k) * dilation - padding
        positions.append((output - reach) / stride if form.transposed else output * stride + reach)
        is_inside = is_inside & (positions[k] >= 0) & (positions[k] < x.shape[2 + k])
        is_inside = is_inside & (output - reach).rem(stride).eq(0) if form.transposed else is_inside
    windows = gather(x, range(2, x.ndim), positions)
    windows = where(is_inside.broadcast(windows.shape, range(2 * rank)), windows, 0)
    outputs, count, inputs = math.prod(shape[2:]), math.prod(taps), x.shape[1] // groups
    rows = windows.reshape((outputs, count, shape[0], groups, inputs)).transpose([3, 2, 0, 4, 1])
    factors = weight.reshape((groups, weight.shape[0] // groups, weight.shape[1], count))
    factors = factors.transpose([0, 1, 3, 2] if form.transposed else [0, 2, 3, 1])
    depth, channels = inputs * count, shape[1] // groups
    sums = emit("dot", [rows.reshape((groups, shape[0] * outputs, depth)), factors.reshape((groups, depth, channels))])
    return sums.reshape((groups, shape[0], outputs, channels)).transpose([1, 0, 3, 2]).reshape(shape)


def _convolve(x: Array, weight: Array, form: _Form) -> Array:
    shape = form.result_shape(x.shape, weight)
    if x.size == 0:
        return _wide(zeros(shape, x.dtype))
    if not x.dtype.is_floating_point:
        return _convolve_integers(x, weight, form, shape)
    return call_kernel(aten.convolution.default, [_wide(x), _wide(weight), None, *form], [shape])[0]


@rules.lowers("convolution.", keeps_format=True)
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    form = _checked_form(x, weight, stride, padding, dilation, output_padding, transposed=transposed, groups=groups)
    result = _convolve(x, weight, form)
    if bias is not None:
        if (bias.dtype, bias.shape) != (x.dtype, result.shape[1:2]):
            raise NotLoweredError
        result = result + _wide(bias).broadcast(result.shape, [1])
    return result.to(x.dtype)


def _input_gradient(gradient: Array, x: Array, weight: Array, form: _Form) -> Array:
    """Returns the input's gradient, which is the transposed convolution."""
    mirror = form._replace(transposed=not form.transposed, output_padding=(0,) * len(form.stride))
    if form.transposed:
        return _convolve(gradient, weight, mirror).slice([0] * x.ndim, x.shape)
    reached = mirror.result_shape(gradient.shape, weight)
    unread = tuple(size - part for size, part in zip(x.shape[2:], reached[2:], strict=True))
    return _convolve(gradient, weight, mirror._replace(output_padding=unread))


@rules.lowers("convolution_backward.", keeps_format=True)
def convolution_backward(
    gradient: Array,
    x: Array,
    weight: Array,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Array, ...]:
    """Gives all three gradients. One that nothing reads is never computed."""
    form = _checked_form(x, weight, stride, padding, dilation, output_padding, transposed=transposed, groups=groups)
    if (gradient.dtype, gradient.shape) != (x.dtype, form.result_shape(x.shape, weight)):
        raise NotLoweredError
    of_weight = zeros(weight.shape, x.dtype)
    if x.size:
        arguments = [_wide(gradient), _wide(x), _wide(weight), None, *form, [False, True, False]]
        (of_weight,) = call_kernel(aten.convolution_backward.default, arguments, [None, weight.shape, None])
    of_bias = gradient.reduce("add", [0, *range(2, x.ndim)])
    return _input_gradient(gradient, x, weight, form).to(x.dtype), of_weight.to(x.dtype), of_bias
