"""One number in a nest: an index, a size, or an element of a tensor."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from torch_ext import _C
from torch_ext._base.errors import ArgumentError, DataDependenceError, NumberRangeError, OperandError
from torch_ext._C import nest as native
from torch_ext._ir.dtypes import NATIVE, code_of, kind_rank
from torch_ext._kernel.errors import refusals_as

_IndexRule = Callable[..., "native.Expr | None"]
_LONGEST_PRODUCT = 4  # of a float with itself, beyond which pow is more accurate


@dataclasses.dataclass(frozen=True)
class Uses:
    """What a value is made from, each in the order of first use."""

    tensors: tuple[Any, ...] = ()  # each a kernel tensor, which is defined on top of values
    sizes: tuple[str, ...] = ()
    reductions: tuple[native.Expr, ...] = ()  # their variables

    def __or__(self, other: Uses) -> Uses:
        return Uses(
            tuple(dict.fromkeys(self.tensors + other.tensors)),
            tuple(dict.fromkeys(self.sizes + other.sizes)),
            tuple(dict.fromkeys(self.reductions + other.reductions)),
        )


def uses_of(values: Sequence[Value]) -> Uses:
    uses = Uses()
    for value in values:
        uses |= value._uses
    return uses


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Value:
    """Computes as a 0-dim tensor does. Sizes, loop variables and literals promote as Python's numbers do."""

    dtype: torch.dtype
    _formula: native.Formula
    _uses: Uses = Uses()
    _is_number: bool = False
    _literal: float | None = None
    _index: native.Expr | None = None  # the same integer, in the form that bounds are inferred from
    _test: native.Expr | None = None  # of a comparison of indices: at least 0 where it is true

    __array_ufunc__ = None  # so that NumPy's scalars defer to the methods below

    def __repr__(self) -> str:
        return f"<kernel value of {self.dtype}>" if self._index is None else str(self._index)

    def __bool__(self) -> NoReturn:
        raise DataDependenceError.at(
            "A kernel value has no truth value in Python", "Use tx.kernel.where, or the methods minimum and maximum."
        )

    def __index__(self) -> NoReturn:
        raise DataDependenceError.at("A kernel value is not a Python number", "To loop over it, use tx.kernel.sum.")

    def to(self, dtype: torch.dtype) -> Value:
        check_dtype(dtype)
        index = self._index if dtype in (self.dtype, torch.int64) else None
        return Value(dtype, formula_in(self, dtype), self._uses, _index=index)

    def __add__(self, other: Operand) -> Value:
        return _arithmetic("add", [self, other], operator.add)

    def __sub__(self, other: Operand) -> Value:
        return _arithmetic("sub", [self, other], operator.sub)

    def __mul__(self, other: Operand) -> Value:
        return _arithmetic("mul", [self, other], operator.mul)

    def __truediv__(self, other: Operand) -> Value:
        return _floating("div", [self, other])

    def __floordiv__(self, other: Operand) -> Value:
        divisor = _divisor(self, other)
        # Division rounds toward zero, so a negative remainder means one less.
        rounded = _arithmetic("div", [self, divisor]) - _arithmetic("rem", [self, divisor])._is_negative()
        return _with_index(rounded, [self], lambda index: index // divisor)

    def __mod__(self, other: Operand) -> Value:
        divisor = _divisor(self, other)
        rest = _arithmetic("rem", [self, divisor])
        return _with_index(rest + rest._is_negative() * divisor, [self], lambda index: index % divisor)

    def _is_negative(self) -> Value:
        return dataclasses.replace((self < 0).to(self.dtype), _is_number=self._is_number)

    def __pow__(self, other: Operand) -> Value:
        exponent = as_value(other)
        count = exponent._literal
        if type(count) is int and 1 <= count <= _LONGEST_PRODUCT:
            return self if count == 1 else self * self ** (count - 1)
        if self.dtype.is_floating_point or exponent.dtype.is_floating_point:
            return _floating("pow", [self, exponent])
        if count is None or count < 0:
            raise OperandError.at("An integer's exponent must be an int that is not negative", "Convert it to a float.")
        return _arithmetic("pow", [self, exponent])

    def __radd__(self, other: Operand) -> Value:
        return as_value(other) + self

    def __rsub__(self, other: Operand) -> Value:
        return as_value(other) - self

    def __rmul__(self, other: Operand) -> Value:
        return as_value(other) * self

    def __rtruediv__(self, other: Operand) -> Value:
        return as_value(other) / self

    def __rfloordiv__(self, other: Operand) -> Value:
        return as_value(other) // self

    def __rmod__(self, other: Operand) -> Value:
        return as_value(other) % self

    def __rpow__(self, other: Operand) -> Value:
        return as_value(other) ** self

    def __neg__(self) -> Value:
        return _arithmetic("neg", [self], lambda index: native.Expr(0) - index)

    def abs(self) -> Value:
        return _arithmetic("abs", [self], lambda index: native.max_of([index, native.Expr(0) - index]))

    __abs__ = abs

    def minimum(self, other: Operand) -> Value:
        return _arithmetic("min", [self, other], lambda *options: native.min_of(options))

    def maximum(self, other: Operand) -> Value:
        return _arithmetic("max", [self, other], lambda *options: native.max_of(options))

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Value:
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def exp(self) -> Value:
        return _floating("exp", [self])

    def log(self) -> Value:
        return _floating("log", [self])

    def sqrt(self) -> Value:
        return _floating("sqrt", [self])

    def tanh(self) -> Value:
        return _floating("tanh", [self])

    def erf(self) -> Value:
        return _floating("erf", [self])

    def sin(self) -> Value:
        return _floating("sin", [self])

    def cos(self) -> Value:
        return _floating("cos", [self])

    def __lt__(self, other: Operand) -> Value:
        return _compare("lt", [self, other], lambda left, right: right - left - native.Expr(1))

    def __le__(self, other: Operand) -> Value:
        return _compare("le", [self, other], lambda left, right: right - left)

    def __gt__(self, other: Operand) -> Value:
        return as_value(other) < self

    def __ge__(self, other: Operand) -> Value:
        return as_value(other) <= self

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return _compare("eq", [self, other], lambda left, right: native.min_of([left - right, right - left]))

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return ~(self == other)

    def __and__(self, other: Operand) -> Value:
        return _logical("and", [self, other], lambda *tests: native.min_of(tests))

    def __or__(self, other: Operand) -> Value:
        return _logical("or", [self, other], lambda *tests: native.max_of(tests))

    def __invert__(self) -> Value:
        return _logical("not", [self], lambda test: native.Expr(-1) - test)


Operand = Value | float


def check_dtype(dtype: object) -> None:
    if not (isinstance(dtype, torch.dtype) and dtype in NATIVE):
        raise ArgumentError.at(
            f"A nest cannot compute on {dtype!r}", "Use torch.bool, uint8, int8 to int64, float32 or float64."
        )


def from_index(index: native.Expr, uses: Uses) -> Value:
    return Value(torch.int64, native.Formula.index(index), uses, True, index.value, index)


def as_value(operand: object) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, numbers.Real) and not isinstance(operand, numbers.Integral):
        operand = float(operand)
    if isinstance(operand, bool | float):
        dtype = torch.float64 if isinstance(operand, float) else torch.bool
        return Value(dtype, native.Formula.constant(operand, code_of(dtype)), Uses(), True, operand)
    if isinstance(operand, torch.Tensor) or not hasattr(operand, "__index__"):
        raise OperandError.at(
            f"A nest computes on elements and numbers, but got a {type(operand).__name__}",
            "Declare a tensor with tx.kernel.input, and index it.",
        )
    number = operator.index(operand)
    if abs(number) >= 2**63:
        raise NumberRangeError.at(f"{number} does not fit in int64")
    return from_index(native.Expr(number), Uses())


