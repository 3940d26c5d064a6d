"""View ops. torch computes the new sizes and strides on a meta tensor, so none needs a lowering of its own."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from torch_ext import _torch_private as private
from torch_ext._base.errors import UnsupportedError
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, zeros
from torch_ext._ir.sources import geometry_of
from torch_ext._ir.strides import Geometry
from torch_ext._ir.views import Pick
from torch_ext._ops.table import op_info
from torch_ext._ops.view_geometry import RULES
from torch_ext._storage.cells import View
from torch_ext._storage.recasts import recast
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._tracing.recording import Recording

_UNBOUNDED = 1 << 50  # elements of a meta storage; views are checked against their cell when they are used


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


@symbolic.cached(16384)
def geometry_after(
    op: private.OpOverload, dtype: torch.dtype, geometry: Geometry, args: tuple[Any, ...], kwargs: tuple[Any, ...]
) -> Any:
    """Returns the geometry and dtype of the result, or a list of them."""
    if symbolic.state.symbols and symbolic.is_symbolic(*private.tree_leaves((geometry, args, kwargs))):
        return _symbolic_geometry_after(op, dtype, geometry, args, kwargs)
    with private.plain_torch():
        meta = torch.empty(_UNBOUNDED, dtype=dtype, device="meta").as_strided(*geometry)
        result = op(meta, *args, **dict(kwargs))
        if isinstance(result, torch.Tensor):
            return geometry_of(result), result.dtype
        return [(geometry_of(part), part.dtype) for part in result]


def _symbolic_geometry_after(op: private.OpOverload, dtype: torch.dtype, *given: Any) -> Any:
    symbols = symbolic.state.symbols

    def each_size(function: Callable[[Any], Any], tree: Any) -> Any:
        return private.tree_map(lambda x: function(x) if symbolic.is_symbolic(x) else x, tree)

    now = geometry_after(op, dtype, *each_size(symbols.value_of, given))  # which raises torch's errors
    geometry, args, kwargs = given
    rule = RULES.get(private.schema_of(op).name.removesuffix("_"))
    if rule is None or (op_info(op).reinterprets and private.schema_of(op).overload == "dtype") or 0 in geometry.sizes:
        each_size(int, given)
    assert rule is not None
    made = rule(geometry, *args, **dict(kwargs))
    result = [(part, dtype) for part in made] if isinstance(made, list) else (made, now[1])
    if _addresses(each_size(symbols.value_of, result)) != _addresses(now):
        each_size(int, given)
    return result


def _addresses(result: Any) -> list[Any]:
    """Returns the results without the strides that lead nowhere."""
    parts = result if isinstance(result, list) else [result]
    return [(x.sizes, [x.strides[dim] for dim, n in enumerate(x.sizes) if n > 1], x.offset) for x, _ in parts]


def _view_after(recording: Recording, op: private.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    schema = private.schema_of(op)
    source = recording.view_of(args[0])
    source.cell.require_live()
    recording.uses_storage_offsets |= schema.name.startswith("as_strided") and any(
        x.cell is source.cell for x in recording.inputs
    )
    frozen = tuple(map(_frozen, args[1:])), tuple((name, _frozen(value)) for name, value in kwargs.items())
    result = geometry_after(op, source.dtype, source.geometry, *frozen)
    if isinstance(result, list):
        return [source._replace(geometry=geometry) for geometry, _ in result]
    geometry, dtype = result
    if op_info(op).reinterprets and not (schema.name == "view" and dtype is source.dtype):
        return recast(source, schema.name, geometry, dtype)
    return source._replace(geometry=geometry)


def record_view(recording: Recording, op: private.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    views = _view_after(recording, op, args, kwargs)
    with inference_mode_of(args[0]):
        return _wrap(recording, views)


class Position(NamedTuple):
    """A checked index on its way through autograd, which keeps it for the gradient."""

    value: Array

    def python_value(self) -> NoReturn:
        raise UnsupportedError.at("This use of a view by a recorded index is not supported", "Clone the view first.")


def position_in(index: Any) -> Array | None:
    number = getattr(index.node, "__dict__", {}).get("number") if isinstance(index, torch.SymInt) else None
    return number.value if isinstance(number, Position) else None


def record_pick(recording: Recording, tensor: torch.Tensor, dim: int, position: Array) -> torch.Tensor:
    source = recording.view_of(tensor)
    size, stride = source.geometry.sizes[dim], source.geometry.strides[dim]
    view = _view_after(recording, torch.ops.aten.select.int, (tensor, dim, 0), {})
    if size > 1 and stride > 0:
        view = view._replace(picks=(*view.picks, Pick(position, size, stride)))
    with inference_mode_of(tensor):
        return RecordedTensor.over(view, recording.scope)


def inference_mode_of(base: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Returns the context in which a view of `base` is an inference tensor just if `base` is one."""
    differs = torch.is_inference_mode_enabled() != base.is_inference()
    return torch.inference_mode(base.is_inference()) if differs else contextlib.nullcontext()


def _wrap(recording: Recording, views: Any) -> Any:
    if isinstance(views, list):
        return [RecordedTensor.over(view, recording.scope) for view in views]
    return RecordedTensor.over(views, recording.scope)


def record_view_in_place(
    recording: Recording, op: private.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    name, tensor = private.schema_of(op).name, args[0]

    def rebound(view: View) -> Any:
        recording.rebind(tensor, view, name)
        return tensor

    if name == "detach_":
        return tensor
    if name == "set_":
        if len(args) != 2 or not isinstance(args[1], torch.Tensor):
            raise UnsupportedError.at("Compiled code cannot point a tensor at a storage")
        return rebound(recording.view_of(args[1]))
    if name not in ("resize_", "resize_as_"):
        return rebound(_view_after(recording, op, args, kwargs))

    view = recording.view_of(tensor)
    sizes = tuple(args[1] if name == "resize_" else args[1].shape)
    if sizes == view.geometry.sizes:
        return tensor
    resized = Geometry.dense(sizes)._replace(offset=view.geometry.offset)
    if view.geometry.span == 0:
        return rebound(recording.new_view(zeros(sizes, view.dtype), device=view.cell.device))
    if resized.span > view.geometry.span or kwargs.get("memory_format") not in (None, torch.contiguous_format):
        raise UnsupportedError.at("Compiled code cannot grow a tensor with resize_", "Make a new tensor instead.")
    return rebound(view._replace(geometry=resized))
