"""Calls of composites on tensors of the lazy device, outside any loop."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._base.errors import OperandError
from torch_ext._device import pending
from torch_ext._device.dispatch import OpRecording
from torch_ext._device.expansions import replayed
from torch_ext._device.storage import is_on_device
from torch_ext._library.api import Use
from torch_ext._storage import history as gradients


def _record(use: Use, *operands: Any) -> Any:
    use.operands = list(operands)
    recording = OpRecording()
    with recording.activated():
        result = use.record(recording)
        recording.commit()
    if use.draws:
        pending.require_real_operands()  # a replay would not tell the backward pass of that
    return result


def _name_of(use: Use) -> str:
    return f"{use.definition[:2]} {use.structure!r} {use.attributes} {private.dtype_settings()}"


def _gradients(use: Use, needed: Sequence[bool], given: Sequence[Any], incoming: Sequence[torch.Tensor]) -> list[Any]:
    is_differentiated_again = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view for each, so that one tensor as two operands gets each part of its gradient once.
        operands = [x.view_as(x) if isinstance(x, torch.Tensor) else x for x in given]
        outputs = [leaf for leaf in private.tree_leaves(use.run_body(operands)) if isinstance(leaf, torch.Tensor)]
    pairs = [(output, gradient) for output, gradient in zip(outputs, incoming, strict=True) if output.requires_grad]
    if not pairs:
        return [None] * len(needed)
    wanted = list(itertools.compress(operands, needed))
    roots, seeds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(roots, wanted, seeds, allow_unused=True, create_graph=is_differentiated_again))
    return [next(found) if is_needed else None for is_needed in needed]


def _own_gradients(
    use: Use, needed: Sequence[bool], given: Sequence[Any], incoming: Sequence[torch.Tensor]
) -> list[Any]:
    """Returns them in storages of their own, and needs no history of the operands, so that it can be replayed."""
    operands = [x.detach().requires_grad_() if is_needed else x for x, is_needed in zip(given, needed, strict=True)]
    return [x if x is None else x.clone() for x in _gradients(use, needed, operands, incoming)]


class _OnDevice(torch.autograd.Function):
    """One op on the way forward. On the way back, the decomposition runs again and is differentiated."""

    @staticmethod
    def forward(ctx: Any, use: Use, whole: list[Any], *operands: Any) -> tuple[torch.Tensor, ...]:
        ctx.use = use
        ctx.save_for_backward(*(operand if isinstance(operand, torch.Tensor) else None for operand in operands))
        whole.append(replayed(_name_of(use), functools.partial(_record, use))(*operands))
        use.operands = [None if isinstance(operand, torch.Tensor) else operand for operand in operands]
        return tuple(leaf for leaf in private.tree_leaves(whole) if isinstance(leaf, torch.Tensor))

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if ctx.use.draws:
            raise gradients.gradient_error(f"backward through {ctx.use.definition.name}, which draws random numbers,")
        use, needed = ctx.use, ctx.needs_input_grad[2:]
        operands = [number if x is None else x for x, number in zip(ctx.saved_tensors, use.operands, strict=True)]
        if torch.is_grad_enabled():
            return None, None, *_gradients(use, needed, operands, incoming)
        kernel = replayed(f"backward of {_name_of(use)} for {needed}", functools.partial(_own_gradients, use, needed))
        return None, None, *kernel(operands, incoming)


def call_composite(use: Use) -> Any:
    if any(isinstance(x, torch.Tensor) and x.ndim and not is_on_device(x) for x in use.operands):
        raise OperandError.at(f"{use.definition.name} needs its tensors on one device", 'Move them with .to("ext").')
    pending.sync_if_due()
    whole: list[Any] = []
    outputs = iter(_OnDevice.apply(use, whole, *use.operands))
    return private.tree_map(lambda leaf: next(outputs) if isinstance(leaf, torch.Tensor) else leaf, whole[0])
