"""Autocast for the device. Each op is cast as autocast on the CPU casts it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._device import storage as storages
from torch_ext._torch_private import device as private_device

_IN_LOW_PRECISION = frozenset(
    (
        *("mm", "bmm", "addmm", "addbmm", "baddbmm", "_addmm_activation", "matmul", "linear", "linalg_vecdot"),
        *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
        *("_convolution", "conv_tbc", "prelu", "mkldnn_rnn_layer"),
        *("scaled_dot_product_attention", "_native_multi_head_attention"),
    )
)
_IN_WIDEST = frozenset(("cat", "stack", "index_copy"))
# The other ops that the CPU's autocast knows run in float32.


def _is_cast(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype is not torch.float64
    return is_float and storages.is_on_device(value)


@private.hidden_from_dynamo
def _cast_and_call(op: private.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    name, low = private.schema_of(op).name, torch.get_autocast_dtype(storages.NAME)
    stays_low = name in _IN_WIDEST and all(x.dtype is low for x in private.tree_leaves(args) if _is_cast(x))
    dtype = low if name in _IN_LOW_PRECISION or stays_low else torch.float32
    with private_device.without_device_autocast():
        args, kwargs = private.tree_map(lambda x: x.to(dtype) if _is_cast(x) else x, (args, kwargs))
        return op(*args, **kwargs)


def kernels() -> dict[private.OpOverload, Callable[..., Any]]:
    return {op: functools.partial(_cast_and_call, op) for op in private_device.ops_with_cpu_autocast()}
