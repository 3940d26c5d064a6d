"""A symbolic size as the user's code sees it: in `x.shape`, from `len`, or as an int argument."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from torch_ext import _C
from torch_ext._ir import symbolic
from torch_ext._ir.array import WeakScalar, literal
from torch_ext._ir.strides import Geometry
from torch_ext._storage.cells import Cell, View
from torch_ext._tracing import number_rules
from torch_ext._tracing.number import READ_ONLY, Number, NumberOfCall
from torch_ext._tracing.number_rules import Span
from torch_ext._tracing.recording import current

# A larger result is left to the program, which checks for overflow.
_LARGEST = 1 << 48


class SizeNumber(NumberOfCall, torch.SymInt):  # type: ignore[misc]
    """An int to Python, a SymInt where torch takes a size, and a recorded number anywhere else."""

    formula: Any

    @classmethod
    def holding(cls, *args: Any) -> Number:
        return NumberOfCall.holding(*args)

    def array(self) -> WeakScalar:
        self.cell.require_live()
        current().start_op()
        return WeakScalar(_leaf_for(self.formula).value, torch.int64, ())

    def python_value(self) -> int:
        return int(self.formula)

    def __bool__(self) -> bool:
        return bool(self != 0)

    __hash__ = Number.__hash__

    def __neg__(self) -> Any:
        return number_for(-self.formula)

    def __abs__(self) -> Any:
        return number_for(abs(self.formula))

    def __pos__(self) -> "SizeNumber":
        return self

    __floor__ = __ceil__ = __trunc__ = _rounded = __pos__


def _leaf_for(size: Any) -> Any:
    return literal(size, torch.int64, _C.Origin.INLINED if current().is_closed else _C.Origin.DEVICE_DATA)


def number_for(size: Any) -> Any:
    """Returns a symbolic size as the one recorded number for it, and anything else as it is."""
    size = symbolic.as_symbolic(size)
    if not symbolic.is_symbolic(size):
        return size
    recording = current()
    if size not in recording.size_numbers:
        cell = Cell(_leaf_for(size), Geometry((), ()), recording.scopes[0])
        cell.why_read_only = READ_ONLY
        number = recording.size_numbers[size] = SizeNumber.over(View(cell, cell.geometry, torch.int64))
        number.formula, number.node, number.span = size, size.node, Span(size, size, True)
    return recording.size_numbers[size]


def formula_in(value: Any) -> Any:
    """Returns the SymbolicSize of a SizeNumber, and anything else as it is."""
    return value.formula if type(value) is SizeNumber else value


def _formula_of(name: str, left: Any, right: Any) -> Any:
    """Returns None where the result is no formula."""
    symbols = symbolic.state.symbols
    if name in number_rules.COMPARISONS:
        with symbols.asking():
            if name not in ("eq", "ne"):
                return getattr(operator, name)(left, right)
            return symbolic.are_equal(left, right, solves=False) == (name == "eq")
    if not (symbolic.is_size(left) and symbolic.is_size(right)) or any(
        type(x) is int and abs(x) > _LARGEST for x in (left, right)
    ):
        return None
    if name in ("floordiv", "mod") and (type(right) is not int or not right):
        if type(right) is int or (whole := symbolic.exact_quotient(left, right)) is None or not right:
            return None
        return whole if name == "floordiv" else 0
    is_power = name == "pow" and type(right) is int and 0 <= right < 4
    if name not in ("add", "sub", "mul", "floordiv", "mod") and not is_power:
        return None
    function = getattr(operator, name)
    if abs(function(symbols.value_of(left), symbols.value_of(right))) > _LARGEST:
        return None
    result = function(left, right)
    if name in ("mul", "pow") and symbolic.is_symbolic(result):
        symbolic.require_no_overflow(result)
    return result


def _binary(name: str, general: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: SizeNumber, other: Any) -> Any:
        self.cell.require_live()
        theirs = symbolic.as_symbolic(other)
        if type(theirs) in (int, float) or symbolic.is_symbolic(theirs):
            result = _formula_of(name, *((theirs, self.formula) if reflected else (self.formula, theirs)))
            if result is not None:
                return number_for(result)
        elif name in ("eq", "ne") and not isinstance(other, torch.Tensor) and not hasattr(other, "__float__"):
            return NotImplemented
        return general(self, other)

    return method


for _name in number_rules.BINARY:
    setattr(SizeNumber, f"__{_name}__", _binary(_name, getattr(Number, f"__{_name}__")))
    if _name not in number_rules.COMPARISONS:
        setattr(SizeNumber, f"__r{_name}__", _binary(_name, getattr(Number, f"__r{_name}__"), reflected=True))
        setattr(SizeNumber, f"__i{_name}__", getattr(SizeNumber, f"__{_name}__"))
