"""Turns values of one form into flat tensors and numbers, and back."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext._base.errors import StateError
from torch_ext._control.leaves import LeafType, as_recorded_number
from torch_ext._control.loop_forms import record_scan
from torch_ext._ir.array import Array, constant, where, zeros
from torch_ext._ir.dtypes import python_type
from torch_ext._ir.symbolic import are_same
from torch_ext._staging import rows
from torch_ext._staging.forms import (
    NOTHING,
    Const,
    Dense,
    Form,
    Forms,
    OneOf,
    Record,
    Scalar,
    Segment,
    are_alike,
    constants_in,
    is_immutable,
    number_dtype,
)
from torch_ext._staging.session import Session
from torch_ext._staging.sizes import Size
from torch_ext._staging.values import DEAD, Choice, Rows, Text, number_of
from torch_ext._state.objects import parts_of, rebuilt
from torch_ext._storage.cells import CPU
from torch_ext._tracing.dynamic_tensor import sizes_of
from torch_ext._tracing.extent import Extent
from torch_ext._tracing.number import Number, ResultNumber
from torch_ext._tracing.number_rules import Span
from torch_ext._tracing.recording import current

Path = tuple[Any, ...]
_ITEM = "item"
_INTEGER = LeafType(torch.int64, is_number=True)
_RESIZED = (
    "A tensor is written in place whose size differs between the steps of a loop or the sides of a branch",
    "Clone it first.",
)


class _Part(NamedTuple):
    """A part of a value that is data: a number, a tensor, the items of a segment, or which option it has."""

    form: Form
    value: Any
    path: Path


class _Merged(NamedTuple):
    """A choice of which several options have one form here, as two shapes do where a size is data."""

    choice: Choice

    def options(self) -> dict[int, Any]:
        return {k: self.choice.options[k] for k in self.choice.allowed}


def padded(tensor: torch.Tensor, shape: Sequence[int], with_zeros: bool = True) -> torch.Tensor:
    """Returns a tensor of this shape that starts with one whose sizes vary. Call it as the user's code."""
    sizes = sizes_of(tensor)
    if any(size.highest > bound for size, bound in zip(sizes, shape, strict=True)):
        tensor = tensor[tuple(map(slice, shape))]
    whole = tensor.new_zeros(tuple(shape)) if with_zeros else rows.unwritten(shape, tensor.dtype, tensor.device)
    with torch.enable_grad():
        whole[tuple(slice(number_of(size)) for size in sizes_of(tensor))] = tensor
    return whole


