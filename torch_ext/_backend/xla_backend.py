"""Runs programs on XLA, with checks that raise and calls that reach the host."""

import concurrent.futures
import functools
import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_ext import _C
from torch_ext._backend import xla
from torch_ext._base.errors import UnsupportedError
from torch_ext._base.options import current_options
from torch_ext._ir.dtypes import DTYPES
from torch_ext._ir.sources import Lifted, Source, as_parameter

_CALL_FAILED = -1
# Counted loops with more work than this, which is some seconds, are worth a second compile that hears Ctrl-C.
_LONG_WORK = 2.0**33
_run_numbers = itertools.count(1)


class Resident(Lifted):
    """A result that stays on XLA's devices until the host asks for it."""

    def __init__(self, array: xla.Array, dtype: torch.dtype) -> None:
        self.on_xla = self._array = array
        self._dtype = dtype
        self.sharding = xla.sharding_of(array)
        self.strides: Sequence[int] = ()  # that the host is to see

    @functools.cached_property
    def tensor(self) -> torch.Tensor:  # type: ignore[override]
        dense = xla.to_tensor(self._array, self._dtype)
        return dense.new_empty_strided(dense.shape, self.strides).copy_(dense) if self.strides else dense


class XlaSettings(NamedTuple):
    """All that sets a program for XLA, besides its graph and our options."""

    device: Any
    precision: str
    keeps_shardings: bool = False
    mesh: str = ""  # of the parameters that are sharded already
    parameter_shardings: tuple[tuple[int, str], ...] = ()

    @staticmethod
    def current(device: torch.device) -> "XlaSettings":
        chosen = xla.cuda_device(device.index) if device.type == "cuda" else xla.default_device()
        return XlaSettings(chosen, matmul_precision())

    def keeping_shardings(self, parameters: Sequence[_C.Value]) -> "XlaSettings":
        # Reading a sharded result would need every process, where one alone may want it.
        if not xla.is_one_process():
            return self
        sources = ((k, leaf.source) for k, leaf in enumerate(parameters))
        sharded = {k: source.sharding for k, source in sources if isinstance(source, Resident) and source.sharding}
        mesh = next((mesh for mesh, _ in sharded.values()), "")
        kept = tuple((k, dimensions) for k, (own, dimensions) in sharded.items() if own == mesh)
        return self._replace(keeps_shardings=True, mesh=mesh, parameter_shardings=kept)


def matmul_precision() -> str:
    """Returns torch's setting as StableHLO spells it."""
    try:
        level = torch.get_float32_matmul_precision()
    except RuntimeError:  # torch's back ends have been given different ones
        level = "highest"
    return {"highest": "HIGHEST", "high": "HIGH", "medium": "DEFAULT"}[level]


class _Run:
    def __init__(self, handlers: Sequence[Any]) -> None:
        self.handlers = handlers
        self.error: BaseException | None = None


# An executable outlives the recordings that share it, so a call finds its handler through the run's number.
_runs: dict[int, _Run] = {}


def _call_handler(
    position: int, run_number: np.ndarray, code: np.ndarray, *operands: np.ndarray
) -> tuple[np.ndarray, ...]:
    run = _runs[int(run_number)]
    handler = run.handlers[position]
    results = [np.zeros(slot.shape, xla.numpy_dtype(slot.dtype)) for slot in handler.results]
    if run.error is not None:
        code = np.asarray(_CALL_FAILED, np.int64)
    if code == 0:
        buffers = [*(np.asarray(operand, order="C") for operand in operands), *results]
        try:
            handler([buffer.ctypes.data for buffer in buffers])
        except BaseException as error:
            run.error, code = error, np.asarray(_CALL_FAILED, np.int64)
    return np.array(code), *results


def _poll(run_number: np.ndarray, code: np.ndarray) -> tuple[np.ndarray]:
    run = _runs.get(int(run_number))
    return (np.array(code if run and run.error is None else _CALL_FAILED, np.int64),)


@functools.cache
def _helper() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(1, "torch_ext")


def _interruptibly(execute: Callable[[], list[xla.Array]], run: _Run) -> list[xla.Array]:
    """Runs XLA so that Ctrl-C is heard. Only the main thread hears of Ctrl-C, and only while it is not inside XLA."""
    if threading.current_thread() is not threading.main_thread():
        return execute()
    future = _helper().submit(execute)
    try:
        return future.result()
    except BaseException as error:
        run.error = error
        concurrent.futures.wait([future])
        raise


class _Compiled:
    def __init__(self, module: _C.XlaModule, settings: XlaSettings) -> None:
        self.has_status = module.has_status
        self.has_calls = bool(module.call_handlers)
        calls = [_poll if k == _C.POLL_HANDLER else functools.partial(_call_handler, k) for k in module.call_handlers]
        self.executable = xla.Executable(module, calls, settings.device, settings.keeps_shardings)


