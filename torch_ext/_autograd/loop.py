"""The gradient of a loop is a loop, which takes the steps in reverse."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_ext import _C
from torch_ext._autograd.cotangent import Cotangent, Cotangents, add_arrays, any_present, total_of
from torch_ext._autograd.engine import IsOutside, Subgraph, vjp
from torch_ext._autograd.forward import Tangents, jvp
from torch_ext._autograd.regions import Effects, RegionBackward, Template, values_of
from torch_ext._autograd.second_order import Pushed
from torch_ext._autograd.tape import ForwardLoop, Tape, row_of, stored
from torch_ext._ir.array import Array, Shape, constant, zeros
from torch_ext._storage.cells import Scope
from torch_ext._storage.history import Edge, InputNode, edge_of, with_history
from torch_ext._tracing.array_loop import array_loop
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
    length: int


class _Total(NamedTuple):
    argument: Array
    flag: Array  # a carry that says whether any step has added to it
    is_certain: bool  # every step does
    sizes: Sizes
    device: torch.device


class LoopBackward(RegionBackward):
    """Its results are those of the flows, and then the stacked outputs."""

    def __init__(
        self,
        loop: ForwardLoop,
        body: Scope,
        flows: Sequence[CarriedGradient],
        stacked: Sequence[Stacked],
        is_outside: IsOutside | None = None,
    ) -> None:
        exits = [*(flow.exit for flow in flows), *(output.edge for output in stacked)]
        super().__init__([body], exits, [flow.entry for flow in flows], is_outside)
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
                for k, (edge, row, _) in enumerate(self._stacked, count)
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

    def push(self, tangents: Tangents) -> Pushed:
        seeds, is_outside = self._from_outside(tangents)
        initial = {
            k: tangents[flow.before] for k, flow in enumerate(self._flows) if flow.before and flow.before in tangents
        }
        reached = [set(Subgraph([flow.exit], self.is_outside).exits) for flow in self._flows]
        active, fresh = set(initial), {*seeds, *(Edge(self._flows[k].entry, 0) for k in initial)}
        while found := {k for k, ends in enumerate(reached) if k not in active and not ends.isdisjoint(fresh)}:
            active, fresh = active | found, {Edge(self._flows[k].entry, 0) for k in found}
        # The carries that have a tangent at every step, until a step shows otherwise.
        certain = {k for k, x in initial.items() if x.present is None}
        return record_until_stable(certain, lambda: self._push(seeds, initial, sorted(active), certain, is_outside))

    def _push(
        self,
        seeds: Tangents,
        initial: dict[int, Cotangent],
        active: list[int],
        certain: set[int],
        is_outside: IsOutside,
    ) -> Pushed:
        """Records the loop again with more carries: the tangents, the flags of some, and the rows of tangents."""
        recording, loop, count, absent = current(), self._loop, len(self._flows), zeros((), torch.bool)
        starts = {k: initial[k].zeroed() for k in initial}
        firsts = {
            k: read(starts[k]) if k in starts else zeros(self._flows[k].shape, self._flows[k].dtype) for k in active
        }
        carried = {k: self._argument_like(first) for k, first in firsts.items()}
        flags = {k: self._argument_like(absent) for k in active if k not in certain}
        entries = {k: InputNode() for k in active}
        ends: dict[int, torch.Tensor] = {}
        rows: dict[int, Array] = {}

        def fill() -> list[Array]:
            given = dict(seeds)
            for k, value in carried.items():
                tensor = recording.new_tensor(value, device=self._flows[k].device)
                tensor = with_history(tensor, Edge(entries[k], 0) if torch.is_grad_enabled() else None)
                given[Edge(self._flows[k].entry, 0)] = Cotangent(tensor, flags.get(k), True)
            found = {k: x for k, x in enumerate(jvp(given, self._exits, self.is_outside)) if x is not None}
            if lost := {k for k in certain if k not in found or found[k].present is not None}:
                certain.difference_update(lost)
                raise Retrace(certain)
            ends.update({k: x.zeroed() for k, x in found.items()})
            results = list(map(Array.of, _C.gradient.results_of(loop.body)))
            results += [read(ends[k]) if k in ends else zeros(x.shape, x.dtype) for k, x in carried.items()]
            results += [found[k].flag() if k in found else absent for k in flags]
            for k, (_, row, length) in enumerate(self._stacked, count):
                if k in ends:
                    rows[k] = self._argument_like(zeros((length, *(value := read(ends[k])).shape), value.dtype))
                    results += stored([rows[k]], row, [value]) if length else [rows[k]]
            return results

        body = self.record_template(self._body, fill, is_tangent=True)
        arguments = [*loop.arguments, *carried.values(), *flags.values(), *rows.values()]
        values = [*loop.initial, *firsts.values(), *(initial[k].flag() if k in initial else absent for k in flags)]
        values += [zeros(x.shape, x.dtype) for x in rows.values()]

        def replayed(template: Template, carries: Sequence[Array]) -> list[Array]:
            return template.replay(list(zip(values_of(arguments), values_of(carries), strict=True)), Effects.NONE)

        finals = array_loop(values, lambda *x: replayed(Template(loop.cond), x)[0], lambda *x: replayed(body, x))
        exits = {k: edge_of(x) for k, x in ends.items()}
        flows = [
            self._flows[k]._replace(before=recording.edge_of(starts.get(k)), entry=entries[k], exit=exits.get(k))
            for k in active
        ]
        stacked = {k: self._stacked[k - count]._replace(edge=edge) for k in rows if (edge := exits[k])}
        longer = loop._replace(initial=values, arguments=arguments, body=body.region, results=values_of(finals))
        node = LoopBackward(longer, self._body, [*self._flows, *flows], [*self._stacked, *stacked.values()], is_outside)
        own = {k: Edge(node, k if k < count else k + len(flows)) for k in range(len(self._exits))}
        edges = {k: Edge(node, position) for position, k in enumerate(active, count)}
        edges |= {k: Edge(node, position) for position, k in enumerate(stacked, len(own) + len(flows))}
        made = dict(zip((argument.value.stamp for argument in arguments), finals, strict=True))

        def tangent(k: int, argument: Array) -> Cotangent:
            tensor = recording.new_tensor(
                made[argument.value.stamp], device=(self._flows[k] if k < count else ends[k]).device
            )
            tensor = with_history(tensor, edges.get(k) if torch.is_grad_enabled() else None)
            return Cotangent(tensor, made[flags[k].value.stamp] if k in flags else None, True)

        return Pushed({k: tangent(k, argument) for k, argument in (carried | rows).items()}, own)

    def _argument_like(self, value: Array) -> Array:
        return Array.of(current().builder.argument(value.type, self.depth))
