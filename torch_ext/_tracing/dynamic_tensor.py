"""A tensor whose sizes vary is a window onto an ordinary view, its frame.

Its value in the graph has the sizes' bounds. What lies past the true sizes is padding, which may hold anything.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch

from torch_ext import _torch_private as private
from torch_ext._base.errors import OperandError
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, Shape, Stretch, check, constant, emit, window
from torch_ext._ir.strides import Geometry, dense_strides
from torch_ext._ir.views import write_window
from torch_ext._storage.cells import Cell, Recast, View
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private.sizes import as_size, extent_in
from torch_ext._tracing.extent import Extent, within_sizes
from torch_ext._tracing.recording import Recording, current
from torch_ext._tracing.size_number import number_for

Sizes = tuple[Extent, ...]
ZERO = Extent.constant(0)


class Window(NamedTuple):
    """The part of one dimension of the frame."""

    start: Extent
    size: Extent
    step: int = 1


class DynamicTensor(RecordedTensor):
    frame: View
    windows: tuple[Window | None, ...]  # None: the whole dimension
    own_sizes: Sizes | None  # of the storage, if that was made with sizes that vary

    @classmethod
    def through(cls, frame: View, windows: Sequence[Window | None], own_sizes: Sizes | None) -> Self:
        sizes = [part.size if part else Extent.of(n) for part, n in zip(windows, frame.geometry.sizes, strict=True)]
        strides = [
            _true_stride(stride, own_sizes) * (part.step if part else 1)
            for part, stride in zip(windows, frame.geometry.strides, strict=True)
        ]
        # A kernel can stop at a size only if that is computed before it.
        for size in sizes:
            size.array()
        tensor = private.wrapper_subclass(
            cls, frame.dtype, list(map(as_size, sizes)), list(map(as_size, strides)), 0, frame.cell.device
        )
        tensor.frame, tensor.windows, tensor.own_sizes, tensor.made_in = (
            frame,
            tuple(windows),
            own_sizes,
            current().scope,
        )
        current().has_dynamic_sizes = True
        return tensor

    @property
    def sizes(self) -> Sizes:
        pairs = zip(self.windows, self.frame.geometry.sizes, strict=True)
        return tuple(part.size if part else Extent.of(size) for part, size in pairs)

    @property
    def cell(self) -> Cell:
        return self.frame.cell

    @property
    def recorded_view(self) -> View:  # type: ignore[override]
        """Returns a view of fixed sizes, checked at run time, so that a bound is never taken for a size."""
        return self.fixed_view("This use of a tensor")

    def fixed_view(self, what: str) -> View:
        self.frame.cell.require_live()
        sizes = tuple(Extent.constant(size.assume_usual(what)) for size in self.sizes)
        geometry = Geometry.dense(bounds_of(sizes))

        def put_back(part: Array) -> Array:
            return self._updated(self.frame.read(current().scope), part)

        recast = Recast(self.frame, geometry, lambda whole: self.cut_from(whole, sizes), put_back)
        return View(self.frame.cell, geometry, self.frame.dtype, recast=recast)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"<recorded {str(self.frame.dtype).removeprefix('torch.')}{list(self.sizes)}>"

    @property
    def is_all_of_its_storage(self) -> bool:
        is_prefix = all(part is None or (part.start, part.step) == (ZERO, 1) for part in self.windows)
        return self.frame.is_whole and is_prefix and self.sizes == self.own_sizes

    def cut_from(self, whole: Array, sizes: Sizes) -> Array:
        """Returns its elements out of the frame's, padded to the bounds of `sizes`, which are checked to be its own."""
        fixed = {dim: part for dim, part in enumerate(self.windows) if part and sizes[dim].known is not None}
        if fixed:
            shape = [sizes[dim].bound if dim in fixed else n for dim, n in enumerate(whole.shape)]
            steps = [fixed[dim].step if dim in fixed else 1 for dim in range(whole.ndim)]
            starts = [(fixed[dim].start if dim in fixed else ZERO).array() for dim in range(whole.ndim)]
            spans = [max((count - 1) * step + 1, 0) for count, step in zip(shape, steps, strict=True)]
            whole = emit("dynamic_slice", [whole, *starts], shape=spans).slice([0] * whole.ndim, shape, steps)
        # A prefix of storage whose padding starts at the same place needs no window to keep the work down.
        stretches = [
            stretch
            for stretch in self._stretches(bounds_of(self.sizes))
            if stretch.dim not in fixed
            and not (
                self.windows[stretch.dim] in [Window(ZERO, size) for size in self.own_sizes or ()]
                and whole.shape[stretch.dim] == stretch.bound
            )
        ]
        part = window(whole, stretches, constant(0, whole.dtype)) if stretches else whole
        return part.slice([0] * part.ndim, bounds_of(sizes))

    def _stretches(self, bounds: Shape) -> list[Stretch]:
        return [
            Stretch(dim, part.start.array(), part.size.array(), bounds[dim], part.step)
            for dim, part in enumerate(self.windows)
            if part
        ]

    def _updated(self, whole: Array, part: Array) -> Array:
        geometry = Geometry.dense(whole.shape)
        return write_window(whole, geometry, geometry, (), self._stretches(part.shape), part)

    def write(self, recording: Recording, part: Array) -> None:
        frame, scope = self.frame, recording.scope
        if self.is_all_of_its_storage and part.shape == frame.geometry.sizes:
            frame.write(scope, part)
        elif frame.recast or frame.geometry.repeats:
            frame.write(scope, self._updated(frame.read(scope), part))
        else:
            cell, stretches = frame.cell, self._stretches(part.shape)
            scope.write(cell, write_window(cell.value, cell.geometry, frame.geometry, frame.picks, stretches, part))


