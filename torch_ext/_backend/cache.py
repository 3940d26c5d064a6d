"""Compiled programs by the structure of their graph."""

import collections
import contextlib
import threading
import time
from collections.abc import Hashable, Sequence
from typing import Any

from torch_ext import _C
from torch_ext._backend import families, reasons
from torch_ext._backend.native import NativeProgram, native_program
from torch_ext._backend.xla_backend import XlaProgram, XlaSettings
from torch_ext._base import counters
from torch_ext._base.errors import line_text, user_line
from torch_ext._base.locks import fork_safe
from torch_ext._base.options import current_options, local_capacity

MAX_PROGRAMS = 512

Constants = tuple[tuple[int, int], ...]
Key = tuple[bytes, Constants, object, bytes]  # the structure, the constants, the options that matter and the facts
Program = NativeProgram | XlaProgram
_lock = fork_safe(threading.Lock())
_programs: collections.OrderedDict[Key, Program | None] = collections.OrderedDict()
# For each structure, the literals that have had the same special value in every graph so far.
_steady_literals: dict[bytes, Constants] = {}


def program_for(
    context: _C.LoweringContext,
    what: str,
    family: Hashable = None,
    symbols: Sequence[int] | None = None,
    on_xla: XlaSettings | None = None,
) -> Program | None:
    """Finds or compiles the program. Under the default policy, it may make more of the literals parameters.

    Returns None for a graph with symbolic sizes that must be compiled for the values of its `symbols`.
    """
    structure = context.structure()
    options = current_options()
    adapts = options.special_scalars == "unless_parameter"
    is_native = on_xla is None
    facts = context.prove_bounds() if is_native else _C.Facts()
    settings = on_xla, options.loop_allocations, local_capacity(), options.checks_memory, options.exact
    with _lock:
        earlier = _steady_literals.get(structure)
        if adapts and earlier is not None:
            context.keep_constant_only(earlier)
        key = structure, tuple(context.constants()), (settings, symbols and tuple(symbols)), facts.key
        found = _programs.get(key)
        # A function that wants a program for each size takes none that was made for many.
        if key in _programs and (family is not None or not getattr(found, "symbols", None)):
            _programs.move_to_end(key)
            return found

    def compile_program(computation: _C.Computation, key: bytes) -> Any:
        start = time.perf_counter()
        program = native_program(computation, key) if on_xla is None else XlaProgram(computation, on_xla)
        site = f"{what} at {line_text(user_line())}"
        reason = f"{site}: {reasons.explain(site, computation)}"
        counters.count("compiles", reason)
        counters.debug(f"compiled {reason}, in {1e3 * (time.perf_counter() - start):.0f} ms")
        return program

    computation, full_key = context.computation("main", facts), repr(key[1:]).encode() + structure
    program: Program | None = None
    if symbols is not None:
        program = compile_program(computation.specialised(symbols), full_key)
    elif computation.symbol_count():
        with contextlib.suppress(_C.sizes.NeedsFixedSizeError):
            program = compile_program(computation, full_key) if is_native else None
    else:
        if is_native and family is not None and options.loop_allocations == "relax":
            program = families.shared_program((family, settings), computation, full_key, compile_program)
        program = program or compile_program(computation, full_key)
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
    _C.forget_expansions()
    reasons.forget()
    families.forget()
