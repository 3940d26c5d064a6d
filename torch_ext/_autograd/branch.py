"""The gradient of a cond is a cond, in which the chosen branch is computed again."""

from collections.abc import Sequence

import torch

from torch_ext import _C
from torch_ext._autograd.engine import total_of, vjp
from torch_ext._autograd.regions import RegionBackward, Template
from torch_ext._ir.array import Array, zeros
from torch_ext._storage.cells import Scope
from torch_ext._storage.history import Edge, Gradients
from torch_ext._tracing.dynamic_tensor import bounds_of, new_tensor, read, sizes_of
from torch_ext._tracing.recording import current


class CondBackward(RegionBackward):
    def __init__(self, predicate: Array, scopes: Sequence[Scope], exits: Sequence[Sequence[Edge | None]]) -> None:
        """Keeps what the backward pass needs. `exits` has, for each branch, the edge of each result."""
        super().__init__(scopes, [edge for branch in exits for edge in branch], ())
        self._predicate = predicate
        self._branches = list(zip(scopes, exits, strict=True))

    def edges(self) -> Sequence[Edge | None]:
        return self.outer_edges

    def reverse(self, gradients: dict[int, torch.Tensor], needed: Sequence[bool]) -> Gradients:
        recording = current()
        targets = dict.fromkeys(edge for edge, is_needed in zip(self.outer_edges, needed, strict=True) if is_needed)
        kinds = {}  # of the gradients that either branch gives

        def record(scope: Scope, exits: Sequence[Edge | None]) -> tuple[Template, list[Edge]]:
            reached: list[Edge] = []

            def fill() -> list[Array]:
                found = vjp([(exits[k], gradient) for k, gradient in gradients.items()], self.is_outside, targets)
                totals = {edge: total_of(terms) for edge, terms in found.items()}
                kinds.update({edge: (sizes_of(x), x.dtype, x.device) for edge, x in totals.items()})
                reached.extend(totals)
                return list(map(read, totals.values()))

            return self.record_template(scope, fill), reached

        def region_for(template: Template, reached: list[Edge]) -> _C.Region:
            def fill(_: Scope) -> list[Array]:
                found = dict(zip(reached, template.replay(), strict=True))
                return [
                    found[edge] if edge in found else zeros(bounds_of(kind[0]), kind[1]) for edge, kind in kinds.items()
                ]

            return recording.record_region(fill)

        regions = [region_for(*recorded) for recorded in [record(*branch) for branch in self._branches]]
        results = dict(zip(kinds, map(Array.of, recording.builder.cond(self._predicate.value, *regions)), strict=True))
        return [
            new_tensor(results[edge], kinds[edge][0], device=kinds[edge][2]) if edge in results else None
            for edge in self.outer_edges
        ]
