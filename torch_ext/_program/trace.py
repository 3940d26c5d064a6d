"""Opens a recording, and closes it into a program."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._autograd.program import Differentiable, Forward
from torch_ext._backend.runner import Runner
from torch_ext._base.errors import Error, LimitError, user_line
from torch_ext._base.options import current_options
from torch_ext._dispatch.dynamic_mode import DynamicShapeMode
from torch_ext._dispatch.function_mode import FunctionMode
from torch_ext._ir import overlaps
from torch_ext._ir.array import Array, constant
from torch_ext._ir.dtypes import code_of
from torch_ext._ir.sources import Captured, RandomState, Source
from torch_ext._program.shared_results import SharedResults
from torch_ext._storage.history import Edge, edge_of, gradient_error
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private import autograd, functorch, patches
from torch_ext._tracing.device import Executable, Output, Program
from torch_ext._tracing.random_state import GENERATOR_PATCH
from torch_ext._tracing.recording import Recording, active
from torch_ext._tracing.retrace import Retrace
from torch_ext._transforms import inside

_PATCHES = [GENERATOR_PATCH, *inside.PATCHES, *patches.dynamo_patches(lambda: active.recording is not None)]


class Trace:
    """A finished recording. It must be made while the recording is still open."""

    def __init__(
        self, recording: Recording, tensors: Sequence[torch.Tensor], declared: Sequence[Array], is_called: bool
    ) -> None:
        self._sharing = SharedResults(recording, tensors) if is_called else None
        tensors = self._sharing.outputs if self._sharing else tensors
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
        self.written = [x.source for x in written]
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
        self._executable: Executable | None = None
        self._differentiable: Differentiable | None = None

    def _as_forward(self, exits: list[Edge | None]) -> Forward | None:
        """Returns what a backward pass needs, or None if nothing that the program gives or writes has a gradient."""
        recording = self._recording
        rewritten, types = [], [x.type for x in self._results]
        for base, before, _ in recording.scope.histories.values():
            if (after := edge_of(base)) == before:
                continue
            if not isinstance(base, RecordedTensor):
                raise gradient_error("A Function that writes in place to a captured tensor")
            rewritten.append(recording.handles[id(base)].source)
            exits.append(after)
            types.append((code_of(base.dtype), base.recorded_view.geometry.sizes))
        if not any(exits):
            return None
        inputs = {handle.edge: handle.source for handle in recording.handles.values() if handle.edge}
        end = constant(0, torch.int64).value.stamp[0]
        return Forward(
            recording,
            self._results,
            self._effects,
            self._writes,
            self.written,
            self._policy,
            exits,
            types,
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

    def host_calls(self) -> list[Any]:
        return [x for x in self._context_for(self._results).handlers() if hasattr(x, "is_fallback")]

    def as_function(self) -> _C.Computation:
        """Returns a computation of the declared inputs, and then of a seed if it draws. Every scalar is a constant."""
        outputs = [output.value for output in self.outputs]
        return _C.LoweringContext(
            _C.SpecialScalars.frozen, outputs, self._effects, self._declared, [], self._seeds
        ).computation("")

    def try_backward(self) -> None:
        """Records a backward pass and drops it, so that what it needs of symbolic sizes is known in time."""
        if self._forward is not None and not self._recording.autograd.has_accumulated:
            Differentiable(self._forward, "").try_backward()

    @property
    def plain_runner(self) -> Runner | None:
        """Returns what has run the program, if a run is nothing more than a call of that."""
        is_plain = self._forward is None and not (self._epilogues or self._sharing or self.written)
        return self._executable if is_plain and isinstance(self._executable, Runner) else None

    def run(self, what: str, arguments: Sequence[Any] = (), symbols: Sequence[int] = ()) -> list[torch.Tensor]:
        try:
            return self._run(what, arguments, symbols)
        except Error as error:
            if symbols and error.args:
                error.args = (self._recording.symbols.with_values(str(error), symbols),)
            raise

    def _run(self, what: str, arguments: Sequence[Any], symbols: Sequence[int]) -> list[torch.Tensor]:
        if private.is_forward_ad_active() and any(
            unpack_dual(source.fetch(arguments)).tangent is not None for source in self._handled
        ):
            raise gradient_error("Forward-mode differentiation of compiled code")
        if self._forward is None:
            results = self._run_forward(what, arguments, symbols, None)
        else:
            self._differentiable = self._differentiable or Differentiable(self._forward, what)
            results = self._differentiable.run(
                lambda source: source.fetch(arguments),
                symbols,
                functools.partial(self._run_forward, what, arguments, symbols),
            )
        if not self._epilogues:
            return self._sharing.results(results, symbols) if self._sharing else results
        start = len(self.outputs)
        for epilogue, finals in self._epilogues:
            epilogue.commit(arguments, results[start : start + len(finals)])
            start += len(finals)
        results = results[: len(self.outputs)]
        return self._sharing.results(results, symbols) if self._sharing else results

    def _run_forward(
        self, what: str, arguments: Sequence[Any], symbols: Sequence[int], fetched: dict[Source, torch.Tensor] | None
    ) -> list[torch.Tensor]:
        if self._executable is None:
            places = [(view.cell.device, view.cell.layout if view.is_whole else None) for view in self._views]
            places += [(epilogue.device, None) for epilogue, finals in self._epilogues for _ in finals]
            outputs = [Output(value, *place) for value, place in zip(self._results, places, strict=True)]
            program = Program(what, outputs, self._effects, self.written, lambda: self._context_for(self._results))
            self._executable = self._recording.device.load(self._recording, program)
        return self._executable(arguments, fetched, symbols)

    def release(self) -> None:
        """Frees the inputs of a trace that runs only once."""
        self._recording.release()
        if self._forward is not None:
            self._recording.forget_tensors()


def _with_loops_merged(recording: Recording, results: list[Array]) -> list[Array]:
    """Replaces each loop that the recorded code has differentiated by the one that also saves residuals."""
    if not recording.scope.successors:
        return results
    builder = recording.builder
    region = _C.gradient.region_of([x.value for x in results], builder.take_effects(), 0)
    merged = _C.gradient.replay(builder, region, (), recording.scope.successors, _C.gradient.Effects.ALL)
    return [Array.of(value) for value in merged]


def _missing_covers(recording: Recording) -> list[torch.Tensor]:
    """Returns for each written captured tensor that is also captured as another view, one tensor that holds both."""
    captured = [(x.cell, x.source.tensor) for x in recording.inputs if isinstance(x.source, Captured)]
    tensors = [tensor for _, tensor in captured]
    written = [k for k, (cell, _) in enumerate(captured) if cell in recording.scope.first_writes]
    with private.plain_torch():
        return (
            [overlaps.cover_of(tensors[k], tensors) for k, _ in overlaps.clashes(tensors, written)] if written else []
        )


def record_once(
    record: Callable[[Recording], tuple[Sequence[torch.Tensor], Sequence[Array]]],
    recording: Recording,
    *,
    is_called: bool,
) -> Trace:
    """Makes one attempt at a whole program. `record` gives the results, and the leaves that are declared as inputs.

    A program that `is_called`, rather than exported or inlined, gives results that share storage as the code's do.
    """
    with contextlib.ExitStack() as stack:
        for patch in _PATCHES:
            stack.enter_context(patch.applied())
        if recording.specialisation.reports_compilation:
            stack.enter_context(patches.reporting_compilation())
        stack.enter_context(private.restoring_transforms())
        return _record_program(record, recording, is_called)


def _record_program(
    record: Callable[[Recording], tuple[Sequence[torch.Tensor], Sequence[Array]]], recording: Recording, is_called: bool
) -> Trace:
    specialisation = recording.specialisation
    with recording.activated(), FunctionMode(recording), DynamicShapeMode(recording), autograd.replaying_views():
        recording.builder.set_line(user_line())
        try:
            for real in specialisation.rewritten:
                stand_in = recording.stand_in(real, recording.view_of(real), Captured(real))
                recording.autograd.stand_ins[id(real)] = stand_in
            made = record(recording)
            if not specialisation.covers and (covers := _missing_covers(recording)):
                specialisation.covers = covers
                raise Retrace(specialisation)
            return Trace(recording, *made, is_called)
        except functorch.NeedsTorchError as reason:
            specialisation.why_torch_transforms = str(reason)
            raise Retrace(specialisation) from None
        except _C.RuleError as error:
            raise LimitError.at(f"A tensor cannot be recorded: {error}") from None
        finally:
            recording.autograd.forget_reals()
