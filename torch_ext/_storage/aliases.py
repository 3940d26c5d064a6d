"""Cells that are the same memory in some runs only, as a branch's result is with the tensor that it chose.

Each has a value of its own. A write to one is repeated in the others, under the condition that they are the same.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from torch_ext._base.errors import AliasError
from torch_ext._ir.array import Array, check, constant, where, zeros
from torch_ext._ir.views import write_view
from torch_ext._storage.cells import Cell, Scope, View

_ADVICE = "Clone one of the two."


class Link(NamedTuple):
    """Where `holds` is true, all of `cell` is `view`, which is of an older cell."""

    cell: Cell
    view: View
    holds: Array
    # If not, the two share memory in a way that is not known, and a write to either is an error.
    is_exact: bool = True


class Siblings(NamedTuple):
    """How the results of one branch or loop depend on each other, which their links alone do not say."""

    # Of a branch: the cell that each result is on each side, where it is a tensor.
    sides: dict[Cell, Sequence[Cell | None]]
    # Of a loop: the only results that can be the same memory.
    pairs: set[frozenset[Cell]]


class AliasGroup:
    """The links of cells that are connected."""

    def __init__(self) -> None:
        self.by_cell: dict[Cell, list[Link]] = {}
        self.by_target: dict[Cell, list[Link]] = {}
        # Pairs of which it is not known whether they are the same memory. A write to one makes the other unreadable.
        self.undecided: list[tuple[Cell, Cell]] = []
        self.siblings: dict[Cell, Siblings] = {}
        self._is_updating = False

    def add(self, link: Link) -> None:
        self.by_cell.setdefault(link.cell, []).append(link)
        self.by_target.setdefault(link.view.cell, []).append(link)

    def _live_links(self, written: Cell) -> list[Link]:
        """Returns those that a write may go along, older cells first."""
        cells = sorted((cell for cell in self.sharing(written) if cell.scope.is_open), key=lambda cell: cell.number)
        return [link for cell in cells for link in self.by_cell.get(cell, ()) if link.view.cell.scope.is_open]

    def after_write(self, scope: Scope, written: Cell) -> None:
        if self._is_updating:
            return
        self._is_updating = True
        try:
            links = self._live_links(written)
            changed = self._write_to_older(scope, written, links)
            self._write_to_newer(scope, changed, links)
        finally:
            self._is_updating = False
        for pair in self.undecided:
            for cell, other in (pair, pair[::-1]):
                if cell in changed and other.scope.is_open:
                    _refuse_later_use(other, scope)

    @staticmethod
    def _write_to_older(scope: Scope, written: Cell, links: list[Link]) -> dict[Cell, Array]:
        """Returns each cell that the write may have reached, with the condition that it has."""
        reached = {written: constant(True, torch.bool)}
        for cell, view, holds, is_exact in reversed(links):
            if cell not in reached:
                continue
            applies = reached[cell] & holds
            if not is_exact or view.geometry.repeats or view.cell.why_read_only:
                check(
                    ~applies,
                    AliasError,
                    "A tensor is written in place that is a view of one from before its loop or branch",
                    _ADVICE,
                )
                continue
            view.write(scope, where(applies, cell.value, view.read(scope)))
            reached[view.cell] = applies | reached[view.cell] if view.cell in reached else applies
        return reached

    @staticmethod
    def _write_to_newer(scope: Scope, changed: dict[Cell, Array], links: list[Link]) -> None:
        first = next(iter(changed))
        for cell, view, holds, is_exact in links:
            if view.cell not in changed or cell is first:
                continue
            if not is_exact or cell.why_read_only:
                cell.why_unreadable = ("A tensor is used after a write to one that it may be a view of", _ADVICE)
                continue
            scope.write(cell, where(holds, view.read(scope), cell.value))
            changed.setdefault(cell, holds)

    def note_gradient_write(self, written: Cell) -> None:
        """Refuses later uses of the others, whose autograd history would miss the write."""
        for cell in self.sharing(written):
            if cell is not written:
                cause = "A tensor is used after a write, with a gradient, to one that may be the same memory"
                cell.why_unreadable = (cause, _ADVICE)

    def sharing(self, cell: Cell) -> set[Cell]:
        """Returns the cells that may share memory with this one, itself included."""
        pending = list(ancestors(cell))
        found = set(pending)
        while pending:
            newer = {link.cell for link in self.by_target.get(pending.pop(), ())} - found
            found |= newer
            pending += newer
        return found


def _refuse_later_use(cell: Cell, scope: Scope) -> None:
    cause = "A write goes through a reshape that is a view in some steps and a copy in others, as the strides change"
    advice = "Make the carry contiguous where the body returns it, or clone the tensor before the write."
    if cell.scope is not scope or cell.value.value.op == "argument":
        raise AliasError.at(cause, advice)
    cell.why_unreadable = (cause, advice)


def links_of(cell: Cell) -> list[Link]:
    return cell.aliases.by_cell.get(cell, []) if cell.aliases else []


def ancestors(*cells: Cell) -> Iterator[Cell]:
    """Yields the cells, and the older ones that they may be views of."""
    found, pending = set(cells), list(cells)
    while pending:
        yield (cell := pending.pop())
        older = dict.fromkeys(link.view.cell for link in links_of(cell) if link.view.cell not in found)
        found.update(older)
        pending += older


def _siblings_of(cell: Cell) -> Siblings | None:
    return cell.aliases.siblings.get(cell) if cell.aliases else None


def note_siblings(cells: Iterable[Cell], siblings: Siblings) -> None:
    for cell in cells:
        if cell.aliases:
            cell.aliases.siblings[cell] = siblings


def may_be_same(first: Cell, second: Cell) -> bool:
    """Returns whether some run has both in one memory. Two tensors that a branch may have swapped never are."""
    pending, seen = [(first, second)], set()
    while pending:
        older, newer = sorted(pending.pop(), key=lambda cell: cell.number)
        if older is newer:
            return True
        if (older, newer) in seen:
            continue
        seen.add((older, newer))
        siblings = _siblings_of(newer)
        are_siblings = siblings is not None and _siblings_of(older) is siblings
        if siblings is not None and siblings.sides:
            others = siblings.sides[older] if are_siblings else itertools.repeat(older)
            pending += [(a, b) for a, b in zip(others, siblings.sides[newer], strict=False) if a and b]
        elif siblings is None or not are_siblings:
            pending += [(older, link.view.cell) for link in links_of(newer)]
        elif frozenset((older, newer)) in siblings.pairs:
            return True
    return False


def _common_group(first: Cell, second: Cell) -> AliasGroup:
    groups = sorted((x for x in (first.aliases, second.aliases) if x), key=lambda group: len(group.by_cell))
    group: AliasGroup = groups[-1] if groups else AliasGroup()
    if groups and (other := groups[0]) is not group:
        for link in itertools.chain.from_iterable(other.by_cell.values()):
            group.add(link)
        group.undecided += other.undecided
        group.siblings |= other.siblings
        for cell in itertools.chain(other.by_cell, other.by_target, *other.undecided):
            cell.aliases = group
    first.aliases = second.aliases = group
    return group


def link(cell: Cell, view: View, holds: Array, *, is_exact: bool = True) -> None:
    is_exact = is_exact and view.recast is None and view.geometry.sizes == cell.geometry.sizes
    _common_group(cell, view.cell).add(Link(cell, view, holds, is_exact))


def can_be_covered(view: View) -> bool:
    return not (view.picks or view.recast or view.geometry.repeats)


def link_parts(parts: Sequence[tuple[Cell, View, Array]]) -> None:
    """Links results that are overlapping views of one cell of their loop or branch, through a cell that covers them.

    Each is the result's cell, that view, and the condition that it is that view.
    """
    first, inner = min((cell for cell, _, _ in parts), key=lambda cell: cell.number), parts[0][1].cell
    value = zeros(inner.value.shape, inner.value.dtype)
    for cell, view, holds in parts:
        value = where(holds, write_view(value, inner.geometry, view.geometry, (), cell.value), value)
    cover = Cell(value, inner.geometry, first.scope, first.device)
    cover.number = first.number - 0.5  # a link leads to an older cell
    for cell, view, holds in parts:
        link(cell, view._replace(cell=cover), holds)


def link_undecided(first: Cell, second: Cell) -> None:
    _common_group(first, second).undecided.append((first, second))
