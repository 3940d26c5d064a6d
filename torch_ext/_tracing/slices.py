"""From the user's `x[a:b]` to where the slice starts and how long it is, by Python's rules."""

import contextlib
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch

from torch_ext import _C
from torch_ext._base.errors import IndexRangeError
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, check, literal, where
from torch_ext._ir.dtypes import DTYPES
from torch_ext._ir.symbolic import smaller, surely_at_most, surely_less
from torch_ext._tracing.concrete import is_knowable
from torch_ext._tracing.extent import Atom, Extent, within_sizes
from torch_ext._tracing.recording import current

# Both bound the time spent on an index that is a large computation. Past them, less is seen to be equal.
_MOST_TERMS = 64
_KEY_DEPTH = 6
_RING: dict[str, Callable[..., Extent]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}


def _literal_in(value: _C.Value) -> Any:
    if (size := value.known_size) is not None:
        return size
    is_literal = value.is_constant or (value.is_leaf and value.origin is _C.Origin.LITERAL)
    return value.number if is_literal else None


def key_of(value: _C.Value, depth: int = _KEY_DEPTH) -> Hashable:
    """Returns a key that is equal for two computations of one thing, as for `starts[i]` written twice."""
    if (number := _literal_in(value)) is not None:
        return value.dtype, repr(number)
    if depth == 0 or not value.operands or value.op in ("while", "cond", "composite", "call"):
        return value.stamp
    return value.op, value.attribute_key(), *(key_of(operand, depth - 1) for operand in value.operands)


def _opaque(value: _C.Value) -> Extent:
    named = [variable for scope in current().scopes for variable in scope.variables]
    variables = frozenset(name for name, variable in named if _C.depend_on([value], [variable])[0])
    return Extent.of(Atom(key_of(value), lambda: Array.of(value).reshape(()).to(torch.int64), variables=variables))


def note_count(mask: Array, count: Array) -> None:
    """Notes that an integer counts a mask's elements, and so has a bound and can be a size."""
    recording = current()
    if recording.session is not None and not is_knowable(mask):
        atom = Atom(("true in", key_of(mask.value)), lambda: count, 0, mask.size)
        recording.extent_by_stamp[count.value.stamp] = Extent.of(atom)


def extent_of(index: Array) -> Extent:
    """Returns a recorded integer, with its sums and products taken apart."""
    budget = _MOST_TERMS

    def is_wide(value: _C.Value) -> bool:
        return DTYPES[value.dtype] in (torch.int32, torch.int64)

    def visit(value: _C.Value) -> Extent:
        nonlocal budget
        budget -= 1
        if (known := current().extent_by_stamp.get(value.stamp)) is not None:
            return known  # type: ignore[no-any-return]
        if (number := _literal_in(value)) is not None:
            return Extent.constant(math.trunc(number))
        if budget > 0 and is_wide(value):
            if value.op in _RING:
                with contextlib.suppress(_C.Overflow):  # as a hash does
                    return _RING[value.op](*map(visit, value.operands))
            is_widened = value.op == "convert" and DTYPES[value.operands[0].dtype] is torch.int32
            if is_widened or value.op == "reshape":
                return visit(value.operands[0])
        return _opaque(value)

    extent = visit(index.value)
    return extent if index.value.stamp in current().extent_by_stamp else extent.with_source(index.to(torch.int64))


def literal_extent(number: Any) -> Extent:
    """Returns a Python int beside a recorded bound. It is data, as it is often the loop's own bound."""
    if isinstance(number, torch.SymInt):
        return Extent.constant(number)
    number = within_sizes(number)
    return Extent.constant(number).with_source(literal(number, torch.int64) if abs(number) > 1 else None)


def _clamped(bound: Extent, size: Extent) -> Extent:
    """Clamps a bound as a slice does: from the end if it is negative, and never outside."""
    if bound.source is None and bound.known is not None:
        return bound.min(size) if bound.known >= 0 else (bound + size).max(0)
    if bound.source is None and surely_at_most(0, bound.lowest):
        return bound.min(size)
    if bound.source is None and surely_less(bound.highest, 0):
        return (bound + size).max(0)
    return Extent.derived(
        "clamp", lambda at, n: where(at < 0, (at + n).max(0), at.min(n)), (bound, size), 0, size.highest
    )


def slice_of(size: Extent, start: Extent | None, stop: Extent | None, step: int) -> tuple[Extent, Extent]:
    """Returns the first position and the count."""
    step = within_sizes(step)
    first = Extent.constant(0) if start is None else _clamped(start, size)
    end = size if stop is None else _clamped(stop, size)
    # x[a : a + k] has at most k elements, also where a is negative, and so has x[-k:].
    asked = ((stop or Extent.constant(0)) - (start or 0)).known
    if asked == 0 and stop is not None:
        return first, Extent.constant(0)
    length = end - first
    if length.known is not None:
        return first, (length.max(0) + (step - 1)) // step
    if asked is not None and asked > 0 and length.known is None:
        most = math.trunc(min(asked, size.highest))
        length = Extent.derived("length", lambda n: n.max(0).min(most), (length,), 0, most, is_usual=True)
    elif not (surely_at_most(0, length.lowest) and surely_at_most(length.highest, size.highest)):
        length = Extent.derived(
            "length", lambda n: n.max(0), (length,), 0, max(smaller(length.highest, size.highest), 0)
        )
    return first, (length + (step - 1)) // step


def checked_position(index: Array, size: Extent, dim: int, *, wraps: bool = True) -> Array:
    """Checks an index against a size that varies, and returns it counted from the front."""
    index, count = index.to(torch.int64), size.array()
    lowest, highest = index.reduce("min"), index.reduce("max")
    cause = f"Index {{}} is out of range for dimension {dim} of a slice"
    is_inside = (lowest >= (-count if wraps else 0)) & (highest < count)
    check(is_inside, IndexRangeError, cause, detail=where(highest < count, lowest, highest))
    return where(index < 0, index + count, index)


def is_size(extent: Extent) -> bool:
    """Returns whether it is computed from the sizes of slices alone, and so can be the size of another tensor."""
    return extent.known is None and symbolic.is_finite(extent.highest - extent.lowest)
