"""`backward`, `torch.autograd.grad`, `.grad` and hooks, where recorded code uses them."""

import collections
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from torch_ext._autograd.cotangent import Cotangent, total_of
from torch_ext._autograd.engine import after_hooks, vjp
from torch_ext._autograd.grad_attribute import Reader, grad_state
from torch_ext._base.errors import OperandError
from torch_ext._dispatch.function_mode import FunctionMode
from torch_ext._ir.array import check
from torch_ext._ops.table import Function, Rules
from torch_ext._storage.history import Edge, InputNode, Leaf, gradient_error
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private import autograd
from torch_ext._tracing.dynamic_tensor import sizes_of
from torch_ext._tracing.recording import Recording

rules = Rules()

_TORCH_FOLDER = torch.__path__[0]


def _listed(tensors: Any) -> list[Any]:
    listed = [tensors] if isinstance(tensors, Tensor) or tensors is None else list(tensors)
    if isinstance(tensors, Mapping) or not all(x is None or isinstance(x, Tensor) for x in listed):
        raise gradient_error("A gradient of or for anything but a sequence of tensors, in compiled code,")
    return listed


def _edge(recording: Recording, tensor: Tensor, role: str) -> Edge | None:
    if not tensor.requires_grad:
        raise OperandError.at(f"One of the {role} does not require grad")
    return recording.edge_of(tensor)


def _gradients_at(
    recording: Recording, outputs: Any, given: Any, targets: Sequence[Edge | None] | None, create_graph: bool
) -> dict[Edge, Cotangent]:
    if autograd.is_engine_running():
        raise gradient_error("Computing a gradient in compiled code that a backward pass calls")
    outputs = _listed(outputs)
    seeds = []
    with torch.set_grad_enabled(create_graph):
        for output, seed in zip(outputs, [None] * len(outputs) if given is None else _listed(given), strict=True):
            if seed is None and (any(size != 1 for size in sizes_of(output)) or not output.is_floating_point()):
                raise OperandError.at("A gradient can be left out only for a real output with one element")
            if seed is not None and [n.bound for n in sizes_of(seed)] != [n.bound for n in sizes_of(output)]:
                raise OperandError.at("An output and its gradient differ in shape")
            seeds.append(
                (
                    _edge(recording, output, "outputs"),
                    Cotangent(torch.ones_like(output) if seed is None else seed.to(output.dtype)),
                )
            )
        found = vjp(seeds, lambda _: False, None if targets is None else dict.fromkeys(filter(None, targets)))
        return {edge: _after_exit_hooks(recording, edge, total_of(terms)) for edge, terms in found.items()}


def _tensor_at(recording: Recording, edge: Edge) -> Tensor | None:
    """Returns the leaf, or the argument of a compiled function."""
    if isinstance(edge.vertex, Leaf):
        recording.edge_of(edge.vertex.tensor)  # a real one may be met here first
        return edge.vertex.tensor
    return next((handle.tensor for handle in recording.handles.values() if handle.edge == edge), None)


def _after_exit_hooks(recording: Recording, edge: Edge, gradient: Cotangent) -> Cotangent:
    if not isinstance(edge.vertex, Leaf | InputNode):
        return gradient
    tensor = _tensor_at(recording, edge)
    real = None if tensor is None else recording.autograd.reals.get(id(tensor))
    return after_hooks(
        [*(() if real is None else autograd.hooks_of(real)[0]), *recording.autograd.hooks.get(edge, {}).values()],
        gradient,
    )


