"""Records a call of Python code as a program, together with what the call does to Python's state."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import CaptureError, CaptureWarning, user_line
from torch_ext._ir.array import Array, graph
from torch_ext._ir.dtypes import code_of
from torch_ext._ir.sources import NumberArgument, TensorArgument, geometry_of, is_sparse
from torch_ext._ir.strides import Geometry
from torch_ext._program.trace import record_once
from torch_ext._staging.calls import with_plain_result
from torch_ext._staging.changes import StateChanges
from torch_ext._staging.inputs import Originals, StateInputs, copies_in, is_input
from torch_ext._staging.loop_state import LoopState
from torch_ext._staging.results import Splitter
from torch_ext._staging.runtime import callee
from torch_ext._staging.session import LoopReport, Plan, Session
from torch_ext._staging.values import Unread
from torch_ext._state.places import MISSING
from torch_ext._state.snapshot import Snapshot
from torch_ext._torch_private import modules
from torch_ext._tracing.number import NumberOfCall
from torch_ext._tracing.number_rules import Span
from torch_ext._tracing.recording import Recording, require_recordable
from torch_ext._tracing.retrace import Retrace
from torch_ext._tracing.size_number import number_for


class Call:
    """`function(*args, **kwargs)`. With `arguments`, the leaves of those two, their tensors and floats are inputs."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, has_inputs: bool
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.arguments: list[Any] = []
        # By position: a tensor's Geometry or an int's formula, where that is symbolic.
        self.symbolic_sizes: dict[int, Any] = {}
        self.structure: private.TreeSpec | None = None
        if has_inputs:
            self.arguments, self.structure = private.tree_flatten((args, kwargs))
        name = (
            "self" if isinstance(function, torch.nn.Module) else getattr(function, "__name__", type(function).__name__)
        )
        others = self.arguments if has_inputs else args
        self.roots = [
            (name, function),
            *(("an argument", x) for x in others),
            *(("a hook", x) for x in modules.GLOBAL_HOOKS),
        ]


class _Session(Session):
    """Also stages the bodies of our own loop functions, for the layer below."""

    converted = staticmethod(with_plain_result)
    is_one_loop = False  # the call is one of those, and has not started, so that its snapshot serves that too

    def state_of_loop(self, functions: list[tuple[str, Any]], steps: Span) -> LoopState:
        line = user_line()
        self.loops[line.file, line.line] = LoopReport(line.file, line.line, True, "")
        is_current, self.is_one_loop = self.is_one_loop, False
        snapshot = self.snapshot if is_current and not self.regions else Snapshot(functions)
        return LoopState(self, snapshot, (line.file, line.line), steps, is_plain=False)


def _stand_in(recording: Recording, position: int, tensor: torch.Tensor, geometry: Geometry | None) -> torch.Tensor:
    with private.plain_torch():
        require_recordable(tensor, recording)
        geometry = geometry or geometry_of(tensor)._replace(offset=0)
    source = TensorArgument(position)
    return recording.stand_in(tensor, recording.add_input(source, tensor, geometry), source)


def _number(recording: Recording, position: int, value: float, *, is_state: bool) -> NumberOfCall:
    dtype = torch.int64 if type(value) is int else torch.float64
    source = NumberArgument(position, dtype, is_state=is_state)
    recording.number_sources.append(source)
    return NumberOfCall.holding(Array.of(recording.builder.data((code_of(dtype), ()), _C.Origin.TENSOR, 0, (), source)))  # type: ignore[return-value]


