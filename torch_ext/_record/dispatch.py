"""Records one ATen op: as a view, by its lowering, by a decomposition, or as a call into ATen."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch

from torch_ext import _C, _ops
from torch_ext import _torch_private as private
from torch_ext._device import pending
from torch_ext._device import storage as storages
from torch_ext._errors import ArgumentError, OperandError, UnsupportedError
from torch_ext._graph.array import Array, NotLoweredError, Shape, zeros
from torch_ext._graph.dtypes import COMPUTED, MASK_DTYPES, python_type
from torch_ext._graph.strides import Geometry, dense_strides, strides_after
from torch_ext._ops.decompositions import OWN_DECOMPOSITIONS
from torch_ext._record import aliases
from torch_ext._record.aten_call import record_aten_call, with_known_masks
from torch_ext._record.inspection import evaluate
from torch_ext._record.number import Number
from torch_ext._record.recording import Recording
from torch_ext._record.self_overlap import refuse_crossing
from torch_ext._record.tensor import RecordedTensor

Op = private.OpOverload
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[["Dispatcher", Op, Args, Kwargs], Any]

# Their schemas do not say that they update the running statistics, so a call into ATen would lose that.
_ALWAYS_DECOMPOSED = frozenset(
    ("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
)
_CHANNELS_LAST = {torch.channels_last: (1, 3, 2, 0), torch.channels_last_3d: (1, 4, 3, 2, 0)}


class _Decomposing(threading.local):
    ops: tuple[Op, ...] = ()  # outermost first

    @property
    def may_call_aten(self) -> bool:
        return all(private.schema_of(op).name in _ALWAYS_DECOMPOSED for op in self.ops)


decomposing = _Decomposing()


class Dispatcher(private.DispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    @private.hidden_from_dynamo
    def __torch_dispatch__(self, func: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if not self.recording.is_user_code:
            return func(*args, **(kwargs or {}))
        if private.schema_of(func).written == ("self",) and not decomposing.ops:
            self._note_writes(args)
        return self.record(_handler_for(func), func, args, kwargs or {})

    def _note_writes(self, args: Args) -> None:
        tensors = [x for arg in args for x in (arg if type(arg) is list else (arg,)) if isinstance(x, torch.Tensor)]
        is_differentiable = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        for target in args[0] if type(args[0]) is list else args[:1]:
            is_float = target.is_floating_point() or target.is_complex()
            self.recording.note_write(target, is_differentiable=is_differentiable and is_float)

    def record(self, handler: Handler, op: Op, args: Args, kwargs: Kwargs) -> Any:
        self.recording.start_op()
        try:
            return handler(self, op, args, kwargs)
        except _C.RuleError as error:
            raise OperandError.at(f"{op} refuses its operands: {error}") from None

    def recording_inner_ops(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which to call a decomposition."""
        return self

    def _operand(self, value: Any, geometries: list[Geometry]) -> Any:
        """The argument as a lowering takes it. Notes the geometry of each tensor."""
        if isinstance(value, torch.Tensor):
            if isinstance(value, Number):
                return value.array()
            view = self.recording.view_of(value)
            geometries.append(view.geometry)
            return view.read(self.recording.scope)
        if type(value) in (list, tuple):
            return [self._operand(item, geometries) for item in value]
        return value.node.number.array() if isinstance(value, private.SYMBOLIC_TYPES) else value

    def compute(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op in OWN_DECOMPOSITIONS:
            with self.recording_inner_ops():
                return OWN_DECOMPOSITIONS[op](*args, **kwargs)
        args, kwargs = _with_known_integers(op, args, kwargs)
        on_device = runs_on_device(op, args, kwargs)
        lowering = _ops.lowering_for(op)
        if lowering is not None:
            try:
                return self._lower(lowering, op, args, kwargs, on_device)
            except NotLoweredError:
                pass
        if private.is_composite(op):
            with self.recording_inner_ops():
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if lowering is None or private.schema_of(op).name in _ALWAYS_DECOMPOSED:
            try:
                return self.decompose(op, args, kwargs)
            except NotLoweredError:
                pass
        if not decomposing.may_call_aten:
            raise NotLoweredError
        return self._call_aten(op, args, kwargs, on_device)

    def compute_by_lowering(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        lowering = _ops.lowering_for(op)
        if lowering is None:
            raise NotLoweredError
        return self._lower(lowering, op, args, kwargs, runs_on_device(op, args, kwargs))

    def _call_aten(self, op: Op, args: Args, kwargs: Kwargs, on_device: bool) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.recording.histories.host_draw = str(op)
        return record_aten_call(self.recording, op, args, kwargs, on_device)

    def _lower(self, lowering: _ops.Lowering, op: Op, args: Args, kwargs: Kwargs, on_device: bool) -> Any:
        schema = private.schema_of(op)
        geometries: list[Geometry] = []
        operands = [self._operand(value, geometries) for value in args]
        keywords = {name: self._operand(value, geometries) for name, value in kwargs.items() if name not in schema.outs}
        memory_format = keywords.pop("memory_format", None)
        if lowering.asks_if_contiguous:
            keywords["is_contiguous"] = _is_dense_in(geometries[0], None)
        result = lowering(operands, keywords)
        results = result if isinstance(result, tuple) else (result,)

        if schema.written:
            targets = [kwargs[name] for name in schema.outs] or [args[0]]
            if lowering.is_elementwise:
                for operand in (*args, *kwargs.values()):
                    if isinstance(operand, torch.Tensor) and operand is not targets[0]:
                        refuse_crossing(self.recording.view_of(operand), self.recording.view_of(targets[0]))
            converted = [self._fit(value, target, op, lowering) for value, target in zip(results, targets, strict=True)]
            for value, target in zip(converted, targets, strict=True):
                self._store(value, target, op)
            return tuple(targets) if isinstance(result, tuple) else targets[0]
        tensors = [
            None  # a gradient that was not asked for
            if x is None
            else self.recording.new_tensor(x, _strides_for(x, lowering, geometries, memory_format), on_device=on_device)
            for x in results
        ]
        return (tuple(tensors) or None) if isinstance(result, tuple) else tensors[0]

    def _fit(self, value: Array, target: torch.Tensor, op: Op, lowering: _ops.Lowering) -> Array:
        dtype = self.recording.view_of(target).dtype
        if value.dtype is not dtype and private.schema_of(op).outs and not lowering.is_elementwise:
            raise NotLoweredError  # `out` may set the dtype of the computation
        if not torch.can_cast(value.dtype, dtype):
            raise OperandError.at(f"{op} cannot write its {value.dtype} result to a tensor of {dtype}")
        return value.to(dtype)

    def _store(self, value: Array, target: torch.Tensor, op: Op) -> None:
        view = self.recording.view_of(target)
        if value.shape == view.geometry.sizes:
            view.write(self.recording.scope, value)
        elif private.schema_of(op).outs:
            self.recording.rebind(
                target, self.recording.new_view(value, on_device=view.cell.is_on_device), f"out= of {op}"
            )
        else:
            raise OperandError.at(
                f"{op} cannot write its result of shape {list(value.shape)} "
                f"to a tensor of shape {list(view.geometry.sizes)}"
            )

    def decompose(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """Uses torch's decomposition, unless that needs ATen anyway: one call is better than several."""
        schema = private.schema_of(op)
        is_required = schema.name in _ALWAYS_DECOMPOSED
        decomposition = private.decomposition_of(op, core_only=not is_required and decomposing.may_call_aten)
        is_in_place = schema.written == ("self",)
        if decomposition is None or op in decomposing.ops or (schema.written and not is_in_place and not is_required):
            raise NotLoweredError
        leaves = private.tree_leaves((args, kwargs))
        if not is_required and any(
            isinstance(x, torch.Generator) or (isinstance(x, torch.Tensor) and x.dtype not in COMPUTED) for x in leaves
        ):
            raise NotLoweredError
        decomposing.ops += (op,)
        try:
            with self.recording_inner_ops():
                # In place, it works on a copy, so that giving up half way leaves nothing written.
                first = (args[0].clone(),) if is_in_place else args[:1]
                result = decomposition(*first, *args[1:], **kwargs)
                if result is NotImplemented:
                    raise NotLoweredError
                return args[0].copy_(result) if is_in_place else self._unshared(result, leaves)
        except private.ValueNeededError:
            raise NotLoweredError from None
        finally:
            decomposing.ops = decomposing.ops[:-1]

    def _unshared(self, result: Any, operands: list[Any]) -> Any:
        """A decomposition may return a view of an operand where the op returns new memory."""
        cells = {self.recording.cell_of(x) for x in operands if isinstance(x, torch.Tensor)}
        return private.tree_map(
            lambda x: x.clone() if isinstance(x, torch.Tensor) and self.recording.cell_of(x) in cells else x, result
        )

    def _index(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """How many elements a mask selects sets a shape, so the mask's value is needed now."""
        tensor, indices = args
        dim = 0
        for index in indices:
            is_mask = index is not None and index.dtype in MASK_DTYPES
            if is_mask:
                _ops.indexing.require_mask_fits(tuple(index.shape), tuple(tensor.shape), dim)
            dim += index.ndim if is_mask else 1
        return self.compute(op, (tensor, with_known_masks(self.recording, indices)), kwargs)

    def _view(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op is torch.ops.aten.select.int and (position := aliases.position_in(args[2])) is not None:
            return aliases.record_pick(self.recording, args[0], args[1], position)
        if private.is_composite(op):  # as reshape, which may copy
            return self.compute(op, args, kwargs)
        return aliases.record_view(self.recording, op, *_with_known_integers(op, args, kwargs))

    def _view_in_place(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        return aliases.record_view_in_place(self.recording, op, *_with_known_integers(op, args, kwargs))

    def _lift(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """`torch.tensor(...)`, which is new at each step, or `from_numpy`, which shares the array's memory."""
        tensor = args[0]
        if type(tensor) is torch.Tensor and storages.is_on_device(tensor):
            return self.recording.lift(pending.computed(tensor, "torch.tensor"), on_device=True)
        if type(tensor) is not torch.Tensor or not tensor.untyped_storage().resizable():
            return tensor
        return self.recording.lift(tensor)

    def _empty_strided(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        *model, sizes, strides = _with_known_integers(op, args, kwargs)[0]
        if len(sizes) != len(strides) or min([0, *sizes, *strides]) < 0:
            raise OperandError.at(f"A tensor cannot have the sizes {sizes} with the strides {strides}")
        geometry, on_device = Geometry(tuple(sizes), tuple(strides)), runs_on_device(op, args, kwargs)
        dtype = kwargs.get("dtype") or (model[0].dtype if model else torch.get_default_dtype())
        if geometry.is_nested and not geometry.repeats and geometry.span == math.prod(sizes):
            return self.recording.new_tensor(zeros(geometry.sizes, dtype), geometry.strides, on_device=on_device)
        storage = self.recording.new_view(zeros((geometry.span,), dtype), on_device=on_device)
        return RecordedTensor.over(storage._replace(geometry=geometry), self.recording.scope)

    def _item(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """torch's C++ wants a Scalar from a tensor, as for `alpha=t` or `torch.full(shape, i)`."""
        value = self.recording.read(args[0])
        if value.dtype not in COMPUTED or self.recording.wants_real_numbers:
            known = evaluate(self.recording, value, "This use of a tensor as a number")
            with private.plain_torch():
                return known.item()
        return private.SymbolicNumber(Number.item_of(value), python_type(value.dtype)).wrapped()

    def _profiler(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        return op(*args, **kwargs)

    def _metadata(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        with private.plain_torch():
            return op(*args, **kwargs)


def require_known_device(device: torch.device) -> None:
    if device.type not in ("cpu", storages.NAME):
        raise UnsupportedError.at(f"Compiled code cannot make a tensor on {device}")
    if device.type == storages.NAME and device.index:
        raise ArgumentError.at(f"There is no device {device}", f"The only one is {storages.NAME}:0.")


def runs_on_device(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Refuses a mix of devices, as torch's own kernels do. 0-dim tensors and indices may be on the CPU."""
    if kwargs.get("layout") not in (None, torch.strided):
        raise UnsupportedError.at(f"Compiled code cannot make a {kwargs['layout']} tensor")
    if (device := kwargs.get("device")) is not None:
        require_known_device(device)
        return bool(device.type == storages.NAME)
    if private.custom_device_name() is None:
        return False
    schema = private.schema_of(op)
    tensors = [
        (name, x)
        for name, value in (*zip(schema.parameters, args, strict=False), *kwargs.items())
        for x in (value if type(value) in (list, tuple) else (value,))
        if isinstance(x, torch.Tensor)
    ]
    if schema.name == "copy_" or all(x.is_cpu for _, x in tensors):
        return bool(tensors) and not tensors[0][1].is_cpu
    for name, x in tensors:
        if not storages.is_on_device(x) and not (
            x.is_cpu and name not in schema.written and (x.ndim == 0 or name.startswith("ind"))
        ):
            raise OperandError.at(
                f"{op} needs its tensors on one device, but {name} is on {x.device} and another is on {storages.NAME}",
                f'Move it with .to("{storages.NAME}").',
            )
    return True


def _is_dense_in(geometry: Geometry, order: Shape | None) -> bool:
    strides = dense_strides(geometry.sizes, order)
    return all(size == 1 or a == b for size, a, b in zip(geometry.sizes, geometry.strides, strides, strict=True))


def _strides_for(
    result: Array, lowering: _ops.Lowering, operands: list[Geometry], memory_format: torch.memory_format | None
) -> Shape:
    shape, rank = result.shape, result.ndim
    if lowering.by_columns and rank > 1 and result.dtype.is_floating_point:
        return dense_strides(shape, (rank - 2, rank - 1, *reversed(range(rank - 2))))
    for order in _CHANNELS_LAST.values() if lowering.keeps_format else ():
        alike = [x for x in operands[:2] if len(x.sizes) == len(order) == rank]
        if any(_is_dense_in(x, order) and not _is_dense_in(x, None) for x in alike):
            return dense_strides(shape, order)
    followed = operands if lowering.is_elementwise else operands[:1] if lowering.keeps_strides else []
    if memory_format in _CHANNELS_LAST:
        if len(shape) != len(_CHANNELS_LAST[memory_format]):
            raise OperandError.at(f"{memory_format} does not apply to a tensor of rank {len(shape)}")
        return dense_strides(shape, _CHANNELS_LAST[memory_format])
    return strides_after(shape, [] if memory_format is torch.contiguous_format else followed)


def _known(value: Any) -> Any:
    if isinstance(value, private.SYMBOLIC_TYPES):
        return value.node.number.python_value()
    return [_known(item) for item in value] if type(value) is list else value


def _with_known_integers(op: Op, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """A recorded number may stand for a Scalar. As a size or a dimension, it needs its value now."""
    integers = private.schema_of(op).integers
    if not integers:
        return args, kwargs
    names = private.schema_of(op).parameters
    return (
        tuple(_known(value) if name in integers else value for name, value in zip(names, args, strict=False)),
        {name: _known(value) if name in integers else value for name, value in kwargs.items()},
    )


@functools.cache
def _handler_for(op: Op) -> Handler:
    schema = private.schema_of(op)
    if schema.name in ("lift_fresh", "lift_fresh_copy"):
        return Dispatcher._lift
    if schema.name in ("empty_strided", "new_empty_strided") and not schema.outs:
        return Dispatcher._empty_strided
    if schema.name == "_local_scalar_dense":
        return Dispatcher._item
    if op is torch.ops.aten.index.Tensor:
        return Dispatcher._index
    if schema.name.startswith("profiler::"):
        return Dispatcher._profiler
    if schema.name in ("is_same_size", "is_pinned", "_has_compatible_shallow_copy_type"):
        return Dispatcher._metadata
    if torch.Tag.inplace_view in op.tags:
        return Dispatcher._view_in_place
    if schema.is_view or schema.name in aliases.UNDECLARED_VIEWS:
        return Dispatcher._view
    return Dispatcher.compute
