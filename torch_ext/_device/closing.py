"""Closes the pending graph behind some tensors into a program with declared inputs, without running it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import ArgumentError, UnsupportedError
from torch_ext._device import pending
from torch_ext._device import storage as storages
from torch_ext._device.dispatch import OpRecording
from torch_ext._ir.array import Array
from torch_ext._ir.dtypes import code_of
from torch_ext._ir.sources import Lifted, RandomState, Source
from torch_ext._ir.strides import share_elements
from torch_ext._ir.views import write_view
from torch_ext._storage.cells import View


class Pending(Source):
    """A declared input that has yet to be computed, or is a view."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach().clone()

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        return self.tensor.cpu()


class Closed(NamedTuple):
    context: _C.LoweringContext
    inputs: list[torch.Tensor]


def _require_tensors(role: str, tensors: Sequence[Any]) -> list[torch.Tensor]:
    listed: list[Any] = private.tree_leaves(list(tensors) if isinstance(tensors, Iterator) else tensors)
    for k, tensor in enumerate(listed):
        if not (isinstance(tensor, torch.Tensor) and storages.is_on_device(tensor)):
            found = f"on {tensor.device}" if isinstance(tensor, torch.Tensor) else f"a {type(tensor).__name__}"
            raise ArgumentError.at(
                f"{role}[{k}] must be a tensor on the ext device, but is {found}",
                "For a function of CPU tensors, use torch_ext.lower.",
            )
    return listed


def _cut(outputs: list[_C.Value], cuts: list[tuple[View, Array]]) -> list[_C.Value]:
    """Returns the outputs, computed from each leaf where they were computed from its view."""
    # The newest first, while the older values that it may be computed from are still in the graph as they were.
    cuts = sorted(cuts, key=lambda cut: cut[0].cell.value.value.stamp, reverse=True)
    current = [view.cell.value.value for view, _ in cuts]
    for k, (view, leaf) in enumerate(cuts):
        replaced = write_view(Array.of(current[k]), view.cell.geometry, view.geometry, (), leaf)
        rewritten = _C.substitute([*outputs, *current[k + 1 :]], [(current[k], replaced.value)])
        outputs, current[k + 1 :] = rewritten[: len(outputs)], rewritten[len(outputs) :]
    return outputs


def close_graph(outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], policy: _C.SpecialScalars) -> Closed:
    outputs, inputs = _require_tensors("outputs", outputs), _require_tensors("inputs", inputs)
    recording, declared, cuts = OpRecording(), [], []
    with recording.activated():
        values = [recording.read(tensor).value for tensor in outputs]
        views = [recording.view_of(tensor) for tensor in inputs]
        for k, (tensor, view) in enumerate(zip(inputs, views, strict=True)):
            if storages.storage_of(tensor).alias is not None:
                raise ArgumentError.at(
                    f"inputs[{k}] is a view_layout or a stream_layout, which has no memory", "Declare its source."
                )
            if (
                any(other.cell is view.cell and share_elements(view.geometry, other.geometry) for other in views[:k])
                or view.geometry.repeats
                or view.recast
            ):
                raise ArgumentError.at(
                    f"inputs[{k}] shares memory with another input or with itself", "Clone it before it is used."
                )
            if view.is_whole and view.cell.value.value.is_leaf:
                declared.append(view.cell.value.value)
                continue
            kind = code_of(view.dtype), view.geometry.sizes
            declared.append(recording.builder.data(kind, _C.Origin.TENSOR, 0, (), Pending(tensor)))
            cuts.append((view, Array.of(declared[-1])))
        side_effects = [effect.as_dependency() for effect in pending.side_effects()]
        values = _cut(values + side_effects, cuts)
    values, effects = values[: len(outputs)], [_C.Effect(value) for value in values[len(outputs) :]]

    try:
        others = _C.LoweringContext(policy, values, effects, declared, [], []).leaves()[len(declared) :]
    except _C.RuleError as error:
        raise ArgumentError.at(f"Among the inputs, {error}") from None
    if inputs and any(isinstance(leaf.source, Lifted) and leaf.source.is_spilled for leaf in others):
        raise UnsupportedError.at(
            "Too much work was pending, so part of the graph has already run and is cut off from the inputs",
            "Call torch_ext.sync() before recording the graph, or use torch_ext.lower, which has no such limit.",
        )
    seeds = [leaf for leaf in others if isinstance(leaf.source, RandomState)]
    return Closed(_C.LoweringContext(policy, values, effects, declared, [], seeds), inputs)
