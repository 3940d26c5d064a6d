"""`lower`'s `dynamic_shapes`. An exported program has no guards, so each must follow from the ranges of the Dims."""

import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import ArgumentError
from torch_ext._frontend.parameter_names import argument_names
from torch_ext._frontend.symbolic_calls import SYMBOL_VALUES, SymbolicCall, slots_of
from torch_ext._frontend.variants import signature_of
from torch_ext._ir import symbolic
from torch_ext._ir.symbolic import Test
from torch_ext._staging.program import Call, StagedCall
from torch_ext._torch_private.export_dims import VaryingSize, is_dim, read_dim

# How far a Dim's lowest value is raised, so that the sizes computed from it are not 0 or 1 either.
_MOST_RAISED = 64


def _by_argument(call: Call, given: Any) -> list[tuple[str, Any]]:
    """Returns a name and a specification for each positional argument."""
    function = call.function.forward if isinstance(call.function, torch.nn.Module) else call.function
    if hasattr(given, "dynamic_shapes"):  # a ShapesCollection, or AdditionalInputs
        given = given.dynamic_shapes(call.function, call.args)
    if isinstance(given, list | tuple) and len(given) == len(call.args):
        return list(zip(argument_names(call.function, [None] * len(given)), given, strict=True))
    bound = inspect.signature(function).bind(*call.args).arguments
    if not isinstance(given, dict) or not given.keys() <= bound.keys():
        raise ArgumentError.at(
            f"dynamic_shapes must have an item for each argument, by position or by the names {list(bound)}"
        )
    found = []
    for name, value in bound.items():
        if inspect.signature(function).parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            found += [(f"{name}[{k}]", x) for k, x in enumerate(given.get(name) or [None] * len(value))]
        else:
            found.append((name, given.get(name)))
    return found


def _by_leaf(path: str, value: Any, given: Any) -> Iterator[tuple[str, Any]]:
    if private.is_leaf(value):
        yield path, given
        return
    parts = private.tree_flatten(value, is_leaf=lambda part: part is not value)[0]
    keys = list(value) if isinstance(value, dict) else range(len(parts))
    own_keys = given.keys() if isinstance(given, dict) else range(len(given)) if isinstance(given, list | tuple) else ()
    if given is not None and set(own_keys) != set(keys):
        raise ArgumentError.at(f"dynamic_shapes for {path} must have the structure of that argument")
    for key, part in zip(keys, parts, strict=True):
        yield from _by_leaf(f"{path}[{key!r}]", part, None if given is None else given[key])


def _by_dimension(path: str, leaf: Any, given: Any) -> Iterator[tuple[int, VaryingSize]]:
    if given is None or (is_dim(given) and read_dim(given) is None):
        return
    if not isinstance(leaf, torch.Tensor):
        raise ArgumentError.at(
            f"dynamic_shapes has {given!r} for {path}, which is no tensor",
            "Pass a 0-dim tensor for an int that varies.",
        )
    if not (isinstance(given, dict) or (isinstance(given, list | tuple) and len(given) == leaf.ndim)):
        raise ArgumentError.at(f"dynamic_shapes for {path} must be a dict by dimension, or have {leaf.ndim} items")
    for dim, item in given.items() if isinstance(given, dict) else enumerate(given):
        if type(dim) is not int or not -leaf.ndim <= dim < leaf.ndim:
            raise ArgumentError.at(f"dynamic_shapes names the dimension {dim!r} of {path}, whose rank is {leaf.ndim}")
        if not (item is None or is_dim(item) or (type(item) is int and item == leaf.shape[dim])):
            raise ArgumentError.at(
                f"dynamic_shapes has {item!r} for {path}.shape[{dim}], which is {leaf.shape[dim]}",
                "Give a torch.export.Dim, None or that size.",
            )
        if is_dim(item) and (size := read_dim(item)):
            yield dim % leaf.ndim, size


