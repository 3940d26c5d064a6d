"""torch.while_loop, torch.cond and torch's scan as ours. Each takes what torch's own operator is called with."""

from collections.abc import Callable, Sequence
from typing import Any

from torch_ext import _torch_private as private
from torch_ext._dispatch.function_mode import FunctionMode
from torch_ext._ops.table import Rules
from torch_ext._staging import api
from torch_ext._tracing.recording import Recording

rules = Rules()

Function = Callable[..., Any]


def _while_loop(cond: Function, body: Function, carried: Sequence[Any], extra: Sequence[Any], **_: Any) -> Any:
    return api.while_loop(lambda carry: cond(*carry, *extra), lambda carry: tuple(body(*carry, *extra)), tuple(carried))


def _cond(predicate: Any, on_true: Function, on_false: Function, operands: Sequence[Any]) -> Any:
    return api.cond(predicate, on_true, on_false, *operands)


def _scan(combine: Function, init: Sequence[Any], xs: Sequence[Any], additional_inputs: Sequence[Any], **_: Any) -> Any:
    def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = private.tree_leaves(combine(*carry, *rows, *additional_inputs))
        return results[: len(init)], results[len(init) :]

    carry, ys = api.scan(step, list(init), list(xs))
    return (*carry, *ys)


def _map(function: Function, xs: Sequence[Any], extra: Sequence[Any], **_: Any) -> Any:
    return api.scan(lambda _, rows: (None, function(*rows, *extra)), None, list(xs))[1]


FORMS: dict[str, Function] = {"while_loop": _while_loop, "cond": _cond, "scan": _scan, "map_impl": _map}


@rules.handles(*map(private.higher_order_op, FORMS))
def _record_form(recording: Recording, func: Any, *args: Any, **kwargs: Any) -> Any:
    with FunctionMode(recording):
        return FORMS[func.name()](*args, **kwargs)
