"""What a recorded call has changed in Python's state and in its arguments, and making those changes after each run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext._staging.inputs import Originals, Path, is_input
from torch_ext._staging.results import Maker, Splitter
from torch_ext._staging.session import Session
from torch_ext._staging.slots import Slot, slots_in
from torch_ext._staging.values import Staged, Unread, has_rows
from torch_ext._state.objects import Keys, fill, is_composite, parts_of
from torch_ext._state.places import MISSING, Variable, is_same
from torch_ext._state.snapshot import PLAIN_TYPES
from torch_ext._tracing.number import Number

_MAX_SEQUENCE_INPUTS = 256


class _Copy(NamedTuple):
    """A container that stands for one which each call is given."""

    path: Path
    value: Any
    keys: Keys  # before the call
    parts: list[Any]

    def is_changed(self) -> bool:
        keys, parts = parts_of(self.value)
        return keys != self.keys or not all(map(is_same, parts, self.parts))


class _Commit(NamedTuple):
    make: Maker
    store: Callable[..., None]
    target: Path | None = None  # the container that `store` takes first


def _has_grown(before: list[Any], after: list[Any]) -> bool:
    return len(after) > len(before) and all(map(is_same, before, after))


def _holds_input(value: Any, depth: int = 4) -> bool:
    if is_input(value) or not depth or not is_composite(type(value)) or isinstance(value, torch.nn.Module):
        return is_input(value)
    return any(_holds_input(part, depth - 1) for part in parts_of(value)[1])


def _refill(keys: Keys, target: Any, parts: Sequence[Any]) -> None:
    if hasattr(target, "clear"):
        target.clear()
    getattr(target, "__dict__", {}).clear()
    fill(target, keys, parts)


class StateChanges:
    def __init__(self, session: Session, copies: Sequence[tuple[Path, Any]]) -> None:
        """Make it before the call, and `find` the changes after."""
        self._session = session
        self._copies = [
            _Copy(path, x, *parts_of(x)) for path, x in copies if is_composite(type(x)) and not isinstance(x, tuple)
        ]
        self._commits: list[_Commit] = []
        self._logs: list[tuple[Slot, Any]] = []
        self.appended_arguments: list[int] = []  # the positions of the lists among the arguments that have only grown

    def __bool__(self) -> bool:
        return bool(self._commits)

    def find(self) -> None:
        snapshot = self._session.snapshot
        changes = snapshot.changes()
        # The contents of each slot before and after. Those of a sequence are a list.
        self._slots = {
            slot: [
                x if slot.place.is_sequence else x.get(slot.key, MISSING)
                for x in (snapshot.contents[slot.place], changes[slot.place])
            ]
            for slot in slots_in(snapshot, changes)
        }
        self._copies = [x for x in self._copies if x.is_changed() or has_rows(x.value)]

    def changed_objects(self) -> frozenset[int]:
        return frozenset(map(id, (*(x.value for x in self._copies), *(slot.place.holder for slot in self._slots))))

    def add_inputs(self) -> bool:
        """Makes inputs of the state that differs at the next call. Returns whether there is more of that."""
        plan, has_new_list = self._session.plan, False
        found: list[tuple[Any, Any]] = []
        for (place, key), (before, after) in self._slots.items():
            if not place.is_sequence:
                found += [(place, key)] * _holds_input(before)
            elif type(place.holder) is list and _has_grown(before, after) and place not in plan.appended:
                plan.appended[place] = not self._session.has_unconverted
                has_new_list |= plan.appended[place]
            elif not (plan.appended.get(place) or len(before) > _MAX_SEQUENCE_INPUTS or isinstance(place.holder, set)):
                found += [(place, k) for k, x in enumerate(before) if _holds_input(x)]
        new = [(place, key) for place, key in found if not any(a == place and is_same(b, key) for a, b in plan.inputs)]
        plan.inputs += new
        return has_new_list or bool(new)

    def split(self, splitter: Splitter) -> None:
        """Makes results of the tensors that the changes hold."""

        def add(value: Any, store: Callable[..., None], target: Path | None = None) -> None:
            self._commits.append(_Commit(splitter.split(value, copies_inputs=False), store, target))

        for slot, (_, after) in self._slots.items():
            if self._session.plan.appended.get(slot.place):
                add(self._added(after), slot.place.holder.extend)
            else:
                add(after, slot.place.fill if slot.place.is_sequence else slot.store)
        for path, value, _, before in self._copies:
            keys, parts = parts_of(value)
            if before and type(before[0]) is Unread:
                add(self._added(parts), list.extend, path)
            elif type(value) is list:
                add(parts, lambda target, items: target.__setitem__(slice(None), items), path)
                if path[:-1] == (0,) and _has_grown(before, parts) and not self._session.has_unconverted:
                    self.appended_arguments.append(path[1])
            else:
                add(tuple(parts), functools.partial(_refill, keys), path)
        self._slots, self._copies = {}, []

    def _added(self, items: list[Any]) -> list[Any]:
        if not items or type(items[0]) is not Unread:
            self._session.note_unconverted()
        return items[1:]

    def commit(self, results: Sequence[Any], table: Originals) -> None:
        # Everything is looked up first, as a change may move it.
        found = [
            ([] if x.target is None else [table["given", x.target]], x.make(results, table)) for x in self._commits
        ]
        for commit, (target, value) in zip(self._commits, found, strict=True):
            commit.store(*target, value)

    def note_for_export(self, outputs: Sequence[Any]) -> None:
        """An exported program has no Python state. Finds what that loses, and what only logs the recording."""
        for slot, (before, after) in self._slots.items():
            if slot.place.is_sequence:
                is_log = type(slot.place.holder) is list and _has_grown(before, after) and not has_rows(after)
            elif isinstance(slot.place, Variable):
                is_log = type(after) in PLAIN_TYPES
            else:
                is_log = not (
                    slot.place.is_named or isinstance(before, torch.Tensor) or isinstance(after, Number | Staged)
                )
            if is_log:
                self._logs.append((slot, after))
            elif (
                isinstance(before, torch.Tensor)
                and isinstance(after, torch.Tensor)
                and not any(after is x for x in outputs)
            ):
                self._session.warn(
                    f"An exported program does not keep the new value of {slot.name}. Return it, or write it in place"
                )

    def keep_logs(self) -> None:
        for slot, value in self._logs:
            slot.store(value)
