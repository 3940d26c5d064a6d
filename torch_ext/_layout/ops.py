"""to_layout, view_layout and stream_layout, in a recording and on the device."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import AllocationError, ArgumentError, user_line
from torch_ext._base.options import current_options, local_capacity
from torch_ext._device import pending
from torch_ext._device import storage as storages
from torch_ext._device.api import device
from torch_ext._ir.array import Array, building, graph
from torch_ext._ir.dtypes import COMPUTED, code_of
from torch_ext._ir.layout import Layout, as_int, as_ints, from_native, full_type, geometry_in, native, verified
from torch_ext._ir.sources import geometry_of
from torch_ext._ir.strides import Geometry
from torch_ext._ir.tiled import Tiled
from torch_ext._layout.gradients import needs_gradient, passing_gradient, shards_combined
from torch_ext._layout.inspection import layout_of, noted_layouts, own_layout, require_tensor
from torch_ext._storage.layout_views import Alias, LayoutView, NoMemory
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._tracing.recording import active

# A larger CPU tensor is tiled as it is copied to the device. A smaller one is copied, and its tiling is recorded.
_MAX_RECORDED_BYTES = 1 << 20
# A larger empty tensor is left untouched, padding included, and so costs nothing until it is read.
_MAX_FILLED_BYTES = 64 << 20
_COPY = _C.OP_NAMES.index("copy")
_COMBINERS = {"sum": "add", "max": "max"}


def _require_layout(what: str, layout: Any) -> None:
    if not isinstance(layout, Layout):
        raise ArgumentError.at(f"{what} takes a Layout, but received a {type(layout).__name__}")


def _require_dtype(what: str, dtype: Any) -> None:
    if not isinstance(dtype, torch.dtype):
        raise ArgumentError.at(f"{what} takes a torch.dtype, but received {dtype!r}")


def _type_of(what: str, x: torch.Tensor) -> tuple[int, Sequence[int], _C.layout.Layout | None]:
    require_tensor(what, x)
    if not all(type(size) is int for size in x.shape):
        raise ArgumentError.at(f"{what} needs a fixed shape, but this tensor's size depends on the loop")
    return full_type(x.dtype, x.shape, layout_of(x))


def _verified_change(name: str, x: torch.Tensor, layout: Layout, dtype: torch.dtype | None) -> _C.layout.Change:
    source = _type_of(name, x)
    _require_layout(name, layout)
    change = _C.layout.Change(_C.OP_NAMES.index(name), source, full_type(dtype or x.dtype, x.shape, layout))
    with verified(name):
        change.verify(local_capacity())
    return change


def _stays_plain(x: torch.Tensor | None) -> bool:
    """Returns whether the result stays on the CPU, beside the other tensors of a plain Python loop."""
    return current_options().eager and active.recording is None and (x is None or x.is_cpu)


def _noted(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    noted_layouts[tensor] = layout
    return tensor


def _tensor_over(tiled: Tiled, layout: Layout) -> torch.Tensor:
    device()
    storage = _C.Storage(tiled.leaf(), ())
    storage.layout = layout
    return storage.tensor()


def empty(shape: Sequence[int], dtype: torch.dtype, layout: Layout) -> torch.Tensor:
    """Returns a tensor in this layout whose values are unspecified, such as a stream's storage.

    Outside a recording it is on the device. Capacity is checked where it is used.
    """
    _require_layout("empty", layout)
    _require_dtype("empty", dtype)
    shape = as_ints("shape", shape)
    elements = geometry_in(layout, shape).stored_elements
    plain, stored = full_type(dtype, shape, Layout()), full_type(dtype, shape, layout)
    change = _C.layout.Change(_C.OP_NAMES.index("to_layout"), plain, stored)
    with verified("empty"):
        change.verify(sys.maxsize)
    if active.recording is not None:
        return _moved(torch.zeros(shape, dtype=dtype), change, layout, converts=False)
    blank = torch.zeros((), dtype=dtype, device="cpu").expand(shape)
    if _stays_plain(None):
        return _noted(blank.clone(), layout)
    if elements * dtype.itemsize <= _MAX_FILLED_BYTES:
        return _tensor_over(Tiled.of(blank, layout), layout)
    try:
        untouched = torch.empty(elements, dtype=dtype, device="cpu")
    except RuntimeError:
        raise AllocationError.at(f"There is no memory for {elements * dtype.itemsize} bytes in {layout}") from None
    return _tensor_over(Tiled(untouched, shape, layout), layout)


def _moved(fresh: torch.Tensor, change: _C.layout.Change, layout: Layout, *, converts: bool) -> torch.Tensor:
    """Gives the layout to a tensor that nothing else has seen yet. If `converts`, the op takes over the conversion."""

    def stored(value: _C.Value) -> _C.Value:
        graph.builder.set_line(user_line())
        return change.emit(graph.builder, value.operands[0] if converts and value.op == "convert" else value, _COPY)

    if isinstance(fresh, RecordedTensor):
        fresh.cell.value, fresh.cell.layout = Array.of(stored(fresh.cell.value.value)), layout
    else:
        storage = storages.storage_of(fresh)
        with building(_C.Builder()):
            storage.value, storage.strides, storage.layout = stored(storage.value), [], layout
    return fresh


def _row_major(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns a copy with the very strides of a new tensor, also along dimensions of size 1."""
    copy = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return copy if geometry_of(copy) == Geometry.dense(tuple(x.shape)) else copy.view(x.shape).clone()


