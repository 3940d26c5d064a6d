"""The functions of torch that take lists, or give Python values."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_ext._base.errors import UnsupportedError
from torch_ext._staging import access, calls, lists
from torch_ext._staging.branches import truth
from torch_ext._staging.forms import Scalar, number_dtype
from torch_ext._staging.session import session_now
from torch_ext._staging.values import Rows, has_rows, require_read
from torch_ext._tracing.concrete import is_knowable
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.number import Number
from torch_ext._tracing.random_state import recorded_generator
from torch_ext._tracing.user_generator import user_generator

Function = Callable[..., Any]


@calls.replaces(torch.stack, torch.cat, torch.concat, torch.concatenate)
def _join(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not (args and has_rows(args[0])) or "out" in kwargs:
        return calls.call_as_is(function, *args, **kwargs)
    require_read(args[0])
    dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
    return (lists.stack if function is torch.stack else lists.cat)(args[0], dim)


@calls.replaces(torch.vstack, torch.hstack, torch.row_stack)
def _join_by_rank(function: Function, items: Any, /, **kwargs: Any) -> Any:
    if not has_rows(items) or kwargs:
        return calls.call_as_is(function, items, **kwargs)
    require_read(items)
    rank = lists.rank_of_items(items)
    if function is torch.hstack:
        return lists.stack(items) if rank == 0 else lists.cat(items, int(rank > 1))
    return lists.cat(items) if rank > 1 else lists.stack(items) if rank == 1 else lists.stack(items)[:, None]


@calls.replaces(torch.tensor, torch.as_tensor)
def _tensor(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not (args and has_rows(args[0])):
        return calls.call_foreign(function, *args, **kwargs)
    require_read(args[0])
    made = lists.tensor(args[0], args[1] if len(args) > 1 else kwargs.get("dtype"))
    return made.to(kwargs.get("device") or made.device).requires_grad_() if kwargs.get("requires_grad") else made


@calls.replaces_methods(torch.Tensor, "tolist")
def _to_list(method: Any) -> Any:
    session, tensor = session_now(), method.__self__
    if not isinstance(tensor, DynamicTensor) and (
        tensor.is_complex() or is_knowable(session.recording.read(tensor), keeps_state=True)
    ):
        return method()
    return lists.from_tensor(tensor)


@calls.replaces(torch.nonzero, torch.argwhere, torch.where, torch.masked_select)
@calls.replaces_methods(torch.Tensor, "nonzero argwhere masked_select")
def _find(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Gives a result whose length is data."""
    owner, name = getattr(function, "__self__", None), function.__name__
    operands: Any = (owner, *args) if isinstance(owner, torch.Tensor) else args
    is_plain = len(operands) == 1 + (name == "masked_select") and kwargs.keys() <= {"as_tuple"}
    is_plain = is_plain and all(
        isinstance(x, torch.Tensor) and not isinstance(x, DynamicTensor) and x.ndim for x in operands
    )
    if not is_plain or is_knowable(session_now().recording.read(operands[-1])):
        return calls.call_as_is(function, *args, **kwargs)
    if name == "masked_select":
        return lists.select_by_mask(*(x.flatten() for x in torch.broadcast_tensors(*operands)))
    positions = access.positions_of(operands[0] != 0)
    return positions if name == "where" or kwargs.get("as_tuple") else torch.stack(positions, 1)


def _distinct(input: torch.Tensor, is_sorted: bool, return_inverse: bool = False, return_counts: bool = False) -> Any:
    values, order = input.flatten().sort() if is_sorted else (input.flatten(), None)
    is_first = torch.cat([values.new_ones(1, dtype=torch.bool), values[1:] != values[:-1]])
    groups, firsts = is_first.cumsum(0) - 1, lists.positions_in(is_first)
    results = [values.detach()[firsts]]
    if return_inverse:
        results.append((groups if order is None else groups.scatter(0, order, groups)).view(input.shape))
    if return_counts:
        results.append(torch.zeros_like(groups).index_add(0, groups, torch.ones_like(groups))[groups[firsts]])
    return tuple(results) if len(results) > 1 else results[0]


