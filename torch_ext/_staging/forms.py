"""Forms: the types of Python values, as loops and branches carry them.

A form says which parts of a value are the same on every path, and which are data. Where paths give values of
different types, it lists each. Merging only ever widens a form, so a loop finds its own by repeating that.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from torch_ext._base.errors import StateError
from torch_ext._ir.dtypes import NUMBER_DTYPES
from torch_ext._ir.layout import Layout
from torch_ext._staging import rows
from torch_ext._staging.values import DEAD, Choice, Rows, Text
from torch_ext._state.objects import Keys, is_composite, parts_of
from torch_ext._state.places import is_same
from torch_ext._state.snapshot import Snapshot
from torch_ext._storage.cells import Scope
from torch_ext._storage.layout_views import layout_in
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.number import Number, ResultNumber
from torch_ext._tracing.recording import Recording

MAX_OPTIONS = 8
_MAX_DEPTH = 24
_COMPARED_BY_VALUE = (bytes, complex, range, frozenset, torch.Size, torch.device, np.generic)


@dataclasses.dataclass(frozen=True, eq=False)
class Const:
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and are_alike(self.value, other.value)


@dataclasses.dataclass(frozen=True)
class Scalar:
    dtype: torch.dtype
    is_result: bool = False  # see ResultNumber


@dataclasses.dataclass(frozen=True)
class Dense:
    dtype: torch.dtype
    shape: tuple[int | None, ...]  # None: the size is data
    device: torch.device
    layout: Layout | None
    is_listed: bool  # a list may hold it too, as a copy that a write would miss


@dataclasses.dataclass(frozen=True)
class Record:
    """A container or an object, part by part. A list's last part may be a `Segment`."""

    cls: type
    keys: Keys
    parts: tuple["Form", ...]
    model: Any = dataclasses.field(compare=False)
    # The objects that it may stand for while they have other names too. It does not if this is empty.
    originals: tuple[Any, ...] = dataclasses.field(compare=False, default=())


@dataclasses.dataclass(frozen=True)
class Segment:
    """Any number of items."""

    item: "Form"


@dataclasses.dataclass(frozen=True)
class OneOf:
    options: tuple["Form", ...]


Form = Const | Scalar | Dense | Record | Segment | OneOf
NOTHING = OneOf(())


def are_alike(first: Any, second: Any) -> bool:
    if is_same(first, second):
        return True
    if type(first) is type(second) is torch.Size:
        return first == second
    return type(first) is type(second) and issubclass(type(first), _COMPARED_BY_VALUE) and repr(first) == repr(second)


def options_of(form: Form) -> tuple[Form, ...]:
    return form.options if isinstance(form, OneOf) else (form,)


def number_dtype(value: Any) -> torch.dtype | None:
    if isinstance(value, Number):
        return value.recorded_view.dtype
    return NUMBER_DTYPES.get(float if type(value) is np.float64 else type(value))


def is_immutable(cls: type) -> bool:
    return issubclass(cls, tuple | Text)


def constants_in(form: Form) -> list[Any]:
    if isinstance(form, Const):
        return [form.value]
    parts = (
        form.parts
        if isinstance(form, Record)
        else form.options
        if isinstance(form, OneOf)
        else [form.item]
        if isinstance(form, Segment)
        else []
    )
    return [value for part in parts for value in constants_in(part)]