def as_index(operand: object, role: str) -> tuple[Value, native.Expr]:
    value = None if isinstance(operand, slice | None | tuple) else as_value(operand)
    if value is None or value._index is None:
        raise OperandError.at(
            f"{operand!r} cannot be {role}",
            "Make it from ints, sizes, loop variables and elements of integer inputs, with +, -, *, //, %, abs, "
            "minimum, maximum, clamp and where.",
        )
    return value, value._index


def formula_in(value: Value, dtype: torch.dtype) -> native.Formula:
    if value.dtype == dtype:
        return value._formula
    if value._literal is not None and dtype.is_floating_point:
        return native.Formula.constant(value._literal, code_of(dtype))
    return native.Formula.apply(_C.OP_NAMES.index("convert"), [value._formula], code_of(dtype))


def settled_dtype(value: Value) -> torch.dtype:
    """Returns the dtype of a tensor that holds the value."""
    return torch.float32 if value._is_number and value.dtype.is_floating_point else value.dtype


def where(condition: Value, on_true: Operand, on_false: Operand) -> Value:
    """Returns `on_true if condition else on_false`. Both are computed, so both must read in range."""
    condition, values = as_value(condition), [as_value(on_true), as_value(on_false)]
    if condition.dtype != torch.bool:
        raise OperandError.at(f"where needs a bool condition, but got {condition.dtype}", "Compare it with something.")
    dtype = _common_dtype(values)
    formulas = [condition._formula, *(formula_in(value, dtype) for value in values)]
    with refusals_as():
        formula = native.Formula.apply(_C.OP_NAMES.index("select"), formulas, code_of(dtype))
    chosen = Value(dtype, formula, uses_of([condition, *values]), all(value._is_number for value in values))
    test = condition._test
    return chosen if test is None else _with_index(chosen, values, lambda *sides: native.select(test, *sides))


