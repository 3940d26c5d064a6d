"""Arithmetic, comparison and logic."""

import functools
import math
import operator
from collections.abc import Callable

import torch

from torch_ext._base.errors import DivisionByZeroError, OperandError
from torch_ext._ir import arithmetic
from torch_ext._ir.array import Array, NotLoweredError, WeakScalar, apply, check, constant, where
from torch_ext._ir.dtypes import kind_rank
from torch_ext._ops.promotion import (
    Operand,
    cast,
    cast_exactly,
    float_type,
    promote,
    promote_to_float,
    require_same_dtype,
    result_type,
    with_factor,
)
from torch_ext._ops.table import Rules

rules = Rules()

Binary = Callable[[Array, Array], Array]
_REMAINDERS = (arithmetic.floor_remainder, Array.rem)


def _scaled(x: Array, factor: Operand | None) -> Array:
    if factor is None:
        return x
    if kind_rank(x.dtype) < 2 and result_type(factor).is_floating_point:
        raise OperandError.at("The factor of an op on integers cannot be a float")
    return times(x, cast(factor, x.dtype).rounded())


def times(a: Array, b: Array) -> Array:
    return a & b if a.dtype is torch.bool else a * b


@rules.elementwise("add")
def add(a: Operand, b: Operand, alpha: Operand | None = None) -> Array:
    a, b = promote(a, b)
    return a | _scaled(b, alpha) if a.dtype is torch.bool else a + _scaled(b, alpha)


@rules.elementwise("sub")
def sub(a: Operand, b: Operand, alpha: Operand | None = None) -> Array:
    if any(result_type(x) is torch.bool for x in (a, b)):
        raise OperandError.at("Subtraction does not take a bool tensor", "Use ^ or ~ instead.")
    a, b = promote(a, b)
    return a - _scaled(b, alpha)


@rules.elementwise("rsub")
def rsub(a: Operand, b: Operand, alpha: Operand | None = None) -> Array:
    return sub(b, a, alpha)


@rules.elementwise("mul")
def mul(a: Operand, b: Operand) -> Array:
    return times(*with_factor(a, b, result_type(a, b)))


def _dividing(function: Binary, a: Operand, b: Operand) -> Array:
    dividend, divisor = promote(a, b) if function in _REMAINDERS else with_factor(a, b, result_type(a, b))
    is_known = not isinstance(b, Array) and (divisor.value.is_leaf or divisor.value.is_constant)
    is_safe = dividend.dtype.is_floating_point or dividend.size == 0 or (is_known and divisor.value.number != 0)
    if not is_safe:
        check(divisor.ne(0), DivisionByZeroError, "ZeroDivisionError: an integer tensor is divided by zero")
    return function(dividend, divisor)


def _truncated_quotient(a: Array, b: Array) -> Array:
    # For one divisor, torch truncates a half-precision quotient before it rounds it.
    return trunc(a / b if b.size == 1 else (a / b).rounded())


@rules.elementwise("div")
def div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        a, b = with_factor(a, b, float_type(a, b))
        return a / b
    if rounding_mode not in ("floor", "trunc"):
        raise OperandError.at(f"rounding_mode must be None, 'trunc' or 'floor', but is {rounding_mode!r}")
    return _dividing(arithmetic.floor_divide if rounding_mode == "floor" else _truncated_quotient, a, b)


for _name, _function in (
    ("floor_divide", arithmetic.floor_divide),
    ("remainder", arithmetic.floor_remainder),
    ("fmod", Array.rem),
):
    rules.elementwise(_name)(functools.partial(_dividing, _function))


@rules.elementwise("addcmul")
def addcmul(x: Array, a: Array, b: Array, value: Operand | None = None) -> Array:
    x, a, b = promote(x, a, b)
    return x + (a if value is None else a * cast_exactly(value, a.dtype)) * b


@rules.elementwise("addcdiv")
def addcdiv(x: Array, a: Array, b: Array, value: Operand | None = None) -> Array:
    if max(kind_rank(a.dtype), kind_rank(b.dtype)) < 2:
        raise OperandError.at("addcdiv does not divide integers")
    x, a, b = promote(x, a, b)
    return x + (a if value is None else a * cast(value, a.dtype)) / b


