"""The native back end: from a computation to machine code, and a call of that."""

import functools
import hashlib
import math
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
from torch_ext._ir.symbolic import is_symbolic

_SIZE_BYTES = 8
_MAX_MODEL_BYTES = 4096
_address_of = torch.Tensor.data_ptr


class NativeProgram(NamedTuple):
    library: Any  # owns the machine code
    entry: int
    arena_bytes: int
    measure: int = 0  # the function that gives the arena's size for the symbols' values, if it has symbols
    symbols: Sequence[int] | None = None  # their values, for a graph of constant sizes that it also serves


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
    arena_bytes = 0 if computation.symbol_count() else program.arena_bytes
    return arena_bytes.to_bytes(_SIZE_BYTES) + jit.host_jit().compile(program.llvm_ir(jit.host_jit().target))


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
    if computation.symbol_count():
        library = jit.host_jit().link(compiled[_SIZE_BYTES:], ("run", "arena_bytes"))
        return NativeProgram(library, library["run"], 0, library["arena_bytes"])
    library = jit.host_jit().link(compiled[_SIZE_BYTES:])
    return NativeProgram(library, library["run"], int.from_bytes(compiled[:_SIZE_BYTES]))


def allocator_for(
    shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
) -> Callable[[], torch.Tensor]:
    make = functools.partial(torch.empty_strided, shape, strides) if strides else functools.partial(torch.empty, shape)
    allocate = functools.partial(make, dtype=dtype, device="cpu")
    if math.prod(shape) * dtype.itemsize > _MAX_MODEL_BYTES:
        return allocate
    # torch takes longer to read those arguments than to allocate.
    with private.plain_torch():
        return functools.partial(torch.empty_like, allocate())


class NativeLaunch:
    """A program with the scalars of one recording."""

    def __init__(self, program: NativeProgram, parameters: Sequence[_C.Value], outputs: Sequence[Array]) -> None:
        self._program = program
        self.checks_memory = current_options().checks_memory
        self.invocation = _C.Invocation(
            program.entry, program.arena_bytes, program.measure, parameters, self.checks_memory
        )
        self._dtypes = [output.dtype for output in outputs]
        self._shapes = _C.sizes.Shapes([output.shape for output in outputs])
        is_fixed = not any(is_symbolic(*output.shape) for output in outputs)
        self._allocators = self.allocators(()) if is_fixed else None

    def allocators(self, symbols: Sequence[int]) -> list[Callable[[], torch.Tensor]]:
        return list(map(allocator_for, self._shapes.at(symbols), self._dtypes))

    def own_symbols(self, symbols: Sequence[int]) -> Sequence[int]:
        """Returns the values of the program's symbols, given those of the recording's."""
        return self._program.symbols or symbols

    def run(
        self, inputs: list[torch.Tensor], addresses: list[int], handlers: list[Any], symbols: Sequence[int]
    ) -> list[torch.Tensor]:
        """Returns the outputs. Written inputs change in place."""
        for k, tensor in enumerate(inputs):
            if tensor.is_conj() or tensor.is_neg():
                inputs[k] = strided_copy(tensor)
                addresses[k] = inputs[k].data_ptr()
        if self._allocators is None:
            types = zip(self._shapes.at(symbols), self._dtypes, strict=True)
            outputs = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in types]
        else:
            outputs = list(map(operator.call, self._allocators))
        symbols = self.own_symbols(symbols)
        if self.checks_memory:
            with private.plain_torch():
                run_guarded(lambda guarded: self.invocation.run(addresses + guarded, handlers, symbols), outputs)
        else:
            self.invocation.run([*addresses, *map(_address_of, outputs)], handlers, symbols)
        return outputs
