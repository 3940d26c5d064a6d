"""A closed program to look at and to export: its parameters, its loops' signatures, its IR and its StableHLO."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._backend import xla
from torch_ext._backend.c_export import files as c_files
from torch_ext._backend.hlo_json import hlo_json
from torch_ext._backend.native import to_kernels
from torch_ext._backend.xla_backend import matmul_precision
from torch_ext._base import counters
from torch_ext._base.errors import ArgumentError, UnsupportedError
from torch_ext._base.options import check_option, current_options
from torch_ext._device import storage as storages
from torch_ext._device.api import device
from torch_ext._device.closing import Pending, close_graph
from torch_ext._frontend.dynamic_shapes import record_with_dims
from torch_ext._frontend.parameter_names import argument_names, captured_names, parameter_names
from torch_ext._ir.dtypes import DTYPES
from torch_ext._ir.sources import (
    Captured,
    Lifted,
    NumberArgument,
    RandomState,
    TensorArgument,
    as_parameter,
    geometry_of,
)
from torch_ext._planner.memory_plan import MemoryPlan, memory_plan_of
from torch_ext._staging.attempts import stage
from torch_ext._staging.program import Call, StagedCall
from torch_ext._staging.session import Plan
from torch_ext._tracing.recording import active
from torch_ext._tracing.retrace import RunEagerly

Types = tuple[tuple[torch.dtype, tuple[int, ...]], ...]


class LoopSignature(NamedTuple):
    """A loop's types: (dtype, shape) of its counters and carries, then of the values that it captures."""

    cond_inputs: Types
    body_inputs: Types
    body_outputs: Types


def _types(pairs: Sequence[tuple[int, Sequence[int]]]) -> Types:
    return tuple((DTYPES[code], tuple(shape)) for code, shape in pairs)


def _refuse_inside_recording(what: str) -> None:
    if active.recording is not None:
        raise ArgumentError.at(f"{what} cannot be called from code that is being recorded")


