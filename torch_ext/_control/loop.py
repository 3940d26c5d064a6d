"""Records a loop as one `while` node.

A loop's signature is declared before its body is recorded: the counters, the carry, then the outer tensors that
the body writes. If the recording shows the declaration to be wrong, because a number turns into a tensor or
another tensor is written, the declaration is corrected and the body is recorded again.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._autograd.loop import CarriedGradient, LoopBackward
from torch_ext._autograd.tape import ForwardLoop
from torch_ext._base.errors import StateError, user_line
from torch_ext._control import leaves
from torch_ext._control.appender import Appender
from torch_ext._control.branch import record_cond
from torch_ext._control.carry_aliases import CarriedTensor, Identities, refuse_visible_aliases
from torch_ext._control.hints import LoopHints
from torch_ext._control.leaves import LeafType
from torch_ext._ir.array import Array, constant
from torch_ext._ir.dtypes import code_of
from torch_ext._ir.strides import strides_after
from torch_ext._storage.cells import Scope, View
from torch_ext._storage.history import AutogradNode, Edge, ErrorNode, InputNode, gradient_error
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording
from torch_ext._tracing.retrace import Retrace, record_until_stable

# Each correction is one step along a chain of carries. Only a body that meets new tensors every time needs more.
_SPARE_ATTEMPTS = 8
Appended = list[tuple[Array, Edge | None]]


class CarriedState(Protocol):
    """Python state that the body changes, as further carries. It asks for a `Retrace` as it learns what they are."""

    def initial(self) -> list[Any]: ...

    def names(self) -> list[str]: ...

    def call(self, function: Callable[[], Any], given: Sequence[Any], *, is_step: bool) -> tuple[Any, list[Any] | None]:
        """Calls the user's code in that state. Returns its result and the next state, or None if a cond changed it."""

    def finish(self, finals: Sequence[Any]) -> None: ...


class LoopSpec(NamedTuple):
    name: str
    state: CarriedState | None
    counters: list[Array]  # carries of the loop's own, which the user does not see
    cond: Callable[[list[Array], Any], Array]  # counters, carry
    step: Callable[[list[Array], Any], Any]  # the user's code, given the counters and the carry
    # From the counters and the step's result, to the next counters and carry.
    advance: Callable[[list[Array], Any, Appender], tuple[list[Array], Any]]
    steps: int | None = None  # if the program's structure fixes it
    index_name: str = "i"
    runs: bool = False  # whether it is known to take a step
    shares_with_inputs: bool = False  # the results are what Python's would be, rather than copies and tensors
    on_cond_write: Callable[[], NoReturn] | None = None  # a cond region can only read

    @property
    def counter_names(self) -> list[str]:
        return [self.index_name] * len(self.counters)


@dataclasses.dataclass(eq=False)
class _Slot:
    path: str
    initial: Any
    kind: LeafType | None  # None: not carried. The body gets `initial` itself, and must return it.
    needs_grad: bool
    has_unknown_strides: bool = False
    is_parameter: bool = False  # backward() in the body reaches it, so it must be one tensor at every step
    is_kept: bool = False  # it seemed to be handed on unchanged, but was not once it was no longer carried


@dataclasses.dataclass
class _Step:
    """One recording of the body."""

    region: _C.Region
    scope: Scope
    given: list[Any]
    returned: Sequence[Any]
    appender: Appender
    identities: Identities | None
    exits: list[Edge | None]  # of `returned`
    entries: dict[object, InputNode]  # by slot, and by the id of an outer tensor whose history changes
    is_final: bool


