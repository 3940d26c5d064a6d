"""Ops on complex numbers, in terms of their parts."""

import functools
import math
from collections.abc import Callable

import torch

from torch_ext._ir.arithmetic import copysign
from torch_ext._ir.array import Array, NotLoweredError, WeakScalar, complex_of, constant, parts_of, where
from torch_ext._ir.dtypes import COMPLEX
from torch_ext._ops import products, reductions
from torch_ext._ops.promotion import Operand, cast, promote, require_same_dtype, result_type
from torch_ext._ops.special import atan2, cos, cosh, exp, expm1, hypot, log, log1p, sin, sinh, sqrt, tanh
from torch_ext._ops.table import Rules

rules = Rules()

Function = Callable[[Array], Array]

# Their lowerings need only the arithmetic that `Array` has for complex numbers too.
rules.add(
    *("add", "sub", "rsub", "mul", "neg", "reciprocal", "addcmul", "addcdiv", "eq", "ne", "isnan", "masked_fill"),
    *("logical_and", "logical_or", "logical_xor", "logical_not", "any", "all", "sum", "mean", "cumsum"),
    *("mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm", "addbmm", "constant_pad_nd", "eye", "scalar_tensor"),
    *(
        f"{new}{name}{like}"
        for name in ("zeros", "ones", "empty", "full")
        for new, like in (("", ""), ("new_", ""), ("", "_like"))
    ),
    *("fill", "_efficientzerotensor", "index_put", "_index_put_impl", "index_add", "index_fill", "put"),
    *("scatter", "scatter_add", "masked_scatter_backward", "rand", "rand_like", "randn", "randn_like"),
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
    *("_unsafe_index_put", "nonzero_static"),
    takes_complex=True,
)


