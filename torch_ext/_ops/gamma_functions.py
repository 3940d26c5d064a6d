"""The logarithm of the gamma function, its derivatives, Hurwitz's zeta and the incomplete gamma functions."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from torch_ext._ir.array import Array, NotLoweredError, apply, constant, where
from torch_ext._ops import special_fits as fits
from torch_ext._ops.error_functions import erfc
from torch_ext._ops.promotion import promote_to_float
from torch_ext._ops.special import evaluate, exp, horner, log, log1p, sqrt, widening
from torch_ext._ops.table import Rules
from torch_ext._tracing.array_loop import array_loop, iterate

rules = Rules()
_function = functools.partial(widening, rules)

_STIRLING_FROM = 7.5
_ZETA_TERMS = 10
# Bernoulli's numbers, from the second in steps of two.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330)
# Beyond it the series for the incomplete functions take thousands of steps, and two terms of Temme's are enough.
_TEMME_FROM = 1e5
_MOST_TERMS = 5000


def _from_nearest_integer(x: Array) -> Array:
    return x - apply("round", x)


def _sin_pi(r: Array) -> Array:
    """Returns sin(pi * r), for r of at most a half."""
    return r * evaluate(fits.SINE, r * r)


def _stirling_remainder(x: Array) -> Array:
    inverse = 1 / x
    return inverse * evaluate(fits.STIRLING, inverse * inverse)


def lgamma_of_positive(x: Array) -> Array:
    # Below Stirling's range it is that of 2 + z, where z is at most a half, and the factors between. The zeros at 1
    # and 2 stay exact.
    z = _from_nearest_integer(x)
    whole = x - z
    factors = where(whole < 1, x * (1 + x), where(whole < 2, x, 1))
    for k in range(2, 7):
        factors = where(whole > k, factors * (z + k), factors)
    is_large = x >= _STIRLING_FROM
    logarithm = log(where(is_large, x, factors))
    large = (x - 0.5) * (logarithm - 1) + (_stirling_remainder(x) + (math.log(2 * math.pi) - 1) / 2)
    return where(is_large, large, z * evaluate(fits.LGAMMA, z) + where(whole < 2, -logarithm, logarithm))


@_function("lgamma")
def lgamma(x: Array) -> Array:
    size = abs(x)
    of_size = lgamma_of_positive(size)
    reflected = -log(size * abs(_sin_pi(_from_nearest_integer(x))) * (1 / math.pi)) - of_size
    # Near zero both signs have the same value, and the product above would underflow.
    return where((x < -1e-18) & size.ne(math.inf), reflected, of_size)


@_function("digamma")
def digamma(x: Array) -> Array:
    y = where(x < 0, 1 - x, x)
    # The four terms 1/y + ... + 1/(y + 3) as one fraction, through u = y (y + 3).
    is_small, u = y < 4, y * (y + 3)
    steps = where(is_small, (2 * y + 3) * (2 * u + 2) / (u * (u + 2)), 0)
    y = where(is_small, y + 4, y)
    inverse = 1 / y
    result = log(y) - inverse * (0.5 + inverse * evaluate(fits.DIGAMMA_TAIL, inverse * inverse)) - steps
    r = _from_nearest_integer(x)
    cotangent = where(r.eq(0), math.nan, _sin_pi(0.5 - abs(r)) / _sin_pi(r))
    return where(x < 0, result - math.pi * cotangent, result)


def _zeta_tail(s: Array, q: Array, power: Array) -> Array:
    """Returns zeta(s, q) for a large q by Euler and Maclaurin's formula, given q to the power -s."""
    inverse = 1 / q
    total, term = q / (s - 1) + 0.5, s * inverse
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        total = total + term * (bernoulli / math.factorial(2 * k))
        term = term * ((s + (2 * k - 1)) * (s + 2 * k)) * (inverse * inverse)
    return where(power.eq(0), 0, total * power)


