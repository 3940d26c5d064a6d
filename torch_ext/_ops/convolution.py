"""Convolution and its gradients, by ATen's kernels. The bias is added outside them, where it can fuse."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_ext._ir.array import Array, NotLoweredError, Shape, zeros
from torch_ext._ir.dtypes import computed_as
from torch_ext._ops.chosen_kernels import call_kernel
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


def _convolve(x: Array, weight: Array, form: _Form) -> Array:
    shape = form.result_shape(x.shape, weight)
    if x.size == 0:
        return _wide(zeros(shape, x.dtype))
    # Each back end gathers the windows of an integer convolution and multiplies them, which is exact.
    arguments = [_wide(x), _wide(weight), None, *form]
    return call_kernel(aten.convolution.default, arguments, [shape], takes_integers=True)[0]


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