class XlaProgram:
    def __init__(self, computation: _C.Computation, settings: XlaSettings) -> None:
        self._settings = settings
        device, precision, *shardings = settings
        try:
            self._modules = computation.for_xla(
                xla.callback_target(device),
                precision,
                device.platform == "cpu",
                current_options().exact,
                *shardings,  # type: ignore[arg-type]
            )
        except _C.RuleError as error:
            raise UnsupportedError.at(f"The program cannot run on XLA: {error}") from None
        if "complex<f16>" in self._modules.usual.text:
            raise UnsupportedError.at("The program cannot run on XLA, which has no complex32")
        self.usual = _Compiled(self._modules.usual, settings)
        self._counted = [(loop.work, loop.factors) for loop in self._modules.counted]
        self.bound_ids = {k for _, factors in self._counted for ids in factors for k in ids}

    @functools.cached_property
    def _for_long_runs(self) -> _Compiled:
        assert self._modules.for_long_runs is not None
        return _Compiled(self._modules.for_long_runs, self._settings)

    def form_for(self, bounds: Mapping[int, float]) -> _Compiled:
        """Chooses the module to run, given the value of each of `bound_ids`."""
        for work, factors in self._counted:
            if math.prod((max(abs(float(bounds[k])) for k in ids) for ids in factors), start=work) > _LONG_WORK:
                return self._for_long_runs
        return self.usual


class XlaLaunch:
    """A program with the scalars of one recording."""

    def __init__(self, program: XlaProgram, parameters: Sequence[_C.Value], symbols: Sequence[int]) -> None:
        self._program = program
        self._executable = program.usual.executable  # both forms want their parameters in the same places
        shapes = _C.sizes.Shapes([leaf.shape for leaf in parameters]).at(symbols)
        self._types = [
            (xla.numpy_dtype(DTYPES[leaf.dtype]), tuple(shape)) for leaf, shape in zip(parameters, shapes, strict=True)
        ]
        numbers = [
            leaf.number if (size := leaf.known_size) is None else _C.sizes.value_of(size, symbols)
            for leaf in parameters
        ]
        self._arguments = [
            self._executable.place(k, np.asarray(numbers[k], self._types[k][0])) if leaf.source is None else None
            for k, leaf in enumerate(parameters)
        ]
        self._open = [k for k, leaf in enumerate(parameters) if leaf.source is not None]
        self._bounds = {k: numbers[k] for k in program.bound_ids.difference(self._open)}
        self._form = program.form_for(self._bounds) if program.bound_ids.isdisjoint(self._open) else None
        self._no_number = self._place_number(0) if program.usual.has_status else None

    def _place_number(self, number: int) -> xla.Array:
        return self._executable.place(len(self._arguments), np.asarray(number, np.int64))

    def _place(self, position: int, source: Source, tensor: torch.Tensor | None) -> xla.Array:
        place = self._executable.place
        if isinstance(source, Lifted):
            # It never changes, so it is sent once for as long as programs want it in the same place.
            source.on_xla = place(position, xla.to_numpy(source.tensor) if source.on_xla is None else source.on_xla)
            return source.on_xla
        assert tensor is not None
        tensor = as_parameter(tensor, self._types[position][1])
        return place(position, xla.to_numpy(tensor) if tensor.is_cpu else xla.through_dlpack(tensor))

    def run(
        self, sources: Sequence[Source], tensors: Sequence[torch.Tensor | None], handlers: Sequence[Any]
    ) -> list[xla.Array]:
        """Returns the outputs, then the final values of the written parameters."""
        arguments = list(self._arguments)
        for position, source, tensor in zip(self._open, sources, tensors, strict=True):
            arguments[position] = self._place(position, source, tensor)
        form = self._form or self._program.form_for(
            {
                k: self._bounds[k] if k in self._bounds else np.asarray(arguments[k]).item()
                for k in self._program.bound_ids
            }
        )
        if not form.has_status:
            return form.executable.run(arguments, self._types)

        number, run = next(_run_numbers), _Run(handlers)
        arguments.append(self._place_number(number) if form.has_calls else self._no_number)
        _runs[number] = run
        try:
            execute = functools.partial(form.executable.run, arguments, [*self._types, (np.dtype(np.int64), ())])
            *results, code, detail = _interruptibly(execute, run) if form.has_calls else execute()
        finally:
            del _runs[number]
        if run.error is not None:
            raise run.error
        if failed := int(np.asarray(code)):
            if failed == _CALL_FAILED:  # in the process that asks the host for all
                raise KeyboardInterrupt
            handlers[failed - 1](int(np.asarray(detail)))
        return results
