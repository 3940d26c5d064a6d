"""New tensors, copies and fills."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_ext._base.errors import OperandError
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, NotLoweredError, apply, constant, iota, where, zeros
from torch_ext._ops.promotion import Operand, cast, cast_exactly, number_dtype, result_type
from torch_ext._ops.table import Rules

rules = Rules()


def filled(value: Array, size: Sequence[int]) -> Array:
    if any(extent < 0 for extent in size):
        raise OperandError.at(f"A tensor cannot have the negative size {list(size)}")
    return value.expand(tuple(size))


def _register_uniform(name: str, value: int) -> None:
    """Declares the ops that fill a tensor with one value.

    The values of `empty` are zeros, so that a result never depends on what memory held before.
    """

    @rules.lowers(name)
    def new(size: Sequence[int], *, dtype: torch.dtype | None = None) -> Array:
        return filled(constant(value, dtype or torch.get_default_dtype()), size)

    @rules.lowers(f"new_{name}")
    def new_from(x: Array, size: Sequence[int], *, dtype: torch.dtype | None = None) -> Array:
        return new(size, dtype=dtype or x.dtype)

    @rules.lowers(f"{name}_like", keeps_strides=True)
    def like(x: Array, *, dtype: torch.dtype | None = None) -> Array:
        return new(x.shape, dtype=dtype or x.dtype)


for _name, _value in (("zeros", 0), ("empty", 0), ("ones", 1)):
    _register_uniform(_name, _value)


@rules.lowers("_efficientzerotensor")
def zero_gradient(size: Sequence[int], *, dtype: torch.dtype | None = None) -> Array:
    return zeros(tuple(size), dtype or torch.get_default_dtype())


@rules.lowers("full")
def full(size: Sequence[int], value: Operand, *, dtype: torch.dtype | None = None) -> Array:
    return filled(cast_exactly(value, dtype or number_dtype(value)), size)


@rules.lowers("new_full")
def new_full(x: Array, size: Sequence[int], value: Operand, *, dtype: torch.dtype | None = None) -> Array:
    return full(size, value, dtype=dtype or x.dtype)


@rules.lowers("full_like", "fill", keeps_strides=True)
def full_like(x: Array, value: Operand, *, dtype: torch.dtype | None = None) -> Array:
    if isinstance(value, Array) and value.shape:
        raise OperandError.at(f"fill needs one value, but received a tensor of shape {list(value.shape)}")
    return full(x.shape, value, dtype=dtype or x.dtype)


@rules.lowers("scalar_tensor")
def scalar_tensor(value: Operand, *, dtype: torch.dtype | None = None) -> Array:
    return cast_exactly(value, dtype or torch.get_default_dtype())


rules.lowers("zero", keeps_strides=True, any_dtype=True)(lambda x: zeros(x.shape, x.dtype))
rules.lowers("clone", keeps_strides=True, any_dtype=True)(lambda x: x)


@rules.lowers("_to_copy", keeps_strides=True, any_dtype=True)
def to_copy(x: Array, *, dtype: torch.dtype | None = None) -> Array:
    return x.to(dtype or x.dtype)


@rules.lowers("copy", is_elementwise=True, any_dtype=True)
def copy(x: Array, source: Operand, non_blocking: bool = False) -> Array:
    return cast(source, x.dtype).expand(x.shape)


@rules.lowers("arange")
def arange(*bounds: Operand, dtype: torch.dtype | None = None) -> Array:
    sizes = [bound.value.known_size if isinstance(bound, Array) else None for bound in bounds]
    bounds = tuple(bound if size is None else size for bound, size in zip(bounds, sizes, strict=True))
    numbers = [bound for bound in bounds if not isinstance(bound, Array)]
    start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1, 1, 1)[:3]
    dtype = dtype or result_type(0, *bounds)
    are_integers = all(isinstance(number, int | torch.SymInt) for number in numbers)
    is_valid = step != 0 and symbolic.is_finite(end - start) and (end - start) * step >= 0
    if (
        len(numbers) < len(bounds)
        or not is_valid
        or dtype is torch.bool
        or not (are_integers or dtype.is_floating_point)
    ):
        raise NotLoweredError
    count: Any = -((start - end) // step) if are_integers else math.ceil((end - start) / step)
    largest = 0 if are_integers else max(abs(start), abs(end), abs(step))
    if dtype is not torch.float64 and 2.0**-60 < largest < 2.0**60 and not symbolic.is_symbolic(count):
        return _fixed_point_range(start, step, count, largest).to(dtype)
    wide = torch.int64 if are_integers else torch.float64
    values = iota([count], 0).to(wide)
    if len(bounds) == 3:
        values = values * cast(step, wide)
    return (values if len(bounds) == 1 else values + cast(start, wide)).to(dtype)


def _fixed_point_range(start: float, step: float, count: int, largest: float) -> Array:
    """torch computes a range in float64. int64 has the bits for that, and every accelerator has int64."""
    shift = 61 - math.frexp(largest)[1]
    first, stride = (cast(round(math.ldexp(number, shift)), torch.int64) for number in (start, step))
    values = iota([count], 0) * stride + first
    # What float64 would round away beside the largest term, as where the range passes through zero.
    scaled = where(abs(values) < 2**9, 0, values).to(torch.float32) * cast(2.0**-shift, torch.float32)
    return where(iota([count], 0) > 0, scaled, cast(start, torch.float32))


@rules.lowers("linspace")
def linspace(start: Operand, end: Operand, steps: int, *, dtype: torch.dtype | None = None) -> Array:
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point or steps < 0 or any(isinstance(x, Array) and x.shape for x in (start, end)):
        raise NotLoweredError
    if steps < 2:
        return cast(start, dtype).expand((steps,))
    first, last, position = cast(start, dtype), cast(end, dtype), iota([steps], 0)
    step = (last - first) / (steps - 1)
    # From the nearer end, so that both are exact.
    return where(
        position < steps // 2, first + step * position.to(dtype), last - step * (steps - 1 - position).to(dtype)
    )


@rules.lowers("logspace")
def logspace(
    start: Operand, end: Operand, steps: int, base: float = 10.0, *, dtype: torch.dtype | None = None
) -> Array:
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point:
        raise NotLoweredError
    first, last = (cast(x, dtype).rounded().to(torch.float64) for x in (start, end))
    return apply("pow", cast(base, torch.float64), linspace(first, last, steps, dtype=torch.float64)).to(dtype)


@rules.lowers("eye")
def eye(n: int, m: int | None = None, *, dtype: torch.dtype | None = None) -> Array:
    shape = [n, n if m is None else m]
    return iota(shape, 0).eq(iota(shape, 1)).to(dtype or torch.get_default_dtype())
