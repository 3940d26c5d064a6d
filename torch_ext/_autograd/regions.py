"""What the backward passes of a loop and of a branch have in common."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from torch_ext import _C
from torch_ext._autograd.cotangent import Cotangent, Cotangents, total_of
from torch_ext._autograd.engine import IsOutside, Subgraph, made_before, stopping_at
from torch_ext._autograd.forward import Tangents, aliased, same_memory
from torch_ext._autograd.second_order import Pushed, TransposeNode
from torch_ext._ir.array import Array
from torch_ext._storage.cells import Scope
from torch_ext._storage.history import AutogradNode, Edge, InputNode, edge_of, gradient_error
from torch_ext._torch_private import autograd
from torch_ext._tracing.recording import current

Effects = _C.gradient.Effects
Pairs = Sequence[tuple[_C.Value, _C.Value]]


def values_of(arrays: Sequence[Array]) -> list[_C.Value]:
    return [array.value for array in arrays]


class Template(NamedTuple):
    """A region that is in no graph, and is only replayed. It may hold the nodes of another at its depth."""

    region: _C.Region
    successors: Pairs = ()

    def replay(self, substitutions: Pairs = (), effects: Effects = Effects.OUTERMOST) -> list[Array]:
        replayed = _C.gradient.replay(current().builder, self.region, substitutions, self.successors, effects)
        return [Array.of(value) for value in replayed]


class RegionBackward(AutogradNode):
    """The autograd node of a loop or a branch. It records nothing unless a gradient reaches it."""

    def __init__(
        self,
        scopes: Sequence[Scope],
        exits: Sequence[Edge | None],
        own_entries: Sequence[InputNode],
        is_outside: IsOutside | None = None,
    ) -> None:
        super().__init__()
        self.depth = current().builder.depth
        self._scopes = scopes
        self._exits = exits
        self._own_entries = own_entries
        self.is_outside = is_outside or made_before(min(scope.sequence_number for scope in scopes))

    @functools.cached_property
    def outer_edges(self) -> list[Edge]:
        """Returns the edges of the outer tensors that the regions read."""
        return [edge for edge in Subgraph(self._exits, self.is_outside).exits if edge.vertex not in self._own_entries]

    @contextlib.contextmanager
    def _reopened(self) -> Iterator[None]:
        """Makes the forward scopes readable again.

        A Function's context may hold tensors and numbers of the forward pass.
        """
        for scope in self._scopes:
            scope.is_open = True
        try:
            yield
        finally:
            for scope in self._scopes:
                scope.is_open = False

    @staticmethod
    def _require_no_writes(scope: Scope) -> None:
        if scope.outer_writes():
            raise gradient_error("A backward function or hook that writes to a tensor outside its loop or branch")

    def record_template(
        self, forward: Scope, fill: Callable[[], Sequence[Array]], *, is_tangent: bool = False
    ) -> Template:
        def fill_scope(scope: Scope) -> Sequence[Array]:
            scope.extents.update(forward.extents)
            scopes.append(scope)
            scope.merges_loops = not is_tangent
            results = fill()
            self._require_no_writes(scope)
            return results

        scopes: list[Scope] = []
        with self._reopened(), torch.set_grad_enabled(is_tangent and torch.is_grad_enabled()):
            region = current().record_region(fill_scope, is_template=True)
        return Template(region, scopes[0].successors)

    def reverse(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        raise NotImplementedError

    def push(self, tangents: Tangents) -> Pushed:
        """Records the region again, together with its tangents. In grad mode that can be differentiated too."""
        raise NotImplementedError

    def _from_outside(self, tangents: Tangents) -> tuple[dict[Edge, Cotangent], IsOutside]:
        """Returns the tangents of the outer tensors, and the test for a region that reads both."""
        seeds = {edge: tangents[edge] for edge in self.outer_edges if edge in tangents}
        seeds = {
            edge: x._replace(tensor=aliased(x.tensor)[0]) if x.tensor.requires_grad else x for edge, x in seeds.items()
        }
        return seeds, stopping_at([*self.outer_edges, *(edge_of(x.tensor) for x in seeds.values())])

    def has_python_backward(self) -> bool:
        return any(
            vertex.has_python_backward() if isinstance(vertex, RegionBackward) else autograd.is_python_node(vertex)
            for vertex in Subgraph(self._exits, self.is_outside).edges
        )

    def _require_own_depth(self) -> None:
        if current().builder.depth != self.depth:
            raise gradient_error("backward in a loop or a branch, through another that ran outside it,")

    def forward(self, tangents: Tangents) -> dict[int, Cotangent]:
        self._require_own_depth()
        return self.push(tangents).tangents

    def backward(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        self._require_own_depth()
        produced = self.reverse(gradients, needed)
        if not torch.is_grad_enabled():
            return produced
        terms = collections.defaultdict(list)
        for edge, term, is_needed in zip(self.edges(), produced, needed, strict=True):
            if edge and term is not None and is_needed:
                terms[edge].append(term)
        node, totals = TransposeNode(self, gradients, list(terms)), {}
        for position, (edge, parts) in enumerate(terms.items()):
            total = total_of(parts)
            totals[edge] = total._replace(tensor=same_memory(total.tensor, Edge(node, position)))
        return [totals.pop(edge) if edge in totals else None for edge in self.edges()]
