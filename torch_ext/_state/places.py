"""The places in which Python keeps values, behind one interface."""

import collections
import enum
import operator
import types
from collections.abc import Iterable
from typing import Any

from torch_ext import _C
from torch_ext import _torch_private as private


class _Missing(enum.Enum):
    MISSING = "no value"


MISSING: Any = _Missing.MISSING


def is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    kind = type(first)
    return (
        kind is type(second)
        and kind in (int, float, str)
        and first == second
        and (first != 0 or repr(first) == repr(second))
    )


class Place:
    """Values by key. This class is for the items of a dict, and for attributes that are kept in one."""

    is_sequence = False
    is_named = False  # its keys are variables or attributes, which code reads by name
    is_library = False  # it belongs to an object of an installed package

    def __init__(self, holder: Any, label: str, keys: Iterable[Any] | None = None) -> None:
        self.holder = holder
        self.label = label  # a format for the key, as in "self.{}"
        self.keys = None if keys is None else set(keys)  # None: all

    def __hash__(self) -> int:
        return id(self.holder)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and other.holder is self.holder

    def get(self, key: Any) -> Any:
        return dict.get(self.holder, key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        # A subclass of dict may give its own methods any meaning, so its base's are used.
        base: Any = collections.OrderedDict if isinstance(self.holder, collections.OrderedDict) else dict
        if value is not MISSING:
            base.__setitem__(self.holder, key, value)
        elif dict.__contains__(self.holder, key):
            base.__delitem__(self.holder, key)

    def contents(self) -> Any:
        if self.keys is None:
            return dict(self.holder if type(self.holder) is dict else dict.items(self.holder))
        return {key: value for key in self.keys if (value := self.get(key)) is not MISSING}

    def changed_keys(self, before: Any, after: Any) -> list[Any]:
        if not (before or after):
            return []
        if (
            len(before) == len(after)
            and all(map(operator.is_, before.values(), after.values()))
            and all(map(operator.is_, before, after))
        ):
            return []
        return [key for key in {**before, **after} if not is_same(before.get(key, MISSING), after.get(key, MISSING))]

    def fill(self, contents: Any) -> None:
        now = self.contents()
        if self.keys is None and not all(map(operator.is_, now, contents)):
            for key in now:  # the order counts
                self.put(key, MISSING)
            now = {}
        for key in self.changed_keys(now, contents):
            self.put(key, contents.get(key, MISSING))

    def guard(self, guards: _C.Guards, key: Any, value: Any) -> None:
        guards.add_item(self.holder, key, value)

    def name_of(self, key: Any) -> str:
        prefix, _, suffix = self.label.rpartition("{}")
        return f"{prefix}{key!r}{suffix}" if suffix else f"{prefix}{key}"


class Items(Place):
    """The items of a list, a deque or a set. Its contents are a list, and change as a whole: their one key is None."""

    is_sequence = True

    def get(self, key: int) -> Any:
        return self.holder[key] if key < len(self.holder) else MISSING

    def put(self, key: int, value: Any) -> None:
        self.holder[key] = value

    def contents(self) -> list[Any]:
        return list(self.holder)

    def changed_keys(self, before: Any, after: Any) -> list[Any]:
        is_unchanged = len(before) == len(after) and (
            all(map(operator.is_, before, after)) or all(map(is_same, before, after))
        )
        return [] if is_unchanged else [None]

    def fill(self, contents: Any) -> None:
        self.holder.clear()
        (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(contents)

    def name_of(self, key: Any) -> str:
        return self.label.removesuffix("[{}]") if key is None else super().name_of(key)


class Slots(Place):
    """The attributes in an object's __slots__. A subclass may hide one behind a property, which must not run."""

    def __init__(self, holder: Any, label: str) -> None:
        self._members = slots_of(type(holder))
        super().__init__(holder, label, self._members)

    def get(self, key: str) -> Any:
        try:
            return self._members[key].__get__(self.holder)
        except AttributeError:
            return MISSING

    def put(self, key: str, value: Any) -> None:
        if value is not MISSING:
            self._members[key].__set__(self.holder, value)
        elif self.get(key) is not MISSING:
            self._members[key].__delete__(self.holder)

    def guard(self, guards: _C.Guards, key: Any, value: Any) -> None:
        if value is not MISSING or getattr(type(self.holder), key, None) is self._members[key]:
            guards.add_attribute(self.holder, key, value)


class ClassAttributes(Place):
    def get(self, key: str) -> Any:
        return vars(self.holder).get(key, MISSING)

    def put(self, key: str, value: Any) -> None:
        if value is not MISSING:
            type.__setattr__(self.holder, key, value)
        elif key in vars(self.holder):
            type.__delattr__(self.holder, key)

    def contents(self) -> dict[Any, Any]:
        return {key: value for key, value in vars(self.holder).items() if not key.startswith("__") or callable(value)}

    def guard(self, guards: _C.Guards, key: Any, value: Any) -> None:
        guards.add_item(vars(self.holder), key, value)


class Variable(Place):
    """One closure cell, whose one key is the variable's name."""

    def get(self, key: str) -> Any:
        return read_cell(self.holder)

    def put(self, key: str, value: Any) -> None:
        write_cell(self.holder, value)

    def guard(self, guards: _C.Guards, key: Any, value: Any) -> None:
        guards.add_attribute(self.holder, "cell_contents", value)


def read_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def write_cell(cell: types.CellType, value: Any) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def slots_of(cls: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


class GradientFlag(Place):
    """Whether a real tensor requires a gradient."""

    def get(self, key: str) -> Any:
        with private.plain_torch():  # recorded code may be given another tensor in its place
            return self.holder.requires_grad

    def put(self, key: str, value: Any) -> None:
        with private.plain_torch():
            self.holder.requires_grad = bool(value)

    def guard(self, guards: _C.Guards, key: Any, value: Any) -> None:
        """It is checked with the shape of each tensor that a program reads."""