@rules.elementwise("lerp")
def lerp(start: Array, end: Array, weight: Operand) -> Array:
    require_same_dtype("lerp", start, end)
    if not start.dtype.is_floating_point:
        raise NotLoweredError
    weight = cast(weight, start.dtype)
    # From the nearer end, so that weights 0 and 1 give the ends exactly.
    is_near_start = abs(weight) < 0.5
    return where(is_near_start, weight, weight - 1) * (end - start) + where(is_near_start, start, end)


@rules.elementwise("pow")
def power(base: Operand, exponent: Operand) -> Array:
    dtype = result_type(base, exponent)
    if dtype is torch.bool:
        raise NotLoweredError
    x = cast(base, dtype)
    is_number = isinstance(exponent, WeakScalar) or not isinstance(exponent, Array)
    if type(exponent) is float and exponent in (0, 1) and dtype.is_floating_point:  # as in the derivatives of a square
        return x if exponent else constant(1, dtype).expand(x.shape)
    if type(exponent) is int and exponent in (2, 3):
        square = x * x
        return square if exponent == 2 else (square.rounded() if dtype is torch.bfloat16 else square) * x
    x, y = x.rounded(), cast(exponent, dtype).rounded()
    if is_number and not dtype.is_floating_point:
        check(cast(exponent, torch.int64) >= 0, OperandError, "Integers to negative integer powers are not allowed")
    result = apply("pow", x, y)
    if is_number and dtype.is_floating_point:
        # torch takes a square root for these, which differs from pow at minus infinity and minus zero.
        result = where(abs(y).eq(0.5) & x.eq(-math.inf), math.nan, result)
        result = where(abs(y).eq(0.5) & x.eq(0), where(y > 0, x, 1 / x), result)
    return result


def _keeping_dtype(name: str) -> None:
    @rules.elementwise(name)
    def lowering(x: Array) -> Array:
        return apply(name, x) if x.dtype.is_floating_point or name in ("neg", "abs") or x.dtype is torch.bool else x


for _name in ("neg", "abs", "floor", "ceil"):
    _keeping_dtype(_name)


@rules.elementwise("round")
def round_(x: Array, decimals: int | None = None) -> Array:
    if x.dtype.is_floating_point and decimals:
        scale = 10.0 ** abs(decimals)
        return apply("round", x * scale) / scale if decimals > 0 else apply("round", x / scale) * scale
    if (decimals is not None and not x.dtype.is_floating_point) or x.dtype is torch.bool:
        raise NotLoweredError
    return apply("round", x) if x.dtype.is_floating_point else x


@rules.elementwise("trunc")
def trunc(x: Array) -> Array:
    return where(x < 0, apply("ceil", x), apply("floor", x)) if x.dtype.is_floating_point else x


@rules.elementwise("sign", "sgn")
def sign(x: Array) -> Array:
    return x if x.dtype is torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@rules.elementwise("signbit")
def signbit(x: Array) -> Array:
    return arithmetic.sign_bit(x) if x.dtype.is_floating_point else x < 0


@rules.elementwise("copysign")
def copysign(size: Operand, sign: Operand) -> Array:
    return arithmetic.copysign(*promote_to_float(size, sign))


@rules.elementwise("nextafter")
def nextafter(start: Array, toward: Array) -> Array:
    start, toward = promote(start, toward)
    if start.dtype not in (torch.float32, torch.float64):
        raise NotLoweredError
    word = arithmetic.word_dtype(start.dtype)
    is_outward = (toward > start).eq(start > 0)
    moved = (start.bitcast(word) + where(is_outward, constant(1, word), -1)).bitcast(start.dtype)
    smallest = arithmetic.copysign(constant(1, word).bitcast(start.dtype), toward)
    return where(
        start.ne(start) | toward.ne(toward),
        start + toward,
        where(start.eq(toward), toward, where(start.eq(0), smallest, moved)),
    )


