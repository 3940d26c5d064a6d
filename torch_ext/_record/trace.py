"""Opens a recording, and closes it into a program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._backend.runner import Runner
from torch_ext._device.deferral import defer
from torch_ext._errors import user_line
from torch_ext._options import current_options
from torch_ext._record import gradients, overlaps
from torch_ext._record.array import Array
from torch_ext._record.functions import FunctionInterceptor
from torch_ext._record.recording import Recording
from torch_ext._record.sources import Captured, RandomState, Source
from torch_ext._varying.dispatch import VaryingDispatcher


class Trace:
    """A finished recording. It must be made while the recording is still open."""

    def __init__(self, recording: Recording, result: Any, declared: Sequence[Array] = ()) -> None:
        self._leaves, self._structure = private.tree_flatten(result)
        self._positions = [k for k, leaf in enumerate(self._leaves) if isinstance(leaf, torch.Tensor)]
        self.outputs = [recording.read(self._leaves[k]) for k in self._positions]
        self._views = [recording.view_of(self._leaves[k]) for k in self._positions]
        self._needs_grad = [self._leaves[k].requires_grad for k in self._positions]
        for k in self._positions:
            self._leaves[k] = None

        written = [x for x in recording.inputs if x.cell in recording.scope.first_writes]
        self._recording = recording
        self._effects = recording.builder.take_effects()
        self._policy = _C.SpecialScalars[current_options().special_scalars]
        self._seeds = [x.leaf.value for x in recording.inputs if isinstance(x.source, RandomState)]
        self._declared = [leaf.value for leaf in declared]
        # An exported program returns these, with the random state last.
        written.sort(key=lambda x: isinstance(x.source, RandomState))
        self._written = [x.source for x in written]
        self._writes = [(x.leaf.value, x.cell.value.value) for x in written]
        handles = recording.handles.values()
        self._written_with_grad = [
            x.source
            for x in handles
            if x.view.cell in recording.scope.first_writes and x.tensor.grad_fn is not x.grad_fn
        ]
        self._differentiable = [handle.source for handle in handles]
        self._marks_gradients = any(self._needs_grad) or bool(self._written_with_grad)
        self._runner: Runner | None = None

    @functools.cached_property
    def context(self) -> _C.LoweringContext:
        outputs = [output.value for output in self.outputs]
        return _C.LoweringContext(self._policy, outputs, self._effects, self._declared, self._writes, self._seeds)

    def as_function(self) -> _C.Computation:
        """It takes the declared inputs, and then a seed if it draws. Every scalar is a constant."""
        outputs = [output.value for output in self.outputs]
        return _C.LoweringContext(
            _C.SpecialScalars.frozen, outputs, self._effects, self._declared, [], self._seeds
        ).computation("")

    def result_with(self, tensors: Sequence[Any]) -> Any:
        leaves = list(self._leaves)
        for position, tensor in zip(self._positions, tensors, strict=True):
            leaves[position] = tensor
        return private.tree_unflatten(leaves, self._structure)

    def fingerprint(self) -> tuple[object, list[Source]]:
        leaves = self.context.leaves()
        numbers = [repr(leaf.number) for leaf in leaves]
        return (self.context.structure(), numbers), [leaf.source for leaf in leaves if leaf.source is not None]

    def run(self, what: str, arguments: Sequence[Any] = ()) -> Any:
        if private.is_forward_ad_active() and any(
            unpack_dual(source.fetch(arguments)).tangent is not None for source in self._differentiable
        ):
            raise gradients.gradient_error("Forward-mode differentiation of compiled code")
        if self._recording.touches_device:
            outputs = defer(self._recording, list(zip(self.outputs, self._views, strict=True)), self._effects)
        else:
            self._runner = self._runner or Runner(self.context, self.outputs, self._written, what)
            outputs = self._runner(arguments)
        if self._marks_gradients:
            outputs = self._mark_gradients(outputs, arguments)
        return self.result_with(outputs)

    def _mark_gradients(self, outputs: list[torch.Tensor], arguments: Sequence[Any]) -> list[torch.Tensor]:
        inputs = [tensor for source in self._differentiable if (tensor := source.fetch(arguments)).requires_grad]
        for source in self._written_with_grad:
            written = source.fetch(arguments)
            gradients.mark_written(written, [tensor for tensor in inputs if tensor is not written])
        pairs = zip(outputs, self._needs_grad, strict=True)
        return [gradients.mark_result(output, inputs) if needs_grad else output for output, needs_grad in pairs]


def _missing_covers(recording: Recording) -> list[torch.Tensor]:
    """For each written captured tensor that is also captured as another view, one tensor that holds both."""
    captured = [(x.cell, x.source.tensor) for x in recording.inputs if isinstance(x.source, Captured)]
    tensors = [tensor for _, tensor in captured]
    written = [k for k, (cell, _) in enumerate(captured) if cell in recording.scope.first_writes]
    with private.plain_torch():
        return (
            [overlaps.cover_of(tensors[k], tensors) for k, _ in overlaps.clashes(tensors, written)] if written else []
        )


def make_trace(
    record: Callable[[Recording], tuple[Any, Sequence[Array]]], *, is_reused: bool
) -> tuple[Trace, Recording]:
    """`record` gives the result, and the leaves that are declared as inputs."""
    covers: list[torch.Tensor] = []
    while True:
        recording = Recording(is_reused=is_reused, covers=covers)
        with recording.activated(), FunctionInterceptor(recording), VaryingDispatcher(recording):
            recording.builder.set_line(user_line())
            made = record(recording)
            if covers or not (covers := _missing_covers(recording)):
                return Trace(recording, *made), recording
