"""The gradient of a loop is a loop, which takes the steps in reverse."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_ext._autograd.cotangent import Cotangent, Cotangents, add_arrays, any_present, total_of
from torch_ext._autograd.engine import Subgraph, vjp
from torch_ext._autograd.regions import RegionBackward
from torch_ext._autograd.tape import ForwardLoop, Tape, row_of
from torch_ext._ir.array import Array, Shape, constant, zeros
from torch_ext._storage.cells import Scope
from torch_ext._storage.history import Edge, InputNode
from torch_ext._tracing.dynamic_tensor import Sizes, new_tensor, read, sizes_of
from torch_ext._tracing.recording import current
from torch_ext._tracing.retrace import Retrace, record_until_stable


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
    flag: Array  # a carry that says whether any step has added to it
    is_certain: bool  # every step does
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

    def reverse(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        count = len(self._flows)
        if self._loop.steps == 0:
            return [gradients.get(k) for k in range(count)] + [None] * len(self.outer_edges)
        outer = [edge for edge, is_needed in zip(self.outer_edges, needed[count:], strict=True) if is_needed]
        # The carries that have a gradient at every step, until a step shows otherwise.
        certain = {k for k, gradient in gradients.items() if k < count and gradient.present is None}
        return record_until_stable(certain, lambda: self._reverse(gradients, outer, certain))

    def _reverse(self, gradients: dict[int, Cotangent], outer: list[Edge], certain: set[int]) -> Cotangents:
        recording, count = current(), len(self._flows)
        active = {k: self._flows[k] for k in self._active_flows(sorted(gradients))}
        nothing, absent = {k: zeros(flow.shape, flow.dtype) for k, flow in active.items()}, zeros((), torch.bool)
        incoming = {k: recording.read(gradient.zeroed()) for k, gradient in gradients.items()}
        carried = {k: self._argument_like(nothing[k]) for k in active}
        flags = {k: self._argument_like(absent) for k in active if k not in certain}
        totals: dict[Edge, _Total] = {}
        given_by_each_step: set[int] = set()

        def fill() -> list[Array]:
            seeds = [
                (flow.exit, Cotangent(recording.new_tensor(carried[k], device=flow.device), flags.get(k), True))
                for k, flow in active.items()
            ]
            seeds += [
                (
                    edge,
                    Cotangent(recording.new_tensor(row_of(incoming[k], row), device=x.tensor.device), x.present, True),
                )
                for k, (edge, row) in enumerate(self._stacked, count)
                if (x := gradients.get(k))
            ]
            entries = {k: Edge(flow.entry, 0) for k, flow in active.items()}
            found = vjp(seeds, self.is_outside, dict.fromkeys([*entries.values(), *outer]))
            earlier = {k: total_of(found[edge]) for k, edge in entries.items() if edge in found}
            given_by_each_step.update(k for k, total in earlier.items() if total.present is None)
            if not certain <= given_by_each_step:
                certain.intersection_update(given_by_each_step)
                raise Retrace(certain)
            results = [recording.read(earlier[k].zeroed()) if k in earlier else nothing[k] for k in active]
            results += [earlier[k].flag() if k in earlier else absent for k in flags]
            for edge in filter(found.__contains__, outer):
                first, present = found[edge][0].tensor, any_present(found[edge])
                total = totals[edge] = _Total(
                    self._argument_like(read(first)),
                    self._argument_like(absent),
                    present is None,
                    sizes_of(first),
                    first.device,
                )
                value = total.argument
                for term in found[edge]:
                    value = add_arrays(value, read(term.zeroed(), total.sizes))
                results += [value, constant(True, torch.bool) if present is None else total.flag | present]
            return results

        step = self.record_template(self._body, fill)
        sums = [array for total in totals.values() for array in (total.argument, total.flag)]
        initial = [incoming.get(k, nothing[k]) for k in active]
        initial += [gradients[k].flag() if k in gradients else absent for k in flags]
        initial += [zeros(x.shape, x.dtype) for x in sums]
        finals = iter(Tape(self._loop, step).reverse([*carried.values(), *flags.values(), *sums], initial))
        tensors = {k: recording.new_tensor(next(finals), device=flow.device) for k, flow in active.items()}
        present = {k: next(finals) for k in flags}
        runs = self._loop.runs
        of_flows = {
            k: Cotangent(x, None if runs and k in given_by_each_step else present.get(k), True)
            for k, x in tensors.items()
        }
        of_edges = {}
        for edge, total in totals.items():
            tensor, flag = new_tensor(next(finals), total.sizes, device=total.device), next(finals)
            of_edges[edge] = Cotangent(tensor, None if runs and total.is_certain else flag, True)
        return [*map(of_flows.get, range(count)), *map(of_edges.get, self.outer_edges)]

    def _argument_like(self, value: Array) -> Array:
        return Array.of(current().builder.argument(value.type, self.depth))
