"""In LLVM IR, the three functions of the header. They check what they are given, and call the program."""

import itertools
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch_ext import _C
from torch_ext._backend.c_export.interface import Argument, Failure, Role

_RELATIONS = {_C.sizes.Test.NOT_NEGATIVE: "sge", _C.sizes.Test.ZERO: "eq", _C.sizes.Test.NOT_ZERO: "ne"}
# Beyond any memory, and far from overflow.
_MOST_BYTES = 1 << 60
# Tells apart the seeds of a program that has several.
_SEED_STEP = 0x2545F4914F6CDD1D


class Wiring(NamedTuple):
    """How the caller's arguments reach the program."""

    arguments: Sequence[Argument]
    embedded: Mapping[int, bytes]  # by the position of their pointers, as are the next two
    sizes: Mapping[int, int]  # each with the position of its formula in `@evaluate`
    seeds: Sequence[int]
    pointer_count: int  # not counting the last, which is to the symbols
    symbols: Sequence[int]  # the values of those that are no argument
    tests: Sequence[_C.sizes.Test]  # for the first formulas
    arena_bytes: int | None  # unless `@arena_bytes` gives them
    first_float_code: int  # of the errors for floats that must have one value


def _constant(name: str, data: bytes, alignment: int) -> str:
    escaped = "\\" + data.hex("\\") if data else ""
    return f'@{name} = private unnamed_addr constant [{len(data)} x i8] c"{escaped}", align {alignment}\n'


class _Body:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names = itertools.count()

    def assign(self, instruction: str) -> str:
        self.lines.append(f"%v{next(self._names)} = {instruction}")
        return self.lines[-1].partition(" ")[0]

    def store_at(self, table: str, offset: int, value: str) -> str:
        place = self.assign(f"getelementptr i8, ptr {table}, i64 {offset}")
        self.lines.append(f"store {value}, ptr {place}")
        return place

    def return_unless(self, test: str, result: str) -> None:
        holds, k = self.assign(test), next(self._names)
        self.lines += [f"br i1 {holds}, label %holds{k}, label %fails{k}", f"fails{k}:", f"ret {result}", f"holds{k}:"]

    def finish(self, signature: str, variables: Sequence[str]) -> str:
        return f"define {signature} nounwind {{\n" + "\n".join([*variables, *self.lines]) + "\n}\n"


def _size_variables(wiring: Wiring) -> list[str]:
    count = len(wiring.symbols)
    return [
        f"%symbols = alloca i64, i64 {count}",
        f"%formulas = alloca i64, i64 {count + len(wiring.tests) + len(wiring.sizes)}",
    ]


def _check_sizes(body: _Body, wiring: Wiring, refusal: str) -> str:
    """Fills `%symbols` and `%formulas`, and returns the bytes of the workspace."""
    given = {x.position: f"%a{k}" for k, x in enumerate(wiring.arguments) if x.role is Role.SIZE}
    for k, example in enumerate(wiring.symbols):
        value = given.get(k, example)
        body.return_unless(f"icmp sge i64 {value}, {_C.sizes.LOWEST_SYMBOL}", refusal)
        body.return_unless(f"icmp sle i64 {value}, {_C.sizes.HIGHEST_SYMBOL}", refusal)
        body.store_at("%symbols", 8 * k, f"i64 {value}")
    body.lines.append("call void @evaluate(ptr %symbols, ptr %formulas)")
    for k, test in enumerate(wiring.tests, len(wiring.symbols)):
        value = body.assign("load i64, ptr " + body.assign(f"getelementptr i64, ptr %formulas, i64 {k}"))
        body.return_unless(f"icmp {_RELATIONS[test]} i64 {value}, 0", refusal)
    size = body.assign("call i64 @arena_bytes(ptr %symbols)") if wiring.arena_bytes is None else str(wiring.arena_bytes)
    body.return_unless(f"icmp ule i64 {size}, {_MOST_BYTES}", refusal)
    # A multiple of the alignment, as aligned_alloc wants.
    return body.assign(f"and i64 {body.assign(f'add i64 {size}, 63')}, -64")


def _parameters(wiring: Wiring, roles: Sequence[Role]) -> list[str]:
    kinds = {Role.SIZE: "i64", Role.FLOAT: "double"}
    return [f"{kinds.get(x.role, 'ptr')} %a{k}" for k, x in enumerate(wiring.arguments) if x.role in roles]


def _workspace_bytes(name: str, wiring: Wiring) -> str:
    body = _Body()
    body.lines.append(f"ret i64 {_check_sizes(body, wiring, 'i64 -1')}")
    return body.finish(
        f"i64 @{name}_workspace_bytes({', '.join(_parameters(wiring, [Role.SIZE]))})", _size_variables(wiring)
    )


