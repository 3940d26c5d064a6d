"""Runs pending work that is all on the tape. A step that has run before needs no graph.

A storage that it writes is updated in place, and it may go on in the background once it can no longer fail.
"""

import atexit
import collections
import operator
import os
import sys
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from torch_ext import _C
from torch_ext._backend.cache import program_for
from torch_ext._backend.native import NativeProgram, allocator_for
from torch_ext._base import counters
from torch_ext._base.errors import LostValueError
from torch_ext._base.locks import fork_safe
from torch_ext._base.options import current_options
from torch_ext._device import storage as storages
from torch_ext._device.overlap import Overlap
from torch_ext._ir.array import Array, building
from torch_ext._ir.sources import Lifted, strided_copy
from torch_ext._torch_private import device as private_device

_MAX_STEPS = 512


class _Result(Lifted):
    """A buffer that a step may still be writing."""

    failure: str | None = None
    is_unseen = True  # only steps have had the buffer

    def __init__(self, buffer: torch.Tensor) -> None:
        self.buffer = buffer

    @property
    def tensor(self) -> torch.Tensor:  # type: ignore[override]
        finish()
        if self.failure is not None:
            raise LostValueError.of_failed_work(self.failure)
        self.is_unseen = False
        return self.buffer


class _Prepared:
    """The program for all steps with one signature."""

    def __init__(self, step: _C.Step) -> None:
        results, sources, effects = step.record()
        self.overwritten = [position for _, _, position in results]
        writes = [(sources[position], value) for value, _, position in results if position >= 0]
        made = [(Array.of(value), strides) for value, strides, position in results if position < 0]
        self.allocators = [allocator_for(x.shape, x.dtype, strides) for x, strides in made]
        with building(_C.Builder()):
            outputs = [storages.in_order_of(strides, x).value for x, strides in made]
        context = _C.LoweringContext(
            _C.SpecialScalars[current_options().special_scalars], outputs, effects, [], writes, []
        )
        program = program_for(context, "sync", "the device")
        assert isinstance(program, NativeProgram)
        self._program, self.symbols = program, program.symbols or ()
        self.bindings = step.bind(context.parameters())
        self.invocation = _C.Invocation(
            program.entry, program.arena_bytes, program.measure, [], current_options().checks_memory
        )
        self.overlap = Overlap()


class _State:
    def __init__(self) -> None:
        self.lock = fork_safe(threading.RLock())
        self.prepared: collections.OrderedDict[Hashable, _Prepared] = collections.OrderedDict()
        # The step in the background, with its results and the memory that it reads.
        self.running: tuple[_C.Step, list[_Result], list[torch.Tensor]] | None = None
        self.timed: Overlap | None = None  # that of the last step


_state = _State()


def finish() -> None:
    """Waits for the step in the background, if there is one."""
    with _state.lock:
        if _state.running is None:
            return
        step, results, _ = _state.running
        try:
            step.finish()
        except Exception as error:
            _lose(results, f"{type(error).__name__}: {error}")
            _state.running = None
            raise
        _state.running = None


os.register_at_fork(before=finish)
atexit.register(finish)


def _lose(results: Sequence[_Result], failure: str) -> None:
    for result in results:
        result.failure = failure


def _prepared_for(step: _C.Step) -> _Prepared:
    key = step.signature, current_options()
    if key in _state.prepared:
        _state.prepared.move_to_end(key)
        return _state.prepared[key]
    prepared = _state.prepared[key] = _Prepared(step)
    if len(_state.prepared) > _MAX_STEPS:
        _state.prepared.popitem(last=False)
    return prepared


def _is_only_holder(source: Any, inputs: list[torch.Tensor], position: int) -> bool:
    """Returns whether nothing but the source and the list can see the memory."""
    if type(source) is _Result and source.is_unseen:
        return True
    # The count includes getrefcount's own argument.
    is_plain = type(source) in (Lifted, _Result) and source.on_xla is None
    return is_plain and sys.getrefcount(inputs[position]) == 3 and private_device.has_memory_alone(inputs[position])


def try_step(reason: str, *, waits: bool) -> bool:
    """Returns whether it has run the pending work. If not, that is still pending, and may be work that fails."""
    options = current_options()
    # Under "inline", a computed scalar must be known by its value.
    if options.backend != "native" or options.special_scalars == "inline":
        return False
    with _state.lock:
        finish()
        if _state.timed:
            _state.timed.end_step()
        step = _C.Step.of_pending_work()
        if step is None:
            return False
        try:
            prepared = _prepared_for(step)
            sources, shared = step.sources()
            inputs = [x.buffer if type(x) is _Result and not x.failure else x.fetch(()) for x in sources]
            for k in prepared.overwritten:
                if k >= 0 and (k in shared or not _is_only_holder(sources[k], inputs, k)):
                    inputs[k] = strided_copy(inputs[k])
            outputs = list(map(operator.call, prepared.allocators))
        except _C.InternalError:
            raise
        except (RuntimeError, MemoryError):  # the general way finds the tensors that are lost by it
            return False
        made = iter(outputs)
        results = [_Result(next(made) if k < 0 else inputs[k]) for k in prepared.overwritten]
        addresses = list(map(torch.Tensor.data_ptr, inputs + outputs))
        goes_on, _state.timed = not waits and prepared.overlap.start_step(), prepared.overlap
        _state.running = step, results, inputs
        if not step.start(prepared.invocation, prepared.bindings, prepared.symbols, addresses, results, goes_on):
            _state.running = None
            _lose(results, "an error in another thread's sync")
            return False
        counters.count("executions", reason)
        if not goes_on:
            finish()
        return True
