"""Compiles a closed graph to stand alone, and writes its object file and its header."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext._backend import jit, processors
from torch_ext._backend.c_export.entry_points import Wiring, entry_points
from torch_ext._backend.c_export.interface import Argument, Failure, Role, header
from torch_ext._backend.c_export.processor_check import processor_check
from torch_ext._backend.c_export.services import SERVICES, TYPES
from torch_ext._base.errors import ArgumentError, UnsupportedError, line_text
from torch_ext._base.options import current_options, local_capacity
from torch_ext._ir.dtypes import DTYPES
from torch_ext._ir.sources import RandomState

_TARGETS = ("x86-64", "x86-64-v3", "x86-64-v4", processors.AARCH64)
# A check's message is made for this value, which is then taken out.
_UNKNOWN_DETAIL = 7_654_321_987_654


class Input(NamedTuple):
    """A tensor or a float that the caller passes."""

    name: str
    parameter: int | None  # None for a float whose value has been recorded
    value: float | None = None  # if it is a float


class Symbols(NamedTuple):
    values: Sequence[int] = ()  # in the example
    names: Mapping[int, str] = {}
    guards: Sequence[tuple[_C.sizes.Test, Any]] = ()


class Source(NamedTuple):
    context: _C.LoweringContext
    inputs: Sequence[Input]
    symbols: Symbols
    parameter_names: Sequence[str]
    result_names: Sequence[str]  # they may be left out
    value_of: Callable[[_C.Value], torch.Tensor]


def _level_and_attributes(target: object) -> tuple[str, str]:
    if target is None:
        own = processors.this_processor()
        level, tuning = own.level.removesuffix("-v2"), own.cpu
    elif target in _TARGETS:
        level, tuning = str(target), "generic"
    else:
        raise ArgumentError.at(f"The target cannot be {target!r}", f"Choose one of {', '.join(_TARGETS)}, or None.")
    features = ",".join(f"+{name}" for name in sorted(processors.portable_processor(level).features))
    return level, f'"target-features"="{features}" "tune-cpu"="{tuning}" '


def _message(handler: Any, line: _C.SourceLine | None, symbols: Symbols) -> str:
    if line is None:  # it has been proved to hold
        return ""
    try:
        handler(_UNKNOWN_DETAIL)
    except BaseException as error:
        kinds = [cls for cls in type(error).__mro__ if not cls.__module__.startswith("torch_ext")]
        # Ours are all RuntimeErrors, and some also have the class that torch raises.
        kind = kinds[1] if kinds[0] is RuntimeError and kinds[1] is not Exception else kinds[0]
        text = f"{kind.__name__}: {error}".replace(f" {_UNKNOWN_DETAIL}", "")
        notes = (note.partition("In compiled code, from ")[2] for note in getattr(error, "__notes__", ()))
        place = next(filter(None, notes), line_text(line))  # that of a `raise` is not its test's
    text = re.sub(r"\bs(\d+)\b", lambda found: symbols.names.get(int(found[1]), found[0]), text)
    return text if place in text else f"{text} ({place})"


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return tensor.flatten().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def _arguments(source: Source, computation: _C.Computation) -> list[Argument]:
    parameters = source.context.parameters()
    arguments = [Argument(Role.SIZE, name, torch.int64, (), k) for k, name in sorted(source.symbols.names.items())]
    for name, k, value in source.inputs:
        if k is None or value is not None:
            arguments.append(Argument(Role.FLOAT, name, torch.float64, (), k, value if k is None else None))
        else:
            role = Role.WRITTEN if k in computation.written else Role.READ
            arguments.append(Argument(role, name, DTYPES[parameters[k].dtype], parameters[k].shape, k))
    return arguments + [
        Argument(
            Role.RESULT,
            source.result_names[k] if source.result_names else f"outputs[{k}]",
            DTYPES[code],
            shape,
            len(parameters) + k,
        )
        for k, (code, shape) in enumerate(computation.output_types())
    ]


def _compile(source: Source, name: str, target: object) -> dict[str, bytes]:
    level, attributes = _level_and_attributes(target)
    context, symbols = source.context, source.symbols
    computation = context.computation("", context.prove_bounds())
    arguments, given = _arguments(source, computation), {x.parameter for x in source.inputs}
    formulas = [size for _, size in symbols.guards]
    embedded, sizes, seeds = {}, {}, []
    for k, leaf in enumerate(context.parameters()):
        if k in given:
            continue
        if isinstance(leaf.source, RandomState):
            seeds.append(k)
        elif k in computation.written:
            raise UnsupportedError.at(
                f"The program writes to {source.parameter_names[k]}, but an exported one keeps nothing between calls",
                "Pass that tensor as an argument. For a module, use eval() or torch.func.functional_call.",
            )
        elif leaf.known_size is not None:
            sizes[k] = len(formulas)
            formulas.append(leaf.known_size)
        else:
            embedded[k] = _bytes_of(source.value_of(leaf))

    machine = processors.portable_processor(level).target
    machine = machine.with_options(local_capacity(), False, current_options().exact).standalone(attributes)
    try:
        program = computation.to_kernels(machine, None, None)
        code = program.llvm_ir(machine, formulas, len(symbols.values))
    except (_C.RuleError, _C.sizes.NeedsFixedSizeError) as error:
        raise UnsupportedError.at(f"The program cannot be exported to C: {error}") from None

    lines = computation.check_lines()
    messages = [
        "No error.",
        f"This processor lacks features of {level}, for which {name} has been compiled.",
        "The run has been stopped through its context.",
        "The workspace is NULL, or is not aligned to 64 bytes.",
        "A size is below 2, too large, or one for which the program has not been recorded.",
        *(_message(handler, lines.get(k), symbols) for k, handler in enumerate(context.handlers())),
    ]
    assert len(messages) == Failure.FIRST_OWN + len(context.handlers())
    wiring = Wiring(
        arguments,
        embedded,
        sizes,
        seeds,
        pointer_count=len(context.parameters()) + len(computation.output_types()),
        symbols=symbols.values,
        tests=[test for test, _ in symbols.guards],
        arena_bytes=None if computation.symbol_count() else program.arena_bytes,
        first_float_code=len(messages),
    )
    messages += [
        f"{x.name} must be {x.required!r}, as Python needed its value." for x in arguments if x.required is not None
    ]
    code = TYPES + code + SERVICES + processor_check(level) + entry_points(name, wiring, messages)
    compiler = jit.portable_jit(level if level == processors.AARCH64 else "x86-64")
    exported = [f"{name}_{function}" for function in ("workspace_bytes", "run", "error")]
    return {f"{name}.o": compiler.compile(code, exported), f"{name}.h": header(name, level, arguments).encode()}


def export(source: Source, folder: str | os.PathLike[str], name: str, target: str | None) -> None:
    if not isinstance(folder, str | os.PathLike):
        raise ArgumentError.at(f"export_c takes the path of a folder, but received a {type(folder).__name__}")
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)):
        raise ArgumentError.at(f"The name must be a C identifier that starts with a letter, but is {name!r}")
    files = _compile(source, name, target)
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for file, contents in files.items():
            Path(folder, file).write_bytes(contents)
    except OSError as error:
        raise ArgumentError.at(f"{name} cannot be written to {folder}: {error.strerror}") from error
