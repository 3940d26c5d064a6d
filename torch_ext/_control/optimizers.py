"""An optimizer's first step, which makes its state and differs from the later ones.

The step is recorded twice, without the state and with it, and a flag chooses between the two. So it is right wherever
it stands: in a loop with no steps, or in a branch that is first taken at the fourth.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from torch_ext import _C
from torch_ext._autograd.grad_attribute import Zeros, grad_state, root_leaf
from torch_ext._base.errors import StateError, UnsupportedError
from torch_ext._control.branch import record_cond
from torch_ext._ir.array import Array, check, constant, literal
from torch_ext._ir.strides import Geometry
from torch_ext._ops.table import Function, Rules
from torch_ext._storage.cells import CPU, Cell, Scope, View
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private import autograd
from torch_ext._tracing.recording import Recording, active
from torch_ext._tracing.retrace import Retrace

rules = Rules()

State = dict[torch.Tensor, dict[str, Any]]


def _copy_of(optimizer: Optimizer, **changes: Any) -> Optimizer:
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), **changes)
    return twin


def _one_at_a_time(optimizer: Optimizer) -> Optimizer:
    """Returns the optimizer with `foreach` and `fused` off.

    torch's ops on lists take no recorded numbers, and the compiler fuses the plain ones anyway.
    """
    if not all("foreach" in group for group in optimizer.param_groups):
        return optimizer
    return _copy_of(
        optimizer, param_groups=[group | {"foreach": False, "fused": False} for group in optimizer.param_groups]
    )


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _call_step(recording: Recording, optimizer: Optimizer) -> None:
    """Calls `step` without the hooks around it."""
    recording.autograd.is_stepping = True
    try:
        type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]
    finally:
        recording.autograd.is_stepping = False


class _NewState:
    """What the first step of one optimizer adds to its state."""

    device = CPU  # each tensor is moved where it belongs

    def __init__(self, recording: Recording, optimizer: Optimizer) -> None:
        self._recording, self._optimizer = recording, optimizer
        self.state = optimizer.state
        self.is_kept = recording.session is None or recording.session.outlives_call(optimizer.state)
        self._first_flag = literal(False, torch.bool, _C.Origin.DEVICE_DATA)
        self._flag = Cell(self._first_flag, Geometry((), ()), recording.scopes[0])
        self.views: dict[tuple[torch.Tensor, str], View] = {}
        self._others: dict[tuple[torch.Tensor, str], Any] = {}  # such as None

    def _run_step(self, added: dict[tuple[torch.Tensor, str], Any]) -> dict[tuple[torch.Tensor, str], Any]:
        """Steps a copy of the optimizer, and returns the entries of its state that are new or rebound."""
        state: State = collections.defaultdict(dict, {p: dict(entries) for p, entries in self._optimizer.state.items()})
        for (parameter, name), value in added.items():
            state[parameter][name] = value
        before = {(id(p), name): value for p, entries in state.items() for name, value in entries.items()}
        _call_step(self._recording, _copy_of(_one_at_a_time(self._optimizer), state=state))
        entries = {(p, name): value for p, named in state.items() for name, value in named.items()}
        return {key: value for key, value in entries.items() if before.get((id(key[0]), key[1]), before) is not value}

    def discover(self) -> None:
        recording = self._recording

        def try_step(_: Scope) -> list[Array]:
            for key, value in self._run_step({}).items():
                if key[1] in self._optimizer.state.get(key[0], ()):
                    raise self._rebinding_error(key[1])
                if not isinstance(value, torch.Tensor):
                    self._others[key] = value
                    continue
                view = recording.view_of(value)
                kind, geometry = (view.dtype, view.geometry.sizes), Geometry.dense(view.geometry.sizes)
                cell = Cell(root_leaf(recording, Zeros(*kind), *kind), geometry, recording.scopes[0], view.cell.device)
                self.views[key] = View(cell, geometry, view.dtype)
            return []

        recording.record_region(try_step)
        optimizer, fresh = self._optimizer, [p for p, _ in self.views]
        # The state of an optimizer that the recorded code has made is no one's afterwards.
        if self.is_kept:
            recording.assumptions.append(lambda _: not any(optimizer.state.get(parameter) for parameter in fresh))
            recording.epilogues.append(self)

    def entries(self) -> dict[tuple[torch.Tensor, str], Any]:
        """Returns the state as recorded tensors. The program checks that there has been a step."""
        flag = self._recording.scope.read(self._flag)
        if flag.value.is_same(self._first_flag.value):
            return {}
        check(flag, StateError, "An optimizer's state is read, but in this run it has taken no step")
        return self._others | {key: RecordedTensor.over(view) for key, view in self.views.items()}

    def _rebinding_error(self, name: str) -> Exception:
        return StateError.at(
            f"{type(self._optimizer).__name__} rebinds its state {name!r}, which would happen only when recorded",
            "Keep it in a tensor, and update that in place.",
        )

    def _first_step(self) -> None:
        recording = self._recording
        made = self._run_step({})
        if [(id(p), name) for p, name in made if (p, name) not in self._others] != [
            (id(p), name) for p, name in self.views
        ]:
            raise StateError.at("An optimizer's first step has gradients for other parameters here than elsewhere")
        for key, view in self.views.items():
            view.write(recording.scope, recording.read(made[key]))
        recording.scope.write(self._flag, constant(True, torch.bool))

    def _later_step(self) -> None:
        tensors = {key: RecordedTensor.over(view) for key, view in self.views.items()}
        for _, name in self._run_step(self._others | tensors):
            raise self._rebinding_error(name)

    def step(self) -> None:
        flag = self._recording.scope.read(self._flag)
        if flag.value.is_same(self._first_flag.value):
            self._first_step()
        elif flag.value.is_constant:
            self._later_step()
        else:
            with self._recording.running(user_code=False):
                record_cond(self._recording, flag, self._later_step, self._first_step, ())

    def finals(self) -> list[Array]:
        return [self._flag.value, *(view.cell.value for view in self.views.values())] if self.views else []

    def commit(self, arguments: Sequence[Any], finals: Sequence[torch.Tensor]) -> None:
        if finals[0]:
            pairs = zip(self.views.items(), finals[1:], strict=True)
            tensors = {key: x.to(view.cell.device) for (key, view), x in pairs}
            for (parameter, name), value in (tensors | self._others).items():
                self._optimizer.state[parameter][name] = value


def with_recorded_state(recording: Recording, optimizer: Optimizer) -> Optimizer:
    """Returns the optimizer, or a copy that also has the state which its first recorded step has made."""
    made = [new for new in recording.autograd.optimizer_states.values() if new.state is optimizer.state]
    if not made:
        return optimizer
    state: State = collections.defaultdict(dict, {p: dict(entries) for p, entries in optimizer.state.items()})
    for (parameter, name), value in (pair for new in made for pair in new.entries().items()):
        state[parameter][name] = value
    return _copy_of(optimizer, state=state)


def _step_alone(recording: Recording, optimizer: Optimizer, key: object) -> None:
    """Records the step of an optimizer, or of a copy with one parameter. `key` names its state."""
    states = recording.autograd.optimizer_states
    if key not in states and not all(optimizer.state.get(parameter) for parameter in _parameters_of(optimizer)):
        states[key] = _NewState(recording, optimizer)
        states[key].discover()
        if not states[key].views:
            del states[key]
    if key in states:
        states[key].step()
    else:
        _call_step(recording, _one_at_a_time(optimizer))


def _step_each_parameter(recording: Recording, optimizer: Optimizer) -> None:
    """Steps each parameter only in the runs in which it has a gradient."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            single = _copy_of(optimizer, param_groups=[group | {"params": [parameter]}])
            step = functools.partial(_step_alone, recording, single, (id(optimizer), id(parameter)))
            with recording.running(user_code=False):
                gradient = grad_state(recording, parameter)
                flag = gradient.uncertain_flag()
                gradient.is_assumed_present = True
                try:
                    recording.call(step) if flag is None else record_cond(recording, flag, step, lambda: None, ())
                finally:
                    gradient.is_assumed_present = False


