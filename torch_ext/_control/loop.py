"""Records a loop as one `while` node.

A loop's signature is declared before its body is recorded: the counters, the carry, then the outer tensors that
the body writes. If the recording shows the declaration to be wrong, because a number turns into a tensor or
another tensor is written, the declaration is corrected and the body is recorded again.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._control import leaves
from torch_ext._control.carry_aliases import CarriedTensor, refuse_visible_aliases, written_lineages
from torch_ext._control.leaves import LeafType
from torch_ext._control.python_state import StateWatch
from torch_ext._errors import StateError, user_line
from torch_ext._record import gradients
from torch_ext._record.array import Array, constant, literal, where, zeros
from torch_ext._record.memory import Cell, Scope, View
from torch_ext._record.number import Number
from torch_ext._record.recording import Recording
from torch_ext._record.strides import strides_after

# Each correction is one step along a chain of carries. Only a body that meets new tensors every time needs more.
_SPARE_ATTEMPTS = 8


class Appender:
    """Lets a body add carries while it is recorded, for values whose types it learns only then."""

    def __init__(self, recording: Recording) -> None:
        self._builder = recording.builder
        self._depth = recording.builder.depth
        self.arguments: list[Array] = []
        self.initial: list[Callable[[], Array]] = []  # called outside the loop
        self.next: list[Array] = []

    def add(
        self, like: tuple[int, Sequence[int]], initial: Callable[[], Array], update: Callable[[Array], Array]
    ) -> None:
        self.arguments.append(Array.of(self._builder.argument(like, self._depth)))
        self.initial.append(initial)
        self.next.append(update(self.arguments[-1]))


class LoopSpec(NamedTuple):
    name: str
    watched: list[tuple[str, Any]]  # the user's functions
    counters: list[Array]  # carries of the loop's own, which the user does not see
    cond: Callable[[list[Array], Any], Array]  # counters, carry
    body: Callable[[list[Array], Any, Appender], tuple[list[Array], Any]]
    has_outputs: bool = False  # results other than the carry
    index_name: str = "i"

    @property
    def counter_names(self) -> list[str]:
        return [self.index_name] * len(self.counters)


class CondWritesError(Exception):
    """A cond region can only read."""


@dataclasses.dataclass(eq=False)
class _Slot:
    path: str
    initial: Any
    kind: LeafType | None  # None: not carried. The body gets `initial` itself, and must return it.
    needs_grad: bool


@dataclasses.dataclass
class _Step:
    """One recording of the body."""

    region: _C.Region
    scope: Scope
    given: list[Any]
    returned: Sequence[Any]
    appender: Appender
    lineages: list[tuple[list[int], bool]]
    is_final: bool


class _LoopRecorder:
    def __init__(self, recording: Recording, spec: LoopSpec, init: Any) -> None:
        self.recording = recording
        self.spec = spec
        self.init = init
        self.line = user_line()
        initial, self.structure = private.tree_flatten(init)
        paths = ["carry" + path for path in private.leaf_paths(init)]
        self.slots = [
            _Slot(path, leaf, leaves.type_of(recording, leaf, path), leaves.needs_grad(leaf))
            for path, leaf in zip(paths, initial, strict=True)
        ]
        self.written: list[Cell] = []
        self.watch = StateWatch(f"{spec.name}'s body", spec.watched)

    def record(self) -> tuple[list[Array], Any]:
        for _ in range(2 * len(self.slots) + _SPARE_ATTEMPTS):
            self._declare()
            step = self.watch.record(self._record_body, self._fingerprint_of)
            if not step.is_final:
                self._correct(step)
                continue
            cond, cond_scope = self.watch.record(
                self._record_cond, lambda made: made[0].fingerprint(self._values(self.arguments))
            )
            refuse_visible_aliases(self._carried_tensors(step.given, step.returned), step.scope, cond_scope)
            return self._finish(step, cond, cond_scope)
        raise StateError.at(
            f"{self.spec.name}'s body writes to other tensors each time that it runs",
            "Make those tensors before the loop, or inside the body with torch's own functions.",
        )

    @staticmethod
    def _values(arrays: Sequence[Array]) -> list[_C.Value]:
        return [array.value for array in arrays]

    def _fingerprint_of(self, step: _Step) -> Any:
        return step.region.fingerprint(self._values(self.arguments + step.appender.arguments))

    def _declare(self) -> None:
        builder = self.recording.builder
        types = [counter.type for counter in self.spec.counters]
        types += [slot.kind.code for slot in self.slots if slot.kind is not None]
        types += [cell.value.type for cell in self.written]
        self.arguments = [Array.of(builder.argument(kind, builder.depth)) for kind in types]

    def _enter(self, scope: Scope) -> tuple[list[Array], list[Any]]:
        """Binds the arguments in a new region. Returns the counters and the carry's leaves."""
        arguments = iter(self.arguments)
        counters = [next(arguments) for _ in self.spec.counters]
        given = [slot.initial if slot.kind is None else self._leaf(slot, next(arguments)) for slot in self.slots]
        names = [*self.spec.counter_names, *(slot.path for slot in self.slots if slot.kind is not None)]
        scope.variables = [(name, argument.value) for name, argument in zip(names, self.arguments, strict=False)]
        for cell in self.written:
            scope.bind(cell, next(arguments))
        return counters, given

    def _leaf(self, slot: _Slot, value: Array) -> torch.Tensor:
        assert slot.kind is not None
        like = [self.recording.view_of(slot.initial).geometry] if _is_tensor(slot.initial) else []
        return leaves.leaf_holding(self.recording, value, slot.kind, slot.needs_grad, strides_after(value.shape, like))

    def _record_cond(self) -> tuple[_C.Region, Scope]:
        scopes = []

        def fill(scope: Scope) -> list[Array]:
            scopes.append(scope)
            counters, given = self._enter(scope)
            predicate = self.spec.cond(counters, private.tree_unflatten(given, self.structure))
            cells = {self.recording.view_of(leaf).cell for leaf in given if _is_tensor(leaf)}
            if scope.outer_writes() or not cells.isdisjoint(scope.first_writes):
                raise CondWritesError
            return [predicate]

        return self.recording.record_region(fill), scopes[0]

    def _record_body(self) -> _Step:
        appender = Appender(self.recording)
        parts: list[Any] = []

        def fill(scope: Scope) -> list[Array]:
            counters, given = self._enter(scope)
            counters, carry = self.spec.body(counters, private.tree_unflatten(given, self.structure), appender)
            self.recording.builder.set_line(self.line)
            returned = self._flatten(carry)
            kinds = self._kinds_after(given, returned)
            is_final = set(scope.outer_writes()) <= set(self.written) and kinds == [slot.kind for slot in self.slots]
            is_final = is_final and not self._gains_grad(returned) and not self._unchanged(scope, given, returned)
            results = [
                leaves.array_of(self.recording, leaf, kind)
                for leaf, kind in zip(returned, kinds, strict=True)
                if kind is not None
            ]
            lineages = self._follow_initial_tensors(scope, given, returned, appender) if is_final else []
            parts.extend((scope, given, returned, appender, lineages, is_final))
            return [*counters, *results, *(cell.value for cell in self.written), *appender.next]

        return _Step(self.recording.record_region(fill), *parts)

    def _flatten(self, carry: Any) -> Sequence[Any]:
        returned = leaves.leaves_like(self.structure, carry)
        if returned is None:
            raise leaves.mismatch(
                f"{self.spec.name}'s body must return what it was given",
                [f"carry: given {leaves.describe(self.init)}, returned {leaves.describe(carry)}"],
                "Return the same structure: the same containers, lengths and keys.",
            )
        return returned

    def _kinds_after(self, given: list[Any], returned: Sequence[Any]) -> list[LeafType | None]:
        kinds, differences = [], []
        for slot, before, after in zip(self.slots, given, returned, strict=True):
            after_kind = leaves.type_of(self.recording, after, slot.path)
            kind = None
            if slot.kind is not None and after_kind is not None:
                kind = leaves.joined(slot.kind, slot.initial, after_kind, after)
                agrees = kind is not None and (slot.kind.is_number or not after_kind.is_number or not kind.shape)
            else:
                agrees = slot.kind is None and (
                    self._is_same_view(before, after) if _is_tensor(before) else after_kind is None and before == after
                )
            if not agrees:
                differences.append(f"{slot.path}: given {slot.kind or before!s}, returned {after_kind or after!s}")
            kinds.append(kind)
        # While a number's type is still settling, another leaf may differ only for that reason.
        is_settling = any(kind not in (None, slot.kind) for kind, slot in zip(kinds, self.slots, strict=True))
        if differences and not is_settling:
            raise leaves.mismatch(
                f"{self.spec.name}'s body must return what it was given",
                differences,
                "Give init these shapes and dtypes, or convert the result inside the body.",
            )
        return kinds

    def _is_same_view(self, first: Any, second: Any) -> bool:
        if not (_is_tensor(first) and _is_tensor(second)):
            return False
        return self.recording.view_of(first).is_same(self.recording.view_of(second))

    def _gains_grad(self, returned: Sequence[Any]) -> list[_Slot]:
        """The carries that need a gradient from step 1 on, if that could be news for another carry."""
        pairs = [(slot, leaves.needs_grad(leaf)) for slot, leaf in zip(self.slots, returned, strict=True) if slot.kind]
        could_spread = (
            self.spec.has_outputs
            or self.written
            or any(
                slot.kind and slot.kind.is_differentiable and not (slot.needs_grad or needs) for slot, needs in pairs
            )
        )
        return [slot for slot, needs in pairs if needs and not slot.needs_grad] if could_spread else []

    def _unchanged(self, scope: Scope, given: list[Any], returned: Sequence[Any]) -> list[_Slot]:
        """In a body that writes, a tensor that is handed on as it is stays the caller's own tensor."""
        if not scope.first_writes:
            return []
        return [
            slot
            for slot, before, after in zip(self.slots, given, returned, strict=True)
            if slot.kind is not None and _is_tensor(slot.initial) and self._is_same_view(before, after)
        ]

    def _correct(self, step: _Step) -> None:
        kinds = self._kinds_after(step.given, step.returned)
        for slot in self._gains_grad(step.returned):
            slot.needs_grad = True
        for slot, kind in zip(self.slots, kinds, strict=True):
            slot.kind = kind or slot.kind
        self.written += [cell for cell in step.scope.outer_writes() if cell not in self.written]
        for slot in self._unchanged(step.scope, step.given, step.returned):
            slot.kind = None
            cell = self.recording.view_of(slot.initial).cell
            was_written = self.recording.view_of(step.given[self.slots.index(slot)]).cell in step.scope.first_writes
            if was_written and cell not in self.written:
                self.written.append(cell)

    def _tensor_positions(self) -> list[int]:
        return [k for k, slot in enumerate(self.slots) if slot.kind is not None and not slot.kind.is_number]

    def _carried_tensors(self, given: list[Any], returned: Sequence[Any]) -> list[CarriedTensor]:
        def view(leaf: Any) -> View | None:
            return self.recording.view_of(leaf) if _is_tensor(leaf) else None

        return [
            CarriedTensor(
                self.slots[k].path,
                view(self.slots[k].initial),
                self.recording.view_of(given[k]).cell,
                view(returned[k]),
            )
            for k in self._tensor_positions()
        ]

    def _follow_initial_tensors(
        self, scope: Scope, given: list[Any], returned: Sequence[Any], appender: Appender
    ) -> list[tuple[list[int], bool]]:
        """Adds a count of the steps, and a carry for each written initial tensor that the body drops."""
        carries = self._carried_tensors(given, returned)
        lineages = written_lineages(carries, scope)
        if not lineages:
            return []
        appender.add(constant(0, torch.int64).type, lambda: literal(0, torch.int64), lambda steps: steps + 1)
        steps = appender.arguments[-1]
        for family, is_cycle in lineages:
            if not is_cycle:
                self._keep_after_step(carries[family[-1]].cell.value, steps.eq(len(family) - 1), appender)
        return lineages

    def _keep_after_step(self, value: Array, is_the_step: Array, appender: Appender) -> None:
        # A cond rather than a select, so that the other steps copy nothing.
        def update(kept: Array) -> Array:
            branches = self.recording.record_region(lambda _: [kept]), self.recording.record_region(lambda _: [value])
            return Array.of(self.recording.builder.cond((~is_the_step).value, *branches)[0])

        appender.add(value.type, lambda: zeros(value.shape, value.dtype), update)

    def _finish(self, step: _Step, cond: _C.Region, cond_scope: Scope) -> tuple[list[Array], Any]:
        recording, scope, appender = self.recording, self.recording.scope, step.appender
        recording.builder.set_line(self.line)
        initial = [
            *self.spec.counters,
            *(leaves.array_of(recording, slot.initial, slot.kind) for slot in self.slots if slot.kind is not None),
            *(scope.read(cell) for cell in self.written),
            *(make() for make in appender.initial),
        ]
        made = recording.builder.loop(
            self._values(initial), self._values(self.arguments + appender.arguments), cond, step.region
        )
        results = iter(map(Array.of, made[len(self.spec.counters) :]))
        finals = [None if slot.kind is None else next(results) for slot in self.slots]
        for cell in self.written:
            scope.write(cell, next(results))
        appended = list(results)
        self._write_initial_tensors(step, finals, appended)
        scope.inherit_reads(step.scope)
        scope.inherit_reads(cond_scope)

        carry = []
        for slot, final, returned in zip(self.slots, finals, step.returned, strict=True):
            slot.needs_grad = slot.needs_grad or leaves.needs_grad(returned)
            if slot.kind is None and _is_tensor(slot.initial):
                slot.kind, final = (leaves.type_of(recording, slot.initial, slot.path), recording.read(slot.initial))
            carry.append(slot.initial if final is None else leaves.own(recording, self._leaf(slot, final)))
        return appended, private.tree_unflatten(carry, self.structure)

    def _write_initial_tensors(self, step: _Step, finals: list[Any], appended: list[Array]) -> None:
        """Takes what `_follow_initial_tensors` added off the end of `appended`."""
        if not step.lineages:
            return
        positions = self._tensor_positions()
        first_added = len(appended) - 1 - sum(not is_cycle for _, is_cycle in step.lineages)
        steps, *kept = appended[first_added:]
        del appended[first_added:]
        for family, is_cycle in step.lineages:
            holders = [finals[positions[k]] for k in family]
            turn = steps.rem(len(family)) if is_cycle else steps
            value = holders[0] if is_cycle else kept.pop(0)
            for number, holder in enumerate(holders):
                value = where(turn.eq(number), holder, value)
            tensor = self.slots[positions[family[0]]].initial
            self.recording.view_of(tensor).write(self.recording.scope, value)
            if any(leaves.needs_grad(step.given[positions[k]]) for k in family):
                gradients.mark_written(tensor)


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, Number)


def record_loop(recording: Recording, spec: LoopSpec, init: Any) -> tuple[list[Array], Any]:
    """Returns the final values of what the body appended, and the final carry."""
    return _LoopRecorder(recording, spec, init).record()
