"""Runs a closed graph on real tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_ext import _C, _events
from torch_ext._backend.cache import executable_for
from torch_ext._errors import AliasError, ArgumentError
from torch_ext._record.array import Array
from torch_ext._record.overlaps import clashes
from torch_ext._record.sources import Source, geometry_of


def _resolved(tensor: torch.Tensor) -> torch.Tensor:
    """A lazily conjugated or negated tensor, with the same strides and the values really in memory."""
    span = geometry_of(tensor).span
    stretch = tensor.detach().as_strided((span,), (1,)).resolve_conj().resolve_neg()
    return stretch.as_strided(tensor.shape, tensor.stride())


class Runner:
    def __init__(
        self, context: _C.LoweringContext, outputs: Sequence[Array], written: Sequence[Source], what: str
    ) -> None:
        self._executable = executable_for(context, what)
        parameters = context.parameters()
        self._invocation = _C.Invocation(self._executable.entry, self._executable.arena_bytes, parameters)
        self._sources: list[Source] = [source for leaf in parameters if (source := leaf.source) is not None]
        self._written = [k for k, source in enumerate(self._sources) if source in written]
        self._handlers = context.handlers()
        self._allocators = [functools.partial(torch.empty, x.shape, dtype=x.dtype, device="cpu") for x in outputs]

    def __call__(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        inputs = [source.fetch(arguments) for source in self._sources]
        if self._written:
            self._refuse_overlap(inputs)
        for k, tensor in enumerate(inputs):
            if tensor.is_conj() or tensor.is_neg():
                inputs[k] = _resolved(tensor)
        addresses = [tensor.data_ptr() for tensor in inputs]
        if 0 in addresses and any(tensor.numel() and not tensor.data_ptr() for tensor in inputs):
            raise ArgumentError.at("A tensor's storage has been freed")
        outputs = [allocate() for allocate in self._allocators]
        addresses += [tensor.data_ptr() for tensor in outputs]
        _events.count("executions")
        try:
            self._invocation.run(addresses, self._handlers)
        finally:
            for k in self._written:
                torch.autograd.graph.increment_version(inputs[k])
        return outputs

    def _refuse_overlap(self, inputs: list[torch.Tensor]) -> None:
        for written, other in clashes(inputs, self._written):
            raise AliasError.at(
                f"Compiled code writes to {self._sources[written].name} that shares memory with "
                f"{self._sources[other].name}",
                "Use one tensor, and make its views inside the body. Or clone one of the two.",
            )
