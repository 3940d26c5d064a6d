"""What an exported function takes and gives, and the header that says so."""

import enum
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_ext._ir.dtypes import type_text

_C_TYPES = {torch.bool: "bool", torch.float32: "float", torch.float64: "double"}


class Role(enum.Enum):
    SIZE = enum.auto()
    FLOAT = enum.auto()
    READ = enum.auto()
    WRITTEN = enum.auto()
    RESULT = enum.auto()


_PREFIXES = {Role.SIZE: "size", Role.WRITTEN: "inout", Role.RESULT: "out"}


class Argument(NamedTuple):
    role: Role
    name: str
    dtype: torch.dtype
    shape: Sequence[Any] = ()
    position: int | None = None  # among the symbols, or the program's pointers
    required: float | None = None  # for a float whose value the program has been recorded for


class Failure(enum.IntEnum):
    """The codes that every program has. Those of its checks follow."""

    NONE = 0
    PROCESSOR = 1
    STOPPED = 2
    WORKSPACE = 3
    SIZE = 4
    FIRST_OWN = 5


def _c_type(dtype: torch.dtype) -> str:
    """Returns a type with the dtype's bits, or with those of a complex number's parts."""
    dtype = dtype.to_real()
    if dtype in _C_TYPES:
        return _C_TYPES[dtype]
    return f"{'int' if dtype.is_signed and not dtype.is_floating_point else 'uint'}{8 * dtype.itemsize}_t"


def _in_comment(text: str) -> str:
    """Returns it with nothing that could end a comment, start one, or form a trigraph."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text.encode("unicode_escape").decode())


def _identifiers(arguments: Sequence[Argument]) -> list[str]:
    # The prefix keeps them apart from keywords and macros.
    names: list[str] = []
    for argument in arguments:
        name = "_".join([_PREFIXES.get(argument.role, "in"), *re.findall(r"[A-Za-z0-9]+", argument.name)])
        while name in names or name == "size_t":
            name += f"_{len(names)}"
        names.append(name)
    return names


def _declaration(argument: Argument, identifier: str) -> str:
    is_pointer = argument.role not in (Role.SIZE, Role.FLOAT)
    return f"{'const ' * (argument.role is Role.READ)}{_c_type(argument.dtype)} {'*' * is_pointer}{identifier}"


def _comment(argument: Argument, symbol_names: dict[int, str]) -> str:
    if argument.role is Role.SIZE:
        return f"{argument.name}: at least 2"
    if argument.role is Role.FLOAT:
        return f"{argument.name}: " + ("a float" if argument.required is None else f"must be {argument.required!r}")
    kind = re.sub(r"\bs(\d+)\b", lambda found: symbol_names[int(found[1])], type_text(argument.dtype, argument.shape))
    return f"{argument.name}: {kind}" + ", written in place" * (argument.role is Role.WRITTEN)


def header(name: str, level: str, arguments: Sequence[Argument]) -> str:
    symbol_names = {x.position or 0: x.name for x in arguments if x.role is Role.SIZE}
    declared = list(map(_declaration, arguments, _identifiers(arguments)))
    sizes = [text for text, argument in zip(declared, arguments, strict=True) if argument.role is Role.SIZE]
    rows = [
        (f"const {name}_context *context", "may be NULL"),
        ("void *workspace", "aligned to 64 bytes"),
        *((text, _comment(argument, symbol_names)) for text, argument in zip(declared, arguments, strict=True)),
    ]
    width = max(len(text) for text, _ in rows) + 1
    parameters = "\n".join(
        f"    {text + ',' * (k + 1 < len(rows)):{width}} /* {_in_comment(comment)} */"
        for k, (text, comment) in enumerate(rows)
    )
    return f"""\
/* Made by torch_ext for {level}. Link {name}.o with libc and libm. */
#ifndef TORCH_EXT_{name}_H
#define TORCH_EXT_{name}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* All zeros is one thread and seed 0, and so is no context. */
typedef struct {name}_context {{
    /* Calls task(data, k) once for each k in [0, count), on any threads, and returns when all have. */
    void (*parallel_for)(void *pool, void (*task)(void *data, int64_t k), void *data, int64_t count);
    void *pool;
    int64_t threads;          /* the largest count that is asked for */
    uint64_t *random_state;   /* a run that draws advances it */
    const volatile int *stop; /* a loop ends soon after this is set, with error {Failure.STOPPED.value} */
}} {name}_context;

/* SIZE_MAX for sizes that {name}_run refuses. */
size_t {name}_workspace_bytes({", ".join(sizes) or "void"});

/* Returns 0, or an error code. Tensors are row-major, and none that is written may overlap another.
   A complex number is its two parts, and a float of 16 or 8 bits is its bits.
   Calls may run at the same time, each with its own workspace. That keeps nothing between calls. */
int {name}_run(
{parameters}
);

const char *{name}_error(int code);

#ifdef __cplusplus
}}
#endif

#endif
"""
