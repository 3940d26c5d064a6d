"""Chebyshev's, Hermite's, Laguerre's and Legendre's polynomials, by their recurrences."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from torch_ext._ir.array import Array, NotLoweredError, constant, where
from torch_ext._ir.dtypes import HALF
from torch_ext._ops.promotion import Operand, promote_to_float
from torch_ext._ops.table import Rules
from torch_ext._tracing.array_loop import iterate

rules = Rules()

# From x, the degree k, and the polynomials of degree k - 1 and k, to the next.
Recurrence = Callable[[Array, Array, Array, Array], Array]
_HIGHEST_HERMITE = {torch.float32: 128, torch.float64: 512}  # torch gives NaN above


def _polynomial(name: str, first: Callable[[Array], Array], recurrence: Recurrence, *operands: Operand) -> Array:
    x, degree = promote_to_float(*operands)
    if x.dtype in HALF:
        raise NotLoweredError
    x, degree = x + x - 1 if name.startswith("shifted") else x, degree.to(torch.int64)

    def step(k: Array, earlier: Array, later: Array) -> Sequence[Array]:
        following = recurrence(x, k.to(x.dtype), earlier, later)
        return (k + 1 < degree) & following.eq(following), k + 1, later, following

    result = iterate(degree > 1, [constant(1, torch.int64), constant(1, x.dtype), first(x)], step)[2]
    if name.startswith("hermite"):
        result = where(degree > _HIGHEST_HERMITE[x.dtype], math.nan, result)
    return where(degree < 0, 0, where(degree.eq(0), constant(1, x.dtype), result))


def _declare(name: str, first: Callable[[Array], Array], recurrence: Recurrence) -> None:
    rules.elementwise(f"special_{name}", needs_valid_padding=True)(
        functools.partial(_polynomial, name, first, recurrence)
    )


for _prefix in ("", "shifted_"):
    for _kind, _first in zip(
        "tuvw", (lambda x: x, lambda x: x + x, lambda x: x + x - 1, lambda x: x + x + 1), strict=True
    ):
        _declare(f"{_prefix}chebyshev_polynomial_{_kind}", _first, lambda x, k, p, q: (x + x) * q - p)
_declare("hermite_polynomial_h", lambda x: x + x, lambda x, k, p, q: (x + x) * q - (k + k) * p)
_declare("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * q - k * p)
_declare("laguerre_polynomial_l", lambda x: 1 - x, lambda x, k, p, q: ((k + k + (1 - x)) * q - k * p) / (k + 1))
_declare("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((k + k + 1) * x * q - k * p) / (k + 1))
