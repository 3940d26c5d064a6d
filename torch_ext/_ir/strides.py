"""Where a tensor's elements lie in its storage, and how one such arrangement is found inside another."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from torch_ext._ir import symbolic
from torch_ext._ir.symbolic import are_same

Shape = tuple[int, ...]


@symbolic.cached(4096)
def dense_strides(sizes: Shape, order: Shape | None = None) -> Shape:
    """Strides without gaps. `order` lists the dimensions from the innermost out; the default is row-major."""
    strides, stride = [0] * len(sizes), 1
    for dim in reversed(range(len(sizes))) if order is None else order:
        strides[dim] = stride
        stride *= max(sizes[dim], 1)
    return tuple(strides)


class Geometry(NamedTuple):
    sizes: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(sizes: Shape) -> "Geometry":
        return Geometry(sizes, dense_strides(sizes))

    def moving_dims(self) -> list[int]:
        """Returns the dimensions along which the address changes, the largest stride first."""
        dims = [dim for dim, size in enumerate(self.sizes) if size > 1 and self.strides[dim] > 0]
        return sorted(dims, key=lambda dim: -self.strides[dim])

    @property
    def span(self) -> int:
        """Returns the number of elements from the first to past the last."""
        if 0 in self.sizes:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))

    @property
    def repeats(self) -> bool:
        """Returns whether it was expanded, so that one address has several indices."""
        return 0 not in self.sizes and any(n > 1 and not s for n, s in zip(self.sizes, self.strides, strict=True))

    @property
    def is_nested(self) -> bool:
        """Returns whether each dimension steps over all the smaller ones, so that an address tells its index."""
        inner = 1
        for dim in reversed(self.moving_dims()):
            if self.strides[dim] < inner:
                return False
            inner += (self.sizes[dim] - 1) * self.strides[dim]
        return True


def are_interleaved(first: Geometry, second: Geometry) -> bool:
    """Returns whether, modulo some stride, their addresses lie in two ranges that do not meet."""

    def residues(geometry: Geometry, modulus: int) -> tuple[int, int]:
        inner = [dim for dim in geometry.moving_dims() if not are_same(geometry.strides[dim] % modulus, 0)]
        start = geometry.offset % modulus
        return start, start + 1 + sum((geometry.sizes[dim] - 1) * geometry.strides[dim] for dim in inner)

    for modulus in dict.fromkeys(x.strides[dim] for x in (first, second) for dim in x.moving_dims()):
        (a, a_end), (b, b_end) = residues(first, modulus), residues(second, modulus)
        if a_end <= modulus and b_end <= modulus and (a_end <= b or b_end <= a):
            return True
    return False


def share_elements(first: Geometry, second: Geometry) -> bool:
    """Returns whether two arrangements in one storage have an address in common."""
    if symbolic.state.symbols and are_interleaved(first, second):
        return False
    start = min(first.offset, second.offset)
    ends = first.offset + first.span, second.offset + second.span
    if max(first.offset, second.offset) >= min(ends):
        return False
    marks = np.zeros(max(ends) - start, np.bool_)

    def marks_of(geometry: Geometry) -> np.ndarray:
        return np.lib.stride_tricks.as_strided(marks[geometry.offset - start :], geometry.sizes, geometry.strides)

    marks_of(first)[...] = True
    return bool(marks_of(second).any())


def walk_of(geometry: Geometry) -> list[tuple[int, int]]:
    """Returns (dimension from the end, stride) for each that moves. Operands with equal walks stay in step."""
    return [(dim - len(geometry.sizes), geometry.strides[dim]) for dim in geometry.moving_dims()]


@symbolic.cached(4096)
def have_crossing_elements(read: Geometry, written: Geometry) -> bool:
    """Returns whether an elementwise op reads, for one index, an address that it writes for another."""
    is_aligned = are_same((read.offset, *walk_of(read)), (written.offset, *walk_of(written)))
    return not is_aligned and share_elements(read, written)


def as_run(geometry: Geometry) -> tuple[int, int] | None:
    """Returns (count, stride), if its addresses are evenly spaced and there are any."""
    runs = _merged([_Stretch(geometry.sizes[dim], geometry.strides[dim], (dim,)) for dim in geometry.moving_dims()])
    return None if len(runs) > 1 or 0 in geometry.sizes else (runs[0].length, runs[0].stride) if runs else (1, 1)


def strides_after(sizes: Shape, operands: Sequence[Geometry]) -> Shape:
    """Returns the strides that torch gives the result of an elementwise op: it follows the operands' order."""
    rank = len(sizes)
    if rank < 2 or all(are_same(operand.strides, dense_strides(operand.sizes)) for operand in operands):
        return dense_strides(sizes)
    aligned = []
    for operand in operands:
        added = rank - len(operand.sizes)
        own = [s if n == sizes[added + k] else 0 for k, (n, s) in enumerate(zip(*operand[:2], strict=True))]
        aligned.append([0] * added + own)

    def is_further_out(first: int, second: int) -> bool | None:
        for strides in aligned:
            a, b = strides[first], strides[second]
            if a and b and (a != b or sizes[first] > sizes[second]):
                return a >= b
        return None

    order = list(reversed(range(rank)))
    for start in range(1, rank):
        moving = start
        for other in reversed(range(start)):
            verdict = is_further_out(order[other], order[moving])
            if verdict:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif verdict is not None:
                break
    return dense_strides(sizes, tuple(order))


