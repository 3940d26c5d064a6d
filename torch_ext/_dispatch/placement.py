"""Chooses the device and the strides of an op's result, as torch's own kernels do."""

from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._base.errors import OperandError, UnsupportedError
from torch_ext._base.options import current_options
from torch_ext._ir.array import Array, Shape
from torch_ext._ir.strides import Geometry, dense_strides, strides_after
from torch_ext._ops.lowering import Lowering
from torch_ext._storage.cells import CPU
from torch_ext._tracing.device import known_device

_CHANNELS_LAST = {torch.channels_last: (1, 3, 2, 0), torch.channels_last_3d: (1, 4, 3, 2, 0)}


def is_dense_in(geometry: Geometry, order: Shape | None) -> bool:
    strides = dense_strides(geometry.sizes, order)
    return all(
        a is b or size == 1 or a == b for size, a, b in zip(geometry.sizes, geometry.strides, strides, strict=True)
    )


def result_strides(
    result: Array, lowering: Lowering, operands: list[Geometry], memory_format: torch.memory_format | None
) -> Shape:
    shape, rank = result.shape, result.ndim
    if lowering.by_columns and rank > 1 and (result.dtype.is_floating_point or result.dtype.is_complex):
        return dense_strides(shape, (rank - 2, rank - 1, *reversed(range(rank - 2))))
    for order in _CHANNELS_LAST.values() if lowering.keeps_format else ():
        alike = [x for x in operands[:2] if len(x.sizes) == len(order) == rank]
        if any(is_dense_in(x, order) and not is_dense_in(x, None) for x in alike):
            return dense_strides(shape, order)
    followed = operands if lowering.is_elementwise else operands[:1] if lowering.keeps_strides else []
    if memory_format in _CHANNELS_LAST:
        if len(shape) != len(_CHANNELS_LAST[memory_format]):
            raise OperandError.at(f"{memory_format} does not apply to a tensor of rank {len(shape)}")
        return dense_strides(shape, _CHANNELS_LAST[memory_format])
    return strides_after(shape, [] if memory_format is torch.contiguous_format else followed)


def result_device(op: private.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    """Returns the device of the op's result, and refuses a mix. 0-dim tensors and indices may be on the CPU."""
    if kwargs.get("layout") not in (None, torch.strided):
        raise UnsupportedError.at(f"Compiled code cannot make a {kwargs['layout']} tensor")
    if (named := kwargs.get("device")) is not None:
        return known_device(named).handle
    if private.custom_device_name() is None and current_options().backend == "native":
        return CPU
    schema = private.schema_of(op)
    tensors = [
        (name, x)
        for name, value in (*zip(schema.parameters, args, strict=False), *kwargs.items())
        for x in (value if type(value) in (list, tuple) else (value,))
        if isinstance(x, torch.Tensor)
    ]
    if schema.name == "copy_":
        return tensors[0][1].device
    device = next((x.device for _, x in tensors if not x.is_cpu), CPU)
    for name, x in tensors if device is not CPU else ():
        may_stay = x.is_cpu and name not in schema.written and (x.ndim == 0 or name.startswith("ind"))
        if x.device != device and not may_stay:
            raise OperandError.at(
                f"{op} needs its tensors on one device, but {name} is on {x.device} and another is on {device.type}",
                f'Move it with .to("{device.type}").',
            )
    return device
