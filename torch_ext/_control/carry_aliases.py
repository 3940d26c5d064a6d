"""A compiled loop carries values, and a Python loop carries references. Writes in place show the difference.

This module refuses the loops in which it would show inside the body. For the others it carries a number for each
tensor that says which memory it is, so that writes reach the tensors in `init` and results share as Python's would.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from torch_ext._base.errors import AliasError
from torch_ext._control.appender import Appender
from torch_ext._ir.array import Array, constant, literal, where, zeros
from torch_ext._ir.strides import any_overlap, distinct, share_elements
from torch_ext._storage.aliases import (
    Siblings,
    ancestors,
    can_be_covered,
    link,
    link_parts,
    links_of,
    may_be_same,
    note_siblings,
)
from torch_ext._storage.cells import Cell, Scope, View
from torch_ext._tracing.recording import Recording

_UNKNOWN = -1  # some view of another carry


class CarriedTensor(NamedTuple):
    path: str
    initial: View | None  # None for a number that became a tensor
    cell: Cell  # what the body is given
    returned: View | None


def _refuse(written: str, other: str) -> Exception:
    return AliasError.at(
        f"The body writes in place to {written}, which may share memory with {other}",
        "Clone the tensor where it enters the carry: in init, or as the body returns it.",
    )


def _sharing(view: View | None) -> set[Cell]:
    return set() if view is None else view.cell.aliases.sharing(view.cell) if view.cell.aliases else {view.cell}


def _sources(view: View | None) -> set[Cell]:
    return set() if view is None else set(ancestors(view.cell))


def _aliased_pairs(carries: Sequence[CarriedTensor], body: Scope) -> set[frozenset[Cell]]:
    """Returns the pairs of cells, each a carry's or an outer one, that are the same memory in some step."""
    own = {carry.cell for carry in carries}
    sources = {carry.cell: _sources(carry.returned) for carry in carries}
    # Two tensors that a branch has chosen between each share memory with its result, but not with each other.
    pairs = {frozenset((x.cell, other)) for x in carries for other in _sharing(x.initial) if other.scope.is_open}
    for held in (
        {x.cell: x.initial.cell for x in carries if x.initial},
        {x.cell: x.returned.cell for x in carries if x.returned},
    ):
        holders: dict[Cell, list[Cell]] = {}
        for cell, tensor in held.items():
            others: set[Cell] = set()
            for origin in ancestors(tensor):
                others.update(holders.setdefault(origin, []))
                holders[origin].append(cell)
                if origin.scope is not body and origin.scope.is_open:
                    pairs.add(frozenset((cell, origin)))
            pairs |= {frozenset((cell, other)) for other in others if may_be_same(tensor, held[other])}

    def successors(cell: Cell) -> list[Cell]:
        return [other for other, found in sources.items() if cell in found] + ([] if cell in own else [cell])

    pending = list(pairs)
    while pending:
        first, second = pending.pop()
        for pair in map(frozenset, itertools.product(successors(first), successors(second))):
            if len(pair) == 2 and pair not in pairs:
                pairs.add(pair)
                pending.append(pair)
    return pairs


def refuse_visible_aliases(carries: Sequence[CarriedTensor], body: Scope, cond: Scope) -> None:
    """Raises if the body could see a write through another name. Call it after both scopes have closed."""
    if not body.first_writes:
        return
    names = {carry.cell: carry.path for carry in carries}
    for pair in _aliased_pairs(carries, body):
        for written, other in itertools.permutations(pair):
            if written not in body.first_writes:
                continue
            # A carry gets its value anew at each step. An outer tensor would keep missing the write.
            is_seen = other in body.first_writes or (
                _last_read(body, other) > body.first_writes[written]
                if other in names
                else other in body.last_reads or other in cond.last_reads
            )
            is_lost = other not in names and written in names and _is_handed_in(other, written, carries)
            if is_seen or is_lost:
                outer = "a tensor from outside the loop"
                raise _refuse(names.get(written, outer), names.get(other, outer))


def _last_read(body: Scope, cell: Cell) -> int:
    """Counts the reads of each result of a branch that may be this cell too."""
    sharing = cell.aliases.sharing(cell) if cell.aliases else {cell}
    return max(body.last_reads.get(other, -1) for other in sharing)


def _is_handed_in(outer: Cell, written: Cell, carries: Sequence[CarriedTensor]) -> bool:
    """Returns whether the body puts an outer tensor in the carry, where a later step writes to it."""
    first = [k for k, carry in enumerate(carries) if outer in _sources(carry.returned)]
    return any(carries[k].cell is written for k in _reached_from(first, carries))


def _reached_from(first: Iterable[int], carries: Sequence[CarriedTensor]) -> list[int]:
    """Returns the carries that, in some step, hold what these hold."""
    reached = list(first)
    for k in reached:
        reached += [j for j, x in enumerate(carries) if j not in reached and carries[k].cell in _sources(x.returned)]
    return reached


