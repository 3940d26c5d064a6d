"""Loops and branches over explicit carries, inside a recording or as programs of their own."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from torch_ext import _torch_private as private
from torch_ext._base import counters
from torch_ext._base.options import current_options
from torch_ext._control import branch, eager, leaves, loop_forms
from torch_ext._program.trace import make_trace
from torch_ext._torch_private import dynamo
from torch_ext._tracing.recording import Recording, active

_Carry = TypeVar("_Carry")


def _is_eager() -> bool:
    return current_options().eager and active.recording is None


@dynamo.never_traced
@private.hidden_from_dynamo
def _record_and_run(name: str, record: Callable[..., Any], *args: Any) -> Any:
    """Records into the open recording, or else records a program of its own and runs it."""
    if active.recording is not None:
        with active.recording.running(user_code=False):
            return record(active.recording, *args)
    counters.count("traces")
    trace, _ = make_trace(lambda recording: (record(recording, *args), ()), is_reused=False)
    try:
        return trace.run(name)
    finally:
        trace.release()


@private.hidden_from_dynamo
def fori_loop(
    lower: int | torch.Tensor, upper: int | torch.Tensor, body: Callable[[Any, _Carry], _Carry], init: _Carry
) -> _Carry:
    if _is_eager():
        return cast(_Carry, eager.fori_loop(lower, upper, body, init))
    return cast(_Carry, _record_and_run("fori_loop", loop_forms.record_fori_loop, lower, upper, body, init))


@private.hidden_from_dynamo
def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    if _is_eager():
        return eager.while_loop(cond, body, init)
    return _record_and_run("while_loop", loop_forms.record_while_loop, cond, body, init)


@private.hidden_from_dynamo
def scan(step: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, *, reverse: bool = False) -> tuple[Any, Any]:
    if _is_eager() and loop_forms.scan_length(xs) > 0:
        return eager.scan(step, init, xs, reverse)
    result: tuple[Any, Any] = _record_and_run("scan", loop_forms.record_scan, step, init, xs, reverse)
    return result


@private.hidden_from_dynamo
def cond(pred: bool | torch.Tensor, on_true: Callable[..., Any], on_false: Callable[..., Any], *operands: Any) -> Any:
    if _is_eager():
        return eager.cond(pred, on_true, on_false, operands)

    def record(recording: Recording) -> Any:
        predicate = leaves.truth_of(recording, pred, "cond's pred")
        return branch.record_cond(recording, predicate, on_true, on_false, operands)

    return _record_and_run("cond", record)
