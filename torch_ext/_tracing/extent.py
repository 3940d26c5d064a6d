"""Integers that only the running program knows, as polynomials, so that equal sizes are seen to be equal.

The algebra is that of all symbolic integers, in C++. This adds what a recording knows of each variable: its range, and
the nodes that compute it.
"""

import dataclasses
import functools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from torch_ext import _C
from torch_ext._base.errors import DataDependenceError, OperandError, user_line
from torch_ext._ir import arithmetic, symbolic
from torch_ext._ir.array import Array, check, constant
from torch_ext._ir.symbolic import are_same, larger, smaller, surely_at_most, surely_less
from torch_ext._torch_private.symbol_nodes import SymbolNode
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import current
from torch_ext._tracing.size_number import number_for

Polynomial = _C.sizes.Polynomial
# Every bound of a slice from here on means the same. Sums of a few do not overflow.
BEYOND_SIZES = 1 << 61
SIZE_ADVICE = (
    "Such a tensor works in views, elementwise ops, reductions, softmax and matrix products.",
    "Otherwise reduce it, write it into a tensor of a fixed size, or mask the whole tensor with torch.where.",
)


def unknown_size_error(what: str) -> Exception:
    return DataDependenceError.at(f"{what} needs the size of a slice whose bounds depend on the loop", *SIZE_ADVICE)


class _Variable:
    def __init__(self) -> None:
        self.polynomial = Polynomial.new_variable()
        (((self.number,), _),) = self.polynomial.terms()


_variables: weakref.WeakValueDictionary[Hashable, _Variable] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Atom:
    """A factor that is not taken apart. Two with one key have one value."""

    key: Hashable
    build: Callable[[], Array] = dataclasses.field(compare=False)
    lowest: float = dataclasses.field(default=-math.inf, compare=False)
    highest: float = dataclasses.field(default=math.inf, compare=False)
    # It is at its highest unless a slice meets the end of its tensor, as the size of x[i : i + 4].
    is_usual: bool = dataclasses.field(default=False, compare=False)
    variables: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    @functools.cached_property
    def variable(self) -> _Variable:
        return _variables.setdefault(self.key, _Variable())

    def __hash__(self) -> int:
        return self.variable.number


Monomial = tuple[Atom, ...]


@dataclasses.dataclass(frozen=True)
class Condition:
    known: bool | None
    guess: bool  # what holds when the sizes are at their highest
    build: Callable[[], Array]

    @staticmethod
    def constant(truth: bool) -> "Condition":
        return Condition(truth, truth, lambda: constant(truth, torch.bool))

    def __invert__(self) -> "Condition":
        return Condition(None if self.known is None else not self.known, not self.guess, lambda: ~self.build())

    def __and__(self, other: "Condition") -> "Condition":
        if self.known is False or other.known is True:
            return self
        if self.known is True or other.known is False:
            return other
        return Condition(None, self.guess and other.guess, lambda: self.build() & other.build())

    def __or__(self, other: "Condition") -> "Condition":
        return ~(~self & ~other)

    def assume(self, truth: bool) -> bool:
        """Returns its value if that is known. Otherwise `truth`, and the program checks it."""
        if self.known is None:
            cause = "The size of a slice whose bounds depend on the loop does not fit this op"
            check((self if truth else ~self).build(), OperandError, cause, *SIZE_ADVICE)
        return truth if self.known is None else self.known

    def unknown_error(self) -> Exception:
        return unknown_size_error("This op")


@dataclasses.dataclass(frozen=True)
class Real:
    """A float that torch computes from sizes, as in the gradient of a variance."""

    guess: float  # when the sizes are at their highest
    build: Callable[[], Array]

    @staticmethod
    def constant(number: float) -> "Real":
        return Real(number, lambda: constant(number, torch.float64))

    def combine(self, function: Callable[[Any, Any], Any], other: "Real") -> "Real":
        guess = math.nan if function is operator.truediv and not other.guess else function(self.guess, other.guess)
        return Real(guess, lambda: function(self.build(), other.build()))

    def compare(self, name: str, other: "Real") -> Condition:
        build = getattr(Array if name in ("eq", "ne") else operator, name)
        return Condition(
            None, getattr(operator, name)(self.guess, other.guess), lambda: build(self.build(), other.build())
        )

    def as_number(self) -> Number:
        return Number.holding(self.build())

    def unknown_error(self) -> Exception:
        return unknown_size_error("This op")


def _times(a: float, b: float) -> float:
    return 0 if are_same(a, 0) or are_same(b, 0) else a * b


def within_sizes(number: Any) -> Any:
    return min(max(number, -BEYOND_SIZES), BEYOND_SIZES)


