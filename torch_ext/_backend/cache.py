"""Compiled programs by the structure of their graph."""

import collections
import threading
import time
from typing import Any, NamedTuple

from torch_ext import _C, _events
from torch_ext._backend import jit
from torch_ext._errors import line_text, user_line
from torch_ext._options import current_options

MAX_PROGRAMS = 512

Constants = tuple[tuple[int, int], ...]


class Executable(NamedTuple):
    library: Any  # owns the machine code
    entry: int
    arena_bytes: int


_lock = threading.Lock()
_programs: collections.OrderedDict[tuple[bytes, Constants], Executable] = collections.OrderedDict()
# For each structure, the literals that have had the same special value in every graph so far.
_steady_literals: dict[bytes, Constants] = {}


def to_kernels(computation: _C.Computation) -> _C.Program:
    def log(stage: str, text: str) -> None:
        _events.debug(f"after {stage}:\n{text}")

    is_verbose = _events.debug_level() >= 2
    if is_verbose:
        log("lowering", computation.text())
    return computation.to_kernels(jit.host_jit().target, log if is_verbose else None)


def _compile(context: _C.LoweringContext) -> Executable:
    program = to_kernels(context.computation("main"))
    library = jit.host_jit().load(program.llvm_ir(jit.host_jit().target))
    return Executable(library, library["run"], program.arena_bytes)


def executable_for(context: _C.LoweringContext, what: str) -> Executable:
    """Finds or compiles the program. Under the default policy, it may make more of the literals parameters."""
    structure = context.structure()
    adapts = current_options().special_scalars == "unless_parameter"
    with _lock:
        earlier = _steady_literals.get(structure)
        if adapts and earlier is not None:
            context.keep_constant_only(earlier)
        key = structure, tuple(context.constants())
        if key in _programs:
            _programs.move_to_end(key)
            return _programs[key]

    start = time.perf_counter()
    executable = _compile(context)
    why = "a new graph" if earlier is None else "a scalar changed to or from 0, 1 or -1"
    reason = f"{what} at {line_text(user_line())}: {why}"
    _events.count("compiles", reason)
    _events.debug(f"compiled {reason}, in {1e3 * (time.perf_counter() - start):.0f} ms")
    with _lock:
        _programs[key] = executable
        if adapts:
            _steady_literals[structure] = key[1]
        if len(_programs) > MAX_PROGRAMS:
            _steady_literals.pop(_programs.popitem(last=False)[0][0], None)
    return executable


def clear() -> None:
    with _lock:
        _programs.clear()
        _steady_literals.clear()