class Carrier:
    """Carries the values of some forms through one loop, which takes `steps` steps, or one branch."""

    pads_with_zeros = True

    def __init__(self, session: Session, forms: Forms, site: object, steps: Span | None = None) -> None:
        self._session, self._recording, self._forms, self._site, self._steps = (
            session,
            session.recording,
            forms,
            site,
            steps,
        )
        self._sizes: dict[Path, Size] = {}

    def _size(self, path: Path, *, is_of_list: bool = False) -> Size:
        if path not in self._sizes:
            self._sizes[path] = Size(self._session, None if _ITEM in path else self._steps, is_of_list=is_of_list)
        return self._sizes[path]

    # Which parts are data.

    def _accepts(self, form: Form, value: Any) -> bool:
        if isinstance(form, Const):
            return are_alike(form.value, value)
        if isinstance(form, Scalar):
            return number_dtype(value) is form.dtype and isinstance(value, ResultNumber) == form.is_result
        if isinstance(form, Dense):
            if not isinstance(value, torch.Tensor) or isinstance(value, Number):
                return False
            own = self._forms.dense(value)
            fits = len(own.shape) == len(form.shape) and all(
                a in (None, b) for a, b in zip(form.shape, own.shape, strict=True)
            )
            return fits and (own.dtype, own.device, own.layout) == (form.dtype, form.device, form.layout)
        return (
            isinstance(form, Record)
            and type(value) is form.cls
            and (form.cls is list or parts_of(value)[0] == form.keys)
        )

    def _parts(self, form: Form, value: Any, path: Path) -> Iterator[_Part]:
        if isinstance(form, Const) or form == NOTHING:
            return
        if type(value) is Choice and len(value.allowed) == 1:
            value = value.options[value.allowed[0]]
        if type(value) is Choice and not isinstance(form, OneOf):
            yield _Part(form, _Merged(value), path)
        elif isinstance(form, OneOf):
            yield from self._parts_of_options(form, value, path)
        elif value is not DEAD and not isinstance(form, Segment) and not self._accepts(form, value):
            raise StateError.at("An object is both changed and replaced by another, in a way that cannot be carried")
        elif isinstance(form, Record):
            parts = [DEAD] * len(form.parts) if value is DEAD else parts_of(value)[1]
            if value is not DEAD and form.parts and isinstance(form.parts[-1], Segment):
                parts[len(form.parts) - 1 :] = [parts[len(form.parts) - 1 :]]
            for k, pair in enumerate(zip(form.parts, parts, strict=True)):
                yield from self._parts(*pair, (*path, -1 if isinstance(pair[0], Segment) else k))
        else:
            yield _Part(form, value, path)

    def _parts_of_options(self, form: OneOf, value: Any, path: Path) -> Iterator[_Part]:
        given = {k: value.options[k] for k in value.allowed} if type(value) is Choice else {0: value}
        order = sorted(range(len(form.options)), key=lambda k: not isinstance(form.options[k], Const))
        positions = {
            k: next((j for j in order if self._accepts(form.options[j], x)), None)
            for k, x in given.items()
            if x is not DEAD
        }
        if None in positions.values():
            raise StateError.at("A value has options here that cannot be told apart after the loop or the branch")
        if len(set(positions.values())) < len(positions):
            yield _Part(form, _Merged(value), path)
            return
        yield _Part(form, (value, positions), path)
        held = {position: given[k] for k, position in positions.items()}
        for j, option in enumerate(form.options):
            yield from self._parts(option, held.get(j, DEAD), (*path, f"option {j}"))

    # Sizes.

    def measure(self, form: Form, value: Any, path: Path, *, is_step: bool = False) -> bool:
        """Notes the sizes in a value. Returns whether they lie outside the ranges that a step was recorded with."""
        found: list[tuple[Size, Extent]] = []
        is_wrong = False
        for part in self._parts(form, value, path):
            if part.value is DEAD:
                continue
            if type(part.value) is _Merged:
                for option in part.value.options().values():
                    is_wrong |= self.measure(part.form, option, part.path, is_step=is_step)
            elif isinstance(part.form, Dense):
                sizes = sizes_of(part.value) if None in part.form.shape else ()
                for dim, extent in enumerate(sizes):
                    if part.form.shape[dim] is None:
                        found.append((self._size((*part.path, dim)), extent))
                        found[-1][0].row_bytes = (
                            math.prod(n or 1 for n in part.form.shape) * part.form.dtype.itemsize or 1
                        )
            elif isinstance(part.form, Segment):
                for item in part.value if _has_sizes(part.form.item) else ():
                    item = rows.item_at(item, 0) if isinstance(item, Rows) else item
                    is_wrong |= self.measure(part.form.item, item, (*part.path, _ITEM), is_step=is_step)
                size = self._size(part.path, is_of_list=True)
                kinds = self.kinds(part.form.item, (*part.path, _ITEM))
                size.row_bytes = sum(math.prod(kind.shape) * kind.dtype.itemsize for kind in kinds) or 1
                found.append((size, count_of(part.value)))
        for size, extent in found:
            if is_step:
                is_wrong |= size.observe_step(extent)
            else:
                size.observe_start(extent)
        return is_wrong

    def kinds(self, form: Form, path: Path) -> list[LeafType]:
        found = []
        for part in self._parts(form, DEAD, path):
            if isinstance(part.form, Scalar):
                found.append(LeafType(part.form.dtype, is_number=True))
            elif isinstance(part.form, Dense):
                shape = tuple(
                    self._size((*part.path, dim)).capacity if n is None else n for dim, n in enumerate(part.form.shape)
                )
                found.append(LeafType(part.form.dtype, shape, False, part.form.device, part.form.layout))
                found += [_INTEGER] * part.form.shape.count(None)
            elif isinstance(part.form, Segment):
                capacity = self._size(part.path, is_of_list=True).capacity
                found += [
                    LeafType(x.dtype, (capacity, *x.shape), device=x.device)
                    for x in self.kinds(part.form.item, (*part.path, _ITEM))
                ]
                found.append(_INTEGER)
            else:
                found.append(_INTEGER)
        return found

    # From values to leaves.

    def filler(self, kind: LeafType) -> Any:
        if kind.is_number:
            return python_type(kind.dtype)(0)
        return self._recording.new_tensor(zeros(kind.shape, kind.dtype), device=kind.device)

    def leaves(self, form: Form, value: Any, path: Path) -> list[Any]:
        found: list[Any] = []
        for part in self._parts(form, value, path):
            if type(part.value) is _Merged:
                found += self._merged_leaves(part.form, part.value, part.path)
            elif isinstance(part.form, OneOf):
                found.append(_tag_of(*part.value))
            elif isinstance(part.form, Segment):
                found += self._segment(part.form, [] if part.value is DEAD else part.value, part.path)
            elif part.value is DEAD:
                found += map(self.filler, self.kinds(part.form, part.path))
            elif isinstance(part.form, Dense) and None in part.form.shape:
                sizes = [(dim, size) for dim, size in enumerate(sizes_of(part.value)) if part.form.shape[dim] is None]
                for dim, size in sizes:
                    self._size((*part.path, dim)).require_room(size)
                found.append(
                    self._recording.call(
                        padded, part.value, self.kinds(part.form, part.path)[0].shape, self.pads_with_zeros
                    )
                )
                found += [number_of(size) for _, size in sizes]
            else:
                found.append(part.value)
        return found

    def _merged_leaves(self, form: Form, value: _Merged, path: Path) -> list[Any]:
        def select(holds: Array, first: Any, second: Any, kind: LeafType) -> Any:
            if kind.is_number:
                return Number.holding(where(holds, as_number(first).array(), as_number(second).array()))
            with torch.enable_grad():
                return self._recording.call(torch.where, self._recording.new_tensor(holds), first, second)

        found: list[Any] = []
        for position, option in value.options().items():
            own, holds = self.leaves(form, option, path), value.choice.tag.array().eq(position)
            found = list(map(functools.partial(select, holds), own, found, self.kinds(form, path))) if found else own
        return found

    def forget_given_sizes(self) -> None:
        for size in self._sizes.values():
            size.given = None

    def _segment(self, form: Segment, items: list[Any], path: Path) -> list[Any]:
        kinds, count = self.kinds(form, path)[:-1], Extent.constant(0)
        self._size(path, is_of_list=True).require_room(count_of(items))
        buffers = [rows.unwritten(kind.shape, kind.dtype, kind.device) for kind in kinds]
        for is_run, group in itertools.groupby(items, lambda item: isinstance(item, Rows)):
            members = list(group)
            runs: list[Any] = members if is_run else [members]
            for run in runs:
                length = run.count if is_run else Extent.constant(len(run))
                if length.highest <= 0:
                    continue
                blocks = (self._blocks_of_rows if is_run else self._blocks_of_items)(form.item, run, (*path, _ITEM))
                if count == 0 and all(are_same(sizes_of(a), sizes_of(b)) for a, b in zip(blocks, buffers, strict=True)):
                    buffers = blocks
                else:
                    buffers = [rows.appended(*pair, count, length) for pair in zip(buffers, blocks, strict=True)]
                count += length
        return [*buffers, number_of(count)]

    def _item_leaves(self, form: Form, item: Any, path: Path) -> list[Any]:
        for part in self._parts(form, item, path):
            if isinstance(part.form, Dense) and part.value is not DEAD:
                rows.mark_listed(self._session, part.value)
        return self.leaves(form, item, path)

    def _blocks_of_items(self, form: Form, items: list[Any], path: Path) -> list[torch.Tensor]:
        columns = zip(*(self._item_leaves(form, item, path) for item in items), strict=True)

        def stack(column: Sequence[Any], kind: LeafType) -> torch.Tensor:
            with torch.enable_grad():
                return (
                    torch.tensor(list(column), dtype=kind.dtype, device=CPU)
                    if kind.is_number
                    else torch.stack(list(column))
                )

        return [self._recording.call(stack, *pair) for pair in zip(columns, self.kinds(form, path), strict=True)]

    def _blocks_of_rows(self, form: Form, run: Rows, path: Path) -> list[torch.Tensor]:
        kinds = self.kinds(form, path)
        if run.form == form and [tuple(x.shape[1:]) for x in run.buffers] == [kind.shape for kind in kinds]:
            return list(run.buffers)
        if run.count.highest == 1:
            return self._blocks_of_items(form, [rows.item_at(run, 0)], path)

        def convert(_: None, position: torch.Tensor) -> tuple[None, list[Any]]:
            item = rows.item_at(run, Number.item_of(self._recording.read(position)))
            with self._recording.running(user_code=False):
                return None, self._item_leaves(form, item, path)

        positions = self._recording.call(torch.arange, run.count.bound, device=CPU)
        return list(record_scan(self._recording, convert, None, positions, False)[1])

    # From leaves to values.

    def build(self, form: Form, leaves: Iterator[Any], path: Path, *, is_given: bool = False) -> Any:
        """Returns the recorded value. One that `is_given` is as a step starts."""
        if isinstance(form, Const):
            return form.value
        if isinstance(form, Scalar):
            number = as_number(next(leaves))
            return ResultNumber.holding(number.array()) if form.is_result else number
        if isinstance(form, Dense):
            return self._build_tensor(form, leaves, path, is_given)
        self._session.has_staged_values = True
        if isinstance(form, OneOf):
            if not form.options:
                return DEAD
            tag = as_number(next(leaves))
            return Choice(
                tag,
                [self.build(x, leaves, (*path, f"option {j}"), is_given=is_given) for j, x in enumerate(form.options)],
            )
        if isinstance(form, Segment):
            buffers = [next(leaves) for _ in self.kinds(form, path)[:-1]]
            for buffer in buffers:
                self._recording.cell_of(buffer).why_read_only = rows.LISTED
            count = self._extent(self._size(path, is_of_list=True), next(leaves), is_given)
            return Rows(
                form.item,
                buffers,
                count,
                functools.partial(self._build_item, form.item, (*path, _ITEM)),
                constants_in(form),
            )
        parts = [
            self.build(x, leaves, (*path, -1 if isinstance(x, Segment) else k), is_given=is_given)
            for k, x in enumerate(form.parts)
        ]
        made = rebuilt(form.model, form.keys, parts)
        for value in (
            (made, *form.originals) if form.originals or (_ITEM in path and not is_immutable(form.cls)) else ()
        ):
            self._session.watch(self._site, value)
        return made

    def _build_item(self, form: Form, path: Path, leaves: list[Any]) -> Any:
        with self._recording.running(user_code=False):
            return self.build(form, iter(leaves), path)

    def _extent(self, size: Size, leaf: Any, is_given: bool) -> Extent:
        value = as_number(leaf).array()
        return size.as_given(value) if is_given else size.as_final(value)

    def _build_tensor(self, form: Dense, leaves: Iterator[Any], path: Path, is_given: bool) -> torch.Tensor:
        tensor: torch.Tensor = next(leaves)
        cell = self._recording.cell_of(tensor)
        self._session.carried[id(tensor)] = tensor
        if form.is_listed and not cell.why_read_only:
            cell.why_read_only = rows.LISTED
            self._session.listed.append(cell)
        if None not in form.shape:
            return tensor
        cell.why_read_only = _RESIZED
        sizes = [
            None if n is not None else number_of(self._extent(self._size((*path, dim)), next(leaves), is_given))
            for dim, n in enumerate(form.shape)
        ]
        with torch.enable_grad():
            part: torch.Tensor = self._recording.call(lambda: tensor[tuple(map(slice, sizes))])
        return part