def _integer_power(x: Array, exponent: int) -> Array:
    if exponent == 1:
        return x
    square = _integer_power(x * x, exponent // 2)
    return square * x if exponent % 2 else square


def _zeta_at_integer(s: int, q: Array) -> Array:
    powers = [_integer_power(1 / (q + k), s) for k in range(_ZETA_TERMS + 1)]
    return sum(reversed(powers[:-1]), _zeta_tail(constant(s, q.dtype), q + _ZETA_TERMS, powers[-1]))


def _zeta_of_positive(s: Array, q: Array) -> Array:
    def add_term(k: Array, total: Array) -> Sequence[Array]:
        return k - 1, total + apply("pow", q + k.to(q.dtype), -s)

    tail = _zeta_tail(s, q + _ZETA_TERMS, apply("pow", q + _ZETA_TERMS, -s))
    return array_loop([constant(_ZETA_TERMS - 1, torch.int64), tail], lambda k, _: k >= 0, add_term)[1]


def _at_any_sign(of_positive: Callable[[Array], Array], q: Array, is_odd: Array) -> Array:
    """Extends zeta at an integer exponent to a negative q. The terms with negative bases are a difference of two."""
    whole = apply("floor", q)
    negatives = of_positive(abs(whole + 1 - q)) - of_positive(abs(1 - q))
    result = of_positive(where(q < 0, q - whole, q)) + where(q < 0, where(is_odd, -negatives, negatives), 0)
    return where((q <= 0) & q.eq(whole), math.inf, where(q.eq(math.inf), math.nan, result))


@rules.elementwise("special_zeta")
def zeta(*operands: Array) -> Array:
    given = promote_to_float(*operands)
    s, q = (x.to(torch.float64) for x in given)
    result = _at_any_sign(functools.partial(_zeta_of_positive, s), q, s.rem(2).ne(0))
    is_complex = (q < 0) & q.ne(apply("floor", q)) & s.ne(apply("floor", s))
    is_undefined = (s < 1) | is_complex | (s.eq(math.inf) & (q > 0) & q.ne(1))
    return where(s.eq(1), math.inf, where(is_undefined, math.nan, result)).to(given[0].dtype)


@rules.elementwise("polygamma")
def polygamma(order: int, given: Array) -> Array:
    if not 0 <= order <= 170:
        raise NotLoweredError
    (given,) = promote_to_float(given)
    if order == 0:
        return digamma(given.widened()).to(given.dtype)
    x = given.to(torch.float64)
    if order == 1:
        # At a pole torch's sine is not quite zero. It rounds the angle in the tensor's dtype.
        sine = apply("sin", given.widened() * math.pi).to(torch.float64)
        result = _zeta_at_integer(2, where(x < 0.5, 1 - x, x))
        return where(x < 0.5, math.pi**2 / (sine * sine) - result, result).to(given.dtype)
    result = _at_any_sign(functools.partial(_zeta_at_integer, order + 1), x, constant(order % 2 == 0, torch.bool))
    return (result * float(math.factorial(order) * (1 if order % 2 else -1))).to(given.dtype)


rules.elementwise("polygamma_")(lambda x, order: polygamma(order, x))


def _excess_over_log(a: Array, x: Array) -> Array:
    """Returns m - log(1 + m) at m = x / a - 1, without cancelling."""
    m = (x - a) / a
    s = m / (2 + m)
    series = m * s - 2 * s * s * s * horner([1 / k for k in range(19, 1, -2)], s * s)
    return where(abs(m) < 0.2, series, m - where(m < -0.5, log(x / a), log1p(m)))


def _lower_series(a: Array, x: Array, applies: Array) -> Array:
    def step(k: Array, term: Array, total: Array) -> Sequence[Array]:
        term = term * x / (a + k)
        return (term > 1e-17 * total) & (k < _MOST_TERMS), k + 1, term, total + term

    return iterate(applies, [constant(1, x.dtype)] * 3, step)[2] / a


def _upper_fraction(a: Array, x: Array, applies: Array) -> Array:
    """Evaluates Legendre's continued fraction by Lentz's method."""

    def step(k: Array, c: Array, d: Array, value: Array) -> Sequence[Array]:
        numerator, denominator = k * (a - k), x - a + (2 * k + 1)
        c, d = denominator + numerator / c, 1 / (denominator + numerator * d)
        return (abs(c * d - 1) > 3e-16) & (k < _MOST_TERMS), k + 1, c, d, value * (c * d)

    first = 1 / (x - a + 1)
    return iterate(applies, [constant(1, x.dtype), constant(1e300, x.dtype), first, first], step)[3]


def _small_upper(a: Array, x: Array) -> Array:
    """Returns the upper function for a below a half and x below 1.5, where the lower one is too near 1 to tell."""
    series, term = a * 0, constant(1, x.dtype)
    for k in range(1, 24):
        term = term * x * (-1 / k)
        series = series + term / (a + k)
    exponent = a * log(x) - (a * evaluate(fits.LGAMMA, a) - log1p(a))
    return -apply("expm1", exponent) - a * exp(exponent) * series


def _incomplete_gamma(*operands: Array, is_upper: bool) -> Array:
    if not all(operand.dtype.is_floating_point for operand in operands):
        raise NotLoweredError
    given = promote_to_float(*operands)
    a, x = (operand.to(torch.float64) for operand in given)
    excess = _excess_over_log(a, x)
    by_stirling = exp(-a * excess - _stirling_remainder(a)) * sqrt(a / (2 * math.pi))
    weight = where(a < _STIRLING_FROM, exp(a * log(x) - x - lgamma_of_positive(a)), by_stirling)
    is_moderate, is_early = (a > 0) & (a < _TEMME_FROM) & (x > 0) & (x < math.inf), x < a + 1
    part = weight * where(
        is_early, _lower_series(a, x, is_moderate & is_early), _upper_fraction(a, x, is_moderate & ~is_early)
    )
    result = where(is_early.ne(constant(is_upper, torch.bool)), part, 1 - part)
    if is_upper:
        result = where(is_early & (a < 0.5), _small_upper(a, x), result)

    eta = where(x < a, -sqrt(2 * excess), sqrt(2 * excess))
    near = eta.max(-1).min(1)
    terms = horner([1 / 25515, -139 / 777600, 1 / 2835, 1 / 864, -2 / 135, 1 / 12, -1 / 3], near)
    terms = terms + horner([-77 / 77760, 1 / 378, -1 / 288, -1 / 540], near) / a
    sign = 1 if is_upper else -1
    by_temme = 0.5 * erfc(sign * eta * sqrt(a / 2)) + sign * terms * exp(-a * excess) / sqrt(2 * math.pi * a)
    result = where(a < _TEMME_FROM, result, by_temme)

    has_nothing, has_all = x.eq(0) | a.eq(math.inf), (a.eq(0) & (x > 0)) | x.eq(math.inf)
    result = where(has_nothing, float(is_upper), where(has_all, float(not is_upper), result))
    is_defined = ~((a < 0) | (x < 0) | (a.eq(x) & has_nothing))
    return where(is_defined, result, math.nan).to(given[0].dtype)


rules.elementwise("igamma")(functools.partial(_incomplete_gamma, is_upper=False))
rules.elementwise("igammac")(functools.partial(_incomplete_gamma, is_upper=True))