def _on_complex(*names: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    return rules.field("complex_lowering", *names)


def conjugate(z: Array) -> Array:
    if z.dtype not in COMPLEX:
        return z
    a, b = parts_of(z)
    return complex_of(a, -b)


def _turned(z: Array, sign: int) -> Array:
    """Multiplies by i or by -i."""
    a, b = parts_of(z)
    return complex_of(-b, a) if sign > 0 else complex_of(b, -a)


rules.elementwise("conj_physical", "_conj_physical", takes_complex=True)(conjugate)


@rules.elementwise("complex")
def from_parts(real: Array, imaginary: Array) -> Array:
    if real.dtype is not imaginary.dtype or real.dtype not in (torch.float32, torch.float64):
        raise NotLoweredError
    return complex_of(real, imaginary)


@rules.elementwise("polar")
def polar(size: Array, angle: Array) -> Array:
    if size.dtype is not angle.dtype or not size.dtype.is_floating_point:
        raise NotLoweredError
    return from_parts(size * cos(angle), size * sin(angle))


@rules.elementwise("angle", takes_complex=True)
def angle(z: Array) -> Array:
    if z.dtype in COMPLEX:
        return atan2(*reversed(parts_of(z)))
    x = z if z.dtype.is_floating_point else z.to(torch.get_default_dtype())
    return where(x.ne(x), x, (x < 0).to(x.dtype) * math.pi)


@_on_complex("abs")
def magnitude(z: Array) -> Array:
    a, b = parts_of(z)
    if a.dtype is torch.float64:
        return hypot(a, b)
    # A power of two keeps the squares in range, and needs no division.
    larger = abs(a).max(abs(b))
    is_large, is_small = larger > 2.0**50, larger < 2.0**-50
    down = where(is_large, 2.0**-80, where(is_small, constant(2.0**100, a.dtype), 1))
    up = where(is_large, 2.0**80, where(is_small, constant(2.0**-100, a.dtype), 1))
    x, y = a * down, b * down
    return where(abs(a).eq(math.inf) | abs(b).eq(math.inf), math.inf, sqrt(x * x + y * y) * up)


@_on_complex("sgn")
def direction(z: Array) -> Array:
    size = magnitude(z)
    return complex_of(*(where(size.eq(0), 0, part / size) for part in parts_of(z)))


@_on_complex("isinf")
def is_infinite(z: Array) -> Array:
    a, b = parts_of(z)
    return abs(a).eq(math.inf) | abs(b).eq(math.inf)


@_on_complex("div")
def quotient(a: Operand, b: Operand, rounding_mode: str | None = None) -> Array:
    if rounding_mode is not None:
        raise NotLoweredError
    a, b = promote(a, b)
    return a / b


def _times(size: Array, factor: Array) -> Array:
    """Multiplies so that a factor of zero wins over an infinite size, as on the axes it must."""
    return where(factor.eq(0), factor * copysign(factor + 1, size), size * factor)


@_on_complex("exp")
def _exp(z: Array) -> Array:
    a, b = parts_of(z)
    root = exp(0.5 * a)  # as the modulus overflows before the parts do
    vanishes = a.eq(-math.inf)
    return complex_of(where(vanishes, 0, root * cos(b) * root), where(vanishes, 0, _times(root, _times(root, sin(b)))))


@_on_complex("expm1")
def _expm1(z: Array) -> Array:
    a, b = parts_of(z)
    half_sine = sin(0.5 * b)
    return complex_of(expm1(a) * cos(b) - 2 * half_sine * half_sine, exp(a) * sin(b))


@_on_complex("log")
def _log(z: Array) -> Array:
    (a, b), size = parts_of(z), magnitude(z)
    large, small = abs(a).max(abs(b)), abs(a).min(abs(b))
    near_one = 0.5 * log1p((large - 1) * (large + 1) + small * small)
    return complex_of(where((size > 0.75) & (size < 1.5), near_one, log(size)), atan2(b, a))


@_on_complex("log1p")
def _log1p(z: Array) -> Array:
    a, b = parts_of(z)
    far, turn = parts_of(_log(complex_of(a + 1, b)))
    return complex_of(where(abs(a).max(abs(b)) < 0.25, 0.5 * log1p(a * (a + 2) + b * b), far), turn)


@_on_complex("sqrt")
def _sqrt(z: Array) -> Array:
    a, b = parts_of(z)
    large = where(abs(b).eq(math.inf), math.inf, sqrt(0.5 * abs(a) + 0.5 * magnitude(z)))
    small = where(abs(b).eq(math.inf), math.inf, where(large.eq(0), 0, 0.5 * abs(b) / large))
    return complex_of(where(a < 0, small, large), copysign(where(a < 0, large, small), b))


@_on_complex("sinh")
def _sinh(z: Array) -> Array:
    a, b = parts_of(z)
    return complex_of(sinh(a) * cos(b), _times(cosh(a), sin(b)))


@_on_complex("cosh")
def _cosh(z: Array) -> Array:
    a, b = parts_of(z)
    return complex_of(cosh(a) * cos(b), _times(sinh(a), sin(b)))


@_on_complex("tanh")
def _tanh(z: Array) -> Array:
    a, b = parts_of(z)
    # The fraction is divided through by cosh(a) squared, so that nothing overflows.
    slope, secant = tanh(a), 1 / cosh(a)
    divisor = slope * slope + (secant * cos(b)) * (secant * cos(b))
    return complex_of(slope / divisor, secant * sin(b) * cos(b) * secant / divisor)


def _log_to_base(base: int, z: Array) -> Array:
    return complex_of(*(part / math.log(base) for part in parts_of(_log(z))))


_on_complex("sin")(lambda z: _turned(_sinh(_turned(z, 1)), -1))
_on_complex("cos")(lambda z: _cosh(_turned(z, 1)))
_on_complex("tan")(lambda z: _turned(_tanh(_turned(z, 1)), -1))
_on_complex("rsqrt")(lambda z: 1 / _sqrt(z))
_on_complex("sigmoid")(lambda z: 1 / (1 + _exp(-z)))
_on_complex("exp2")(lambda z: _exp(complex_of(*(part * math.log(2) for part in parts_of(z)))))
_on_complex("log2")(functools.partial(_log_to_base, 2))
_on_complex("log10")(functools.partial(_log_to_base, 10))
_on_complex("sigmoid_backward")(lambda gradient, y: gradient * conjugate((1 - y) * y))
_on_complex("tanh_backward")(lambda gradient, y: gradient * conjugate(1 - y * y))
_on_complex("vdot")(lambda a, b: products.dot(conjugate(a), b))

# torch computes these powers by a number without a logarithm.
_POWERS: dict[complex, Function] = {1: lambda z: z, 2: lambda z: z * z, 3: lambda z: z * z * z, 0.5: _sqrt}
_POWERS |= {-1: lambda z: 1 / z, -2: lambda z: 1 / (z * z), -0.5: lambda z: 1 / _sqrt(z)}


@_on_complex("pow")
def _power(base: Operand, exponent: Operand) -> Array:
    z = cast(base, result_type(base, exponent))
    if not isinstance(exponent, Array) and exponent in _POWERS:
        return _POWERS[exponent](z)
    w = cast(exponent, z.dtype)
    result = _exp(w * _log(z))
    if not isinstance(exponent, Array) or isinstance(exponent, WeakScalar):
        result = where(w.eq(0), 1, result)
    for number, power in _POWERS.items() if isinstance(exponent, WeakScalar) else ():
        result = where(w.eq(number.real), power(z), result)
    return result


@_on_complex("lerp")
def _lerp(start: Array, end: Array, weight: Operand) -> Array:
    require_same_dtype("lerp", start, end)
    weight = cast(weight, start.dtype)
    return where(magnitude(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


@_on_complex("linalg_vector_norm")
def _norm(
    z: Array, ord: Operand = 2, dim: reductions.Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Array:
    if z.dtype not in COMPLEX or dtype not in (None, z.dtype):
        raise NotLoweredError
    return reductions.vector_norm(magnitude(z), ord, dim, keepdim)


@_on_complex("var.correction")
def _variance(
    z: Array, dim: reductions.Dims = None, *, correction: Operand | None = None, keepdim: bool = False
) -> Array:
    a, b = (reductions.var(part, dim, correction=correction, keepdim=keepdim) for part in parts_of(z))
    return a + b


@_on_complex("std.correction")
def _deviation(
    z: Array, dim: reductions.Dims = None, *, correction: Operand | None = None, keepdim: bool = False
) -> Array:
    return sqrt(_variance(z, dim, correction=correction, keepdim=keepdim))
