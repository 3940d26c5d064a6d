"""Records a call of Python code as a program, together with what the call does to Python's state."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import (
    CaptureError,
    CaptureWarning,
    DataDependenceError,
    Error,
    LimitError,
    StateError,
    user_line,
)
from torch_ext._ir.array import Array, graph
from torch_ext._ir.dtypes import code_of
from torch_ext._ir.sources import NumberArgument, TensorArgument, geometry_of
from torch_ext._program.trace import record_once
from torch_ext._staging.calls import with_plain_result
from torch_ext._staging.inputs import Originals, StateInputs, copies_in, is_input
from torch_ext._staging.loop_state import LoopState
from torch_ext._staging.loops import describe
from torch_ext._staging.results import Maker, Splitter
from torch_ext._staging.runtime import callee
from torch_ext._staging.session import REFUSALS, LoopReport, Plan, Session
from torch_ext._staging.slots import Slot, slots_in
from torch_ext._staging.values import Staged, Unread, has_rows
from torch_ext._state.objects import fill, is_composite, parts_of
from torch_ext._state.places import MISSING, Variable, is_same
from torch_ext._state.snapshot import PLAIN_TYPES, Changes, Snapshot
from torch_ext._torch_private import modules
from torch_ext._tracing.number import Number, NumberOfCall
from torch_ext._tracing.number_rules import Span
from torch_ext._tracing.recording import Recording, require_recordable
from torch_ext._tracing.retrace import Retrace, RunEagerly, record_until_stable

Commit = Callable[[Any], None]
_MAX_SEQUENCE_INPUTS = 256
_RECURSION_LIMIT = 6000


class Call:
    """`function(*args, **kwargs)`. With `arguments`, the leaves of those two, their tensors and floats are inputs."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, has_inputs: bool
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.arguments, self.structure = private.tree_flatten((args, kwargs)) if has_inputs else ([], None)
        name = (
            "self" if isinstance(function, torch.nn.Module) else getattr(function, "__name__", type(function).__name__)
        )
        others = self.arguments if has_inputs else args
        self.roots = [
            (name, function),
            *(("an argument", x) for x in others),
            *(("a hook", x) for x in modules.GLOBAL_HOOKS),
        ]


