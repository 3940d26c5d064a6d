"""What a `for` loop can be rolled over: anything with a length, and an item at each position."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext._base.errors import DataDependenceError, OperandError
from torch_ext._dispatch.indexing import is_proven, pick
from torch_ext._ir.array import check, require
from torch_ext._ir.symbolic import larger, smaller, surely_at_most, surely_less
from torch_ext._staging import lists, rows
from torch_ext._staging.carrying import as_number
from torch_ext._staging.forms import number_dtype
from torch_ext._staging.session import session_now
from torch_ext._staging.values import has_rows, number_of, require_keys
from torch_ext._state.snapshot import Holder
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.number import Number
from torch_ext._tracing.number_rules import Span
from torch_ext._tracing.size_number import SizeNumber, number_for

SHORT = 8  # steps. A loop of no more is unrolled.
LONG = 100  # steps. A loop of more that is unrolled gets a warning.
ENDLESS = 1 << 62


class Steps(NamedTuple):
    count: Any  # an int, or a recorded one that is not negative
    item: Callable[[Any], Any]  # at a position that is known to be in range
    held: Sequence[Any] = ()  # the lists that it reads, which must not change meanwhile


def is_fixed(count: Any) -> bool:
    """Returns whether it is an int or a symbolic size, which no data decides."""
    return type(count) in (int, SizeNumber)


def span_of(number: Any) -> Span:
    """Returns a proven range of a count."""
    if type(number) is int:
        return Span(number, number, True)
    return (
        Span(larger(number.span.lowest, 0), smaller(number.span.highest, ENDLESS), True)
        if is_proven(number)
        else Span(0, ENDLESS, True)
    )


def _least(first: Any, second: Any) -> Any:
    is_less = first <= second
    if type(is_less) is bool:
        return first if is_less else second
    a, b = span_of(first), span_of(second)
    span = Span(smaller(a.lowest, b.lowest), smaller(a.highest, b.highest), True)
    return Number.holding(as_number(first).array().min(as_number(second).array()), span)


class StagedRange(Holder):
    """A `range` with a recorded bound."""

    def __init__(self, start: Any, stop: Any, step: Any) -> None:
        self.start, self.stop, self.step = start, stop, step

    def held(self) -> Iterable[Any]:
        return ()

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.stop, self.step))

    def __len__(self) -> int:
        return len(range(self.start, self.stop, self.step))

    def steps(self) -> Steps:
        start, stop, step = self.start, self.stop, self.step
        if type(step) is int and abs(step) == 1:
            count = stop - start if step > 0 else start - stop
        else:
            count = -((start - stop) // step)
        if is_fixed(count):
            count = max(count, 0)
        elif not (is_proven(count) and surely_at_most(0, count.span.lowest)):
            count = Number.holding(count.array().max(0), span_of(count))

        def item(position: Any) -> Any:
            offset = position if type(step) is int and step == 1 else position * step
            if isinstance(start, Number) and not start.span.is_proven:
                # It lies between the bounds, so it needs no check for overflow.
                return Number.holding(
                    start.array() + as_number(offset).array(),
                    Span(start.span.lowest if type(step) is int and step > 0 else -math.inf, math.inf),
                )
            value = offset if type(start) is int and start == 0 else start + offset
            if (
                type(step) is int
                and is_proven(value)
                and not is_fixed(value)
                and (type(stop) is int or is_proven(stop))
            ):
                ends = stop.span[:2] if isinstance(stop, Number) else (stop, stop)
                lowest, highest = value.span[:2]
                span = (
                    Span(lowest, smaller(highest, ends[1] - 1), True)
                    if step > 0
                    else Span(larger(lowest, ends[0] + 1), highest, True)
                )
                value = value if surely_less(span.highest, span.lowest) else Number.holding(value.array(), span)
            return value

        return Steps(count, item)


class LazyIterator(Holder):
    """What `zip`, `enumerate` or `reversed` gives for something that a loop can be rolled over."""

    def __init__(self, steps: Steps, make: Callable[[], Iterator[Any]]) -> None:
        self.steps, self._make = steps, make
        self.state: list[Any] = []  # empty until it is used: then the real iterator, or None if a loop has taken it

    def held(self) -> Iterable[Any]:
        return self.state, *self.steps.held

    def __iter__(self) -> "LazyIterator":
        return self

    def __next__(self) -> Any:
        if not self.state:
            self.state.append(self._make())
        if self.state[0] is None:
            raise DataDependenceError.at("An iterator is used again after a compiled loop over it")
        return next(self.state[0])


def rows_of(tensor: DynamicTensor) -> Any:
    """Returns `len(tensor)`. Outside plain loops, `x[i : i + k]` has k rows for Python, and the program checks that."""
    size = tensor.sizes[0]
    if size.is_usual and not any(region.is_plain and region.is_loop for region in session_now().regions):
        return len(tensor)
    return number_of(size)


def _of_tensor(tensor: torch.Tensor) -> Steps:
    if isinstance(tensor, DynamicTensor):
        return Steps(rows_of(tensor), tensor.__getitem__)
    return Steps(
        number_for(tensor.size(0)), lambda k: pick(tensor, 0, k.array()) if isinstance(k, Number) else tensor[k]
    )


def _of_sequence(items: Sequence[Any]) -> Steps | None:
    if has_rows(items):
        frozen = list(items)
        return Steps(lists.length_of(frozen), lambda k: lists.item_in_range(frozen, k), [items])
    # A table of tensors is a copy, which is worth it only for many.
    are_numbers = all(number_dtype(x) is not None or (type(x) is tuple and all(map(number_dtype, x))) for x in items)
    if len(items) <= (SHORT if are_numbers else LONG) or not all(map(lists.is_data, items)):
        return None
    frozen = list(items)

    def item(position: Any) -> Any:
        if type(position) is int:
            return frozen[position]
        # Made inside the loop, from which the compiler hoists it, so that a loop that is unrolled makes none.
        return rows.item_at(lists.as_rows(frozen), position)

    return Steps(len(frozen), item, [items])


def steps_of(iterable: Any) -> Steps | None:
    """Returns None for what only Python can iterate over. It uses up nothing."""
    cls = type(iterable)
    if cls is range:
        is_small = max(abs(iterable.start), abs(iterable.stop)) < ENDLESS
        return (
            Steps(len(iterable), StagedRange(iterable.start, iterable.stop, iterable.step).steps().item)
            if is_small
            else None
        )
    if cls is StagedRange:
        return iterable.steps()  # type: ignore[no-any-return]
    if cls is LazyIterator:
        return None if iterable.state else iterable.steps
    if isinstance(iterable, torch.Tensor):
        return _of_tensor(iterable) if iterable.ndim and iterable.layout is torch.strided else None
    if cls in (list, tuple):
        return _of_sequence(iterable)
    return iterable.steps() if isinstance(iterable, Wrapper) else None


class Wrapper(Holder):
    """Something of ours around an iterable."""

    def steps(self) -> Steps | None:
        raise NotImplementedError


def is_short(steps: Steps) -> bool:
    return type(steps.count) is int and steps.count <= SHORT


def take(iterable: Any) -> None:
    """Marks an iterator as used up by a loop."""
    if type(iterable) is LazyIterator:
        iterable.state.append(None)


def in_python(iterable: Any) -> Any:
    """Returns what Python can iterate over in its place."""
    require_keys(iterable)
    return lists.expanded(iterable) if has_rows(iterable) else iterable


def _lazily(steps: Steps | None, sources: Sequence[Any], make: Callable[..., Iterator[Any]]) -> Iterator[Any]:
    def real() -> Iterator[Any]:
        return make(*(lists.expanded(x) if has_rows(x) else x for x in sources))

    if (
        steps is None
        or (type(steps.count) is int and steps.count < 2)
        or any(type(x) is LazyIterator and x.state for x in sources)
    ):
        return real()
    return LazyIterator(steps, real)


def staged_range(*bounds: Any) -> Any:
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if any(isinstance(x, Number) and x.dtype.is_floating_point for x in bounds):
        raise TypeError("'float' object cannot be interpreted as an integer")
    if isinstance(step, Number):
        check(step.array().ne(0), OperandError, "range() arg 3 must not be zero")
    elif step == 0:
        raise ValueError("range() arg 3 must not be zero")
    return StagedRange(*(+x if isinstance(x, Number) and x.dtype is torch.bool else x for x in (start, stop, step)))


def item_of_range(source: Any, index: Any) -> Any:
    steps = steps_of(source)
    if isinstance(index, slice) or steps is None:
        return range(source.start, source.stop, source.step)[index]
    require(
        as_number((index >= -steps.count) & (index < steps.count)).array(),
        lambda _: IndexError("range object index out of range"),
    )
    return steps.item(index % steps.count)


def enumerated(iterable: Any, start: Any = 0) -> Iterator[Any]:
    inner = steps_of(iterable)
    steps = inner and inner._replace(
        item=lambda k: (k if type(start) is int and not start else k + start, inner.item(k))
    )
    return _lazily(steps, [iterable], lambda items: enumerate(items, start))


def zipped(*iterables: Any, strict: bool = False) -> Iterator[Any]:
    found = list(map(steps_of, iterables))
    parts, steps = list(filter(None, found)), None
    lazy = [id(x) for x in iterables if type(x) is LazyIterator]
    if parts and len(parts) == len(found) and len(set(lazy)) == len(lazy):
        count = parts[0].count
        for part in parts[1:]:
            if strict and type(is_equal := count == part.count) is not bool:
                require(is_equal.array(), lambda _: ValueError("zip() arguments have different lengths"))
            elif strict and not is_equal:
                return _lazily(None, iterables, lambda *items: zip(*items, strict=True))
            count = _least(count, part.count)
        steps = Steps(count, lambda k: tuple(part.item(k) for part in parts), [x for part in parts for x in part.held])
    return _lazily(steps, iterables, lambda *items: zip(*items, strict=strict))


def in_reverse(iterable: Any) -> Any:
    is_flipped = isinstance(iterable, torch.Tensor) and not isinstance(iterable, DynamicTensor)  # into a new tensor
    inner = None if is_flipped or type(iterable) is LazyIterator else steps_of(iterable)
    if inner is None:
        return reversed(iterable)

    def item(position: Any) -> Any:
        value = inner.count - 1 - position
        return inner.item(
            Number.holding(value.array(), Span(0, span_of(inner.count).highest - 1, True))
            if not is_fixed(value)
            else value
        )

    return _lazily(
        inner._replace(item=item),
        [iterable],
        lambda items: iter(reversed(list(items) if type(items) is StagedRange else items)),
    )


def counted(start: Any = 0, step: Any = 1) -> Iterator[Any]:
    steps = Steps(ENDLESS, lambda k: start + k * step) if type(start) is type(step) is int else None
    return _lazily(steps, [], lambda: itertools.count(start, step))


def product(iterables: Sequence[Any]) -> Iterator[Any]:
    parts, steps = list(filter(None, map(steps_of, iterables))), None
    if len(parts) == len(iterables) and all(is_fixed(part.count) for part in parts):
        counts = [part.count for part in parts]

        def item(position: Any) -> tuple[Any, ...]:
            return tuple(part.item(position // math.prod(counts[k + 1 :]) % counts[k]) for k, part in enumerate(parts))

        steps = Steps(math.prod(counts), item, [x for part in parts for x in part.held])
    return _lazily(steps, iterables, itertools.product)


def pairs(iterable: Any) -> Iterator[Any]:
    inner = steps_of(iterable)
    if inner is None or not is_fixed(inner.count):
        return _lazily(None, [iterable], itertools.pairwise)
    steps = inner._replace(count=max(inner.count - 1, 0), item=lambda k: (inner.item(k), inner.item(k + 1)))
    return _lazily(steps, [iterable], itertools.pairwise)
