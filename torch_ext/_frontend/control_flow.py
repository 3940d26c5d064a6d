"""The public control flow. A carry is any pytree of tensors and Python numbers."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from torch_ext import _torch_private as private
from torch_ext._base.errors import ArgumentError
from torch_ext._frontend.compile import transformed_calls
from torch_ext._frontend.transformed_calls import is_under_transform
from torch_ext._staging import api
from torch_ext._torch_private import dynamo

_Carry = TypeVar("_Carry")


def _require_functions(name: str, **functions: object) -> None:
    for role, function in functions.items():
        if not callable(function):
            raise ArgumentError.at(f"{name}'s {role} must be a function, but is a {type(function).__name__}")


def _forms_for_dynamo() -> Any:
    # Importing it imports Dynamo, which takes a second.
    from torch_ext._frontend import one_graph

    return one_graph


@dynamo.never_traced
@private.hidden_from_dynamo
def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not is_under_transform():
        return function(*args, **kwargs)
    return transformed_calls(function, function.__name__)(args, kwargs, function)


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
    return cast(_Carry, _call(api.fori_loop, lower, upper, body, init))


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
    return cast(_Carry, _call(api.while_loop, cond, body, init))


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
    return cast(tuple[_Carry, Any], _call(api.scan, step, init, xs, reverse=reverse))


@private.hidden_from_dynamo
def cond(pred: bool | torch.Tensor, on_true: Callable[..., Any], on_false: Callable[..., Any], *operands: Any) -> Any:
    """Chooses when the program runs::

        return on_true(*operands) if pred else on_false(*operands)

    Both functions are recorded, and only the chosen one runs. They must return the same shapes and dtypes.
    """
    _require_functions("cond", on_true=on_true, on_false=on_false)
    if dynamo.is_making_one_graph():
        return _forms_for_dynamo().cond(pred, on_true, on_false, *operands)
    return _call(api.cond, pred, on_true, on_false, *operands)
