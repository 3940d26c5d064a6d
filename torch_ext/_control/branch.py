"""Records a choice between two branches as one `cond` node. Each branch runs once, and is completed afterwards."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _torch_private as private
from torch_ext._autograd.branch import CondBackward
from torch_ext._base.errors import user_line
from torch_ext._control import leaves
from torch_ext._control.leaves import LeafType
from torch_ext._ir.array import Array, constant, zeros
from torch_ext._ir.strides import any_overlap, distinct, may_share, strides_after
from torch_ext._storage.aliases import Siblings, ancestors, can_be_covered, link, link_parts, links_of, note_siblings
from torch_ext._storage.cells import Cell, Scope, View
from torch_ext._storage.history import Edge
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording, current

_CAUSE = "cond's branches must return the same"
Scopes = Sequence[Scope]


class _Alias(NamedTuple):
    """Memory that a result may be."""

    position: int
    # A view from before the branch or of a cell of its own that results overlap in, or else all of an earlier result.
    target: View | int
    holds: Array | None  # None if it always is
    is_exact: bool


class _Side(NamedTuple):
    """One branch's part of the node."""

    values: list[Array]
    edges: list[Edge | None]
    aliases: list[_Alias]


# A view that a result may be, the condition that it is, and whether it then is exactly that.
_Origin = tuple[View, Array | None, bool]


def _origins(scope: Scope, start: View, is_exact: bool) -> dict[Cell, list[_Origin]]:
    """Returns each view that `start` may be, once, back to the first from before the scope."""
    reached: dict[Cell, list[_Origin]] = {start.cell: [(start, None, is_exact)]}
    for cell in sorted((x for x in ancestors(start.cell) if x.scope is scope), key=lambda x: -x.number):
        for (view, holds, is_exact), older in itertools.product(reached.get(cell, ()), links_of(cell)):
            both, stays_exact = (
                older.holds if holds is None else holds & older.holds,
                is_exact and older.is_exact and view.is_whole,
            )
            known = reached.setdefault(older.view.cell, [])
            same = next((k for k, x in enumerate(known) if x[2] == stays_exact and x[0].is_same(older.view)), None)
            if same is not None and (other := known.pop(same)[1]) is not None:
                both |= other
            known.append((older.view, both, stays_exact))
    return reached


def _shared(first: _Origin, second: _Origin) -> tuple[Array | None, bool] | None:
    """Returns when two results that may be views of one cell share memory, and whether exactly. None if never."""
    (view, holds, is_exact), (other, other_holds, other_is_exact) = first, second
    if not (view.picks or other.picks or may_share(view.geometry, other.geometry)):
        return None
    both = other_holds if holds is None else holds if other_holds is None else holds & other_holds
    return both, is_exact and other_is_exact and view.is_same(other)


def _view_of(recording: Recording, leaf: Any) -> View | None:
    if not isinstance(leaf, torch.Tensor) or isinstance(leaf, Number):
        return None
    return leaf.frame if isinstance(leaf, DynamicTensor) else recording.view_of(leaf)


def _aliases_of(recording: Recording, scope: Scope, results: Sequence[Any]) -> list[_Alias]:
    found: list[_Alias] = []
    inner: dict[Cell, list[tuple[int, _Origin]]] = {}  # by the cells of the scope, the results that may be in each
    for position, leaf in enumerate(results):
        if (view := _view_of(recording, leaf)) is None:
            continue
        is_exact = not isinstance(leaf, DynamicTensor) and view.recast is None
        for cell, origins in _origins(scope, view, is_exact).items():
            if cell.scope is scope:
                inner.setdefault(cell, []).extend((position, origin) for origin in origins)
            else:
                found += [_Alias(position, *origin) for origin in origins]
    for members in inner.values():
        found += _aliases_among(members)
    return found


