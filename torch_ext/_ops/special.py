"""Functions of real numbers. Integers become floats first."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from torch_ext._ir.arithmetic import copysign
from torch_ext._ir.array import Array, apply, constant, where
from torch_ext._ops.promotion import promote_to_float
from torch_ext._ops.special_fits import Fit
from torch_ext._ops.table import Rules

rules = Rules()

Function = Callable[..., Array]

sqrt, exp, expm1, log, log1p, tanh, erf, sin, cos, atan2 = (
    functools.partial(apply, name)
    for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "atan2")
)


def _real(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        rules.elementwise(*names)(lambda *operands: function(*promote_to_float(*operands)))
        return function

    return register


def widening(table: Rules, *names: str) -> Callable[[Function], Function]:
    """Returns a decorator that declares a function of one float32 or float64 operand for all real dtypes."""

    def declare(function: Function) -> Function:
        @table.elementwise(*names)
        def lowering(operand: Array) -> Array:
            (x,) = promote_to_float(operand)
            return function(x.widened()).to(x.dtype)

        return function

    return declare


def horner(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluates a polynomial whose highest power comes first."""
    return functools.reduce(lambda total, term: total * x + term, coefficients[1:], constant(coefficients[0], x.dtype))


def evaluate(fit: Fit, x: Array) -> Array:
    return horner(fit.float32 if x.dtype is torch.float32 else fit.float64, x - fit.centre)


for _primitive in (sqrt, exp, expm1, log, log1p, tanh, erf, sin, cos, atan2):
    _real(_primitive.args[0])(_primitive)

_real("reciprocal")(lambda x: 1 / x)
_real("rsqrt")(lambda x: 1 / sqrt(x))
_real("tan")(lambda x: sin(x) / cos(x))
_real("atan")(lambda x: atan2(x, 1))
_real("asin")(lambda x: atan2(x, sqrt((1 - x) * (1 + x))))
_real("acos")(lambda x: atan2(sqrt((1 - x) * (1 + x)), x))
_real("atanh")(lambda x: copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x))
_real("exp2")(lambda x: apply("pow", 2, x))


def _log_to_base(x: Array, base: int) -> Array:
    """Takes a logarithm that is exact at the powers of the base, since people take the floor of it."""
    if x.dtype is not torch.float64:
        is_subnormal = x < 2.0**-126
        bits = where(is_subnormal, x * 2.0**24, x).bitcast(torch.int32)
        # x is 2**exponent times a number between the square roots of 1/2 and of 2.
        field = (bits - 0x3F3504F3) >> 23
        exponent = field.to(x.dtype) - where(is_subnormal, constant(24, x.dtype), 0)
        # The first part has so few bits that its product is exact.
        high = round(math.log(2, base) * 2**12) / 2**12
        low = log((bits - (field << 23)).bitcast(x.dtype)) * (1 / math.log(base)) + exponent * (
            math.log(2, base) - high
        )
        return where((x > 0) & (x < math.inf), exponent * high + low, log(x))
    result = log(x) / math.log(base)
    whole = apply("round", result)
    return where(apply("pow", base, whole).eq(x), whole, result)


_real("log2")(functools.partial(_log_to_base, base=2))
_real("log10")(functools.partial(_log_to_base, base=10))


@_real("sigmoid")
def sigmoid(x: Array) -> Array:
    return 1 / (1 + exp(-x))


@_real("cosh")
def cosh(x: Array) -> Array:
    # Through exp(x / 2), as exp(x) overflows a little before the result does.
    root = exp(abs(x) * 0.5)
    return where(abs(x) < 20, 0.5 * (exp(x) + exp(-x)), 0.5 * root * root)


@_real("sinh")
def sinh(x: Array) -> Array:
    grown, root = expm1(abs(x)), exp(abs(x) * 0.5)
    return copysign(where(abs(x) < 20, 0.5 * (grown + grown / (grown + 1)), 0.5 * root * root), x)


@_real("asinh")
def asinh(x: Array) -> Array:
    size = abs(x)
    moderate = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return copysign(where(size < 1e9, moderate, log(size) + math.log(2)), x)


@_real("acosh")
def acosh(x: Array) -> Array:
    above = x - 1
    moderate = log1p(above + sqrt(above) * sqrt(x + 1))
    return where(x < 1e9, moderate, log(x) + math.log(2))


@_real("hypot")
def hypot(a: Array, b: Array) -> Array:
    large, small = abs(a).max(abs(b)), abs(a).min(abs(b))
    ratio = small / large
    result = where(large.eq(0), large, large * sqrt(1 + ratio * ratio))
    return where(abs(a).eq(math.inf) | abs(b).eq(math.inf), math.inf, result)


@_real("logaddexp")
def logaddexp(a: Array, b: Array) -> Array:
    return where(a.eq(b) & abs(a).eq(math.inf), a, a.max(b) + log1p(exp(-abs(a - b))))
