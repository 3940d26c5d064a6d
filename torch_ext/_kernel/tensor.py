"""The definition of a nest: its sizes, its inputs, and a formula for each other tensor."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch

from torch_ext import _C
from torch_ext._base.errors import ArgumentError, OperandError, StateError
from torch_ext._C import nest as native
from torch_ext._ir.dtypes import code_of, kind_rank
from torch_ext._kernel.errors import check_name, refusals_as
from torch_ext._kernel.value import (
    Operand,
    Uses,
    Value,
    as_index,
    as_value,
    check_dtype,
    formula_in,
    from_index,
    settled_dtype,
    uses_of,
)

Extent = Value | int
_creation_order = itertools.count()


@dataclasses.dataclass(frozen=True, repr=False)
class Loop:
    """One loop of a stage, at which something can be computed or cached."""

    _stage: Tensor
    _variable: native.Expr

    def __repr__(self) -> str:
        return f"loop {self._variable} of {self._stage.name}"


class Tensor:
    """An input of a nest, or one of its stages. Indexing it gives an element."""

    def __init__(self, name: str, shape: Sequence[Extent | None], dtype: torch.dtype) -> None:
        check_name(name)
        check_dtype(dtype)
        self.name, self.dtype, self.shape = name, dtype, tuple(shape)
        self._extents = [None if extent is None else _fixed_extent(name, extent) for extent in shape]
        self._native = native.Tensor(name, code_of(dtype), self._extents)
        self._uses = Uses(sizes=uses_of([as_value(extent) for extent in shape if extent is not None]).sizes)
        self._rank_in_order = next(_creation_order)  # after all that it reads
        self._axes: list[native.Expr] = []
        self._formula: native.Formula | None = None

    def __repr__(self) -> str:
        return str(self._native)

    def __iter__(self) -> NoReturn:
        raise OperandError.at(f"Python cannot iterate over {self.name}", "Use tx.kernel.compute or tx.kernel.sum.")

    def __getitem__(self, key: Extent | tuple[Extent, ...]) -> Value:
        parts = [as_index(part, f"an index of {self.name}") for part in (key if isinstance(key, tuple) else (key,))]
        if len(parts) != len(self.shape):
            raise OperandError.at(f"{self} needs {len(self.shape)} indices, but got {len(parts)}")
        indices = [index for _, index in parts]
        can_index = self._formula is None and kind_rank(self.dtype) == 1
        with refusals_as():
            return Value(
                self.dtype,
                self._native.load(indices),
                uses_of([value for value, _ in parts]) | Uses((self,)),
                _index=self._native.element(indices) if can_index else None,
            )

    def loop(self, name: str) -> Loop:
        """Returns the loop of an axis or a reduction, by the name of the parameter that stands for its variable."""
        variables = [*self._axes, *self._uses.reductions]
        found = [variable for variable in variables if str(variable) == name]
        if len(found) != 1:
            raise ArgumentError.at(
                f"{self.name} has {len(found) or 'no'} loops named {name!r}",
                f"Its loops: {', '.join(map(str, variables)) or 'none'}.",
            )
        return Loop(self, found[0])


def size(name: str) -> Value:
    """Returns a size that is given when the nest runs, so that one compile serves every value of it."""
    check_name(name)
    return from_index(native.size(name), Uses(sizes=(name,)))


def input(name: str, shape: Extent | Sequence[Extent], dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns a tensor that is given when the nest runs."""
    extents = _as_shape(shape)
    if any(extent is None for extent in extents):
        raise ArgumentError.at(f"The input {name} needs an extent for each dimension", "Use tx.kernel.size.")
    return Tensor(name, extents, dtype)


def compute(name: str, shape: Extent | Sequence[Extent | None] | None, element: Callable[..., Operand]) -> Tensor:
    """Returns a stage: the tensor whose element at each index is `element(*index)`.

    An extent of None has no end: as much of that dimension is computed as the stage's readers need.
    """
    extents = _as_shape(shape)
    axes = _variables_for(element, len(extents))
    value = as_value(element(*(from_index(axis, Uses()) for axis in axes)))
    if strays := value._formula.free_variables - set(axes):
        names = ", ".join(sorted(map(str, strays)))
        raise StateError.at(f"{name} uses the loop variable {names} outside its loop", "Index a stage instead.")
    stage = Tensor(name, extents, settled_dtype(value))
    stage._axes, stage._formula = axes, formula_in(value, stage.dtype)
    stage._uses |= value._uses
    return stage


def sum(extent: Extent | tuple[Extent, Extent], term: Callable[[Value], Operand]) -> Value:
    """Returns the sum of `term(k)` for k in `range(extent)`, or in `range(*extent)` for a pair."""
    return _reduce("add", extent, term)


def amax(extent: Extent | tuple[Extent, Extent], term: Callable[[Value], Operand]) -> Value:
    """Returns the largest `term(k)`, for k as in `sum`. Of no terms, it is the dtype's lowest value."""
    return _reduce("max", extent, term)


def _reduce(op: str, extent: Extent | tuple[Extent, Extent], term: Callable[[Value], Operand]) -> Value:
    ends = extent if isinstance(extent, tuple) and len(extent) == 2 else (0, extent)
    (first, begin), (limit, end) = (as_index(bound, "the bound of a loop") for bound in ends)
    (variable,) = _variables_for(term, 1)
    value = as_value(term(from_index(variable, Uses())))
    dtype = torch.int64 if op == "add" and not value.dtype.is_floating_point else settled_dtype(value)
    with refusals_as():
        formula = formula_in(value, dtype).reduce(_C.OP_NAMES.index(op), variable, begin, end)
    return Value(dtype, formula, Uses(reductions=(variable,)) | uses_of([first, limit, value]))


def _as_shape(shape: Extent | Sequence[Extent | None] | None) -> Sequence[Extent | None]:
    return shape if isinstance(shape, Sequence) else (shape,)


def _fixed_extent(name: str, extent: Extent) -> native.Expr:
    _, index = as_index(extent, f"an extent of {name}")
    if not index.is_fixed_for_a_run or (index.value or 0) < 0:
        raise ArgumentError.at(
            f"{name} cannot have the extent {index}", "Make it from sizes and ints, and not negative."
        )
    return index


def _variables_for(function: Callable[..., Operand], count: int) -> list[native.Expr]:
    """Returns loop variables that are named after the function's parameters."""
    try:
        signature = inspect.signature(function)
        bound = signature.bind(*range(count)).arguments
    except (TypeError, ValueError):
        raise ArgumentError.at(f"Expected a function of {count} loop variables, but got {function!r}") from None
    names = {position: name for name, position in bound.items()}
    return [native.variable(names.get(position, f"i{position}")) for position in range(count)]
