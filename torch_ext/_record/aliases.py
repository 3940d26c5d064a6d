"""View ops. torch computes the new sizes and strides on a meta tensor, so none needs a lowering of its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._errors import UnsupportedError
from torch_ext._record.array import Array, zeros
from torch_ext._record.fallback import call_aten
from torch_ext._record.memory import Recast, View
from torch_ext._record.recording import Recording
from torch_ext._record.sources import geometry_of
from torch_ext._record.strides import Geometry
from torch_ext._record.tensor import RecordedTensor

# Their schemas hide from autograd that they are views.
UNDECLARED_VIEWS = frozenset(("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"))
_RECASTS = frozenset(("view.dtype", "view_as_real.", "view_as_complex.", "_conj.", "_neg_view."))
_UNBOUNDED = 1 << 50  # elements of a meta storage; views are checked against their cell when they are used


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


@functools.lru_cache(maxsize=16384)
def _geometry_after(
    op: private.OpOverload, dtype: torch.dtype, geometry: Geometry, args: tuple[Any, ...], kwargs: tuple[Any, ...]
) -> Any:
    """The geometry and dtype of the result, or a list of them."""
    with private.plain_torch():
        meta = torch.empty(_UNBOUNDED, dtype=dtype, device="meta").as_strided(*geometry)
        result = op(meta, *args, **dict(kwargs))
        if isinstance(result, torch.Tensor):
            return geometry_of(result), result.dtype
        return [(geometry_of(part), part.dtype) for part in result]


def _recast_functions(name: str, before: torch.dtype, after: torch.dtype) -> tuple[Callable[[Array], Array], ...]:
    def through_aten(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Array], Array]:
        return lambda value: call_aten(f"aten.{name}", function, value)

    if name == "view" and before.itemsize == after.itemsize and torch.bool not in (before, after):
        return (lambda value: value.bitcast(after)), (lambda value: value.bitcast(before))
    pairs: dict[str, Any] = {
        "view": (lambda t: t.view(after), lambda t: t.view(before)),
        "view_as_real": (torch.view_as_real, torch.view_as_complex),
        "view_as_complex": (torch.view_as_complex, torch.view_as_real),
        "_conj": (torch.conj_physical, torch.conj_physical),
        "_neg_view": (torch.neg, torch.neg),
    }
    return tuple(map(through_aten, pairs[name]))


def _view_after(recording: Recording, op: private.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    schema = private.schema_of(op)
    source = recording.view_of(args[0])
    source.cell.require_live()
    recording.uses_storage_offsets |= schema.name.startswith("as_strided")
    frozen = tuple(map(_frozen, args[1:])), tuple((name, _frozen(value)) for name, value in kwargs.items())
    result = _geometry_after(op, source.dtype, source.geometry, *frozen)
    if isinstance(result, list):
        return [source._replace(geometry=geometry) for geometry, _ in result]
    geometry, dtype = result
    if f"{schema.name}.{schema.overload}" in _RECASTS and not (schema.name == "view" and dtype is source.dtype):
        recast = Recast(source, geometry, *_recast_functions(schema.name, source.dtype, dtype))
        return View(source.cell, geometry, dtype, (), recast)
    return source._replace(geometry=geometry)


def record_view(recording: Recording, op: private.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    views = _view_after(recording, op, args, kwargs)
    # A view of a normal tensor is a normal tensor, in inference mode too, and the other way round.
    if torch.is_inference_mode_enabled() != args[0].is_inference():
        with torch.inference_mode(args[0].is_inference()):
            return _wrap(recording, views)
    return _wrap(recording, views)


def _wrap(recording: Recording, views: Any) -> Any:
    if isinstance(views, list):
        return [RecordedTensor.over(view, recording.device, recording.scope) for view in views]
    return RecordedTensor.over(views, recording.device, recording.scope)


def rebind(recording: Recording, tensor: torch.Tensor, view: View, what: str) -> torch.Tensor:
    """Makes the tensor object itself another view, as `t_`, `resize_` and `t.data = ...` do."""
    if type(tensor) is not RecordedTensor or tensor.made_in is not recording.scope:
        raise UnsupportedError.at(
            f"{what} changes the shape or the storage of a tensor from outside the body",
            "Use the form that returns a new tensor, or copy_ to change only the values.",
        )
    with private.plain_torch(), torch.inference_mode(tensor.is_inference()):
        tensor.data = RecordedTensor.over(view, recording.device)
    tensor.recorded_view = view
    return tensor


def record_view_in_place(
    recording: Recording, op: private.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> torch.Tensor:
    name, tensor = private.schema_of(op).name, args[0]
    if name == "detach_":
        return tensor  # type: ignore[no-any-return]
    if name == "set_":
        if len(args) != 2 or not isinstance(args[1], torch.Tensor):
            raise UnsupportedError.at("Compiled code cannot point a tensor at a storage")
        return rebind(recording, tensor, recording.view_of(args[1]), name)
    if name not in ("resize_", "resize_as_"):
        return rebind(recording, tensor, _view_after(recording, op, args, kwargs), name)

    view = recording.view_of(tensor)
    sizes = tuple(args[1] if name == "resize_" else args[1].shape)
    if sizes == view.geometry.sizes:
        return tensor  # type: ignore[no-any-return]
    resized = Geometry.dense(sizes)._replace(offset=view.geometry.offset)
    if view.geometry.span == 0:
        return rebind(recording, tensor, recording.new_view(zeros(sizes, view.dtype)), name)
    if resized.span > view.geometry.span or kwargs.get("memory_format") not in (None, torch.contiguous_format):
        raise UnsupportedError.at("Compiled code cannot grow a tensor with resize_", "Make a new tensor instead.")
    return rebind(recording, tensor, view._replace(geometry=resized), name)
