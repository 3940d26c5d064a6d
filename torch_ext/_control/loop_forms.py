"""fori_loop, while_loop and scan, each as a use of the one recorded loop."""

import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._autograd.loop import Stacked
from torch_ext._base.errors import AliasError, ArgumentError
from torch_ext._control import leaves
from torch_ext._control.appender import Appender
from torch_ext._control.loop import LoopSpec, record_loop
from torch_ext._dispatch.indexing import is_scalar_index, pick
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, constant, emit, literal, zeros
from torch_ext._storage.aliases import ancestors
from torch_ext._storage.cells import Cell
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.number import Number, as_python_number
from torch_ext._tracing.number_rules import COUNT, Span
from torch_ext._tracing.recording import Recording
from torch_ext._tracing.retrace import Retrace, record_until_stable
from torch_ext._tracing.size_number import formula_in

Function = Callable[..., Any]


def _call(recording: Recording, function: Function, *args: Any) -> Any:
    return recording.call(recording.session.converted(function) if recording.session else function, *args)


def _state_of(recording: Recording, functions: list[tuple[str, Any]], lowest: float, highest: float) -> Any:
    return recording.session and recording.session.state_of_loop(functions, Span(lowest, highest))


def _bound(recording: Recording, value: Any, name: str) -> Array:
    if isinstance(value, torch.SymInt):
        return literal(value, torch.int64, _C.Origin.DEVICE_DATA)
    if is_scalar_index(value) or (isinstance(value, torch.Tensor) and (value.dtype, value.ndim) == (torch.uint8, 0)):
        return recording.read(value).to(torch.int64)
    number = as_python_number(value)
    if type(number) is not int:
        kind = leaves.type_of(recording, value, name) if isinstance(value, torch.Tensor) else repr(value)
        raise ArgumentError.at(f"fori_loop's {name} must be an int or a 0-dim integer tensor, but is {kind}")
    return literal(number, torch.int64, _C.Origin.DEVICE_DATA)


def _index_span(lower: Any, upper: Any) -> Span:
    lowest = lower.span.lowest if isinstance(lower, Number) else as_python_number(lower) or 0
    highest = upper.span.highest if isinstance(upper, Number) else as_python_number(upper)
    return Span(lowest, COUNT.highest if highest is None else symbolic.larger(lowest, highest - 1))


def _is_below_bound(counters: list[Array], _carry: Any) -> Array:
    return counters[0] < counters[1]


def _count_up(counters: list[Array], carry: Any, _: Appender) -> tuple[list[Array], Any]:
    return [counters[0] + 1, counters[1]], carry


def record_fori_loop(recording: Recording, lower: Any, upper: Any, body: Function, init: Any) -> Any:
    def step(counters: list[Array], carry: Any) -> Any:
        return _call(recording, body, Number.holding(counters[0], _index_span(lower, upper)), carry)

    counters = [_bound(recording, lower, "lower"), _bound(recording, upper, "upper")]
    first, end = formula_in(lower), formula_in(upper)
    count = None if any(isinstance(bound, torch.Tensor) for bound in (first, end)) else max(end - first, 0)
    state = _state_of(recording, [("body", body)], count or 0, math.inf if count is None else count)
    spec = LoopSpec("fori_loop", state, counters, _is_below_bound, step, _count_up, runs=bool(count))
    if inspect.isfunction(body) and body.__code__.co_argcount:
        spec = spec._replace(index_name=body.__code__.co_varnames[0])
    return record_loop(recording, spec, init)[1]


def record_while_loop(recording: Recording, cond: Function, body: Function, init: Any) -> Any:
    cond_writes = False

    def holds(_: list[Array], carry: Any) -> Array:
        return leaves.truth_of(recording, _call(recording, cond, carry), "The result of while_loop's cond")

    def note_cond_write() -> NoReturn:
        nonlocal cond_writes
        cond_writes = True
        raise Retrace(holds)

    # A cond that writes or draws random numbers runs at the end of the body, and its result is carried.
    def step(_: list[Array], carry: Any) -> Any:
        carry = _call(recording, body, carry)
        return carry, Number.holding(holds([], carry)) if cond_writes else None

    def advance(_: list[Array], result: Any, __: Appender) -> tuple[list[Array], Any]:
        return [recording.read(result[1])] if cond_writes else [], result[0]

    def attempt() -> Any:
        counters = [holds([], private.tree_map(leaves.as_recorded_number, init))] if cond_writes else []
        state = _state_of(recording, [("cond", cond), ("body", body)], 0, math.inf)
        test = (lambda counters, _: counters[0]) if cond_writes else holds
        spec = LoopSpec("while_loop", state, counters, test, step, advance, on_cond_write=note_cond_write)
        return record_loop(recording, spec, init)[1]

    return record_until_stable(holds, attempt)


