"""The gradient of a composite is that of its decomposition, which is recorded again for it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._autograd.cotangent import Cotangent, Cotangents, total_of
from torch_ext._autograd.engine import IsOutside, made_before, stopping_at, vjp
from torch_ext._autograd.forward import Tangents, jvp
from torch_ext._dispatch.function_mode import FunctionMode
from torch_ext._storage.history import AutogradNode, Edge, with_history
from torch_ext._torch_private import autograd
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import current
from torch_ext._tracing.saved_tensors import save


class CompositeBackward(AutogradNode):
    """Its results are the leaves of what `body` returns."""

    def __init__(self, body: Callable[[list[Any]], Any], operands: Sequence[Any]) -> None:
        super().__init__()
        self._body = body
        are_tensors = [isinstance(x, torch.Tensor) and not isinstance(x, Number) for x in operands]
        self._saved = [
            save(x) if is_tensor else lambda x=x: x for x, is_tensor in zip(operands, are_tensors, strict=True)
        ]
        self._edges = [current().edge_of(x) for x in operands]

    def edges(self) -> Sequence[Edge | None]:
        return self._edges

    def _record_again(self) -> tuple[list[Any], IsOutside]:
        is_older, is_operand = made_before(autograd.next_sequence_number()), stopping_at(self._edges)
        with torch.enable_grad(), FunctionMode(current()):
            operands = [with_history(restore(), edge) for restore, edge in zip(self._saved, self._edges, strict=True)]
            results = private.tree_leaves(self._body(operands))
        return list(map(current().edge_of, results)), lambda vertex: is_operand(vertex) or is_older(vertex)

    def forward(self, tangents: Tangents) -> dict[int, Cotangent]:
        return {k: x for k, x in enumerate(jvp(tangents, *self._record_again())) if x is not None}

    def backward(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        exits, is_outside = self._record_again()
        seeds = [(exits[k], gradient) for k, gradient in gradients.items()]
        found = vjp(
            seeds, is_outside, {edge for edge, is_needed in zip(self._edges, needed, strict=True) if edge and is_needed}
        )
        # One tensor as two operands gets its whole gradient as the first.
        return [total_of(found.pop(edge)) if edge in found else None for edge in self._edges]
