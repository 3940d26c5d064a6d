"""Autocast for the device. Each op is cast as autocast on the CPU casts it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._device import storage as storages
from torch_ext._ops.table import Autocast, op_info
from torch_ext._torch_private import device as private_device


def _is_cast(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype is not torch.float64
    return is_float and storages.is_on_device(value)


@private.hidden_from_dynamo
def _cast_and_call(op: private.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    policy, low = op_info(op).autocast, torch.get_autocast_dtype(storages.NAME)
    stays_low = policy is Autocast.PROMOTE and all(x.dtype is low for x in private.tree_leaves(args) if _is_cast(x))
    dtype = low if policy is Autocast.LOWER_PRECISION or stays_low else torch.float32
    with private_device.without_device_autocast():
        args, kwargs = private.tree_map(lambda x: x.to(dtype) if _is_cast(x) else x, (args, kwargs))
        return op(*args, **kwargs)


def kernels() -> dict[private.OpOverload, Callable[..., Any]]:
    return {op: functools.partial(_cast_and_call, op) for op in private_device.ops_with_cpu_autocast()}
