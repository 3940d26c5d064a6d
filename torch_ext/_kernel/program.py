"""One schedule under one policy: planned for each set of sizes, and compiled once."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from torch_ext import _C
from torch_ext._backend import jit
from torch_ext._backend.guards import run_guarded
from torch_ext._base import counters
from torch_ext._base.errors import AllocationError, IndexRangeError, line_text, user_line
from torch_ext._base.limits import physical_bytes
from torch_ext._base.options import current_options, local_capacity
from torch_ext._C import nest as native
from torch_ext._kernel.arguments import bindings_of, infer_sizes, shape_at
from torch_ext._kernel.errors import refusals_as
from torch_ext._kernel.tensor import Tensor

_REMEMBERED_CALLS = 256


class Signature(NamedTuple):
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    stages: tuple[Tensor, ...]  # producers first
    sizes: tuple[str, ...]
    dram_bytes: int | None


class Machine(NamedTuple):
    threads: int
    ordinary_bytes: int
    local_bytes: int


class _Code(NamedTuple):
    library: Any  # owns the machine code
    handlers: list[Callable[[int], NoReturn]]


class _Call(NamedTuple):
    invocation: _C.Invocation
    frame: torch.Tensor
    output_shapes: list[tuple[int, ...]]


def _fail(cause: str, detail: int) -> NoReturn:
    raise IndexRangeError.at(f"{cause}{detail}")


class Program:
    def __init__(self, signature: Signature, built: native.BuiltNest, policy: str) -> None:
        self._signature, self._built = signature, built
        with refusals_as(AllocationError):
            self.placed = built.nest.place(native.LoopAllocations[policy])
        self.warnings = self.placed.warnings
        self._calls: dict[object, _Call] = {}

    def machine(self) -> Machine:
        return Machine(torch.get_num_threads(), self._signature.dram_bytes or physical_bytes(), local_capacity())

    def lay_out(self, sizes: Mapping[str, int], machine: Machine) -> native.Layout:
        """Makes every check that needs only the sizes."""
        bindings = bindings_of(sizes)
        with refusals_as(IndexRangeError):
            for tensor in (*self._signature.inputs, *self._signature.stages):
                shape_at(tensor, sizes)
            self.placed.nest.check_magnitudes(bindings)
            self._built.check_reads(bindings)
        with refusals_as(AllocationError):
            return self.placed.lay_out(bindings, *machine)

    def lower(self) -> native.LoweredNest:
        with refusals_as():
            return self.placed.lower(jit.host_jit().target)

    @functools.cached_property
    def _code(self) -> _Code:
        lowered = self.lower()
        library = jit.host_jit().load(lowered.program.llvm_ir(jit.host_jit().target))
        reason = f"nest at {line_text(user_line())}: a new schedule"
        counters.count("compiles", reason)
        counters.debug(f"compiled {reason}")
        return _Code(library, [functools.partial(_fail, cause) for cause in lowered.failures])

    def _prepare(
        self, shapes: Sequence[Sequence[int]], given: Mapping[str, int], machine: Machine, checks_memory: bool
    ) -> _Call:
        with refusals_as():
            sizes = infer_sizes(self._signature.inputs, shapes, given, self._signature.sizes)
        layout = self.lay_out(sizes, machine)
        frame = self.placed.frame(bindings_of(sizes), layout, machine.threads)
        return _Call(
            _C.Invocation(self._code.library["run"], layout.arena_bytes, 0, [], checks_memory),
            torch.tensor(frame, dtype=torch.int64, device="cpu"),
            [shape_at(output, sizes) for output in self._signature.outputs],
        )

    def run(self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        shapes, machine = tuple(tensor.shape for tensor in inputs), self.machine()
        checks_memory = current_options().checks_memory
        key = shapes, tuple(sizes.items()), machine, checks_memory
        call = self._calls.get(key)
        if call is None:
            if len(self._calls) >= _REMEMBERED_CALLS:
                self._calls.clear()
            call = self._calls[key] = self._prepare(shapes, sizes, machine, checks_memory)
        outputs = [
            torch.empty(shape, dtype=output.dtype, device="cpu")
            for output, shape in zip(self._signature.outputs, call.output_shapes, strict=True)
        ]
        counters.count("executions")
        addresses, handlers = [tensor.data_ptr() for tensor in (call.frame, *inputs)], self._code.handlers
        if checks_memory:
            run_guarded(lambda guarded: call.invocation.run(addresses + guarded, handlers), outputs)
        else:
            call.invocation.run(addresses + [output.data_ptr() for output in outputs], handlers)
        return outputs
