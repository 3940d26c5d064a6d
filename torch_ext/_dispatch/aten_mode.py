"""Records one ATen op: as a view, by its lowering, by a decomposition, or as a call into ATen."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import OperandError, UnsupportedError
from torch_ext._dispatch.aten_call import record_aten_call, with_known_masks
from torch_ext._dispatch.function_mode import needs_gradient
from torch_ext._dispatch.placement import is_dense_in, result_device, result_strides
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, NotLoweredError, zeros
from torch_ext._ir.dtypes import COMPLEX, COMPUTED, MASK_DTYPES, python_type
from torch_ext._ir.sources import is_sparse
from torch_ext._ir.strides import Geometry
from torch_ext._ops import views as aliases
from torch_ext._ops.indexing import require_mask_fits
from torch_ext._ops.lowering import Lowering
from torch_ext._ops.table import Kind, op_info
from torch_ext._storage.self_overlap import refuse_crossing
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private.patches import is_default_generator
from torch_ext._tracing.concrete import evaluate, is_knowable
from torch_ext._tracing.device import find_device
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording
from torch_ext._tracing.size_number import SizeNumber

Op = private.OpOverload
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[["AtenMode", Op, Args, Kwargs], Any]


class _Decomposing(threading.local):
    ops: tuple[Op, ...] = ()  # outermost first

    @property
    def may_call_aten(self) -> bool:
        return all(op_info(op).never_falls_back for op in self.ops)


decomposing = _Decomposing()


class AtenMode(private.DispatchMode):
    _has_unknown_strides = False  # of an operand of the op that is being lowered

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    @private.hidden_from_dynamo
    def __torch_dispatch__(self, func: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if not self.recording.is_user_code:
            return func(*args, **(kwargs or {}))
        if any(map(is_sparse, args)):
            return self.record(AtenMode._sparse, func, args, kwargs or {})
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
        self.recording.op_count += 1
        try:
            return handler(self, op, args, kwargs)
        except _C.RuleError as error:
            raise OperandError.at(f"{op} refuses its operands: {error}") from None
        except NotLoweredError:
            if decomposing.ops:
                raise
            raise UnsupportedError.at(f"This use of {op} is not supported in compiled code") from None

    def recording_inner_ops(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context in which to call a decomposition."""
        return self

    def _operand(self, value: Any, geometries: list[Geometry]) -> Any:
        """Returns the argument as a lowering takes it. Notes the geometry of each tensor."""
        if isinstance(value, torch.Tensor):
            if isinstance(value, Number):
                return value.array()
            view = self.recording.view_of(value)
            geometries.append(view.geometry)
            self._has_unknown_strides |= view.cell.has_unknown_strides
            return view.read(self.recording.scope)
        if type(value) in (list, tuple):
            return [self._operand(item, geometries) for item in value]
        is_scalar = isinstance(value, private.SYMBOLIC_TYPES) and not symbolic.is_symbolic(value)
        return value.node.number.array() if is_scalar else value

    def compute(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        info = op_info(op)
        if info.decomposition is not None:
            with self.recording_inner_ops():
                return info.decomposition(*args, **kwargs)
        args, kwargs = _with_known_integers(op, args, kwargs)
        device = result_device(op, args, kwargs)
        lowering = info.lowering
        if lowering is not None:
            try:
                return self._lower(lowering, op, args, kwargs, device)
            except NotLoweredError:
                pass
        if private.is_composite(op):
            with self.recording_inner_ops():
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if lowering is None or info.never_falls_back:
            try:
                return self.decompose(op, args, kwargs)
            except NotLoweredError:
                pass
        if not decomposing.may_call_aten:
            raise NotLoweredError
        return self._call_aten(op, args, kwargs, device)

    def compute_by_lowering(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        lowering = op_info(op).lowering
        if lowering is None:
            raise NotLoweredError
        return self._lower(lowering, op, args, kwargs, result_device(op, args, kwargs))

    def _call_aten(self, op: Op, args: Args, kwargs: Kwargs, device: torch.device) -> Any:
        lowering = None if self.recording.runs_eagerly_if_refused else op_info(op).checked_lowering
        tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
        if lowering is not None and not all(is_knowable(self.recording.read(x)) for x in tensors):
            with contextlib.suppress(NotLoweredError):
                return self._lower(lowering, op, args, kwargs, device)
        return record_aten_call(self.recording, op, args, kwargs, device)

    def _lower(self, lowering: Lowering, op: Op, args: Args, kwargs: Kwargs, device: torch.device) -> Any:
        schema = private.schema_of(op)
        geometries: list[Geometry] = []
        self._has_unknown_strides = False
        operands = [self._operand(value, geometries) for value in args]
        keywords = {name: self._operand(value, geometries) for name, value in kwargs.items() if name not in schema.outs}
        if is_default_generator(keywords.get("generator")):
            keywords.pop("generator", None)
        memory_format = keywords.pop("memory_format", None)
        if lowering.asks_if_contiguous:
            keywords["is_contiguous"] = is_dense_in(geometries[0], None)
        follows_unknown = self._has_unknown_strides and (lowering.is_elementwise or lowering.keeps_strides)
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
            else self.recording.new_tensor(x, result_strides(x, lowering, geometries, memory_format), device=device)
            for x in results
        ]
        for tensor in tensors if follows_unknown and memory_format in (None, torch.preserve_format) else ():
            if isinstance(tensor, RecordedTensor):
                tensor.cell.has_unknown_strides = True
        return (tuple(tensors) or None) if isinstance(result, tuple) else tensors[0]

    def _fit(self, value: Array, target: torch.Tensor, op: Op, lowering: Lowering) -> Array:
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
            self.recording.rebind(target, self.recording.new_view(value, device=view.cell.device), f"out= of {op}")
        else:
            raise OperandError.at(
                f"{op} cannot write its result of shape {list(value.shape)} "
                f"to a tensor of shape {list(view.geometry.sizes)}"
            )

    def decompose(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """Uses torch's decomposition, unless that needs ATen anyway: one call is better than several."""
        schema = private.schema_of(op)
        is_required = op_info(op).never_falls_back
        core_only = decomposing.may_call_aten and not (is_required or op_info(op).uses_torch_decomposition)
        decomposition = private.decomposition_of(op, core_only=core_only)
        is_in_place = schema.written == ("self",)
        if decomposition is None or op in decomposing.ops or (schema.written and not is_in_place and not is_required):
            raise NotLoweredError
        leaves = private.tree_leaves((args, kwargs))
        if not is_required and any(
            isinstance(x, torch.Generator) or (isinstance(x, torch.Tensor) and x.dtype not in COMPUTED | COMPLEX)
            for x in leaves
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
        """Clones each result that is a view of an operand, as the op itself returns new memory."""
        cells = {self.recording.cell_of(x) for x in operands if isinstance(x, torch.Tensor)}
        return private.tree_map(
            lambda x: x.clone() if isinstance(x, torch.Tensor) and self.recording.cell_of(x) in cells else x, result
        )

    def _index(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """Records `index`, with each mask evaluated now, as its count sets a shape."""
        tensor, indices = args
        dim = 0
        for index in indices:
            is_mask = index is not None and index.dtype in MASK_DTYPES
            if is_mask:
                require_mask_fits(tuple(index.shape), tuple(tensor.shape), dim)
            dim += index.ndim if is_mask else 1
        return self.compute(op, (tensor, with_known_masks(self.recording, indices)), kwargs)

    def _view(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        # A Function that returns its input makes a view of it under no_grad.
        if op is torch.ops.aten.detach.default or not torch.is_grad_enabled():
            self.recording.autograd.forks_history |= isinstance(args[0], torch.Tensor) and args[0].requires_grad
        if not isinstance(args[0], torch.Tensor):  # a Python number that autograd has saved
            with private.plain_torch():
                number = torch.tensor(args[0], dtype=torch.complex128 if type(args[0]) is complex else torch.float64)
            args = self.recording.lift(number), *args[1:]
        if op is torch.ops.aten.select.int and (position := aliases.position_in(args[2])) is not None:
            return aliases.record_pick(self.recording, args[0], args[1], position)
        if private.is_composite(op):  # as reshape, which may copy
            return self.compute(op, args, kwargs)
        return aliases.record_view(self.recording, op, *_with_known_integers(op, args, kwargs))

    def _view_in_place(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        return aliases.record_view_in_place(self.recording, op, *_with_known_integers(op, args, kwargs))

    def _lift(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """Records `torch.tensor(...)`, which is new at each step, or `from_numpy`, which shares the array's memory."""
        tensor = args[0]
        if type(tensor) is torch.Tensor and not tensor.is_cpu and (device := find_device(tensor.device)):
            return self.recording.lift(device.read(tensor, "torch.tensor"), device=tensor.device)
        if type(tensor) is not torch.Tensor or not tensor.untyped_storage().resizable():
            return tensor
        return self.recording.lift(tensor)

    def _empty_strided(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        *model, sizes, strides = _with_known_integers(op, args, kwargs)[0]
        if len(sizes) != len(strides) or min([0, *sizes, *strides]) < 0:
            raise OperandError.at(f"A tensor cannot have the sizes {sizes} with the strides {strides}")
        geometry, device = Geometry(tuple(sizes), tuple(strides)), result_device(op, args, kwargs)
        dtype = kwargs.get("dtype") or (model[0].dtype if model else torch.get_default_dtype())
        if geometry.is_nested and not geometry.repeats and geometry.span == math.prod(sizes):
            return self.recording.new_tensor(zeros(geometry.sizes, dtype), geometry.strides, device=device)
        storage = self.recording.new_view(zeros((geometry.span,), dtype), device=device)
        return RecordedTensor.over(storage._replace(geometry=geometry), self.recording.scope)

    def _item(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """Gives torch's C++ a Scalar for a tensor, as for `alpha=t` or `torch.full(shape, i)`."""
        if type(args[0]) is SizeNumber:
            return args[0].formula
        value = self.recording.read(args[0])
        # torch's backward formulas compute with their Scalars, and by then it is too late to fix a float argument.
        is_saved = needs_gradient(self.recording.operands) and is_knowable(value)
        if value.dtype not in COMPUTED or self.recording.wants_real_numbers or is_saved:
            known = evaluate(self.recording, value, "This use of a tensor as a number")
            with private.plain_torch():
                return known.item()
        return private.SymbolicNumber(Number.item_of(value), python_type(value.dtype)).wrapped()

    def _sparse(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if private.schema_of(op).returns_python_values and op_info(op).kind is not Kind.ITEM and len(args) == 1:
            return self._metadata(op, args, kwargs)
        rule = op_info(op).sparse_rule or (op.decompose if private.is_composite(op) else None)
        if rule is None:
            advice = "It can be transposed, and multiplied with a dense vector or matrix. Do the rest before."
            raise UnsupportedError.at(f"Compiled code cannot apply {op} to a sparse tensor", advice)
        with self.recording_inner_ops():
            return rule(*args, **kwargs)

    def _profiler(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        return op(*args, **kwargs)

    def _metadata(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        with private.plain_torch():
            return op(*args, **kwargs)


def _known(value: Any) -> Any:
    if isinstance(value, private.SYMBOLIC_TYPES):
        size = symbolic.as_symbolic(value)
        return size if symbolic.is_size(size) else value.node.number.python_value()
    return [_known(item) for item in value] if type(value) is list else value


def _with_known_integers(op: Op, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Replaces the recorded numbers that stand for sizes or dimensions by their values."""
    integers = private.schema_of(op).integers
    if not integers:
        return args, kwargs
    names = private.schema_of(op).parameters
    return (
        tuple(_known(value) if name in integers else value for name, value in zip(names, args, strict=False)),
        {name: _known(value) if name in integers else value for name, value in kwargs.items()},
    )


_HANDLER_OF_KIND: dict[Kind, Handler] = {
    Kind.VIEW: AtenMode._view,
    Kind.LIFT: AtenMode._lift,
    Kind.EMPTY_STRIDED: AtenMode._empty_strided,
    Kind.ITEM: AtenMode._item,
    Kind.INDEX: AtenMode._index,
    Kind.METADATA: AtenMode._metadata,
}


@functools.cache
def _handler_for(op: Op) -> Handler:
    if (kind := op_info(op).kind) is not None:
        return _HANDLER_OF_KIND[kind]
    if op.namespace == "profiler":
        return AtenMode._profiler
    if torch.Tag.inplace_view in op.tags:
        return AtenMode._view_in_place
    return AtenMode._view if op.is_view else AtenMode.compute
