"""The gradient of a cond is a cond, in which the chosen branch is computed again."""

from collections.abc import Sequence

import torch

from torch_ext import _C
from torch_ext._autograd.cotangent import Cotangent, Cotangents, total_of
from torch_ext._autograd.engine import vjp
from torch_ext._autograd.regions import RegionBackward, Template
from torch_ext._ir.array import Array, zeros
from torch_ext._storage.cells import Scope
from torch_ext._storage.history import Edge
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

    def reverse(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        recording = current()
        targets = dict.fromkeys(edge for edge, is_needed in zip(self.outer_edges, needed, strict=True) if is_needed)
        kinds = {}  # of the gradients that either branch gives
        certain: list[set[Edge]] = []  # for each branch, those that it gives in every run

        def record(scope: Scope, exits: Sequence[Edge | None]) -> tuple[Template, list[Edge]]:
            reached: list[Edge] = []

            def fill() -> list[Array]:
                found = vjp([(exits[k], gradient) for k, gradient in gradients.items()], self.is_outside, targets)
                totals = {edge: total_of(terms) for edge, terms in found.items()}
                kinds.update({edge: (sizes_of(x), x.dtype, x.device) for edge, (x, *_) in totals.items()})
                reached.extend(totals)
                certain.append({edge for edge, total in totals.items() if total.present is None})
                return [array for total in totals.values() for array in (read(total.zeroed()), total.flag())]

            return self.record_template(scope, fill), reached

        def region_for(template: Template, reached: list[Edge]) -> _C.Region:
            def fill(_: Scope) -> list[Array]:
                made = template.replay()
                found = dict(zip(reached, zip(made[::2], made[1::2], strict=True), strict=True))
                return [
                    array
                    for edge, (sizes, dtype, _) in kinds.items()
                    for array in found.get(edge) or (zeros(bounds_of(sizes), dtype), zeros((), torch.bool))
                ]

            return recording.record_region(fill)

        regions = [region_for(*recorded) for recorded in [record(*branch) for branch in self._branches]]
        made = list(map(Array.of, recording.builder.cond(self._predicate.value, *regions)))
        results = {
            edge: Cotangent(
                new_tensor(value, sizes, device=device), None if edge in certain[0] & certain[1] else flag, True
            )
            for (edge, (sizes, _, device)), value, flag in zip(kinds.items(), made[::2], made[1::2], strict=True)
        }
        return list(map(results.get, self.outer_edges))
