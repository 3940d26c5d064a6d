"""Opens a recording, and closes it into a program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._backend.runner import Runner
from torch_ext._device import storage as storages
from torch_ext._device.deferral import defer
from torch_ext._errors import DataDependenceError, user_line
from torch_ext._gradient.program import Differentiable, Forward
from torch_ext._graph import overlaps
from torch_ext._graph.array import Array, constant
from torch_ext._graph.sources import Captured, RandomState, Source
from torch_ext._options import current_options
from torch_ext._record.functions import FunctionInterceptor
from torch_ext._record.gradients import Edge, StandInNeeded, edge_of, gradient_error
from torch_ext._record.recording import Recording
from torch_ext._record.results import split_result
from torch_ext._record.tensor import RecordedTensor
from torch_ext._torch_private import autograd, dynamo
from torch_ext._varying.dispatch import VaryingDispatcher


class Trace:
    """A finished recording. It must be made while the recording is still open."""

    def __init__(self, recording: Recording, result: Any, declared: Sequence[Array] = ()) -> None:
        tensors, self._form = split_result(result)
        self.outputs = [recording.read(tensor) for tensor in tensors]
        self._views = [recording.view_of(tensor) for tensor in tensors]
        exits = [recording.edge_of(tensor) for tensor in tensors]

        written = [x for x in recording.inputs if x.cell in recording.scope.first_writes]
        self._recording = recording
        self._policy = _C.SpecialScalars[current_options().special_scalars]
        self._seeds = [x.leaf.value for x in recording.inputs if isinstance(x.source, RandomState)]
        self._declared = [leaf.value for leaf in declared]
        # An exported program returns these, with the random state last.
        written.sort(key=lambda x: isinstance(x.source, RandomState))
        self._written = [x.source for x in written]
        self._epilogues = [(epilogue, finals) for epilogue in recording.epilogues if (finals := epilogue.finals())]
        results = [
            *self.outputs,
            *(x for _, finals in self._epilogues for x in finals),
            *(x.cell.value for x in written),
        ]
        results = _with_loops_merged(recording, results)
        self._effects = recording.builder.take_effects()
        self.outputs, self._results = results[: len(self.outputs)], results[: len(results) - len(written)]
        self._writes = [(x.leaf.value, y.value) for x, y in zip(written, results[len(self._results) :], strict=True)]
        self._handled = [handle.source for handle in recording.handles.values()]
        self._forward = self._as_forward([*exits, *[None] * (len(self._results) - len(exits))])
        self._runner: Runner | None = None
        self._differentiable: Differentiable | None = None

    def _as_forward(self, exits: list[Edge | None]) -> Forward | None:
        """None if nothing that the program gives or writes has a gradient."""
        recording = self._recording
        rewritten = []
        for base, before, _ in recording.scope.histories.values():
            if (after := edge_of(base)) == before:
                continue
            if not isinstance(base, RecordedTensor):
                raise gradient_error("A Function that writes in place to a captured tensor")
            rewritten.append(recording.handles[id(base)].source)
            exits.append(after)
        if not any(exits):
            return None
        inputs = {handle.edge: handle.source for handle in recording.handles.values() if handle.edge}
        end = constant(0, torch.int64).value.stamp[0]
        return Forward(
            recording,
            self._results,
            self._effects,
            self._writes,
            self._written,
            self._policy,
            exits,
            rewritten,
            inputs,
            end,
        )

    def _context_for(self, outputs: Sequence[Array]) -> _C.LoweringContext:
        values = [output.value for output in outputs]
        return _C.LoweringContext(self._policy, values, self._effects, self._declared, self._writes, self._seeds)

    @functools.cached_property
    def context(self) -> _C.LoweringContext:
        return self._context_for(self.outputs)

    def as_function(self) -> _C.Computation:
        """It takes the declared inputs, and then a seed if it draws. Every scalar is a constant."""
        outputs = [output.value for output in self.outputs]
        return _C.LoweringContext(
            _C.SpecialScalars.frozen, outputs, self._effects, self._declared, [], self._seeds
        ).computation("")

    def result_with(self, tensors: Sequence[Any]) -> Any:
        return self._form.filled(tensors)

    def fingerprint(self) -> tuple[object, list[Source]]:
        leaves = self.context.leaves()
        numbers = [repr(leaf.number) for leaf in leaves]
        return (self.context.structure(), numbers), [leaf.source for leaf in leaves if leaf.source is not None]

    def run(self, what: str, arguments: Sequence[Any] = ()) -> Any:
        if private.is_forward_ad_active() and any(
            unpack_dual(source.fetch(arguments)).tangent is not None for source in self._handled
        ):
            raise gradient_error("Forward-mode differentiation of compiled code")
        if self._forward is None:
            results = self._run_plainly(what, arguments, None)
        else:
            self._differentiable = self._differentiable or Differentiable(self._forward, what)
            results = self._differentiable.run(arguments, functools.partial(self._run_plainly, what, arguments))
        if not self._epilogues:
            return self._form.filled(results)
        start = len(self.outputs)
        for epilogue, finals in self._epilogues:
            epilogue.commit(arguments, results[start : start + len(finals)])
            start += len(finals)
        return self.result_with(results[: len(self.outputs)])

    def _run_plainly(
        self, what: str, arguments: Sequence[Any], fetched: dict[Source, torch.Tensor] | None
    ) -> list[torch.Tensor]:
        if self._recording.touches_device:
            places = [view.cell.is_on_device for view in self._views]
            places += [epilogue.is_on_device for epilogue, finals in self._epilogues for _ in finals]
            results = defer(self._recording, list(zip(self._results, places, strict=True)), self._effects)
            for result, view in zip(results, self._views, strict=False):
                if view.is_whole and view.cell.layout is not None and not result.is_cpu:
                    storages.storage_of(result).layout = view.cell.layout
            return results
        if self._runner is None:
            context = self._context_for(self._results) if self._epilogues else self.context
            self._runner = Runner(context, self._results, self._written, what)
        return self._runner(arguments, fetched)

    def release(self) -> None:
        """For a trace that runs only once."""
        self._recording.release()
        if self._forward is not None:
            self._recording.forget_tensors()


def _with_loops_merged(recording: Recording, results: list[Array]) -> list[Array]:
    """A loop that the recorded code has differentiated gives way to the one that also saves for that."""
    if not recording.scope.successors:
        return results
    builder = recording.builder
    region = _C.gradient.region_of([x.value for x in results], builder.take_effects(), 0)
    merged = _C.gradient.replay(builder, region, (), recording.scope.successors, _C.gradient.Effects.ALL)
    return [Array.of(value) for value in merged]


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
    try:
        return _make_trace(record, is_reused)
    except DataDependenceError:
        if torch.compiler.is_compiling():
            raise
    # Libraries look at values to take shortcuts, unless they are told that they are being compiled. They are told only
    # now, because other code, such as torch.optim, would then take paths that only Dynamo can follow.
    with dynamo.announcing_compilation():
        return _make_trace(record, is_reused)


def _make_trace(record: Callable[[Recording], tuple[Any, Sequence[Array]]], is_reused: bool) -> tuple[Trace, Recording]:
    covers: list[torch.Tensor] = []
    rewritten: list[torch.Tensor] = []
    while True:
        recording = Recording(is_reused=is_reused, covers=covers)
        with (
            recording.activated(),
            FunctionInterceptor(recording),
            VaryingDispatcher(recording),
            autograd.replaying_views(),
        ):
            recording.builder.set_line(user_line())
            try:
                for real in rewritten:
                    stand_in = recording.stand_in(real, recording.view_of(real), Captured(real))
                    recording.histories.stand_ins[id(real)] = stand_in
                made = record(recording)
                if covers or not (covers := _missing_covers(recording)):
                    return Trace(recording, *made), recording
            except StandInNeeded as needed:
                if any(needed.tensor is real for real in rewritten):
                    raise gradient_error("This write, with a gradient, to a captured tensor") from None
                rewritten.append(needed.tensor)
            finally:
                recording.histories.forget_reals()
