"""Compiled programs by the structure of their graph."""

import collections
import hashlib
import threading
import time
import warnings
from typing import Any, NamedTuple

from torch_ext import _C, _events
from torch_ext._backend import disk_cache, jit, reasons
from torch_ext._backend.xla_backend import XlaProgram
from torch_ext._errors import AllocationError, LoopAllocationWarning, line_text, user_line
from torch_ext._layout.errors import CapacityError
from torch_ext._locks import fork_safe
from torch_ext._options import current_options, local_capacity

MAX_PROGRAMS = 512

Constants = tuple[tuple[int, int], ...]
Key = tuple[bytes, Constants, object]  # the structure, the constants and the options that matter
_SIZE_BYTES = 8


class NativeProgram(NamedTuple):
    library: Any  # owns the machine code
    entry: int
    arena_bytes: int


Program = NativeProgram | XlaProgram
_lock = fork_safe(threading.Lock())
_programs: collections.OrderedDict[Key, Program] = collections.OrderedDict()
# For each structure, the literals that have had the same special value in every graph so far.
_steady_literals: dict[bytes, Constants] = {}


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
        _events.debug(f"after {stage}:\n{text}")

    is_verbose = _events.debug_level() >= 2
    if is_verbose:
        log("lowering", computation.text())
    target = jit.host_jit().target.with_options(local_capacity(), current_options().checks_memory)
    try:
        return computation.to_kernels(target, log if is_verbose else None, _place)
    except _C.layout.CapacityError as error:
        advice = "Put some of them in dram, divide them over a larger grid, or raise l1_bytes."
        raise CapacityError.at(*str(error).splitlines(), advice) from None
    except _C.RuleError as error:
        raise AllocationError.at(f"The program's temporaries cannot fit in memory: {error}") from None


def _compile(computation: _C.Computation) -> bytes:
    """The arena's size, then the object file."""
    program = to_kernels(computation)
    return program.arena_bytes.to_bytes(_SIZE_BYTES) + jit.host_jit().compile(program.llvm_ir(jit.host_jit().target))


def _native_program(key: Key, computation: _C.Computation) -> NativeProgram:
    # Compiling itself warns of a kept buffer, and prints the passes.
    if disk_cache.is_enabled() and current_options().loop_allocations == "relax" and _events.debug_level() < 2:
        digest = hashlib.sha256(jit.host_jit().identity + repr(key[1:]).encode() + key[0]).digest()
        if (compiled := disk_cache.read(digest)) is None:
            disk_cache.write(digest, compiled := _compile(computation))
        else:
            _events.debug("found the next program on disk")
    else:
        compiled = _compile(computation)
    library = jit.host_jit().link(compiled[_SIZE_BYTES:])
    return NativeProgram(library, library["run"], int.from_bytes(compiled[:_SIZE_BYTES]))


def program_for(context: _C.LoweringContext, what: str) -> Program:
    """Finds or compiles the program. Under the default policy, it may make more of the literals parameters."""
    structure = context.structure()
    options = current_options()
    adapts = options.special_scalars == "unless_parameter"
    settings = options.backend, options.loop_allocations, local_capacity(), options.checks_memory
    with _lock:
        earlier = _steady_literals.get(structure)
        if adapts and earlier is not None:
            context.keep_constant_only(earlier)
        key = structure, tuple(context.constants()), settings
        if key in _programs:
            _programs.move_to_end(key)
            return _programs[key]

    start = time.perf_counter()
    computation = context.computation("main")
    program = _native_program(key, computation) if options.backend == "native" else XlaProgram(computation)
    site = f"{what} at {line_text(user_line())}"
    reason = f"{site}: {reasons.explain(site, computation)}"
    _events.count("compiles", reason)
    _events.debug(f"compiled {reason}, in {1e3 * (time.perf_counter() - start):.0f} ms")
    with _lock:
        _programs[key] = program
        if adapts:
            _steady_literals[structure] = key[1]
        if len(_programs) > MAX_PROGRAMS:
            _steady_literals.pop(_programs.popitem(last=False)[0][0], None)
    return program


def clear() -> None:
    with _lock:
        _programs.clear()
        _steady_literals.clear()
    reasons.forget()
