"""Derivatives of the backward pass of a loop, a branch or a batch.

That pass gives J(x)' g, and has no autograd graph of its own. But <u, J' g> is <g, J u>, and J u, the tangent, is a
loop, a branch or a batch again. So each derivative of the pass is a tangent and a first derivative of that.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torch_ext._autograd.cotangent import Cotangent, Cotangents, total_of
from torch_ext._autograd.engine import stopping_at, vjp
from torch_ext._autograd.forward import Tangents, aliased, same_memory
from torch_ext._dispatch.function_mode import saving_values
from torch_ext._storage.history import AutogradNode, Edge, edge_of, gradient_error
from torch_ext._tracing.saved_tensors import save


class Pushed(NamedTuple):
    """A region that also computes its tangents. Both are by the positions of the original's results."""

    tangents: dict[int, Cotangent]
    results: Mapping[int, Edge]


class Region(Protocol):
    def edges(self) -> Sequence[Edge | None]: ...
    def push(self, tangents: Tangents) -> Pushed: ...
    def has_python_backward(self) -> bool: ...


class TransposeNode(AutogradNode):
    """Its results are the gradients at `targets`."""

    def __init__(self, region: Region, gradients: dict[int, Cotangent], targets: Sequence[Edge]) -> None:
        super().__init__()
        self._region, self._targets = region, targets
        self._gradients = {k: (save(x.tensor), edge_of(x.tensor), x) for k, x in gradients.items()}

    def edges(self) -> Sequence[Edge | None]:
        return [*self._region.edges(), *(edge for _, edge, _ in self._gradients.values())]

    def _push(self, direction: Tangents) -> tuple[Pushed, list[Any], set[Edge | None]]:
        """Returns the tangent, the seeds that make it <g, J u>, and where the derivative of that by x must stop."""
        with torch.enable_grad():
            aliases = {edge: aliased(x.tensor) for edge, x in direction.items()}
            pushed = saving_values(
                self._region.push, {edge: x._replace(tensor=aliases[edge][0]) for edge, x in direction.items()}
            )
        seeds = [
            (edge_of(pushed.tangents[k].tensor), x._replace(tensor=same_memory(restore(), edge)))
            for k, (restore, edge, x) in self._gradients.items()
            if k in pushed.tangents
        ]
        return pushed, seeds, {*self._region.edges(), *(edge for _, edge in aliases.values())}

    def backward(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        pushed, seeds, ends = self._push({self._targets[k]: x for k, x in gradients.items()})
        own = self._region.edges()
        found = vjp(seeds, stopping_at(ends), {edge for edge, flag in zip(own, needed, strict=False) if edge and flag})
        of_operands = [total_of(found.pop(edge)) if edge in found else None for edge in own]
        return [*of_operands, *map(pushed.tangents.get, self._gradients)]

    def forward(self, tangents: Tangents) -> dict[int, Cotangent]:
        # This takes the second derivative for its own transpose, which that of a user's backward need not be.
        if self._region.has_python_backward():
            raise gradient_error("Forward mode over the gradient of a loop that calls a Function", "Use jacrev twice.")
        pushed, seeds, ends = self._push(
            {edge: tangents[edge] for edge in self._region.edges() if edge and edge in tangents}
        )
        seeds += [
            (pushed.results[k], tangents[edge])
            for k, (_, edge, _) in self._gradients.items()
            if edge and edge in tangents
        ]
        found = vjp(seeds, stopping_at(ends), set(self._targets))
        return {k: total_of(found[edge]) for k, edge in enumerate(self._targets) if edge in found}