class LoweringContext:
    """A recorded graph with its parameters numbered. `build` fills one from the device, and `lower` makes one.

    Args:
        name: a label. It changes nothing about the program.
        special_scalars: the policy for scalars that are 0, 1 or -1, as in `options`. None takes the current one.
    """

    def __init__(self, name: str = "main", special_scalars: str | None = None) -> None:
        self._policy = current_options().special_scalars if special_scalars is None else special_scalars
        check_option("special_scalars", self._policy)
        self._built: _C.LoweringContext | None = None
        self._arguments: Sequence[Any] = ()  # of the function that was lowered
        self._symbols = c_files.Symbols()
        self._argument_names: Sequence[str] = ()
        self._result_names: Sequence[str] = ()
        self._captured_names: dict[int, str] = {}
        self._inputs: list[torch.Tensor] = []  # declared on the device
        self.set_name_string(name)

    @property
    def _context(self) -> _C.LoweringContext:
        if self._built is None:
            raise ArgumentError.at("This LoweringContext holds no graph yet", "Call build first.")
        return self._built

    def _computation(self) -> _C.Computation:
        return self._context.computation(self._name.encode(errors="backslashreplace").decode())

    def _parameter_names(self) -> list[str]:
        names = parameter_names(self._context.parameters(), self._argument_names, self._captured_names)
        return [*(f"inputs[{k}]" for k in range(len(self._inputs))), *names[len(self._inputs) :]]

    def _kernels(self, *, keeps_symbols: bool) -> _C.Program:
        computation = self._context.computation("", self._context.prove_bounds())
        with contextlib.suppress(_C.sizes.NeedsFixedSizeError):
            if keeps_symbols or not self._symbols.values:
                return to_kernels(computation)
        return to_kernels(computation.specialised(self._symbols.values))

    def build(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor] = ()) -> None:
        """Takes the pending graph that computes `outputs`, in place of any that it held. Nothing runs.

        `inputs` become parameters 0..n-1, used or not. All are tensors on the device.
        """
        _refuse_inside_recording("build")
        self._built, self._inputs = close_graph(outputs, inputs, _C.SpecialScalars[self._policy])
        self._arguments, self._symbols = (), c_files.Symbols()
        self._result_names = ()

    def tensor_parameter_id(self, t: torch.Tensor) -> int:
        """Returns the id of the parameter that holds this tensor, or -1."""
        if not isinstance(t, torch.Tensor):
            raise ArgumentError.at(f"tensor_parameter_id takes a tensor, but received a {type(t).__name__}")
        parameters = self._context.parameters() if t.layout is torch.strided else []
        matches = (k for k, leaf in enumerate(parameters) if self._is_held_by(t, k, leaf))
        return next(matches, -1)

    def _is_held_by(self, tensor: torch.Tensor, position: int, leaf: _C.Value) -> bool:
        source = leaf.source
        if position < len(self._inputs):
            if _is_same_view(tensor, self._inputs[position]):
                return True
        elif isinstance(source, Captured | TensorArgument) and _is_same_view(tensor, source.fetch(self._arguments)):
            return True
        if not storages.is_on_device(tensor):
            return False
        if isinstance(source, Pending):
            return _is_same_view(tensor, source.tensor)
        storage = storages.storage_of(tensor, needs_value=False)
        return storage.value.is_same(leaf) and geometry_of(tensor) == storages.geometry_of_storage(storage)

    def parameter_id_tensor_mapping(self) -> dict[int, torch.Tensor]:
        """Returns the value of every parameter, as a CPU tensor of its own."""
        return {k: self._value_of(leaf) for k, leaf in enumerate(self._context.parameters())}

    def _value_of(self, leaf: _C.Value) -> torch.Tensor:
        if leaf.source is None:
            return storages.buffer_of(leaf)
        if isinstance(leaf.source, RandomState):
            leaf.source.freeze()
        tensor = leaf.source.fetch(self._arguments).detach()
        return as_parameter(tensor, leaf.shape).to("cpu", copy=True, memory_format=torch.contiguous_format)

    def device_parameter_id_tensor_mapping(self) -> dict[int, torch.Tensor]:
        """Returns the value of every parameter, as a tensor on the device."""
        target = device()

        def on_device(leaf: _C.Value) -> torch.Tensor:
            if isinstance(leaf.source, Pending):
                return leaf.source.tensor
            if leaf.source is None:
                return storages.new_tensor(leaf)
            if isinstance(leaf.source, Lifted):
                return storages.new_tensor(leaf, leaf.source.tensor.stride())
            return self._value_of(leaf).to(target)

        return {k: on_device(leaf) for k, leaf in enumerate(self._context.parameters())}

    def get_name_string(self) -> str:
        return self._name

    def set_name_string(self, name: str) -> None:
        if not isinstance(name, str):
            raise ArgumentError.at(f"A context's name must be a string, but is a {type(name).__name__}")
        self._name = name

    def loop_signatures(self) -> list[LoopSignature]:
        """Returns the signature of each loop, in the order in which they start."""
        return [LoopSignature(*map(_types, lists)) for lists in self._context.loop_signatures()]

    def ir_text(self) -> str:
        """Returns the graph as it was recorded."""
        return self._computation().text()

    def kernel_text(self) -> str:
        """Returns the kernels and buffers that this machine would run."""
        return self._kernels(keeps_symbols=True).text()

    def memory_plan(self) -> MemoryPlan:
        """Returns where the temporaries of `kernel_text` lie in the arena, and when each is live."""
        return memory_plan_of(self._kernels(keeps_symbols=False))

    def dot(self) -> str:
        """Returns the graph in Graphviz's language."""
        return self._computation().dot()

    def stablehlo_text(self, inline_composites: bool = False) -> str:
        """Returns a StableHLO module.

        `@main` takes the parameters in id order. It returns the outputs, then the final value of each parameter that
        is written. An index that is out of range is clamped.
        """
        names = [name.encode(errors="backslashreplace") for name in self._parameter_names()]
        try:
            return self._computation().stablehlo(bool(inline_composites), matmul_precision(), names)
        except (_C.RuleError, _C.sizes.NeedsFixedSizeError) as error:
            raise UnsupportedError.at(f"The program cannot be exported: {error}") from None

    def stablehlo_bytecode(self, target: str | None = None) -> bytes:
        """Returns the module as a portable artifact for a StableHLO version such as "1.9.0".

        It needs the `xla` extra.

        The default is a version that is at least twelve weeks older than the installed one.
        """
        return xla.portable_artifact(self.stablehlo_text(), target)

    def export_c(self, folder: str | os.PathLike[str], name: str = "model", target: str | None = None) -> None:
        """Writes `NAME.o` and `NAME.h`, which link with libc and libm alone.

        `target` is "x86-64", "x86-64-v3", "x86-64-v4" or "aarch64". None is the best of those for this machine.
        """
        source = c_files.Source(
            self._context, self._c_inputs(), self._symbols, self._parameter_names(), self._result_names, self._value_of
        )
        c_files.export(source, folder, name, target)

    def _c_inputs(self) -> list[c_files.Input]:
        parameters = self._context.parameters()
        ids = {
            x.source.position: k
            for k, x in enumerate(parameters)
            if isinstance(x.source, TensorArgument | NumberArgument)
        }
        inputs = [c_files.Input(f"inputs[{k}]", k) for k in range(len(self._inputs))]
        for position, (name, value) in enumerate(zip(self._argument_names, self._arguments, strict=False)):
            if isinstance(value, float):
                inputs.append(c_files.Input(name, ids.get(position), value))
            elif position in ids:
                if not geometry_of(value).is_nested:
                    raise ArgumentError.at(f"The elements of {name} overlap, but C passes dense tensors", "Clone it.")
                inputs.append(c_files.Input(name, ids[position]))
        return inputs

    def hlo_text(self) -> str:
        """Returns the module as XLA's HLO. It needs the `xla` extra."""
        return xla.hlo_text(self.stablehlo_text())

    def hlo(self) -> bytes:
        """Returns the module as a serialised HloModuleProto. It needs the `xla` extra."""
        return xla.hlo_proto(self.stablehlo_text())

    def hlo_json(self) -> str:
        """Returns that proto as JSON. It needs the `xla` extra."""
        return hlo_json(self.hlo())