def _common_dtype(values: Sequence[Value]) -> torch.dtype:
    """Returns the promoted dtype. As in torch, a number changes a tensor's only if it is of a higher kind."""
    first, last = values[0], values[-1]
    if first._is_number == last._is_number:
        return torch.promote_types(first.dtype, last.dtype)
    number, element = (first, last) if first._is_number else (last, first)
    if kind_rank(number.dtype) > kind_rank(element.dtype):
        return settled_dtype(number)
    if type(number._literal) is int and not element.dtype.is_floating_point:
        limits = torch.iinfo(element.dtype)
        if not limits.min <= number._literal <= limits.max:
            raise NumberRangeError.at(f"{number._literal} does not fit in {element.dtype}", "Convert with `to` first.")
    return element.dtype


def _apply(op: str, values: Sequence[Value], dtype: torch.dtype, result: torch.dtype | None = None) -> Value:
    result = result or dtype
    with refusals_as():
        operands = [formula_in(value, dtype) for value in values]
        formula = native.Formula.apply(_C.OP_NAMES.index(op), operands, code_of(result))
    return Value(result, formula, uses_of(values), all(value._is_number for value in values))


def _combined(rule: _IndexRule, exprs: Sequence[native.Expr | None]) -> native.Expr | None:
    """Applies an operation. A result that is too large to analyse is still a value, though no index."""
    with contextlib.suppress(_C.Overflow):
        return None if None in exprs else rule(*exprs)
    return None


def _with_index(result: Value, operands: Sequence[Value], rule: _IndexRule) -> Value:
    index = _combined(rule, [operand._index for operand in operands])
    if index is not None and result._is_number and not result._uses.tensors:
        return from_index(index, result._uses)
    return dataclasses.replace(result, _index=index)


def _arithmetic(op: str, operands: Sequence[Operand], rule: _IndexRule = lambda *_: None) -> Value:
    values = [as_value(operand) for operand in operands]
    dtype = _common_dtype(values)
    if dtype == torch.bool and all(value._is_number for value in values):
        dtype = torch.int64
    if dtype == torch.bool and op not in ("min", "max"):
        raise OperandError.at(f"{op} does not take bools", "Use &, | and ~, or convert with `to`.")
    return _with_index(_apply(op, values, dtype), values, rule)


def _floating(op: str, operands: Sequence[Operand]) -> Value:
    values = [as_value(operand) for operand in operands]
    # 1.0 stands for each number, which need not fit an integer operand.
    dtype = _common_dtype([as_value(1.0) if value._is_number else value for value in values])
    return _apply(op, values, dtype if dtype.is_floating_point else torch.float32)


def _compare(op: str, operands: Sequence[Operand], rule: _IndexRule) -> Value:
    values = [as_value(operand) for operand in operands]
    are_integers = not any(value.dtype.is_floating_point for value in values)
    result = _apply(op, values, torch.int64 if are_integers else _common_dtype(values), torch.bool)
    return dataclasses.replace(result, _test=_combined(rule, [value._index for value in values]))


def _logical(op: str, operands: Sequence[Operand], rule: _IndexRule) -> Value:
    values = [as_value(operand) for operand in operands]
    dtype = _common_dtype(values)
    if dtype.is_floating_point:
        raise OperandError.at(f"{op} takes bools and integers, but got {dtype}")
    return dataclasses.replace(_apply(op, values, dtype), _test=_combined(rule, [value._test for value in values]))


def _divisor(dividend: Value, operand: Operand) -> int:
    divisor = as_value(operand)._literal
    if type(divisor) is not int or divisor <= 0 or kind_rank(dividend.dtype) != 1:
        raise OperandError.at(
            f"// and % take an integer and a positive int, but got {dividend!r} and {operand!r}",
            "To wrap around a size, use tx.kernel.where.",
        )
    return divisor
