"""Runs a closed graph on real tensors, on the back end that the options name."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from torch_ext import _C
from torch_ext._backend import xla
from torch_ext._backend.cache import program_for
from torch_ext._backend.native import NativeLaunch, NativeProgram
from torch_ext._backend.xla_backend import XlaLaunch
from torch_ext._base import counters
from torch_ext._base.errors import ArgumentError
from torch_ext._base.options import current_options
from torch_ext._ir.array import Array
from torch_ext._ir.overlaps import refuse_clashes
from torch_ext._ir.sources import Lifted, Source

_MAX_LAUNCHES = 256


class Runner:
    def __init__(
        self,
        context: _C.LoweringContext,
        outputs: Sequence[Array],
        written: Sequence[Source],
        what: str,
        family: Hashable = None,
    ) -> None:
        self._program = program_for(context, what, family)
        self._context, self._outputs, self._what = context, outputs, what
        self.is_on_xla = current_options().backend == "xla"
        self.sources: list[Source] = [source for leaf in context.parameters() if (source := leaf.source) is not None]
        self._written = [self.sources.index(source) for source in written]
        self._dtypes = [output.dtype for output in outputs]
        self.handlers = context.handlers()
        self.reason: str | None = None  # why it runs, for the report
        if not self.is_on_xla:
            self.sources = [source.for_native_code() for source in self.sources]
        # One launch serves all values of the symbols, or else each has its own.
        self._only_launch = self._new_launch(()) if isinstance(self._program, NativeProgram) else None
        self._launches: dict[tuple[int, ...], NativeLaunch | XlaLaunch] = {}

    def _new_launch(self, symbols: Sequence[int]) -> NativeLaunch | XlaLaunch:
        program = self._program or program_for(self._context, self._what, None, symbols)
        if isinstance(program, NativeProgram):
            return NativeLaunch(program, self._context.parameters(), self._outputs)
        assert program is not None
        return XlaLaunch(program, self._context.parameters(), symbols)

    def launch(self, symbols: Sequence[int]) -> NativeLaunch | XlaLaunch:
        launch = self._only_launch or self._launches.get(tuple(symbols))
        if launch is None:
            if len(self._launches) >= _MAX_LAUNCHES:
                self._launches.clear()
            launch = self._launches[tuple(symbols)] = self._new_launch(symbols)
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
            inputs[k].detach().copy_(xla.to_tensor(result, inputs[k].dtype))
        return [xla.to_tensor(result, dtype) for result, dtype in zip(results, self._dtypes, strict=False)]

    def run_leaving_results_on_xla(self) -> list[xla.Array]:
        """Runs a graph of the device, which has no arguments and writes nothing, and returns XLA's arrays."""
        launch = self.launch(())
        assert isinstance(launch, XlaLaunch)
        counters.count("executions", self.reason)
        inputs = [None if isinstance(source, Lifted) else source.fetch(()) for source in self.sources]
        return launch.run(self.sources, inputs, self.handlers)