def as_number(leaf: Any) -> Number:
    if isinstance(leaf, Number):
        return leaf
    from_tensor = isinstance(leaf, torch.Tensor)
    return Number.item_of(current().read(leaf)) if from_tensor else as_recorded_number(leaf)


def count_of(items: Sequence[Any]) -> Extent:
    runs = [item.count for item in items if isinstance(item, Rows)]
    return sum(runs, Extent.constant(len(items) - len(runs)))


def _has_sizes(form: Form) -> bool:
    if isinstance(form, Record | OneOf):
        return any(map(_has_sizes, form.parts if isinstance(form, Record) else form.options))
    return isinstance(form, Segment) or (isinstance(form, Dense) and None in form.shape)


def _tag_of(value: Any, positions: dict[int, int]) -> Any:
    if len(positions) < 2:
        return next(iter(positions.values()), 0)
    if all(own == position for own, position in positions.items()):
        return value.tag
    own, tag = value.tag.array(), constant(0, torch.int64)
    for option, position in positions.items():
        tag = where(own.eq(option), position, tag)
    return Number.holding(tag)


def real_value(form: Form, leaves: Iterator[Any]) -> Any:
    """Returns the value that the program's results, as real tensors, stand for."""
    if isinstance(form, Const):
        return form.value
    if isinstance(form, Scalar):
        leaf = next(leaves)
        return leaf if form.is_result else leaf.item()
    if isinstance(form, Dense):
        tensor = next(leaves)
        sizes = [int(next(leaves)) if n is None else None for n in form.shape]
        return tensor[tuple(map(slice, sizes))].clone() if None in form.shape else tensor
    if isinstance(form, OneOf):
        if not form.options:
            return None
        tag = int(next(leaves))
        held = [list(itertools.islice(leaves, leaf_count(option))) for option in form.options]
        return real_value(form.options[tag], iter(held[tag]))
    if isinstance(form, Segment):
        buffers = list(itertools.islice(leaves, leaf_count(form.item)))
        count = int(next(leaves))
        if isinstance(form.item, Scalar) and not form.item.is_result:
            return buffers[0][:count].tolist()
        used = [buffer if count == len(buffer) else buffer[:count].clone() for buffer in buffers]
        # The results of unbind could not be written in place if they have a gradient.
        columns = [
            [x.clone() for x in rows_of.unbind()] if rows_of.requires_grad else rows_of.unbind() for rows_of in used
        ]
        return [real_value(form.item, (column[k] for column in columns)) for k in range(count)]
    parts = [real_value(part, leaves) for part in form.parts]
    if form.parts and isinstance(form.parts[-1], Segment):
        return [*parts[:-1], *parts[-1]]
    made = rebuilt(form.model, form.keys, parts)
    return made.function(*made.arguments) if form.cls is Text else made


def leaf_count(form: Form) -> int:
    if isinstance(form, Record | OneOf):
        parts = form.parts if isinstance(form, Record) else form.options
        return sum(map(leaf_count, parts)) + (isinstance(form, OneOf) and bool(parts))
    if isinstance(form, Segment):
        return leaf_count(form.item) + 1
    return 0 if isinstance(form, Const) else 1 + (form.shape.count(None) if isinstance(form, Dense) else 0)
