"""Chooses which sizes of a call are symbols, and records the call with as few of them replaced as the code allows."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import torch

from torch_ext import _C
from torch_ext._ir import symbolic
from torch_ext._ir.strides import Geometry
from torch_ext._ir.symbolic import Symbols
from torch_ext._staging.program import Call, StagedCall
from torch_ext._tracing.retrace import Retrace, record_until_stable

# A size that the code has needed as a constant in this many recordings is no longer tried as a symbol.
_MAX_REFUSALS = 3
SYMBOL_VALUES = range(_C.sizes.LOWEST_SYMBOL, _C.sizes.HIGHEST_SYMBOL + 1)


def has_numbers(argument: Any) -> bool:
    return type(argument) is int or (
        isinstance(argument, torch.Tensor) and argument.layout is torch.strided and not argument.is_nested
    )


def slots_of(arguments: Sequence[Any]) -> dict[int, range]:
    """Returns where each argument is among a call's numbers: a tensor's sizes and then its strides, or an int."""
    slots, start = {}, 0
    for position, argument in enumerate(arguments):
        if has_numbers(argument):
            slots[position] = range(start, start := start + (1 if type(argument) is int else 2 * argument.ndim))
    return slots


class SymbolicCall:
    """A call whose numbers are formulas."""

    def __init__(self, call: Call, numbers: Sequence[int], *, is_exported: bool = False) -> None:
        self._call, self._numbers, self._slots = call, numbers, slots_of(call.arguments)
        self.symbols = Symbols(is_exported=is_exported)
        self.formulas: list[Any] = list(numbers)
        self.lines_of_equations: list[_C.SourceLine] = []
        self._named: dict[Hashable, Any] = {}

    def symbol(self, name: Hashable, value: int) -> Any:
        """Returns the one symbol of this name, or the value if no symbol can have it."""
        if value not in SYMBOL_VALUES:
            return value
        if name not in self._named:
            with self.symbols.in_use():
                self._named[name] = _C.sizes.symbol(len(self.symbols.values))
            self.symbols.values.append(value)
        return self._named[name]

    def size_slots(self) -> list[int]:
        """Returns those of the ints and the sizes, which leaves out the strides."""
        return [k for slots in self._slots.values() for k in slots[: (len(slots) + 1) // 2]]

    def derive_strides(self, may_vary: Callable[[int], bool], other: Callable[[int], Any] | None) -> None:
        """A stride that `may_vary`, and that steps over the smaller ones without a gap, is their product.

        Without `other`, any gaps are closed.
        """
        for slots in self._slots.values():
            rank, product = len(slots) // 2, 1
            pairs = zip(slots[:rank], slots[rank:], strict=False)
            for size, stride in sorted(pairs, key=lambda pair: (self._numbers[pair[1]], self._numbers[pair[0]])):
                if self._numbers[stride]:
                    with self.symbols.in_use():
                        is_dense = may_vary(stride) and self.symbols.value_of(product) == self._numbers[stride]
                        self.formulas[stride] = product if is_dense or other is None else other(stride)
                        product = self.formulas[stride] * symbolic.larger(self.formulas[size], 1)

    def record(self, stage: Callable[[], StagedCall]) -> StagedCall | None:
        """Returns None once no symbol is left."""
        try:
            return record_until_stable(self, lambda: self._attempt(stage))
        finally:
            self._call.symbolic_sizes, self.symbols.on_equation = {}, None

    def _attempt(self, stage: Callable[[], StagedCall]) -> StagedCall | None:
        sizes = self._call.symbolic_sizes = {}
        for position, slots in self._slots.items():
            own, rank = tuple(self.formulas[k] for k in slots), len(slots) // 2
            if symbolic.is_symbolic(*own):
                sizes[position] = Geometry(own[:rank], own[rank:]) if rank else own[0]
        if not sizes:
            return None
        self.symbols.shapes_tensors = self.symbols.is_exported or any(type(x) is Geometry for x in sizes.values())
        self.symbols.on_equation = self._replace
        with self.symbols.in_use():
            staged = stage()
            if not self.symbols.is_exported:
                staged.trace.try_backward()
        return staged

    def _replace(self, symbol: int, formula: Any, values: list[int]) -> NoReturn:
        self.lines_of_equations.append(_C.user_line())
        replacements = [formula if k == symbol else _C.sizes.symbol(k) for k in range(len(values))]
        formulas = [_C.sizes.replace(x, replacements) for x in self.formulas]
        kept = sorted({k for x in formulas for k in _C.sizes.atoms_in(x)[0]})
        self.symbols = Symbols([values[k] for k in kept], is_exported=self.symbols.is_exported)
        with self.symbols.in_use():
            renumbered = [_C.sizes.symbol(kept.index(k)) if k in kept else 0 for k in range(len(values))]
            self.formulas = [_C.sizes.replace(x, renumbered) for x in formulas]
        raise Retrace(self)

    def guards(self) -> _C.sizes.Guards:
        return symbolic.native_guards(self.symbols.guards, self.formulas)


class SizeHistory:
    """The numbers of the calls that have had one signature apart from those. Equal histories share a symbol."""

    def __init__(self, first: Sequence[int], names: Sequence[Hashable] | None = None) -> None:
        """`names` has one for each number that is a symbol from the start, and None for the others."""
        self._first = first
        self._starts_symbolic = names is not None
        self._varies = [name is not None for name in names] if names else [False] * len(first)
        self._has_changed = [False] * len(first)
        self._names: list[Hashable] = list(names or [None] * len(first))
        self._refusals = [0] * len(first)
        self._split_by(first)

    def _split_by(self, numbers: Sequence[int]) -> None:
        classes: dict[Hashable, int] = {}
        self._names = [classes.setdefault(pair, len(classes)) for pair in zip(self._names, numbers, strict=True)]

    def symbolic_call(self, call: Call, numbers: Sequence[int]) -> SymbolicCall:
        self._split_by(numbers)
        self._has_changed = [x or a != b for x, a, b in zip(self._has_changed, self._first, numbers, strict=True)]
        made = SymbolicCall(call, numbers)

        def formula(slot: int, varies: bool) -> Any:
            is_tried = varies and self._refusals[slot] < _MAX_REFUSALS
            return made.symbol(self._names[slot], numbers[slot]) if is_tried else numbers[slot]

        for slot in made.size_slots():
            made.formulas[slot] = formula(slot, self._varies[slot] or self._has_changed[slot])
        made.derive_strides(
            lambda slot: self._has_changed[slot] or self._starts_symbolic,
            lambda slot: formula(slot, self._has_changed[slot]),
        )
        return made

    def note_outcome(self, tried: Sequence[Any], kept: Sequence[Any]) -> None:
        """Takes the formulas that a recording started with, and those that it ended with."""
        for slot, (before, after) in enumerate(zip(tried, kept, strict=True)):
            if symbolic.is_symbolic(before):
                self._refusals[slot] = 0 if symbolic.is_symbolic(after) else self._refusals[slot] + 1

    def forget_given_names(self) -> None:
        """From now on, only what is seen to change is a symbol."""
        self._varies = [False] * len(self._first)

    def give_up(self) -> None:
        self._refusals = [_MAX_REFUSALS] * len(self._first)