def _aliases_among(members: Sequence[tuple[int, _Origin]]) -> list[_Alias]:
    """Returns how results that may be views of one cell of the branch share it."""
    parts = {k: origin[0].geometry for k, (_, origin) in enumerate(members) if origin[2] and can_be_covered(origin[0])}
    covered = parts if any_overlap(distinct(parts.values())) else {}
    found = [_Alias(members[k][0], *members[k][1]) for k in covered]
    seen: list[int] = []
    for k, (position, origin) in enumerate(members):
        is_repeated = False
        for earlier in seen:
            other_position, other = members[earlier]
            if other_position == position or (k in covered and earlier in covered):
                continue
            if (sharing := _shared(origin, other)) is not None:
                found.append(_Alias(position, other_position, *sharing))
                # One that is this very view in every run stands for those after it.
                is_repeated |= sharing[1] and other[1] is None
        seen += [] if is_repeated else [k]
    return found


def _scalars_of(side: _Side) -> list[Array]:
    """Returns the values that describe its aliases, which must leave the region with the results."""
    scalars = []
    for _, target, holds, is_exact in side.aliases:
        scalars.append(constant(True, torch.bool) if holds is None else holds)
        scalars += [pick.position for pick in target.picks] if isinstance(target, View) and is_exact else []
    return scalars


def _link_results(merged: Sequence[torch.Tensor], scope: Scope, side: _Side, scalars: Iterator[Array]) -> None:
    parts: dict[Cell, list[tuple[Cell, View, Array]]] = {}
    for position, target, _, is_exact in side.aliases:
        holds, cell = next(scalars), current().cell_of(merged[position])
        if isinstance(target, int):
            other = current().cell_of(merged[target])
            link(cell, View(other, other.geometry, other.value.dtype), holds, is_exact=is_exact)
        elif target.cell.scope is scope:
            parts.setdefault(target.cell, []).append((cell, target, holds))
        else:
            picks = tuple(pick._replace(position=next(scalars)) for pick in target.picks) if is_exact else target.picks
            link(cell, target._replace(picks=picks), holds, is_exact=is_exact)
    for members in parts.values():
        link_parts(members)


def _note_sides(recording: Recording, merged: Sequence[torch.Tensor], results: Sequence[Sequence[Any]]) -> None:
    def cell_of(leaf: Any) -> Cell | None:
        view = _view_of(recording, leaf)
        return view and view.cell

    sides: dict[Cell, Sequence[Cell | None]] = {
        cell: list(map(cell_of, given))
        for result, *given in zip(merged, *results, strict=True)
        if (cell := cell_of(result)) and cell.aliases
    }
    note_siblings(sides, Siblings(sides, set()))


def _result_of(
    recording: Recording, value: Array, kind: LeafType, edge: Edge | None, given: Sequence[Any]
) -> torch.Tensor:
    views = [recording.view_of(x) for x in given if type(x) is not Number and isinstance(x, torch.Tensor)]
    strides = [strides_after(value.shape, [view.geometry]) for view in views]
    result = leaves.own(recording, leaves.leaf_holding(recording, value, kind, edge, strides[0] if strides else None))
    recording.cell_of(result).has_unknown_strides = any(
        leaves.has_other_strides(view, recording.view_of(result).geometry) for view in views
    )
    return result


def merge_branches(
    recording: Recording, predicate: Array, scopes: Scopes, kinds: Sequence[LeafType], results: Sequence[Sequence[Any]]
) -> list[torch.Tensor]:
    """Makes the node from two closed scopes, and returns its results. `results` has each branch's own, of `kinds`.

    The outer tensors that either branch writes get their new values and histories.
    """
    written = list(dict.fromkeys(cell for scope in scopes for cell in scope.outer_writes()))
    rewritten = scopes[0].histories | scopes[1].histories
    sides = []
    for scope, own in zip(scopes, results, strict=True):
        with recording.inside(scope):
            values = [leaves.array_of(recording, leaf, kind) for leaf, kind in zip(own, kinds, strict=True)]
            values += [cell.value for cell in written]
            sides.append(_Side(values, list(map(recording.edge_of, own)), _aliases_of(recording, scope, own)))
        sides[-1].edges.extend(
            scope.histories[key].after if key in scope.histories else x.before for key, x in rewritten.items()
        )
    scalars = list(map(_scalars_of, sides))
    absent = [[zeros((), x.dtype) for x in own] for own in scalars]
    regions = [
        recording.region_of(scopes[0], [*sides[0].values, *scalars[0], *absent[1]]),
        recording.region_of(scopes[1], [*sides[1].values, *absent[0], *scalars[1]]),
    ]
    made = iter(map(Array.of, recording.builder.cond(predicate.value, *regions)))
    exits = [side.edges for side in sides]
    node = CondBackward(predicate, scopes, exits) if any(map(any, exits)) else None
    edges = [Edge(node, k) if any(either) else None for k, either in enumerate(zip(*exits, strict=True))]
    merged = [
        _result_of(recording, next(made), kind, edge, given)
        for kind, edge, given in zip(kinds, edges, zip(*results, strict=True), strict=False)
    ]
    for cell in written:
        recording.scope.write(cell, next(made), updates_aliases=False)
    for scope, side in zip(scopes, sides, strict=True):
        _link_results(merged, scope, side, made)
    _note_sides(recording, merged, results)
    for history, edge in zip(rewritten.values(), edges[len(kinds) :], strict=True):
        recording.set_history(history.base, edge)
    for scope in scopes:
        recording.scope.inherit_reads(scope)
    return merged


