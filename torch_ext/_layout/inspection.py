"""Looks at how a tensor is stored."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import ArgumentError, user_line
from torch_ext._device import pending
from torch_ext._device import storage as storages
from torch_ext._device.dispatch import OpRecording
from torch_ext._ir.dtypes import DTYPES
from torch_ext._ir.layout import Layout
from torch_ext._ir.sources import geometry_of
from torch_ext._ir.tiled import Tiled, raw_of
from torch_ext._layout.gradients import refusing_gradient
from torch_ext._storage.layout_views import layout_in, layout_view_of
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._tracing.recording import Recording, active, require_plain

# Under options(eager=True) tensors stay on the CPU, and a layout is only noted here.
noted_layouts = WeakIdKeyDictionary()


class Transfer(NamedTuple):
    """One contiguous run that a stream moves."""

    source: int  # bytes from the first element of the source's memory
    destination: int  # bytes from the start of each core's storage
    nbytes: int
    cores: tuple[tuple[int, ...], ...]  # the grid positions that this one read serves


def require_tensor(what: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise ArgumentError.at(f"{what} takes a tensor, but received a {type(value).__name__}")
    if isinstance(value, RecordedTensor):
        value.cell.require_live()
    elif not storages.is_on_device(value):
        require_plain(value)


def own_layout(tensor: torch.Tensor) -> Layout | None:
    """Returns the tensor's layout, or None for a plain one. It does not count as reading the tensor."""
    if isinstance(tensor, RecordedTensor):
        return layout_in(tensor.recorded_view)
    if not storages.is_on_device(tensor):
        noted: Layout | None = noted_layouts.get(tensor)
        return noted
    with private.plain_torch():
        storage = storages.storage_of(tensor, needs_value=False)
        alias, geometry = storage.alias, geometry_of(tensor)
    if tensor.dtype is not DTYPES[storage.type[0]]:
        return None
    if alias is not None:
        return alias.layout_view.layout if geometry == alias.geometry else None
    return storage.layout if geometry == storages.geometry_of_storage(storage) else None


def layout_of(t: torch.Tensor) -> Layout:
    """Returns the tensor's layout. That of a plain tensor, such as the result of any torch op, is `Layout()`."""
    require_tensor("layout_of", t)
    return own_layout(t) or Layout()


def raw(t: torch.Tensor) -> torch.Tensor:
    """Returns the stored elements, flat: shard by shard, tile by tile, padding included.

    For a view or a stream they are those of the matching `to_layout`. It is a copy, on the CPU outside a recording.
    """
    layout, recording = layout_of(t), active.recording
    if 0 in t.shape:
        return t.flatten().clone()
    if recording is not None:
        recording.builder.set_line(user_line())
        made = recording.new_tensor(raw_of(recording.read(t), layout), device=t.device)
    elif t.is_cpu:
        made = Tiled.of(t, layout).stored
    else:
        made = _raw_on_device(t, layout)
    return refusing_gradient(made, t)


def _raw_on_device(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    storage = storages.storage_of(tensor)
    if storage.layout is layout:
        if not storage.is_computed:
            pending.sync("raw")
        if isinstance(source := storages.storage_of(tensor).value.source, Tiled):
            return Tiled.of(source.stored, Layout()).stored
    return Tiled.of(pending.computed(tensor, "raw"), layout).stored


@contextlib.contextmanager
def _any_recording() -> Iterator[Recording]:
    if active.recording is not None:
        yield active.recording
        return
    recording = OpRecording()
    with recording.activated():
        yield recording
    recording.release()


def transfers(t: torch.Tensor) -> list[Transfer]:
    """Returns what a stream moves each time that a consumer pulls it, core by core and in order. Nothing runs."""
    require_tensor("transfers", t)
    if isinstance(t, RecordedTensor) or storages.is_on_device(t):
        with _any_recording() as recording:
            view = recording.view_of(t)
            while (layout_view := layout_view_of(view)) and not layout_view.streams and view.recast:
                view = view.recast.source
            if layout_view:
                return list(map(Transfer._make, _C.layout.transfers(view.read(recording.scope).value)))
    raise ArgumentError.at("transfers takes a stream, but this tensor is not one", "Make one with stream_layout.")