class Identities:
    """Which memory each carried tensor is. Make it at the end of the body, and call `finish` after the loop.

    An outer view has a small number. A tensor that a step makes gets one from the count of steps. Where nothing reads
    them, as is usual, these carries are dropped.
    """

    def __init__(
        self,
        recording: Recording,
        carries: Sequence[CarriedTensor],
        shares: Sequence[bool],
        copied: Sequence[View],
        appender: Appender,
    ) -> None:
        """A result for which `shares` is false is a copy of any outer tensor that Python would give.

        `copied` are the outer tensors of which the loop returns a copy besides these results.
        """
        self._shares, self._copied = shares, copied
        self._recording, self._carries, self._body = recording, carries, recording.scope
        self._outer: list[View] = []
        self._fresh: list[View] = []
        self._identities: dict[int, Array] = {}  # of those
        self._pairs = _aliased_pairs(carries, self._body)
        self._first = len(appender.arguments)
        self._starts = [None if carry.initial is None else self._number_of(carry.initial) for carry in carries]
        # For each initial tensor that some step writes: its position, who may hold it, and where a copy is kept.
        self.written: list[tuple[int, list[int], int | None]] = []
        written = (
            [
                (k, holders)
                for k, holders in (
                    (k, _reached_from([k], carries)) for k, start in enumerate(self._starts) if start is not None
                )
                if any(carries[j].cell in self._body.first_writes for j in holders)
            ]
            if self._body.first_writes
            else []
        )
        own = {carry.cell for carry in carries}
        stay = all(
            holders == [k] and (x := carries[k].returned) and x.cell is carries[k].cell and x.is_whole
            for k, holders in written
        )
        self._is_tracked = any(shares) or not stay or any(pair <= own for pair in self._pairs)
        self._is_tracked |= any(frozenset((cell, view.cell)) in self._pairs for view in copied for cell in own)
        if not self._is_tracked:
            self.written = [(k, holders, None) for k, holders in written]
            return
        self._steps = appender.declare(constant(0, torch.int64).type, lambda: literal(0, torch.int64))
        self._given = {
            carry.cell: appender.declare(self._steps.type, lambda k=k: self._initial_identity(k))  # type: ignore[misc]
            for k, carry in enumerate(carries)
        }
        after = [self._identity(carry.returned, k) for k, carry in enumerate(carries)]
        appender.next += [self._steps + 1, *after]
        given = list(self._given.values())
        # The carry whose tensor each one gets, if the body only hands it on.
        self._sources = [next((j for j, x in enumerate(given) if x is identity), None) for identity in after]
        self.written = [(k, holders, self._keep_when_dropped(k, holders, after, appender)) for k, holders in written]

    def _initial_identity(self, position: int) -> Array:
        start = self._starts[position]
        return constant(-2 - position if start is None else start, torch.int64)

    def _number_of(self, view: View) -> int:
        known = next((k for k, other in enumerate(self._outer) if other.is_same(view)), None)
        if known is None:
            self._outer.append(view)
        return len(self._outer) - 1 if known is None else known

    def _identity(self, view: View | None, position: int) -> Array:
        if view is None:
            return constant(-2 - position, torch.int64)
        if view.cell in self._given:
            return self._given[view.cell] if view.is_whole else constant(_UNKNOWN, torch.int64)
        if view.cell.scope is not self._body:
            return constant(self._number_of(view), torch.int64)
        if not any(view.is_same(other) for other in self._fresh):
            self._fresh.append(view)
        number = next(k for k, other in enumerate(self._fresh) if other.is_same(view))
        if number in self._identities:
            return self._identities[number]
        identity = ((self._steps + 1) << 20) + number
        for found in links_of(view.cell):
            other = self._identity(found.view, position) if found.is_exact and view.is_whole else _UNKNOWN
            identity = where(found.holds, other, identity)
        self._identities[number] = identity
        return identity

    def _keep_when_dropped(self, first: int, holders: list[int], after: list[Array], appender: Appender) -> int | None:
        carries, start = self._carries, self._starts[first]
        assert start is not None
        written = {k for k in holders if carries[k].cell in self._body.first_writes}
        is_always_held = True
        for k in holders:
            heirs = [j for j, x in enumerate(carries) if carries[k].cell in _sources(x.returned)]
            is_always_held &= any(
                x.returned and x.returned.cell is carries[k].cell and x.returned.is_whole for x in carries
            )
            for j in heirs:
                if not _is_whole(carries[j].returned) and not written.isdisjoint(_reached_from([j], carries)):
                    raise _refuse(carries[min(written)].path, f"another view of {carries[first].path}")
        if is_always_held:
            return None
        is_held = constant(False, torch.bool)
        for k in holders:
            is_held |= after[k].eq(start)
        like = carries[first].cell.value
        kept = appender.declare(like.type, lambda: zeros(like.shape, like.dtype))
        # Of two carries that are one tensor, the one that is written comes last.
        for k in sorted(holders, key=written.__contains__):
            if carries[k].cell.value.type == like.type:
                kept = self._choose(self._given[carries[k].cell].eq(start) & ~is_held, carries[k].cell.value, kept)
        appender.next.append(kept)
        return len(appender.arguments) - 1 - self._first

    def _choose(self, predicate: Array, on_true: Array, on_false: Array) -> Array:
        # A cond rather than a select, so that the other steps copy nothing.
        regions = [self._recording.record_region(lambda _, x=x: [x]) for x in (on_false, on_true)]  # type: ignore[misc]
        return Array.of(self._recording.builder.cond((~predicate).value, *regions)[0])

    def _final_identity(self, position: int, steps: int | None, carried: Array) -> Array:
        """Returns a constant for tensors that take turns a known number of times, so that none is copied back."""
        cycle = [position]
        while (source := self._sources[cycle[-1]]) is not None and source not in cycle:
            cycle.append(source)
        return carried if steps is None or source != position else self._initial_identity(cycle[steps % len(cycle)])

    def finish(
        self, appended: list[Array], results: Sequence[Cell], copies: Sequence[View], known_steps: int | None
    ) -> None:
        """Takes its own carries off the end of `appended`, writes the initial tensors, and links the results."""
        if not self._is_tracked:
            for k, _, _ in self.written:
                self._carries[k].initial.write(self._recording.scope, results[k].value)  # type: ignore[union-attr]
            return
        own = appended[self._first :]
        del appended[self._first :]
        steps, finals = own[0], [self._final_identity(k, known_steps, own[1 + k]) for k in range(len(results))]
        for first, holders, kept in self.written:
            value = results[first].value if kept is None else own[kept]
            for k in holders:
                if results[k].value.type == value.type:
                    value = where(finals[k].eq(self._initial_identity(first)), results[k].value, value)
            initial = self._carries[first].initial
            assert initial is not None
            initial.write(self._recording.scope, value)
        siblings = Siblings({}, set())
        order = self._wholes_first(results)
        covered = self._link_parts(steps, results)
        for a, b in itertools.combinations(order, 2):
            if frozenset((self._carries[a].cell, self._carries[b].cell)) in self._pairs:
                siblings.pairs.add(frozenset((results[a], results[b])))
                self._link_pair(a, b, None if {a, b} <= covered else steps, finals, results)
        for k, cell in enumerate(results):
            for number, view in enumerate(self._outer) if self._shares[k] else ():
                if frozenset((self._carries[k].cell, view.cell)) in self._pairs:
                    is_exact = all(pick.position.value.depth <= self._recording.builder.depth for pick in view.picks)
                    link(cell, view, finals[k].eq(number), is_exact=is_exact)
                    if not _is_whole(self._carries[k].returned):
                        link(cell, view, finals[k].eq(_UNKNOWN), is_exact=False)
        for (k, cell), (view, copy) in itertools.product(enumerate(results), zip(self._copied, copies, strict=True)):
            if not self._shares[k] and frozenset((self._carries[k].cell, view.cell)) in self._pairs:
                link(cell, copy, finals[k].eq(self._number_of(view)))
        note_siblings(results, siblings)

    def _wholes_first(self, results: Sequence[Cell]) -> list[int]:
        """Returns the results in a new order of age, in which a part comes after the tensor that it is a part of."""
        order = sorted(range(len(results)), key=lambda k: not ((view := self._carries[k].returned) and view.is_whole))
        for k, number in zip(order, sorted(cell.number for cell in results), strict=True):
            results[k].number = number
        return order

    def _link_parts(self, steps: Array, results: Sequence[Cell]) -> set[int]:
        """Links the results that are overlapping views of a tensor of the body, and returns their positions."""
        groups: dict[Cell, dict[int, View]] = {}
        for k, view in enumerate(carry.returned for carry in self._carries):
            if view and view.cell.scope is self._body and view.cell not in self._given and not links_of(view.cell):
                groups.setdefault(view.cell, {}).update({k: view} if can_be_covered(view) else {})
        shared = [x for x in groups.values() if any_overlap(distinct(view.geometry for view in x.values()))]
        for views in shared:
            link_parts([(results[k], view, steps > 0) for k, view in views.items()])
        return {k for views in shared for k in views}

    def _link_pair(self, a: int, b: int, steps: Array | None, finals: list[Array], results: Sequence[Cell]) -> None:
        """Without `steps`, the two are linked already as views of what the last step made."""
        older, newer = results[a], results[b]
        whole = View(older, older.geometry, older.value.dtype)
        is_same = finals[a].eq(finals[b]) & finals[a].ne(_UNKNOWN)
        if older.value.type == newer.value.type:
            link(newer, whole, is_same)
        first, second = self._carries[a].returned, self._carries[b].returned
        if steps is None or first is None or second is None or first.cell is not second.cell or first.is_same(second):
            return
        if first.picks or second.picks or share_elements(first.geometry, second.geometry):
            if first.is_whole and first.geometry == older.geometry and not second.picks and second.recast is None:
                link(newer, whole._replace(geometry=second.geometry), steps > 0)
            else:
                link(newer, whole, steps > 0, is_exact=False)


def _is_whole(view: View | None) -> bool:
    """Returns whether the view is all of each cell that it may be."""
    if view is None or not view.is_whole:
        return False
    return all(x.is_exact and x.view.is_whole for cell in ancestors(view.cell) for x in links_of(cell))
