"""Hands buffers to the search."""

import dataclasses
import math
import numbers
import reprlib
import time
from collections.abc import Callable, Hashable, Iterable, Sequence

from torch_ext import _C
from torch_ext._base.errors import ArgumentError
from torch_ext._planner.buffer import LARGEST, Buffer, whole_number
from torch_ext._planner.errors import FieldError, PlanError

# The last few bytes to the optimum are worth less waiting than a capacity that must be met.
SECONDS_TO_MINIMISE = 5.0
SECONDS_TO_FIT = 30.0

# Told the best height so far, if there is one, and the lower bound.
Progress = Callable[[int | None, int], None]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The lowest plan that was found. Its offsets are valid whatever the status.

    Attributes:
        offsets: by id.
        height: the largest offset plus size.
        lower_bound: the most bytes live at once.
        status: "optimal" if no plan is lower, "fits" if it is within the capacity but may not be the lowest,
            "infeasible" if no plan is within the capacity, and "timeout" if time ran out first.
    """

    # Older pickles name this module, so the class must stay importable from here.
    __module__ = "torch_ext.planner"

    offsets: dict[Hashable, int] = dataclasses.field(repr=False)
    height: int
    lower_bound: int
    status: str


def plan(buffers: Iterable[Buffer], capacity: int | None = None, time_limit: float | None = None) -> Plan:
    """Gives each buffer an offset, so that no two hold the same byte at the same time.

    Args:
        capacity: stop at the first plan that is within this many bytes. None looks for the lowest plan.
        time_limit: in seconds. None means 30 with a capacity, and 5 without. 0 gives one greedy plan.
    """
    if not isinstance(buffers, Iterable) or isinstance(buffers, str | bytes):
        raise ArgumentError.at(f"plan takes buffers, but received a {type(buffers).__name__}", "read_csv reads a file.")
    listed = list(buffers)
    for buffer in listed:
        if not isinstance(buffer, Buffer):
            raise ArgumentError.at(f"plan takes tx.planner.Buffer objects, but received a {type(buffer).__name__}")
    try:
        capacity = None if capacity is None else whole_number("capacity", capacity, 0)
    except FieldError as error:
        raise ArgumentError.at(f"capacity {error.complaint}") from None
    if time_limit is not None:
        if isinstance(time_limit, bool) or not isinstance(time_limit, numbers.Real) or not time_limit >= 0:
            raise ArgumentError.at(f"time_limit must be 0 or more seconds, but is {reprlib.repr(time_limit)}")
        time_limit = float(time_limit) if time_limit < LARGEST else math.inf
    try:
        return search(listed, capacity, time_limit)
    except PlanError as error:
        raise PlanError.at(str(error)) from None


def seconds_allowed(capacity: int | None, time_limit: float | None) -> float:
    if time_limit is not None:
        return time_limit
    return SECONDS_TO_MINIMISE if capacity is None else SECONDS_TO_FIT


def search(
    buffers: Sequence[Buffer],
    capacity: int | None,
    time_limit: float | None,
    progress: Progress | None = None,
    steps: int | None = None,
) -> Plan:
    """Plans arguments that have been checked. Unlike those of `plan`, its errors name no line of Python."""
    start = time.monotonic()
    ids: set[Hashable] = set()
    for buffer in buffers:
        if buffer.id in ids:
            raise PlanError(f"Two buffers have the id {reprlib.repr(buffer.id)}")
        ids.add(buffer.id)
    _refuse_colliding_pins([buffer for buffer in buffers if buffer.offset is not None])
    requests = [_request(buffer) for buffer in buffers]
    # Checking the plan and handing it back takes up to twice as long as handing the buffers over did.
    seconds = max(0.0, seconds_allowed(capacity, time_limit) - 3 * (time.monotonic() - start))
    try:
        packing = _C.planner.pack(requests, capacity, steps, seconds, progress)
    except _C.RuleError as error:
        raise PlanError(f"The buffers' offsets overflow 64 bits: {error}") from None
    offsets = {buffer.id: offset for buffer, offset in zip(buffers, packing.offsets, strict=True)}
    return Plan(offsets, packing.height, packing.lower_bound, packing.status.name)


def _request(buffer: Buffer) -> _C.planner.Request:
    gaps = [(*gap, 0, 0)[:4] for gap in buffer.gaps]
    return _C.planner.Request(
        buffer.lower, buffer.upper, buffer.size, buffer.alignment, buffer.offset, buffer._hint, gaps
    )


def _refuse_colliding_pins(pinned: Sequence[Buffer]) -> None:
    collision = _C.planner.find_collision([*map(_request, pinned)], [buffer.offset or 0 for buffer in pinned])
    if collision is not None:
        first, second = (pinned[k] for k in sorted(collision))
        raise PlanError(
            f"Buffers {reprlib.repr(first.id)} and {reprlib.repr(second.id)} are pinned at {first.offset} and "
            f"{second.offset}, where they overlap while both are live"
        )
