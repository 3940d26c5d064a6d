"""Calls under a transform of `torch.func` that was entered outside any recording.

The call becomes a `Function` whose batching rule and derivatives are the same transforms inside a recording, and so
are again such calls. A derivative runs the code anew, so the code must do nothing but give results.
"""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext import _torch_private as private
from torch_ext._autograd.own_thread import on_own_thread
from torch_ext._base import counters
from torch_ext._base.errors import CaptureWarning, user_line
from torch_ext._base.options import current_options
from torch_ext._frontend.variants import signature_of
from torch_ext._ir.sources import is_sparse
from torch_ext._state.snapshot import Snapshot
from torch_ext._torch_private import autograd, functorch
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import active, current

Function = Callable[..., Any]
_MAX_FORMS = 64


class _NeedsPythonError(BaseException):
    pass


class _Form:
    """A function from tensors to a tuple of them, compiled, with the transforms of it that have been met."""

    def __init__(self, function: Function, compile: Callable[[Function], Function]) -> None:
        self._function, self._compile, self.run = function, compile, compile(function)
        self._derived: dict[Hashable, _Form] = {}

    def derived(self, transform: Function, *settings: Hashable) -> "_Form":
        if (transform, settings) not in self._derived:
            function = functools.partial(transform, self._function, *settings)
            self._derived[transform, settings] = _Form(function, self._compile)
        return self._derived[transform, settings]


def _batched(function: Function, in_dims: Any, randomness: str, *tensors: Tensor) -> Any:
    return torch.vmap(function, in_dims, randomness=randomness)(*tensors)


def _of_some(
    function: Function, tensors: Sequence[Tensor], inputs: Sequence[int], outputs: Sequence[int], *chosen: Tensor
) -> Any:
    given = dict(zip(inputs, chosen, strict=True))
    results = function(*(given.get(k, x) for k, x in enumerate(tensors)))
    return tuple(results[k] for k in outputs)


def _pulled_back(function: Function, inputs: Sequence[int], outputs: Sequence[int], *tensors: Tensor) -> Any:
    part = functools.partial(_of_some, function, tensors[: -len(outputs)], inputs, outputs)
    return torch.func.vjp(part, *(tensors[k] for k in inputs))[1](tensors[-len(outputs) :])


def _pushed(function: Function, inputs: Sequence[int], outputs: Sequence[int], *tensors: Tensor) -> Any:
    part = functools.partial(_of_some, function, tensors[: -len(inputs)], inputs, outputs)
    return torch.func.jvp(part, tuple(tensors[k] for k in inputs), tensors[-len(inputs) :])[1]


