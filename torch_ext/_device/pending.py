"""The work that has been recorded on the device and has not run."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._backend.runner import Runner
from torch_ext._backend.xla_backend import Resident
from torch_ext._base import counters
from torch_ext._base.errors import CapacityError, line_text
from torch_ext._base.limits import physical_bytes
from torch_ext._base.locks import fork_safe
from torch_ext._base.options import current_options
from torch_ext._device import steps
from torch_ext._device import storage as storages
from torch_ext._device.borrowing import Borrowed
from torch_ext._ir.array import Array, building
from torch_ext._ir.tiled import raw_of

# Pending work keeps every tensor that it reads alive, so it runs after this much has been copied to the device.
_MAX_UPLOADED_BYTES = 256 << 20


class Write(NamedTuple):
    storage: _C.Storage
    before: _C.Value
    after: _C.Value


class _Fallible(NamedTuple):
    """One op or loop that can fail, or never end."""

    effects: list[_C.Effect]
    products: list[_C.Value]
    writes: Sequence[Write]
    is_loop: bool

    def nodes(self) -> list[_C.Value]:
        return [*self.products, *(effect.as_dependency() for effect in self.effects)]


class _Pending:
    def __init__(self) -> None:
        self.lock = fork_safe(threading.RLock())
        self.fallible: list[_Fallible] = []
        self.uploaded_bytes = 0
        self.syncs = 0  # that were not forced


class _Expanding(threading.local):
    """What an op on stand-ins has done. Both are None outside one."""

    effects: list[_C.Effect] | None = None
    seeds: list[_C.Value] | None = None


class NeedsValues(BaseException):
    """An op on stand-ins cannot go on without the values of its operands."""


_pending = _Pending()
expanding = _Expanding()


def require_real_operands() -> None:
    if expanding.effects is not None:
        raise NeedsValues


def _flush() -> None:
    """Gives the ops on the tape their nodes."""
    _C.flush_tape()
    _take_flushed()


def _take_flushed() -> None:
    for effects, products, writes in _C.take_fallible():
        _pending.fallible.append(_Fallible(effects, products, [Write(*write) for write in writes], False))


def commit(
    made: Sequence[_C.Value], writes: Sequence[Write], effects: list[_C.Effect], *, is_loop: bool = False
) -> None:
    """Makes what one op or loop has recorded a part of the pending work."""
    with _pending.lock:
        for write in writes:
            write.storage.value = write.after
        if expanding.effects is not None:
            expanding.effects += effects
        elif effects or is_loop:
            _flush()
            _pending.fallible.append(_Fallible(effects, [*made, *(write.after for write in writes)], writes, is_loop))


def side_effects() -> list[_C.Effect]:
    """Returns the pending composites that have one, and the loops and branches around such."""
    with _pending.lock:
        _flush()
    return [effect for fallible in _pending.fallible for effect in fallible.effects if effect.has_side_effect()]


def sync_count() -> int:
    return _pending.syncs


def note_upload(buffer: torch.Tensor) -> None:
    _pending.uploaded_bytes += buffer.nbytes


def sync_if_due() -> None:
    if expanding.effects is not None:
        return
    if _C.is_sync_due():
        _C.flush_tape()
    if _C.is_sync_due() or _pending.uploaded_bytes > _MAX_UPLOADED_BYTES:
        sync("too much pending work", is_forced=True)


def sync(why: str, *, is_forced: bool = False, waits: bool = True) -> None:
    """Runs everything, so that no call into ATen and no shared value is ever computed twice."""
    require_real_operands()
    reason = f"sync for {why} at {line_text(_C.user_line())}"
    with _pending.lock, private.plain_torch():
        _take_flushed()
        if is_forced or _pending.fallible or not steps.try_step(reason, waits=waits):
            steps.finish()
            _compute_all(reason, is_forced)
        else:
            counters.debug(reason)
        _pending.fallible, _pending.uploaded_bytes = [], 0
        _pending.syncs += not is_forced
        # Only now has the graph that ran been freed.
        _C.note_sync()


def _waiting() -> list[_C.Storage]:
    """Returns the storages that have yet to be computed, the oldest value first."""
    _flush()
    return sorted(_C.Storage.pending(), key=lambda storage: storage.value.stamp)


def _compute_all(reason: str, is_forced: bool) -> None:
    waiting = [(storage, storage.value) for storage in _waiting()]
    effects = [effect for fallible in _pending.fallible for effect in fallible.effects]
    if waiting or effects:
        for (storage, value), result in zip(waiting, _run(waiting, effects, reason), strict=True):
            # Another thread may have written to it meanwhile.
            if storage.value.is_same(value):
                _store(storage, result, is_forced)


def _store(storage: _C.Storage, result: torch.Tensor | Resident, is_forced: bool) -> None:
    # Under "inline", a computed scalar must be known by its value.
    if isinstance(result, Resident) and (storage.type[1] or current_options().special_scalars != "inline"):
        result.strides = storage.strides
        storages.give_source(storage, result)
    elif isinstance(result, Resident):
        storages.give_buffer(storage, result.tensor)
    elif storage.layout is not None:
        storages.give_tiles(storage, result)
    else:
        storages.give_buffer(storage, result.as_strided(*storages.geometry_of_storage(storage)))
    if storage.value.source is not None:
        storage.value.source.is_spilled = is_forced


def _as_stored(storage: _C.Storage) -> Array:
    value = Array.of(storage.value)
    if current_options().backend == "xla":
        return value if storage.sharding is None else storage.sharding.mark(value)
    value = storages.in_order_of(storage.strides, value)
    return value if storage.layout is None else raw_of(value, storage.layout)


def _run(
    waiting: list[tuple[_C.Storage, _C.Value]], effects: list[_C.Effect], reason: str
) -> Sequence[torch.Tensor | Resident]:
    with building(_C.Builder()):
        outputs = [_as_stored(storage) for storage, _ in waiting]
    policy = _C.SpecialScalars[current_options().special_scalars]
    context = _C.LoweringContext(policy, [output.value for output in outputs], effects, [], [], [])
    roots = [*(value for _, value in waiting), *(effect.as_dependency() for effect in effects)]
    try:
        runner = Runner(context, outputs, [], "sync", family="the device", keeps_results_on_xla=True)
    except CapacityError as error:
        in_l1 = [value for storage, value in waiting if storage.layout is not None and storage.layout.memory == "l1"]
        _lose([*in_l1, *_C.layout.in_local_memory(roots)], error)
        raise
    except Exception as error:
        _lose(_C.larger_than(roots, physical_bytes()), error)
        raise
    runner.reason = reason
    counters.debug(reason)
    failed: list[int] = []
    runner.handlers = [_Watched(handler, k, failed) for k, handler in enumerate(runner.handlers)]
    try:
        if not runner.is_on_xla:
            return runner(())
        return [Resident(array, x.dtype) for array, x in zip(runner.run_leaving_results_on_xla(), outputs, strict=True)]
    except BaseException as error:
        if stale := [x for x in context.leaves() if isinstance(x.source, Borrowed) and x.source.is_stale]:
            _lose(stale, error)
        elif not failed and isinstance(error, Exception) and (huge := _C.larger_than(roots, physical_bytes())):
            _lose(huge, error)  # it would fail every later sync too
        else:
            _abandon(_culprit(context.handlers(), failed[0]) if failed else None, error)
        raise


class _Watched:
    """A handler that says so when it raises."""

    def __init__(self, handler: Any, position: int, failed: list[int]) -> None:
        self._handler, self._position = handler, position
        self._failed = failed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handler, name)

    def __call__(self, argument: Any) -> None:
        try:
            self._handler(argument)
        except BaseException:
            self._failed.append(self._position)
            raise


def _culprit(handlers: list[Any], position: int) -> _Fallible:
    """Returns the op that has the program's handler at this position. Replays of one expansion share theirs."""
    handler = handlers[position]
    owners = [
        fallible
        for fallible in _pending.fallible
        for own in _C.LoweringContext(_C.SpecialScalars.device_data, [], fallible.effects, [], [], []).handlers()
        if own is handler
    ]
    return owners[sum(earlier is handler for earlier in handlers[:position])]