@rules.elementwise("frexp.Tensor")
def frexp(x: Array) -> tuple[Array, Array]:
    if not x.dtype.is_floating_point:
        raise NotLoweredError
    wide = x.to(torch.float64)
    is_subnormal = abs(wide) < 2.0**-1022
    bits = where(is_subnormal, wide * 2.0**64, wide).bitcast(torch.int64)
    field = 0x7FF << 52
    mantissa = ((bits & ~field) | (1022 << 52)).bitcast(torch.float64)
    exponent = ((bits & field) >> 52) - 1022 - is_subnormal.to(torch.int64) * 64
    is_ordinary = wide.ne(0) & (abs(wide) < math.inf)
    return where(is_ordinary, mantissa, wide).to(x.dtype), where(is_ordinary, exponent, 0).to(torch.int32)


def _promoting(function: Binary, *names: str) -> None:
    rules.elementwise(*names)(lambda a, b: function(*promote(a, b)))


def _ignoring_nan(function: Binary) -> Binary:
    return lambda a, b: where(a.ne(a), b, where(b.ne(b), a, function(a, b)))


_promoting(Array.max, "maximum", "max.other", "max.out")
_promoting(Array.min, "minimum", "min.other", "min.out")
_promoting(_ignoring_nan(Array.max), "fmax")
_promoting(_ignoring_nan(Array.min), "fmin")
_promoting(Array.eq, "eq")
_promoting(Array.ne, "ne")
_promoting(operator.lshift, "bitwise_left_shift", "__lshift__")
_promoting(operator.rshift, "bitwise_right_shift", "__rshift__")
for _name in ("lt", "le", "gt", "ge"):
    _promoting(getattr(operator, _name), _name)
for _name in ("and", "or", "xor"):
    _promoting(functools.partial(apply, _name), f"bitwise_{_name}")
    rules.elementwise(f"logical_{_name}")(lambda a, b, name=_name: apply(name, a.to(torch.bool), b.to(torch.bool)))

rules.elementwise("bitwise_not")(lambda x: ~x)
rules.elementwise("logical_not")(lambda x: ~x.to(torch.bool))
rules.elementwise("isnan")(lambda x: x.ne(x))


@rules.elementwise("isinf")
def isinf(x: Array) -> Array:
    return abs(x).eq(math.inf) if x.dtype.is_floating_point else constant(0, torch.bool).expand(x.shape)


@rules.elementwise("clamp")
def clamp(x: Array, min: Operand | None = None, max: Operand | None = None) -> Array:
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        raise OperandError.at("clamp needs min, max or both")
    dtype = result_type(x, *bounds)
    x = x.to(dtype)
    if min is not None:
        x = x.max(cast_exactly(min, dtype))
    return x if max is None else x.min(cast_exactly(max, dtype))


rules.elementwise("clamp_min")(lambda x, min: clamp(x, min=min))
rules.elementwise("clamp_max")(lambda x, max: clamp(x, max=max))


@rules.elementwise("where.self", "where.self_out", any_dtype=True)
def where_(mask: Array, a: Array, b: Array) -> Array:
    if mask.dtype not in (torch.bool, torch.uint8):
        raise OperandError.at(f"where needs a bool mask, but received {mask.dtype}")
    return where(mask.to(torch.bool), *promote(a, b))


@rules.elementwise("masked_fill")
def masked_fill(x: Array, mask: Array, value: Operand) -> Array:
    if mask.dtype is not torch.bool or (isinstance(value, Array) and value.shape):
        raise OperandError.at("masked_fill needs a bool mask and one value")
    return where(mask, cast_exactly(value, x.dtype), x)


@rules.elementwise("nan_to_num")
def nan_to_num(x: Array, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Array:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    result = where(x.ne(x), cast(0.0 if nan is None else nan, x.dtype), x)
    result = where(x.eq(math.inf), cast(largest if posinf is None else posinf, x.dtype), result)
    return where(x.eq(-math.inf), cast(-largest if neginf is None else neginf, x.dtype), result)