class StagedCall:
    """One attempt at recording a call. `finish` completes each run of its program."""

    def __init__(self, call: Call, snapshot: Snapshot, plan: Plan, *, is_reused: bool) -> None:
        self.plan, self.snapshot = plan, snapshot
        self.recording = Recording(is_reused=is_reused, specialisation=plan)
        self.recording.is_exported = plan.is_exported
        self.session = _Session(self.recording, plan)
        self.session.snapshot = snapshot
        self.state = StateInputs(plan.inputs, snapshot)
        self.unread = [place for place, is_unread in plan.appended.items() if is_unread]
        self._grad_mode: bool | None = None  # as the call leaves it, if it changes that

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

    def _stand_ins(
        self, arguments: Sequence[Any], own_count: int, sizes: dict[int, Any]
    ) -> tuple[list[Any], list[Array]]:
        recording, given, declared = self.recording, list(arguments), []
        stand_ins: dict[int, torch.Tensor] = {}
        for position, argument in enumerate(arguments):
            is_state = position >= own_count
            is_number = is_input(argument) if is_state else isinstance(argument, float)
            if isinstance(argument, torch.Tensor) and not is_sparse(argument) and (not is_state or is_input(argument)):
                # An exported program has a parameter for each argument, even if two examples are one tensor.
                if id(argument) not in stand_ins or not recording.is_reused:
                    stand_ins[id(argument)] = _stand_in(recording, position, argument, sizes.get(position))
                    declared.append(recording.inputs[-1].leaf)
                given[position] = stand_ins[id(argument)]
            elif position in sizes:
                given[position] = number_for(sizes[position])
            elif is_number and position not in self.plan.fixed_numbers:
                given[position] = _number(recording, position, argument, is_state=is_state)
                declared.append(given[position].recorded_view.cell.value)
        return given, declared

    def _record(self, call: Call) -> tuple[list[torch.Tensor], list[Array]]:
        session, values, count = self.session, self.state.values(), len(call.arguments)
        given, declared = self._stand_ins(
            [*call.arguments, *(self.state.leaves(values) or ())], count, call.symbolic_sizes
        )
        args, kwargs = (
            private.tree_unflatten(given[:count], call.structure) if call.structure else (call.args, call.kwargs)
        )
        state = self.state.with_leaves(values, iter(given[count:]))
        for (place, key), value in zip(self.state.slots, state, strict=True):
            place.put(key, value)
        for place in self.unread:
            place.fill([self._unread(functools.partial(self.plan.appended.__setitem__, place, False))])
        lists = {k: [self._unread(x.give_up)] for k, x in enumerate(call.args) if type(x) is Growing}
        args = tuple(lists.get(k, x) for k, x in enumerate(args))
        originals = tuple(x.items if type(x) is Growing else x for x in call.args), call.kwargs, values
        copies = list(copies_in(originals, (args, kwargs, state)))
        self.changes = StateChanges(session, [(path, x) for path, x in copies if len(path) > 1])

        session.is_one_loop = call.structure is None
        result = self.recording.call(callee(call.function), *args, **kwargs)

        session.check_copies()
        self.changes.find()
        if self.recording.is_reused and self.changes.add_inputs():
            raise Retrace(self.plan)
        splitter = Splitter(session, {id(x): ("given", path) for path, x in copies if len(path) > 1})
        if self.plan.is_exported:
            self.result_names = splitter.split_for_export(result)
            self.changes.note_for_export(splitter.tensors)
        else:
            self.make_result = splitter.split(result, copies_inputs=True, changed=self.changes.changed_objects())
            self.changes.split(splitter)
        self.changes_state = bool(self.changes)
        return splitter.tensors, declared

    def _unread(self, give_up: Callable[[], None]) -> Unread:
        def on_read() -> NoReturn:
            give_up()
            raise Retrace(self.plan)

        self.session.has_staged_values = True
        self.session.unread.append(Unread(on_read))
        return self.session.unread[-1]  # type: ignore[no-any-return]

    @property
    def only_gives_results(self) -> bool:
        """Returns whether `finish` is no more than `make_result`."""
        return not (self.changes_state or self.session.has_staged_values) and self._grad_mode is None

    def finish(self, results: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any], values: list[Any]) -> Any:
        """Leaves Python's state as the call does, and returns its result. `values` are those of `state`."""
        table = Originals()
        table.given = args, kwargs, values
        result = self.make_result(results, table)
        if self.changes_state:
            self.changes.commit(results, table)
        if self._grad_mode is not None:
            torch.set_grad_enabled(self._grad_mode)
        if self.session.has_staged_values and any(
            x is MISSING for x in (result if type(result) is tuple else [result])
        ):
            raise UnboundLocalError("cannot access a local variable where it is not associated with a value")
        return result

    def forget_state(self) -> None:
        """Drops what only recording needs, so that it keeps no object alive."""
        self.snapshot = self.session.snapshot = Snapshot(())
        self.session.carried.clear()
        self.plan.effect_results.clear()

    def report_notices(self, *, strict: bool) -> None:
        for file, line, message in self.session.notices:
            if strict:
                raise CaptureError(f"{message} ({file}:{line}).")
            warnings.warn_explicit(f"{message} ({file}:{line})", CaptureWarning, file, line)


class Growing:
    """A list argument that the function only appends to, so that what it holds is no part of the signature."""

    def __init__(self, items: list[Any], give_up: Callable[[], None]) -> None:
        self.items, self.give_up = items, give_up