@rules.handles(torch.autograd.grad)
def _grad(
    recording: Recording, func: Function, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any
) -> Any:
    inputs = _listed(inputs)
    if any(map(autograd.is_transformed, inputs)):
        # torch.func keeps a graph of its own, which starts and ends inside this call.
        return func(outputs, inputs, grad_outputs, **options)
    if options.get("is_grads_batched"):
        raise gradient_error("is_grads_batched in compiled code")
    edges = [_edge(recording, tensor, "inputs") for tensor in inputs]
    found = _gradients_at(recording, outputs, grad_outputs, edges, bool(options.get("create_graph")))
    unused = "One of the inputs was not used in the graph", "Pass allow_unused=True if that is meant."
    if not (options.get("allow_unused") or all(edge in found for edge in edges)):
        raise OperandError.at(*unused)

    def result(edge: Edge | None, tensor: Tensor) -> Any:
        if edge not in found:
            return torch.zeros_like(tensor) if options.get("materialize_grads") else None
        with torch.set_grad_enabled(bool(options.get("create_graph"))):
            gradient, present = found[edge].zeroed(), found[edge].present
        if present is None or options.get("materialize_grads"):
            return gradient
        if options.get("allow_unused"):
            return recording.optional(present, gradient)
        check(present, OperandError, *unused)
        return gradient

    return tuple(map(result, edges, inputs))


@rules.handles(torch.autograd.backward)
def _backward(
    recording: Recording, func: Function, tensors: Any, grad_tensors: Any = None, *, inputs: Any = None, **options: Any
) -> None:
    create_graph = bool(options.get("create_graph"))
    named = {_edge(recording, tensor, "inputs"): tensor for tensor in _listed(inputs)} if inputs else {}
    for edge, gradient in _gradients_at(recording, tensors, grad_tensors, list(named) or None, create_graph).items():
        tensor = named[edge] if named else _tensor_at(recording, edge)
        if tensor is None:
            edge.vertex.on_reached()
        assert tensor is not None
        if isinstance(tensor, RecordedTensor) and not recording.scope_of(tensor).is_open:
            continue  # a leaf of a loop that has ended
        real = recording.autograd.reals.get(id(tensor))
        if real is not None and not real.is_leaf:
            raise gradient_error("backward() into the history of an argument", "Detach it, or call backward outside.")
        state = grad_state(recording, tensor)
        state.add_with_history(gradient) if create_graph else state.add(gradient)
        if real is not None:
            recording.autograd.has_accumulated = True
            with torch.no_grad(), FunctionMode(recording):
                for hook in autograd.hooks_of(real)[1]:
                    hook(tensor)


@rules.handles(Tensor.backward)
def _backward_of(recording: Recording, func: Function, tensor: Tensor, gradient: Any = None, **options: Any) -> None:
    _backward(recording, func, tensor, gradient, **options)


def _reader_of_grad() -> Reader:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith("torch_ext."):
        frame = frame.f_back
    if not frame.f_code.co_filename.startswith(_TORCH_FOLDER):
        return Reader.ANY
    if frame.f_code.co_name == "zero_grad":
        return Reader.CLEARS
    return Reader.TAKES_ZEROS if frame.f_globals["__name__"] == "torch.nn.utils.clip_grad" else Reader.ANY


@rules.handles(Tensor.grad.__get__)  # type: ignore[union-attr]
def _get_grad(recording: Recording, func: Function, tensor: Tensor) -> Any:
    return grad_state(recording, tensor).get(_reader_of_grad())


@rules.handles(Tensor.grad.__set__, Tensor.grad.__delete__)  # type: ignore[union-attr]
def _set_grad(recording: Recording, func: Function, tensor: Tensor, gradient: Tensor | None = None) -> None:
    grad_state(recording, tensor).set(gradient)


@rules.handles(Tensor.register_hook)
def _register_hook(recording: Recording, func: Function, tensor: Tensor, hook: Function) -> RemovableHandle:
    edge = _edge(recording, tensor, "hooked tensors")
    if edge is None or recording.scope_of(tensor) is not recording.scope or id(tensor) in recording.handles:
        raise gradient_error("Adding a hook to a tensor from outside the recorded code", "Register it beforehand.")
    hooks = recording.autograd.hooks.setdefault(edge, collections.OrderedDict())
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


@rules.handles(Tensor.retain_grad)
def _retain_grad(recording: Recording, func: Function, tensor: Tensor) -> None:
    if not tensor.is_leaf:
        _register_hook(recording, func, tensor, lambda gradient: grad_state(recording, tensor).add(Cotangent(gradient)))
