"""Runs a closed graph on real tensors, on the back end that the options name."""

import copy
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from torch_ext import _C
from torch_ext._backend import xla
from torch_ext._backend.cache import program_for
from torch_ext._backend.native import NativeLaunch, NativeProgram
from torch_ext._backend.xla_backend import XlaLaunch, XlaSettings
from torch_ext._base import counters
from torch_ext._base.errors import ArgumentError
from torch_ext._base.options import current_options
from torch_ext._ir.array import Array
from torch_ext._ir.overlaps import refuse_clashes
from torch_ext._ir.sources import Lifted, Source

_MAX_LAUNCHES = 256
_HOST = torch.device("cpu")


def _from_xla(array: xla.Array, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return xla.to_tensor(array, dtype) if device == _HOST else torch.from_dlpack(array)  # type: ignore[attr-defined]


class Runner:
    def __init__(
        self,
        context: _C.LoweringContext,
        outputs: Sequence[Array],
        written: Sequence[Source],
        what: str,
        family: Hashable = None,
        *,
        devices: Sequence[torch.device] = (),
        keeps_results_on_xla: bool = False,
    ) -> None:
        """`devices` are those of the outputs, and last of the program, if that is not the CPU."""
        self._context, self._outputs, self._what = context, outputs, what
        self._devices, self._keeps_results = devices, keeps_results_on_xla
        self.is_on_xla = current_options().backend == "xla"
        self._settings = self._xla_settings()
        self._program = program_for(context, what, family, None, self._settings)
        self.sources: list[Source] = [source for leaf in context.parameters() if (source := leaf.source) is not None]
        self._written = [self.sources.index(source) for source in written]
        self._dtypes = [output.dtype for output in outputs]
        self.handlers = context.handlers()
        self.reason: str | None = None  # why it runs, for the report
        if not self.is_on_xla:
            self.sources = [source.for_native_code() for source in self.sources]
        # One launch serves all values of the symbols, or else each has its own.
        is_native = isinstance(self._program, NativeProgram)
        self._only_launch = self._new_launch((), None) if is_native else None
        self._launches: dict[Hashable, NativeLaunch | XlaLaunch] = {}

    def _xla_settings(self) -> XlaSettings | None:
        if not self.is_on_xla:
            return None
        settings = XlaSettings.current(self._devices[-1] if self._devices else _HOST)
        return settings.keeping_shardings(self._context.parameters()) if self._keeps_results else settings

    def _new_launch(self, symbols: Sequence[int], settings: XlaSettings | None) -> NativeLaunch | XlaLaunch:
        program = self._program if settings == self._settings else None
        program = program or program_for(self._context, self._what, None, symbols, settings)
        if isinstance(program, NativeProgram):
            return NativeLaunch(program, self._context.parameters(), self._outputs)
        assert program is not None
        return XlaLaunch(program, self._context.parameters(), symbols)

    def launch(self, symbols: Sequence[int]) -> NativeLaunch | XlaLaunch:
        if self._only_launch:
            return self._only_launch
        key = tuple(symbols), self._settings if self._keeps_results else self._xla_settings()
        if (launch := self._launches.get(key)) is None:
            if len(self._launches) >= _MAX_LAUNCHES:
                self._launches.clear()
            launch = self._launches[key] = self._new_launch(*key)
        return launch

    def __call__(
        self,
        arguments: Sequence[Any],
        fetched: Mapping[Source, torch.Tensor] | None = None,
        symbols: Sequence[int] = (),
    ) -> list[torch.Tensor]:
        launch = self.launch(symbols)
        if fetched:
            inputs = [fetched[source] if source in fetched else source.fetch(arguments) for source in self.sources]
        else:
            inputs = [source.fetch(arguments) for source in self.sources]
        if self._written:
            refuse_clashes(inputs, self._written, [source.name for source in self.sources])
        addresses = list(map(torch.Tensor.data_ptr, inputs))
        if 0 in addresses and any(tensor.numel() and not tensor.data_ptr() for tensor in inputs):
            raise ArgumentError.at("A tensor's storage has been freed")
        counters.count("executions", self.reason)
        try:
            if isinstance(launch, NativeLaunch):
                return launch.run(inputs, addresses, self.handlers, symbols)
            return self._run_on_xla(launch, inputs)
        finally:
            for k in self._written:
                torch.autograd.graph.increment_version(inputs[k])

    def without_prints(self) -> "Runner":
        """Returns a copy that skips side effects, for a run that only repeats an earlier one."""
        quiet = copy.copy(self)
        quiet.handlers = [x if getattr(x, "is_fallback", True) else lambda _: None for x in self.handlers]
        return quiet

    def _run_on_xla(self, launch: XlaLaunch, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        results = launch.run(self.sources, inputs, self.handlers)
        for k, result in zip(self._written, results[len(self._dtypes) :], strict=True):
            inputs[k].detach().copy_(_from_xla(result, inputs[k].dtype, inputs[k].device))
        return list(map(_from_xla, results, self._dtypes, self._devices or itertools.repeat(_HOST)))

    def run_leaving_results_on_xla(self) -> list[xla.Array]:
        """Runs a graph of the device, which has no arguments and writes nothing, and returns XLA's arrays."""
        launch = self.launch(())
        assert isinstance(launch, XlaLaunch)
        counters.count("executions", self.reason)
        inputs = [None if isinstance(source, Lifted) else source.fetch(()) for source in self.sources]
        return launch.run(self.sources, inputs, self.handlers)
