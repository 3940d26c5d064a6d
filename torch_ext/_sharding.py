"""Meshes, and the marks that become Shardy's annotations."""

import dataclasses
from collections.abc import Iterable, Sequence

import torch

from torch_ext._base.errors import ArgumentError
from torch_ext._device import storage as storages
from torch_ext._device.dispatch import OpRecording
from torch_ext._ir.sources import geometry_of, shardings
from torch_ext._storage.cells import Sharding
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._tracing.recording import Recording, active


@dataclasses.dataclass(frozen=True)
class Mesh:
    """XLA's first `prod(shape)` devices, of all processes, arranged as a grid whose axes have names."""

    __module__ = "torch_ext.sharding"

    shape: Sequence[int]
    axis_names: Sequence[str]

    def __post_init__(self) -> None:
        shape, names = (
            tuple(x) if isinstance(x, Iterable) and not isinstance(x, str) else (x,)
            for x in (self.shape, self.axis_names)
        )
        if not shape or not all(type(size) is int and size > 0 for size in shape):
            raise ArgumentError.at(f"A mesh's shape must be positive ints, but is {self.shape!r}")
        are_names = all(isinstance(name, str) and name.isidentifier() and name.isascii() for name in names)
        if not are_names or not len(set(names)) == len(names) == len(shape):
            raise ArgumentError.at(
                f"A mesh of shape {shape} needs {len(shape)} different identifiers as axis names, "
                f"but has {self.axis_names!r}"
            )
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "axis_names", names)


def _sharding(shape: Sequence[int], mesh: Mesh, spec: Sequence[str | None]) -> Sharding:
    if not isinstance(mesh, Mesh) or not isinstance(spec, tuple | list) or len(spec) != len(shape):
        raise ArgumentError.at(
            f"mark_sharding takes a Mesh, and an axis name or None for each dimension of {list(shape)}, "
            f"but received {spec!r}"
        )
    sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    for extent, name in zip(shape, spec, strict=True):
        if name is not None and (name not in mesh.axis_names or spec.count(name) > 1):
            raise ArgumentError.at(
                f"{spec!r} must name each axis at most once, and only those of the mesh: {mesh.axis_names}"
            )
        if name is not None and extent % sizes[name]:
            raise ArgumentError.at(
                f"A dimension of size {extent} cannot be divided over {name}, which has {sizes[name]} devices"
            )
    axes = ", ".join(f'"{name}"={size}' for name, size in sizes.items())
    return Sharding(f"[{axes}]", "[" + ", ".join("{}" if name is None else f'{{"{name}"}}' for name in spec) + "]")


def _mark_value(recording: Recording, tensor: torch.Tensor, sharding: Sharding) -> None:
    view = recording.view_of(tensor)
    if view.is_whole:
        view.cell.sharding = sharding
    else:
        view.write(recording.scope, sharding.mark(view.read(recording.scope)))


def mark_sharding(tensor: torch.Tensor, mesh: Mesh, spec: Sequence[str | None]) -> torch.Tensor:
    """Marks the tensor as divided over the mesh, and returns it. No value changes, and the native back end ignores it.

    `spec` has, for each dimension, the name of the axis that divides it, or None.
    """
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError.at(f"mark_sharding takes a tensor, but received a {type(tensor).__name__}")
    sharding = _sharding(tensor.shape, mesh, spec)
    if active.recording is not None:
        _mark_value(active.recording, tensor, sharding)
    elif isinstance(tensor, RecordedTensor):
        tensor.recorded_view.cell.require_live()
    elif not storages.is_on_device(tensor):
        shardings[tensor] = sharding
    elif geometry_of(tensor) == storages.geometry_of_storage(storage := storages.storage_of(tensor)):
        storage.sharding = sharding
    else:
        recording = OpRecording()
        with recording.activated():
            _mark_value(recording, tensor, sharding)
            recording.commit()
    return tensor
