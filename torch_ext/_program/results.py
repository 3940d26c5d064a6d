"""Takes the tensors out of what recorded code returns, and puts others in their places.

A result may hold objects that are no pytrees, such as a model's key-value cache. One with recorded tensors inside is
rebuilt for each call, attribute by attribute.
"""

import collections
import copy
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._storage.tensor import RecordedTensor

_CONTAINERS = (list, tuple, dict, collections.deque)
# They outlive a call, and lead everywhere.
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.nn.Module, torch.Tensor)
_MAX_DEPTH = 12
Builder = Callable[[Iterator[Any]], Any]


def _attributes_of(value: Any) -> dict[str, Any]:
    slots = (
        name
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(value, name)
    )
    return {name: getattr(value, name) for name in slots} | dict(getattr(value, "__dict__", {}))


def _items_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, _CONTAINERS) else []


def _holds_recorded(value: Any, seen: set[int], depth: int = 0) -> bool:
    if isinstance(value, _NOT_DATA) or id(value) in seen or depth > _MAX_DEPTH:
        return isinstance(value, RecordedTensor)
    seen.add(id(value))
    parts = (*_items_of(value), *_attributes_of(value).items())
    return any(_holds_recorded(part, seen, depth + 1) for _, part in parts)


class _Slot:
    """Stands for a tensor."""

    def __init__(self, position: int) -> None:
        self.position = position


class _Rebuilder:
    """Copies the objects for which `is_copied` holds, keeping their sharing and their cycles."""

    def __init__(self, is_copied: Callable[[Any], bool], replace: Callable[[Any], Any]) -> None:
        self._is_copied = is_copied
        self._replace = replace
        self.copies: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)]
        if not self._is_copied(value):
            return self._replace(value)
        if isinstance(value, tuple):
            made = self.copies[id(value)] = getattr(type(value), "_make", type(value))(list(map(self, value)))
            return made
        made = self.copies[id(value)] = copy.copy(value)
        for key, item in _items_of(value):
            made[key] = self(item)
        for name, item in _attributes_of(value).items():
            object.__setattr__(made, name, self(item))
        return made


def _builder_of(tree: Any) -> Builder | None:
    """Returns a function that rebuilds nested tuples and lists of tensors, far faster than a pytree does."""
    if isinstance(tree, torch.Tensor):
        return next
    kind = type(tree)
    parts: list[Any] = list(map(_builder_of, tree)) if kind is tuple or kind is list else [None]
    return (lambda tensors: kind([build(tensors) for build in parts])) if all(parts) else None


class ResultForm:
    """A result without its tensors."""

    def __init__(
        self, leaves: list[Any], structure: private.TreeSpec, rebuilt: set[int], shortcut: Builder | None
    ) -> None:
        self._shortcut = shortcut
        self._leaves = leaves
        self._structure = structure
        self._rebuilt = rebuilt  # the ids of the objects among and inside the leaves that each call gets anew

    def filled(self, tensors: Sequence[Any]) -> Any:
        if self._shortcut is next:
            return tensors[0]
        if self._shortcut is not None:
            return self._shortcut(iter(tensors))

        def fill(value: Any) -> Any:
            return tensors[value.position] if type(value) is _Slot else value

        rebuild = _Rebuilder(lambda value: id(value) in self._rebuilt, fill) if self._rebuilt else fill
        return private.tree_unflatten(list(map(rebuild, self._leaves)), self._structure)


def split_result(result: Any) -> tuple[list[torch.Tensor], ResultForm]:
    """Returns the result's tensors, in pytree order with those inside an object at its place, and the rest."""
    tensors: list[torch.Tensor] = []

    def take(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        tensors.append(value)
        return _Slot(len(tensors) - 1)

    def is_copied(value: Any) -> bool:
        return type(value) in _CONTAINERS or (not isinstance(value, _NOT_DATA) and _holds_recorded(value, set()))

    leaves, structure = private.tree_flatten(result)
    without_tensors = _Rebuilder(is_copied, take)
    return tensors, ResultForm(
        list(map(without_tensors, leaves)),
        structure,
        set(map(id, without_tensors.copies.values())),
        _builder_of(result),
    )
