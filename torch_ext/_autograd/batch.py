"""A batch: code that is recorded for one lane, and then made to serve all. Its derivatives are batched in the same way.

So a lane's gradient is what a Python loop over the batch would give it, whatever the other lanes do.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from torch_ext import _C
from torch_ext._autograd.cotangent import Cotangent, Cotangents, total_of
from torch_ext._autograd.engine import IsOutside, vjp
from torch_ext._autograd.forward import Tangents, jvp
from torch_ext._autograd.regions import RegionBackward, values_of
from torch_ext._autograd.second_order import Pushed
from torch_ext._base.errors import DataDependenceError
from torch_ext._ir.array import Array
from torch_ext._ir.dtypes import code_of
from torch_ext._ir.sources import Source
from torch_ext._storage.cells import Scope
from torch_ext._storage.history import Edge, InputNode, edge_of, with_history
from torch_ext._tracing.dynamic_tensor import new_tensor, read, sizes_of
from torch_ext._tracing.recording import current


class _Lane(Source):
    def fetch(self, arguments: Sequence[object]) -> torch.Tensor:
        raise DataDependenceError.at("A value of one lane of vmap is used after vmap has returned", "Return it.")


class Batch:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self._graph = _C.gradient.Batch(lanes)

    def lane_of(self, whole: Array) -> Array:
        leaf = current().builder.data((code_of(whole.dtype), whole.shape[1:]), _C.Origin.TENSOR, 0, (), _Lane())
        self._graph.bind(leaf, whole.value)
        return Array.of(leaf)

    @contextlib.contextmanager
    def recording_lane(self, scope: Scope, results: list[Array]) -> Iterator[None]:
        """Records into a scope, and then batches its effects, its writes, and what has been added to `results`."""
        recording = current()
        outer, lanes = recording.scope, recording.lanes
        scope.successors, scope.merges_loops = list(outer.successors), outer.merges_loops
        recording.lanes = lanes * self.lanes
        try:
            with recording.inside(scope, has_region=False):
                yield
        finally:
            recording.lanes = lanes
        values, added = values_of([*results, *scope.after.values()]), scope.successors[len(outer.successors) :]
        outer.successors += self._graph.run(recording.builder, values, scope.effects, added)
        scope.effects = []
        outer.inherit_reads(scope)

    def value_of(self, lane: Array) -> tuple[Array, bool]:
        """Returns what a lane's value has become, and whether that has the lanes as its first dimension."""
        value, is_batched = self._graph.operand_for(lane.value)
        return Array.of(value), is_batched

    def stacked(self, lane: Array) -> Array:
        value, is_batched = self.value_of(lane)
        return value if is_batched else value.broadcast((self.lanes, *value.shape), range(1, value.ndim + 1))

    def summed(self, lane: Array) -> Array:
        return Array.of(self._graph.sum(current().builder, self.stacked(lane).value))

    def in_any_lane(self, flag: Array | None) -> Array | None:
        return None if flag is None else self.stacked(flag).reduce("max")


class Entry(NamedTuple):
    """An operand that has lanes."""

    whole: Edge
    lane: Edge


def lane_tensor(batch: Batch, whole: torch.Tensor, entries: list[Entry]) -> torch.Tensor:
    """Returns one lane of a tensor whose first dimension has them, and adds its history to `entries`."""
    recording, edge = current(), current().edge_of(whole)
    tensor = recording.new_tensor(batch.lane_of(recording.read(whole)), device=whole.device)
    if edge is None:
        return tensor
    entries.append(Entry(edge, Edge(InputNode(), 0)))
    return with_history(tensor, entries[-1].lane)


class BatchBackward(RegionBackward):
    """Each of its results has the lanes."""

    def __init__(
        self,
        batch: Batch,
        scope: Scope,
        entries: Sequence[Entry],
        exits: Sequence[Edge | None],
        is_outside: IsOutside | None = None,
    ) -> None:
        super().__init__([scope], exits, [entry.lane.vertex for entry in entries], is_outside)
        self._batch, self._entries = batch, entries

    def edges(self) -> Sequence[Edge | None]:
        return [*(entry.whole for entry in self._entries), *self.outer_edges]

    @contextlib.contextmanager
    def _on_top(self, results: list[Array]) -> Iterator[None]:
        scope = Scope()
        with self._reopened(), self._batch.recording_lane(scope, results):
            scope.merges_loops = False  # the forward loops have been batched already
            scope.extents.update(self._scopes[0].extents)
            yield
            self._require_no_writes(scope)

    def reverse(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        recording, batch = current(), self._batch
        ends = [*(entry.lane for entry in self._entries), *self.outer_edges]
        results: list[Array] = []
        with torch.no_grad():
            wholes = {k: x._replace(tensor=x.zeroed().detach(), is_zeroed=True) for k, x in gradients.items()}
            with self._on_top(results):
                seeds = [
                    (self._exits[k], x._replace(tensor=lane_tensor(batch, x.tensor, []))) for k, x in wholes.items()
                ]
                found = vjp(seeds, self.is_outside, {edge for edge, flag in zip(ends, needed, strict=True) if flag})
                totals = {edge: total_of(terms) for edge, terms in found.items()}
                lanes = {edge: (read(x.zeroed()), sizes_of(x.tensor), x.tensor.device) for edge, x in totals.items()}
                results += [*(lane for lane, _, _ in lanes.values()), *(x.flag() for x in totals.values())]

        def gradient(position: int, edge: Edge) -> Cotangent:
            lane, sizes, device = lanes[edge]
            if position < len(self._entries):
                tensor = recording.new_tensor(batch.stacked(lane), device=device)
            else:
                tensor = new_tensor(batch.summed(lane), sizes, device=device)
            return Cotangent(tensor, batch.in_any_lane(totals[edge].present), True)

        return [gradient(k, edge) if edge in totals else None for k, edge in enumerate(ends)]

    def push(self, tangents: Tangents) -> Pushed:
        recording, batch, entries = current(), self._batch, list(self._entries)
        seeds, is_outside = self._from_outside(tangents)
        results: list[Array] = []
        with self._on_top(results):
            for whole, lane in self._entries:
                if whole in tangents:
                    seeds[lane] = tangents[whole]._replace(tensor=lane_tensor(batch, tangents[whole].tensor, entries))
            found = {k: x for k, x in enumerate(jvp(seeds, self._exits, self.is_outside)) if x is not None}
            tensors = {k: x.zeroed() for k, x in found.items()}
            results += [*map(recording.read, tensors.values()), *(x.flag() for x in found.values())]
        exits = [*self._exits, *map(edge_of, tensors.values())]
        node = BatchBackward(batch, self._scopes[0], entries, exits, is_outside)
        made = {}
        for position, ((k, x), value) in enumerate(zip(found.items(), results, strict=False), len(self._exits)):
            tensor = recording.new_tensor(batch.stacked(value), device=x.tensor.device)
            made[k] = Cotangent(
                with_history(tensor, exits[position] and Edge(node, position)), batch.in_any_lane(x.present), True
            )
        return Pushed(made, {k: Edge(node, k) for k in range(len(self._exits))})
