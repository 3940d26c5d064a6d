"""Recorded code runs in Python once, and its program many times. This finds code for which that differs."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch

from torch_ext._base.errors import StateError
from torch_ext._control.places import MISSING, Place, Reach
from torch_ext._ir.sources import Source

_T = TypeVar("_T")
Fingerprint = tuple[object, list[Source]]
_ADVICE = "Make it part of the carry, or keep it in a tensor and update that in place with copy_."


class _Change(NamedTuple):
    place: Place
    key: Any
    before: Any
    after: Any


def _is_same(before: Any, after: Any) -> bool:
    return before is after or (type(before) is type(after) and type(before) in (int, float, str) and before == after)


def _are_alike(first: Fingerprint, second: Fingerprint) -> bool:
    return first[0] == second[0] and all(a.is_like(b) for a, b in zip(first[1], second[1], strict=True))


class StateWatch:
    """Rebinding a variable or an attribute is an error. Changing a container, such as a log, is allowed if
    a second recording then gives the same program.

    `may_count` allows the same for variables that hold no tensor, such as a counter of recordings.
    """

    def __init__(self, what: str, roots: Iterable[tuple[str, Any]], *, may_count: bool = False) -> None:
        self._what = what
        self._roots = list(roots)
        self._may_count = may_count
        self.reach = Reach(self._roots)

    def record(self, record_once: Callable[[], _T], fingerprint_of: Callable[[_T], Fingerprint]) -> _T:
        result, changes = self._watch(record_once)
        if not changes:
            return result
        self.reach = Reach(self._roots)
        try:
            is_steady = _are_alike(fingerprint_of(result), fingerprint_of(self._watch(record_once)[0]))
        except (StateError, LookupError):
            is_steady = False
        finally:
            self._undo(self._changes())
        if not is_steady:
            names = ", ".join(change.place.name_of(change.key) for change in changes[:4])
            raise StateError.at(f"{self._what} changes {names}, and would compute something else next time", _ADVICE)
        return result

    def _watch(self, record_once: Callable[[], _T]) -> tuple[_T, list[_Change]]:
        try:
            result = record_once()
        except BaseException:
            self._undo(
                [
                    change
                    for change in self._changes()
                    if self._is_forbidden(change) or isinstance(change.after, torch.Tensor)
                ]
            )
            raise
        changes = self._changes()
        if forbidden := [change for change in changes if self._is_forbidden(change)]:
            self._undo(changes)
            names = ", ".join(dict.fromkeys(change.place.name_of(change.key) for change in forbidden))
            raise StateError.at(f"{self._what} rebinds {names}, which would happen only while it is recorded", _ADVICE)
        return result, changes

    def _is_forbidden(self, change: _Change) -> bool:
        if not change.place.is_named:
            return False
        if isinstance(change.after, torch.Tensor):
            return True
        return change.before is not MISSING and not (self._may_count and change.place.is_variable)

    def _changes(self) -> list[_Change]:
        changes = []
        for place, before in self.reach.places:
            after = place.contents()
            if len(before) == len(after) and all(after.get(key, MISSING) is value for key, value in before.items()):
                continue
            for key in {**before, **after}:
                change = _Change(place, key, before.get(key, MISSING), after.get(key, MISSING))
                if not _is_same(change.before, change.after):
                    changes.append(change)
        return changes

    def _undo(self, changes: list[_Change]) -> None:
        changed = {id(change.place) for change in changes}
        for place, contents in self.reach.places:
            if id(place) in changed:
                place.restore(contents)
