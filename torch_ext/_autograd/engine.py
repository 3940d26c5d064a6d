"""Records a backward pass, by running the nodes of torch's graph on recorded gradients.

torch's own engine cannot do it: it would not stop at the edge of a loop's body, and it would write to real `.grad`s.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from torch_ext._autograd.cotangent import Cotangent, Cotangents, any_present, total_of
from torch_ext._dispatch.function_mode import FunctionMode, saving_values
from torch_ext._state.snapshot import Snapshot
from torch_ext._storage.history import AutogradNode, Edge, InputNode, Leaf, edge_to, gradient_error
from torch_ext._torch_private import autograd
from torch_ext._tracing.dynamic_tensor import as_extent, sizes_of
from torch_ext._tracing.recording import current

Seeds = Iterable[tuple[Edge | None, Cotangent | None]]
IsOutside = Callable[[Any], bool]


def _age(vertex: Any) -> int:
    return vertex.sequence_number if isinstance(vertex, AutogradNode) else autograd.sequence_number(vertex)


def made_before(moment: int) -> IsOutside:
    """Tells the vertices that are older than a sequence number, or real, from those of a body."""
    real = current().autograd.real_nodes
    return lambda vertex: vertex in real or _age(vertex) < moment


def made_between(start: int, end: int) -> IsOutside:
    """The same for vertices that have just been made. Some others may pass for them, as each thread counts anew."""
    return lambda vertex: not start <= _age(vertex) <= end


def stopping_at(edges: Iterable[Edge | None]) -> IsOutside:
    return {edge.vertex for edge in edges if edge}.__contains__


def _edges_of(vertex: Any) -> Sequence[Edge | None]:
    return (
        vertex.edges()
        if isinstance(vertex, AutogradNode)
        else [edge_to(*pair, sees_accumulation=not current().is_finished) for pair in vertex.next_functions]
    )


class Subgraph:
    """The autograd nodes that some edges reach without going outside."""

    def __init__(self, roots: Iterable[Edge | None], is_outside: IsOutside) -> None:
        self.edges: dict[Any, Sequence[Edge | None]] = {}  # of each vertex inside
        self.exits: dict[Edge, None] = {}  # in the order found
        pending = list(roots)[::-1]
        while pending:
            edge = pending.pop()
            if edge is None or edge.vertex in self.edges:
                continue
            if isinstance(edge.vertex, Leaf | InputNode) or is_outside(edge.vertex):
                self.exits[edge] = None
            else:
                self.edges[edge.vertex] = _edges_of(edge.vertex)
                pending += self.edges[edge.vertex]

    def leading_to(self, targets: Collection[Edge]) -> set[Any]:
        readers = defaultdict(list)
        found = set()
        for vertex, edges in self.edges.items():
            for edge in filter(None, edges):
                readers[edge.vertex].append(vertex)
                if edge in targets:
                    found.add(vertex)
        pending = list(found)
        while pending:
            fresh = [reader for reader in readers[pending.pop()] if reader not in found]
            found.update(fresh)
            pending += fresh
        return found


def _fitted(gradient: torch.Tensor, result: Any) -> torch.Tensor:
    """Undoes the broadcasting and the promotion of a forward op."""
    sizes, wanted = sizes_of(gradient), [as_extent(size) for size in result.shape]
    added = len(sizes) - len(wanted)
    if added < 0:
        raise gradient_error(f"A gradient of shape {list(sizes)} for a tensor of shape {wanted}", "Mend the backward.")
    if repeated := [added + k for k, size in enumerate(wanted) if size.highest == 1 and sizes[added + k].highest != 1]:
        gradient = gradient.sum(repeated, keepdim=True)
    if added:
        gradient = gradient.sum(list(range(added)))
    if gradient.dtype.is_complex and not result.dtype.is_complex:
        gradient = gradient.real
    return gradient.to(result.device, result.dtype)


def zeros_for(result: Any) -> torch.Tensor | None:
    try:
        shape, dtype, device = result.shape, result.dtype, result.device
    except RuntimeError:  # it was no tensor
        return None
    return torch.zeros(shape, dtype=dtype, device=device)


def run_node(node: autograd.Node, cotangents: dict[int, Cotangent], *, calls_hooks: bool = True) -> Cotangents:
    # A scatter into zeros is added to a sum in place, which a select after it would prevent. So that comes first.
    is_linear = len(cotangents) > 1 or autograd.keeps_zeros(node)
    gradients = {k: x.zeroed() if is_linear else x.tensor for k, x in cotangents.items()}
    results = autograd.forward_results(node)
    if autograd.is_module_hook(node):
        raise gradient_error("A module's backward hook in compiled code")
    before, after = autograd.hooks_of_node(node) if calls_hooks else ([], [])
    given = tuple(map(gradients.get, range(len(results))))
    for hook in before:
        given = _call_hook(hook, given) or given
    if autograd.is_python_node(node):
        filled = [zeros_for(result) if x is None else x for x, result in zip(given, results, strict=True)]
        with FunctionMode(current()):
            produced = autograd.run_node(node, filled)
    else:
        produced = saving_values(autograd.run_node, node, given)
    produced = tuple(
        None if x is None or following is None else saving_values(_fitted, x, autograd.forward_results(following)[k])
        for x, (following, k) in zip(produced, node.next_functions, strict=True)
    )
    for hook in after:
        produced = _call_hook(hook, produced, given) or produced
    present, is_zeroed = any_present(cotangents.values()), autograd.keeps_zeros(node) and not (before or after)
    return [None if x is None else Cotangent(x, present, is_zeroed) for x in produced]


def _call_hook(hook: Callable[..., Any], *gradients: Any) -> Any:
    recording = current()
    if recording.session is not None:
        with FunctionMode(recording):
            return recording.session.converted(hook)(*gradients)
    # A backward pass that is recorded after its program has no Python state.
    snapshot = Snapshot([("a hook", hook)])
    with FunctionMode(recording):
        result = hook(*gradients)
    if snapshot.take_changes():
        raise gradient_error("A hook that changes Python state, in a backward pass from outside the compiled code,")
    return result


def after_hooks(hooks: Iterable[Callable[[torch.Tensor], Any]], gradient: Cotangent) -> Cotangent:
    for hook in list(hooks):
        if (changed := _call_hook(hook, gradient.zeroed())) is not None:
            gradient = Cotangent(changed, gradient.present)
    return gradient


def vjp(seeds: Seeds, is_outside: IsOutside, targets: Collection[Edge] | None = None) -> dict[Edge, list[Cotangent]]:
    """Returns the terms of the gradient at each target that one reaches. By default the targets are all the exits."""
    recording = current()
    if recording.autograd.forward_levels:  # a backward pass turns gradients off, which forward mode must not notice
        with recording.autograd.outside_forward_mode():
            return vjp(seeds, is_outside, targets)
    given = [(edge, gradient) for edge, gradient in seeds if edge is not None and gradient is not None]
    graph = Subgraph([edge for edge, _ in given], is_outside)
    targets = graph.exits if targets is None else targets
    useful = graph.leading_to(targets)
    waits = Counter(edge.vertex for vertex in useful for edge in graph.edges[vertex] if edge)
    terms: dict[Any, dict[int, list[Cotangent]]] = defaultdict(lambda: defaultdict(list))
    for edge, gradient in given:
        terms[edge.vertex][edge.position].append(gradient)

    def summed(vertex: Any) -> dict[int, Cotangent]:
        for position, parts in terms[vertex].items():
            parts[:] = [after_hooks(recording.autograd.hooks.get(Edge(vertex, position), {}).values(), total_of(parts))]
        return {position: parts[0] for position, parts in terms[vertex].items()}

    # The newest first, as in torch.
    ties = itertools.count()
    ready = [(-_age(vertex), next(ties), vertex) for vertex in graph.edges if vertex in useful and not waits[vertex]]
    heapq.heapify(ready)
    while ready:
        vertex = heapq.heappop(ready)[2]
        edges, gradients = graph.edges[vertex], summed(vertex)
        needed = [edge is not None and (edge in targets or edge.vertex in useful) for edge in edges]
        produced: Cotangents = [None] * len(edges)
        if gradients:
            produced = (
                vertex.backward(gradients, needed) if isinstance(vertex, AutogradNode) else run_node(vertex, gradients)
            )
        for following, term, is_needed in zip(edges, produced, needed, strict=True):
            if following is None or not is_needed:
                continue
            if term is not None:
                terms[following.vertex][following.position].append(term)
            waits[following.vertex] -= 1
            if following.vertex in useful and not waits[following.vertex]:
                heapq.heappush(ready, (-_age(following.vertex), next(ties), following.vertex))
    for vertex in graph.edges.keys() - useful:
        if any(Edge(vertex, position) in targets for position in terms[vertex]):
            summed(vertex)
    return {edge: terms[edge.vertex][edge.position] for edge in targets if edge.position in terms[edge.vertex]}
