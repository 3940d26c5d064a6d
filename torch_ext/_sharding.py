"""Meshes, and the marks that become Shardy's annotations."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import torch

from torch_ext._base.errors import ArgumentError
from torch_ext._device import storage as storages
from torch_ext._device.dispatch import OpRecording
from torch_ext._ir import shardy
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


def _sharding(shape: Sequence[int], mesh: Mesh, spec: Sequence[shardy.Axes]) -> Sharding:
    if not isinstance(mesh, Mesh) or not isinstance(spec, tuple | list) or len(spec) != len(shape):
        raise ArgumentError.at(
            f"mark_sharding takes a Mesh, and an axis name or None for each dimension of {list(shape)}, "
            f"but received {spec!r}"
        )
    sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    named = [name for axes in spec for name in shardy.names_in(axes)]
    if any(name not in mesh.axis_names or named.count(name) > 1 for name in named):
        raise ArgumentError.at(
            f"{spec!r} must name each axis at most once, and only those of the mesh: {mesh.axis_names}"
        )
    for extent, names in zip(shape, map(shardy.names_in, spec), strict=True):
        if extent % (count := math.prod(sizes[name] for name in names)):
            raise ArgumentError.at(
                f"A dimension of size {extent} cannot be divided over {' and '.join(names)}, which has {count} devices"
            )
    return Sharding(shardy.mesh_text(sizes), shardy.dimensions_text(spec))


def _mark_value(recording: Recording, tensor: torch.Tensor, sharding: Sharding) -> None:
    view = recording.view_of(tensor)
    if view.is_whole:
        view.cell.sharding = sharding
    else:
        view.write(recording.scope, sharding.mark(view.read(recording.scope)))


def mark_sharding(tensor: torch.Tensor, mesh: Mesh, spec: Sequence[shardy.Axes]) -> torch.Tensor:
    """Marks the tensor as divided over the mesh, and returns it. No value changes, and the native back end ignores it.

    `spec` has, for each dimension, the name of the axis that divides it, a tuple of such names, or None.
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
