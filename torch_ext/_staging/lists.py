"""Operations on lists that hold `Rows`, and on any list at a recorded position."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_ext._base.errors import DataDependenceError, IndexRangeError, OperandError
from torch_ext._control.loop_forms import record_scan
from torch_ext._dispatch.indexing import is_proven
from torch_ext._ir.array import check, require, where
from torch_ext._ir.dtypes import NUMBER_DTYPES, python_type
from torch_ext._ir.symbolic import surely_at_most, surely_less
from torch_ext._staging import rows
from torch_ext._staging.branches import branch
from torch_ext._staging.carrying import Carrier, as_number, count_of, padded
from torch_ext._staging.forms import NOTHING, Const, Dense, Form, Forms, OneOf, Scalar, Segment, number_dtype
from torch_ext._staging.session import session_now
from torch_ext._staging.values import Choice, Rows, Text, has_rows, number_of
from torch_ext._state.snapshot import Snapshot
from torch_ext._storage.cells import CPU
from torch_ext._tracing.dynamic_tensor import as_extent, sizes_of
from torch_ext._tracing.extent import Atom, Extent
from torch_ext._tracing.number import Number
from torch_ext._tracing.number_rules import Span
from torch_ext._tracing.slices import extent_of, key_of, slice_of

_MAX_SEPARATE_ITEMS = 16


def length_of(items: Sequence[Any]) -> Any:
    return number_of(count_of(items))


def is_data(item: Any) -> bool:
    """Returns whether an item can be copied into a table, as nothing depends on which object it is."""
    if isinstance(item, tuple):
        return all(map(is_data, item))
    if isinstance(item, torch.Tensor):
        return not (item.requires_grad and item.is_leaf)
    return item is None or number_dtype(item) is not None or isinstance(item, str | Rows | Choice | Text)


def as_rows(items: Sequence[Any]) -> Rows:
    """Returns all the items as one run."""
    if len(items) == 1 and type(items[0]) is Rows:
        return items[0]
    if not has_rows(items) and not all(map(is_data, items)):
        raise DataDependenceError.at(
            f"A list of {type(items[0]).__name__} objects is indexed by a value that only the running program knows"
        )
    session = session_now()
    with session.recording.running(user_code=False):
        forms = Forms(
            session.recording, Snapshot(()) if not has_rows(items) else session.snapshot, (), by_identity=True
        )
        described = forms.describe_all(items)
        item: Form = NOTHING
        for part in described:
            item = forms.merge(item, part.item if isinstance(part, Segment) else part)
        form = Segment(item)
        carrier = Carrier(session, forms, None)
        carrier.measure(form, list(items), ())
        made: Rows = carrier.build(form, iter(carrier.leaves(form, list(items), ())), ())
    return made.like(made.buffers, count_of(items))


def expanded(items: list[Any]) -> list[Any]:
    """Returns a list with an item for each row, which needs the number of those now."""
    found = []
    for item in items:
        if isinstance(item, Rows):
            found += [rows.item_at(item, k) for k in range(operator.index(number_of(item.count)))]
        else:
            found.append(item)
    return found


def _position(index: Any, count: Extent) -> Any:
    """Returns the index counted from the front, which the program checks to be in range."""
    index = index if type(index) is int else as_number(index)
    if isinstance(index, Number) and index.dtype.is_floating_point:
        raise TypeError("list indices must be integers or slices, not float")
    length = number_of(count)
    if type(index) is int or is_proven(index):
        lowest, highest = index.span[:2] if isinstance(index, Number) else (index, index)
        if surely_at_most(0, lowest) and surely_less(highest, count.lowest):
            return index
        if surely_at_most(-count.lowest, lowest) and surely_less(highest, 0):
            return index + length
    if type(index) is int and not -count.highest <= index < count.highest:
        raise IndexError("list index out of range")
    value, size = as_number(index).array().to(torch.int64), count.array()
    check((value >= -size) & (value < size), IndexRangeError, "list index {} out of range", detail=value)
    return Number.holding(where(value < 0, value + size, value), Span(0, count.highest - 1, True))


def _runs(items: Sequence[Any]) -> list[list[Any]]:
    """Returns each `Rows` alone, and the other items in groups."""
    runs: list[list[Any]] = []
    for item in items:
        if isinstance(item, Rows) or not runs or isinstance(runs[-1][0], Rows):
            runs.append([])
        runs[-1].append(item)
    return [run for run in runs if count_of(run).highest > 0]


def _item_among(runs: list[list[Any]], position: Any) -> Any:
    first, *rest = runs

    def in_first() -> Any:
        if isinstance(first[0], Rows):
            return rows.item_at(first[0], position)
        return (
            first[position if type(position) is int else 0]
            if type(position) is int or len(first) == 1
            else rows.item_at(as_rows(first), position)
        )

    if not rest:
        return in_first()
    length = length_of(first)
    return branch(position < length, in_first, lambda: _item_among(rest, position - length), None, [runs])


def item_of(items: Sequence[Any], index: Any) -> Any:
    if isinstance(index, slice):
        return _sliced(list(items), index)
    if type(index) is int:
        near = items[: index + 1] if index >= 0 else items[index:]
        if len(near) == (index + 1 if index >= 0 else -index) and not has_rows(list(near)):
            return items[index]
    count = count_of(items)
    if count.highest <= 0:
        raise IndexError("list index out of range")
    return _item_among(_runs(items), _position(index, count))


def item_in_range(items: Sequence[Any], position: Any) -> Any:
    return _item_among(_runs(items), position)


def _with_grad(function: Callable[[torch.Tensor], torch.Tensor], run: Rows, count: Extent) -> Rows:
    with torch.enable_grad():
        buffers = list(map(function, run.buffers))
    for buffer in buffers:
        session_now().recording.cell_of(buffer).why_read_only = rows.LISTED
    return run.like(buffers, count)


def _selected(run: Rows, first: Extent, count: Extent, step: int) -> Rows:
    if first == 0 and step == 1 and not any(buffer.requires_grad for buffer in run.buffers):
        return run.like(run.buffers, count)
    positions = torch.arange(max(count.bound, 1), device=CPU)
    chosen = (positions * step + number_of(first)).clamp(0, max(run.count.bound - 1, 0))

    def select(buffer: torch.Tensor) -> torch.Tensor:
        # The rows past the end must pass on no gradient, as later items are written over them.
        is_used = (positions < number_of(count)).view(-1, *[1] * (buffer.ndim - 1))
        return buffer[chosen].where(is_used, 0) if buffer.requires_grad else buffer[chosen]

    return _with_grad(select, run, count)


def _sliced(items: list[Any], part: slice) -> list[Any]:
    start, stop, step = part.start, part.stop, operator.index(1 if part.step is None else part.step)
    if start is None and stop is None and step in (1, -1):
        return [
            _selected(x, x.count - 1, x.count, -1) if step < 0 and isinstance(x, Rows) else x for x in items[::step]
        ]
    if step < 0:
        return expanded(items)[part]
    is_before_rows = type(start) is int and start >= 0 and not has_rows(items[:start])
    if is_before_rows and stop is None and step == 1:
        return items[start:]
    if start is None and type(stop) is int and step == 1 and not has_rows(items[:stop] if stop >= 0 else items[stop:]):
        return items[:stop]
    if count_of(items).highest <= 0:
        return []
    run = as_rows(items)
    bounds = [
        x if x is None else as_extent(x) if type(x) is int else extent_of(as_number(x).array()).with_source(None)
        for x in (start, stop)
    ]
    first, count = slice_of(run.count, bounds[0], bounds[1], step)
    return [_selected(run, first, count, step)]


def set_item(items: list[Any], index: Any, value: Any) -> None:
    if type(index) is int and not has_rows(items[: index + 1] if index >= 0 else items[index:]):
        items[index] = value
        return
    if isinstance(index, slice) or not is_data(value):
        items[:] = expanded(items)
        items[index] = value
        return
    position = _position(index, count_of(items))
    run, new = as_rows(items), as_rows([value])
    if new.form != run.form or [x.shape[1:] for x in new.buffers] != [x.shape[1:] for x in run.buffers]:
        both = as_rows([new, run])
        run, new = _selected(both, Extent.constant(1), run.count, 1), both
    sources = iter(new.buffers)

    def written(buffer: torch.Tensor) -> torch.Tensor:
        copy = buffer.clone()
        copy[position] = next(sources)[0]
        return copy

    items[:] = [_with_grad(written, run, run.count)]


def pop(items: list[Any], index: Any = -1) -> Any:
    if type(index) is int and not has_rows(items[: index + 1] if index >= 0 else items[index:]):
        return items.pop(index)
    if type(index) is not int or index not in (0, -1):
        items[:] = expanded(items)
        return items.pop(index)
    item, run = item_of(items, index), as_rows(items)
    count = run.count - 1
    items[:] = [_selected(run, Extent.constant(int(index == 0)), count, 1)]
    return item


def _mapped(run: Rows, function: Callable[[Any], torch.Tensor]) -> torch.Tensor:
    """Returns `function` of each item, stacked, by a loop."""

    def step(_: None, position: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, function(rows.item_at(run, as_number(position)))

    recording, positions = session_now().recording, torch.arange(max(run.count.bound, 1), device=CPU)
    with recording.running(user_code=False):
        stacked: torch.Tensor = record_scan(recording, step, None, positions, False)[1]
    return stacked[: number_of(run.count)]


def _stacked(run: list[Any]) -> torch.Tensor:
    if not isinstance(run[0], Rows):
        return torch.stack(run)
    if isinstance(form := run[0].form, OneOf) and len(form.options) == 2 and Const(None) in form.options:
        # As in a list that was made of None, and then filled.
        absent, (tags, *buffers) = form.options.index(Const(None)), run[0].buffers
        is_filled = session_now().recording.read((tags[: number_of(run[0].count)] != absent).all())
        require(is_filled, lambda _: TypeError("expected Tensor as an element of the list, but got NoneType"))
        return _stacked([Rows(form.options[1 - absent], buffers, run[0].count, run[0].make_item, ())])
    if isinstance(run[0].form, Const):
        item = run[0].form.value
        return item.expand(run[0].count.bound, *item.shape)[: number_of(run[0].count)]  # type: ignore[no-any-return]
    if not isinstance(run[0].form, Dense) or None in run[0].form.shape:
        raise DataDependenceError.at("The items of this list differ in type or shape from run to run")
    return run[0].buffers[0][: number_of(run[0].count)]


def _require_items(items: list[Any], what: str) -> None:
    count, cause = count_of(items), f"{what} expects a non-empty list of tensors"
    if count.highest <= 0:
        raise RuntimeError(cause)
    if count.lowest <= 0:
        check(count.array() > 0, OperandError, cause)


def rank_of_items(items: list[Any]) -> int:
    _require_items(items, "stack")
    return _stacked(_runs(items)[0][:1]).ndim - 1


def _joined(parts: list[torch.Tensor], dim: int) -> torch.Tensor:
    # `cat` would fill all the room that was reserved.
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0].clone(memory_format=torch.contiguous_format)


def stack(items: list[Any], dim: int = 0) -> torch.Tensor:
    _require_items(items, "stack")
    stacked = _joined(list(map(_stacked, _runs(items))), 0)
    return stacked if dim % stacked.ndim == 0 else stacked.movedim(0, dim).contiguous()


def _joined_ragged(run: Rows, dim: int) -> torch.Tensor:
    """Returns `cat` of items whose size along `dim`, and no other, is data."""
    padded, sizes = run.buffers[0].movedim(dim + 1, 1), run.buffers[1]
    is_item = torch.arange(sizes.size(0), device=CPU) < number_of(run.count)
    is_used = (torch.arange(padded.shape[1], device=CPU) < sizes.where(is_item, 0)[:, None]).flatten()
    return select_by_mask(padded.flatten(0, 1), is_used).movedim(0, dim)


def cat(items: list[Any], dim: int = 0) -> torch.Tensor:
    _require_items(items, "cat")
    parts = []
    for run in _runs(items):
        if not isinstance(run[0], Rows):
            parts += run
        elif isinstance(form := run[0].form, Dense) and [k for k, n in enumerate(form.shape) if n is None] == [
            dim % len(form.shape)
        ]:
            parts.append(_joined_ragged(run[0], dim % len(form.shape)))
        else:
            stacked = _stacked(run)
            along = dim % (stacked.ndim - 1)
            parts.append(stacked.movedim(along + 1, 1).flatten(0, 1).movedim(0, along))
    return _joined(parts, dim)


def tensor(items: list[Any], dtype: torch.dtype | None) -> torch.Tensor:
    """Returns `torch.tensor(items, dtype=dtype)`."""
    parts = []
    for run in _runs(items):
        if not isinstance(run[0], Rows):
            parts.append(torch.tensor(run, dtype=dtype))
        elif isinstance(form := run[0].form, Scalar) or (isinstance(form, Dense) and not form.shape):
            inferred = (
                torch.get_default_dtype() if isinstance(form, Scalar) and form.dtype.is_floating_point else form.dtype
            )
            parts.append(run[0].buffers[0].detach()[: number_of(run[0].count)].to(dtype or inferred))
        elif isinstance(form, OneOf):
            raise DataDependenceError.at("The items of this list differ in type from run to run")
        else:
            parts.append(_mapped(run[0], lambda item: torch.tensor(item, dtype=dtype)))
    return torch.cat(parts) if parts else torch.tensor([], dtype=dtype)


def select_by_mask(source: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Returns `source[mask]` for a vector of bools that only the program knows."""
    return source[positions_in(mask)]


