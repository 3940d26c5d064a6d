"""The device's kernels that are more than a lowering: copies to and from it, views, and changes of storage."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import UnsupportedError
from torch_ext._device import pending
from torch_ext._device import storage as storages
from torch_ext._device.dispatch import record_op, upload
from torch_ext._device.expansions import Kernel, replayed, replayed_op
from torch_ext._ir.array import Array, building, zeros
from torch_ext._ir.strides import Geometry
from torch_ext._ir.tiled import Tiled
from torch_ext._ops.table import Rules, op_info, ops_with
from torch_ext._torch_private import device as private_device
from torch_ext._tracing.device import known_device

rules = Rules()

aten = torch.ops.aten
_VIEWS_IN_CPP = {aten.as_strided.default, aten.view.default}
_CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default


def _empty_strided(
    size: Sequence[int], stride: Sequence[int], *, dtype: torch.dtype | None = None, device: Any = None, **_: Any
) -> Tensor:
    known_device(device)
    geometry = Geometry(tuple(size), tuple(stride))
    is_gapless = geometry.is_nested and not geometry.repeats and geometry.span == math.prod(size)
    with building(_C.Builder()):
        value = zeros(geometry.sizes if is_gapless else (geometry.span,), dtype or torch.get_default_dtype())
        tensor = storages.new_tensor(
            storages.as_own_value(value, is_shared=False), geometry.strides if is_gapless else None
        )
    return tensor if is_gapless else _set(tensor, tensor.untyped_storage(), 0, size, stride)


def _set(tensor: Tensor, *args: Any) -> Tensor:
    result: Tensor = private_device.on_cpu_kernel(aten.set_.source_Storage_storage_offset)(tensor, *args)
    return result


def _to_copy(
    source: Tensor,
    *,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    memory_format: Any = None,
    **_: Any,
) -> Tensor:
    """Copies to, from or within the device. The flags for pinned memory and for not blocking are ignored."""
    device, memory_format = device or source.device, memory_format or torch.preserve_format
    if device.type != storages.NAME:
        values = pending.computed(source, f"a copy to {device.type}")
        # Untiling has already made a copy.
        is_new = isinstance(storages.storage_of(source).value.source, Tiled) and storages.covers_storage(source)
        return values.to(device, dtype or source.dtype, copy=not is_new, memory_format=memory_format)
    known_device(device)
    if source.is_cpu:
        pending.sync_if_due()
        is_changed = dtype not in (None, source.dtype) or memory_format is not torch.preserve_format
        return upload(source.to(dtype or source.dtype, memory_format=memory_format) if is_changed else source)
    result: Tensor = record_op(aten._to_copy.default, (source,), {"dtype": dtype, "memory_format": memory_format})
    return result


def _is_only_bytes(tensor: Tensor) -> bool:
    storage = storages.storage_of(tensor, needs_value=False)
    return storage.layout is None and storage.alias is None and storage.outdated is None


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not storages.is_on_device(target):
        return target.copy_(pending.computed(source, f"a copy to {target.device.type}"))
    if isinstance(source, Tensor) and source.is_cpu:
        pending.sync_if_due()
        source = upload(source.to(target.dtype))
    is_like = isinstance(source, Tensor) and (source.dtype, source.shape, source.stride()) == (
        target.dtype,
        target.shape,
        target.stride(),
    )
    is_like = is_like and _is_only_bytes(source) and _is_only_bytes(target)
    is_like = is_like and storages.storage_of(target, needs_value=False).memory is None
    if not (is_like and storages.covers_storage(source) and storages.covers_storage(target)):
        result: Tensor = record_op(aten.copy_.default, (target, source), {})
        return result
    # The bytes are copied whatever they hold, as they must be for a storage that is seen as uint8.
    old, new = storages.storage_of(source), storages.storage_of(target, needs_value=False)
    if old.value.is_leaf and old.value.source is not None:
        storages.give_buffer(new, storages.buffer_of(old.value))
    else:
        with building(_C.Builder()):
            new.value, new.strides, new.failure = (
                storages.as_own_value(Array.of(old.value), is_shared=True),
                old.strides,
                None,
            )
    return target


def _item(tensor: Tensor) -> Any:
    return pending.computed(tensor, "a Python number").item()


def _resize(tensor: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Tensor:
    if tuple(size) == tensor.shape and memory_format is None:
        return tensor
    like = torch.empty(size, device="meta", memory_format=memory_format)
    offset, old = int(tensor.storage_offset()), tensor.untyped_storage()
    held = old.nbytes() // tensor.element_size()
    if offset + like.numel() <= held:
        return _set(tensor, old, offset, size, like.stride())
    with private_device.below_autograd():
        grown = tensor.new_empty(offset + like.numel())
        if held:
            grown[:held] = _set(tensor.new_empty(0), old, 0, [held], [1])
    return _set(tensor, grown.untyped_storage(), offset, size, like.stride())


def _set_storage(
    tensor: Tensor,
    storage: torch.UntypedStorage,
    offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] = (),
) -> Tensor:
    held = storage.nbytes() // tensor.element_size()
    sizes = (held,) if size is None else tuple(size)
    geometry = Geometry(sizes, tuple(stride)) if stride else Geometry.dense(sizes)
    if geometry.span and offset + geometry.span > held:
        raise UnsupportedError.at("set_ cannot grow a storage on the ext device")
    return _set(tensor, storage, offset, sizes, geometry.strides)


def _lstm_cell(
    input_gates: Tensor, hidden_gates: Tensor, cell: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = sum((bias for bias in biases if bias is not None), input_gates + hidden_gates)
    write, forget, candidate, show = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    a, b = (
        (gates if bias is None else gates + bias).chunk(3, 1)
        for gates, bias in ((inputs, input_bias), (hidden, hidden_bias))
    )
    reset, keep = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
    candidate = (a[2] + reset * b[2]).tanh()
    return candidate + keep * (state - candidate), inputs


def _split_at_tensor(tensor: Tensor, sections: Tensor, dim: int = 0) -> Any:
    """Splits a tensor, after copying the section sizes to the CPU, where torch needs them."""
    return aten.tensor_split.tensor_indices_or_sections.decompose(tensor, sections.cpu(), dim)


def _densely(kernel: Kernel, op: private.OpOverload) -> Kernel:
    """Returns a kernel for the backward op of an embedding, which takes no notice of `sparse`."""
    position = private.schema_of(op).parameters.index("sparse")
    return lambda *args, **kwargs: kernel(*args[:position], False, *args[position + 1 :], **kwargs)


def _can_swap_data(first: Tensor, second: Tensor) -> bool:
    """Returns whether `.data` may be swapped. If not, `Module.to` makes new parameters, and so unties tied ones."""
    are_dense = all(x.layout is torch.strided and x.device.type in ("cpu", storages.NAME) for x in (first, second))
    return are_dense and private.has_own_dispatch(first) == private.has_own_dispatch(second)


def _general(op: private.OpOverload) -> Kernel:
    return replayed_op(op, lambda *args, **kwargs: record_op(op, args, kwargs))


_general_once = functools.cache(_general)


def any_op(op: private.OpOverload, *args: Any, **kwargs: Any) -> Any:
    return _general_once(op)(*args, **kwargs)


def _for_each(op: private.OpOverload) -> Kernel:
    """Returns the kernel of a `_foreach` op: torch's loop over the lists, as one expansion."""
    loop = private_device.on_cpu_kernel(op)

    def general(*args: Any, **kwargs: Any) -> Any:
        with private_device.below_autograd():
            return loop(*args, **kwargs)

    # torch leaves this to the kernels of these ops.
    return replayed_op(op, general, private_device.increment_versions if private.schema_of(op).written else None)