@calls.replaces(torch.unique, torch.unique_consecutive)
@calls.replaces_methods(torch.Tensor, "unique unique_consecutive")
def _unique(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Gives a result whose length is data."""
    owner, is_sorted = getattr(function, "__self__", None), function.__name__ == "unique"
    names = ["input", *["sorted"] * is_sorted, "return_inverse", "return_counts", "dim"]
    named: dict[str, Any] = (
        dict(zip(names, (owner, *args) if isinstance(owner, torch.Tensor) else args, strict=False)) | kwargs
    )
    x, dim = named.get("input"), named.pop("dim", None)
    named.pop("sorted", None)
    is_plain = isinstance(x, torch.Tensor) and not isinstance(x, DynamicTensor) and named.keys() <= set(names)
    if not (is_plain and x.numel() and (dim is None or x.ndim == 1)) or is_knowable(session_now().recording.read(x)):  # type: ignore[union-attr, arg-type]
        return calls.call_as_is(function, *args, **kwargs)
    return _distinct(is_sorted=is_sorted, **named)


_STATISTICS: dict[Any, Function] = {np.mean: torch.mean, np.sum: torch.sum, np.min: torch.min, np.max: torch.max}
_STATISTICS |= {np.std: lambda x: x.std(correction=0), np.var: lambda x: x.var(correction=0)}
_STATISTICS |= {statistics.mean: torch.mean, statistics.fmean: torch.mean}


@calls.replaces(*_STATISTICS)
def _statistic(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Summarises a list of recorded floats, as of losses."""
    items = args[0] if len(args) == 1 and not kwargs and type(args[0]) in (list, tuple) else ()
    require_read(items)
    are_floats = all(
        x.form == Scalar(torch.float64) if isinstance(x, Rows) else number_dtype(x) is torch.float64 for x in items
    )
    if not (are_floats and any(isinstance(x, Rows | Number) for x in items)):
        return calls.call_foreign(function, *args, **kwargs)
    return _STATISTICS[function](lists.tensor(list(items), torch.float64)).item()


@calls.replaces(torch.equal, torch.allclose)
@calls.replaces_methods(torch.Tensor, "equal allclose")
def _compare(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner = getattr(function, "__self__", None)
    operands: Any = (owner, *args) if isinstance(owner, torch.Tensor) else args
    first, second, *rest = operands
    if function.__name__ == "equal":
        return first.shape == second.shape and truth((first == second).all())
    return truth(torch.isclose(first, second, *rest, **kwargs).all())


@calls.replaces(torch.autograd.grad)
def _gradients(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return access.with_optional_gradients(session_now(), lambda: calls.call_as_is(function, *args, **kwargs))


@calls.replaces(torch.manual_seed)
def _seed(_: Function, seed: Any) -> Any:
    return recorded_generator().manual_seed(seed)  # type: ignore[union-attr]


@calls.replaces(torch.Generator)
def _new_generator(_: Function, /, *args: Any, **kwargs: Any) -> torch.Generator:
    """Makes one generator for all runs, which each run resets."""
    generator = torch.Generator(*args, **kwargs)
    _generator_method(generator.manual_seed, generator.initial_seed())
    return generator


@calls.replaces_methods(torch.Generator, "manual_seed set_state get_state seed initial_seed")
def _generator_method(method: Any, /, *args: Any) -> Any:
    recording, generator, name = session_now().recording, method.__self__, method.__name__
    if generator is torch.default_generator:
        return getattr(recorded_generator(), name)(*args)
    if name in ("seed", "initial_seed"):
        raise UnsupportedError.at(f"Compiled code cannot call a generator's {name}()", "Call it before.")
    with recording.running(user_code=False):
        recording.start_op()
        if (state := user_generator(recording, generator)) is None:
            return method(*args)
        if name == "get_state":
            return recording.new_tensor(state.get_state())
        (argument,) = args
        if name == "set_state":
            state.set_state(recording.read(argument))
        elif isinstance(argument, torch.Tensor):
            state.manual_seed(recording.read(argument).to(torch.int64))
        else:
            state.set_state(recording.read(recording.lift(torch.Generator().manual_seed(argument).get_state())))
    return generator
