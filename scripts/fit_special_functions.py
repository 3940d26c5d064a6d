"""Writes torch_ext/_ops/special_fits.py, the polynomials behind the special functions.

Each is a Chebyshev series, cut where its terms fall below the dtype's precision.
Usage: python scripts/fit_special_functions.py > torch_ext/_ops/special_fits.py, then scripts/format.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import mpmath as mp

mp.mp.dps = 60
NODES = 48
Function = Callable[[mp.mpf], mp.mpf]
HEADER = '''"""Written by scripts/fit_special_functions.py. The highest power comes first."""

from typing import NamedTuple


class Fit(NamedTuple):
    """A polynomial in its variable less `centre`."""

    centre: float
    float32: tuple[float, ...]
    float64: tuple[float, ...]


# fmt: off'''


class Target(NamedTuple):
    name: str
    meaning: str
    function: Function
    low: float
    high: float
    is_centred: bool = True  # powers of the variable itself are better where all coefficients are positive
    scale: float | None = None  # of its error. By default its least magnitude.


def of_root(function: Function) -> Function:
    return lambda square: function(mp.sqrt(square))


def of_inverse(function: Function) -> Function:
    return lambda inverse: function(1 / inverse)


def stirling(x: mp.mpf) -> mp.mpf:
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def scaled_erfcx(t: mp.mpf) -> mp.mpf:
    x = 3.75 * (1 + t) / (1 - t)
    return (0.5 + x) * mp.erfc(x) * mp.exp(x * x)


def erfinv_ratio(w: mp.mpf) -> mp.mpf:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) + w + mp.log1p(x), mp.sqrt(w)) / x


def hankel(order: int, part: int, x: mp.mpf) -> mp.mpf:
    turned = mp.hankel1(order, x) * mp.expj((2 * order + 1) * mp.pi / 4 - x) * mp.sqrt(mp.pi * x / 2)
    return turned.imag * x if part else turned.real


def bessel_targets(n: int) -> Iterator[Target]:
    i, j, k, y = (functools.partial(f, n) for f in (mp.besseli, mp.besselj, mp.besselk, mp.bessely))
    over, times = (" / x", "x ") if n else ("", "")
    yield Target(f"I{n}", f"I{n}(x){over} in x^2", of_root(lambda x: i(x) / x**n), 0, 64, False)
    yield Target(
        f"I{n}_TAIL", f"sqrt(x) exp(-x) I{n}(x) in 1/x", of_inverse(lambda x: i(x) * mp.sqrt(x) / mp.exp(x)), 0, 1 / 8
    )
    regular_k = of_root(lambda x: x**n * (k(x) + (-1) ** n * mp.log(x / 2) * i(x)))
    yield Target(f"K{n}", f"{times}(K{n}(x) {'+-'[n]} log(x/2) I{n}(x)) in x^2", regular_k, 0, 4, False, 0.1)
    yield Target(
        f"K{n}_TAIL", f"sqrt(x) exp(x) K{n}(x) in 1/x", of_inverse(lambda x: k(x) * mp.sqrt(x) * mp.exp(x)), 0, 1 / 2
    )
    yield Target(f"J{n}", f"J{n}(x){over} in x^2", of_root(lambda x: j(x) / x**n), 0, 64, scale=0.1)
    regular_y = of_root(lambda x: (y(x) - 2 / mp.pi * (mp.log(x) * j(x) - n / x)) / x**n)
    yield Target(f"Y{n}", f"(Y{n}(x) - 2/pi (log(x) J{n}(x) - {n}/x)){over} in x^2", regular_y, 0, 64, scale=0.1)
    for part, letter in enumerate("PQ"):
        function = of_root(of_inverse(functools.partial(hankel, n, part)))
        yield Target(
            f"{letter}{n}", f"{'x times ' * part}Hankel's {letter}{n}(x) in 1/x^2", function, 0, 1 / 64, scale=1
        )


TARGETS = [
    Target("SINE", "sin(pi r) / r in r^2", of_root(lambda r: mp.sinpi(r) / r), 0, 1 / 4, False),
    Target("LGAMMA", "lgamma(2 + z) / z in z", lambda z: mp.loggamma(2 + z) / z, -0.5, 0.5),
    Target(
        "STIRLING",
        "x times what Stirling's formula lacks, in 1/x^2",
        of_root(of_inverse(stirling)),
        0,
        1 / 56,
        scale=10,
    ),
    Target(
        "DIGAMMA_TAIL",
        "x^2 (log(x) - 1/(2x) - digamma(x)) in 1/x^2",
        of_root(of_inverse(lambda x: x * x * (mp.log(x) - 0.5 / x - mp.digamma(x)))),
        0,
        1 / 16,
        scale=10,
    ),
    Target("ERFCX", "(x + 1/2) erfcx(x) in (x - 3.75) / (x + 3.75)", scaled_erfcx, -1, 1),
    Target("ERFINV", "erfinv(x) / x in w = -log(1 - x^2)", erfinv_ratio, 0, 6.25),
    *(
        Target(f"ERFINV_TAIL_{k}", "the same in sqrt(w)", lambda root: erfinv_ratio(root * root), low, high)
        for k, (low, high) in enumerate(((2.5, 4), (4, 10.5), (10.5, 27.5)), 1)
    ),
    *bessel_targets(0),
    *bessel_targets(1),
]


def in_powers(series: list[mp.mpf], offset: mp.mpf, slope: mp.mpf) -> list[mp.mpf]:
    """Returns the coefficients in v, from the lowest, of a Chebyshev series in offset + slope * v."""
    size = len(series) + 2

    def times_variable(powers: list[mp.mpf]) -> list[mp.mpf]:
        return [offset * powers[k] + (slope * powers[k - 1] if k else 0) for k in range(size)]

    term = [mp.mpf(k == 0) for k in range(size)]
    following, total = times_variable(term), [mp.mpf(0)] * size
    for coefficient in series:
        total = [a + coefficient * b for a, b in zip(total, term, strict=True)]
        term, following = following, [2 * a - b for a, b in zip(times_variable(following), term, strict=True)]
    return total[: len(series)]


def fitted(target: Target) -> str:
    middle, radius = mp.mpf((target.low + target.high) / 2), mp.mpf(target.high - target.low) / 2
    angles = [mp.pi * (k + 0.5) / NODES for k in range(NODES)]
    values = [target.function(middle + radius * mp.cos(angle)) for angle in angles]
    series = [mp.fdot(values, [mp.cos(n * angle) for angle in angles]) * (2 if n else 1) / NODES for n in range(NODES)]
    centre = middle if target.is_centred else 0
    lists = []
    for bits, digits in ((25, 10), (54, 18)):
        allowed = (target.scale or min(map(abs, values))) / 2**bits
        count = next(n for n in range(1, NODES - 4) if mp.fsum(series[n:], absolute=True) < allowed)
        powers = in_powers(series[:count], (centre - middle) / radius, 1 / radius)
        texts = [mp.nstr(c, digits, min_fixed=0, max_fixed=0) + "," for c in reversed(powers)]
        lists.append("\n     ".join(" ".join(texts[k : k + 4]) for k in range(0, count, 4)))
    rows = "".join(f"    ({text}),\n" for text in lists)
    comment = f"# {target.meaning}, from {target.low:g} to {target.high:g}"
    return f"{comment}\n{target.name} = Fit(\n    {float(centre)},\n{rows})"


if __name__ == "__main__":
    print(HEADER, *map(fitted, TARGETS), "# fmt: on", sep="\n")
