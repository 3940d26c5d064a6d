"""The arena of a compiled program, as buffers of the planner."""

from collections.abc import Sequence

from torch_ext import _C
from torch_ext._planner.buffer import Buffer
from torch_ext._planner.csv_writer import csv_text
from torch_ext._planner.packing import search
from torch_ext._planner.picture import svg_text


class MemoryPlan:
    """Where a program's temporaries lie. Parameters, outputs and values that stay in registers are not among them.

    Attributes:
        arena_bytes: the size of the one allocation that holds them all.
        lower_bound_bytes: the most bytes of them that are live at once.
        buffers: each with its offset, and named as in `kernel_text`. Time counts the program's statements.
    """

    def __init__(self, arena_bytes: int, buffers: Sequence[Buffer]) -> None:
        # All are pinned, so this only measures them.
        self._plan = search(buffers, capacity=None, time_limit=0)
        self.arena_bytes = arena_bytes
        self.lower_bound_bytes = self._plan.lower_bound
        self.buffers = tuple(buffers)

    def __repr__(self) -> str:
        return (
            f"<MemoryPlan: {len(self.buffers)} buffers, arena_bytes={self.arena_bytes}, "
            f"lower_bound_bytes={self.lower_bound_bytes}>"
        )

    def to_csv(self) -> str:
        """Returns text that `tx.planner.read_csv` and `torch-ext plan` read."""
        return csv_text(self.buffers, self._plan.offsets)

    def to_svg(self) -> str:
        """Returns a picture of time against offset."""
        return svg_text(self.buffers, self._plan)


def memory_plan_of(program: _C.Program) -> MemoryPlan:
    buffers = [
        Buffer(f"b{number}", lower, upper, size, alignment, offset)
        for number, lower, upper, size, alignment, offset in _C.planner.temporaries(program)
    ]
    return MemoryPlan(program.arena_bytes, buffers)
