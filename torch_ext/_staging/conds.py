"""Records `tx.cond`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from torch_ext import _torch_private as private
from torch_ext._control import branch, leaves
from torch_ext._ir.array import Array, where
from torch_ext._ir.sources import Captured
from torch_ext._staging import branches, calls
from torch_ext._storage.aliases import links_of
from torch_ext._storage.cells import View
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private import autograd
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording

Function = Callable[..., Any]


class _WithInputs(NamedTuple):
    """What a program gives for a `cond` whose results may be memory from before the call."""

    result: Any  # with copies of that memory
    offsets: list[Tensor]  # for each such view: where it starts in its storage, or -1 if it was not chosen
    restore: Callable[[Any, list[Tensor]], Any]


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


def _input_views(recording: Recording, leaf: Any) -> Iterator[tuple[Tensor, View, Array]]:
    """Yields each input that the leaf may be exactly a view of, with that view and the condition."""
    if type(leaf) is not RecordedTensor:
        return
    captured = {x.cell: x.source.tensor for x in recording.inputs if isinstance(x.source, Captured)}
    for link in links_of(leaf.cell) if leaf.recorded_view.is_whole else ():
        if link.is_exact and link.view.cell in captured:
            yield captured[link.view.cell], link.view, link.holds


def _viewed_input(recording: Recording, view: Tensor) -> Tensor | None:
    """Returns the input to which a view's gradient goes, if that is certain."""
    base = autograd.base_of(view)
    inputs = [x for x in recording.captured_tensors() if x.requires_grad and autograd.base_of(x) is base]
    is_certain = len(inputs) == 1 and autograd.has_history_of_base(view) and not recording.autograd.hooks
    return inputs[0] if is_certain and view.grad_fn is not None and autograd.has_history_of_base(inputs[0]) else None


def record_outermost(recording: Recording, pred: Any, *rest: Any) -> Any:
    """Records a `cond` that plain Python calls. The lazy device does not know the choice, and links its results."""
    results: dict[bool, Any] = {}
    merged = record(recording, pred, *rest, results)  # type: ignore[call-arg]
    flat, structure = private.tree_flatten(merged)
    is_lazy = recording.device.is_lazy
    with private.plain_torch():
        chosen = flat if is_lazy else leaves.leaves_like(structure, results.get(bool(pred))) or ()
    own = {k: x for k, x in enumerate(chosen) if isinstance(x, Tensor) and not isinstance(x, RecordedTensor)}
    views, offsets = [], []
    for position, (leaf, given) in enumerate(zip(flat, chosen, strict=False)):
        if is_lazy or position in own or not isinstance(given, Tensor):
            continue
        base = _viewed_input(recording, given) if given.requires_grad else None
        for tensor, view, holds in _input_views(recording, leaf):
            offset = view.shifted(view.geometry.offset)
            views.append((position, tensor if base is None else base, view.geometry, base is None, given.requires_grad))
            offsets.append(recording.new_tensor(where(holds, offset, -1)))

    def restore(result: Any, starts: list[Tensor]) -> Any:
        made = private.tree_leaves(result)
        for (position, tensor, geometry, is_detached, has_gradient), start in zip(views, map(int, starts), strict=True):
            if start < 0:
                continue
            view = (tensor.detach() if is_detached else tensor).as_strided(*geometry[:2], start)
            if has_gradient and is_detached:  # its gradient goes through the program
                made[position].data = view
            else:
                made[position] = view
        return private.tree_unflatten([own.get(k, x) for k, x in enumerate(made)], structure)

    return _WithInputs(merged, offsets, restore) if own or views else merged


def with_inputs(result: Any) -> Any:
    """Takes what the program of `record_outermost` gives, and puts the chosen tensors in place of their copies."""
    return result.restore(result.result, result.offsets) if type(result) is _WithInputs else result