def _has_uncertain_gradient(recording: Recording, optimizer: Optimizer) -> bool:
    known = (recording.autograd.grad_states.get(id(parameter)) for parameter in _parameters_of(optimizer))
    return any(state.uncertain_flag() is not None for state in known if state)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Takes the step itself where it makes state, and leaves torch an optimizer with nothing to do."""
    recording = active.recording
    if recording is None or not recording.is_user_code or recording.autograd.is_stepping:
        return None
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UnsupportedError.at("LBFGS cannot take a step in compiled code", "Compile its closure instead.")
    # torch's own treat each parameter alone. Another optimizer may not.
    is_separable = type(optimizer).__module__.startswith("torch.optim.")
    if not is_separable and all(optimizer.state.get(parameter) for parameter in _parameters_of(optimizer)):
        return (_one_at_a_time(optimizer), *args[1:]), kwargs
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    with torch.enable_grad():
        loss = closure() if closure else None
    specialisation = recording.specialisation
    if is_separable and not specialisation.steps_each_parameter and _has_uncertain_gradient(recording, optimizer):
        specialisation.steps_each_parameter = True
        raise Retrace(specialisation)
    if is_separable and specialisation.steps_each_parameter:
        _step_each_parameter(recording, optimizer)
    else:
        _step_alone(recording, optimizer, id(optimizer))
    return (_copy_of(optimizer, param_groups=[]),), {"closure": lambda: loss}


_add_hook = functools.cache(lambda: register_optimizer_step_pre_hook(_before_step))


@rules.handles(*autograd.PROFILER_ENTRIES)
def _announce(recording: Recording, func: Function, name: str, *args: Any) -> Any:
    """Adds our step hook when an optimizer first steps in a recording.

    An optimizer tells the profiler of its step before it runs its hooks. So torch is left alone until then.
    """
    if name.startswith("Optimizer.step"):
        _add_hook()
    return func(name, *args)
