"""Compiled programs by the structure of their graph."""

import collections
import threading
import time

from torch_ext import _C
from torch_ext._backend import reasons
from torch_ext._backend.native import NativeProgram, native_program
from torch_ext._backend.xla_backend import XlaProgram
from torch_ext._base import counters
from torch_ext._base.errors import line_text, user_line
from torch_ext._base.locks import fork_safe
from torch_ext._base.options import current_options, local_capacity

MAX_PROGRAMS = 512

Constants = tuple[tuple[int, int], ...]
Key = tuple[bytes, Constants, object, bytes]  # the structure, the constants, the options that matter and the facts
Program = NativeProgram | XlaProgram
_lock = fork_safe(threading.Lock())
_programs: collections.OrderedDict[Key, Program] = collections.OrderedDict()
# For each structure, the literals that have had the same special value in every graph so far.
_steady_literals: dict[bytes, Constants] = {}


def program_for(context: _C.LoweringContext, what: str) -> Program:
    """Finds or compiles the program. Under the default policy, it may make more of the literals parameters."""
    structure = context.structure()
    options = current_options()
    adapts = options.special_scalars == "unless_parameter"
    is_native = options.backend == "native"
    facts = context.prove_bounds() if is_native else _C.Facts()
    settings = options.backend, options.loop_allocations, local_capacity(), options.checks_memory, options.exact
    with _lock:
        earlier = _steady_literals.get(structure)
        if adapts and earlier is not None:
            context.keep_constant_only(earlier)
        key = structure, tuple(context.constants()), settings, facts.key
        if key in _programs:
            _programs.move_to_end(key)
            return _programs[key]

    start = time.perf_counter()
    computation = context.computation("main", facts)
    program = native_program(computation, repr(key[1:]).encode() + structure) if is_native else XlaProgram(computation)
    site = f"{what} at {line_text(user_line())}"
    reason = f"{site}: {reasons.explain(site, computation)}"
    counters.count("compiles", reason)
    counters.debug(f"compiled {reason}, in {1e3 * (time.perf_counter() - start):.0f} ms")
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
