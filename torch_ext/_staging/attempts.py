"""Records a call, and after a failure records it again with less of its Python staged."""

import sys

import torch

from torch_ext._base.errors import DataDependenceError, Error, LimitError, StateError
from torch_ext._staging.loops import describe
from torch_ext._staging.program import Call, StagedCall
from torch_ext._staging.session import REFUSALS, Plan
from torch_ext._state.snapshot import Snapshot
from torch_ext._tracing.retrace import Retrace, RunEagerly, record_until_stable

_RECURSION_LIMIT = 6000


class PythonRaises(RunEagerly):
    """Recording has met an error that is probably the user's. Plain Python raises it after the right effects."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"recording it raised {describe(error)}")
        self.error = error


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
