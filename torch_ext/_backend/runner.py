"""Runs a closed graph on real tensors, on the back end that the options name."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_ext import _C
from torch_ext._backend import xla
from torch_ext._backend.cache import program_for
from torch_ext._backend.native import NativeLaunch, NativeProgram
from torch_ext._backend.xla_backend import XlaLaunch
from torch_ext._base import counters
from torch_ext._base.errors import ArgumentError
from torch_ext._ir.array import Array
from torch_ext._ir.overlaps import refuse_clashes
from torch_ext._ir.sources import Lifted, Source


class Runner:
    def __init__(
        self, context: _C.LoweringContext, outputs: Sequence[Array], written: Sequence[Source], what: str
    ) -> None:
        program, parameters = program_for(context, what), context.parameters()
        self.sources: list[Source] = [source for leaf in parameters if (source := leaf.source) is not None]
        self._written = [self.sources.index(source) for source in written]
        self._dtypes = [output.dtype for output in outputs]
        self.handlers = context.handlers()
        self.reason: str | None = None  # why it runs, for the report
        self._launch: NativeLaunch | XlaLaunch
        if isinstance(program, NativeProgram):
            self.sources = [source.for_native_code() for source in self.sources]
            self._launch = NativeLaunch(program, parameters, outputs)
        else:
            self._launch = XlaLaunch(program, parameters)

    @property
    def is_on_xla(self) -> bool:
        return isinstance(self._launch, XlaLaunch)

    def __call__(
        self, arguments: Sequence[Any], fetched: Mapping[Source, torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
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
            if isinstance(self._launch, NativeLaunch):
                return self._launch.run(inputs, addresses, self.handlers)
            return self._run_on_xla(self._launch, inputs)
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
        assert isinstance(self._launch, XlaLaunch)
        counters.count("executions", self.reason)
        inputs = [None if isinstance(source, Lifted) else source.fetch(()) for source in self.sources]
        return self._launch.run(self.sources, inputs, self.handlers)