class _LoopRecorder:
    def __init__(self, recording: Recording, spec: LoopSpec, init: Any, hints: LoopHints) -> None:
        self.recording = recording
        self.spec = spec
        self.init = init
        self.line = user_line()
        initial, self.structure = private.tree_flatten(init)
        paths = ["carry" + path for path in private.leaf_paths(init)]
        self.own_count = len(initial)  # the carries of the state follow
        initial += spec.state.initial() if spec.state else []
        paths += spec.state.names() if spec.state else []
        self.slots = [
            _Slot(path, leaf, leaves.type_of(recording, leaf, path), recording.edge_of(leaf) is not None)
            for path, leaf in zip(paths, initial, strict=True)
        ]
        self.hints = hints
        self.written = [cell for cell in self.hints.written if cell.scope.is_open]
        self.hinted = set(self.written)  # until a recording of the body shows whether they are written
        self.rewritten: dict[int, torch.Tensor] = {}  # the outer tensors whose history the body changes, by id
        self.entries: dict[object, InputNode] = {}
        self.is_first: Array | None = None  # a carry, if the first step differs

    def record(self) -> tuple[Appended, Any]:
        def never_settles() -> Exception:
            return StateError.at(
                f"{self.spec.name}'s body writes to other tensors each time that it runs",
                "Make those tensors before the loop, or inside the body with torch's own functions.",
            )

        attempts = 3 * len(self.slots) + _SPARE_ATTEMPTS
        return record_until_stable(self, self._attempt, attempts=attempts, failure=never_settles)

    def _attempt(self) -> tuple[Appended, Any]:
        self._declare()
        step = self._record_body()
        unwritten, self.hinted = self.hinted.difference(step.scope.first_writes), set()
        self.written = [cell for cell in self.written if cell not in unwritten]
        if unwritten or not step.is_final or not step.scope.histories.keys() <= self.rewritten.keys():
            self._correct(step)
            raise Retrace(self)
        self.hints.written = self.written
        cond, cond_scope = self._record_cond()
        refuse_visible_aliases(self._carried_tensors(step.given, step.returned), step.scope, cond_scope)
        for node in (*step.entries.values(), *self.entries.values()):
            node.on_reached = None  # the autograd graph would keep this recorder, and its tensors, alive
        return self._finish(step, cond, cond_scope)

    def _input_node(self, slot: _Slot | None) -> InputNode:
        """Returns the start of a step's history for a carry, or with None for an outer tensor that is written."""

        def stop_carrying() -> NoReturn:
            if slot is None or not _is_tensor(slot.initial):
                raise _earlier_steps_error(slot.path if slot else "a tensor that the body writes")
            slot.kind, slot.is_parameter = None, True
            raise Retrace(self)

        node = InputNode()
        node.on_reached = stop_carrying
        return node

    @staticmethod
    def _values(arrays: Sequence[Array]) -> list[_C.Value]:
        return [array.value for array in arrays]

    def _declare(self) -> None:
        builder = self.recording.builder
        types = [counter.type for counter in self.spec.counters]
        types += [slot.kind.code for slot in self.slots if slot.kind is not None]
        types += [cell.value.type for cell in self.written]
        types += [(code_of(torch.bool), ())] * bool(self._rounded_slots())
        self.arguments = [Array.of(builder.argument(kind, builder.depth)) for kind in types]

    def _enter(self, scope: Scope) -> tuple[list[Array], list[Any]]:
        """Binds the arguments in a new region. Returns the counters and the carry's leaves."""
        arguments = iter(self.arguments)
        counters = [next(arguments) for _ in self.spec.counters]
        self.entries = {
            slot: self._input_node(slot) for slot in self.slots if slot.kind is not None and slot.needs_grad
        }
        given = [
            slot.initial if slot.kind is None else self._leaf(slot, next(arguments), self.entries.get(slot), 0)
            for slot in self.slots
        ]
        names = [*self.spec.counter_names, *(slot.path for slot in self.slots if slot.kind is not None)]
        scope.variables = [(name, argument.value) for name, argument in zip(names, self.arguments, strict=False)]
        for cell in self.written:
            scope.bind(cell, next(arguments))
        self.is_first = next(arguments, None)
        return counters, given

    def _leaf(self, slot: _Slot, value: Array, vertex: AutogradNode | None, position: int) -> torch.Tensor:
        assert slot.kind is not None
        like = [self.recording.view_of(slot.initial).geometry] if _is_tensor(slot.initial) else []
        edge = Edge(vertex, position) if vertex else None
        leaf = leaves.leaf_holding(self.recording, value, slot.kind, edge, strides_after(value.shape, like))
        self.recording.cell_of(leaf).has_unknown_strides = slot.has_unknown_strides
        return leaf

    def _note_strides(self, given: list[Any], returned: Sequence[Any]) -> bool:
        """Marks the carries whose strides change from step to step. Returns whether there is a new one."""
        is_new = False
        for slot, before, after in zip(self.slots, given, returned, strict=True):
            if slot.kind is not None and _is_tensor(before) and not slot.has_unknown_strides:
                geometry = self.recording.view_of(before).geometry
                views = [self.recording.view_of(x) for x in (slot.initial, after) if _is_tensor(x)]
                slot.has_unknown_strides = any(leaves.has_other_strides(view, geometry) for view in views)
                is_new |= slot.has_unknown_strides
        return is_new

    def _rounded_slots(self) -> list[_Slot]:
        """Returns the carries that start as a number which their dtype might not compute with as Python does."""
        return [
            slot
            for slot in self.slots
            if slot.kind
            and not slot.kind.is_number
            and not _is_tensor(slot.initial)
            and not leaves.is_exact_in(slot.initial, slot.kind.dtype)
        ]

    def _call(self, function: Callable[[Any], Any], given: list[Any], *, is_step: bool) -> Any:
        """Calls the user's code on the carry. The first step gets each rounded number as the number that it is."""

        def call(flat: list[Any]) -> Any:
            run = functools.partial(function, private.tree_unflatten(flat[: self.own_count], self.structure))
            return (
                self.spec.state.call(run, flat[self.own_count :], is_step=is_step) if self.spec.state else (run(), [])
            )

        def later() -> Any:
            return call(given)

        def first() -> Any:
            rounded = self._rounded_slots()
            pairs = zip(self.slots, given, strict=True)
            flat = [leaves.as_recorded_number(slot.initial) if slot in rounded else leaf for slot, leaf in pairs]
            return call(flat)

        return later() if self.is_first is None else record_cond(self.recording, self.is_first, first, later, ())

    def _record_cond(self) -> tuple[_C.Region, Scope]:
        scopes = []

        def fill(scope: Scope) -> list[Array]:
            scopes.append(scope)
            counters, given = self._enter(scope)
            if self.spec.on_cond_write is None and self.is_first is None:  # it runs none of the user's code
                return [self.spec.cond(counters, private.tree_unflatten(given[: self.own_count], self.structure))]
            verdict, state = self._call(
                lambda carry: Number.holding(self.spec.cond(counters, carry)), given, is_step=False
            )
            predicate = self.recording.read(verdict)
            cells = {self.recording.view_of(leaf).cell for leaf in given if _is_tensor(leaf)}
            if state is None or scope.outer_writes() or not cells.isdisjoint(scope.first_writes):
                assert self.spec.on_cond_write is not None
                self.spec.on_cond_write()
            return [predicate]

        return self.recording.record_region(fill), scopes[0]

    def _record_body(self) -> _Step:
        appender = Appender(self.recording)
        parts: list[Any] = []

        def fill(scope: Scope) -> list[Array]:
            counters, given = self._enter(scope)
            for key, base in self.rewritten.items():
                self.entries[key] = self._input_node(None)
                self.recording.set_history(base, Edge(self.entries[key], 0))
            try:
                result, state = self._call(lambda carry: self.spec.step(counters, carry), given, is_step=True)
            except Retrace:
                self.hints.written = scope.outer_writes()
                raise
            counters, carry = self.spec.advance(counters, result, appender)
            self.recording.builder.set_line(self.line)
            returned = [*self._flatten(carry), *state]
            kinds = self._kinds_after(given, returned)
            is_final = set(scope.outer_writes()) <= set(self.written) and kinds == [slot.kind for slot in self.slots]
            exits = list(map(self.recording.edge_of, returned))
            is_final = is_final and not self._gains_grad(exits) and not self._unchanged(scope, given, returned)
            # Strides matter only to a body that writes, so another need not be recorded again for them.
            is_final = not (self._note_strides(given, returned) and scope.first_writes) and is_final
            results = [
                leaves.array_of(self.recording, leaf, kind)
                for leaf, kind in zip(returned, kinds, strict=True)
                if kind is not None
            ]
            not_first = [] if self.is_first is None else [constant(False, torch.bool)]
            shares = [k >= self.own_count or self.spec.shares_with_inputs for k in self._tensor_positions()]
            copied = list(map(self.recording.view_of, self._copied_tensors().values()))
            identities = (
                Identities(self.recording, self._carried_tensors(given, returned), shares, copied, appender)
                if is_final
                else None
            )
            parts.extend((scope, given, returned, appender, identities, exits, self.entries, is_final))
            return [*counters, *results, *(cell.value for cell in self.written), *not_first, *appender.next]

        with self.hints.in_body():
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
            if not agrees and slot.is_parameter:
                raise _earlier_steps_error(slot.path)
            if not agrees and slot.kind is None and _is_tensor(before):
                slot.kind, slot.is_kept = leaves.type_of(self.recording, before, slot.path), True
                raise Retrace(self)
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

    def _gains_grad(self, exits: Sequence[Edge | None]) -> list[_Slot]:
        """Returns the carries that need a gradient from step 1 on."""
        return [
            slot for slot, edge in zip(self.slots, exits, strict=True) if slot.kind and edge and not slot.needs_grad
        ]

    def _unchanged(self, scope: Scope, given: list[Any], returned: Sequence[Any]) -> list[_Slot]:
        """Returns the tensors that a writing body hands on unchanged. They stay the caller's own tensors."""
        if not scope.first_writes:
            return []
        return [
            slot
            for slot, before, after in zip(self.slots, given, returned, strict=True)
            if slot.kind is not None
            and not slot.is_kept
            and _is_tensor(slot.initial)
            and self._is_same_view(before, after)
            and before.requires_grad == after.requires_grad
        ]

    def _correct(self, step: _Step) -> None:
        kinds = self._kinds_after(step.given, step.returned)
        for slot in self._gains_grad(step.exits):
            slot.needs_grad = True
        for slot, kind in zip(self.slots, kinds, strict=True):
            slot.kind = kind or slot.kind
        self.written += [cell for cell in step.scope.outer_writes() if cell not in self.written]
        self.rewritten |= {key: history.base for key, history in step.scope.histories.items()}
        for slot in self._unchanged(step.scope, step.given, step.returned):
            slot.kind = None
            cell = self.recording.view_of(slot.initial).cell
            was_written = self.recording.view_of(step.given[self.slots.index(slot)]).cell in step.scope.first_writes
            if was_written and cell not in self.written:
                self.written.append(cell)

    def _tensor_positions(self) -> list[int]:
        return [k for k, slot in enumerate(self.slots) if slot.kind is not None and not slot.kind.is_number]

    def _copied_tensors(self) -> dict[int, torch.Tensor]:
        """Returns, by id, the tensors of `init` that are not carried, and of which the results are copies."""
        slots = [] if self.spec.shares_with_inputs else self.slots[: self.own_count]
        return {id(x.initial): x.initial for x in slots if x.kind is None and _is_tensor(x.initial)}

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

    def _finish(self, step: _Step, cond: _C.Region, cond_scope: Scope) -> tuple[Appended, Any]:
        recording, scope, appender = self.recording, self.recording.scope, step.appender
        recording.builder.set_line(self.line)
        initial = [
            *self.spec.counters,
            *(leaves.array_of(recording, slot.initial, slot.kind) for slot in self.slots if slot.kind is not None),
            *(scope.read(cell) for cell in self.written),
            *([] if self.is_first is None else [constant(True, torch.bool)]),
            *(make() for make in appender.initial),
        ]
        arguments = self.arguments + appender.arguments
        made = recording.builder.loop(self._values(initial), self._values(arguments), cond, step.region)
        node, positions = self._autograd_node(
            step, ForwardLoop(initial, arguments, cond, step.region, made, self.spec.steps, self.spec.runs)
        )
        results = iter(map(Array.of, made[len(self.spec.counters) :]))
        finals = [None if slot.kind is None else next(results) for slot in self.slots]
        for cell in self.written:
            scope.write(cell, next(results), updates_aliases=False)
        for key, base in self.rewritten.items():
            recording.set_history(base, Edge(node, positions[key]))
        appended = list(results)[self.is_first is not None :]
        for k in self._tensor_positions() if self.written else ():
            # The first step may read it after those writes, which a loop around this one must know.
            initial = self.slots[k].initial
            if _is_tensor(initial) and recording.cell_of(step.given[k]) in step.scope.last_reads:
                scope.read(recording.cell_of(initial))
        scope.inherit_reads(step.scope)
        scope.inherit_reads(cond_scope)

        carry, copies = [], {key: recording.call(torch.clone, x) for key, x in self._copied_tensors().items()}
        for k, (slot, final, edge) in enumerate(zip(self.slots, finals, step.exits, strict=True)):
            is_copied = k < self.own_count and not self.spec.shares_with_inputs
            if final is not None:
                has_history = slot in positions and (edge is not None or torch.is_grad_enabled())
                leaf = self._leaf(slot, final, node if has_history else None, positions.get(slot, 0))
                carry.append(leaves.own(recording, leaves.as_result(leaf) if is_copied else leaf))
            else:
                carry.append(copies.get(id(slot.initial), slot.initial) if is_copied else slot.initial)
        self._resolve_aliases(step, carry, list(copies.values()), appended, node)
        if self.spec.state:
            self.spec.state.finish(carry[self.own_count :])
        carry = carry[: self.own_count]
        first = len(positions)
        edges = {k: Edge(node, position) for position, k in enumerate(appender.stacked, first)}
        return [(value, edges.get(k)) for k, value in enumerate(appended)], private.tree_unflatten(
            carry, self.structure
        )

    def _autograd_node(self, step: _Step, loop: ForwardLoop) -> tuple[AutogradNode | None, dict[object, int]]:
        """Returns the loop as a vertex of autograd's graph, and which of its results each key of `step.entries` has."""
        flows: dict[object, CarriedGradient] = {}
        for slot, edge in zip(self.slots, step.exits, strict=True):
            if slot.kind is not None and slot in step.entries:
                before = self.recording.edge_of(slot.initial)
                flows[slot] = CarriedGradient(
                    slot.kind.dtype, slot.kind.shape, slot.kind.device, before, step.entries[slot], edge
                )
        for key, base in self.rewritten.items():
            view, (_, before, after) = self.recording.view_of(base), step.scope.histories[key]
            flows[key] = CarriedGradient(
                view.dtype, view.geometry.sizes, view.cell.device, before, step.entries[key], after
            )
        stacked = list(step.appender.stacked.values())
        node = LoopBackward(loop, step.scope, list(flows.values()), stacked) if flows or stacked else None
        return node, {key: position for position, key in enumerate(flows)}

    def _resolve_aliases(
        self, step: _Step, carry: list[Any], copies: list[Any], appended: list[Array], node: AutogradNode | None
    ) -> None:
        assert step.identities is not None
        positions = self._tensor_positions()
        results = [self.recording.cell_of(carry[k]) for k in positions]
        step.identities.finish(appended, results, list(map(self.recording.view_of, copies)), self.spec.steps)
        for first, holders, _ in step.identities.written if node else ():
            if node and any(self.recording.edge_of(step.given[positions[k]]) for k in holders):
                what = "A gradient through a tensor of init that the body overwrites and then replaces"
                self.recording.set_history(self.slots[positions[first]].initial, Edge(ErrorNode(what, node.edges()), 0))


def _earlier_steps_error(what: str) -> Exception:
    return gradient_error(
        f"backward() in a body that reaches the earlier steps through {what}",
        "Detach it where the body starts, or name the inputs, as torch.autograd.grad does.",
    )


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, Number)


def record_loop(
    recording: Recording, spec: LoopSpec, init: Any, hints: LoopHints | None = None
) -> tuple[Appended, Any]:
    """Returns the final values of what the body appended, and the final carry."""
    hints = hints or LoopHints.for_next_loop(recording)
    return record_until_stable(spec.state or spec, lambda: _LoopRecorder(recording, spec, init, hints).record())
