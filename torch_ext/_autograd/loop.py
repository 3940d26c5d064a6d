"""The gradient of a loop is a loop, which takes the steps in reverse."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_ext._autograd.engine import Subgraph, add_arrays, total_of, vjp
from torch_ext._autograd.regions import RegionBackward
from torch_ext._autograd.tape import ForwardLoop, Tape, row_of
from torch_ext._ir.array import Array, Shape, zeros
from torch_ext._storage.cells import Scope
from torch_ext._storage.history import Edge, Gradients, InputNode
from torch_ext._tracing.dynamic_tensor import Sizes, new_tensor, read, sizes_of
from torch_ext._tracing.recording import current


class CarriedGradient(NamedTuple):
    """A tensor that one step hands to the next: a carry, or an outer tensor that is written."""

    dtype: torch.dtype
    shape: Shape
    device: torch.device
    before: Edge | None  # the loop
    entry: InputNode  # at the start of a step
    exit: Edge | None  # at its end


class Stacked(NamedTuple):
    """An output of which each step gives one row."""

    edge: Edge
    row: Array


class _Total(NamedTuple):
    argument: Array
    sizes: Sizes
    device: torch.device


class LoopBackward(RegionBackward):
    """Its results are those of the flows, and then the stacked outputs."""

    def __init__(
        self, loop: ForwardLoop, body: Scope, flows: Sequence[CarriedGradient], stacked: Sequence[Stacked]
    ) -> None:
        exits = [*(flow.exit for flow in flows), *(output.edge for output in stacked)]
        super().__init__([body], exits, [flow.entry for flow in flows])
        self._loop, self._body, self._flows, self._stacked = loop, body, flows, stacked

    def edges(self) -> Sequence[Edge | None]:
        return [*(flow.before for flow in self._flows), *self.outer_edges]

    def _active_flows(self, given: Sequence[int]) -> list[int]:
        """Returns the carries whose gradient is not zero at every step. The others stay out, as 0 times NaN is NaN."""
        active = [k for k in given if k < len(self._flows)]
        roots = [self._exits[k] for k in given]
        while roots:
            reached = {edge.vertex for edge in Subgraph(roots, self.is_outside).exits}
            fresh = [k for k, flow in enumerate(self._flows) if flow.entry in reached and k not in active]
            active += fresh
            roots = [self._flows[k].exit for k in fresh]
        return sorted(active)

    def reverse(self, gradients: dict[int, torch.Tensor], needed: Sequence[bool]) -> Gradients:
        recording, count = current(), len(self._flows)
        active = {k: self._flows[k] for k in self._active_flows(sorted(gradients))}
        nothing = {k: zeros(flow.shape, flow.dtype) for k, flow in active.items()}
        incoming = {k: recording.read(gradient) for k, gradient in gradients.items()}
        if self._loop.steps == 0:
            return [gradients.get(k) for k in range(count)] + [None] * len(self.outer_edges)
        outer = [edge for edge, is_needed in zip(self.outer_edges, needed[count:], strict=True) if is_needed]
        carried = {k: self._argument_like(nothing[k]) for k in active}
        totals: dict[Edge, _Total] = {}

        def fill() -> list[Array]:
            seeds = [(flow.exit, recording.new_tensor(carried[k], device=flow.device)) for k, flow in active.items()]
            seeds += [
                (edge, recording.new_tensor(row_of(incoming[k], row), device=gradients[k].device))
                for k, (edge, row) in enumerate(self._stacked, count)
                if k in gradients
            ]
            entries = {k: Edge(flow.entry, 0) for k, flow in active.items()}
            found = vjp(seeds, self.is_outside, dict.fromkeys([*entries.values(), *outer]))
            results = [
                recording.read(total_of(found[edge])) if edge in found else nothing[k] for k, edge in entries.items()
            ]
            for edge in filter(found.__contains__, outer):
                first = found[edge][0]
                totals[edge] = _Total(self._argument_like(read(first)), sizes_of(first), first.device)
                results.append(totals[edge].argument)
                for term in found[edge]:
                    results[-1] = add_arrays(results[-1], read(term, totals[edge].sizes))
            return results

        step = self.record_template(self._body, fill)
        sums = [total.argument for total in totals.values()]
        initial = [*(incoming.get(k, nothing[k]) for k in active), *(zeros(x.shape, x.dtype) for x in sums)]
        finals = iter(Tape(self._loop, step).reverse([*carried.values(), *sums], initial))
        of_flows = {k: recording.new_tensor(next(finals), device=flow.device) for k, flow in active.items()}
        of_edges = {edge: new_tensor(next(finals), x.sizes, device=x.device) for edge, x in totals.items()}
        return [*map(of_flows.get, range(count)), *map(of_edges.get, self.outer_edges)]

    def _argument_like(self, value: Array) -> Array:
        return Array.of(current().builder.argument(value.type, self.depth))
