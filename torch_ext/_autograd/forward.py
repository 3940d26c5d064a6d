"""Forward mode, along torch's own autograd graph.

A node of that graph knows only its backward function, which is linear in the gradient. So the derivative of that
function by the gradient is the node's tangent, and every op keeps torch's conventions in both modes.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_ext._autograd.cotangent import Cotangent, Cotangents, total_of
from torch_ext._autograd.engine import IsOutside, Subgraph, made_between, run_node, vjp, zeros_for
from torch_ext._storage.history import AutogradNode, Edge, InputNode, edge_of, with_history
from torch_ext._torch_private import autograd
from torch_ext._tracing.dynamic_tensor import over, parts_of
from torch_ext._tracing.recording import current

# A tangent too may be absent in some runs, and so has the same type.
Tangents = Mapping[Edge, Cotangent]


class NoTangentRuleError(Exception):
    """Only torch's own forward mode gives this code its meaning."""


class AliasNode(AutogradNode):
    """Passes derivatives on as they are. One transform stops here, and those around it go on."""

    def __init__(self, edge: Edge | None) -> None:
        super().__init__()
        self.edge = edge

    def edges(self) -> Sequence[Edge | None]:
        return [self.edge]

    def backward(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        return [gradients[0]]

    def forward(self, tangents: Tangents) -> dict[int, Cotangent]:
        return dict(enumerate(tangents.values()))


def same_memory(tensor: torch.Tensor, edge: Edge | None) -> torch.Tensor:
    """Returns another tensor over the same elements, with this history."""
    return with_history(over(*parts_of(tensor)), edge)


def aliased(tensor: torch.Tensor) -> tuple[torch.Tensor, Edge]:
    edge = Edge(AliasNode(current().edge_of(tensor)), 0)
    return same_memory(tensor, edge), edge


def _through_node(node: autograd.Node, tangents: Cotangents) -> dict[int, Cotangent]:
    if autograd.has_own_jvp(node):
        raise NoTangentRuleError
    stand_ins = {k: zeros_for(result) for k, result in enumerate(autograd.forward_results(node))}
    entries = {k: Edge(InputNode(), 0) for k, x in stand_ins.items() if x is not None and autograd.can_have_gradient(x)}
    start = autograd.next_sequence_number()
    try:
        with torch.enable_grad():
            given = {k: Cotangent(with_history(stand_ins[k], edge)) for k, edge in entries.items()}  # type: ignore[arg-type]
            produced = run_node(node, given, calls_hooks=False)
        seeds = [(edge_of(x.tensor), tangent) for x, tangent in zip(produced, tangents, strict=True) if x is not None]
        found = vjp(seeds, made_between(start, autograd.next_sequence_number()), set(entries.values()))
    except RuntimeError as error:
        if autograd.is_about_missing_derivative(error):
            raise NoTangentRuleError from error
        raise
    return {k: total_of(found[edge]) for k, edge in entries.items() if edge in found}


def _operands_first(graph: Subgraph, vertices: set[Any]) -> Iterator[Any]:
    done: set[Any] = set()
    pending = [(vertex, False) for vertex in graph.edges if vertex in vertices]
    while pending:
        vertex, is_ready = pending.pop()
        if is_ready:
            yield vertex
        elif vertex not in done:
            done.add(vertex)
            pending.append((vertex, True))
            pending += [(edge.vertex, False) for edge in graph.edges[vertex] if edge and edge.vertex in vertices]


def jvp(seeds: Tangents, roots: Sequence[Edge | None], is_outside: IsOutside) -> list[Cotangent | None]:
    """Returns the tangent of each root, given those of some edges that are outside."""
    graph, known = Subgraph(roots, is_outside), dict(seeds)
    for vertex in _operands_first(graph, graph.leading_to(seeds)):
        edges = graph.edges[vertex]
        if given := {edge: known[edge] for edge in edges if edge in known}:
            is_ours = isinstance(vertex, AutogradNode)
            made = (
                vertex.forward(given)
                if is_ours
                else _through_node(vertex, [edge and given.get(edge) for edge in edges])
            )
            known.update((Edge(vertex, position), tangent) for position, tangent in made.items())
    return [root and known.get(root) for root in roots]
