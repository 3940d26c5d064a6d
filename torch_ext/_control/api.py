"""The public control flow. A carry is any pytree of tensors and Python numbers."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from torch_ext import _events
from torch_ext import _torch_private as private
from torch_ext._control import branch, eager, leaves, loop_forms
from torch_ext._errors import ArgumentError
from torch_ext._gradient import optimizers  # noqa: F401  (it registers itself)
from torch_ext._options import current_options
from torch_ext._record.recording import Recording, active
from torch_ext._torch_private import dynamo
from torch_ext._trace import make_trace

_Carry = TypeVar("_Carry")


def _require_functions(name: str, **functions: object) -> None:
    for role, function in functions.items():
        if not callable(function):
            raise ArgumentError.at(f"{name}'s {role} must be a function, but is a {type(function).__name__}")


def _is_eager() -> bool:
    return current_options().eager and active.recording is None


def _forms_for_dynamo() -> Any:
    # Importing it imports Dynamo, which takes a second.
    from torch_ext._control import one_graph

    return one_graph


@dynamo.never_traced
@private.hidden_from_dynamo
def _record_and_run(name: str, record: Callable[..., Any], *args: Any) -> Any:
    """Inside other recorded code it becomes a part of that. Otherwise it is a program of its own."""
    if active.recording is not None:
        with active.recording.running(user_code=False):
            return record(active.recording, *args)
    _events.count("traces")
    trace, _ = make_trace(lambda recording: (record(recording, *args), ()), is_reused=False)
    try:
        return trace.run(name)
    finally:
        trace.release()


@private.hidden_from_dynamo
def fori_loop(
    lower: int | torch.Tensor, upper: int | torch.Tensor, body: Callable[[Any, _Carry], _Carry], init: _Carry
) -> _Carry:
    """Runs this loop as one native program::

        carry = init
        for i in range(lower, upper):
            carry = body(i, carry)
        return carry

    The bounds are ints or 0-dim tensors. `i` computes as a Python int does and works as an index, but Python
    cannot branch on it. The body must return the shapes and dtypes that it was given. A number in the carry
    comes back as a tensor.
    """
    _require_functions("fori_loop", body=body)
    if dynamo.is_making_one_graph():
        return cast(_Carry, _forms_for_dynamo().fori_loop(lower, upper, body, init))
    arguments = lower, upper, body, init
    result: _Carry = (
        eager.fori_loop(*arguments)
        if _is_eager()
        else _record_and_run("fori_loop", loop_forms.record_fori_loop, *arguments)
    )
    return result


@private.hidden_from_dynamo
def while_loop(cond: Callable[[_Carry], Any], body: Callable[[_Carry], _Carry], init: _Carry) -> _Carry:
    """Runs this loop as one native program::

        carry = init
        while cond(carry):
            carry = body(carry)
        return carry

    `cond` returns one bool. The carry is as in `fori_loop`.
    """
    _require_functions("while_loop", cond=cond, body=body)
    if dynamo.is_making_one_graph():
        return cast(_Carry, _forms_for_dynamo().while_loop(cond, body, init))
    arguments = cond, body, init
    result: _Carry = (
        eager.while_loop(*arguments)
        if _is_eager()
        else _record_and_run("while_loop", loop_forms.record_while_loop, *arguments)
    )
    return result


@private.hidden_from_dynamo
def scan(
    step: Callable[[_Carry, Any], tuple[_Carry, Any]], init: _Carry, xs: Any, *, reverse: bool = False
) -> tuple[_Carry, Any]:
    """Runs this loop as one native program::

        carry, ys = init, []
        for x in xs:
            carry, y = step(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    `xs` and `y` may be pytrees, and `y` may be None. With `reverse` the rows are visited from the last to the
    first, and `ys[k]` still belongs to `xs[k]`.
    """
    _require_functions("scan", step=step)
    if dynamo.is_making_one_graph():
        return cast(tuple[_Carry, Any], _forms_for_dynamo().scan(step, init, xs, reverse))
    if _is_eager() and loop_forms.scan_length(xs) > 0:
        return eager.scan(step, init, xs, reverse)
    result: tuple[_Carry, Any] = _record_and_run("scan", loop_forms.record_scan, step, init, xs, reverse)
    return result


@private.hidden_from_dynamo
def cond(pred: bool | torch.Tensor, on_true: Callable[..., Any], on_false: Callable[..., Any], *operands: Any) -> Any:
    """Chooses when the program runs::

        return on_true(*operands) if pred else on_false(*operands)

    Both functions are recorded, and only the chosen one runs. They must return the same shapes and dtypes.
    """
    _require_functions("cond", on_true=on_true, on_false=on_false)
    if dynamo.is_making_one_graph():
        return _forms_for_dynamo().cond(pred, on_true, on_false, *operands)
    if _is_eager():
        return eager.cond(pred, on_true, on_false, operands)

    def record(recording: Recording) -> Any:
        predicate = leaves.truth_of(recording, pred, "cond's pred")
        return branch.record_cond(recording, predicate, on_true, on_false, operands)

    return _record_and_run("cond", record)
