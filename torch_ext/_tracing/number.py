"""Recorded Python numbers: the loop index, numbers in a carry, the result of `.item()`."""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_ext._base.errors import NumberRangeError
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, WeakScalar, literal
from torch_ext._ir.dtypes import NUMBER_DTYPES, python_type
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._tracing import number_rules
from torch_ext._tracing.concrete import evaluate
from torch_ext._tracing.number_rules import Quantity, Span
from torch_ext._tracing.recording import current

READ_ONLY = ("A number is written in place", "Numbers are values, as in Python: write n = n + 1, or n += 1.")


def as_python_number(value: object) -> bool | int | float | None:
    """Returns the value as a built-in number, if it is one or one of NumPy's."""
    if isinstance(value, torch.Tensor):
        return None
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise NumberRangeError.at(f"{value} does not fit in int64, in which compiled code counts")
        return int(value)
    return float(value) if isinstance(value, float | np.floating) else None


def _quantity_of(value: object) -> Quantity | None:
    if isinstance(value, Number):
        return Quantity(value.array(), value.span)
    if symbolic.is_symbolic(size := symbolic.as_symbolic(value)):
        return Quantity(literal(size, torch.int64), Span(size, size, True))
    known = as_python_number(value)
    if known is None:
        return None
    return Quantity(literal(known, NUMBER_DTYPES[type(known)]), Span(known, known, type(known) is int), is_literal=True)


def _unary(rule: Callable[[Quantity], Quantity]) -> Any:
    def method(self: "Number") -> "Number":
        return type(self).holding(*rule(Quantity(self.array(), self.span))[:2])

    return method


def _binary(name: str, *, reflected: bool = False) -> Any:
    rule = number_rules.BINARY[name]

    def method(self: "Number", other: Any) -> Any:
        own = Quantity(self.array(), self.span)
        theirs = _quantity_of(other)
        if theirs is not None:
            if name in number_rules.COMPARISONS and (truth := number_rules.decided(name, own, theirs)) is not None:
                return truth
            result = rule(theirs, own) if reflected else rule(own, theirs)
            if isinstance(self, ResultNumber) or isinstance(other, ResultNumber):
                return ResultNumber.holding(result.array, result.span)
            is_pure = isinstance(self, NumberOfCall) and (theirs.is_literal or isinstance(other, NumberOfCall))
            return (NumberOfCall if is_pure else Number).holding(result.array, result.span)
        if not isinstance(other, torch.Tensor):
            # A list times a number, say: only the real value can say what that means.
            pair = (other, self.python_value()) if reflected else (self.python_value(), other)
            return getattr(operator, f"__{name}__")(*pair) if other is not None else NotImplemented
        function = getattr(torch, _TORCH_NAMES.get(name, name))
        return function(other, self) if reflected else function(self, other)

    return method


_TORCH_NAMES = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}


class Number(RecordedTensor):
    """Computes as a Python number does, and is a 0-dim tensor to torch's functions."""

    span: Span
    narrows: Any = None  # for a test of which option a value has: that value, and the options for which it is true

    @classmethod
    def holding(cls, value: Array, span: Span = number_rules.COUNT) -> "Number":
        recording = current()
        view = recording.new_view(value)
        view.cell.why_read_only = READ_ONLY
        number = cls.over(view)
        number.span = span
        return number

    @classmethod
    def item_of(cls, value: Array) -> "Number":
        return cls.holding(value.reshape(()).to(NUMBER_DTYPES[python_type(value.dtype)]))

    def array(self) -> WeakScalar:
        cell = self.recorded_view.cell
        cell.require_live()
        current().start_op()
        return WeakScalar(cell.value.value, cell.value.dtype, ())

    def python_value(self) -> Any:
        value = evaluate(current(), self.array(), "Python's use of a recorded number")
        with current().running(user_code=False):
            return value.item()

    def item(self) -> Any:
        return self

    def __bool__(self) -> bool:
        return bool(self.python_value())

    def __int__(self) -> int:
        return int(self.python_value())

    def __float__(self) -> float:
        return float(self.python_value())

    def __index__(self) -> int:
        return operator.index(self.python_value())

    def __hash__(self) -> int:
        return hash(self.python_value())

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        return self._rounded() if digits is None else round(self.python_value(), digits)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self

    __neg__ = _unary(number_rules.negate)
    __pos__ = _unary(number_rules.widen)
    __abs__ = _unary(number_rules.absolute)
    __invert__ = _unary(number_rules.invert)
    __floor__ = _unary(number_rules.to_integer("floor"))
    __ceil__ = _unary(number_rules.to_integer("ceil"))
    __trunc__ = _unary(number_rules.to_integer("trunc"))
    _rounded = _unary(number_rules.to_integer("round"))


for _name in number_rules.BINARY:
    setattr(Number, f"__{_name}__", _binary(_name))
    if _name not in number_rules.COMPARISONS:
        setattr(Number, f"__r{_name}__", _binary(_name, reflected=True))
        setattr(Number, f"__i{_name}__", _binary(_name))


class ResultNumber(Number):
    """A number that `fori_loop`, `while_loop`, `scan` or `cond` returns. To Python it is a 0-dim tensor."""


class NumberOfCall(Number):
    """A number that a compiled function is called with, or one computed from such. Its value can be had."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # So that isinstance(x, float) says what it says without compiling.
        return python_type(self.recorded_view.dtype)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self.python_value()) if self.recorded_view.cell.scope.is_open else super().__repr__()

    def __format__(self, format_spec: str) -> str:
        return format(self.python_value(), format_spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(math.pi, name):
            raise AttributeError(name)
        return getattr(self.python_value(), name)