class Extent:
    def __init__(self, polynomial: Polynomial, atoms: Mapping[int, Atom], source: Array | None = None) -> None:
        """`atoms` has one for each variable of the polynomial, by its number."""
        self._polynomial, terms = polynomial, polynomial.terms()
        self._atoms = {number: atoms[number] for numbers, _ in terms for number in numbers}
        self.terms: dict[Monomial, int] = {tuple(atoms[k] for k in numbers): factor for numbers, factor in terms}
        self.key = frozenset(self.terms.items())
        # The user's own arithmetic for it, in which the literals are still data.
        self.source = source

    def with_source(self, source: Array | None) -> "Extent":
        return Extent(self._polynomial, self._atoms, source)

    @staticmethod
    def constant(number: int | torch.SymInt) -> "Extent":
        return Extent(Polynomial(symbolic.as_symbolic(number)), {})

    @staticmethod
    def of(value: "Extent | Atom | int") -> "Extent":
        if isinstance(value, Extent):
            return value
        if isinstance(value, Atom):
            if surely_at_most(value.highest, value.lowest):
                return Extent.constant(math.trunc(value.lowest))
            return Extent(value.variable.polynomial, {value.variable.number: value})
        return Extent.constant(value)

    @staticmethod
    def derived(
        name: str,
        build: Callable[..., Array],
        operands: tuple["Extent", ...],
        lowest: float = -math.inf,
        highest: float = math.inf,
        *,
        is_usual: bool = False,
    ) -> "Extent":
        """Returns `build` of the operands' values."""
        key = name, highest, *(operand.key for operand in operands)
        variables = frozenset().union(*(operand.variables for operand in operands))
        return Extent.of(Atom(key, lambda: build(*(x.array() for x in operands)), lowest, highest, is_usual, variables))

    def __eq__(self, other: object) -> bool:
        return self.key == other.key if isinstance(other, Extent) else are_same(self.known, other)

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return str(self.known) if self.known is not None else f"<={self.highest}"

    @property
    def atoms(self) -> set[Atom]:
        return set(self._atoms.values())

    @property
    def variables(self) -> frozenset[str]:
        return frozenset().union(*(atom.variables for atom in self.atoms))

    @property
    def known(self) -> int | None:
        return None if any(self.terms) else self.terms.get((), 0)

    @functools.cached_property
    def _range(self) -> tuple[float, float]:
        """Returns bounds that may be wider than the truth, never narrower."""
        lowest: float = 0
        highest: float = 0
        for monomial, factor in self.terms.items():
            corners: list[float] = [factor]
            for atom in monomial:
                corners = [_times(corner, end) for corner in corners for end in (atom.lowest, atom.highest)]
                corners = [smaller(*corners), larger(*corners)]
            lowest, highest = lowest + corners[0], highest + corners[-1]
        return lowest, highest

    @property
    def lowest(self) -> float:
        return self._range[0]

    @property
    def highest(self) -> float:
        return self._range[1]

    @property
    def bound(self) -> int:
        """Returns the size that is reserved for it."""
        if not symbolic.is_finite(self.highest):
            raise DataDependenceError.at("A size depends on the loop, and has no bound", "Slice a larger tensor.")
        return max(math.trunc(self.highest), 0)

    @property
    def is_usual(self) -> bool:
        return all(factor > 0 and all(atom.is_usual for atom in term) for term, factor in self.terms.items() if term)

    def assume_usual(self, what: str = "This op") -> int:
        """Returns its highest value, which the program checks that it has."""
        if not self.is_usual:
            raise unknown_size_error(what)
        if self.known is None:
            cause = f"{what} needs a slice of its full length {self.bound}, but the tensor ends after {{}}"
            check(self.array().eq(self.bound), DataDependenceError, cause, *SIZE_ADVICE, detail=self.array())
        return math.trunc(self.highest)

    def unknown_error(self) -> Exception:
        return unknown_size_error("This op")

    def array(self) -> Array:
        """Returns its value. Equal extents give the same node, by which the kernels know that one loop serves both."""
        if self.source is not None:
            return self.source
        if self.known is not None:
            return (
                number_for(self.known).array()
                if symbolic.is_symbolic(self.known)
                else constant(self.known, torch.int64)
            )
        recording = current()
        for scope in recording.scopes:
            if self.key in scope.extents:
                return scope.extents[self.key]
        parts = []
        for monomial, factor in self.terms.items():
            is_alone = len(self.terms) == len(monomial) == 1 and are_same(factor, 1)
            factors = [Extent.of(atom).array() for atom in monomial] if not is_alone else []
            recording.builder.set_line(user_line().about(", ".join(sorted(self.variables))))
            if is_alone:
                factors = [monomial[0].build()]
            elif not are_same(factor, 1) or not monomial:
                factors.append(constant(factor, torch.int64))
            parts.append(functools.reduce(operator.mul, factors))
        result = recording.scope.extents[self.key] = functools.reduce(operator.add, parts)
        recording.builder.set_line(user_line())
        recording.extent_by_stamp[result.value.stamp] = self
        return result

    def as_number(self) -> Number:
        """Returns one object for equal extents, so that two shapes compare equal without their values."""
        if self.source is None and symbolic.is_symbolic(self.known):
            return number_for(self.known)  # type: ignore[no-any-return]
        numbers = current().scope.size_numbers
        if self.key not in numbers:
            numbers[self.key] = Number.holding(self.array())
        number: Number = numbers[self.key]
        return number

    def as_real(self) -> Real:
        return Real(symbolic.estimate(self.highest), lambda: self.array().to(torch.float64))

    def __add__(self, other: "Extent | int") -> "Extent":
        right = Extent.of(other)
        return Extent(self._polynomial + right._polynomial, right._atoms | self._atoms)

    def __neg__(self) -> "Extent":
        return self * -1

    def __sub__(self, other: "Extent | int") -> "Extent":
        return self + -Extent.of(other)

    def __mul__(self, other: "Extent | int") -> "Extent":
        right = Extent.of(other)
        return Extent(self._polynomial * right._polynomial, right._atoms | self._atoms)

    __rmul__ = __mul__

    def divided_exactly(self, divisor: "Extent") -> "Extent | None":
        whole = self._polynomial.exact_quotient(divisor._polynomial)
        return None if whole is None else Extent(whole, self._atoms)

    def __floordiv__(self, other: "Extent | int") -> "Extent":
        divisor = Extent.of(other)
        if (exact := self.divided_exactly(divisor)) is not None:
            return exact
        if self.known is not None and divisor.known:
            return Extent.constant(self.known // divisor.known)
        if not (type(divisor.known) is int and divisor.known > 0 and symbolic.is_finite(self.highest - self.lowest)):
            return Extent.derived("//", arithmetic.floor_divide, (self, divisor))
        ends = self.lowest // divisor.known, self.highest // divisor.known
        return Extent.derived("//", arithmetic.floor_divide, (self, divisor), *ends, is_usual=self.is_usual)

    def __mod__(self, other: "Extent | int") -> "Extent":
        return self - self // other * other

    def min(self, other: "Extent | int") -> "Extent":
        other = Extent.of(other)
        if (is_less := self.compare("le", other).known) is not None:
            return self if is_less else other
        if other.compare("le", self).known:
            return other
        ends = smaller(self.lowest, other.lowest), smaller(self.highest, other.highest)
        return Extent.derived("min", Array.min, (self, other), *ends, is_usual=self.is_usual and other.is_usual)

    def max(self, other: "Extent | int") -> "Extent":
        other = Extent.of(other)
        if (is_less := self.compare("le", other).known) is not None:
            return other if is_less else self
        if other.compare("le", self).known:
            return self
        ends = larger(self.lowest, other.lowest), larger(self.highest, other.highest)
        return Extent.derived("max", Array.max, (self, other), *ends, is_usual=self.is_usual and other.is_usual)

    def compare(self, name: str, other: "Extent | int") -> Condition:
        right = Extent.of(other)
        if name in ("ne", "gt", "ge"):
            return ~self.compare({"ne": "eq", "gt": "le", "ge": "lt"}[name], right)
        function: Any = getattr(operator, name)
        # torch compares a bound with the largest int64, as the end of `x[i:]`. The difference could overflow.
        is_beyond = type(right.known) is int and abs(right.known) > BEYOND_SIZES
        gap = self - (within_sizes(right.known) if is_beyond and self.known is None else right)
        if gap.known is not None:
            return Condition.constant(function(gap.known, 0))
        lowest, highest = gap.lowest, gap.highest
        holds, fails = {
            "lt": (surely_less(highest, 0), surely_at_most(0, lowest)),
            "le": (surely_at_most(highest, 0), surely_less(0, lowest)),
            "eq": (are_same((lowest, highest), (0, 0)), surely_less(highest, 0) or surely_less(0, lowest)),
        }[name]
        if holds or fails:
            return Condition.constant(holds)
        build = Array.eq if name == "eq" else function
        return Condition(
            None,
            function(*map(symbolic.estimate, (self.highest, right.highest))),
            lambda: build(self.array(), right.array()),
        )


SymbolNode.as_extent = Extent.constant
