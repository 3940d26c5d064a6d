"""The gradient of a cond is a cond, in which the chosen branch is computed again."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

from torch_ext import _C
from torch_ext._autograd.cotangent import Cotangent, Cotangents, total_of
from torch_ext._autograd.engine import IsOutside, vjp
from torch_ext._autograd.forward import Tangents, jvp
from torch_ext._autograd.regions import RegionBackward, Template
from torch_ext._autograd.second_order import Pushed
from torch_ext._ir.array import Array, zeros
from torch_ext._storage.cells import Scope
from torch_ext._storage.history import Edge, edge_of, with_history
from torch_ext._tracing.dynamic_tensor import bounds_of, new_tensor, read, sizes_of
from torch_ext._tracing.recording import current

_Key = TypeVar("_Key")


class CondBackward(RegionBackward):
    def __init__(
        self,
        predicate: Array,
        scopes: Sequence[Scope],
        exits: Sequence[Sequence[Edge | None]],
        is_outside: IsOutside | None = None,
    ) -> None:
        """Keeps what the backward pass needs. `exits` has, for each branch, the edge of each result."""
        super().__init__(scopes, [edge for branch in exits for edge in branch], (), is_outside)
        self._predicate = predicate
        self._branches = list(zip(scopes, exits, strict=True))

    def edges(self) -> Sequence[Edge | None]:
        return self.outer_edges

    def _either(
        self, find: Callable[[Sequence[Edge | None]], dict[_Key, Cotangent]], *, is_tangent: bool
    ) -> tuple[dict[_Key, Cotangent], list[dict[_Key, Edge | None]]]:
        """Records a cond of what `find` gives on top of each branch. Also returns the edges of that in each."""
        recording = current()
        kinds = {}  # of what either branch gives
        certain: list[set[_Key]] = []  # for each branch, what it gives in every run
        edges: list[dict[_Key, Edge | None]] = []

        def record(scope: Scope, exits: Sequence[Edge | None]) -> Template:
            def fill() -> list[Array]:
                totals = find(exits)
                tensors = {key: total.zeroed() for key, total in totals.items()}
                kinds.update({key: (sizes_of(x), x.dtype, x.device) for key, x in tensors.items()})
                edges.append({key: edge_of(x) for key, x in tensors.items()})
                certain.append({key for key, total in totals.items() if total.present is None})
                return [array for key, total in totals.items() for array in (read(tensors[key]), total.flag())]

            return self.record_template(scope, fill, is_tangent=is_tangent)

        def region_for(template: Template, reached: Iterable[_Key]) -> _C.Region:
            def fill(_: Scope) -> list[Array]:
                made = template.replay()
                found = dict(zip(reached, zip(made[::2], made[1::2], strict=True), strict=True))
                return [
                    array
                    for key, (sizes, dtype, _) in kinds.items()
                    for array in found.get(key) or (zeros(bounds_of(sizes), dtype), zeros((), torch.bool))
                ]

            return recording.record_region(fill)

        regions = list(map(region_for, [record(*branch) for branch in self._branches], edges))
        made = list(map(Array.of, recording.builder.cond(self._predicate.value, *regions)))
        results = {
            key: Cotangent(
                new_tensor(value, sizes, device=device), None if key in certain[0] & certain[1] else flag, True
            )
            for (key, (sizes, _, device)), value, flag in zip(kinds.items(), made[::2], made[1::2], strict=True)
        }
        return results, edges

    def reverse(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        targets = dict.fromkeys(edge for edge, is_needed in zip(self.outer_edges, needed, strict=True) if is_needed)

        def find(exits: Sequence[Edge | None]) -> dict[Edge, Cotangent]:
            found = vjp([(exits[k], gradient) for k, gradient in gradients.items()], self.is_outside, targets)
            return {edge: total_of(terms) for edge, terms in found.items()}

        return list(map(self._either(find, is_tangent=False)[0].get, self.outer_edges))

    def push(self, tangents: Tangents) -> Pushed:
        seeds, is_outside = self._from_outside(tangents)

        def find(exits: Sequence[Edge | None]) -> dict[int, Cotangent]:
            return {k: x for k, x in enumerate(jvp(seeds, exits, self.is_outside)) if x is not None}

        results, edges = self._either(find, is_tangent=True)
        exits = [[*own, *map(added.get, results)] for (_, own), added in zip(self._branches, edges, strict=True)]
        node, count = CondBackward(self._predicate, self._scopes, exits, is_outside), len(self._branches[0][1])
        for position, (k, x) in enumerate(list(results.items()), count):
            if any(own[position] for own in exits):
                results[k] = x._replace(tensor=with_history(x.tensor, Edge(node, position)))
        return Pushed(results, {k: Edge(node, k) for k in range(count)})
