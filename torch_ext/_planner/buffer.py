"""A buffer to be placed, and the rules for its fields."""

import dataclasses
import itertools
import operator
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from torch_ext._planner.errors import FieldError, PlanError

LARGEST = 2**63 - 1

Gap = tuple[int, ...]


@dataclasses.dataclass(frozen=True, slots=True, init=False)
class Buffer:
    """`size` bytes that are live over the times `[lower, upper)`.

    Args:
        id: its key in a plan's offsets.
        alignment: its offset is a multiple of this.
        offset: pins it there. None lets the planner choose.
        gaps: each is `(lower, upper)`, when none of it is live, or `(lower, upper, a, b)`, when only its bytes
            `[a, b)` are.
    """

    __module__ = "torch_ext.planner"

    id: Hashable
    lower: int
    upper: int
    size: int
    alignment: int
    offset: int | None
    gaps: tuple[Gap, ...]
    # An offset to try first, from a CSV's `hint` column.
    _hint: int | None = dataclasses.field(init=False, repr=False, compare=False)

    # A generated one would be taken for the user's line in an error.
    def __init__(
        self,
        id: Hashable,
        lower: int,
        upper: int,
        size: int,
        alignment: int = 1,
        offset: int | None = None,
        gaps: Iterable[Sequence[Any]] = (),
    ) -> None:
        put = object.__setattr__
        try:
            put(self, "id", id)
            put(self, "lower", whole_number("lower", lower))
            put(self, "upper", whole_number("upper", upper))
            put(self, "size", whole_number("size", size, 0))
            put(self, "alignment", whole_number("alignment", alignment, 1))
            put(self, "offset", None if offset is None else whole_number("offset", offset, 0))
            put(self, "gaps", _sorted_gaps(gaps))
            put(self, "_hint", None)
            _check(self)
        except FieldError as error:
            raise PlanError.at(f"Buffer {reprlib.repr(id)}: {error.field} {error.complaint}") from error


def set_hint(buffer: Buffer, hint: int | None) -> None:
    object.__setattr__(buffer, "_hint", hint)


def live_stretches(buffer: Buffer) -> Iterator[tuple[int, int, int, int]]:
    """Returns tuples `(lower, upper, a, b)`: the bytes `[a, b)` are live over those times."""
    time = buffer.lower
    for lower, upper, *window in (*buffer.gaps, (buffer.upper, buffer.upper)):
        if time < lower:
            yield time, lower, 0, buffer.size
        if window:
            yield lower, upper, window[0], window[1]
        time = upper


def whole_number(field: str, value: Any, least: int = -LARGEST) -> int:
    """Returns the value as a plain int that fits 64 bits."""
    if type(value) is not int:
        try:
            value = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
        except TypeError:
            raise FieldError(field, f"must be an int, but is {reprlib.repr(value)}") from None
    if abs(value) > LARGEST:
        raise FieldError(field, "does not fit 64 bits")
    if value < least:
        raise FieldError(field, f"must be at least {least}, but is {value}")
    return int(value)


def _check(buffer: Buffer) -> None:
    try:
        hash(buffer.id)
    except TypeError:
        raise FieldError("id", "must be hashable, as a string or an int is") from None
    if buffer.lower > buffer.upper:
        raise FieldError("upper", f"ends the lifetime [{buffer.lower}, {buffer.upper}) before it starts")
    if buffer.offset is not None:
        if buffer.offset % buffer.alignment:
            raise FieldError(
                "offset", f"must be a multiple of the alignment {buffer.alignment}, but is {buffer.offset}"
            )
        if buffer.offset + buffer.size > LARGEST:
            raise FieldError("offset", "plus size does not fit 64 bits")
    for lower, upper, *window in buffer.gaps:
        if not buffer.lower <= lower <= upper <= buffer.upper:
            lifetime = f"[{buffer.lower}, {buffer.upper})"
            raise FieldError("gaps", f"has [{lower}, {upper}), which is no part of the lifetime {lifetime}")
        if window and not 0 <= window[0] <= window[1] <= buffer.size:
            raise FieldError(
                "gaps", f"has the bytes [{window[0]}, {window[1]}), which are no part of its {buffer.size}"
            )
    for first, second in itertools.pairwise(buffer.gaps):
        if second[0] < first[1]:
            raise FieldError("gaps", f"has [{first[0]}, {first[1]}) and [{second[0]}, {second[1]}), which overlap")


def _sorted_gaps(gaps: object) -> tuple[Gap, ...]:
    if not isinstance(gaps, Iterable):
        raise FieldError("gaps", f"must be a sequence, but is {reprlib.repr(gaps)}")
    return tuple(sorted(map(_flat_gap, gaps)))


def _flat_gap(gap: object) -> Gap:
    match gap:
        case (lower, upper) | (lower, upper, None):
            numbers = [lower, upper]
        case (lower, upper, bottom, top) | (lower, upper, (bottom, top)):
            numbers = [lower, upper, bottom, top]
        case _:
            raise FieldError("gaps", f"must hold (lower, upper) or (lower, upper, a, b), but holds {reprlib.repr(gap)}")
    return tuple(whole_number("gaps", number) for number in numbers)
