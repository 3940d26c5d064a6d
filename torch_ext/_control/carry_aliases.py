"""A compiled loop carries values, and a Python loop carries references. Writes in place show the difference.

This module refuses the loops in which it would show inside the body, and finds the writes that reach the
tensors which the caller passed as `init`.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch_ext._base.errors import AliasError
from torch_ext._storage.cells import Cell, Scope, View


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


def _aliased_pairs(carries: Sequence[CarriedTensor]) -> set[frozenset[Cell]]:
    """Returns the pairs of cells, each a carry's or an outer one, that are the same memory in some step."""
    own = {carry.cell for carry in carries}
    starts = {carry.cell: carry.initial.cell for carry in carries if carry.initial}
    sources = {carry.cell: carry.returned.cell for carry in carries if carry.returned}
    pairs = set()
    for origins in (starts, sources):
        pairs |= {
            frozenset((cell, origin)) for cell, origin in origins.items() if origin not in own and origin.scope.is_open
        }
        pairs |= {frozenset((a, b)) for a, b in itertools.combinations(origins, 2) if origins[a] is origins[b]}

    def successors(cell: Cell) -> list[Cell]:
        return [successor for successor, source in sources.items() if source is cell] + ([] if cell in own else [cell])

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
    for pair in _aliased_pairs(carries):
        for written, other in itertools.permutations(pair):
            if written not in body.first_writes:
                continue
            # A carry gets its value anew at each step. An outer tensor would keep missing the write.
            is_seen = other in body.first_writes or (
                body.last_reads.get(other, -1) > body.first_writes[written]
                if other in names
                else other in body.last_reads or other in cond.last_reads
            )
            if is_seen:
                outer = "a tensor from outside the loop"
                raise _refuse(names.get(written, outer), names.get(other, outer))


def written_alias_chains(carries: Sequence[CarriedTensor], body: Scope) -> list[tuple[list[int], bool]]:
    """Traces each initial tensor that some step writes through the carries.

    Each result has the carries that hold it in steps 0, 1, ..., and whether it then returns to the first.
    """
    if not any(carry.cell in body.first_writes for carry in carries):
        return []
    successors = [
        [k for k, successor in enumerate(carries) if successor.returned and successor.returned.cell is carry.cell]
        for carry in carries
    ]
    alias_chains = []
    for first, carry in enumerate(carries):
        family = [first]
        for member in family:
            family += [successor for successor in successors[member] if successor != first]
        written = [k for k in family if carries[k].cell in body.first_writes]
        if not written or carry.initial is None:
            continue
        is_cycle = first in successors[family[-1]]
        if not is_cycle:
            del family[family.index(written[-1]) + 1 :]
        for member in family if is_cycle else family[:-1]:
            returned = carries[successors[member][0]].returned if successors[member] else None
            if len(successors[member]) != 1 or returned is None or not returned.is_whole:
                raise _refuse(carries[written[0]].path, f"another view of {carry.path}")
        alias_chains.append((family, is_cycle))
    return alias_chains
