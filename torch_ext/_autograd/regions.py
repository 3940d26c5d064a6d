"""What the backward passes of a loop and of a branch have in common."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from torch_ext import _C
from torch_ext._autograd.cotangent import Cotangent, Cotangents
from torch_ext._autograd.engine import Subgraph, made_before
from torch_ext._ir.array import Array
from torch_ext._storage.cells import Scope
from torch_ext._storage.history import AutogradNode, Edge, ErrorNode, InputNode, edge_of, gradient_error, with_history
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

    def __init__(self, scopes: Sequence[Scope], exits: Sequence[Edge | None], own_entries: Sequence[InputNode]) -> None:
        super().__init__()
        self.depth = current().builder.depth
        self._scopes = scopes
        self._exits = exits
        self._own_entries = own_entries
        self.is_outside = made_before(min(scope.sequence_number for scope in scopes))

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

    def record_template(self, forward: Scope, fill: Callable[[], Sequence[Array]]) -> Template:
        def fill_scope(scope: Scope) -> Sequence[Array]:
            scope.extents.update(forward.extents)
            scopes.append(scope)
            results = fill()
            if scope.outer_writes():
                raise gradient_error("A backward function or hook that writes to a tensor outside its loop or branch")
            return results

        scopes: list[Scope] = []
        with self._reopened(), torch.no_grad():
            region = current().record_region(fill_scope, is_template=True)
        return Template(region, scopes[0].successors)

    def reverse(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        raise NotImplementedError

    def backward(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        if current().builder.depth != self.depth:
            raise gradient_error("backward in a loop or a branch, through another that ran outside it,")
        produced = self.reverse(gradients, needed)
        if not torch.is_grad_enabled():
            return produced
        refusal = ErrorNode(
            "A second derivative through a loop or a branch",
            [*self.edges(), *(edge_of(x.tensor) for x in gradients.values())],
        )
        return [
            None if term is None else term._replace(tensor=with_history(term.tensor, Edge(refusal, k)))
            for k, term in enumerate(produced)
        ]