def _abandon(failed: _Fallible | None, error: BaseException) -> None:
    """Drops the op that failed and all that depends on it. The rest stays pending, so nothing else is lost.

    An interrupt has no such op. Any pending loop may be the endless one, so all are dropped.
    """
    culprits = [failed] if failed else [fallible for fallible in _pending.fallible if fallible.is_loop]
    for culprit in reversed(culprits):
        for write in culprit.writes:
            if write.storage.value.is_same(write.after):
                write.storage.value = write.before

    _lose([node for culprit in culprits for node in culprit.nodes()], error)


def _lose(lost: list[_C.Value], error: BaseException) -> None:
    """Drops the pending work that depends on these."""
    waiting = _waiting()
    nodes = [fallible.nodes() for fallible in _pending.fallible]
    is_lost = iter(
        _C.depend_on([*(storage.value for storage in waiting), *(node for group in nodes for node in group)], lost)
    )
    for storage in waiting:
        if next(is_lost):
            # Not the error itself, whose traceback would keep every tensor of the caller alive.
            storage.failure = f"{type(error).__name__}: {error}"
    lost_counts = [sum(next(is_lost) for _ in group) for group in nodes]
    _pending.fallible = [fallible for fallible, count in zip(_pending.fallible, lost_counts, strict=True) if not count]


def computed(tensor: torch.Tensor, why: str) -> torch.Tensor:
    """Returns the tensor's values on the CPU, in memory that must only be read."""
    storage = storages.storage_of(tensor)
    if storage.alias is not None or storage.outdated is not None:
        with private.plain_torch():
            tensor = tensor.detach().clone()
        storage = storages.storage_of(tensor)
    while not storage.is_computed:
        sync(why)
        storages.storage_of(tensor)
    return storages.on_host(tensor, storage)
