"""Views and streams while they are recorded. Each is another way to read its source's cell."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import AliasError
from torch_ext._ir.array import Array, graph
from torch_ext._ir.layout import Layout, from_native
from torch_ext._ir.sources import Source
from torch_ext._ir.strides import Geometry
from torch_ext._ir.tiled import stored_as
from torch_ext._storage.cells import Recast, View
from torch_ext._storage.history import gradient_error


class LayoutView:
    """Records a view_layout or a stream_layout each time that the alias is read, and so sees every earlier write."""

    def __init__(self, change: _C.layout.Change, combiner: str = "copy", stored: Layout | None = None) -> None:
        """Describes one view or stream.

        `stored` is the layout of the memory that a stream pulls from, if that has one.
        """
        self.layout = from_native(change.layout)
        self.streams = change.pieces is not None
        self.why_read_only = "A stream that reduces" if combiner != "copy" else None
        self._change, self._combiner, self._stored = change, _C.OP_NAMES.index(combiner), stored
        self._watched: Callable[[], torch.Tensor | None] = lambda: None
        self._history: object = None

    def watch_history_of(self, source: torch.Tensor) -> None:
        """Notes the source's present history, to which autograd ties an alias that it does not know as a view."""
        self._watched, self._history = weakref.ref(source), source.grad_fn

    def __call__(self, source: Array) -> Array:
        with private.plain_torch():
            watched = self._watched()
            if watched is not None and watched.grad_fn is not self._history and torch.is_grad_enabled():
                raise gradient_error(
                    "A gradient through this view or stream, whose source has since been written with a gradient,",
                    "Make it again after the write.",
                )
        source = source if self._stored is None else stored_as(source, self._stored)
        return Array.of(self._change.emit(graph.builder, source.value, self._combiner))

    def written_back(self, value: Array) -> Array:
        if self.why_read_only:
            raise AliasError.at(f"{self.why_read_only} cannot be written in place", "Clone it first.")
        return value

    def over(self, source: View, geometry: Geometry) -> View:
        return View(source.cell, geometry, source.dtype, (), Recast(source, geometry, self, self.written_back))


class Alias(NamedTuple):
    """What a storage of the device holds in place of a value, if it is a view or a stream."""

    source: torch.Tensor  # on the device, or on the CPU
    layout_view: LayoutView
    geometry: Geometry


class NoMemory(Source):
    """The source of the leaf that gives an alias's storage its size."""

    def fetch(self, arguments: Sequence[Any]) -> NoReturn:
        raise _C.InternalError("bug in torch_ext: a view or a stream is read as if it had memory")


def layout_view_of(view: View) -> LayoutView | None:
    """Returns the layout view, if the view is all of one and not some part or other shape of it."""
    recast = view.recast
    if recast is None or view.picks or view.geometry != recast.geometry or not isinstance(recast.forward, LayoutView):
        return None
    return recast.forward


def layout_in(view: View) -> Layout | None:
    """Returns the view's layout, or None for a plain tensor."""
    layout_view = layout_view_of(view)
    return layout_view.layout if layout_view else view.cell.layout if view.is_whole else None
