"""Hands a recorded loop that touches the device to the pending work, instead of running it."""

from collections.abc import Sequence

import torch

from torch_ext import _C
from torch_ext._device import pending
from torch_ext._device import storage as storages
from torch_ext._device.dispatch import refuse_gradient_to_cpu
from torch_ext._device.inputs import inputs_of
from torch_ext._ir import overlaps
from torch_ext._ir.array import building
from torch_ext._ir.sources import Captured, RandomState
from torch_ext._storage.cells import CPU
from torch_ext._tracing.device import Output
from torch_ext._tracing.recording import Recording


def defer(recording: Recording, outputs: Sequence[Output], effects: list[_C.Effect]) -> list[torch.Tensor]:
    """Adds the program to the pending work, and returns its results.

    Those with dimensions that are on the CPU, and its writes there, need it to run now.
    """
    written = recording.scope.first_writes
    captured = [(x, x.source.tensor) for x in recording.inputs if isinstance(x.source, Captured)]
    overlaps.refuse_clashes(
        [t for _, t in captured],
        [k for k, (x, _) in enumerate(captured) if x.cell in written],
        ["a captured tensor"] * len(captured),
    )
    targets = [x.tensor for x in recording.handles.values() if x.view.cell in written]
    refuse_gradient_to_cpu(recording, targets)
    for x in recording.inputs:
        if isinstance(x.source, Captured | RandomState):
            x.source.freeze()

    host_writes = [(tensor, x.cell.value) for x, tensor in captured if x.cell in written]
    with building(recording.builder):
        values = [
            storages.as_own_value(value, is_shared=True)
            for value in [*(output.value for output in outputs), *(value for _, value in host_writes)]
        ]
        writes = inputs_of(recording).writes(targets, is_one_op=False)
        pending.commit(values, writes, [*effects, *recording.builder.take_effects()], is_loop=True)
    tensors = [storages.new_tensor(value) for value in values]
    if any(source.is_large for _, source in inputs_of(recording).borrowed()):
        pending.sync("a loop over a view or a stream of CPU memory")
    for handle in recording.handles.values():
        if handle.view.cell in written and isinstance(handle.source, Captured):
            torch.autograd.graph.increment_version(handle.source.tensor)

    for (tensor, _), final in zip(host_writes, tensors[len(outputs) :], strict=True):
        tensor.detach().copy_(final)
    return [_placed(tensor, output) for tensor, output in zip(tensors, outputs, strict=False)]


def _placed(tensor: torch.Tensor, output: Output) -> torch.Tensor:
    if output.device == CPU and output.value.shape:
        return tensor.cpu()
    if output.layout is not None:
        storages.storage_of(tensor).layout = output.layout
    return tensor
