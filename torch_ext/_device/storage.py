"""A tensor on the device is a plain tensor whose storage stands for a value of the graph.

Once computed, the value is a leaf over a CPU buffer with the storage's very bytes. A write gives the storage a
new value. That takes over the old buffer only if nothing else can see it.
"""

import functools
from collections.abc import Sequence

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import LostValueError, UnsupportedError
from torch_ext._ir.array import Array, Shape, emit
from torch_ext._ir.dtypes import DTYPES, NATIVE, code_of
from torch_ext._ir.sources import Lifted, Source, geometry_of
from torch_ext._ir.strides import Geometry, dense_strides, strides_after
from torch_ext._ir.tiled import Tiled
from torch_ext._torch_private import device as private_device

NAME = "ext"
_leaf_builder = _C.Builder()


def is_on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == NAME


@functools.cache
def handle() -> torch.device:
    """Returns torch's name for the device, which must have been registered."""
    return torch.device(NAME, 0)


def storage_of(tensor: torch.Tensor, *, needs_value: bool = True) -> _C.Storage:
    storage = _C.Storage.find(tensor.untyped_storage().data_ptr())
    if storage is None:
        raise UnsupportedError.at("This tensor's storage was not made by the ext device")
    if needs_value and storage.failure is not None:
        raise LostValueError.of_failed_work(storage.failure)
    return storage


def geometry_of_storage(storage: _C.Storage) -> Geometry:
    sizes = tuple(storage.type[1])
    return Geometry(sizes, tuple(storage.strides) or dense_strides(sizes))


def covers_storage(tensor: torch.Tensor) -> bool:
    """Returns whether it has each byte of its storage once."""
    geometry = geometry_of(tensor)
    fills = geometry.span == tensor.numel() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return fills and geometry.is_nested and not (geometry.repeats or tensor.is_conj() or tensor.is_neg())


def _stored_strides(shape: Shape, strides: Shape | None) -> Shape:
    return () if strides is None or strides == dense_strides(shape) else strides


def scalar_leaf(number: float, dtype: torch.dtype, origin: _C.Origin = _C.Origin.SCALAR_TENSOR) -> _C.Value:
    _leaf_builder.set_line(_C.user_line())
    return _leaf_builder.data((code_of(dtype), ()), origin, number, (), None)


def give_buffer(storage: _C.Storage, buffer: torch.Tensor) -> None:
    """Sets the storage's value to a buffer that covers its own storage. From now on nobody may write to that."""
    storage.value = _leaf_over(buffer)
    storage.strides = list(_stored_strides(tuple(buffer.shape), buffer.stride()))
    storage.failure = None


def give_source(storage: _C.Storage, source: Lifted) -> None:
    """Sets the storage's value to a source that holds it at the storage's strides."""
    storage.value = leaf(storage.type, tuple(storage.strides), source)


def give_tiles(storage: _C.Storage, stored: torch.Tensor) -> None:
    """Sets the storage's value to memory that holds it in the storage's layout."""
    storage.value = Tiled(stored, storage.value.shape, storage.layout).leaf()


def leaf(kind: tuple[int, Sequence[int]], strides: Shape, source: Source) -> _C.Value:
    _leaf_builder.set_line(_C.user_line())
    return _leaf_builder.data(kind, _C.Origin.TENSOR, 0, strides, source)


def _leaf_over(buffer: torch.Tensor) -> _C.Value:
    if buffer.ndim == 0 and buffer.dtype in NATIVE:
        return scalar_leaf(buffer.item(), buffer.dtype)
    return leaf((code_of(buffer.dtype), buffer.shape), buffer.stride(), Lifted(buffer))


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a CPU tensor's values now, in memory of their own."""
    with private.OnlyKernels():
        if tensor.is_contiguous():
            return tensor.clone(memory_format=torch.contiguous_format)
        geometry = geometry_of(tensor)
        strides = strides_after(geometry.sizes, [geometry])
        return torch.empty_strided(geometry.sizes, strides, dtype=tensor.dtype, device="cpu").copy_(tensor)


def new_tensor(value: _C.Value, strides: Shape | None = None) -> torch.Tensor:
    return _C.Storage(value, _stored_strides(tuple(value.shape), strides)).tensor()


def tensor_over(buffer: torch.Tensor) -> torch.Tensor:
    return new_tensor(_leaf_over(buffer), buffer.stride())


def buffer_of(value: _C.Value) -> torch.Tensor:
    if value.source is None:
        return torch.tensor(value.number, dtype=DTYPES[value.dtype], device="cpu")
    buffer: torch.Tensor = value.source.fetch(())
    return buffer


def on_host(tensor: torch.Tensor, storage: _C.Storage) -> torch.Tensor:
    """Returns the same view of a computed storage's buffer. It must only be read."""
    with private.plain_torch():
        memory = buffer_of(storage.value).untyped_storage()
        view = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
            memory, tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        return private_device.with_lazy_flags_of(tensor, view)


def adopt_type(storage: _C.Storage, tensor: torch.Tensor) -> None:
    """Lets a computed storage take the dtype of a tensor over it. torch.load and deepcopy fill storages as bytes."""
    size = tensor.untyped_storage().nbytes()
    if DTYPES[storage.value.dtype] is tensor.dtype or not storage.value.is_leaf or size % tensor.element_size():
        return
    if storage.layout is not None or storage.memory is not None:
        return
    with private.plain_torch():
        flat = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(buffer_of(storage.value).untyped_storage())
        give_buffer(storage, flat.as_strided(tensor.shape, tensor.stride()) if covers_storage(tensor) else flat)


def as_own_value(value: Array, *, is_shared: bool) -> _C.Value:
    """Returns the value as a node of its own, so that a LoweringContext can tell a tensor from its clone."""
    node = value.value
    if not value.shape and value.dtype in NATIVE and (node.is_constant or (node.is_leaf and node.source is None)):
        is_by_hand = node.origin in (_C.Origin.DEVICE_DATA, _C.Origin.INLINED)
        return scalar_leaf(node.number, value.dtype, node.origin if is_by_hand else _C.Origin.SCALAR_TENSOR)
    return emit("reshape", [value], shape=value.shape).value if is_shared else node


def in_order_of(strides: Sequence[int], value: Array) -> Array:
    return value.transpose(sorted(range(value.ndim), key=lambda dim: -strides[dim])) if strides else value
