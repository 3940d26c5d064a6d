"""Where loops, branches and the inputs of a recording join torch's autograd graph.

Recorded tensors get their history from torch as any others do. A loop is one vertex in it, an AutogradNode, which
`_autograd.engine` knows how to run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from torch_ext._base.errors import UnsupportedError
from torch_ext._torch_private import autograd

Gradients = Sequence[torch.Tensor | None]


def gradient_error(what: str, *advice: str) -> Exception:
    default = "Run it under torch_ext.options(eager=True), or detach the results if they need no gradient."
    return UnsupportedError.at(f"{what} is not supported", *(advice or [default]))


class Edge(NamedTuple):
    """Where the gradient of one tensor goes."""

    vertex: Any  # a node of torch's, a AutogradNode or a Leaf
    position: int


class Leaf:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __hash__(self) -> int:
        return id(self.tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Leaf) and other.tensor is self.tensor


class AutogradNode:
    def __init__(self) -> None:
        self.sequence_number = autograd.next_sequence_number()

    def edges(self) -> Sequence[Edge | None]:
        return ()

    def backward(self, gradients: dict[int, Any], needed: Sequence[bool]) -> Sequence[Any]:
        """Returns a Cotangent or None for each edge, given those of its results by position."""
        raise NotImplementedError

    def forward(self, tangents: Any) -> dict[int, Any]:
        """Returns the tangents of its results by position, given some of its edges' in a mapping."""
        raise NotImplementedError


class InputNode(AutogradNode):
    """Starts a history: that of an argument, or of a carry as a step is given it."""

    # For a carry: tells its loop that `backward()` in the body has come this far.
    on_reached: Callable[[], NoReturn] | None = None


class ErrorNode(AutogradNode):
    """Makes a gradient an error, where leaving it out would be wrong."""

    def __init__(self, what: str, edges: Sequence[Edge | None]) -> None:
        super().__init__()
        self._what, self._edges = what, edges

    def edges(self) -> Sequence[Edge | None]:
        return self._edges

    def backward(self, gradients: dict[int, Any], needed: Sequence[bool]) -> NoReturn:
        raise gradient_error(self._what)

    def forward(self, tangents: Any) -> NoReturn:
        raise gradient_error(self._what)


class _Marker(torch.autograd.Function):
    """Stands in torch's graph for any edge, or for none."""

    @staticmethod
    def forward(ctx: Any, edge: Edge | None, written: Any, made: list[torch.Tensor], anchor: torch.Tensor) -> Any:
        ctx.stands_for = edge
        # A new tensor arrives in a list, or autograd would take it for an input and return a view of it.
        if written is None:
            return made[0]
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise gradient_error("This way of running backward in compiled code")


with torch.inference_mode(False):
    ANCHOR = torch.empty((), device="cpu", requires_grad=True)


def with_history(tensor: torch.Tensor, edge: Edge | None) -> torch.Tensor:
    """Returns the new tensor, with its gradient going to `edge`."""
    if edge is None:
        return tensor
    with torch.enable_grad():
        marked: torch.Tensor = _Marker.apply(edge, None, [tensor], ANCHOR)
    return marked


def replace_history(base: torch.Tensor, edge: Edge | None) -> None:
    """Sends the gradient of an existing tensor, and of its views, to `edge`."""
    with torch.enable_grad():
        _Marker.apply(edge, base, [], ANCHOR)


def edge_to(node: autograd.Node | None, position: int, *, sees_accumulation: bool = False) -> Edge | None:
    if node is None:
        return None
    if hasattr(node, "stands_for"):
        if any(autograd.hooks_of_node(node)):
            raise gradient_error("A hook on the grad_fn of an argument, or of a loop's or a branch's result,")
        edge: Edge | None = node.stands_for
        return edge
    is_leaf = type(node).__name__ == "AccumulateGrad"
    if is_leaf and sees_accumulation and any(autograd.hooks_of_node(node)):
        raise gradient_error("backward() in compiled code, to a leaf with a hook on its AccumulateGrad node,")
    return Edge(Leaf(node.variable), 0) if is_leaf else Edge(node, position)


def edge_of(tensor: torch.Tensor) -> Edge | None:
    if not tensor.requires_grad:
        return None
    node = tensor.grad_fn
    return Edge(Leaf(tensor), 0) if node is None else edge_to(node, tensor.output_nr)


class History(NamedTuple):
    """The autograd edges of a tensor from outside a scope, which the scope writes in place."""

    base: torch.Tensor
    before: Edge | None
    after: Edge | None = None