class PythonRaises(RunEagerly):
    """Recording has met an error that is probably the user's. Plain Python raises it after the right effects."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"recording it raised {describe(error)}")
        self.error = error


class _Session(Session):
    """Also stages the bodies of our own loop functions, for the layer below."""

    converted = staticmethod(with_plain_result)

    def state_of_loop(self, functions: list[tuple[str, Any]], steps: Span) -> LoopState:
        line = user_line()
        self.loops[line.file, line.line] = LoopReport(line.file, line.line, True, "")
        return LoopState(self, functions, (line.file, line.line), steps, is_plain=False)


def _stand_in(recording: Recording, position: int, tensor: torch.Tensor) -> torch.Tensor:
    with private.plain_torch():
        require_recordable(tensor)
        geometry = geometry_of(tensor)._replace(offset=0)
    source = TensorArgument(position)
    return recording.stand_in(tensor, recording.add_input(source, tensor, geometry), source)


def _number(recording: Recording, position: int, value: float, *, is_state: bool) -> NumberOfCall:
    dtype = torch.int64 if type(value) is int else torch.float64
    source = NumberArgument(position, dtype, is_state=is_state)
    recording.number_sources.append(source)
    return NumberOfCall.holding(Array.of(recording.builder.data((code_of(dtype), ()), _C.Origin.TENSOR, 0, (), source)))  # type: ignore[return-value]


def _refill(target: Any, keys: Any, parts: Sequence[Any]) -> None:
    if hasattr(target, "clear"):
        target.clear()
    getattr(target, "__dict__", {}).clear()
    fill(target, keys, parts)


class StagedCall:
    """One attempt at recording a call. `run` then makes any call that it serves."""

    def __init__(self, call: Call, snapshot: Snapshot, plan: Plan, *, is_reused: bool) -> None:
        self.plan, self.snapshot = plan, snapshot
        self.recording = Recording(is_reused=is_reused, specialisation=plan)
        self.session = _Session(self.recording, plan)
        self.session.snapshot = snapshot
        self.state = StateInputs(plan.inputs, snapshot)
        self.unread = [place for place, is_unread in plan.appended.items() if is_unread]
        self.appended_arguments: list[int] = []  # the positions of the lists among `args` that have only grown
        self._changes: list[tuple[Maker, Callable[[Any, Originals], None]]] = []
        self._grad_mode: bool | None = None  # as the call leaves it, if it changes that

    @property
    def changes_state(self) -> bool:
        return bool(self._changes)

    def record(self, call: Call) -> None:
        recording, grad_mode, on_error = self.recording, torch.is_grad_enabled(), graph.on_error
        recording.session = self.session
        try:
            self.trace = record_once(lambda _: self._record(call), recording, is_called=not self.plan.is_exported)
            self._grad_mode = None if torch.is_grad_enabled() == grad_mode else not grad_mode
        finally:
            recording.session, graph.on_error = None, on_error
            torch.set_grad_enabled(grad_mode)
            self.snapshot.take_changes()

    def _stand_ins(self, arguments: Sequence[Any], own_count: int) -> tuple[list[Any], list[Array]]:
        recording, given, declared = self.recording, list(arguments), []
        stand_ins: dict[int, torch.Tensor] = {}
        for position, argument in enumerate(arguments):
            is_state = position >= own_count
            if isinstance(argument, torch.Tensor) and (not is_state or is_input(argument)):
                # An exported program has a parameter for each argument, even if two examples are one tensor.
                if id(argument) not in stand_ins or not recording.is_reused:
                    stand_ins[id(argument)] = _stand_in(recording, position, argument)
                    declared.append(recording.inputs[-1].leaf)
                given[position] = stand_ins[id(argument)]
            elif (
                is_input(argument) if is_state else isinstance(argument, float)
            ) and position not in self.plan.fixed_numbers:
                given[position] = _number(recording, position, argument, is_state=is_state)
                declared.append(given[position].recorded_view.cell.value)
        return given, declared

    def _record(self, call: Call) -> tuple[list[torch.Tensor], list[Array]]:
        session, values, count = self.session, self.state.values(), len(call.arguments)
        given, declared = self._stand_ins([*call.arguments, *(self.state.leaves(values) or ())], count)
        args, kwargs = (
            private.tree_unflatten(given[:count], call.structure) if call.structure else (call.args, call.kwargs)
        )
        args = tuple(x.items if type(x) is Growing else x for x in args)
        state = self.state.with_leaves(values, iter(given[count:]))
        for (place, key), value in zip(self.state.slots, state, strict=True):
            place.put(key, value)
        for place in self.unread:
            place.fill([self._unread(functools.partial(self.plan.appended.__setitem__, place, False))])
        lists = {k: [self._unread(x.give_up)] for k, x in enumerate(call.args) if type(x) is Growing}
        args = tuple(lists.get(k, x) for k, x in enumerate(args))
        originals = tuple(x.items if type(x) is Growing else x for x in call.args), call.kwargs, values
        copies = list(copies_in(originals, (args, kwargs, state)))
        before = [
            (path, x, parts_of(x))
            for path, x in copies
            if len(path) > 1 and is_composite(type(x)) and not isinstance(x, tuple)
        ]

        result = self.recording.call(callee(call.function), *args, **kwargs)

        session.check_copies()
        changes = self.snapshot.changes()
        if self.recording.is_reused and self._find_inputs(changes):
            raise Retrace(self.plan)
        touched = [(path, x, old) for path, x, old in before if not _is_unchanged(old, parts_of(x))]
        changed = {id(x) for _, x, _ in touched} | {id(place.holder) for place in changes}
        changed |= {id(x) for x in lists.values()}
        splitter = Splitter(session, {id(x): ("given", path) for path, x in copies if len(path) > 1})
        self._make_result = splitter.split(result, copies_inputs=True, changed=frozenset(changed))
        if self.plan.is_exported:
            self._logs = [
                (x, x.value_in(self.snapshot, changes))
                for x in slots_in(self.snapshot, changes)
                if self._is_log(x, changes)
            ]
            self._warn_of_lost_state(slots_in(self.snapshot, changes), changes, splitter.tensors)
        else:
            self._split_changes(splitter, changes, touched)
        return splitter.tensors, declared

    def _unread(self, give_up: Callable[[], None]) -> Unread:
        def on_read() -> NoReturn:
            give_up()
            raise Retrace(self.plan)

        self.session.has_staged_values = True
        self.session.unread.append(Unread(on_read))
        return self.session.unread[-1]  # type: ignore[no-any-return]

    def _find_inputs(self, changes: Changes) -> bool:
        """Makes inputs of the state that differs at the next call. Returns whether there is more of that."""
        plan, found = self.plan, []
        for slot in slots_in(self.snapshot, changes):
            place, before = slot.place, self.snapshot.contents[slot.place]
            if not place.is_sequence:
                found += [slot] * _holds_input(before.get(slot.key, MISSING))
            elif type(place.holder) is list and _has_grown(before, changes[place]) and place not in plan.appended:
                plan.appended[place] = not self.session.has_unconverted
                if plan.appended[place]:
                    found.append(None)
            elif (
                not plan.appended.get(place)
                and len(before) <= _MAX_SEQUENCE_INPUTS
                and not isinstance(place.holder, set)
            ):
                found += [Slot(place, k) for k, x in enumerate(before) if _holds_input(x)]
        new = [
            x
            for x in found
            if x is None or not any(x.place == place and is_same(x.key, key) for place, key in plan.inputs)
        ]
        plan.inputs += filter(None, new)
        return bool(new)

    def _is_log(self, slot: Slot, changes: Changes) -> bool:
        """Returns whether the change only adds to a container, or counts in a variable."""
        place, before = slot.place, self.snapshot.contents[slot.place]
        if place.is_sequence:
            return type(place.holder) is list and _has_grown(before, changes[place]) and not has_rows(changes[place])
        if isinstance(place, Variable):
            return type(changes[place].get(slot.key)) in PLAIN_TYPES
        return (
            not place.is_named
            and not isinstance(before.get(slot.key), torch.Tensor)
            and not isinstance(changes[place].get(slot.key), Number | Staged)
        )

    def keep_logs(self) -> None:
        """Leaves in place what the code of an exported program has noted while it was recorded."""
        for slot, value in self._logs:
            slot.store(value)

    def _warn_of_lost_state(self, slots: list[Slot], changes: Changes, outputs: list[Any]) -> None:
        for slot in slots:
            before, after = (
                (slot.value_in(self.snapshot, x) for x in ({}, changes)) if not slot.place.is_sequence else (None, None)
            )
            if (
                isinstance(before, torch.Tensor)
                and isinstance(after, torch.Tensor)
                and not any(after is x for x in outputs)
            ):
                self.session.warn(
                    f"An exported program does not keep the new value of {slot.name}. Return it, or write it in place"
                )

    def _split_changes(self, splitter: Splitter, changes: Changes, touched: list[Any]) -> None:
        split = functools.partial(splitter.split, copies_inputs=False)
        for slot in slots_in(self.snapshot, changes):
            place, after = slot.place, changes[slot.place]
            if not place.is_sequence:
                self._changes.append(
                    (split(after.get(slot.key, MISSING)), lambda value, _, slot=slot: slot.store(value))
                )  # type: ignore[misc]
            elif place in self.unread:
                self._changes.append(
                    (split(self._added(after)), lambda value, _, place=place: place.holder.extend(value))
                )  # type: ignore[misc]
            else:
                self._changes.append((split(list(after)), lambda value, _, place=place: place.fill(value)))  # type: ignore[misc]
        for path, copy, (_, old) in touched:
            (keys, parts), key = parts_of(copy), ("given", path)
            if old and type(old[0]) is Unread:
                self._changes.append(
                    (split(self._added(parts)), lambda value, table, key=key: table[key].extend(value))
                )  # type: ignore[misc]
            elif type(copy) is list:
                self._changes.append(
                    (split(parts), lambda value, table, key=key: table[key].__setitem__(slice(None), value))
                )  # type: ignore[misc]
                if path[0] == 0 and len(path) == 2 and _has_grown(old, parts) and not self.session.has_unconverted:
                    self.appended_arguments.append(path[1])
            else:
                self._changes.append(
                    (split(tuple(parts)), lambda value, table, key=key, keys=keys: _refill(table[key], keys, value))
                )  # type: ignore[misc]
        self._targets = [("given", path) for path, _, _ in touched]

    def _added(self, items: list[Any]) -> list[Any]:
        if not items or type(items[0]) is not Unread:
            self.session.note_unconverted()
        return items[1:]

    def finish(self, results: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any], values: list[Any]) -> Any:
        """Leaves Python's state as the call does, and returns its result. `values` are those of `state`."""
        table = Originals((args, kwargs, values))
        result = self._make_result(results, table)
        if self._changes:
            for key in self._targets:  # before any change moves them
                table[key]
            for value, (_, commit) in zip(
                [make(results, table) for make, _ in self._changes], self._changes, strict=True
            ):
                commit(value, table)
        if self._grad_mode is not None:
            torch.set_grad_enabled(self._grad_mode)
        if result is MISSING or (type(result) is tuple and any(x is MISSING for x in result)):
            raise UnboundLocalError("cannot access a local variable where it is not associated with a value")
        return result

    def report_notices(self, *, strict: bool) -> None:
        for file, line, message in self.session.notices:
            if strict:
                raise CaptureError(f"{message} ({file}:{line}).")
            warnings.warn_explicit(f"{message} ({file}:{line})", CaptureWarning, file, line)


