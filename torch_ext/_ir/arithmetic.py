"""Arithmetic that tensors and Python numbers share."""

from collections.abc import Callable

import torch

from torch_ext._ir.array import Array, apply, where


def word_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the integer dtype with the size of a float one."""
    return {2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]


def sign_bit(x: Array) -> Array:
    return x.bitcast(word_dtype(x.dtype)) < 0


def copysign(size: Array, sign: Array) -> Array:
    return where(sign_bit(sign), -abs(size), abs(size))


def _needs_one_more_step(remainder: Array, divisor: Array) -> Array:
    return remainder.ne(0) & (remainder < 0).ne(divisor < 0)


def floor_remainder(dividend: Array, divisor: Array) -> Array:
    """Returns the remainder that has the divisor's sign."""
    remainder = dividend.rem(divisor)
    return where(_needs_one_more_step(remainder, divisor), remainder + divisor, remainder)


def floor_divide(dividend: Array, divisor: Array) -> Array:
    remainder = dividend.rem(divisor)
    step = _needs_one_more_step(remainder, divisor).to(dividend.dtype)
    if not dividend.dtype.is_floating_point:
        return dividend / divisor - step
    # floor(a / b) would disagree with the remainder where a / b rounds up to an integer, as 1 / 0.1 does.
    # In half precision torch rounds each step, unless there is one divisor.
    rounded: Callable[[Array], Array] = (lambda x: x) if divisor.size == 1 else lambda x: x.rounded()
    quotient = rounded(rounded(rounded(dividend - remainder) / divisor) - step)
    whole = apply("floor", quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    plain = dividend / divisor
    return where(divisor.eq(0), plain, where(quotient.eq(0), copysign(quotient, plain), whole))
