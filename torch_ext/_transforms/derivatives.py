"""`grad`, `vjp` and `jvp` in recorded code. torch builds its Jacobians and Hessians from these and `vmap`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext import _torch_private as private
from torch_ext._autograd import engine, forward
from torch_ext._autograd.cotangent import Cotangent, total_of
from torch_ext._base.errors import OperandError
from torch_ext._storage.history import Edge
from torch_ext._torch_private import autograd, functorch
from torch_ext._tracing.dynamic_tensor import bounds_of, sizes_of
from torch_ext._tracing.recording import current

Function = Callable[..., Any]


def _shape(tensor: Tensor) -> list[int]:
    return list(bounds_of(sizes_of(tensor)))


class _Call:
    """A call whose chosen arguments have histories that start here."""

    def __init__(self, name: str, function: Function, args: tuple[Any, ...], argnums: Any, has_aux: bool) -> None:
        if autograd.is_engine_running():
            raise functorch.NeedsTorchError("it is recorded during a backward pass")
        chosen = functorch.chosen_arguments(args, argnums)
        leaves, self.structure = private.tree_flatten(chosen)
        if not all(isinstance(x, Tensor) for x in leaves):
            raise ValueError(f"{name}: Thing passed to transform API must be Tensor, got {list(map(type, leaves))}")
        if name != "jvp" and not all(map(autograd.can_have_gradient, leaves)):
            raise OperandError.at(f"{name}: only Tensors of floating point dtype can require gradients")
        pairs = [forward.aliased(x) if autograd.can_have_gradient(x) else (x, None) for x in leaves]
        self.inputs, self.entries = [x for x, _ in pairs], [edge for _, edge in pairs]
        self.is_outside = engine.made_before(autograd.next_sequence_number())
        given = functorch.with_arguments(args, argnums, private.tree_unflatten(self.inputs, self.structure))
        self._was_enabled = torch.is_grad_enabled()
        with torch.enable_grad():
            self.result, self.aux = function(*given), None
        if has_aux:
            if not (isinstance(self.result, tuple) and len(self.result) == 2):
                raise OperandError.at(
                    f"{name}: output of function f should be a tuple: (output, aux) if has_aux is True"
                )
            self.result, self.aux = self.result
        self.outputs, self.output_structure = private.tree_flatten(self.result)
        if not self.outputs or not all(isinstance(x, Tensor) for x in self.outputs):
            raise OperandError.at(f"{name}: Expected f(*args) to return a Tensor or several, got {type(self.result)}")
        self.exits = list(map(current().edge_of, self.outputs))

    def is_differentiated(self, tensors: Sequence[Any]) -> bool:
        """Returns whether code around the transform can differentiate any of them."""
        ends = engine.Subgraph(map(current().edge_of, tensors), self.is_outside).exits
        return any(edge not in self.entries or edge.vertex.edge for edge in ends)

    def returned(self, tree: Any) -> Any:
        def one(x: Any) -> Any:
            needs_none = (
                isinstance(x, Tensor) and x.requires_grad and not (self._was_enabled and self.is_differentiated([x]))
            )
            return x.detach() if needs_none else x

        return private.tree_map(one, tree)

    def pull_back(self, cotangents: Sequence[Tensor], create_graph: bool) -> Any:
        create_graph &= any(x.requires_grad for x in cotangents) or self.is_differentiated(self.outputs)
        with torch.set_grad_enabled(create_graph):
            seeds = [
                (edge, Cotangent(x.to(y.dtype)))
                for edge, x, y in zip(self.exits, cotangents, self.outputs, strict=True)
            ]
            found = engine.vjp(seeds, self.is_outside, dict.fromkeys(filter(None, self.entries)))
            pairs = zip(self.entries, self.inputs, strict=True)
            gradients = [total_of(found[edge]).zeroed() if edge in found else torch.zeros_like(x) for edge, x in pairs]
        return private.tree_unflatten(gradients, self.structure)


def grad_and_value(function: Function, args: tuple[Any, ...], argnums: Any, has_aux: bool) -> tuple[Any, Any]:
    call = _Call("grad_and_value", function, args, argnums, has_aux)
    if not isinstance(call.result, Tensor) or call.result.ndim or call.result.is_complex():
        raise OperandError.at(
            "grad_and_value: Expected f(*args) to return a scalar Tensor that is real", "Use vjp or jacrev."
        )
    gradients = call.pull_back([torch.ones_like(call.result)], torch.is_grad_enabled())
    return gradients, call.returned((call.result, call.aux) if has_aux else call.result)


def vjp(function: Function, args: tuple[Any, ...], argnums: Any, has_aux: bool) -> tuple[Any, ...]:
    call = _Call("vjp", function, args, argnums, has_aux)
    if not all(map(autograd.can_have_gradient, call.outputs)):
        raise OperandError.at("vjp: All outputs of f must be floating-point or complex Tensors")

    def pull_back(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        flat, structure = private.tree_flatten(cotangents)
        if structure != call.output_structure or list(map(_shape, flat)) != list(map(_shape, call.outputs)):
            raise OperandError.at("vjp: Expected cotangents with the pytree structure and the shapes of the outputs")
        return call.pull_back(flat, torch.is_grad_enabled() if create_graph is None else create_graph)

    return call.returned(call.result), pull_back, *[call.returned(call.aux)] * has_aux


@contextlib.contextmanager
def _in_forward_mode() -> Any:
    state = current().autograd
    if state.forward_levels and not torch.is_grad_enabled():
        raise functorch.NeedsTorchError("forward mode goes on under no_grad")
    state.forward_levels += 1
    try:
        yield
    finally:
        state.forward_levels -= 1


def jvp(function: Function, args: Any, tangents: Any, argnums: Any, strict: bool, has_aux: bool) -> tuple[Any, ...]:
    if not isinstance(args, tuple):
        raise OperandError.at("jvp: Expected primals to be a tuple")
    argnums = (argnums,) if isinstance(argnums, int) else argnums
    primals, structure = private.tree_flatten(functorch.chosen_arguments(args, argnums))
    flat, given_structure = private.tree_flatten(tangents)
    are_tensors = all(isinstance(x, Tensor) for x in (*primals, *flat))
    if not (
        primals
        and are_tensors
        and structure == given_structure
        and list(map(_shape, flat)) == list(map(_shape, primals))
    ):
        raise OperandError.at("jvp: Expected primals and tangents to be tensors with the same structure and shapes")
    with _in_forward_mode():
        call = _Call("jvp", function, args, argnums, has_aux)
    is_tracked = torch.is_grad_enabled() and (
        any(x.requires_grad for x in flat) or call.is_differentiated(call.outputs)
    )
    with torch.set_grad_enabled(is_tracked):
        triples = zip(call.entries, flat, primals, strict=True)
        seeds: dict[Edge, Cotangent] = {edge: Cotangent(t.to(x.dtype)) for edge, t, x in triples if edge}
        try:
            found = forward.jvp(seeds, call.exits, call.is_outside)
        except forward.NoTangentRuleError:
            raise functorch.NeedsTorchError("an op or a Function has a forward derivative of its own") from None
        if strict and any(x is None for x in found):
            raise OperandError.at(
                "jvp(f, primals, tangents, strict=True): The output of f is independent of the inputs"
            )
        made = [torch.zeros_like(y) if x is None else x.zeroed() for x, y in zip(found, call.outputs, strict=True)]
    return (
        call.returned(call.result),
        private.tree_unflatten(made, call.output_structure),
        *[call.returned(call.aux)] * has_aux,
    )
