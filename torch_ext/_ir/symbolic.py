"""Sizes that are formulas over the symbols of a recording.

Arithmetic gives other formulas. A comparison that has no proof is answered as in the call that is being recorded, and
becomes a guard. Code that needs a size's value, or finds two formulas equal, ends the recording: it starts again with
one symbol fewer. `are_same` and the functions that begin with `surely` add no guard.
"""

import contextlib
import functools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from torch_ext import _C
from torch_ext._base.errors import StateError, user_line
from torch_ext._torch_private.symbol_nodes import SymbolNode, size_in

_Function = TypeVar("_Function", bound=Callable[..., Any])
_formulas = _C.sizes
Test = _formulas.Test
# No size is as large as this.
_HUGE = 2**62
# Estimates take a symbol to be at least this, so that they hold for the sizes that will follow.
_USUAL_SYMBOL = 128
_ROOM = 16

_caches: list[Any] = []


def cached(size: int) -> Callable[[_Function], _Function]:
    """Returns `lru_cache` for a function that compares sizes. A hit adds no guard, so it must forget with them."""

    def decorate(function: Any) -> Any:
        _caches.append(functools.lru_cache(maxsize=size)(function))
        return _caches[-1]

    return decorate


class Symbols:
    """The symbols of one recording, with their values in the call that is being recorded."""

    def __init__(self, values: Sequence[int] = (), *, is_exported: bool = False) -> None:
        self.values = list(values)
        self.is_exported = is_exported
        self.guards: dict[tuple[Any, Any], _C.SourceLine] = {}
        # Takes a symbol, the formula that replaces it, and the values that the symbols then have. It must raise.
        self.on_equation: Callable[[int, Any, list[int]], NoReturn] | None = None
        self.shapes_tensors = True  # if not, its sizes can be parameters of a program of constant shapes
        self.dimensions: set[Any] = set()  # the sizes that tensors have
        self.asked: set[tuple[Any, Any]] = set()  # the guards that come from the user's own tests
        self.shown: dict[str, Any] = {}  # those that may be in a message, by their text
        self._by_handle: dict[int, SymbolicSize] = {}

    def __bool__(self) -> bool:
        return bool(self.values)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        outer, state.symbols = state.symbols, self
        try:
            yield
        finally:
            state.symbols = outer

    @contextlib.contextmanager
    def at_other_values(self, values: Sequence[int]) -> Iterator[dict[tuple[Any, Any], Any]]:
        """Goes on with a finished recording. Yields the further guards."""
        before = self.values, self.guards
        self.values, self.guards = list(values), {}
        try:
            yield self.guards
        finally:
            for cache in _caches if self.guards else ():
                cache.cache_clear()
            self.values, self.guards = before

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Marks the guards that are added inside as the user's."""
        others, self.guards = self.guards, {}
        try:
            yield
        finally:
            self.asked.update(self.guards)
            others.update(self.guards)
            self.guards = others

    def with_handle(self, handle: int) -> "SymbolicSize":
        if handle not in self._by_handle:
            self._by_handle[handle] = SymbolicSize(handle, self)
        return self._by_handle[handle]

    def value_of(self, size: Any) -> int:
        return size if type(size) is int else _formulas.value_of(size, self.values)

    def guard(self, test: Any, size: Any) -> None:
        self.guards.setdefault((test, size), user_line())

    def is_not_negative(self, size: Any) -> bool:
        if _is_surely_not_negative(size) or _is_surely_not_negative(-1 - size):
            return _is_surely_not_negative(size)
        holds = self._decide(size) >= 0
        self.guard(Test.NOT_NEGATIVE, size if holds else -1 - size)
        return holds

    def is_zero(self, size: Any, *, solves: bool = True) -> bool:
        """Without `solves`, a formula that is 0 now and has no symbol to replace only gets a guard."""
        if type(size) is int or _is_surely_not_negative(size - 1) or _is_surely_not_negative(-1 - size):
            return type(size) is int and size == 0
        if self._decide(size):
            self.guard(Test.NOT_ZERO, size)
            return False
        if solution := _formulas.solve(size, 0):
            self._replace(*solution, self.values)
        if not solves:
            self.guard(Test.ZERO, size)
            return True
        symbols, divisors = _formulas.atoms_in(size)
        symbol = max(symbols)
        times, rest = divmod(self.values[symbol], divisor := min(divisors, default=1))
        if divisor > 1 and times >= _formulas.LOWEST_SYMBOL:
            values = [times if k == symbol else value for k, value in enumerate(self.values)]
            self._replace(symbol, _formulas.symbol(symbol) * divisor + rest, values)
        self.fix(size)

    def fix(self, size: Any) -> NoReturn:
        """Records again, with a constant for the size's latest symbol."""
        self._decide(size)
        symbol = max(_formulas.atoms_in(size)[0])
        self._replace(symbol, self.values[symbol], self.values)

    def _decide(self, size: Any) -> int:
        if not self.values:
            raise StateError.at("A size is used after the compiled function that read it", "Return it instead.")
        return self.value_of(size)

    def _replace(self, symbol: int, formula: Any, values: list[int]) -> NoReturn:
        if self.on_equation is None:
            raise StateError.at("This backward pass needs the value of a size that varies", "Use dynamic=False.")
        self.on_equation(symbol, formula, values)

    def with_values(self, text: str, values: Sequence[int]) -> str:
        """Returns a message with the value of each size in place of its formula."""
        for formula in sorted(self.shown, key=len, reverse=True):
            text = text.replace(formula, str(_formulas.value_of(self.shown[formula], values)))
        return text


