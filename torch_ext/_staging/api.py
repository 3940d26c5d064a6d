"""Loops and branches over explicit carries, inside a recording or as programs of their own."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch_ext import _torch_private as private
from torch_ext._base import counters
from torch_ext._base.errors import UnsupportedError
from torch_ext._base.options import current_options
from torch_ext._control import eager, loop_forms
from torch_ext._staging import calls, conds
from torch_ext._staging.attempts import stage
from torch_ext._staging.program import Call
from torch_ext._staging.running import RunAgain, Runner, in_python_after
from torch_ext._staging.session import Plan
from torch_ext._staging.sizes import GROWTH
from torch_ext._torch_private import dynamo
from torch_ext._tracing.recording import active, current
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
    call = Call(functools.partial(_record_inside, record), args, {}, has_inputs=False)
    codes: Any = (getattr(function, "__code__", type(function)) for function in args if callable(function))
    plan, printed = Plan(family=(name, *codes)), 0
    while True:
        counters.count("traces")
        try:
            staged = stage(call, plan, is_reused=False, can_run_python=as_python is not None)
        except RunEagerly as reason:
            if as_python is None:
                raise UnsupportedError.at(f"{name} has no rows, and cannot be recorded because {reason}") from None
            counters.count("fallbacks", f"a whole {name}, because {reason}")
            break
        try:
            staged.report_notices(strict=False)
            return staged.finish(Runner(staged, name).run((), printed), args, {}, [])
        except RunAgain as again:
            failure = again
        finally:
            staged.trace.release()
        if not failure.needs_room:
            counters.count("fallbacks", f"a whole {name}, after an error")
            return in_python_after(failure, as_python, args, {})
        plan.capacity_scale, printed = plan.capacity_scale * GROWTH, failure.printed
    return as_python(*args)


def _record_inside(record: Callable[..., Any], *args: Any) -> Any:
    with current().running(user_code=False):
        return record(current(), *args)


@calls.replaces(_record_inside)
def _as_it_is(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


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


@private.hidden_from_dynamo
def cond(pred: Any, on_true: Callable[..., Any], on_false: Callable[..., Any], *operands: Any) -> Any:
    record = conds.record_outermost if active.recording is None else conds.record
    return conds.with_inputs(_run("cond", record, eager.cond, pred, on_true, on_false, operands))
