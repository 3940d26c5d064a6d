"""Python's arithmetic on int64 and float64. Where Python would raise or outgrow int64, the program raises."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_ext._base.errors import DivisionByZeroError, NumberRangeError, OperandError
from torch_ext._ir import arithmetic, symbolic
from torch_ext._ir.array import Array, apply, check, where
from torch_ext._ir.symbolic import larger, smaller, surely_at_most, surely_less

_INT64_LIMIT = 2.0**63
_LARGEST_BESIDE_SIZES = 1 << 48
_OVERFLOW = ("An integer outgrew int64, in which compiled code counts", "Use a float, or reduce it modulo something.")


class Span(NamedTuple):
    """The range of an integer. Unless it is proven, it is a guess that only chooses the type of a power."""

    lowest: float
    highest: float
    is_proven: bool = False

    @property
    def fits_int64(self) -> bool:
        return self.is_proven and self.lowest > -_INT64_LIMIT and self.highest < _INT64_LIMIT


COUNT = Span(0, math.inf)  # integers of unknown origin are usually counts
_ANY = Span(-math.inf, math.inf)


class Quantity(NamedTuple):
    array: Array
    span: Span = COUNT
    is_literal: bool = False

    @property
    def is_float(self) -> bool:
        return self.array.dtype is torch.float64

    @property
    def as_float(self) -> Array:
        return self.array.to(torch.float64)


Rule = Callable[[Quantity, Quantity], Quantity]


def widen(x: Quantity) -> Quantity:
    return Quantity(x.array.to(torch.int64), Span(0, 1)) if x.array.dtype is torch.bool else x


def _common(a: Quantity, b: Quantity) -> tuple[Array, Array]:
    dtype = torch.float64 if a.is_float or b.is_float else torch.int64
    return a.array.to(dtype), b.array.to(dtype)


def _require_exact(result: Array, estimate: Array) -> None:
    # A result that has wrapped is off by at least 2**64.
    check(abs(estimate - result.to(torch.float64)) < _INT64_LIMIT, NumberRangeError, *_OVERFLOW)


def _ends(function: Callable[[float, float], float], a: Span, b: Span) -> tuple[float, float]:
    ends = *a[:2], *b[:2]
    if symbolic.is_symbolic(*ends) and any(type(x) is int and abs(x) > _LARGEST_BESIDE_SIZES for x in ends):
        return _ANY[:2]
    corners = [function(x, y) for x in a[:2] for y in b[:2]]
    corners = [corner for corner in corners if symbolic.is_symbolic(corner) or corner == corner] or [0]
    if function is operator.mul and symbolic.is_symbolic(*corners):
        if any(symbolic.estimate(corner) > _LARGEST_BESIDE_SIZES for corner in corners):
            return 0 if all(surely_at_most(0, corner) for corner in corners) else -math.inf, math.inf
        for corner in filter(symbolic.is_symbolic, corners):
            symbolic.require_no_overflow(corner)
    return smaller(*corners), larger(*corners)


def _ring(name: str) -> Rule:
    function = getattr(operator, name)

    def rule(a: Quantity, b: Quantity) -> Quantity:
        result = apply(name, *_common(a, b))
        if result.dtype is torch.float64:
            return Quantity(result)
        a, b = widen(a), widen(b)
        span = Span(*_ends(function, a.span, b.span), a.span.is_proven and b.span.is_proven)
        if not span.fits_int64:
            _require_exact(result, apply(name, a.as_float, b.as_float))
        return Quantity(result, span)

    return rule


def _is_positive(x: Quantity) -> bool:
    return not x.is_float and x.span.is_proven and surely_less(0, x.span.lowest)


def _require_divisor(b: Quantity) -> None:
    if not ((b.is_literal and b.span.lowest) or _is_positive(b)):
        check(b.array.ne(0), DivisionByZeroError, "Division of a number by zero")


def _true_divide(a: Quantity, b: Quantity) -> Quantity:
    _require_divisor(b)
    return Quantity(a.as_float / b.as_float)


def _floor_divide(a: Quantity, b: Quantity) -> Quantity:
    _require_divisor(b)
    if (
        not a.is_float
        and a.span.fits_int64
        and surely_at_most(0, a.span.lowest)
        and _is_positive(b)
        and b.span.fits_int64
    ):
        dividend, divisor = _common(a, b)
        if symbolic.is_symbolic(*b.span[:2]):
            return Quantity(dividend / divisor, Span(0, a.span.highest, True))
        return Quantity(
            dividend / divisor, Span(a.span.lowest // b.span.highest, a.span.highest // b.span.lowest, True)
        )
    is_negative = not (surely_at_most(0, a.span.lowest) and surely_at_most(0, b.span.lowest))
    return Quantity(arithmetic.floor_divide(*_common(a, b)), _ANY if is_negative else Span(0, a.span.highest))


def _python_remainder(a: Array, b: Array) -> Array:
    remainder = arithmetic.floor_remainder(a, b)
    return (
        where(remainder.eq(0), arithmetic.copysign(remainder, b), remainder) if a.dtype.is_floating_point else remainder
    )


def _modulo(a: Quantity, b: Quantity) -> Quantity:
    _require_divisor(b)
    if not a.is_float and _is_positive(b):
        remainder = Array.rem if a.span.is_proven and surely_at_most(0, a.span.lowest) else arithmetic.floor_remainder
        return Quantity(remainder(*_common(a, b)), Span(0, b.span.highest - 1, True))
    return Quantity(_python_remainder(*_common(a, b)), _ANY if b.span.lowest < 0 else Span(0, b.span.highest))


def _power(a: Quantity, b: Quantity) -> Quantity:
    """Raises to a power.

    In Python an int to a negative power is a float. A recorded value has one type, chosen by the span.
    """
    a, b = widen(a), widen(b)
    estimate = apply("pow", a.as_float, b.as_float)
    if a.is_float or b.is_float or b.span.lowest < 0:
        check(a.array.ne(0) | (b.array >= 0) | b.array.ne(b.array), DivisionByZeroError, "Zero to a negative power")
        is_real = estimate.eq(estimate) | a.array.ne(a.array) | b.array.ne(b.array)
        check(is_real, OperandError, "A negative number to a fractional power is complex")
        is_finite = abs(estimate).ne(math.inf) | abs(a.as_float).eq(math.inf) | abs(b.as_float).eq(math.inf)
        check(is_finite, NumberRangeError, "A power is too large for a float")
        return Quantity(estimate)
    check(b.array >= 0, OperandError, "An int to the power {} is a float", "Make the base a float.", detail=b.array)
    result = apply("pow", a.array, b.array)
    _require_exact(result, estimate)
    return Quantity(result, _ANY if a.span.lowest < 0 else COUNT)


def _integers(symbol: str, *operands: Quantity) -> list[Array]:
    if any(x.is_float for x in operands):
        raise OperandError.at(f"{symbol} takes integers, but received a float")
    return [x.array.to(torch.int64) for x in operands]


def _bitwise(name: str, symbol: str) -> Rule:
    def rule(a: Quantity, b: Quantity) -> Quantity:
        if a.array.dtype is b.array.dtype is torch.bool:
            return Quantity(apply(name, a.array, b.array))
        return Quantity(apply(name, *_integers(symbol, a, b)))

    return rule


def _shift(symbol: str) -> Rule:
    def rule(a: Quantity, b: Quantity) -> Quantity:
        value, distance = _integers(symbol, a, b)
        check(distance >= 0, OperandError, "Negative shift count {}", detail=distance)
        if symbol == ">>":
            return Quantity(value >> distance)
        check(((value << distance) >> distance).eq(value), NumberRangeError, *_OVERFLOW)
        return Quantity(value << distance)

    return rule


def _comparison(name: str, *, swapped: bool = False) -> Rule:
    def rule(a: Quantity, b: Quantity) -> Quantity:
        a, b = (b, a) if swapped else (a, b)
        (first, second), whole = _common(a, b), b if a.is_float else a
        is_exact = whole.array.dtype is not torch.int64 or (
            whole.span.is_proven and surely_less(larger(*map(abs, whole.span[:2])), 2**53)
        )
        if is_exact or first.dtype is torch.int64:
            return Quantity(apply(name, first, second))
        # Python compares an int with a float exactly, also where the int rounds to that float.
        as_integers = apply(name, a.array.to(torch.int64), b.array.to(torch.int64))
        return Quantity(where(first.eq(second), as_integers, apply(name, first, second)))

    return rule


def decided(name: str, a: Quantity, b: Quantity) -> bool | None:
    """Returns the result of a comparison, if the proven ranges of two integers give it."""
    if a.is_float or b.is_float or not (a.span.is_proven and b.span.is_proven):
        return None
    if name in ("gt", "ge"):
        name, a, b = name.replace("g", "l"), b, a
    (lowest, highest), (other_lowest, other_highest) = a.span[:2], b.span[:2]
    is_less, is_more = surely_less(highest, other_lowest), surely_less(other_highest, lowest)
    is_at_most, is_at_least = surely_at_most(highest, other_lowest), surely_at_most(other_highest, lowest)
    holds, fails = {
        "lt": (is_less, is_at_least),
        "le": (is_at_most, is_more),
        "eq": (is_at_most and is_at_least, is_less or is_more),
        "ne": (is_less or is_more, is_at_most and is_at_least),
    }[name]
    return holds if holds != fails else None


def negate(x: Quantity) -> Quantity:
    x = widen(x)
    if x.span.is_proven and not surely_at_most(x.span.highest, x.span.lowest):
        return Quantity(-x.array, Span(-x.span.highest, -x.span.lowest, True))
    # Also where `i` is only ever 0, so that the type of 2 ** -i does not depend on the bounds.
    return Quantity(
        -x.array, Span(-larger(x.span.highest, 1) if x.span.lowest >= 0 else -x.span.highest, -x.span.lowest)
    )


def absolute(x: Quantity) -> Quantity:
    x = widen(x)
    return Quantity(abs(x.array), Span(0, larger(*map(abs, x.span[:2])), x.span.is_proven))


def invert(x: Quantity) -> Quantity:
    return Quantity(~_integers("~", x)[0], _ANY)


def to_integer(rounding: str) -> Callable[[Quantity], Quantity]:
    def rule(x: Quantity) -> Quantity:
        if not x.is_float:
            return widen(x)
        check(abs(x.array) < _INT64_LIMIT, NumberRangeError, "A float that is NaN or beyond int64 is made an integer")
        return Quantity((x.array if rounding == "trunc" else apply(rounding, x.array)).to(torch.int64))

    return rule


COMPARISONS: dict[str, Rule] = {
    **{name: _comparison(name) for name in ("eq", "ne", "lt", "le")},
    "gt": _comparison("lt", swapped=True),
    "ge": _comparison("le", swapped=True),
}
BINARY: dict[str, Rule] = {
    **{name: _ring(name) for name in ("add", "sub", "mul")},
    "truediv": _true_divide,
    "floordiv": _floor_divide,
    "mod": _modulo,
    "pow": _power,
    "and": _bitwise("and", "&"),
    "or": _bitwise("or", "|"),
    "xor": _bitwise("xor", "^"),
    "lshift": _shift("<<"),
    "rshift": _shift(">>"),
    **COMPARISONS,
}
