"""The collectives of torch.distributed. The process group's CPU back end runs each on copies."""

import functools
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._device import storage as storages
from torch_ext._device.expansions import Kernel
from torch_ext._ir.dtypes import code_of
from torch_ext._ir.sources import Lifted
from torch_ext._torch_private import device as private_device
from torch_ext._torch_private import distributed

_ONLY_READ = ("send", "barrier", "monitored_barrier_")


def _is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and storages.is_on_device(value)


def _is_replaceable(tensor: torch.Tensor) -> bool:
    is_linked = storages.storage_of(tensor, needs_value=False).memory is not None
    return tensor.is_contiguous() and storages.covers_storage(tensor) and not is_linked


@private.hidden_from_dynamo
def _on_host(op: private.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    name = private.schema_of(op).name.removeprefix("c10d::")
    with private_device.below_autograd():
        copies = private.tree_map(lambda x: x.cpu().contiguous() if _is_on_device(x) else x, args)
        result = op(*copies, **kwargs)
        if name in _ONLY_READ:
            return result
        # Each op has what it writes as its first argument.
        targets, values = private.tree_leaves(args[0]), private.tree_leaves(copies[0])
        # Two processes that each receive before they send must not wait here.
        if name.startswith("recv") and all(map(_is_replaceable, targets)):
            for target, value in zip(targets, values, strict=True):
                storage = storages.storage_of(target, needs_value=False)
                storage.value = storages.leaf((code_of(value.dtype), value.shape), (), Lifted(value))
                storage.strides, storage.failure, storage.layout = [], None, None
            return result
        distributed.wait_for(result[-1] if type(result) is tuple else result)
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)
    done = distributed.finished_work(targets)
    return (args[0], done) if type(result) is tuple else done


def kernels() -> dict[private.OpOverload, Kernel]:
    return {op: functools.partial(_on_host, op) for op in distributed.collective_ops()}
