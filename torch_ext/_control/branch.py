"""Records a choice between two branches as one `cond` node. Each branch runs once, and is completed afterwards."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._autograd.branch import CondBackward
from torch_ext._base.errors import user_line
from torch_ext._control import leaves
from torch_ext._control.leaves import LeafType
from torch_ext._control.python_state import StateWatch
from torch_ext._ir.array import Array
from torch_ext._storage.cells import Scope
from torch_ext._storage.history import Edge
from torch_ext._tracing.recording import Recording

_CAUSE = "cond's branches must return the same"
Scopes = Sequence[Scope]


def merge_branches(
    recording: Recording, predicate: Array, scopes: Scopes, kinds: Sequence[LeafType], results: Sequence[Sequence[Any]]
) -> list[torch.Tensor]:
    """Makes the node from two closed scopes, and returns its results. `results` has each branch's own, of `kinds`.

    The outer tensors that either branch writes get their new values and histories.
    """
    written = list(dict.fromkeys(cell for scope in scopes for cell in scope.outer_writes()))
    rewritten = scopes[0].histories | scopes[1].histories
    regions, exits = [], []
    for scope, own in zip(scopes, results, strict=True):
        with recording.inside(scope):
            values = [leaves.array_of(recording, leaf, kind) for leaf, kind in zip(own, kinds, strict=True)]
            values += [cell.value for cell in written]
            edges = list(map(recording.edge_of, own))
        edges += [scope.histories[key].after if key in scope.histories else x.before for key, x in rewritten.items()]
        regions.append(recording.region_of(scope, values))
        exits.append(edges)
    made = iter(map(Array.of, recording.builder.cond(predicate.value, *regions)))
    node = CondBackward(predicate, scopes, exits) if any(map(any, exits)) else None
    edges = [Edge(node, k) if any(either) else None for k, either in enumerate(zip(*exits, strict=True))]
    merged = [
        leaves.own(recording, leaves.leaf_holding(recording, next(made), kind, edge))
        for kind, edge in zip(kinds, edges, strict=False)
    ]
    for cell in written:
        recording.scope.write(cell, next(made))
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


def record_cond(
    recording: Recording,
    predicate: Array,
    on_true: Callable[..., Any],
    on_false: Callable[..., Any],
    operands: Sequence[Any],
) -> Any:
    line = user_line()
    watch = StateWatch(
        "A branch of cond", [("a branch", on_true), ("a branch", on_false), ("operands", tuple(operands))]
    )
    scopes, results, flats, kinds = [Scope(), Scope()], [], [], []
    for scope, function in zip(scopes, (on_true, on_false), strict=True):
        with recording.inside(scope):
            results.append(watch.record(functools.partial(recording.call, function, *operands), lambda _: (None, [])))
            recording.builder.set_line(line)
            structure = private.tree_flatten(results[0])[1]
            paths = ["result" + path for path in private.leaf_paths(results[0])]
            if (flat := leaves.leaves_like(structure, results[-1])) is None:
                shapes = "result: on_true gives {}, on_false gives {}".format(*map(leaves.describe, results))
                raise leaves.mismatch(_CAUSE, [shapes], "Return the same containers, lengths and keys from both.")
            flats.append(flat)
            kinds.append([leaves.type_of(recording, leaf, path) for leaf, path in zip(flat, paths, strict=True)])
    common = _common_kinds(paths, flats, kinds)
    data = [[leaf for leaf, kind in zip(flat, common, strict=True) if kind] for flat in flats]
    merged = iter(merge_branches(recording, predicate, scopes, list(filter(None, common)), data))
    flat = [next(merged) if kind else leaf for leaf, kind in zip(flats[0], common, strict=True)]
    return private.tree_unflatten(flat, structure)
