"""Loops and branches over explicit carries, inside a recording or as programs of their own."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch_ext import _torch_private as private
from torch_ext._base import counters
from torch_ext._base.errors import UnsupportedError
from torch_ext._base.options import current_options
from torch_ext._control import branch, eager, leaves, loop_forms
from torch_ext._program.trace import make_trace
from torch_ext._torch_private import dynamo
from torch_ext._tracing.recording import Recording, active
from torch_ext._tracing.retrace import RunEagerly

_Carry = TypeVar("_Carry")


def runs_as_python() -> bool:
    """Returns whether a call from outside any recording must run its plain Python."""
    if current_options().eager:
        return True
    if (mode := private.foreign_mode()) is not None:
        counters.count("fallbacks", f"a whole call under {mode}")
    return mode is not None


@dynamo.never_traced
@private.hidden_from_dynamo
def _run(name: str, record: Callable[..., Any], as_python: Callable[..., Any] | None, *args: Any) -> Any:
    """Records into the open recording, or else records a program of its own and runs it."""
    if active.recording is not None:
        with active.recording.running(user_code=False):
            return record(active.recording, *args)
    if as_python and runs_as_python():
        return as_python(*args)
    counters.count("traces")
    try:
        trace, _ = make_trace(lambda recording: (record(recording, *args), ()), is_reused=False)
    except RunEagerly as reason:
        if as_python is None:
            raise UnsupportedError.at(f"{name} has no rows, and cannot be recorded because {reason}") from None
        counters.count("fallbacks", f"a whole {name}, because {reason}")
    else:
        try:
            return trace.run(name)
        finally:
            trace.release()
    return as_python(*args)


@private.hidden_from_dynamo
def fori_loop(lower: Any, upper: Any, body: Callable[[Any, _Carry], _Carry], init: _Carry) -> _Carry:
    return cast(_Carry, _run("fori_loop", loop_forms.record_fori_loop, eager.fori_loop, lower, upper, body, init))


@private.hidden_from_dynamo
def while_loop(cond: Callable[[_Carry], Any], body: Callable[[_Carry], _Carry], init: _Carry) -> _Carry:
    return cast(_Carry, _run("while_loop", loop_forms.record_while_loop, eager.while_loop, cond, body, init))


@private.hidden_from_dynamo
def scan(step: Callable[..., Any], init: Any, xs: Any, *, reverse: bool = False) -> tuple[Any, Any]:
    as_python = eager.scan if loop_forms.scan_length(xs) > 0 else None
    return cast(tuple[Any, Any], _run("scan", loop_forms.record_scan, as_python, step, init, xs, reverse))


def _record_cond(recording: Recording, pred: Any, *rest: Any) -> Any:
    return branch.record_cond(recording, leaves.truth_of(recording, pred, "cond's pred"), *rest)


@private.hidden_from_dynamo
def cond(pred: Any, on_true: Callable[..., Any], on_false: Callable[..., Any], *operands: Any) -> Any:
    return _run("cond", _record_cond, eager.cond, pred, on_true, on_false, operands)