class Box(NamedTuple):
    """A view as `base.transpose(order).reshape(shape)[starts, counts, steps]`.

    The box holds the view's moving dimensions, in the order `view_dims`.
    """

    order: Shape
    shape: Shape
    starts: Shape
    counts: Shape
    steps: Shape
    view_dims: Shape
    picked_axes: Shape  # for each pick, the axis of `shape` that it moves along
    view_axes: Shape  # the same for each of `view_dims`


class _Stretch(NamedTuple):
    """Dimensions that together are `length` elements, `stride` apart."""

    length: int
    stride: int
    dims: Shape


def _merged(stretches: Sequence[_Stretch], apart: Shape = ()) -> list[_Stretch]:
    merged: list[_Stretch] = []
    for inner in stretches:
        outer = merged[-1] if merged else None
        if (
            outer
            and are_same(outer.stride, inner.length * inner.stride)
            and not any(d in apart for d in outer.dims + inner.dims)
        ):
            merged[-1] = _Stretch(outer.length * inner.length, inner.stride, outer.dims + inner.dims)
        else:
            merged.append(inner)
    return merged


class _Axis(NamedTuple):
    extent: int
    start: int
    length: int
    step: int
    dims: Shape


def _split_run(run: _Stretch, start: int, parts: Sequence[_Stretch]) -> list[_Axis] | None:
    """Divides a run of the base into one axis for each part of the view that lies along it."""
    if not parts:
        return [_Axis(run.length, start, 1, 1, ())]
    axes, length = [], run.length
    for part in parts:
        step, misfit = divmod(part.stride, run.stride)
        unit = 1 if part is parts[-1] else step
        if symbolic.is_symbolic(step // unit):  # a slice's step is a constant
            return None
        first, start = divmod(start, unit)
        if misfit or length % unit or first + (part.length - 1) * (step // unit) >= length // unit:
            return None
        axes.append(_Axis(length // unit, first, part.length, step // unit, part.dims))
        length = unit
    return axes


def _axes_by_run(
    runs: Sequence[_Stretch], view: Sequence[_Stretch], offset: int, apart: Shape
) -> list[list[_Axis]] | None:
    divided = []
    remaining = list(view)
    for run in runs:
        parts = _merged(list(itertools.takewhile(lambda part: part.stride >= run.stride, remaining)), apart)  # noqa: B023
        remaining = remaining[sum(len(part.dims) for part in parts) :]
        start, offset = divmod(offset, run.stride)
        axes = _split_run(run, start, parts) if 0 <= start < run.length else None
        if axes is None:
            return None
        divided.append(axes)
    return None if remaining or offset else divided


@symbolic.cached(16384)
def find_box(base: Geometry, view: Geometry, pick_count: int, apart: Shape = ()) -> Box | None:
    """Returns the view as a slice of the base, if it is one.

    The view's last `pick_count` dimensions are picks. Each of those, and each of `apart`, gets an axis of its own.
    """
    picks = range(len(view.sizes) - pick_count, len(view.sizes))
    wanted = [_Stretch(view.sizes[dim], view.strides[dim], (dim,)) for dim in view.moving_dims()]
    own = [_Stretch(base.sizes[dim], base.strides[dim], (dim,)) for dim in base.moving_dims()]
    # The base's own dimensions come first, since they need no copy of it in another order.
    for runs in (own, _merged(own)):
        divided = _axes_by_run(runs, wanted, view.offset - base.offset, (*apart, *picks))
        if divided is None:
            continue
        groups = list(zip((run.dims for run in runs), divided, strict=True))
        # What is left has one element, or repeats it.
        moving = base.moving_dims()
        groups += [((dim,), [_Axis(size, 0, 1, 1, ())]) for dim, size in enumerate(base.sizes) if dim not in moving]
        groups.sort(key=lambda group: group[0])
        axes = [axis for _, group in groups for axis in group]
        order = tuple(dim for dims, _ in groups for dim in dims)
        if [dim for dim in order if base.sizes[dim] > 1] == [dim for dim, n in enumerate(base.sizes) if n > 1]:
            order = tuple(range(len(order)))
        return Box(
            order,
            tuple(axis.extent for axis in axes),
            tuple(axis.start for axis in axes),
            tuple(1 if axis.dims and axis.dims[0] in picks else axis.length for axis in axes),
            tuple(axis.step for axis in axes),
            tuple(dim for axis in axes for dim in axis.dims if dim not in picks),
            tuple(next(k for k, axis in enumerate(axes) if dim in axis.dims) for dim in picks),
            tuple(k for k, axis in enumerate(axes) for dim in axis.dims if dim not in picks),
        )
    return None


def may_share(first: Geometry, second: Geometry) -> bool:
    """Returns `share_elements`, but at symbolic sizes true wherever that would need their values."""
    if first.offset >= second.offset + second.span or second.offset >= first.offset + first.span:
        return False
    return not are_interleaved(first, second) and (bool(symbolic.state.symbols) or share_elements(first, second))


def distinct(geometries: Iterable[Geometry]) -> list[Geometry]:
    """Drops repeats, without the hashing that symbolic sizes lack."""
    kept: list[Geometry] = []
    for geometry in geometries:
        kept += [] if any(are_same(geometry, other) for other in kept) else [geometry]
    return kept


def any_overlap(geometries: Iterable[Geometry]) -> bool:
    """Returns whether two of them may have an element in common."""
    end = 0
    earlier: list[Geometry] = []
    for geometry in sorted(geometries, key=lambda geometry: geometry.offset):
        if geometry.offset >= end:
            earlier = []
        elif any(may_share(geometry, other) for other in earlier):
            return True
        earlier.append(geometry)
        end = max(end, geometry.offset + geometry.span)
    return False


def relocated(view: Geometry, old: Geometry, new: Geometry) -> Geometry | None:
    """Returns where a view of the elements at `old` lies once those are at `new`, if strides can say that."""
    dims = old.moving_dims()
    if all(old.strides[dim] == new.strides[dim] for dim in dims):
        return view._replace(offset=view.offset - old.offset + new.offset)

    def index_of(address: int) -> list[int]:
        index = []
        for dim in dims:
            position, address = divmod(address, old.strides[dim])
            index.append(position)
        return index

    def address_of(index: list[int]) -> int:
        return sum(position * new.strides[dim] for position, dim in zip(index, dims, strict=True))

    first, steps = index_of(view.offset - old.offset), list(map(index_of, view.strides))
    for k, dim in enumerate(dims):
        last = first[k] + sum((size - 1) * step[k] for size, step in zip(view.sizes, steps, strict=True))
        if last >= old.sizes[dim]:
            return None
    return Geometry(view.sizes, tuple(map(address_of, steps)), new.offset + address_of(first))
