"""Records `tx.cond`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._control import branch, leaves
from torch_ext._staging import branches, calls
from torch_ext._storage.aliases import ancestors
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording

Function = Callable[..., Any]


class GivesInput(BaseException):
    """The chosen branch returns memory from before the call. A program would give a copy, so Python must run it."""

    def __init__(self, recorded: Any) -> None:
        self._blanks = private.tree_map(
            lambda x: functools.partial(_converted, x.dtype, tuple(x.shape)) if _has_one_shape(x) else None, recorded
        )

    def with_recorded_types(self, result: Any) -> Any:
        """Makes the numbers in Python's result the tensors that the program would give."""
        return private.tree_map(lambda x, convert: convert(x) if convert else x, result, self._blanks)


def _has_one_shape(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, DynamicTensor)


def _converted(dtype: torch.dtype, shape: tuple[int, ...], leaf: Any) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor) and (leaf.dtype, leaf.shape) == (dtype, shape):
        return leaf
    return torch.empty(shape, dtype=dtype).fill_(leaf)


def record(
    recording: Recording,
    pred: Any,
    on_true: Function,
    on_false: Function,
    operands: tuple[Any, ...],
    results: dict[bool, Any] | None = None,
) -> Any:
    """Returns the merged result. `results` receives each branch's own."""
    predicate, own = leaves.truth_of(recording, pred, "cond's pred"), {} if results is None else results
    if recording.session is None:
        return branch.record_cond(recording, predicate, on_true, on_false, operands)

    def side(truth: bool) -> Any:
        own[truth] = calls.with_plain_result(on_true if truth else on_false)(*operands)
        return own[truth]

    first, second = (functools.partial(side, truth) for truth in (True, False))
    return branches.branch(
        Number.holding(predicate), first, second, None, [on_true, on_false, operands], is_explicit=True
    )


def record_outermost(recording: Recording, pred: Any, *rest: Any) -> Any:
    """Records a `cond` that plain Python calls. On the lazy device the choice is not known, so it gives copies."""
    results: dict[bool, Any] = {}
    merged = record(recording, pred, *rest, results)  # type: ignore[call-arg]
    if recording.device.is_lazy:
        return merged
    inputs = set(recording.input_cells())

    def may_be_input(leaf: Any) -> bool:
        if isinstance(leaf, RecordedTensor):
            cell = leaf.frame.cell if isinstance(leaf, DynamicTensor) else leaf.recorded_view.cell
            return not (isinstance(leaf, Number) or inputs.isdisjoint(ancestors(cell)))
        return isinstance(leaf, torch.Tensor)

    with private.plain_torch():
        if any(map(may_be_input, private.tree_leaves(results.get(bool(pred))))):
            raise GivesInput(merged)
    return merged