class _State(threading.local):
    symbols = Symbols()


state = _State()


def _own(value: Any) -> Any:
    """Returns an int, a float or a SymbolicSize, or else None."""
    if type(value) in (int, float):
        return value
    size = value if type(value) is SymbolicSize else size_in(value)
    if size is not None and size.symbols is not state.symbols and state.symbols:
        raise StateError.at("A size is used after the compiled function that read it", "Return it instead.")
    return int(value) if type(value) is bool else size


def _arithmetic(function: Callable[[Any, Any], Any], as_floats: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def method(left: Any, right: Any) -> Any:
        left, right = _own(left), _own(right)
        if left is None or right is None:
            return NotImplemented
        if float not in (type(left), type(right)):
            return function(left, right)
        number, size = (left, right) if type(left) is float else (right, left)
        if math.isinf(number):  # as the end of a range, which only the size's sign can change
            needs_sign = as_floats is operator.mul or as_floats is operator.floordiv
            stand_in = -1 if needs_sign and size < 0 else 1
            return as_floats(*(stand_in if x is size else x for x in (left, right)))
        return as_floats(*(int(x) if x is size else x for x in (left, right)))

    return method, lambda right, left: method(left, right)


def _divided(dividend: Any, divisor: Any) -> Any:
    if type(divisor) is int:
        if divisor == 0:
            raise ZeroDivisionError("integer division or modulo by zero")
        return _formulas.floor_divide(dividend if divisor > 0 else -dividend, abs(divisor))
    if divisor <= 0:
        return dividend // int(divisor)
    if (exact := _formulas.exact_quotient(dividend, divisor)) is not None:
        return exact
    parts = (_formulas.exact_quotient(term, divisor) for term in _formulas.terms_of(dividend))
    whole = sum(part for part in parts if part is not None)
    rest, symbols = dividend - whole * divisor, state.symbols
    more = symbols.value_of(rest) // symbols.value_of(divisor)
    for slack in (rest - more * divisor, (more + 1) * divisor - 1 - rest):
        symbols.is_not_negative(slack)
    return whole + more


def _is_at_most(left: Any, right: Any) -> Any:
    left, right = _own(left), _own(right)
    if left is None or right is None:
        return NotImplemented
    if type(left) is not SymbolicSize:
        return left < 0 if not abs(left) < _HUGE else state.symbols.is_not_negative(right - math.ceil(left))
    if type(right) is not SymbolicSize:
        return right > 0 if not abs(right) < _HUGE else state.symbols.is_not_negative(math.floor(right) - left)
    return state.symbols.is_not_negative(right - left)


def _is_less(left: Any, right: Any) -> Any:
    is_at_least = _is_at_most(right, left)
    is_nan = any(type(x) is float and math.isnan(x) for x in (left, right))
    return is_at_least if is_at_least is NotImplemented else not (is_at_least or is_nan)


def are_equal(size: Any, other: Any, *, solves: bool = True) -> Any:
    other = _own(other)
    if other is None:
        return NotImplemented
    if type(other) is not SymbolicSize and not (abs(other) < _HUGE and other == int(other)):
        return False
    return state.symbols.is_zero(size - (int(other) if type(other) is float else other), solves=solves)


class SymbolicSize(torch.SymInt):
    """Equal formulas of one recording are one object."""

    def __init__(self, handle: int, symbols: Symbols) -> None:
        self.node, self.symbols = SymbolNode(self, handle), symbols

    __hash__ = object.__hash__
    __add__, __radd__ = _arithmetic(_formulas.add, operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: _formulas.add(a, _formulas.multiply(b, -1)), operator.sub)
    __mul__, __rmul__ = _arithmetic(_formulas.multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_divided, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - _divided(a, b) * b, operator.mod)
    __divmod__, __rdivmod__ = _arithmetic(lambda a, b: (a // b, a % b), divmod)
    __truediv__, __rtruediv__ = _arithmetic(lambda a, b: int(a) / int(b), operator.truediv)
    __le__, __lt__, __eq__ = _is_at_most, _is_less, are_equal

    def __ge__(self, other: Any) -> Any:
        return _is_at_most(other, self)

    def __gt__(self, other: Any) -> Any:
        return _is_less(other, self)

    def __ne__(self, other: object) -> Any:
        is_equal = are_equal(self, other)
        return is_equal if is_equal is NotImplemented else not is_equal

    def __bool__(self) -> bool:
        return not state.symbols.is_zero(self)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return larger(self, -self)

    def __pow__(self, exponent: Any) -> Any:
        return math.prod([self] * exponent) if type(exponent) is int and 0 <= exponent < 4 else int(self) ** exponent

    def __index__(self) -> int:
        state.symbols.fix(self)

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __pos__(self) -> "SymbolicSize":
        return self

    __trunc__ = __floor__ = __ceil__ = __pos__

    def __repr__(self) -> str:
        text = _formulas.text_of(self)
        self.symbols.shown[text] = self
        return text

    def __format__(self, specification: str) -> str:
        return repr(self)

    def is_surely(self, name: str, other: Any) -> bool:
        """Returns whether a comparison, named as in `operator`, holds for all values of the symbols."""
        return is_surely(name, self, other)

    def __sym_min__(self, other: Any) -> Any:
        return smaller(self, as_symbolic(other))

    def __sym_max__(self, other: Any) -> Any:
        return larger(self, as_symbolic(other))


def _with_handle(handle: int) -> SymbolicSize:
    return state.symbols.with_handle(handle)


_formulas.register(torch.SymInt, _with_handle)


def native_guards(guards: Iterable[tuple[Any, Any]], inputs: Sequence[Any] = ()) -> _C.sizes.Guards:
    """`inputs` are the formulas of a call's integers, from which the symbols are read."""
    made = _formulas.Guards(inputs)
    for guard in guards:
        made.add(*guard)
    return made


def as_symbolic(value: Any) -> Any:
    """Returns the SymbolicSize for any SymInt that stands for one, and other values as they are."""
    size = size_in(value)
    return value if size is None else size


def is_symbolic(*sizes: Any) -> bool:
    return SymbolicSize in map(type, sizes)


def is_size(value: Any) -> bool:
    return type(value) is int or type(value) is SymbolicSize


def are_same(first: Any, second: Any) -> bool:
    """Returns whether two sizes, or tuples of them, are equal whatever the symbols are."""
    return hash(first) == hash(second) and first == second


def _is_surely_not_negative(size: Any) -> bool:
    return size >= 0 if type(size) is int else _formulas.holds_for_all(size)


def surely_at_most(left: Any, right: Any) -> bool:
    if not is_symbolic(left, right) or any(type(x) is not SymbolicSize and abs(x) >= _HUGE for x in (left, right)):
        return bool(left <= right)
    return _is_surely_not_negative(math.floor(right) - math.ceil(left))


def surely_less(left: Any, right: Any) -> bool:
    return surely_at_most(left + 1, right) if is_symbolic(left, right) else bool(left < right)


def is_surely(name: str, left: Any, right: Any) -> bool:
    """Returns whether a comparison, named as in `operator`, holds for all values of the symbols."""
    if name in ("eq", "ne"):
        return are_same(left, right) if name == "eq" else surely_less(left, right) or surely_less(right, left)
    return (surely_at_most if name in ("le", "ge") else surely_less)(*((left, right) if "l" in name else (right, left)))


def _extreme(sizes: Sequence[Any], comes_first: Callable[[Any, Any], bool], formula: Callable[[Any, Any], Any]) -> Any:
    def choose(a: Any, b: Any) -> Any:
        return a if comes_first(a, b) else b if comes_first(b, a) else formula(math.trunc(a), math.trunc(b))

    return functools.reduce(choose, sizes)


def smaller(*sizes: Any) -> Any:
    """Returns `min(sizes)`, without a guard."""
    return _extreme(sizes, surely_at_most, _formulas.smaller) if is_symbolic(*sizes) else min(sizes)


def larger(*sizes: Any) -> Any:
    """Returns `max(sizes)`, without a guard."""
    is_at_least = lambda a, b: surely_at_most(b, a)  # noqa: E731
    return _extreme(sizes, is_at_least, _formulas.larger) if is_symbolic(*sizes) else max(sizes)


exact_quotient = _formulas.exact_quotient


def require_several(size: Any) -> None:
    """Makes a constant of a tensor's size that is 0 or 1, as those change what ops mean."""
    if type(size) is SymbolicSize:
        state.symbols.dimensions.add(size)
        if size < _formulas.LOWEST_SYMBOL:
            state.symbols.fix(size)


def require_no_overflow(size: Any) -> None:
    """Keeps a product that is no size of a tensor below those. A guard fails if its formula overflows."""
    if not state.symbols.is_exported:
        state.symbols.guard(Test.NOT_NEGATIVE, 4 * abs(size))


def is_finite(size: Any) -> bool:
    return type(size) is not float or math.isfinite(size)


def estimate(size: Any) -> Any:
    """Returns a number for a choice that only affects speed or memory."""
    if type(size) is not SymbolicSize:
        return size
    return abs(_formulas.value_of(size, [max(value, _USUAL_SYMBOL) for value in state.symbols.values]))


def upper_bound(size: Any) -> int:
    """Returns a number that the size stays within, with room to grow before that guard fails."""
    if type(size) is not SymbolicSize:
        return size  # type: ignore[no-any-return]
    bound = _ROOM * estimate(size)
    return bound if fits_now(size, bound) else _HUGE


def fits_now(size: Any, limit: Any) -> bool:
    """Returns `size <= limit` for such a choice. An exported program has no guards, and so needs a proof."""
    return surely_at_most(size, limit) if state.symbols.is_exported else bool(size <= limit)
