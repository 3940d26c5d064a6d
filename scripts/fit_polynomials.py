"""Writes csrc/ir/polynomials.h, the coefficients behind the vectorised math functions.

Each polynomial interpolates its function at Chebyshev nodes, which comes within a small factor of the best
possible error. Usage: python scripts/fit_polynomials.py > csrc/ir/polynomials.h, then scripts/format.
"""

from collections.abc import Callable

import mpmath as mp

mp.mp.dps = 80
HALF_LN2 = mp.log(2) / 2 * 1.01
QUARTER_PI_SQUARED = (mp.pi / 4 * 1.02) ** 2
TINY = mp.mpf(10) ** -30
Function = Callable[[mp.mpf], mp.mpf]


def of_square(function: Function) -> Function:
    return lambda z: function(mp.sqrt(z))


# Name, meaning, function, interval, and the number of coefficients for float32 and float64.
FITS: list[tuple[str, str, Function, tuple[mp.mpf, mp.mpf], tuple[int, int]]] = [
    (
        "Exp",
        "exp(r) = 1 + r + r^2 P(r), for |r| <= ln(2) / 2",
        lambda r: (mp.expm1(r + TINY) - r - TINY) / (r + TINY) ** 2,
        (-HALF_LN2, HALF_LN2),
        (5, 11),
    ),
    (
        "Log",
        "log((1 + s) / (1 - s)) = 2s + s^3 P(s^2), for |s| <= 0.172",
        of_square(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        (0, mp.mpf("0.172") ** 2),
        (3, 7),
    ),
    (
        "Sin",
        "sin(r) = r + r^3 P(r^2), for |r| <= pi / 4",
        of_square(lambda r: (mp.sin(r) - r) / r**3),
        (0, QUARTER_PI_SQUARED),
        (3, 7),
    ),
    (
        "Cos",
        "cos(r) = 1 + r^2 P(r^2), for |r| <= pi / 4",
        of_square(lambda r: (mp.cos(r) - 1) / r**2),
        (0, QUARTER_PI_SQUARED),
        (4, 7),
    ),
    ("Erf", "erf(x) = x + x P(x^2), for |x| <= 1", of_square(lambda x: mp.erf(x) / x - 1), (0, 1), (7, 13)),
]


def literals(function: Function, interval: tuple[mp.mpf, mp.mpf], count: int, digits: int) -> str:
    coefficients = mp.chebyfit(function, interval, count)
    return "{" + ", ".join(mp.nstr(c, digits, min_fixed=0, max_fixed=0) for c in coefficients) + "}"


def main() -> None:
    print("// Written by scripts/fit_polynomials.py. The highest power comes first.")
    print("#pragma once\n\n#include <vector>\n\nnamespace tx {\n")
    print("struct Polynomial {\n  std::vector<double> float32, float64;\n};\n")
    for name, meaning, function, interval, (short, long) in FITS:
        both = f"{literals(function, interval, short, 10)}, {literals(function, interval, long, 18)}"
        print(f"// {meaning}\ninline const Polynomial k{name}{{{both}}};\n")

    def tail(t: mp.mpf) -> mp.mpf:
        return mp.log(mp.erfc(t + 2))

    print("// erfc(x) = exp(P(x - 2)), from x = 1 to where erf(x) rounds to 1: 4 for float32, 6 for float64")
    print(f"inline const Polynomial kErfTail{{{literals(tail, (-1, 2), 10, 10)}, {literals(tail, (-1, 4), 27, 18)}}};")
    print("\n}  // namespace tx")


if __name__ == "__main__":
    main()
