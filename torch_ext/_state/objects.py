"""Takes containers and plain objects apart, and makes others like them."""

import collections
import copy
import enum
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext._state.places import MISSING, Place, Slots, slots_of

_BASES = (
    object,
    list,
    dict,
    tuple,
    collections.deque,
    collections.OrderedDict,
    collections.defaultdict,
    types.SimpleNamespace,
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Keys(NamedTuple):
    """What an object's parts are: its items, by key or by count, and then its attributes."""

    items: tuple[Any, ...] | int
    attributes: tuple[str, ...]


def _is_composite(cls: type) -> bool:
    if cls is object or issubclass(cls, enum.Enum | torch.Size | torch.SymInt):
        return False
    if cls.__module__ == "torch.return_types":
        return True
    return all(
        base in _BASES or base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE for base in cls.__mro__
    ) and (
        cls in _BASES
        or isinstance(cls.__new__, types.FunctionType)
        or any(cls.__new__ is base.__new__ for base in _BASES)
    )


# Whether all that an instance holds is its items and attributes.
is_composite: Callable[[type], bool] = functools.lru_cache(maxsize=4096)(_is_composite)


def parts_of(value: Any) -> tuple[Keys, list[Any]]:
    cls = type(value)
    items: tuple[Any, ...] | int = 0
    parts: list[Any] = []
    if issubclass(cls, dict):
        base: Any = collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict
        items, parts = tuple(base.keys(value)), list(base.values(value))
    elif issubclass(cls, list | tuple | collections.deque):
        parts = list(next(base for base in (list, tuple, collections.deque) if issubclass(cls, base)).__iter__(value))
        items = len(parts)
    attributes = Slots(value, "").contents() if cls.__flags__ & _HEAP_TYPE else {}
    attributes = dict(sorted(attributes.items()))
    if cls.__dictoffset__:
        attributes |= object.__getattribute__(value, "__dict__")
    return Keys(items, tuple(attributes)), [*parts, *attributes.values()]


def empty_like(model: Any) -> Any:
    """Returns an instance of a mutable object's class, with no items and no attributes."""
    cls = type(model)
    if cls in (collections.deque, collections.defaultdict) or issubclass(
        cls, collections.deque | collections.defaultdict
    ):
        made = copy.copy(model)
        made.clear()
        return made
    return next(base for base in cls.__mro__ if base in _BASES).__new__(cls)


def fill(made: Any, keys: Keys, parts: Sequence[Any]) -> Any:
    count = len(parts) - len(keys.attributes)
    if isinstance(keys.items, tuple):
        place = Place(made, "")
        for key, part in zip(keys.items, parts, strict=False):
            place.put(key, part)
    elif count:
        (list if isinstance(made, list) else collections.deque).extend(made, parts[:count])
    slots = slots_of(type(made)) if keys.attributes else {}
    for name, part in zip(keys.attributes, parts[count:], strict=True):
        # A subclass may hide the slot, and keep the attribute in its __dict__.
        if name in slots and inspect.isdatadescriptor(getattr(type(made), name, slots[name])):
            slots[name].__set__(made, part)
        elif part is not MISSING:
            object.__getattribute__(made, "__dict__")[name] = part
    return made


def rebuilt(model: Any, keys: Keys, parts: Sequence[Any]) -> Any:
    cls = type(model)
    if not issubclass(cls, tuple):
        return fill(empty_like(model), keys, parts)
    count = len(parts) - len(keys.attributes)
    made = cls(parts) if cls.__module__ == "torch.return_types" else tuple.__new__(cls, parts[:count])
    return fill(made, Keys(0, keys.attributes), parts[count:]) if keys.attributes else made
