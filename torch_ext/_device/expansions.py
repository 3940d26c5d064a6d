"""Finds what a kernel records for one signature, so that C++ can replay it for every later call.

The kernel runs once on stand-ins, whose values nothing can look at. So its nodes hold for any values.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.options import current_options
from torch_ext._device import pending
from torch_ext._device import storage as storages
from torch_ext._ir.dtypes import DTYPES, code_of
from torch_ext._ir.sources import RandomState, geometry_of
from torch_ext._ops.table import op_info
from torch_ext._torch_private import device as private_device
from torch_ext._tracing.recording import active

Kernel = Callable[..., Any]

_CONSTANT, _NUMBER, _EMPTY = -1, -2, -3  # see Role in csrc/bindings/device_kernels.cpp
# A stand-in for a number is told by its value. float32 holds these exactly, and no lowering has them itself.
_FIRST_PROBE = 30011


def new_seed() -> _C.Value:
    if pending.expanding.seeds is not None:
        pending.expanding.seeds.append(_C.Builder().argument((code_of(torch.int64), ()), -1))
        return pending.expanding.seeds[-1]
    source = RandomState()
    source.freeze()
    return storages.leaf((code_of(torch.int64), ()), (), source)


_C.connect_device_kernels(
    current_options, torch.get_default_dtype, new_seed, (torch.dtype, torch.device, torch.layout, torch.memory_format)
)


class _StandIns:
    def __init__(self, roles: Sequence[int], arguments: Sequence[Any]) -> None:
        self.storages: list[_C.Storage] = []
        self.probes: list[float] = []
        self.arguments = list(map(self._stand_in, roles, arguments))
        self.inputs = [storage.value for storage in self.storages]
        self._geometries = [geometry_of(x) if isinstance(x, torch.Tensor) else None for x in self.arguments]

    def _stand_in(self, role: int, value: Any) -> Any:
        if role == _CONSTANT:
            return value
        if role == _EMPTY:  # it has no values, and DLPack gives no address by which to find its storage
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        if role == _NUMBER:
            self.probes.append(_FIRST_PROBE + len(self.probes))
            return type(value)(self.probes[-1])
        if role == len(self.storages):
            real = None if value.is_cpu else storages.storage_of(value)
            kind, strides = (real.type, real.strides) if real else ((code_of(value.dtype), ()), [])
            self.storages.append(_C.Storage(_C.Builder().argument(kind, -1), strides))
        whole, geometry = self.storages[role].tensor(), geometry_of(value)
        return whole if value.is_cpu or geometry == geometry_of(whole) else whole.as_strided(*geometry)

    def reply(self, result: Any, effects: list[_C.Effect], seeds: list[_C.Value]) -> _C.Reply:
        """Returns an empty one if the op has done more than write its operands and make new tensors."""
        if self._geometries != [geometry_of(x) if isinstance(x, torch.Tensor) else None for x in self.arguments]:
            return _C.Reply()
        products = [
            (storage.value, storage.strides, k)
            for k, (storage, before) in enumerate(zip(self.storages, self.inputs, strict=True))
            if not storage.value.is_same(before)
        ]
        container = next((cls for cls in (tuple, list) if isinstance(result, cls)), None)
        results: list[tuple[int, int, Sequence[int], Sequence[int]]] = []
        seen = list(self.storages)
        for item in result if container else [result]:
            if item is None:
                results.append((-1, -1, (), ()))
                continue
            storage = storages.storage_of(item)
            position = next((k for k, x in enumerate(self.arguments) if x is item), None)
            if position is not None:
                results.append((position, -1, (), ()))
                continue
            if storage in seen or DTYPES[storage.type[0]] is not item.dtype or not storages.covers_storage(item):
                return _C.Reply()
            seen.append(storage)
            results.append((-1, len(products), item.shape, item.stride()))
            products.append((storage.value, storage.strides, -1))
        return _C.Reply([*self.inputs, *seeds], products, effects, self.probes, results, container, len(seeds))


@contextlib.contextmanager
def _expanding() -> Iterator[tuple[list[_C.Effect], list[_C.Value]]]:
    effects: list[_C.Effect] = []
    seeds: list[_C.Value] = []
    pending.expanding.effects, pending.expanding.seeds = effects, seeds
    _C.set_expanding(True)
    try:
        yield effects, seeds
    finally:
        _C.set_expanding(False)
        pending.expanding.effects = pending.expanding.seeds = None


@private.hidden_from_dynamo
def _expand(general: Kernel, roles: list[int], /, *args: Any, **kwargs: Any) -> _C.Reply | None:
    """Returns None if a later call may do better."""
    if active.recording is not None:
        return None
    arguments, structure = private.tree_flatten((args, kwargs))
    try:
        with _expanding() as (effects, seeds):
            with private_device.below_autograd():
                stand_ins = _StandIns(roles, arguments)
            args, kwargs = private.tree_unflatten(stand_ins.arguments, structure)
            return stand_ins.reply(general(*args, **kwargs), effects, seeds)
    except (Exception, pending.NeedsValues):  # the real operands give the error, if it is the user's
        return _C.Reply()


def replayed(name: str, general: Kernel) -> Kernel:
    """Returns a kernel that does what `general` does. Two with the same name must do the same."""
    return _C.device_kernel(name, general, functools.partial(_expand, general), [], set())


def replayed_op(op: private.OpOverload, general: Kernel, on_write: Callable[[Any], object] | None = None) -> Kernel:
    """`on_write` gets the first argument after each call."""
    schema = private.schema_of(op)
    numbers = {
        parameter
        for parameter, kind, _ in (private.declared_types(op)[0] if op_info(op).numbers_are_data else ())
        if ("Tensor" in kind or "number" in kind) and parameter not in schema.written
    }
    positions = [k for k, parameter in enumerate(schema.parameters) if parameter in numbers]
    return _C.device_kernel(str(op), general, functools.partial(_expand, general), positions, numbers, on_write)