class Growing:
    """A list argument that the function only appends to, so that what it holds is no part of the signature."""

    def __init__(self, items: list[Any], give_up: Callable[[], None]) -> None:
        self.items, self.give_up = items, give_up


def _is_unchanged(before: Any, after: Any) -> bool:
    return before[0] == after[0] and all(map(is_same, before[1], after[1]))


def _has_grown(before: list[Any], after: list[Any]) -> bool:
    return len(after) > len(before) and all(map(is_same, before, after))


def _holds_input(value: Any, depth: int = 4) -> bool:
    if is_input(value) or not depth or not is_composite(type(value)) or isinstance(value, torch.nn.Module):
        return is_input(value)
    return any(_holds_input(part, depth - 1) for part in parts_of(value)[1])


class _Fallbacks:
    """After an attempt has failed, chooses what the next one stages less of."""

    def __init__(self, plan: Plan, *, can_run_python: bool) -> None:
        self._plan, self._can_run_python = plan, can_run_python
        self._has_reported = torch.compiler.is_compiling()
        self._previous: Exception | None = None

    def recover(self, attempt: StagedCall, error: Exception) -> None:
        plan, session = self._plan, attempt.session
        numbers = {source.position for source in attempt.recording.number_sources}  # type: ignore[attr-defined]
        if isinstance(error, LimitError):
            raise self._previous or error
        is_refusal = isinstance(error, REFUSALS)
        if not is_refusal and error is session.raised and self._can_run_python:
            raise PythonRaises(error)
        if not is_refusal and not isinstance(error, Error) and numbers:
            plan.fixed_numbers |= numbers  # a recorded number may have gone where only a real one will do
            return
        if not is_refusal and session.has_options and self._can_run_python and not isinstance(error, Error):
            raise PythonRaises(error)
        if plan.reports_compilation:
            plan.reports_compilation = False
            error = self._previous or error
        elif isinstance(error, DataDependenceError | StateError) and not self._has_reported:
            self._previous, self._has_reported, plan.reports_compilation = error, True, True
            return
        self._previous = error
        if session.rolled:
            plan.unrolled[session.rolled[-1]] = f"later code needs its results in Python: {describe(error)}"
        elif session.has_options and not plan.is_minimal:
            plan.is_minimal, self._has_reported = True, torch.compiler.is_compiling()
        elif is_refusal and any(source.is_state for source in attempt.recording.number_sources):  # type: ignore[attr-defined]
            plan.fixed_numbers |= numbers
        else:
            raise error


def stage(call: Call, plan: Plan, *, is_reused: bool, can_run_python: bool) -> StagedCall:
    """Records the call, and leaves all state as it was. It may raise `RunEagerly`."""
    snapshot, fallbacks = Snapshot(call.roots), _Fallbacks(plan, can_run_python=can_run_python)

    def attempt() -> StagedCall:
        staged = StagedCall(call, snapshot, plan, is_reused=is_reused)
        try:
            staged.record(call)
        except Exception as error:
            fallbacks.recover(staged, error)
            raise Retrace(plan) from None
        return staged

    # Converted code has several frames for each of the user's.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    try:
        return record_until_stable(plan, attempt)
    finally:
        sys.setrecursionlimit(limit)
