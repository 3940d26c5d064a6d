"""Joins the outputs of a program that were one memory in the run just made.

A choice, a count of steps or an index may decide that. The program gives those as further outputs.
"""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from torch_ext import _C
from torch_ext._ir.array import Array, where
from torch_ext._ir.strides import Geometry, any_overlap, relocated
from torch_ext._storage import joining
from torch_ext._storage.aliases import Link, ancestors, links_of, may_be_same
from torch_ext._storage.cells import Cell, View
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording


class _Position(NamedTuple):
    cell: Cell
    geometry: Geometry
    shift: int | None  # the output that is added to its offset. It is -1 for a link that does not hold.


class JoinedOutputs:
    def __init__(self, recording: Recording, outputs: Sequence[Tensor], add: Callable[[Array], int]) -> None:
        """`add` makes a scalar an output, and returns its position."""
        views = {k: view for k, x in enumerate(outputs) if (view := _joinable_view(recording, x))}
        by_cell: dict[Cell, list[View]] = {}
        for view in views.values():
            by_cell.setdefault(view.cell, []).append(view)
        linked = [] if recording.device.is_lazy else _linked(list(by_cell))
        cells = {*linked, *(cell for cell, members in by_cell.items() if _may_overlap(members))}
        self._members = {
            k: _Position(view.cell, view.geometry, add(view.shifted()) if view.picks else None)
            for k, view in views.items()
            if view.cell in cells
        }
        self._links = {
            cell: [_Position(x.view.cell, x.view.geometry, add(where(x.holds, x.view.shifted(), -1))) for x in links]
            for cell, links in _links_that_meet(linked).items()
        }
        inputs = [handle.view.cell for handle in recording.handles.values()]
        state = recording.autograd
        self._has_one_history = not (state.forks_history or state.hooks) and len(set(inputs)) == len(inputs)

    def __bool__(self) -> bool:
        return bool(self._members)

    def join(self, outputs: list[Tensor], symbols: Sequence[int]) -> None:
        """Replaces the outputs that overlap by views of one storage."""

        def found(position: _Position) -> Geometry | None:
            shift, geometry = 0 if position.shift is None else int(outputs[position.shift]), position.geometry
            return None if shift < 0 else at_sizes(geometry._replace(offset=geometry.offset + shift), symbols)

        homes: dict[Cell, tuple[Cell, Geometry]] = {}  # the oldest cell that each is a part of, and where

        def traced(cell: Cell, geometry: Geometry) -> tuple[Cell, Geometry]:
            moved = cell in homes and relocated(geometry, at_sizes(cell.geometry, symbols), homes[cell][1])
            return (homes[cell][0], moved) if moved else (cell, geometry)

        for cell, links in self._links.items():
            for link in links:
                if geometry := found(link):
                    homes[cell] = traced(link.cell, geometry)
                    break
        groups: dict[Cell, dict[int, Geometry]] = {}
        for k, member in self._members.items():
            if geometry := found(member):
                cell, geometry = traced(member.cell, geometry)
                groups.setdefault(cell, {})[k] = geometry
        for members in groups.values():
            joining.join(outputs, members, has_one_history=self._has_one_history)


def at_sizes(geometry: Geometry, symbols: Sequence[int]) -> Geometry:
    if not symbols:
        return geometry
    sizes, strides, (offset,) = _C.sizes.Shapes([*geometry[:2], geometry[2:]]).at(symbols)
    return Geometry(tuple(sizes), tuple(strides), offset)


def _joinable_view(recording: Recording, tensor: Tensor) -> View | None:
    if isinstance(tensor, Number | DynamicTensor):
        return None
    view = recording.view_of(tensor)
    # The lazy device would have to sync for an index.
    return None if view.recast or view.cell.layout or (view.picks and recording.device.is_lazy) else view


def _may_overlap(views: Sequence[View]) -> bool:
    return len(views) > 1 and (any(view.picks for view in views) or any_overlap(view.geometry for view in views))


def _linked(cells: Sequence[Cell]) -> list[Cell]:
    """Returns those that may be the same memory as another."""
    groups: dict[object, list[Cell]] = {}
    for cell in sorted((cell for cell in cells if cell.aliases), key=lambda cell: cell.number):
        groups.setdefault(cell.aliases, []).append(cell)
    # Neighbours in time are the likeliest.
    return [
        cell
        for group in groups.values()
        for k, cell in enumerate(group)
        if any(may_be_same(cell, other) for other in (*group[:k][::-1], *group[k + 1 :]))
    ]


def _links_that_meet(results: Sequence[Cell]) -> dict[Cell, list[Link]]:
    """Returns the links that lead to a cell which two results can reach, older cells first."""
    cells = sorted(ancestors(*results), key=lambda cell: cell.number)
    exact = {cell: [link for link in links_of(cell) if link.is_exact] for cell in cells}
    ways_in = collections.Counter([*results, *(x for links in exact.values() for x in {y.view.cell for y in links})])
    kept: dict[Cell, list[Link]] = {}
    for cell in cells:
        if links := [link for link in exact[cell] if ways_in[link.view.cell] > 1 or link.view.cell in kept]:
            # Of two that hold, the nearer cell tells more, and has its own link to the other.
            kept[cell] = sorted(links, key=lambda link: -link.view.cell.number)
    return kept