def _true_stride(stride: int, own_sizes: Sizes | None) -> Extent:
    """Returns the stride that eager torch would report, by which its code decides between a view and a copy."""
    for dim, padded in enumerate(dense_strides(bounds_of(own_sizes or ()))):
        if own_sizes and own_sizes[dim] != 1 and stride % padded == 0 and (stride > padded or own_sizes[dim].bound > 1):
            return product(own_sizes[dim + 1 :]) * (stride // padded)
    return Extent.constant(stride)


def product(sizes: Sequence[Extent]) -> Extent:
    return functools.reduce(Extent.__mul__, sizes, Extent.constant(1))


def bounds_of(sizes: Sequence[Extent]) -> Shape:
    return tuple(size.bound for size in sizes)


def as_extent(size: Any) -> Extent:
    """Converts an int or a SymInt, as an op receives it."""
    extent: Extent | None = extent_in(size)
    if extent is not None:
        return extent
    return Extent.constant(size if isinstance(size, torch.SymInt) else within_sizes(int(size)))


def sizes_of(tensor: torch.Tensor) -> Sizes:
    if isinstance(tensor, DynamicTensor):
        return tensor.sizes
    return tuple(map(Extent.constant, current().view_of(tensor).geometry.sizes))


def parts_of(tensor: torch.Tensor) -> tuple[View, list[Window | None], Sizes | None]:
    """Returns what `DynamicTensor.through` takes, for any tensor."""
    if isinstance(tensor, DynamicTensor):
        tensor.frame.cell.require_live()
        return tensor.frame, list(tensor.windows), tensor.own_sizes
    view = current().view_of(tensor)
    return view, [None] * len(view.geometry.sizes), None


def over(frame: View, windows: Sequence[Window | None], own_sizes: Sizes | None) -> torch.Tensor:
    if any(windows):
        return DynamicTensor.through(frame, windows, own_sizes)
    return RecordedTensor.over(frame, current().scope)


def new_tensor(value: Array, sizes: Sequence[Extent], *, device: torch.device) -> torch.Tensor:
    """Returns a tensor of these sizes over `value`, which has their bounds."""
    assert value.shape == bounds_of(sizes)
    windows = [Window(ZERO, size) if size.known is None and size.bound else None for size in sizes]
    return over(current().new_view(value, device=device), windows, tuple(sizes))


def same_size(first: Extent, second: Extent, what: str) -> Extent:
    """Returns the tighter of two sizes, which the program checks to be equal."""
    is_equal = first.compare("eq", second)
    if is_equal.known is False:
        raise OperandError.at(f"{what} needs equal sizes, but received {first} and {second}")
    if is_equal.known is None:
        shown = second if second.known is None else first
        cause = f"{what} needs equal sizes, but a slice has the size {{}} and the other operand has another"
        check(is_equal.build(), OperandError, cause, "A slice is not broadcast from size 1.", detail=shown.array())
    return min(first, second, key=lambda size: (size.known is None, symbolic.estimate(size.highest)))


def masked(value: Array, sizes: Sequence[Extent], fill: float) -> Array:
    """Returns the value with `fill` as its padding."""
    stretches = [
        Stretch(dim, ZERO.array(), size.array(), size.bound)
        for dim, size in enumerate(sizes)
        if size.known is None and value.size
    ]
    return window(value, stretches, constant(fill, value.dtype)) if stretches else value


def read(tensor: torch.Tensor, sizes: Sequence[Extent] | None = None) -> Array:
    """Returns the tensor's value, padded to the bounds of its sizes or of others that `same_size` gave for them."""
    recording = current()
    if isinstance(tensor, DynamicTensor):
        return tensor.cut_from(tensor.frame.read(recording.scope), tuple(sizes or tensor.sizes))
    return recording.read(tensor)


def sizes_as_numbers(result: Any) -> Any:
    """Returns what the user sees of `x.shape` or `x.numel()`."""
    if (extent := extent_in(result)) is not None:
        return extent.as_number()
    if type(result) in (torch.Size, tuple) and any(extent_in(item) is not None for item in result):
        return tuple(map(sizes_as_numbers, result))
    if type(result) in (torch.Size, tuple) and any(type(item) is torch.SymInt for item in result):
        return type(result)(map(number_for, result))
    return number_for(result) if type(result) is torch.SymInt else result