def _is_same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    def place(tensor: torch.Tensor) -> object:
        return tensor.untyped_storage().data_ptr() or id(tensor), tensor.dtype, geometry_of(tensor)

    return first is second or (first.device == second.device and place(first) == place(second))


def lower(fn: Callable[..., Any], *example_args: Any, dynamic_shapes: Any = None) -> LoweringContext:
    """Records `fn(*example_args)` without running it or changing the arguments.

    The tensors and floats among the arguments become parameters 0..n-1, used or not. `dynamic_shapes` says which of
    their sizes vary, with `torch.export.Dim`s, as it does for `torch.export.export`.
    """
    call = Call(fn, example_args, {}, has_inputs=True)
    effect_results: dict[object, Any] = {}

    def record() -> StagedCall:
        return record_without_running("lower", call, Plan(is_exported=True, effect_results=effect_results))

    is_fixed = dynamic_shapes is None or not callable(fn)
    staged, symbol_names = (record(), {}) if is_fixed else record_with_dims(call, dynamic_shapes, record)
    staged.report_notices(strict=False)
    staged.changes.keep_logs()
    context = LoweringContext()
    context._built, context._arguments = staged.trace.context, call.arguments
    context._argument_names, context._captured_names = argument_names(fn, example_args), captured_names(staged.snapshot)
    context._result_names, symbols = staged.result_names, staged.recording.symbols
    context._symbols = c_files.Symbols(symbols.values, symbol_names, list(symbols.guards))
    return context


def record_without_running(what: str, call: Call, plan: Plan) -> StagedCall:
    if not callable(call.function):
        raise ArgumentError.at(f"{what} takes a function or a module, but received a {type(call.function).__name__}")
    _refuse_inside_recording(what)
    counters.count("traces")
    try:
        if (mode := private.foreign_mode()) is not None:
            raise RunEagerly(f"it runs under {mode}")
        return stage(call, plan, is_reused=not plan.is_exported, can_run_python=False)
    except RunEagerly as reason:
        raise UnsupportedError.at(f"{what} cannot record this call, because {reason}") from None