def to_layout(x: torch.Tensor, layout: Layout, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns the values that `x` has now, moved to new memory in `layout`, and converted if `dtype` is given.

    Outside a recording the result is on the device, also for a CPU tensor.
    """
    if dtype is not None:
        _require_dtype("to_layout", dtype)
    change = _verified_change("to_layout", x, layout, dtype)
    dtype = dtype or x.dtype
    if _stays_plain(x):
        return _noted(_row_major(x, dtype), layout)
    if active.recording is None and x.is_cpu:
        if x.numel() * x.element_size() > _MAX_RECORDED_BYTES:
            pending.sync_if_due()
            tiled = Tiled.of(x.detach().to(dtype), layout)
            pending.note_upload(tiled.stored)
            return passing_gradient(_tensor_over(tiled, layout), x)
        x = x.to(device())
    return _moved(_row_major(x, dtype), change, layout, converts=dtype is not x.dtype)


def clone_in_layout(x: torch.Tensor) -> torch.Tensor:
    layout = own_layout(x)
    return x.clone() if layout is None or not _is_stored(x) else to_layout(x, layout)


def _point_at(tensor: torch.Tensor, source: torch.Tensor, layout_view: LayoutView, geometry: Geometry) -> None:
    """Makes `tensor` the alias. It keeps its history, and the version counter that it shares with the source."""
    recording = active.recording
    if recording is not None:
        recording.rebind(tensor, layout_view.over(recording.view_of(source), geometry), "A layout")
        return
    device()
    size = (geometry.offset + geometry.span,)
    with verified("This view or stream"):
        storage = _C.Storage(_C.layout.data(_C.Builder(), (code_of(source.dtype), size, None), NoMemory()), ())
    with private.plain_torch(), torch.inference_mode(tensor.is_inference()):
        storage.alias = Alias(source.detach(), layout_view, geometry)
        tensor.data = storage.tensor().as_strided(*geometry)


def _alias_of(x: torch.Tensor, layout_view: LayoutView) -> torch.Tensor:
    if _stays_plain(x):
        return _noted(x.view_as(x), layout_view.layout)
    is_nested = geometry_of(x).is_nested
    if is_nested and (active.recording is not None or not x.is_cpu):
        view = x.view_as(x)
        _point_at(view, x, layout_view, geometry_of(view))
        return view
    # To autograd a view has its base's device, and an element of it is found by its address.
    if not is_nested:
        layout_view.why_read_only = "A view or a stream of a tensor whose elements overlap"
    return passing_gradient(
        _detached_alias(x, layout_view, geometry_of(x) if is_nested else Geometry.dense(tuple(x.shape))), x
    )


def _detached_alias(x: torch.Tensor, layout_view: LayoutView, geometry: Geometry) -> torch.Tensor:
    layout_view.watch_history_of(x)
    alias = x.detach()
    _point_at(alias, x, layout_view, geometry)
    return alias


def view_layout(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Returns `x` seen in another layout of the same memory.

    Nothing is moved or allocated, and the two alias each other.

    Outside a recording the result is on the device, also for a CPU tensor.
    """
    return _alias_of(x, LayoutView(_verified_change("view_layout", x, layout, None)))


def _reduction(reduce: Any, dtype: torch.dtype) -> tuple[str, int]:
    if not (
        isinstance(reduce, tuple | list) and len(reduce) == 2 and isinstance(reduce[0], str) and reduce[0] in _COMBINERS
    ):
        raise ArgumentError.at(f'reduce must be ("sum" or "max", a grid axis), but is {reduce!r}')
    if dtype not in COMPUTED:
        raise ArgumentError.at(f"A stream cannot reduce {dtype}", "Convert it first.")
    return "max" if dtype is torch.bool else _COMBINERS[reduce[0]], as_int("reduce", reduce[1])


def stream_layout(
    x: torch.Tensor,
    storage: torch.Tensor,
    *,
    layout: Layout | None = None,
    multicast: int | None = None,
    reduce: tuple[str, int] | None = None,
) -> torch.Tensor:
    """Returns an alias of `x` that each consumer pulls piece by piece through `storage`. Nothing runs until then.

    Outside a recording the result is on the device, also for a CPU tensor.

    Args:
        storage: a small tensor from `empty`, usually in "l1". Each core has one shard of it, as two slots if it can.
        layout: makes the result a view in this layout too. One with a smaller grid gathers.
        multicast: a grid axis. One read serves every core along it.
        reduce: ("sum" or "max", a grid axis). The shards along it are combined, so the shape shrinks.
    """
    source, held = _type_of("stream_layout", x), _type_of("stream_layout", storage)
    if layout is not None:
        _require_layout("stream_layout", layout)
    combiner, axis = ("copy", None) if reduce is None else _reduction(reduce, x.dtype)
    view = None if layout is None else native(layout)
    with verified("stream_layout"):
        change = _C.layout.Change.of_stream(
            source, held, view, None if multicast is None else as_int("multicast", multicast), axis
        )
        change.verify(local_capacity())
    is_stored = x.recorded_view.is_whole if isinstance(x, RecordedTensor) else not x.is_cpu and _is_stored(x)
    layout_view = LayoutView(change, combiner, own_layout(x) if is_stored else None)
    if reduce is None or axis is None or change.pieces is None:
        return _alias_of(x, layout_view)

    pieces = from_native(change.pieces)
    if _stays_plain(x):
        return _noted(shards_combined(x, pieces, reduce[0], axis, change.shape), layout_view.layout)
    reduced = _detached_alias(x, layout_view, Geometry.dense(tuple(change.shape)))
    if not needs_gradient(x):
        return reduced
    return passing_gradient(reduced, shards_combined(x, pieces, reduce[0], axis, change.shape))


def _is_stored(tensor: torch.Tensor) -> bool:
    with private.plain_torch():
        return storages.storage_of(tensor).alias is None