class _Export:
    def __init__(self, call: Call, dynamic_shapes: Any) -> None:
        self._numbers = signature_of(call.arguments)[1]
        self._call = SymbolicCall(call, self._numbers, is_exported=True)
        self._sizes: dict[int, tuple[str, VaryingSize]] = {}  # by slot
        slots, pairs = slots_of(call.arguments), zip(call.args, _by_argument(call, dynamic_shapes), strict=True)
        leaves = [leaf for value, (name, given) in pairs for leaf in _by_leaf(name, value, given)]
        for position, (path, given) in enumerate(leaves):
            for dim, size in _by_dimension(path, call.arguments[position], given):
                self._declare(slots[position][dim], f"{path}.shape[{dim}]", size)
        self._call.derive_strides(lambda _: True, None)

    def _declare(self, slot: int, path: str, size: VaryingSize) -> None:
        call, name = self._call, size.root or path
        value, rest = divmod(self._numbers[slot] - size.offset, size.factor)
        if rest or not size.lowest <= value <= size.highest:
            raise ArgumentError.at(f"The example has {self._numbers[slot]} for {path}, which its Dim does not allow")
        if value not in SYMBOL_VALUES and not size.may_be_constant:
            raise ArgumentError.at(
                f"The example has {value} for {name}, and a size of 0 or 1 is recorded as a constant",
                "Give a larger example.",
            )
        with call.symbols.in_use():
            root = call.symbol(name, value)
            if call.symbols.value_of(root) != value:
                raise ArgumentError.at(
                    f"The example has {value} for {name} in {path}, and {call.symbols.value_of(root)} elsewhere"
                )
            call.formulas[slot] = root * size.factor + size.offset
        self._sizes[slot] = name, size

    def record(self, stage: Callable[[], StagedCall]) -> tuple[StagedCall, dict[int, str]]:
        call = self._call
        staged = call.record(stage)
        with call.symbols.in_use():
            self._name_symbols()
            if staged is None:
                return stage(), {}
            for (test, size), line in call.symbols.guards.items():
                if not self._always_holds(test, size):
                    self._refuse(staged, test, size, line)
        return staged, {symbol: name for symbol, (name, _) in self._symbols.items()}

    def _name_symbols(self) -> None:
        call = self._call
        self._symbols: dict[int, tuple[str, VaryingSize]] = {}
        line = call.lines_of_equations[-1] if call.lines_of_equations else None
        # Those with a name come first, as the others may be formulas of them.
        for slot, (name, size) in sorted(self._sizes.items(), key=lambda item: item[1][1].root is None):
            root = (call.formulas[slot] - size.offset) // size.factor
            if type(root) is int and not size.may_be_constant:
                raise ArgumentError.at(f"{name} is declared to vary, but the code needs it to be {root}", line=line)
            symbols = _C.sizes.atoms_in(root)[0]
            is_symbol = bool(symbols) and root is _C.sizes.symbol(min(symbols))
            if is_symbol and self._symbols.setdefault(min(symbols), (name, size))[0] == name:
                continue
            if size.root is not None:
                raise ArgumentError.at(
                    f"{name} is declared to vary freely, but the code needs it to be {self._text(root)}",
                    "Give that as a derived Dim, or use Dim.AUTO.",
                    line=line,
                )
        # The code may have made a size a multiple of a new symbol, as `reshape(-1, 2)` does.
        taken = {name for name, _ in self._symbols.values()}
        names = (name for k in itertools.count() if (name := f"n{k}") not in taken)
        for symbol in sorted({k for slot in self._sizes for k in _C.sizes.atoms_in(call.formulas[slot])[0]}):
            if symbol not in self._symbols:
                self._symbols[symbol] = next(names), VaryingSize(None, 0, math.inf)

    def _text(self, size: Any) -> str:
        names = {symbol: name for symbol, (name, _) in self._symbols.items()}
        return re.sub(r"s(\d+)", lambda found: names.get(int(found[1]), found[0]), repr(size))

    def _shifted(self, size: Any, lowest: list[int]) -> Any:
        """Returns the formula for symbols that start at these values."""
        return _C.sizes.replace(size, [_C.sizes.symbol(k) + (x - SYMBOL_VALUES.start) for k, x in enumerate(lowest)])

    def _always_holds(self, test: Any, size: Any) -> bool:
        symbols = self._call.symbols
        ranges = [
            self._symbols[k][1] if k in self._symbols else VaryingSize(None, 0, math.inf)
            for k in range(len(symbols.values))
        ]
        lowest = [max(x.lowest, SYMBOL_VALUES.start) for x in ranges]
        # As in torch.export, ops are recorded for tensors that have no size of 0 or 1.
        for dimension in symbols.dimensions if (test, size) not in symbols.asked else ():
            own = _C.sizes.atoms_in(dimension)[0]
            for _ in range(_MOST_RAISED):
                if _C.sizes.value_of(dimension, lowest) < SYMBOL_VALUES.start:
                    lowest = [min(x + (k in own), symbols.values[k]) for k, x in enumerate(lowest)]
        from_above = [
            _C.sizes.symbol(k) + (low - SYMBOL_VALUES.start)
            if x.highest == math.inf
            else x.highest + SYMBOL_VALUES.start - _C.sizes.symbol(k)
            for k, (x, low) in enumerate(zip(ranges, lowest, strict=True))
        ]

        def is_not_negative(claim: Any) -> bool:
            forms = self._shifted(claim, lowest), _C.sizes.replace(claim, from_above)
            return any(symbolic.surely_at_most(0, form) for form in forms)

        if test is Test.NOT_ZERO:
            return is_not_negative(size - 1) or is_not_negative(-1 - size)
        return is_not_negative(size) and (test is Test.NOT_NEGATIVE or is_not_negative(-size))

    def _refuse(self, staged: StagedCall, test: Any, size: Any, line: _C.SourceLine) -> None:
        relation = {Test.NOT_NEGATIVE: ">=", Test.ZERO: "==", Test.NOT_ZERO: "!="}[test]
        cause = f"The exported program is right only where {self._text(size)} {relation} 0"
        declared = [self._symbols.get(k) for k in _C.sizes.atoms_in(size)[0]]
        if all(x and x[1].root for x in declared):
            raise ArgumentError.at(cause, "Give its Dims a min or a max from which that follows.", line=line)
        staged.session.warn(cause, line)  # type: ignore[arg-type]


def record_with_dims(
    call: Call, dynamic_shapes: Any, stage: Callable[[], StagedCall]
) -> tuple[StagedCall, dict[int, str]]:
    """Also returns the name of each symbol."""
    return _Export(call, dynamic_shapes).record(stage)