def scan_length(xs: Any) -> int:
    flat = private.tree_leaves(xs)
    for leaf, path in zip(flat, private.leaf_paths(xs), strict=True):
        if leaf is not None and not (isinstance(leaf, torch.Tensor) and leaf.ndim > 0):
            kind = "0-dim tensor" if isinstance(leaf, torch.Tensor) else type(leaf).__name__
            raise ArgumentError.at(f"scan's xs{path} must be a tensor with rows, but is a {kind}")
    lengths = {
        f"xs{path}": len(leaf) if isinstance(leaf, DynamicTensor) else symbolic.as_symbolic(leaf.size(0))
        for leaf, path in zip(flat, private.leaf_paths(xs), strict=True)
        if leaf is not None
    }
    if not lengths or any(a != b for a, b in itertools.pairwise(lengths.values())):
        found = ", ".join(f"{path} has {length}" for path, length in lengths.items()) or "there is no tensor"
        raise ArgumentError.at(f"scan's xs must be tensors with one number of rows, but {found}")
    return next(iter(lengths.values()))


def scan_pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentError.at(
            f"scan's step must return a pair (carry, y), but returned {leaves.describe(result)}",
            "Return (carry, None) if there is nothing to collect.",
        )
    return result[0], result[1]


def _written_later(recording: Recording, given: list[Any], structure: private.TreeSpec, carry: Any) -> set[Cell]:
    """Returns the memory that a step knows and that the steps after it write: outer tensors, and what it hands to a
    carry that is written or handed on to one.
    """
    scope = recording.scope
    pairs = [
        (recording.view_of(before).cell, recording.view_of(after).cell)
        for before, after in zip(given, leaves.leaves_like(structure, carry) or (), strict=False)
        if isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)
    ]
    later = set(scope.outer_writes())
    for _ in pairs if scope.first_writes else ():
        later |= {
            x for before, after in pairs if before in scope.first_writes or before in later for x in ancestors(after)
        }
    return later


def record_scan(recording: Recording, step: Function, init: Any, xs: Any, reverse: bool) -> tuple[Any, Any]:
    length = scan_length(xs)
    scanned = {recording.view_of(x).cell for x in private.tree_leaves(xs) if x is not None}
    outputs: list[Any] = []

    def collect(y: Any, path: str, row: Array, overwritten: set[Cell], appender: Appender) -> None:
        kind = leaves.type_of(recording, y, path)
        if kind is None:
            return
        if isinstance(y, torch.Tensor) and not overwritten.isdisjoint(ancestors(recording.view_of(y).cell)):
            raise AliasError.at(f"scan's {path} is a tensor that later steps write in place", "Return a clone of it.")
        shape = (length, *kind.shape)
        value = leaves.array_of(recording, y, kind).reshape((1, *kind.shape))
        starts = [row, *[constant(0, torch.int64)] * len(kind.shape)]
        if edge := recording.edge_of(y):
            appender.stacked[len(appender.arguments)] = Stacked(edge, row, length)
        appender.add(
            (kind.code[0], shape),
            lambda: zeros(shape, kind.dtype),
            lambda rows: emit("update_slice", [rows, value, *starts], steps=[1] * len(shape)) if length else rows,
        )

    given: list[Any] = []

    def row_at(count: Array) -> Array:
        return length - 1 - count if reverse else count

    def call_step(counters: list[Array], carry: Any) -> Any:
        given[:] = private.tree_flatten(carry)
        with recording.running(user_code=True):
            rows = private.tree_map(lambda x: None if x is None else pick(x, 0, row_at(counters[0])), xs)
        return scan_pair(_call(recording, step, carry, rows))

    def advance(counters: list[Array], result: Any, appender: Appender) -> tuple[list[Array], Any]:
        (count, bound), (carry, y), (given_leaves, structure) = counters, result, given
        row = row_at(count)
        overwritten = _written_later(recording, given_leaves, structure, carry) - scanned
        outputs[:] = [y]
        for leaf, path in zip(private.tree_leaves(y), private.leaf_paths(y), strict=True):
            collect(leaf, "y" + path, row, overwritten, appender)
        return [count + 1, bound], carry

    counters = [literal(count, torch.int64, _C.Origin.DEVICE_DATA) for count in (0, length)]
    spec = LoopSpec(
        "scan",
        _state_of(recording, [("step", step)], length, length),
        counters,
        _is_below_bound,
        call_step,
        advance,
        steps=length,
        runs=length > 0,
        index_name="x",
    )
    stacked, carry = record_loop(recording, spec, init)

    def stack(leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, str):
            return leaf
        rows, edge = stacked.pop(0)
        return leaves.own(
            recording,
            leaves.leaf_holding(
                recording, rows, leaves.LeafType(rows.dtype, rows.shape, device=recording.device.handle), edge
            ),
        )

    return carry, private.tree_map(stack, outputs[0])
