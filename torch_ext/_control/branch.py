"""Records a choice between two functions as one `cond` node."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._control import leaves
from torch_ext._control.leaves import LeafType
from torch_ext._control.python_state import StateWatch
from torch_ext._errors import StateError, user_line
from torch_ext._gradient.branch import CondJunction
from torch_ext._graph.array import Array
from torch_ext._record.gradients import Edge
from torch_ext._record.memory import Cell, Scope
from torch_ext._record.recording import Recording

_CAUSE = "cond's branches must return the same"
_ATTEMPTS = 3


@dataclasses.dataclass
class _Branch:
    region: _C.Region
    scope: Scope
    result: Any
    leaves: Sequence[Any]
    kinds: list[LeafType | None]
    exits: list[Edge | None]


class _CondRecorder:
    """Both branches must yield the same types, then the outer tensors that either writes. Those are known once
    both have been recorded, so a branch that turns out to lack one is recorded again."""

    def __init__(self, recording: Recording, functions: Sequence[Callable[..., Any]], operands: Sequence[Any]) -> None:
        self.recording = recording
        self.functions = functions
        self.operands = operands
        self.line = user_line()
        self.watch = StateWatch(
            "A branch of cond", [*(("a branch", f) for f in functions), ("operands", tuple(operands))]
        )
        self.first_result: list[Any] = []
        self.kinds: list[LeafType | None] | None = None
        self.written: list[Cell] = []

    def record(self, predicate: Array) -> Any:
        for _ in range(_ATTEMPTS):
            declared = list(self.written)
            branches = [self._record_watched(function) for function in self.functions]
            kinds = self._join(*branches)
            self.written += dict.fromkeys(
                cell for b in branches for cell in b.scope.outer_writes() if cell not in declared
            )
            if self.written == declared and (self.kinds is not None or branches[0].kinds == branches[1].kinds):
                return self._finish(predicate, branches, kinds)
            self.kinds = kinds
        raise StateError.at(
            "A branch of cond writes to other tensors each time that it runs", "Make those tensors before the cond."
        )

    def _record_watched(self, function: Callable[..., Any]) -> _Branch:
        return self.watch.record(lambda: self._record(function), lambda branch: branch.region.fingerprint([]))

    def _record(self, function: Callable[..., Any]) -> _Branch:
        parts: list[Any] = []

        def fill(scope: Scope) -> list[Array]:
            result = self.recording.call(function, *self.operands)
            self.recording.builder.set_line(self.line)
            self.first_result = self.first_result or [result]
            flat = leaves.leaves_like(private.tree_flatten(self.first_result[0])[1], result)
            if flat is None:
                first, second = leaves.describe(self.first_result[0]), leaves.describe(result)
                shapes = f"result: on_true gives {first}, on_false gives {second}"
                raise leaves.mismatch(_CAUSE, [shapes], "Return the same containers, lengths and keys from both.")
            kinds = [leaves.type_of(self.recording, leaf, path) for leaf, path in zip(flat, self._paths(), strict=True)]
            parts.extend((scope, result, flat, kinds, list(map(self.recording.edge_of, flat))))
            pairs = zip(flat, self.kinds or kinds, strict=True)
            results = [leaves.array_of(self.recording, leaf, kind) for leaf, kind in pairs if kind is not None]
            return results + [cell.value for cell in self.written]

        return _Branch(self.recording.record_region(fill), *parts)

    def _paths(self) -> list[str]:
        return ["result" + path for path in private.leaf_paths(self.first_result[0])]

    def _join(self, first: _Branch, second: _Branch) -> list[LeafType | None]:
        kinds, differences = [], []
        for path, a, a_kind, b, b_kind in zip(
            self._paths(), first.leaves, first.kinds, second.leaves, second.kinds, strict=True
        ):
            kinds.append(leaves.joined(a_kind, a, b_kind, b) if a_kind and b_kind else None)
            if kinds[-1] is None and (a_kind or b_kind or a != b):
                differences.append(f"{path}: on_true gives {a_kind or a!s}, on_false gives {b_kind or b!s}")
        if differences:
            raise leaves.mismatch(_CAUSE, differences, "Convert or reshape the result inside one of the branches.")
        return kinds

    def _finish(self, predicate: Array, branches: list[_Branch], kinds: list[LeafType | None]) -> Any:
        recording, scope = self.recording, self.recording.scope
        results = iter(map(Array.of, recording.builder.cond(predicate.value, *(branch.region for branch in branches))))
        rewritten = branches[0].scope.histories | branches[1].scope.histories
        exits = [
            [
                *b.exits,
                *(
                    b.scope.histories[key].after if key in b.scope.histories else x.before
                    for key, x in rewritten.items()
                ),
            ]
            for b in branches
        ]
        junction = CondJunction(predicate, [b.scope for b in branches], exits) if any(map(any, exits)) else None
        edges = [Edge(junction, k) if any(either) else None for k, either in enumerate(zip(*exits, strict=True))]
        flat = [
            leaf if kind is None else leaves.own(recording, leaves.leaf_holding(recording, next(results), kind, edge))
            for kind, leaf, edge in zip(kinds, branches[0].leaves, edges, strict=False)
        ]
        for cell in self.written:
            scope.write(cell, next(results))
        for history, edge in zip(rewritten.values(), edges[len(kinds) :], strict=True):
            recording.set_history(history.base, edge)
        for branch in branches:
            scope.inherit_reads(branch.scope)
        return private.tree_unflatten(flat, private.tree_flatten(self.first_result[0])[1])


def record_cond(
    recording: Recording,
    predicate: Array,
    on_true: Callable[..., Any],
    on_false: Callable[..., Any],
    operands: Sequence[Any],
) -> Any:
    return _CondRecorder(recording, (on_true, on_false), operands).record(predicate)