def _given(items: Sequence[Any]) -> dict[int, Any]:
    return {k: x for k, x in enumerate(items) if x is not None and x is not False}


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(form: _Form, *tensors: Tensor) -> Any:
        @torch.no_grad()
        def run() -> Any:
            return form.run(*(x.detach() for x in tensors))

        return on_own_thread(user_line(), run) if autograd.is_engine_running() else run()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.form, ctx.are_differentiable = inputs[0], list(map(autograd.can_have_gradient, output))
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def vmap(info: Any, in_dims: Any, form: _Form, *tensors: Tensor) -> Any:
        results = _Apply.apply(form.derived(_batched, in_dims[1:], info.randomness), *tensors)
        return results, (0,) * len(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        inputs, given = tuple(_given(ctx.needs_input_grad[1:])), _given(gradients)
        form = ctx.form.derived(_pulled_back, inputs, tuple(given))
        found = dict(zip(inputs, _Apply.apply(form, *ctx.saved_tensors, *given.values()), strict=True)) if given else {}
        return None, *map(found.get, range(len(ctx.saved_tensors)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        outputs, given = tuple(_given(ctx.are_differentiable)), _given(tangents)
        form = ctx.form.derived(_pushed, tuple(given), outputs)
        made = _Apply.apply(form, *ctx.saved_tensors, *given.values()) if outputs else ()
        return tuple(map(dict(zip(outputs, made, strict=True)).get, range(len(ctx.are_differentiable))))


class _Shape:
    """How a call is made from tensors, and how its result is. Tensors that it captures follow its own."""

    def __init__(self, structure: private.TreeSpec, captured: Sequence[Tensor], may_draw: bool) -> None:
        self.structure, self.captured, self.may_draw = structure, captured, may_draw
        self.result: tuple[private.TreeSpec, list[bool]] | None = None


def _is_operand(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and not is_sparse(leaf)


def _on_tensors(function: Function, others: dict[int, Any], shape: _Shape, *tensors: Tensor) -> Any:
    if active.recording is None:
        raise _NeedsPythonError("it cannot be compiled")
    recording, given = current(), iter(tensors)
    with private.plain_torch():
        snapshot = Snapshot([("the function", function), ("an argument", others)])
    leaves = [others[k] if k in others else next(given) for k in range(shape.structure.num_leaves)]
    recording.autograd.stand_ins.update(zip(map(id, shape.captured), given, strict=True))
    args, kwargs = private.tree_unflatten(leaves, shape.structure)
    results, structure = private.tree_flatten(recording.session.converted(functools.partial(function, **kwargs))(*args))
    scope = recording.scope
    written = [
        cell
        for cell in (*scope.outer_writes(), *map(recording.cell_of, tensors), *recording.input_cells())
        if cell in scope.first_writes
    ]
    with private.plain_torch():
        changes = snapshot.take_changes()
    if changes or recording.session.has_prints:
        raise _NeedsPythonError("it prints, or changes Python state")
    if any(not (shape.may_draw and recording.is_random_key(cell)) for cell in written):
        raise _NeedsPythonError("it writes in place or draws random numbers")
    if any(x.requires_grad for x in recording.captured_tensors()) and not shape.may_draw:
        raise _NeedsPythonError("it reads a tensor with a gradient that is not found from its arguments or closure")
    if not all(x is None or (type(x) is not Number and isinstance(x, Tensor)) for x in results):
        raise _NeedsPythonError("it returns something that is no tensor")
    shape.result = structure, [x is not None for x in results]
    return tuple(x.clone() for x in results if x is not None)


def is_under_transform() -> bool:
    return functorch.are_active() and active.recording is None and not current_options().eager


class TransformedCalls:
    def __init__(self, function: Function, name: str, compile: Callable[[Function], Function]) -> None:
        self._function, self._name, self._compile = function, name, compile
        self._forms: dict[Hashable, tuple[_Form, _Shape]] = {}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], as_python: Function) -> Any:
        try:
            return self._compiled(args, kwargs)
        except _NeedsPythonError as reason:
            message = f"Under a transform of torch.func, {self._name} runs as plain Python, because {reason}"
        counters.count("fallbacks", message)
        line = user_line()
        advice = "Put the transform inside tx.compile, as in tx.compile(torch.vmap(f))."
        warnings.warn_explicit(f"{message}. {advice}", CaptureWarning, line.file, line.line)
        return as_python(*args, **kwargs)

    def _compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        levels = functorch.active_levels()
        if "Functionalize" in levels or levels.count("Jvp") > 1:
            raise _NeedsPythonError("torch lets no Function take part in this transform")
        leaves, structure = private.tree_flatten((args, kwargs))
        others = {k: x for k, x in enumerate(leaves) if not _is_operand(x)}
        reachable = filter(_is_operand, Snapshot([("the function", self._function), ("an argument", others)]).values())
        captured = [x for x in reachable if autograd.is_transformed(x) or x.requires_grad]
        tensors = [*filter(_is_operand, leaves), *captured]
        if not all(x.is_cpu for x in tensors):
            raise _NeedsPythonError("a tensor is on the device")
        may_draw = set(levels) == {"Vmap"} and not (
            torch.is_grad_enabled() and any(map(functorch.needs_gradient, tensors))
        )
        constants = [repr(x) if isinstance(x, int | float) else x for x in others.values()]
        key = repr(structure), *others, *signature_of(constants)[0], *map(id, captured), may_draw
        if key in self._forms:
            form, shape = self._forms[key]
        else:
            shape = _Shape(structure, captured, may_draw)
            form = _Form(functools.partial(_on_tensors, self._function, others, shape), self._compile)
        results = iter(_Apply.apply(form, *tensors))
        if len(self._forms) < _MAX_FORMS and not any(map(autograd.is_transformed, captured)):
            self._forms[key] = form, shape
        assert shape.result is not None
        return private.tree_unflatten([next(results) if flag else None for flag in shape.result[1]], shape.result[0])