def select_by_varying_mask(source: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Returns `source[mask]` for a vector of bools whose length is data too."""
    (length,), (rows_of_source, *rest) = sizes_of(mask), sizes_of(source)
    if any(size.known is None for size in rest):
        raise DataDependenceError.at("A mask selects the rows of a tensor whose other sizes vary too")
    check(length.array().eq(rows_of_source.array()), IndexRangeError, "The mask is not as long as the tensor")
    most = min(length.bound, rows_of_source.bound)
    return select_by_mask(padded(source, [most, *(size.bound for size in rest)]), padded(mask, [most]))


def positions_in(mask: torch.Tensor) -> torch.Tensor:
    recording = session_now().recording
    count = recording.read(mask.sum())
    value = recording.read(mask)
    size = Extent.of(Atom(("true in", key_of(value.value)), lambda: count, 0, value.size))
    return torch.nonzero_static(mask, size=value.size, fill_value=0)[:, 0][: number_of(size)]


def from_tensor(source: torch.Tensor) -> Any:
    """Returns `source.tolist()`."""
    if source.ndim == 0:
        return source.item()
    count = sizes_of(source)[0]
    if count.known is not None and (surely_at_most(count.known, _MAX_SEPARATE_ITEMS) or source.ndim > 1):
        return [from_tensor(source[k]) for k in range(count.known)]
    if source.ndim > 1:
        raise DataDependenceError.at(
            "tolist() needs the number of rows of a matrix, which is known only when the compiled code runs"
        )
    dtype = NUMBER_DTYPES[python_type(source.dtype)]
    session_now().has_staged_values = True
    buffer = padded(source.detach().to(dtype), [max(count.bound, 1)])
    return [Rows(Scalar(dtype), [buffer], count, lambda leaves: as_number(leaves[0]), ())]
