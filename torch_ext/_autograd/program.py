"""A whole program as one node of torch's real autograd graph.

Nothing is recorded or compiled for it until a backward pass arrives. From then on the forward program also saves what
that backward program reads. A call that has not saved it is run again first, from its inputs.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext._autograd.cotangent import Cotangent, total_of
from torch_ext._autograd.engine import after_hooks, made_before, vjp
from torch_ext._autograd.own_thread import on_own_thread
from torch_ext._autograd.regions import Effects, values_of
from torch_ext._backend.runner import Runner
from torch_ext._base.errors import StateError, user_line
from torch_ext._base.locks import fork_safe
from torch_ext._dispatch.dynamic_mode import DynamicShapeMode
from torch_ext._dispatch.function_mode import saving_values
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, constant
from torch_ext._ir.sources import RandomState, Source, TensorArgument, strided_copy
from torch_ext._storage.cells import CPU
from torch_ext._storage.history import ANCHOR, Edge, Gradients, InputNode, edge_of, gradient_error, with_history
from torch_ext._torch_private import autograd
from torch_ext._tracing.device import Output, Program
from torch_ext._tracing.recording import Recording, active

Pattern = tuple[tuple[bool, ...], tuple[bool, ...]]  # the results that have a gradient, and the inputs that need one
Fetch = Callable[[Source], torch.Tensor]


class Forward(NamedTuple):
    """A finished recording, as its backward pass needs it."""

    recording: Recording
    outputs: Sequence[Array]
    effects: Sequence[_C.Effect]
    writes: Sequence[tuple[_C.Value, _C.Value]]
    written: Sequence[Source]
    policy: _C.SpecialScalars
    exits: Sequence[Edge | None]  # of the outputs, and then of `rewritten`
    types: Sequence[tuple[int, Sequence[int]]]  # likewise
    rewritten: Sequence[Source]  # the tensors whose history the program changes
    inputs: dict[Edge, Source]
    end: int  # the stamp of its last node
    seeds: Sequence[Source] = ()  # for the backward pass of another, the gradients that it is given


class _Plan(NamedTuple):
    forward: Runner  # gives the outputs, then the residuals
    backward: Runner  # takes the residuals, then the gradients
    reached: Sequence[int]  # the inputs for which it gives one
    uncertain: Sequence[int]  # those of them for which it then gives a flag, as the gradient may be absent
    guards: _C.sizes.Guards  # on symbolic sizes, beyond those of the forward pass


class _BackwardProgram(NamedTuple):
    program: "Differentiable"
    runner: Runner
    seeds: Sequence[Source]
    reached: Sequence[int]
    uncertain: Sequence[int]
    guards: _C.sizes.Guards


class _Call:
    """One run of the forward program, with what its inputs were."""

    def __init__(self, forward: Forward, fetch: Fetch, symbols: Sequence[int]) -> None:
        self.symbols = symbols
        self.context = contextvars.copy_context()
        self.plan: _Plan | None = None
        self.residuals: list[torch.Tensor] = []
        sources = [] if forward.recording.device.is_lazy else [x.source for x in forward.recording.inputs]
        self._fetched = {
            source: fetch(source) for source in [*sources, *forward.recording.number_sources, *forward.seeds]
        }
        self._inputs = {source: x.detach() for source, x in self._fetched.items()}
        self._inputs |= {source: strided_copy(self._inputs[source]) for source in forward.written if sources}
        self._versions = {source: autograd.version_of(x) for source, x in self._inputs.items()}

    def take_fetched(self) -> dict[Source, torch.Tensor]:
        """Returns the inputs themselves, with the seed that a second run will have too."""
        fetched, self._fetched = self._fetched, {}
        return fetched

    def all_inputs(self) -> dict[Source, torch.Tensor]:
        return self._unchanged(self._inputs)

    def inputs_for(self, runner: Runner, copied: Sequence[Source] = ()) -> dict[Source, torch.Tensor]:
        return self._unchanged(runner.sources) | {source: strided_copy(self._inputs[source]) for source in copied}

    def _unchanged(self, sources: Iterable[Source]) -> dict[Source, torch.Tensor]:
        if any(autograd.version_of(self._inputs[x]) != self._versions[x] for x in sources if x in self._inputs):
            raise StateError.at(
                "A tensor that compiled code read was modified in place, and its backward pass needs the old values",
                "Call backward first, or give the compiled code a clone.",
            )
        return self._inputs


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, program: "Differentiable", call: _Call, made: list[torch.Tensor], anchor: Any, *inputs: Any
    ) -> Any:
        ctx.program, ctx.call, ctx.devices = program, call, [x.device for x in inputs]
        ctx.set_materialize_grads(False)
        # An extra result, by which a gradient can be made to depend on the inputs without holding them.
        link = torch.empty(0, device="cpu")
        ctx.save_for_backward(link, *inputs if program.has_higher_derivatives else ())
        return *made, link

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        if active.recording is not None:
            raise gradient_error("backward in compiled code, through other compiled code that has already run,")
        program, call, gradients = ctx.program, ctx.call, gradients[:-1]
        if call is None:
            raise StateError.at("Trying to backward through compiled code a second time", "Pass retain_graph=True.")
        if not autograd.engine_keeps_graph():
            ctx.program = ctx.call = None
        if torch.is_grad_enabled() and program.has_higher_derivatives:
            inputs, needed = ctx.saved_tensors[1:], ctx.needs_input_grad[4:]
            return (
                None,
                None,
                None,
                None,
                *call.context.copy().run(program.backward_with_graph, call, inputs, gradients, needed),
            )
        with torch.no_grad():
            found = call.context.copy().run(program.backward, call, gradients, ctx.needs_input_grad[4:])
            found = [None if x is None else x.to(device) for x, device in zip(found, ctx.devices, strict=True)]
        if torch.is_grad_enabled():
            sources = [*ctx.saved_tensors, *gradients]
            found = [
                None
                if x is None
                else _Refuse.apply(
                    "A second derivative through compiled code that writes or is on the device", [x], *sources
                )[0]
                for x in found
            ]
        return None, None, None, None, *found


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: str, made: list[torch.Tensor], *inputs: Any) -> Any:
        ctx.what = what
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise gradient_error(ctx.what)


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, written: torch.Tensor, final: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return torch.zeros_like(gradient) if ctx.needs_input_grad[0] else None, gradient


def _present_only(
    reached: Sequence[int], uncertain: Sequence[int], made: Sequence[torch.Tensor]
) -> dict[int, torch.Tensor]:
    absent = {k for k, flag in zip(uncertain, made[len(reached) :], strict=True) if not flag}
    return {k: gradient for k, gradient in zip(reached, made, strict=False) if k not in absent}


class Differentiable:
    def __init__(self, forward: Forward, what: str) -> None:
        self._forward, self._what = forward, what
        self._line = user_line()
        self._lock = fork_safe(threading.Lock())
        self._plans: dict[Pattern, list[_Plan]] = {}
        self._latest: _Plan | None = None
        self._positions = [k for k, edge in enumerate(forward.exits) if edge is not None]
        self._backward_programs: dict[Pattern, _BackwardProgram] = {}
        writes = forward.rewritten or any(not isinstance(source, RandomState) for source in forward.written)
        self.has_higher_derivatives = not (writes or forward.recording.device.is_lazy)

    def run(self, fetch: Fetch, symbols: Sequence[int], run_forward: Callable[[Any], list[Any]]) -> list[Any]:
        forward, count = self._forward, len(self._forward.outputs)
        inputs = list(map(fetch, forward.inputs.values()))
        # As in eager torch, such a graph cannot run again. So a training step need not keep its old parameters.
        call = None if forward.recording.autograd.has_accumulated else _Call(forward, fetch, symbols)
        if call is None or (plan := self._latest) is None or not plan.guards.hold(symbols):
            outputs = run_forward(call and call.take_fetched())
        else:
            outputs = plan.forward((), call.take_fetched(), symbols)
            call.plan, call.residuals, outputs = plan, outputs[count:], outputs[:count]
        rewritten = list(map(fetch, forward.rewritten))
        results = [*outputs, *(tensor.detach() for tensor in rewritten)]
        made = [results[k] for k in self._positions]
        with torch.enable_grad():
            if call is None:
                attached = _Refuse.apply(
                    "backward through compiled code that has itself called backward()", made, ANCHOR, *inputs
                )
            else:
                attached = _Node.apply(self, call, made, ANCHOR, *inputs)
            for position, result in zip(self._positions, attached, strict=False):
                results[position] = result
            for tensor, final in zip(rewritten, results[count:], strict=True):
                _Overwrite.apply(tensor, final)
        return results[:count]

    def backward(self, call: _Call, gradients: Gradients, needed: Sequence[bool]) -> Gradients:
        if self._forward.recording.device.is_lazy:
            with self._lock:
                found = on_own_thread(self._line, lambda: self._defer_backward(gradients, needed))
            return [found.get(k) for k in range(len(needed))]
        pattern = tuple(x is not None for x in gradients), tuple(needed)
        with self._lock:
            plans = self._plans.setdefault(pattern, [])
            plan = next((plan for plan in plans if plan.guards.hold(call.symbols)), None)
            if plan is None:
                plans.append(plan := self._make_plan(pattern, call.symbols))
            self._latest = plan
        # The backward program may overwrite them.
        residuals, call.residuals = call.residuals if call.plan is plan else None, []
        call.plan = None
        if residuals is None:
            inputs = call.inputs_for(plan.forward, self._forward.written)
            residuals = plan.forward.without_prints()((), inputs, call.symbols)[len(self._forward.outputs) :]
        given = [x.resolve_conj().resolve_neg().contiguous() for x in gradients if x is not None]
        made = plan.backward([*residuals, *given], call.inputs_for(plan.backward), call.symbols)
        results = _present_only(plan.reached, plan.uncertain, made)
        return [results.get(k) for k in range(len(needed))]

    def backward_with_graph(
        self, call: _Call, inputs: Sequence[torch.Tensor], gradients: Gradients, needed: Sequence[bool]
    ) -> Gradients:
        """Runs the forward and the backward pass as one program, which can be differentiated in its turn."""
        pattern = tuple(x is not None for x in gradients), tuple(needed)
        with self._lock:
            made = self._backward_programs.get(pattern)
            if made is None or not made.guards.hold(call.symbols):
                made = self._backward_programs[pattern] = self._make_backward_program(pattern, call.symbols)
        given = [x.resolve_conj().resolve_neg().contiguous() for x in gradients if x is not None]
        known = call.all_inputs() | dict(zip(self._forward.inputs.values(), inputs, strict=True))
        known |= dict(zip(made.seeds, given, strict=True))
        results = made.program.run(
            known.__getitem__, call.symbols, lambda fetched: made.runner((), fetched, call.symbols)
        )
        return list(map(_present_only(made.reached, made.uncertain, results).get, range(len(needed))))

    def _make_backward_program(self, pattern: Pattern, symbols: Sequence[int]) -> "_BackwardProgram":
        forward, recording = self._forward, self._forward.recording
        entries = {
            k: (Edge(InputNode(), 0), Source()) for k, flag in zip(self._positions, pattern[0], strict=True) if flag
        }

        def record() -> tuple[Forward, list[int], list[int]]:
            with recording.resumed(), DynamicShapeMode(recording), recording.running(user_code=True):
                recording.scope.merges_loops = False
                given = {
                    k: with_history(recording.new_tensor(self._leaf(forward.types[k], source)), edge)
                    for k, (edge, source) in entries.items()
                }
                reached, uncertain, outputs, exits = self._vjp(list(map(given.get, self._positions)), pattern[1])
                values, recording.scope.merges_loops = [output.value for output in outputs], True
                changes: dict[str, Any] = {
                    "outputs": values,
                    "effects": recording.builder.take_effects(),
                    "writes": [],
                    "written": [],
                    "exits": [*exits, *[None] * len(uncertain)],
                    "types": [x.type for x in values],
                    "inputs": forward.inputs | dict(entries.values()),
                    "end": constant(0, torch.int64).value.stamp[0],
                    "seeds": [*forward.seeds, *(source for _, source in entries.values())],
                }
                return forward._replace(**changes), reached, uncertain

        with recording.symbols.at_other_values(symbols) if symbols else contextlib.nullcontext(()) as guards:
            made, reached, uncertain = on_own_thread(self._line, lambda: saving_values(record))
        what, seeds = f"the backward pass of {self._what}", made.seeds[len(forward.seeds) :]
        context = _C.LoweringContext(made.policy, values_of(made.outputs), made.effects, [], [], [])
        runner = Runner(context, made.outputs, [], what, recording.family).without_prints()
        return _BackwardProgram(
            Differentiable(made, what), runner, seeds, reached, uncertain, symbolic.native_guards(guards)
        )

    def _leaf(self, kind: tuple[int, Sequence[int]], source: Source) -> Array:
        return Array.of(self._forward.recording.builder.data(kind, _C.Origin.TENSOR, 0, (), source))

    def _vjp(
        self, gradients: Gradients, needed: Sequence[bool]
    ) -> tuple[list[int], list[int], list[Output], list[Edge | None]]:
        """Returns `reached` and `uncertain` as in a plan, the gradients followed by the flags, and their edges."""
        forward, recording = self._forward, self._forward.recording
        seeds = [
            (forward.exits[k], Cotangent(x)) for k, x in zip(self._positions, gradients, strict=True) if x is not None
        ]
        targets = {edge: k for k, edge in enumerate(forward.inputs) if needed[k]}
        found = vjp(seeds, made_before(0), targets)
        if recording.autograd.grad_states or not recording.scope.first_writes.keys().isdisjoint(
            recording.input_cells()
        ):
            raise gradient_error("A backward function or hook that writes to a tensor outside the compiled code")
        totals = {
            targets[edge]: after_hooks(recording.autograd.hooks.get(edge, {}).values(), total_of(x))
            for edge, x in found.items()
        }
        flags = {k: Output(x.present, CPU) for k, x in totals.items() if x.present is not None}
        values = [Output(recording.read(x.tensor), x.tensor.device) for x in totals.values()]
        return list(totals), list(flags), [*values, *flags.values()], [edge_of(x.tensor) for x in totals.values()]

    def _defer_backward(self, gradients: Gradients, needed: Sequence[bool]) -> dict[int, torch.Tensor]:
        recording = self._forward.recording
        with recording.resumed(), DynamicShapeMode(recording), recording.running(user_code=True), torch.no_grad():
            recording.scope.merges_loops = False
            reached, uncertain, outputs, _ = self._vjp(gradients, needed)
        effects = recording.builder.take_effects()
        values = [output.value.value for output in outputs]
        close = functools.partial(_C.LoweringContext, self._forward.policy, values, effects, [], [], [])
        results = recording.device.load(recording, Program(self._what, outputs, effects, [], close))((), None, ())
        recording.release()
        return _present_only(reached, uncertain, results)

    def try_backward(self) -> None:
        pattern = (True,) * len(self._positions), (True,) * len(self._forward.inputs)
        on_own_thread(self._line, lambda: self._record_plan(*pattern))

    def _make_plan(self, pattern: Pattern, symbols: Sequence[int]) -> _Plan:
        forward, recording = self._forward, self._forward.recording
        with recording.symbols.at_other_values(symbols) if symbols else contextlib.nullcontext(()) as guards:
            contexts, residuals, found, scratch, reached, uncertain = on_own_thread(
                self._line, lambda: self._record_plan(*pattern)
            )
        saving = f"{self._what}, saving for backward"
        return _Plan(
            Runner(contexts[0], [*forward.outputs, *residuals], forward.written, saving, recording.family),
            Runner(contexts[1], found, scratch, f"the backward pass of {self._what}", recording.family),
            reached,
            uncertain,
            symbolic.native_guards(guards),
        )

    def _record_plan(self, has_gradients: Sequence[bool], needed: Sequence[bool]) -> Any:
        forward, recording = self._forward, self._forward.recording
        builder, leaf = recording.builder, self._leaf
        with recording.resumed(), DynamicShapeMode(recording), recording.running(user_code=True), torch.no_grad():
            # They are counted from the end, as the number of residuals is not known yet.
            places = iter(range(-sum(has_gradients), 0))
            given = [
                recording.new_tensor(leaf(forward.types[k], TensorArgument(next(places)))) if is_given else None
                for k, is_given in zip(self._positions, has_gradients, strict=True)
            ]
            reached, uncertain, outputs, _ = self._vjp(given, needed)
            found = [output.value for output in outputs]
            # The others are of loops that the backward pass itself has made, for a second derivative.
            successors = [pair for pair in recording.scope.successors if pair[0].stamp[0] < forward.end]
            overwritten = recording.scope.overwritten

            results = [*values_of(found), *(after for _, after in overwritten)]
            backward = _C.gradient.region_of(results, builder.take_effects(), 0)
            read = _C.gradient.residuals_of_program(backward, forward.end, [later for _, later in successors])
            residuals = [Array.of(value) for value in read if not value.is_leaf]
            leaves = {x.value.stamp: leaf(x.type, TensorArgument(k)).value for k, x in enumerate(residuals)}
            substitutions = [(x.value, leaves[x.value.stamp]) for x in residuals]
            results = _C.gradient.replay(builder, backward, substitutions, (), Effects.OUTERMOST)
            finals = zip(overwritten, results[len(found) :], strict=True)
            scratch = [(leaves[before.stamp], after) for (before, _), after in finals if before.stamp in leaves]
            second = _C.LoweringContext(forward.policy, results[: len(found)], builder.take_effects(), [], scratch, [])

            count = len(forward.outputs) + len(residuals)
            results = [*values_of([*forward.outputs, *residuals]), *(after for _, after in forward.writes)]
            saving = _C.gradient.region_of(results, forward.effects, 0)
            results = _C.gradient.replay(builder, saving, (), successors, Effects.ALL)
            writes = [(before, after) for (before, _), after in zip(forward.writes, results[count:], strict=True)]
            first = _C.LoweringContext(forward.policy, results[:count], builder.take_effects(), [], writes, [])
        return (first, second), residuals, found, [before.source for before, _ in scratch], reached, uncertain
