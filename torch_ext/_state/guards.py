"""Chooses what must stay the same for a recording to serve another call."""

import types
from collections.abc import Collection, Iterable
from typing import Any

import torch

from torch_ext import _C
from torch_ext._state.places import MISSING, Place, is_same
from torch_ext._state.snapshot import PLAIN_TYPES, Snapshot, is_installed, module_name_of, names_in

# Code that mentions one of these may read any attribute.
_REFLECTION = frozenset(("vars", "__dict__", "asdict", "astuple", "attrgetter", "deepcopy", "replace"))
_MODULE_INTERNALS = frozenset((*vars(torch.nn.Module()), "forward", "backward"))


class StateGuards:
    """Checks the places that a recording may have read: all items of a container, and the attributes that some code
    which it can reach mentions. This errs toward too many, which costs only another recording."""

    def __init__(
        self, snapshot: Snapshot, names: Iterable[str], inputs: Collection[tuple[Place, Any]], unread: Collection[Place]
    ) -> None:
        """`names` are those of code that has run. `inputs` are read afresh, and `unread` lists only grow."""
        self.values = _C.Guards(MISSING)  # they may be so again later
        self.objects = _C.Guards(MISSING)
        self._snapshot, self._inputs, self._unread = snapshot, inputs, unread
        self._names = {*names, *_MODULE_INTERNALS}
        self._skipped: list[tuple[Place, Any]] = []  # by names that no code has mentioned so far
        self._pending = [value for _, value in snapshot.roots]
        self._seen: set[int] = set()
        self._guarded: set[Place] = set()
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            skipped, self._skipped = self._skipped, []
            for place, key in skipped:
                self._guard_key(place, key)
        del self._snapshot, self._skipped, self._guarded

    def _visit(self, value: Any) -> None:
        node = self._snapshot.nodes.get(id(value))
        if node is None or id(value) in self._seen:
            return
        self._seen.add(id(value))
        self._pending += node.children
        if type(value) is types.FunctionType:
            self._names |= names_in(value.__code__)
        # A library's methods are not followed, and may read any attribute of its own objects.
        is_read_whole = is_installed(module_name_of(type(value))) and not isinstance(
            value, type | types.FunctionType | types.SimpleNamespace
        )
        for place in node.places:
            if place not in self._guarded and place not in self._unread:
                self._guarded.add(place)
                self._guard_place(place, is_read_whole)

    def _guard_place(self, place: Place, is_read_whole: bool) -> None:
        contents = self._snapshot.contents[place]
        if place.is_sequence:
            self.values.add_size(place.holder, len(contents))
            if not any(own == place for own, _ in self._inputs):
                (self.values if PLAIN_TYPES.issuperset(map(type, contents)) else self.objects).add_items(
                    place.holder, contents
                )
                self._pending += contents
                return
            contents = dict(enumerate(contents))
        elif place.keys is None:
            self.values.add_items(place.holder, list(contents))
        for key in {**dict.fromkeys(place.keys or ()), **contents}:
            self._guard_key(place, key, is_read=is_read_whole)

    def _guard_key(self, place: Place, key: Any, *, is_read: bool = False) -> None:
        is_special = (
            isinstance(key, str) and key.startswith("__") and key not in ("__init__", "__repr__", "__post_init__")
        )
        if place.is_named and not (
            is_read or is_special or key in self._names or not self._names.isdisjoint(_REFLECTION)
        ):
            self._skipped.append((place, key))
        elif not any(own == place and is_same(own_key, key) for own, own_key in self._inputs):
            contents = self._snapshot.contents[place]
            value = contents[key] if place.is_sequence else contents.get(key, MISSING)
            place.guard(self.values if type(value) in PLAIN_TYPES or value is MISSING else self.objects, key, value)
            self._pending.append(value)
