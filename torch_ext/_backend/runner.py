"""Runs a closed graph on real tensors, on the back end that the options name."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_ext import _C, _events
from torch_ext import _torch_private as private
from torch_ext._backend import xla
from torch_ext._backend.cache import NativeProgram, program_for
from torch_ext._backend.guards import run_guarded
from torch_ext._backend.xla_backend import XlaLaunch
from torch_ext._errors import ArgumentError
from torch_ext._options import current_options
from torch_ext._record.array import Array
from torch_ext._record.overlaps import refuse_clashes
from torch_ext._record.sources import Lifted, Source, strided_copy

_MAX_MODEL_BYTES = 4096


def _allocator_for(output: Array) -> Callable[[], torch.Tensor]:
    if output.size * output.dtype.itemsize > _MAX_MODEL_BYTES:
        return functools.partial(torch.empty, output.shape, dtype=output.dtype, device="cpu")
    # torch takes longer to read those arguments than to allocate.
    with private.plain_torch():
        return functools.partial(torch.empty_like, torch.empty(output.shape, dtype=output.dtype, device="cpu"))


class Runner:
    def __init__(
        self, context: _C.LoweringContext, outputs: Sequence[Array], written: Sequence[Source], what: str
    ) -> None:
        self._program = program_for(context, what)  # owns the machine code
        parameters = context.parameters()
        self.sources: list[Source] = [source for leaf in parameters if (source := leaf.source) is not None]
        self._written = [self.sources.index(source) for source in written]
        self._dtypes = [output.dtype for output in outputs]
        self.handlers = context.handlers()
        self.reason: str | None = None  # why it runs, for the report
        self.on_xla: XlaLaunch | None = None
        if isinstance(self._program, NativeProgram):
            self.sources = [source.for_native_code() for source in self.sources]
            self._invocation = _C.Invocation(self._program.entry, self._program.arena_bytes, parameters)
            self._checks_memory = current_options().checks_memory
            self._allocators = list(map(_allocator_for, outputs))
        else:
            self.on_xla = XlaLaunch(self._program, parameters)

    def __call__(
        self, arguments: Sequence[Any], fetched: Mapping[Source, torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
        if fetched:
            inputs = [fetched[source] if source in fetched else source.fetch(arguments) for source in self.sources]
        else:
            inputs = [source.fetch(arguments) for source in self.sources]
        if self._written:
            refuse_clashes(inputs, self._written, [source.name for source in self.sources])
        addresses = [tensor.data_ptr() for tensor in inputs]
        if 0 in addresses and any(tensor.numel() and not tensor.data_ptr() for tensor in inputs):
            raise ArgumentError.at("A tensor's storage has been freed")
        _events.count("executions", self.reason)
        try:
            return (
                self._run_natively(inputs, addresses) if self.on_xla is None else self._run_on_xla(self.on_xla, inputs)
            )
        finally:
            for k in self._written:
                torch.autograd.graph.increment_version(inputs[k])

    def without_prints(self) -> "Runner":
        """For a run that only repeats an earlier one."""
        quiet = copy.copy(self)
        quiet.handlers = [x if getattr(x, "is_fallback", True) else lambda _: None for x in self.handlers]
        return quiet

    def _run_natively(self, inputs: list[torch.Tensor], addresses: list[int]) -> list[torch.Tensor]:
        for k, tensor in enumerate(inputs):
            if tensor.is_conj() or tensor.is_neg():
                inputs[k] = strided_copy(tensor)
                addresses[k] = inputs[k].data_ptr()
        outputs = [allocate() for allocate in self._allocators]
        if self._checks_memory:
            with private.plain_torch():
                run_guarded(lambda guarded: self._invocation.run(addresses + guarded, self.handlers), outputs)
        else:
            self._invocation.run(addresses + [tensor.data_ptr() for tensor in outputs], self.handlers)
        return outputs

    def _run_on_xla(self, launch: XlaLaunch, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        results = launch.run(self.sources, inputs, self.handlers)
        for k, result in zip(self._written, results[len(self._dtypes) :], strict=True):
            inputs[k].detach().copy_(xla.to_tensor(result, inputs[k].dtype))
        return [xla.to_tensor(result, dtype) for result, dtype in zip(results, self._dtypes, strict=False)]

    def run_leaving_results_on_xla(self) -> list[xla.Array]:
        """For a graph of the device, which has no arguments and writes nothing."""
        assert self.on_xla is not None
        _events.count("executions", self.reason)
        inputs = [None if isinstance(source, Lifted) else source.fetch(()) for source in self.sources]
        return self.on_xla.run(self.sources, inputs, self.handlers)
