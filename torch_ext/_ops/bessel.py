"""Bessel functions of order 0 and 1. Each is a polynomial near zero, and its asymptotic form times one beyond."""

import functools
import math

from torch_ext._ir.array import Array, where
from torch_ext._ops import special_fits as fits
from torch_ext._ops.special import cos, evaluate, exp, log, sin, sqrt, widening
from torch_ext._ops.table import Rules

rules = Rules()


def _near_zero(fit: fits.Fit, order: int, x: Array) -> Array:
    return evaluate(fit, x * x) * x if order else evaluate(fit, x * x)


def _with_parity(order: int, x: Array, of_size: Array) -> Array:
    return where(x < 0, -of_size, of_size) if order else of_size


def _modified_first_kind(order: int, is_scaled: bool, x: Array) -> Array:
    size = abs(x)
    near = _near_zero((fits.I0, fits.I1)[order], order, x)
    far = _with_parity(order, x, evaluate((fits.I0_TAIL, fits.I1_TAIL)[order], 1 / size) / sqrt(size))
    return where(size <= 8, near * exp(-size), far) if is_scaled else where(size <= 8, near, far * exp(size))


def _modified_second_kind(order: int, is_scaled: bool, x: Array) -> Array:
    singular = log(0.5 * x) * _near_zero((fits.I0, fits.I1)[order], order, x)
    near = evaluate(fits.K1, x * x) / x + singular if order else evaluate(fits.K0, x * x) - singular
    far = evaluate((fits.K0_TAIL, fits.K1_TAIL)[order], 1 / x) / sqrt(x)
    result = where(x <= 2, near * exp(x), far) if is_scaled else where(x <= 2, near, far * exp(-x))
    return where(x.eq(0), math.inf, result)


def _hankel(order: int, x: Array) -> tuple[Array, Array]:
    """Returns J and Y for a large x. The phase is shifted by the addition formulas, so that it is not rounded."""
    inverse = 1 / x
    p = evaluate((fits.P0, fits.P1)[order], inverse * inverse)
    q = evaluate((fits.Q0, fits.Q1)[order], inverse * inverse) * inverse
    total, difference = sin(x) + cos(x), sin(x) - cos(x)
    cosine, sine = (difference, -total) if order else (total, difference)
    amplitude = sqrt(inverse * (1 / math.pi))
    return amplitude * (p * cosine - q * sine), amplitude * (p * sine + q * cosine)


def _first_kind(order: int, x: Array) -> Array:
    far = _with_parity(order, x, _hankel(order, abs(x))[0])
    return where(abs(x) <= 8, _near_zero((fits.J0, fits.J1)[order], order, x), far)


def _second_kind(order: int, x: Array) -> Array:
    singular = log(x) * _near_zero((fits.J0, fits.J1)[order], order, x) - order / x
    near = _near_zero((fits.Y0, fits.Y1)[order], order, x) + 2 / math.pi * singular
    return where(x.eq(0), -math.inf, where(x <= 8, near, _hankel(order, x)[1]))


for _n in (0, 1):
    for _names, _function in (
        (
            (("i0", "special_i1")[_n], f"special_modified_bessel_i{_n}"),
            functools.partial(_modified_first_kind, _n, False),
        ),
        ((f"special_i{_n}e",), functools.partial(_modified_first_kind, _n, True)),
        ((f"special_modified_bessel_k{_n}",), functools.partial(_modified_second_kind, _n, False)),
        ((f"special_scaled_modified_bessel_k{_n}",), functools.partial(_modified_second_kind, _n, True)),
        ((f"special_bessel_j{_n}",), functools.partial(_first_kind, _n)),
        ((f"special_bessel_y{_n}",), functools.partial(_second_kind, _n)),
    ):
        widening(rules, *_names)(_function)


@widening(rules, "special_spherical_bessel_j0")
def spherical_j0(x: Array) -> Array:
    return where(x.eq(0), 1, where(abs(x).eq(math.inf), 0, sin(x) / x))
