"""The native back end: from a computation to machine code, and a call of that."""

import functools
import hashlib
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._backend import disk_cache, jit
from torch_ext._backend.guards import run_guarded
from torch_ext._base import counters
from torch_ext._base.errors import AllocationError, CapacityError, LoopAllocationWarning, line_text
from torch_ext._base.options import current_options, local_capacity
from torch_ext._ir.array import Array
from torch_ext._ir.sources import strided_copy

_SIZE_BYTES = 8
_MAX_MODEL_BYTES = 4096
_address_of = torch.Tensor.data_ptr


class NativeProgram(NamedTuple):
    library: Any  # owns the machine code
    entry: int
    arena_bytes: int


def _place(buffer: _C.VaryingBuffer) -> _C.nest.LoopAllocations:
    """Carries out `loop_allocations` for one buffer."""
    policy = current_options().loop_allocations
    cause = (
        f"The size of the buffer for {buffer.text} ({line_text(buffer.made)}) depends on the loop variable "
        f"{buffer.sliced.variables or 'in a slice'}"
    )
    advice = 'With loop_allocations="relax" its maximum is reserved once, outside the loop.'
    if policy == "error":
        raise AllocationError.at(cause, advice, line=buffer.sliced)
    if policy == "keep":
        message = f"{cause}, so it is allocated at every step. {advice}"
        warnings.warn_explicit(message, LoopAllocationWarning, buffer.made.file, buffer.made.line)
    return _C.nest.LoopAllocations[policy]


def to_kernels(computation: _C.Computation) -> _C.Program:
    def log(stage: str, text: str) -> None:
        counters.debug(f"after {stage}:\n{text}")

    is_verbose = counters.debug_level() >= 2
    if is_verbose:
        log("lowering", computation.text())
    target = jit.host_jit().target.with_options(
        local_capacity(), current_options().checks_memory, current_options().exact
    )
    try:
        return computation.to_kernels(target, log if is_verbose else None, _place)
    except _C.layout.CapacityError as error:
        advice = "Put some of them in dram, divide them over a larger grid, or raise l1_bytes."
        raise CapacityError.at(*str(error).splitlines(), advice) from None
    except _C.RuleError as error:
        raise AllocationError.at(f"The program's temporaries cannot fit in memory: {error}") from None


def _compile(computation: _C.Computation) -> bytes:
    """Returns the arena's size, then the object file."""
    program = to_kernels(computation)
    return program.arena_bytes.to_bytes(_SIZE_BYTES) + jit.host_jit().compile(program.llvm_ir(jit.host_jit().target))


def native_program(computation: _C.Computation, key: bytes) -> NativeProgram:
    """Compiles the computation, or loads it from disk. `key` tells it from all other programs."""
    # Compiling itself warns of a kept buffer, and prints the passes.
    if disk_cache.is_enabled() and current_options().loop_allocations == "relax" and counters.debug_level() < 2:
        digest = hashlib.sha256(jit.host_jit().identity + key).digest()
        if (compiled := disk_cache.read(digest)) is None:
            disk_cache.write(digest, compiled := _compile(computation))
        else:
            counters.debug("found the next program on disk")
    else:
        compiled = _compile(computation)
    library = jit.host_jit().link(compiled[_SIZE_BYTES:])
    return NativeProgram(library, library["run"], int.from_bytes(compiled[:_SIZE_BYTES]))


def _allocator_for(output: Array) -> Callable[[], torch.Tensor]:
    if output.size * output.dtype.itemsize > _MAX_MODEL_BYTES:
        return functools.partial(torch.empty, output.shape, dtype=output.dtype, device="cpu")
    # torch takes longer to read those arguments than to allocate.
    with private.plain_torch():
        return functools.partial(torch.empty_like, torch.empty(output.shape, dtype=output.dtype, device="cpu"))


class NativeLaunch:
    """A program with the scalars of one recording."""

    def __init__(self, program: NativeProgram, parameters: Sequence[_C.Value], outputs: Sequence[Array]) -> None:
        self._program = program
        self._checks_memory = current_options().checks_memory
        self._invocation = _C.Invocation(program.entry, program.arena_bytes, parameters, self._checks_memory)
        self._allocators = list(map(_allocator_for, outputs))

    def run(self, inputs: list[torch.Tensor], addresses: list[int], handlers: list[Any]) -> list[torch.Tensor]:
        """Returns the outputs. Written inputs change in place."""
        for k, tensor in enumerate(inputs):
            if tensor.is_conj() or tensor.is_neg():
                inputs[k] = strided_copy(tensor)
                addresses[k] = inputs[k].data_ptr()
        outputs = list(map(operator.call, self._allocators))
        if self._checks_memory:
            with private.plain_torch():
                run_guarded(lambda guarded: self._invocation.run(addresses + guarded, handlers), outputs)
        else:
            self._invocation.run([*addresses, *map(_address_of, outputs)], handlers)
        return outputs