def refuse_sparse(op: private.OpOverload, *args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError.at(f"{op} needs a sparse tensor, which the {storages.NAME} device cannot hold")


def backend_kernels() -> dict[private.OpOverload, Kernel]:
    """Returns the kernels to register by name.

    torch would otherwise split some of these ops before the device saw them, and reach the others more slowly.
    """
    whole = [
        op
        for op in private_device.ops_with_default_kernels()
        if op_info(op).lowering or private_device.is_primitive_on_cpu(op)
    ]
    others = set(private_device.ops_with_only_backend_kernels()) - _VIEWS_IN_CPP
    general = {op: _general(op) for op in [*whole, *_CONVOLUTIONS, *others]}
    return general | {op: _for_each(op) for op in private_device.foreach_ops()} | kernels_from_table("device_kernel")


def kernels_from_table(field: str) -> dict[private.OpOverload, Kernel]:
    return {op: getattr(op_info(op), field) for op in ops_with(field)}


for _name in (
    *("add", "sub", "rsub", "mul", "div", "addcmul", "addcdiv", "lerp", "clamp_min", "clamp_max", "maximum", "minimum"),
):
    rules.add(_name, f"_foreach_{_name}", numbers_are_data=True)
rules.add("eq", "ne", "lt", "le", "gt", "ge", "clamp", "masked_fill", numbers_are_data=True)
rules.add("fill", "full", "full_like", "new_full", "scalar_tensor", numbers_are_data=True)
# These look only at sizes and strides, so the CPU's code serves.
for _name in (*("_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"), "set_.source_Tensor"):
    _op = private.aten_op(_name)
    rules.add(_op, device_kernel=private_device.on_cpu_kernel(_op))
rules.add("empty_strided.", device_kernel=replayed("empty_strided", _empty_strided))
rules.add("_to_copy.", device_kernel=replayed("_to_copy", _to_copy))
rules.add("copy_.", device_kernel=replayed("copy_", _copy))
rules.add("_local_scalar_dense.", device_kernel=_item)
rules.add("resize_.", device_kernel=_resize)
rules.add("set_.source_Storage", "set_.source_Storage_storage_offset", device_kernel=_set_storage)
rules.add("set_.", device_kernel=lambda tensor: tensor.set_(tensor.new_empty(0)))
rules.add("_thnn_fused_lstm_cell.", device_composite=_lstm_cell)
rules.add("_thnn_fused_gru_cell.", device_composite=_gru_cell)
rules.add("tensor_split.tensor_indices_or_sections", device_composite=_split_at_tensor)
_op = aten.embedding_backward.default
rules.add(_op, device_composite=_densely(_op.decompose, _op))
_op = aten._embedding_bag_backward.default
rules.add(_op, device_kernel=_densely(_general(_op), _op))
rules.add("_has_compatible_shallow_copy_type.", device_composite=_can_swap_data)
