"""The complementary error function, the normal distribution's tails, and their inverses."""

import functools
import math

import torch

from torch_ext._ir.arithmetic import word_dtype
from torch_ext._ir.array import Array, where
from torch_ext._ops import special_fits as fits
from torch_ext._ops.special import evaluate, exp, log, log1p, sqrt, widening
from torch_ext._ops.table import Rules

rules = Rules()
_function = functools.partial(widening, rules)


def _exp_of_square(x: Array, sign: int) -> Array:
    """Returns exp(sign * x * x) without the error of rounding the square, which exp would magnify."""
    x = abs(x).min(28)
    low_bits = 12 if x.dtype is torch.float32 else 27
    high = (x.bitcast(word_dtype(x.dtype)) & -(1 << low_bits)).bitcast(x.dtype)
    return exp(sign * (high * high)) * exp(sign * ((x - high) * (x + high)))


def _erfcx_of_size(x: Array) -> Array:
    size = abs(x)
    bounded = size.min(1e18)
    return evaluate(fits.ERFCX, (bounded - 3.75) / (bounded + 3.75)) / (size + 0.5)


@_function("erfc")
def erfc(x: Array) -> Array:
    tail = _erfcx_of_size(x) * _exp_of_square(x, -1)
    return where(x < 0, 2 - tail, tail)


@_function("special_erfcx")
def erfcx(x: Array) -> Array:
    return where(x < 0, 2 * _exp_of_square(x, 1) - _erfcx_of_size(x), _erfcx_of_size(x))


@_function("special_log_ndtr")
def log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return where(x < -1, log(0.5 * _erfcx_of_size(t)) - t * t, log1p(-0.5 * erfc(t)))


def _erfinv_ratio(w: Array, largest: float) -> Array:
    """Returns erfinv(x) / x, given w = -log(1 - x * x), which is infinite or at most `largest`."""
    root, ratio = sqrt(w), evaluate(fits.ERFINV, w)
    for start, fit in ((2.5, fits.ERFINV_TAIL_1), (4, fits.ERFINV_TAIL_2), (10.5, fits.ERFINV_TAIL_3)):
        if start * start < largest:
            ratio = where(root < start, ratio, evaluate(fit, root))
    return where(w.eq(math.inf), w, ratio)


@_function("erfinv")
def erfinv(x: Array) -> Array:
    return x * _erfinv_ratio(-log((1 - x) * (1 + x)), -math.log(torch.finfo(x.dtype).eps))


@_function("special_ndtri")
def ndtri(p: Array) -> Array:
    limits = torch.finfo(p.dtype)
    ratio = _erfinv_ratio(-log(4 * p * (1 - p)), -math.log(limits.tiny * limits.eps))
    return (2 * p - 1) * math.sqrt(2) * ratio
