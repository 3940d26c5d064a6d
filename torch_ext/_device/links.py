"""Storages that are the same memory in some runs only, as a `cond`'s result is with the tensor that it chose.

The choice is not known before the sync, so each has a value of its own. A write to one is repeated in the others, under
the condition that they are the same. Reads cost nothing, and a storage that has been freed costs only its links.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._device import storage as storages
from torch_ext._ir.array import Array, Shape, constant, where, zeros
from torch_ext._ir.strides import Geometry
from torch_ext._ir.views import Pick, read_view, write_view

_clock = itertools.count()


class Change(NamedTuple):
    """What a write does to one memory."""

    values: Array
    mask: Array  # where those apply. It has no dimensions if it is the same everywhere.
    is_unknown: Array  # whether the write may also have reached it in a way that is not known

    @property
    def happens(self) -> Array:
        return self.mask.reduce("max") | self.is_unknown

    def then(self, later: "Change") -> "Change":
        values = where(later.mask, later.values, self.values)
        return Change(values, self.mask | later.mask, self.is_unknown | later.is_unknown)


class Link(NamedTuple):
    """Where `holds` is true, all of a memory is `geometry` of the older one, whose own elements lie at `frame`."""

    older: "Memory"
    frame: Geometry
    geometry: Geometry | None  # None if it is not known
    picks: tuple[tuple[_C.Storage, int, int], ...]  # the fields of each Pick
    holds: _C.Storage

    @property
    def is_whole(self) -> bool:
        return self.geometry == self.frame and not self.picks

    def _picks(self) -> list[Pick]:
        return [Pick(Array.of(position.value), size, stride) for position, size, stride in self.picks]

    def to_older(self, change: Change) -> Change:
        geometry, older = self.geometry, self.older
        if geometry is None or geometry.repeats:
            return self._unknown(change, older)

        def placed(part: Array) -> Array:
            return write_view(zeros(older.shape, part.dtype), self.frame, geometry, self._picks(), part)

        return self._moved(change, placed)

    def to_newer(self, change: Change, newer: "Memory") -> Change:
        if (geometry := self.geometry) is None:
            return self._unknown(change, newer)
        return self._moved(change, lambda whole: read_view(whole, self.frame, geometry, self._picks()))

    def _moved(self, change: Change, move: Callable[[Array], Array]) -> Change:
        holds = Array.of(self.holds.value)
        mask = change.mask if self.is_whole else move(change.mask.expand(change.values.shape))
        return Change(move(change.values), mask & holds, change.is_unknown & holds)

    def _unknown(self, change: Change, target: "Memory") -> Change:
        is_reached = change.happens & Array.of(self.holds.value)
        return Change(zeros(target.shape, target.dtype), constant(False, torch.bool), is_reached)


class Memory:
    """The place of one storage among the links. It outlives the storage while newer ones are linked through it."""

    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self.number = next(_clock)
        self.links: list[Link] = []
        self.newer: weakref.WeakSet[Memory] = weakref.WeakSet()
        self._address = 0

    def give_to(self, storage: _C.Storage) -> None:
        storage.memory, self._address = self, storage.address

    def storage(self) -> _C.Storage | None:
        found = _C.Storage.find(self._address)
        return found if found is not None and found.memory is self and found.failure is None else None

    def add(self, link: Link) -> None:
        self.links.append(link)
        link.older.newer.add(self)

    def settle(self) -> None:
        """Drops the links that a sync has found false, and skips freed storages, so that chains stay short."""
        pending, self.links = self.links, []
        for link in pending:
            link.older.newer.discard(self)
        while pending:
            link = pending.pop()
            holds, older = known_flag(link.holds), link.older
            is_only_use = not (older.newer or any(other.older is older for other in pending))
            if holds and is_only_use and older.storage() is None and (link.is_whole or not older.links):
                pending += older.links
                for inherited in older.links:
                    inherited.older.newer.discard(older)
            elif holds is not False:
                self.add(link)


def known_flag(flag: _C.Storage) -> bool | None:
    """Returns its value if it has been computed. One of work that failed is false, as that work has no results."""
    if flag.failure is not None:
        return False
    with private.plain_torch():
        return bool(storages.buffer_of(flag.value)) if flag.is_computed else None


def memory_of(storage: _C.Storage) -> Memory:
    if storage.memory is None:
        value = Array.of(storage.value)
        Memory(value.shape, value.dtype).give_to(storage)
    memory: Memory = storage.memory
    memory.settle()
    return memory


def _reachable(first: Iterable[Memory], neighbours: Callable[[Memory], Iterable[Memory]]) -> list[Memory]:
    """Returns the oldest first."""
    pending = list(first)
    found = set(pending)
    while pending:
        more = set(neighbours(pending.pop())) - found
        found |= more
        pending += more
    return sorted(found, key=lambda memory: memory.number)


def _older_of(memory: Memory) -> list[Memory]:
    memory.settle()
    return [link.older for link in memory.links]


def _newer_of(memory: Memory) -> list[Memory]:
    for newer in list(memory.newer):
        newer.settle()
    return list(memory.newer)


def changes_by(written: _C.Storage, value: Array) -> list[tuple[_C.Storage, Change]]:
    """Returns the other storages that a write may reach. If there are none, the written one loses its links."""
    start: Memory = written.memory
    ancestors = _reachable([start], _older_of)
    family = [memory for memory in _reachable(ancestors, _newer_of) if memory is not start]
    others = {memory: storage for memory in family if (storage := memory.storage()) is not None}
    if not others:
        written.memory = None
        return []
    changes = {start: Change(value, constant(True, torch.bool), constant(False, torch.bool))}

    def note(memory: Memory, change: Change) -> None:
        changes[memory] = changes[memory].then(change) if memory in changes else change

    for memory in reversed(ancestors):
        for link in memory.links if memory in changes else ():
            note(link.older, link.to_older(changes[memory]))
    for memory in family:
        for link in memory.links:
            if link.older in changes:
                note(memory, link.to_newer(changes[link.older], memory))
    return [(storage, changes[memory]) for memory, storage in others.items() if memory in changes]
