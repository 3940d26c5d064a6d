"""Where a nest's buffers live."""

import dataclasses

import torch

from torch_ext._C import nest as native
from torch_ext._ir.dtypes import DTYPES


@dataclasses.dataclass(frozen=True)
class PlannedBuffer:
    name: str
    dtype: torch.dtype
    memory: str
    elements: int | str  # a formula, if it depends on a size that was not given or on a loop variable
    scope: str | None  # the loop that it is allocated in
    per_thread: bool
    offset: int | None  # in bytes. None on the heap, and while a size is unknown.


@dataclasses.dataclass(frozen=True)
class Plan:
    buffers: dict[str, PlannedBuffer]
    dram_bytes: int | None  # for all threads, the heap aside. None while a size is unknown.
    l1_bytes: int | None  # for each thread
    text: str = dataclasses.field(repr=False)  # the nest, with its allocations placed

    def __str__(self) -> str:
        rows = [("buffer", "dtype", "elements", "memory", "scope", "offset")]
        for buffer in self.buffers.values():
            scope = "outermost" if buffer.scope is None else f"loop {buffer.scope}"
            scope += ", per thread" if buffer.per_thread else ""
            dtype = str(buffer.dtype).removeprefix("torch.")
            offset = "-" if buffer.offset is None else str(buffer.offset)
            rows.append((buffer.name, dtype, str(buffer.elements), buffer.memory, scope, offset))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if self.dram_bytes is not None:
            lines.append(f"{self.dram_bytes} bytes of dram, {self.l1_bytes} bytes of l1")
        return "\n".join(lines)


def describe(placed: native.PlacedNest, layout: native.Layout | None, sizes: dict[native.Expr, native.Expr]) -> Plan:
    buffers = {}
    for position, buffer in enumerate(placed.buffers):
        formula = buffer.elements.substitute(sizes)
        elements, offset = str(formula) if formula.value is None else formula.value, None
        if layout is not None and not buffer.is_on_heap:
            elements, offset = layout.buffers[position].elements, layout.buffers[position].offset
        scope = None if buffer.scope is None else str(buffer.scope)
        buffers[buffer.name] = PlannedBuffer(
            buffer.name, DTYPES[buffer.dtype], buffer.memory.name, elements, scope, buffer.is_per_thread, offset
        )
    if layout is None:
        return Plan(buffers, None, None, str(placed.nest))
    return Plan(buffers, layout.ordinary_bytes, layout.local_bytes, str(placed.nest))
