"""Finds what a loop's step changes in Python's state, by running it, and carries that."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_ext._base.errors import StateError
from torch_ext._staging.branches import changed_objects, without_absent_cache
from torch_ext._staging.carrying import Carrier, leaf_count
from torch_ext._staging.forms import Const, Dense, Form, Forms, Record, Segment, options_of
from torch_ext._staging.session import Session
from torch_ext._staging.slots import Slot, slots_in
from torch_ext._staging.values import DEAD
from torch_ext._state.snapshot import Changes, Snapshot
from torch_ext._tracing.number_rules import Span
from torch_ext._tracing.retrace import Retrace

_MAX_WIDENINGS = 24


class FirstStepDiffers(BaseException):
    """The step leaves a value of another type than it found. After one more step outside the loop, it may not."""

    def __init__(self, owner: object, what: str, steps: int) -> None:
        self.owner, self.what = owner, what
        self.steps = steps  # how many it is worth taking outside the loop


class LoopState:
    def __init__(self, session: Session, snapshot: Snapshot, site: object, steps: Span, *, is_plain: bool) -> None:
        self._session, self._recording, self._is_plain = session, session.recording, is_plain
        self.snapshot = snapshot
        self._outer = set(self._recording.scopes)
        self._forms = Forms(self._recording, self.snapshot, self._outer, by_identity=site in session.plan.by_identity)
        self._carrier = Carrier(session, self._forms, site, steps)
        self._slots: dict[Slot, Form] = {}
        self._widenings = 0
        # Given how many steps are worth it, whether the loop would take another outside.
        self.may_peel: Callable[[int], bool] = lambda _: False

    def _at_entry(self, slot: Slot) -> Any:
        return slot.value_in(self.snapshot, {})

    def initial(self) -> list[Any]:
        return [
            x
            for k, (slot, form) in enumerate(self._slots.items())
            for x in self._carrier.leaves(form, self._at_entry(slot), (k,))
        ]

    def names(self) -> list[str]:
        return [slot.name for slot, form in self._slots.items() for _ in range(leaf_count(form))]

    def _store(self, leaves: Sequence[Any], *, is_given: bool) -> None:
        remaining = iter(leaves)
        self._carrier.forget_given_sizes()
        for k, (slot, form) in enumerate(self._slots.items()):
            slot.store(self._carrier.build(form, remaining, (k,), is_given=is_given))

    def call(self, function: Callable[[], Any], given: Sequence[Any], *, is_step: bool) -> tuple[Any, list[Any] | None]:
        session, snapshot = self._session, self.snapshot
        with (
            self._recording.running(user_code=False),
            session.tentatively(),
            session.region(snapshot, is_loop=True, is_plain=self._is_plain),
        ):
            try:
                self._store(given, is_given=True)
                before = {} if is_step else snapshot.changes()
                result = function()
                session.check_copies()
            finally:
                changes = snapshot.take_changes()
            if not is_step:
                is_same = changes.keys() == before.keys() and not any(
                    x.changed_keys(before[x], after) for x, after in changes.items()
                )
                return result, [] if is_same else None
            return result, self._next_leaves(changes)

    def _next_leaves(self, changes: Changes) -> list[Any]:
        forms, carrier = self._forms, self._carrier
        slots = list(dict.fromkeys([*self._slots, *slots_in(self.snapshot, changes)]))
        forms.changed = changed_objects(self.snapshot, slots)
        values = [slot.value_in(self.snapshot, changes) for slot in slots]
        fresh = [slot for slot in slots if slot not in self._slots]
        before = self._slots | dict(zip(fresh, forms.describe_all(list(map(self._at_entry, fresh))), strict=True))
        after = dict(zip(slots, forms.describe_all(values), strict=True))
        for slot, value in zip(slots, values, strict=True):
            self._consider_peeling(slot, before[slot], after[slot])
            flags = (
                {x.requires_grad for x in (self._at_entry(slot), value) if isinstance(x, torch.Tensor)}
                if self._session.reads_gradient_flags
                else ()
            )
            if len(flags) > 1 and self.may_peel(2):
                raise FirstStepDiffers(self, slot.name, 2)
        widened = {slot: without_absent_cache(slot, forms.merge(before[slot], after[slot])) for slot in slots}
        wrong = [slot for slot in slots if widened[slot] != before[slot]]
        # A variable that no step reads, and that is carried by nothing, needs no second look.
        wrong = [slot for slot in wrong if not (self._at_entry(slot) is DEAD and isinstance(widened[slot], Const))]
        self._slots = widened
        for k, (slot, value) in enumerate(zip(slots, values, strict=True)):
            carrier.measure(widened[slot], self._at_entry(slot), (k,))
            if carrier.measure(widened[slot], value, (k,), is_step=True):
                wrong.append(slot)
        if wrong:
            self._widenings += 1
            forms.lets_sizes_vary |= self._widenings > 1 and not self._is_plain
            if self._widenings > _MAX_WIDENINGS + len(slots):
                raise StateError.at(f"The type or the size of {wrong[0].name} never settles over the steps of the loop")
            raise Retrace(self)
        return [
            x
            for k, (slot, value) in enumerate(zip(slots, values, strict=True))
            for x in carrier.leaves(widened[slot], value, (k,))
        ]

    def _consider_peeling(self, slot: Slot, before: Form, after: Form) -> None:
        steps = self._steps_worth_peeling(before, after)
        if steps and isinstance(slot.place.holder, collections.deque) and slot.place.holder.maxlen:
            steps = min(slot.place.holder.maxlen, 64)
        if steps and self.may_peel(steps):
            raise FirstStepDiffers(self, slot.name, steps)

    def _steps_worth_peeling(self, before: Form, after: Form) -> int:
        """Returns 0 unless the value starts with a type, or a shape, that the step does not leave it with."""
        forms = self._forms
        if before == after or not options_of(after) or len(options_of(before)) != 1:
            return 0
        key = forms.key_of(before)
        match = next(
            (x for x in options_of(after) if x == before or (key is not None and forms.key_of(x) == key)), None
        )
        if match is None:
            first, second = forms.opened_if_data(before), forms.opened_if_data(after)
            if not (isinstance(first, Dense) and isinstance(second, Dense) and len(first.shape) == len(second.shape)):
                return 2
            if first.dtype is not second.dtype:
                return 2
            # A tensor that keeps growing has a size that is data. One that shrinks soon stops.
            grows = all(a is None or b is None or a <= b for a, b in zip(first.shape, second.shape, strict=True))
            forms.lets_sizes_vary |= not self.may_peel(1 if grows else 16)
            return 1 if grows else 16
        first, second = forms.opened_if_data(before), forms.opened_if_data(match)
        if not (isinstance(first, Record) and isinstance(second, Record)) or len(first.parts) != len(second.parts):
            return 0
        if any(isinstance(part, Segment) for part in (*first.parts, *second.parts)):
            return 0
        return max(map(self._steps_worth_peeling, first.parts, second.parts), default=0)

    def finish(self, finals: Sequence[Any]) -> None:
        self._store(finals, is_given=False)
