"""The range of a size that differs between paths: the length of a list, or one dimension of a tensor."""

import math
from typing import Any

from torch_ext._base.errors import LimitError
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, check
from torch_ext._ir.symbolic import are_same, larger, smaller, surely_at_most
from torch_ext._staging.session import Session
from torch_ext._staging.values import bounded
from torch_ext._tracing.extent import Extent
from torch_ext._tracing.number_rules import Span

# What is reserved at first for something that grows without a useful bound. Only what is written is ever touched.
_FIRST_BYTES = 16 << 20
_FIRST_ROWS = range(16, 1 << 16)
# A tensor that grows is copied whole at each step.
_FIRST_LENGTHS = range(16, 1 << 11)
GROWTH = 8


class CapacityExceededError(LimitError):
    """More has been appended than was reserved. The call is made again, with `GROWTH` times as much."""


class Size:
    """In a loop of `steps` steps, a size is either within `start`, or has changed by `change` at each step."""

    def __init__(self, session: Session, steps: Span | None, *, is_of_list: bool) -> None:
        self._session, self._steps, self._is_of_list = session, steps, is_of_list
        self.start: Span | None = None
        self.change = Span(0, 0)
        self.row_bytes = 8
        self.given: Extent | None = None  # as the step that is being recorded starts
        self._is_seeded = steps is None
        self._corrections = 0

    def observe_start(self, size: Extent) -> None:
        ends = [size.lowest, size.highest, *(self.start[:2] if self.start else ())]
        self.start = Span(larger(smaller(*ends), 0), larger(*ends))

    def observe_step(self, size: Extent) -> bool:
        """Takes the size at the end of a step. Returns whether the step was recorded with a wrong range."""
        given = self.given
        if self._steps is None or self.start is None:
            before = self.start
            self.observe_start(size)
            return not are_same(self.start, before)
        if given is None:
            if not self._is_seeded:
                grown = larger(size.highest - self.start.highest, 0)
                self.change, self._is_seeded = (
                    Span(smaller(larger(size.lowest - self.start.lowest, 0), grown), grown),
                    True,
                )
            return True
        self._is_seeded, change = True, size - given
        if given.atoms.isdisjoint(change.atoms):
            if surely_at_most(self.change.lowest, change.lowest) and surely_at_most(
                change.highest, self.change.highest
            ):
                return False
            self.change = Span(smaller(self.change.lowest, change.lowest), larger(self.change.highest, change.highest))
            return True
        # The step does not add to the size that it was given.
        is_within = surely_at_most(self.start.lowest, larger(size.lowest, 0)) and surely_at_most(
            size.highest, self.start.highest
        )
        if is_within and are_same(self.change, Span(0, 0)):
            return False
        self._corrections += 1
        self.change, self.start = Span(0, 0), Span(0, larger(self.start.highest, size.highest))
        if self._corrections > 2:
            self.start = Span(0, math.inf)
        return True

    def _range_after(self, steps: Span) -> Span:
        start, change = self.start or Span(0, 0), self.change
        lowest = change.lowest * (steps.lowest if change.lowest > 0 else steps.highest) if change.lowest else 0
        highest = change.highest * (steps.highest if change.highest > 0 else steps.lowest) if change.highest else 0
        return Span(larger(start.lowest + lowest, 0), start.highest + highest)

    @property
    def most(self) -> Any:
        """Returns the largest size that there is room for."""
        steps = self._steps or Span(0, 0)
        final, ever = self._range_after(steps), self._range_after(Span(0, steps.highest))
        allowed = _FIRST_ROWS if self._is_of_list else _FIRST_LENGTHS
        budget = (
            smaller(larger(_FIRST_BYTES // symbolic.estimate(self.row_bytes), allowed.start), allowed.stop)
            * self._session.plan.capacity_scale
        )
        is_certain = are_same(final.lowest, final.highest) or self._steps is None or self._session.plan.is_exported
        if (is_certain and ever.highest < math.inf) or ever.highest <= 4 * budget:
            return math.trunc(ever.highest)
        return math.trunc(larger(budget, self.start.highest if self.start and self.start.highest < math.inf else 0))

    @property
    def capacity(self) -> Any:
        final = self._range_after(self._steps or Span(0, 0))
        is_fixed = are_same((final.lowest, self.change.lowest), (final.highest, self.change.highest))
        return larger(self.most + (self._is_of_list and not is_fixed), 1)

    def require_room(self, size: Extent) -> None:
        if not surely_at_most(size.highest, self.most):
            self._session.may_overflow = True
            if self._session.plan.is_exported:
                self._session.warn(
                    f"An exported program has room for only {self.most:,} of the items that this loop appends"
                )
            cause = f"A list or a tensor has grown past the {self.most:,} items that were reserved for it"
            check(size.array() <= self.most, CapacityExceededError, cause)

    def as_given(self, value: Array) -> Extent:
        """Returns the size at the start of a step."""
        steps = self._steps
        span = self._range_after(Span(0, larger(steps.highest - 1, 0)) if steps else Span(0, 0))
        highest = smaller(span.highest, self.most)
        # Even one that is known must be a symbol, to show what the step adds to it.
        self.given = bounded(value, smaller(span.lowest, highest - 1), highest) if steps else None
        return self.given or bounded(value, span.lowest, highest)

    def as_final(self, value: Array) -> Extent:
        span = self._range_after(self._steps or Span(0, 0))
        return bounded(value, smaller(span.lowest, self.most), smaller(span.highest, self.most))
