"""Errors against mpmath, in units in the last place, as docs/scientific-ops.md states them. Limits against torch."""

import math

import mpmath as mp
import pytest
import torch
from op_database import Status, compare, compiled, gradients_of, on_xla
from torch import special

import torch_ext as tx


def _ndtri(p):
    start = float(special.ndtri(torch.tensor(float(p), dtype=torch.float64)))
    return mp.findroot(lambda x: mp.log(mp.ncdf(x) / p), start)


def spread(low, high):
    return lambda count: torch.empty(count, dtype=torch.float64).uniform_(low, high)


def magnitudes(low, high):
    return lambda count: 10 ** spread(low, high)(count)


# The function, its exact form, where it is tried, the bound, and the least value that an error is measured against.
BOUNDS = {
    "lgamma": (torch.lgamma, lambda x: mp.loggamma(x).real, [spread(0, 12), magnitudes(-30, 30)], 8, 0),
    "lgamma below 0": (torch.lgamma, lambda x: mp.loggamma(x).real, [spread(-30, 0)], 16, 1),
    "digamma": (torch.digamma, mp.digamma, [spread(0, 12), magnitudes(-30, 30)], 6, 1),
    "digamma below 0": (torch.digamma, mp.digamma, [spread(-30, 0)], 16, 1),
    "trigamma": (lambda x: x.polygamma(1), lambda x: mp.psi(1, x), [spread(0.5, 12), magnitudes(-9, 9)], 8, 0),
    "polygamma": (lambda x: x.polygamma(3), lambda x: mp.psi(3, x), [spread(-9, 12), magnitudes(-5, 5)], 16, 0),
    "erfc": (torch.erfc, mp.erfc, [spread(-4, 9)], 8, 0),
    "erfcx": (special.erfcx, lambda x: mp.erfc(x) * mp.exp(x * x), [spread(-9, 9), magnitudes(-9, 9)], 6, 0),
    "erfinv": (torch.erfinv, mp.erfinv, [spread(-1, 1), lambda n: 1 - magnitudes(-7, 0)(n)], 4, 0),
    "ndtri": (special.ndtri, _ndtri, [spread(0, 1), magnitudes(-37, 0)], 6, 0),
    "log_ndtr": (special.log_ndtr, lambda x: mp.log(mp.ncdf(x)), [spread(-40, 1)], 8, 0),
    "i0": (special.i0, lambda x: mp.besseli(0, x), [spread(-10, 10), spread(0, 80)], 6, 0),
    "i1": (special.i1, lambda x: mp.besseli(1, x), [spread(-10, 10), spread(0, 80)], 6, 0),
    "i0e": (special.i0e, lambda x: mp.besseli(0, x) / mp.exp(x), [spread(0, 10), magnitudes(-9, 9)], 6, 0),
    "k0": (special.modified_bessel_k0, lambda x: mp.besselk(0, x), [spread(0, 4), magnitudes(-9, 1.8)], 16, 0),
    "k1": (special.modified_bessel_k1, lambda x: mp.besselk(1, x), [spread(0, 4), magnitudes(-9, 1.8)], 16, 0),
    "j0": (special.bessel_j0, lambda x: mp.besselj(0, x), [spread(-10, 10), spread(0, 99)], 8, 1),
    "j1": (special.bessel_j1, lambda x: mp.besselj(1, x), [spread(-10, 10), spread(0, 99)], 8, 1),
    "y0": (special.bessel_y0, lambda x: mp.bessely(0, x), [spread(0, 10), magnitudes(-9, 2)], 8, 1),
    "y1": (special.bessel_y1, lambda x: mp.bessely(1, x), [spread(0, 10), magnitudes(-9, 2)], 8, 1),
    "zeta": (lambda x: special.zeta(x, 1.5), lambda x: mp.zeta(x, 1.5), [spread(1, 40)], 4, 0),
}


def largest_error(actual, exact, least=0):
    limits = torch.finfo(actual.dtype)
    units = [2.0 ** math.floor(math.log2(max(abs(y), least, limits.tiny))) * limits.eps for y in exact]
    return max(float(abs(x - y)) / unit for x, y, unit in zip(actual.tolist(), exact, units, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", BOUNDS)
def test_error(name, dtype):
    function, exact, regions, bound, least = BOUNDS[name]
    x = torch.cat([region(48) for region in regions]).to(dtype)
    with mp.workdps(45):
        assert largest_error(tx.compile(function)(x), [exact(mp.mpf(value)) for value in x.tolist()], least) <= bound
    assert tx.metrics.counter("fallbacks") == 0


EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 1e-30, -1e-30, 200.0, -200.5, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("name", [name for name in BOUNDS if " " not in name])
def test_poles_and_limits(name):
    function, x = BOUNDS[name][0], torch.tensor(EDGES, dtype=torch.float64)
    torch.testing.assert_close(tx.compile(function)(x), function(x), rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("function", [torch.igamma, torch.igammac])
def test_incomplete_gamma(function):
    a = torch.cat([magnitudes(-4, 3)(120), magnitudes(3, 9)(40)])
    x = torch.cat([magnitudes(-4, 3)(60), (a[60:] + torch.randn(100) * a[60:].sqrt()).abs()])
    actual = tx.compile(function)(a, x)
    torch.testing.assert_close(actual, function(a, x), rtol=1e-6, atol=1e-8)
    with mp.workdps(45):
        ends = [(0, value) if function is torch.igamma else (value, mp.inf) for value in x[:120].tolist()]
        exact = [mp.gammainc(shape, *end, regularized=True) for shape, end in zip(a.tolist(), ends, strict=False)]
    torch.testing.assert_close(
        actual[:120], torch.tensor(list(map(float, exact)), dtype=a.dtype), rtol=1e-12, atol=1e-300
    )
    a, x = torch.cartesian_prod(*[torch.tensor([0, 1, -1, 3e5, math.inf, math.nan])] * 2).T
    torch.testing.assert_close(tx.compile(function)(a, x), function(a, x), equal_nan=True)


def test_gradients_and_xla():
    def program(x):
        return (
            torch.lgamma(x)
            + torch.erfinv(x / 5)
            + special.log_ndtr(-x)
            + special.i0e(x)
            + torch.igamma(x.detach() + 1, x)
        )

    for way in (compiled, on_xla):
        assert compare(way, gradients_of(program), (torch.rand(9) * 4,), {}).status == Status.COMPILED
