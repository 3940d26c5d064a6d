"""Records a loop as one `while` node.

A loop's signature is declared before its body is recorded: the counters, the carry, then the outer tensors that
the body writes. If the recording shows the declaration to be wrong, because a number turns into a tensor or
another tensor is written, the declaration is corrected and the body is recorded again.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._autograd.loop import CarriedGradient, LoopBackward, Stacked
from torch_ext._autograd.tape import ForwardLoop
from torch_ext._base.errors import StateError, user_line
from torch_ext._control import leaves
from torch_ext._control.carry_aliases import CarriedTensor, refuse_visible_aliases, written_alias_chains
from torch_ext._control.hints import LoopHints
from torch_ext._control.leaves import LeafType
from torch_ext._control.python_state import StateWatch
from torch_ext._ir.array import Array, constant, literal, where, zeros
from torch_ext._ir.strides import strides_after
from torch_ext._storage.cells import Scope, View
from torch_ext._storage.history import AutogradNode, Edge, ErrorNode, InputNode, gradient_error
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording
from torch_ext._tracing.retrace import Retrace, record_until_stable

# Each correction is one step along a chain of carries. Only a body that meets new tensors every time needs more.
_SPARE_ATTEMPTS = 8
Appended = list[tuple[Array, Edge | None]]


class Appender:
    """Lets a body add carries while it is recorded, for values whose types it learns only then."""

    def __init__(self, recording: Recording) -> None:
        self._builder = recording.builder
        self._depth = recording.builder.depth
        self.arguments: list[Array] = []
        self.initial: list[Callable[[], Array]] = []  # called outside the loop
        self.next: list[Array] = []
        self.stacked: dict[int, Stacked] = {}  # those that are outputs with a gradient, by position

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
    steps: int | None = None  # if the program's structure fixes it
    index_name: str = "i"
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
    is_parameter: bool = False  # backward() in the body reaches it, so it must be one tensor at every step


@dataclasses.dataclass
class _Step:
    """One recording of the body."""

    region: _C.Region
    scope: Scope
    given: list[Any]
    returned: Sequence[Any]
    appender: Appender
    alias_chains: list[tuple[list[int], bool]]
    exits: list[Edge | None]  # of `returned`
    entries: dict[object, InputNode]  # by slot, and by the id of an outer tensor whose history changes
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
            _Slot(path, leaf, leaves.type_of(recording, leaf, path), recording.edge_of(leaf) is not None)
            for path, leaf in zip(paths, initial, strict=True)
        ]
        self.hints = LoopHints.for_next_loop(recording)
        self.written = [cell for cell in self.hints.written if cell.scope.is_open]
        self.hinted = set(self.written)  # until a recording of the body shows whether they are written
        self.rewritten: dict[int, torch.Tensor] = {}  # the outer tensors whose history the body changes, by id
        self.entries: dict[object, InputNode] = {}
        self.watch = StateWatch(f"{spec.name}'s body", spec.watched)

    def record(self) -> tuple[Appended, Any]:
        def never_settles() -> Exception:
            return StateError.at(
                f"{self.spec.name}'s body writes to other tensors each time that it runs",
                "Make those tensors before the loop, or inside the body with torch's own functions.",
            )

        attempts = 2 * len(self.slots) + _SPARE_ATTEMPTS
        return record_until_stable(self, self._attempt, attempts=attempts, failure=never_settles)

    def _attempt(self) -> tuple[Appended, Any]:
        self._declare()
        step = self.watch.record(self._record_body, self._fingerprint_of)
        unwritten, self.hinted = self.hinted.difference(step.scope.first_writes), set()
        self.written = [cell for cell in self.written if cell not in unwritten]
        if unwritten or not step.is_final or not step.scope.histories.keys() <= self.rewritten.keys():
            self._correct(step)
            raise Retrace(self)
        self.hints.written = self.written
        cond, cond_scope = self.watch.record(
            self._record_cond, lambda made: made[0].fingerprint(self._values(self.arguments))
        )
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
        return counters, given

    def _leaf(self, slot: _Slot, value: Array, vertex: AutogradNode | None, position: int) -> torch.Tensor:
        assert slot.kind is not None
        like = [self.recording.view_of(slot.initial).geometry] if _is_tensor(slot.initial) else []
        edge = Edge(vertex, position) if vertex else None
        return leaves.leaf_holding(self.recording, value, slot.kind, edge, strides_after(value.shape, like))

    def _record_cond(self) -> tuple[_C.Region, Scope]:
        scopes = []

        def fill(scope: Scope) -> list[Array]:
            scopes.append(scope)
            counters, given = self._enter(scope)
            predicate = self.spec.cond(counters, private.tree_unflatten(given, self.structure))
            cells = {self.recording.view_of(leaf).cell for leaf in given if _is_tensor(leaf)}
            if scope.outer_writes() or not cells.isdisjoint(scope.first_writes):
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
            counters, carry = self.spec.body(counters, private.tree_unflatten(given, self.structure), appender)
            self.recording.builder.set_line(self.line)
            returned = self._flatten(carry)
            kinds = self._kinds_after(given, returned)
            is_final = set(scope.outer_writes()) <= set(self.written) and kinds == [slot.kind for slot in self.slots]
            exits = list(map(self.recording.edge_of, returned))
            is_final = is_final and not self._gains_grad(exits) and not self._unchanged(scope, given, returned)
            results = [
                leaves.array_of(self.recording, leaf, kind)
                for leaf, kind in zip(returned, kinds, strict=True)
                if kind is not None
            ]
            alias_chains = self._follow_initial_tensors(scope, given, returned, appender) if is_final else []
            parts.extend((scope, given, returned, appender, alias_chains, exits, self.entries, is_final))
            return [*counters, *results, *(cell.value for cell in self.written), *appender.next]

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
            if slot.kind is not None and _is_tensor(slot.initial) and self._is_same_view(before, after)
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
        alias_chains = written_alias_chains(carries, scope)
        if not alias_chains:
            return []
        appender.add(constant(0, torch.int64).type, lambda: literal(0, torch.int64), lambda steps: steps + 1)
        steps = appender.arguments[-1]
        for family, is_cycle in alias_chains:
            if not is_cycle:
                self._keep_after_step(carries[family[-1]].cell.value, steps.eq(len(family) - 1), appender)
        return alias_chains

    def _keep_after_step(self, value: Array, is_the_step: Array, appender: Appender) -> None:
        # A cond rather than a select, so that the other steps copy nothing.
        def update(kept: Array) -> Array:
            branches = self.recording.record_region(lambda _: [kept]), self.recording.record_region(lambda _: [value])
            return Array.of(self.recording.builder.cond((~is_the_step).value, *branches)[0])

        appender.add(value.type, lambda: zeros(value.shape, value.dtype), update)

    def _finish(self, step: _Step, cond: _C.Region, cond_scope: Scope) -> tuple[Appended, Any]:
        recording, scope, appender = self.recording, self.recording.scope, step.appender
        recording.builder.set_line(self.line)
        initial = [
            *self.spec.counters,
            *(leaves.array_of(recording, slot.initial, slot.kind) for slot in self.slots if slot.kind is not None),
            *(scope.read(cell) for cell in self.written),
            *(make() for make in appender.initial),
        ]
        arguments = self.arguments + appender.arguments
        made = recording.builder.loop(self._values(initial), self._values(arguments), cond, step.region)
        node, positions = self._autograd_node(
            step, ForwardLoop(initial, arguments, cond, step.region, made, self.spec.steps)
        )
        results = iter(map(Array.of, made[len(self.spec.counters) :]))
        finals = [None if slot.kind is None else next(results) for slot in self.slots]
        for cell in self.written:
            scope.write(cell, next(results))
        for key, base in self.rewritten.items():
            recording.set_history(base, Edge(node, positions[key]))
        appended = list(results)
        self._write_initial_tensors(step, finals, appended, node)
        scope.inherit_reads(step.scope)
        scope.inherit_reads(cond_scope)

        carry = []
        for slot, final, edge in zip(self.slots, finals, step.exits, strict=True):
            if final is not None:
                has_history = slot in positions and (edge is not None or torch.is_grad_enabled())
                leaf = self._leaf(slot, final, node if has_history else None, positions.get(slot, 0))
                carry.append(leaves.own(recording, leaf))
            else:
                carry.append(recording.call(torch.clone, slot.initial) if _is_tensor(slot.initial) else slot.initial)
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

    def _write_initial_tensors(
        self, step: _Step, finals: list[Any], appended: list[Array], node: AutogradNode | None
    ) -> None:
        """Takes what `_follow_initial_tensors` added off the end of `appended`."""
        if not step.alias_chains:
            return
        positions = self._tensor_positions()
        first_added = len(appended) - 1 - sum(not is_cycle for _, is_cycle in step.alias_chains)
        steps, *kept = appended[first_added:]
        del appended[first_added:]
        for family, is_cycle in step.alias_chains:
            holders = [finals[positions[k]] for k in family]
            turn = steps.rem(len(family)) if is_cycle else steps
            value = holders[0] if is_cycle else kept.pop(0)
            for number, holder in enumerate(holders):
                value = where(turn.eq(number), holder, value)
            tensor = self.slots[positions[family[0]]].initial
            self.recording.view_of(tensor).write(self.recording.scope, value)
            if node and any(self.recording.edge_of(step.given[positions[k]]) for k in family):
                what = "A gradient through a tensor of init that the body overwrites and then replaces"
                self.recording.set_history(tensor, Edge(ErrorNode(what, node.edges()), 0))


def _earlier_steps_error(what: str) -> Exception:
    return gradient_error(
        f"backward() in a body that reaches the earlier steps through {what}",
        "Detach it where the body starts, or name the inputs, as torch.autograd.grad does.",
    )


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, Number)


def record_loop(recording: Recording, spec: LoopSpec, init: Any) -> tuple[Appended, Any]:
    """Returns the final values of what the body appended, and the final carry."""
    return _LoopRecorder(recording, spec, init).record()