def _check_call(body: _Body, wiring: Wiring) -> None:
    body.return_unless("call i1 @processor.fits()", f"i32 {Failure.PROCESSOR.value}")
    size = _check_sizes(body, wiring, f"i32 {Failure.SIZE.value}")
    address, refusal = body.assign("ptrtoint ptr %workspace to i64"), f"i32 {Failure.WORKSPACE.value}"
    body.return_unless(f"icmp eq i64 {body.assign(f'and i64 {address}, 63')}, 0", refusal)
    body.return_unless(
        f"or i1 {body.assign(f'icmp ne i64 {address}, 0')}, {body.assign(f'icmp eq i64 {size}, 0')}", refusal
    )
    fixed = [(k, x.required) for k, x in enumerate(wiring.arguments) if x.required is not None]
    for code, (k, value) in enumerate(fixed, wiring.first_float_code):
        (bits,) = struct.unpack("q", struct.pack("d", value))
        body.return_unless(f"icmp eq i64 {body.assign(f'bitcast double %a{k} to i64')}, {bits}", f"i32 {code}")


def _run(name: str, wiring: Wiring) -> str:
    body = _Body()
    _check_call(body, wiring)
    body.lines += ["store %run zeroinitializer, ptr %run", "store i64 0, ptr %no_state"]
    for service, offset in _C.SERVICE_OFFSETS.items():
        body.store_at("%run", offset, f"ptr @service.{service}")
    own = body.assign("getelementptr %run, ptr %run, i64 0, i32 1")
    given = body.assign(f"select i1 {body.assign('icmp eq ptr %context, null')}, ptr {own}, ptr %context")
    context = body.assign(f"load %context, ptr {given}")
    body.lines.append(f"store %context {context}, ptr {own}")
    state = body.assign(f"extractvalue %context {context}, 3")
    state = body.assign(f"select i1 {body.assign(f'icmp eq ptr {state}, null')}, ptr %no_state, ptr {state}")

    pointers = {position: f"@data.{position}" for position in wiring.embedded} | {wiring.pointer_count: "%symbols"}
    for k, x in enumerate(wiring.arguments):
        if x.role is not Role.SIZE and x.position is not None:
            is_float = x.role is Role.FLOAT
            pointers[x.position] = body.store_at("%scalars", 8 * k, f"double %a{k}") if is_float else f"%a{k}"
    for position, formula in wiring.sizes.items():
        pointers[position] = body.assign(f"getelementptr i64, ptr %formulas, i64 {len(wiring.symbols) + formula}")
    for k, position in enumerate(wiring.seeds):
        seed = body.assign(f"add i64 {body.assign(f'load i64, ptr {state}')}, {k * _SEED_STEP % 2**63}")
        pointers[position] = body.store_at("%scalars", 8 * (len(wiring.arguments) + k), f"i64 {seed}")
    for position, pointer in pointers.items():
        body.store_at("%pointers", 8 * position, f"ptr {pointer}")
    body.assign("call i32 @run(ptr %pointers, ptr %workspace, ptr %run)")
    if wiring.seeds:  # the program counts its draws in its seed, unless each has its own
        advanced = body.assign(f"add i64 {body.assign(f'load i64, ptr {pointers[wiring.seeds[0]]}')}, 1")
        body.lines.append(f"store i64 {advanced}, ptr {state}")
    body.lines.append(f"ret i32 {body.assign('call i32 @load.error(ptr %run)')}")

    parameters = ", ".join(["ptr %context", "ptr %workspace", *_parameters(wiring, list(Role))])
    variables = [
        *_size_variables(wiring),
        "%run = alloca %run",
        "%no_state = alloca i64",
        f"%pointers = alloca ptr, i64 {wiring.pointer_count + 1}",
        f"%scalars = alloca i64, i64 {len(wiring.arguments) + len(wiring.seeds)}",
    ]
    return body.finish(f"i32 @{name}_run({parameters})", variables)


def _error(name: str, messages: Sequence[str]) -> str:
    """The texts are found by offsets, as the loader would have to write to a table of pointers."""
    encoded = [text.encode(errors="backslashreplace") + b"\0" for text in [*messages, "There is no such error code."]]
    distinct = list(dict.fromkeys(encoded))
    starts = dict(zip(distinct, itertools.accumulate(map(len, distinct), initial=0), strict=False))
    offsets = struct.pack(f"<{len(encoded)}i", *map(starts.get, encoded))
    body = _Body()
    code = body.assign(f"call i32 @llvm.umin.i32(i32 %code, i32 {len(messages)})")
    start = body.assign("load i32, ptr " + body.assign(f"getelementptr i32, ptr @error.offsets, i32 {code}"))
    body.lines.append("ret ptr " + body.assign(f"getelementptr i8, ptr @error.texts, i32 {start}"))
    tables = _constant("error.texts", b"".join(distinct), 1) + _constant("error.offsets", offsets, 4)
    return tables + body.finish(f"ptr @{name}_error(i32 %code)", [])


def entry_points(name: str, wiring: Wiring, messages: Sequence[str]) -> str:
    data = "".join(
        _constant(f"data.{position}", data, 64 if len(data) > 16 else 16) for position, data in wiring.embedded.items()
    )
    return data + _workspace_bytes(name, wiring) + _run(name, wiring) + _error(name, messages)
