"""Storage while it is being recorded. Aliasing is exact, because views share a cell as they share memory."""

import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext._base.errors import AliasError, OperandError, StateError
from torch_ext._ir.array import Array, WeakScalar, constant, graph
from torch_ext._ir.layout import Layout
from torch_ext._ir.strides import Geometry
from torch_ext._ir.symbolic import are_same
from torch_ext._ir.views import Pick, read_view, write_view
from torch_ext._storage.history import History
from torch_ext._torch_private import autograd

CPU = torch.device("cpu")
_clock = itertools.count()


class Sharding(NamedTuple):
    """A mesh and the axis of each dimension, in Shardy's syntax."""

    mesh: str
    dimensions: str

    def mark(self, value: Array) -> Array:
        return Array(graph.builder.shard(value.value, *self), value.dtype, value.shape)


class Scope:
    """One recording of a body, a branch or a whole call. What it writes outside itself can be undone."""

    def __init__(self) -> None:
        self.is_open = True
        self.before: dict[Cell, Array] = {}  # what outer cells held
        self.after: dict[Cell, Array] = {}  # what they held when it closed, until its region is made
        self.effects: list[_C.Effect] = []  # likewise
        self.last_reads: dict[Cell, int] = {}
        self.first_writes: dict[Cell, int] = {}
        self.variables: list[tuple[str, _C.Value]] = []  # of its loop, by the names that errors use
        # Sizes that vary, by their keys, as they were first computed here.
        self.extents: dict[Hashable, Array] = {}
        self.size_numbers: dict[Hashable, Any] = {}
        self.sequence_number = autograd.next_sequence_number()
        self.histories: dict[int, History] = {}  # by the id of the base. Once it closes, only those that changed.
        # For backward passes: results of a loop and of the loop that replaces it, and a ring before and after its use.
        self.successors: list[tuple[_C.Value, _C.Value]] = []
        self.overwritten: list[tuple[_C.Value, _C.Value]] = []
        self.merges_loops = True

    def inherit_reads(self, inner: "Scope") -> None:
        """Counts what a closed region read as read now, since a loop's later steps follow its writes."""
        self.last_reads.update((cell, next(_clock)) for cell in inner.last_reads if cell.scope.is_open)

    def read(self, cell: "Cell") -> Array:
        cell.require_live()
        self.last_reads[cell] = next(_clock)
        return cell.value if cell.sharding is None else cell.sharding.mark(cell.value)

    def bind(self, cell: "Cell", value: Array) -> None:
        """Gives a cell a value until the scope closes."""
        if cell.scope is not self:
            self.before.setdefault(cell, cell.value)
        cell.value = value

    def write(self, cell: "Cell", value: Array, *, updates_aliases: bool = True) -> None:
        """Changes the cell's value. The result of a region has been repeated in its aliases already."""
        cell.require_live()
        if cell.why_read_only:
            raise AliasError.at(*cell.why_read_only)
        self.first_writes.setdefault(cell, next(_clock))
        self.bind(cell, value)
        if cell.aliases and updates_aliases:
            cell.aliases.after_write(self, cell)

    def outer_writes(self) -> list["Cell"]:
        return [cell for cell in self.first_writes if cell.scope is not self]

    def close(self) -> None:
        self.is_open = False
        for cell, value in self.before.items():
            self.after[cell], cell.value = cell.value, value
        self.before.clear()

    def reopen(self) -> None:
        self.is_open = True
        for cell, value in self.after.items():
            self.bind(cell, value)


class Cell:
    """One storage: `value` holds its elements at `geometry`."""

    __slots__ = (
        *("aliases", "device", "geometry", "has_unknown_strides", "layout", "scope", "sharding", "tensors", "value"),
        *("number", "why_read_only", "why_unreadable"),
    )

    def __init__(self, value: Array, geometry: Geometry, scope: Scope, device: torch.device = CPU) -> None:
        self.number: float = next(_clock)  # grows with the time of creation
        self.device = device
        self.value = value
        self.geometry = geometry
        self.scope = scope
        self.layout: Layout | None = None
        self.sharding: Sharding | None = None
        self.why_read_only: tuple[str, ...] = ()
        self.why_unreadable: tuple[str, ...] = ()
        self.aliases: Any = None  # the AliasGroup of the cells that are the same memory in some runs
        self.has_unknown_strides = False  # eager's would differ from run to run, or from step to step
        self.tensors: list[weakref.ref[Any]] | None = None  # those over it, where they may have to move

    def require_live(self) -> None:
        if not self.scope.is_open:
            raise escaped_error()


def escaped_error() -> Exception:
    return StateError.at(
        "A recorded value is used after the loop, branch or compiled function that made it",
        "Return it instead: as part of the carry, or as scan's output to keep one for each step.",
    )


class Recast(NamedTuple):
    """Sees the bytes of another view as something else: another dtype, a conjugate, a real part."""

    source: "View"
    geometry: Geometry
    forward: Callable[[Array], Array]
    backward: Callable[[Array], Array]


class View(NamedTuple):
    """The elements of a cell that one tensor sees."""

    cell: Cell
    geometry: Geometry
    dtype: torch.dtype
    picks: tuple[Pick, ...] = ()
    recast: Recast | None = None

    @property
    def is_whole(self) -> bool:
        return are_same(self.geometry, self.cell.geometry) and not self.picks and self.recast is None

    def shifted(self, offset: int = 0) -> Array:
        """Returns `offset` plus the elements by which its picks move it."""
        return sum((pick.position * pick.stride for pick in self.picks), constant(offset, torch.int64))

    def is_same(self, other: "View") -> bool:
        return are_same(self[:3], other[:3]) and self.picks == other.picks and self.recast is other.recast

    def read(self, scope: Scope) -> Array:
        if self.recast is None:
            value = read_view(scope.read(self.cell), self.cell.geometry, self.geometry, self.picks)
            # A tensor that was made from a number promotes as a tensor does.
            return Array.of(value.value) if type(value) is WeakScalar else value
        source, geometry, forward, _ = self.recast
        return read_view(forward(source.read(scope)), geometry, self.geometry, self.picks)

    def write(self, scope: Scope, update: Array) -> None:
        if self.geometry.repeats:
            raise OperandError.at(
                "More than one element of the written tensor is the same memory", "Clone the tensor first."
            )
        if self.recast is None:
            cell = self.cell
            scope.write(cell, write_view(cell.value, cell.geometry, self.geometry, self.picks, update))
        else:
            source, geometry, forward, backward = self.recast
            whole = write_view(forward(source.read(scope)), geometry, self.geometry, self.picks, update)
            source.write(scope, backward(whole))
