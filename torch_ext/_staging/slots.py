"""The variables, attributes and items that a loop or a branch changes, each as one value."""

import collections
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch_ext._base.errors import StateError
from torch_ext._conversion.expressions import Site
from torch_ext._conversion.statements import JUMP
from torch_ext._staging.values import DEAD
from torch_ext._state.places import MISSING, Place, read_cell, write_cell
from torch_ext._state.snapshot import Changes, Snapshot


class Slot(NamedTuple):
    place: Place
    key: Any  # None for all the items of a sequence

    @property
    def name(self) -> str:
        name = self.place.name_of(self.key)
        return "the result" if name.startswith(".") else name

    def value_in(self, snapshot: Snapshot, changes: Changes) -> Any:
        contents = changes.get(self.place, snapshot.contents[self.place])
        if not self.place.is_sequence:
            return contents.get(self.key, MISSING)
        if isinstance(self.place.holder, set):
            raise StateError.at(f"A loop or a branch changes the set {self.name}")
        return tuple(contents) if isinstance(self.place.holder, collections.deque) else list(contents)

    def store(self, value: Any) -> None:
        if not self.place.is_sequence:
            self.place.put(self.key, value)
        elif isinstance(value, list | tuple):
            self.place.fill(value)
        elif value is not DEAD:
            raise StateError.at(f"The length of the deque {self.name} differs from step to step, or between branches")


def slots_in(snapshot: Snapshot, changes: Changes) -> list[Slot]:
    return [
        Slot(place, key)
        for place, after in changes.items()
        for key in place.changed_keys(snapshot.contents[place], after)
    ]


class Frame:
    """The variables of a converted function, as its blocks share them."""

    def __init__(self, *blocks: Callable[..., Any] | None) -> None:
        self.cells: dict[str, types.CellType] = {}
        for block in blocks:
            if isinstance(block, types.FunctionType) and block.__closure__:
                self.cells.update(zip(block.__code__.co_freevars, block.__closure__, strict=True))

    @property
    def jump(self) -> Any:
        return read_cell(self.cells[JUMP]) if JUMP in self.cells else 0

    @jump.setter
    def jump(self, value: Any) -> None:
        self.cells[JUMP].cell_contents = value

    def kill(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.cells:
                write_cell(self.cells[name], DEAD)

    def kill_unused(self, site: Site) -> None:
        """Marks the variables that no code reads from where control now goes."""
        if site.assigned:
            jump = self.jump
            live = site.live[jump] if type(jump) is int else frozenset().union(*site.live.values())
            self.kill(site.assigned - live)