class Forms:
    """Describes and merges values for one loop or branch. What existed before that can stay as it is."""

    def __init__(
        self, recording: Recording, snapshot: Snapshot, outer: Collection[Scope], *, by_identity: bool
    ) -> None:
        self.recording, self._snapshot, self._outer = recording, snapshot, outer
        self._by_identity = by_identity
        self.lets_sizes_vary = False  # rather than list each shape as an option
        self.changed: set[int] = set()  # the ids of the older objects whose contents a path changes
        self._counts: collections.Counter[int] = collections.Counter()
        self._shared: set[int] = set()  # the ids of new objects that one path leaves under several names

    def describe_all(self, values: Sequence[Any]) -> list[Form]:
        """Returns a form for each of the values that one path leaves. Call it inside that path's scope."""
        self._counts.clear()
        self._shared = set()
        forms = list(map(self.describe, values))
        self._shared = {key for key, count in self._counts.items() if count > 1}
        return list(map(self.describe, values)) if self._shared else forms

    def _is_older(self, value: Any) -> bool:
        if isinstance(value, RecordedTensor):
            return self.recording.scope_of(value) in self._outer
        if type(value) is Choice:
            return self._is_older(value.tag) and len(value.allowed) == len(value.options)
        if isinstance(value, Rows):
            return type(value) is not Rows or (value in self._snapshot and bool(self._outer))
        return isinstance(value, torch.Tensor) or value in self._snapshot or not is_composite(type(value))

    def describe(self, value: Any, depth: int = 0) -> Form:
        if value is DEAD:
            return NOTHING
        is_kept = self._is_older(value) and (bool(self._outer) or not is_immutable(type(value)))
        return Const(value) if is_kept else self._take_apart(value, depth)

    def _take_apart(self, value: Any, depth: int = 0) -> Form:
        if depth > _MAX_DEPTH:
            raise StateError.at("A loop or a branch makes an object that holds itself, or is nested too deeply")
        if (dtype := number_dtype(value)) is not None:
            return Scalar(dtype, isinstance(value, ResultNumber))
        if isinstance(value, torch.Tensor):
            return self.dense(value)
        if type(value) is Choice:
            return functools.reduce(self.merge, (self.describe(value.options[k], depth + 1) for k in value.allowed))
        if type(value) is Rows:
            with self.recording.inside(Scope()):
                return Segment(self.describe(rows.item_at(value, 0), depth + 1))
        keys, parts = parts_of(value)
        forms = tuple(self.describe(part, depth + 1) for part in parts)
        if (
            type(value) is list
            and (first := next((k for k, x in enumerate(forms) if type(x) is Segment), None)) is not None
        ):
            return self._list(forms, next(k for k, x in enumerate(forms[: first + 1]) if type(x) is not Const))
        if is_immutable(type(value)):
            return Record(type(value), keys, forms, value)
        self._counts[id(value)] += 1
        is_shared = value in self._snapshot or id(value) in self._shared
        return Record(type(value), keys, forms, value, (value,) * is_shared)

    def dense(self, tensor: torch.Tensor) -> Dense:
        if isinstance(tensor, DynamicTensor):
            cell, shape, layout = tensor.cell, tuple(size.known for size in tensor.sizes), None
            return Dense(tensor.frame.dtype, shape, cell.device, layout, cell.why_read_only == rows.LISTED)
        view = self.recording.view_of(tensor)
        return Dense(
            view.dtype, view.geometry.sizes, view.cell.device, layout_in(view), view.cell.why_read_only == rows.LISTED
        )

    def _list(self, parts: Sequence[Form], kept: int, *others: Form) -> Record:
        """Returns a list of the first parts, and then of any number of items like the rest and `others`."""
        item: Form = NOTHING
        for part in (*parts[kept:], *others):
            part = self._take_apart(part.value) if type(part) is Const and isinstance(part.value, Rows) else part
            item = self.merge(item, part.item if isinstance(part, Segment) else part)
        return Record(list, Keys(kept + 1, ()), (*parts[:kept], Segment(item)), [])

    def key_of(self, form: Form) -> object:
        """Returns what two forms have in common if one form can cover both. None if it is only ever itself."""
        if isinstance(form, Const):
            value = form.value
            if isinstance(value, torch.nn.Parameter | Rows):
                return None
            if number_dtype(value) is not None or isinstance(value, torch.Tensor):
                return self.key_of(self._take_apart(value))
            if not is_composite(type(value)):
                return None
            return list if type(value) is list else (type(value), parts_of(value)[0])
        if isinstance(form, Dense):
            return form.dtype, form.shape, form.device, form.layout
        if isinstance(form, Record):
            return list if form.cls is list else (form.cls, form.keys)
        return form

    def _can_cover(self, first: Form, second: Form) -> bool:
        keys = self.key_of(first), self.key_of(second)
        if keys[0] is None or keys[1] is None:
            return False
        older = [
            x.value
            for x in (first, second)
            if type(x) is Const and is_composite(type(x.value)) and not is_immutable(type(x.value))
        ]
        if len(older) == 2 or (older and (self._by_identity or id(older[0]) in self.changed)):
            return False
        a, b = (
            self._opened(x) if type(x) is Const and isinstance(x.value, torch.Tensor) else x for x in (first, second)
        )
        if isinstance(a, Dense) and isinstance(b, Dense) and (self.lets_sizes_vary or None in (*a.shape, *b.shape)):
            return (a.dtype, len(a.shape), a.device, a.layout) == (b.dtype, len(b.shape), b.device, b.layout)
        return keys[0] == keys[1]

    def _opened(self, form: Form) -> Form:
        return self._take_apart(form.value) if type(form) is Const else form

    def opened_if_data(self, form: Form) -> Form:
        is_data = type(form) is Const and self.key_of(form) is not None
        return self._opened(form) if is_data else form

    def merge(self, first: Form, second: Form) -> Form:
        if first == second and not isinstance(first, Record):
            return first
        first, second = (
            self._opened(x) if type(x) is Const and type(x.value) is Choice else x for x in (first, second)
        )
        options = list(options_of(first))
        for option in options_of(second):
            position = next((k for k, x in enumerate(options) if x == option), None)
            if position is None:
                position = next((k for k, x in enumerate(options) if self._can_cover(x, option)), None)
            if position is None:
                options.append(option)
            elif options[position] != option or isinstance(option, Record):
                options[position] = self._cover(self._opened(options[position]), self._opened(option))
        if not self.lets_sizes_vary and _has_many_shapes(options):
            self.lets_sizes_vary = True
            return functools.reduce(self.merge, options)
        if len(options) > MAX_OPTIONS:
            raise StateError.at(
                f"A value has more than {MAX_OPTIONS} types, shapes or strings over the steps of a loop"
            )
        return options[0] if len(options) == 1 else OneOf(tuple(options))

    def _cover(self, first: Form, second: Form) -> Form:
        if isinstance(first, Dense) and isinstance(second, Dense):
            shape = tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
            return dataclasses.replace(first, shape=shape, is_listed=first.is_listed or second.is_listed)
        if not (isinstance(first, Record) and isinstance(second, Record)):
            return first
        originals = (*first.originals, *(x for x in second.originals if not any(x is y for y in first.originals)))
        if first.cls is list and not _have_fixed_items(first.parts, second.parts):
            pairs = zip(first.parts, second.parts, strict=False)
            kept = next((k for k, (a, b) in enumerate(pairs) if type(a) is not Const or a != b), None)
            kept = min(len(first.parts), len(second.parts)) if kept is None else kept
            return dataclasses.replace(self._list(first.parts, kept, *second.parts[kept:]), originals=originals)
        return dataclasses.replace(first, parts=tuple(map(self.merge, first.parts, second.parts)), originals=originals)


def _has_many_shapes(options: Sequence[Form]) -> bool:
    """Two shapes are listed, as every op takes those. More are taken for a size that keeps changing."""
    tensors = [
        x.value if isinstance(x, Const) else x
        for x in options
        if isinstance(x, Dense) or (isinstance(x, Const) and isinstance(x.value, torch.Tensor))
    ]
    kinds = collections.Counter((x.dtype, len(x.shape)) for x in tensors if not isinstance(x, torch.nn.Parameter))
    return max(kinds.values(), default=0) > 2


def _have_fixed_items(first: Sequence[Form], second: Sequence[Form]) -> bool:
    """Returns whether two lists have their items at the same positions."""

    def is_run(form: Form) -> bool:
        return type(form) is Segment or (type(form) is Const and isinstance(form.value, Rows))

    return len(first) == len(second) and all(
        not (is_run(a) or is_run(b)) or (type(a) is Const and a == b) for a, b in zip(first, second, strict=True)
    )
