"""A call's arguments, and the state that the function rebinds, as the flat inputs of a program."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext._state.objects import Keys, is_composite, parts_of, rebuilt
from torch_ext._state.places import Place
from torch_ext._state.snapshot import Snapshot

Path = tuple[int, ...]
_MAX_DEPTH = 4
_MAX_LEAVES = 256


class _Node(NamedTuple):
    cls: type
    keys: Keys
    parts: "list[_Node | None]"  # None: a leaf


def is_input(value: Any) -> bool:
    """Returns whether a program can take it as data."""
    if isinstance(value, torch.Tensor):
        return not isinstance(value, torch.nn.Parameter)
    return type(value) is float or (type(value) is int and abs(value) < 2**62)


class StateInputs:
    """What some variables and attributes hold at each call, taken apart as it was at the first."""

    def __init__(self, slots: Sequence[tuple[Place, Any]], snapshot: Snapshot) -> None:
        self.slots = list(slots)
        self._names: collections.Counter[int] = collections.Counter()
        for place, contents in snapshot.contents.items() if slots else ():
            self._names.update(map(id, contents if place.is_sequence else contents.values()))
        self._names.update(
            id(child)
            for node in snapshot.nodes.values()
            for child in node.children
            if slots and not isinstance(node.value, tuple)
        )
        self._nodes = [self._node(value, 0) for value in self.values()]
        del self._names

    def _node(self, value: Any, depth: int) -> _Node | None:
        # An object that has a second name must stay the one that it is.
        if depth > _MAX_DEPTH or not is_composite(type(value)) or isinstance(value, torch.nn.Module):
            return None
        keys, parts = parts_of(value)
        if len(parts) > _MAX_LEAVES or (self._names[id(value)] > 1 and not isinstance(value, tuple)):
            return None
        return _Node(type(value), keys, [self._node(part, depth + 1) for part in parts])

    def values(self) -> list[Any]:
        return [place.get(key) for place, key in self.slots]

    def leaves(self, values: Sequence[Any]) -> list[Any] | None:
        """Returns None if the values have another structure now."""
        found: list[Any] = []

        def visit(node: _Node | None, value: Any) -> bool:
            if node is None:
                found.append(value)
                return True
            if type(value) is not node.cls:
                return False
            keys, parts = parts_of(value)
            return keys == node.keys and all(map(visit, node.parts, parts))

        return found if all(map(visit, self._nodes, values)) else None

    def with_leaves(self, values: Sequence[Any], leaves: Iterator[Any]) -> list[Any]:
        def build(node: _Node | None, model: Any) -> Any:
            return (
                next(leaves)
                if node is None
                else rebuilt(model, node.keys, list(map(build, node.parts, parts_of(model)[1])))
            )

        return list(map(build, self._nodes, values))


def copies_in(original: Any, copy: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields each part of `copy` that stands for another object in `original`, and where that is."""
    if copy is original:
        return
    yield path, copy
    if type(copy) is type(original) and is_composite(type(copy)):
        for k, pair in enumerate(zip(parts_of(original)[1], parts_of(copy)[1], strict=False)):
            yield from copies_in(*pair, (*path, k))


class Originals(dict[Hashable, Any]):
    """The objects of one call: those that it was given, by ("given", path), and those that it makes."""

    __slots__ = ("given",)
    given: Any

    def __missing__(self, key: Any) -> Any:
        value = self.given
        for position in key[1]:
            value = value[position] if type(value) in (list, tuple) else parts_of(value)[1][position]
        self[key] = value
        return value