def _common_kinds(paths: Sequence[str], flats: Sequence[Sequence[Any]], kinds: Sequence[Any]) -> list[LeafType | None]:
    common, differences = [], []
    for path, a, b, a_kind, b_kind in zip(paths, *flats, *kinds, strict=True):
        common.append(leaves.joined(a_kind, a, b_kind, b) if a_kind and b_kind else None)
        if common[-1] is None and (a_kind or b_kind or a != b):
            differences.append(f"{path}: on_true gives {a_kind or a!s}, on_false gives {b_kind or b!s}")
    if differences:
        raise leaves.mismatch(_CAUSE, differences, "Convert or reshape the result inside one of the branches.")
    return common


class CondResults:
    """The results of `cond`'s two branches, which must have one structure and the same types."""

    def __init__(self, recording: Recording, scopes: Scopes, results: Sequence[Any]) -> None:
        """Give one result, and its scope, if the other branch raises."""
        self._structure = private.tree_flatten(results[0])[1]
        paths = ["result" + path for path in private.leaf_paths(results[0])]
        flats, kinds = [], []
        for scope, result in zip(scopes, results, strict=True):
            if (flat := leaves.leaves_like(self._structure, result)) is None:
                shapes = "result: on_true gives {}, on_false gives {}".format(*map(leaves.describe, results))
                raise leaves.mismatch(_CAUSE, [shapes], "Return the same containers, lengths and keys from both.")
            flats.append(flat)
            with recording.inside(scope):
                kinds.append([leaves.type_of(recording, leaf, path) for leaf, path in zip(flat, paths, strict=True)])
        common = _common_kinds(paths, (flats * 2)[:2], (kinds * 2)[:2])
        if len(results) == 2:  # a tensor that both give is the result itself
            common = [
                None if a is b and type(a) is not Number and isinstance(a, torch.Tensor) else kind
                for kind, a, b in zip(common, *flats, strict=True)
            ]
        self._common, self._first = common, flats[0]
        self.kinds = list(filter(None, common))
        self.leaves = [[leaf for leaf, kind in zip(flat, common, strict=True) if kind] for flat in flats]

    def result(self, merged: Iterable[Any]) -> Any:
        made = map(leaves.as_result, merged)
        flat = [next(made) if kind else leaf for leaf, kind in zip(self._first, self._common, strict=True)]
        return private.tree_unflatten(flat, self._structure)


def record_cond(
    recording: Recording,
    predicate: Array,
    on_true: Callable[..., Any],
    on_false: Callable[..., Any],
    operands: Sequence[Any],
) -> Any:
    """Records branches that change no Python state."""
    line, scopes, results = user_line(), [Scope(), Scope()], []
    for scope, function in zip(scopes, (on_true, on_false), strict=True):
        with recording.inside(scope):
            results.append(recording.call(function, *operands))
    recording.builder.set_line(line)
    joined = CondResults(recording, scopes, results)
    return joined.result(merge_branches(recording, predicate, scopes, joined.kinds, joined.leaves))
