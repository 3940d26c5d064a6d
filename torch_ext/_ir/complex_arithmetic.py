"""The primitives on complex numbers, each as primitives on their parts."""

from collections.abc import Callable, Sequence
from typing import Any

from torch_ext._ir.array import ON_COMPLEX, Array, NotLoweredError, complex_of, emit, parts_of, where


def _by_parts(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands: complex_of(*map(function, *map(parts_of, operands)))


def _product(multiply: Callable[[Array, Array], Array], z: Array, w: Array) -> Array:
    (a, b), (c, d) = parts_of(z), parts_of(w)
    return complex_of(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _quotient(z: Array, w: Array) -> Array:
    """Divides by Smith's method, as torch does, so that no square overflows."""
    (a, b), (c, d) = parts_of(z), parts_of(w)
    is_wide = abs(c) >= abs(d)
    large, small = where(is_wide, c, d), where(is_wide, d, c)
    first, second, ratio = where(is_wide, a, b), where(is_wide, b, a), small / large
    scale = 1 / (large + small * ratio)
    real, turned = (first + second * ratio) * scale, (second - first * ratio) * scale
    is_zero = w.eq(0)
    return complex_of(where(is_zero, a / abs(c), real), where(is_zero, b / abs(d), where(is_wide, turned, -turned)))


def _equal(z: Array, w: Array) -> Array:
    (a, b), (c, d) = parts_of(z), parts_of(w)
    return a.eq(c) & b.eq(d)


def _summing(name: str, count: int) -> Callable[..., Array]:
    """Returns the rule of a primitive that adds elements of its first `count` operands."""

    def rule(operands: Sequence[Array], **attributes: Any) -> Array:
        if attributes["combiner"] != "add":
            raise NotLoweredError
        return _by_parts(lambda *parts: emit(name, [*parts, *operands[count:]], **attributes))(*operands[:count])

    return rule


ON_COMPLEX.update(
    add=_by_parts(Array.__add__),
    sub=_by_parts(Array.__sub__),
    neg=_by_parts(Array.__neg__),
    mul=lambda z, w: _product(Array.__mul__, z, w),
    div=_quotient,
    eq=_equal,
    ne=lambda z, w: ~_equal(z, w),
    reduce=_summing("reduce", 1),
    cumulative=_summing("cumulative", 1),
    scatter=_summing("scatter", 2),
    dot=lambda operands, **_: _product(lambda a, b: emit("dot", [a, b]), *operands),
)
