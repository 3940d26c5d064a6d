"""Records an op that meets a size which varies: by a rule, as simpler ops, or checked to have its usual size."""

from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._dispatch.aten_mode import Args, AtenMode, Handler, Kwargs, Op, decomposing
from torch_ext._dispatch.placement import result_device
from torch_ext._ir.array import NotLoweredError, ignores_padding
from torch_ext._ops.dynamic.compute import Call, rule_for
from torch_ext._ops.table import op_info
from torch_ext._ops.views import inference_mode_of
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private.sizes import as_size, extent_in
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.number import Number
from torch_ext._tracing.slices import extent_of, is_size


def _varies(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(_varies, value))
    return isinstance(value, DynamicTensor) or extent_in(value) is not None


class DynamicShapeMode(AtenMode):
    def record(self, handler: Handler, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if self.recording.has_dynamic_sizes and (_varies(args) or _varies(list(kwargs.values()))):
            return super().record(lambda *_: self._record_varying(handler, op, args, kwargs), op, args, kwargs)
        if (
            self.recording.has_dynamic_sizes or self.recording.extent_by_stamp
        ) and op is torch.ops.aten._local_scalar_dense.default:
            # A size that the user has read goes back to torch as one.
            is_integer = isinstance(args[0], Number) and args[0].dtype is torch.int64
            if is_integer and is_size(extent := extent_of(args[0].array())):
                self.recording.has_dynamic_sizes = True
                return as_size(extent)
        return super().record(handler, op, args, kwargs)

    def _record_varying(self, handler: Handler, op: Op, args: Args, kwargs: Kwargs) -> Any:
        schema = private.schema_of(op)
        if handler is AtenMode._metadata or op_info(op).decomposition is not None:
            return handler(self, op, args, kwargs)
        if (decomposition := op_info(op).dynamic_decomposition) is not None:
            with self.recording_inner_ops():
                return decomposition(*args, **kwargs)
        is_scalar_only = not any(
            _varies(value) and (name in schema.integers or not isinstance(value, torch.SymInt))
            for name, value in (*zip(schema.parameters, args, strict=False), *kwargs.items())
        )
        if is_scalar_only and schema.name != "arange":
            return handler(self, op, args, kwargs)
        for attempt in (self._by_rule, self._as_simpler_ops):
            try:
                return attempt(op, args, kwargs)
            except NotLoweredError:
                pass
        targets = {id(x): x for x in private.tree_leaves((args, kwargs)) if isinstance(x, DynamicTensor)}
        fixed = {key: RecordedTensor.over(x.fixed_view(str(op))) for key, x in targets.items()}
        args, kwargs = private.tree_map(
            lambda x: extent.assume_usual(str(op)) if (extent := extent_in(x)) is not None else fixed.get(id(x), x),
            (args, kwargs),
        )
        originals = {id(twin): targets[key] for key, twin in fixed.items()}
        return private.tree_map(lambda x: originals.get(id(x), x), handler(self, op, args, kwargs))

    def _by_rule(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        schema = private.schema_of(op)
        if view_rule := op_info(op).dynamic_view_rule:
            with inference_mode_of(args[0]):
                return view_rule(op, *args, **kwargs)
        rule = rule_for(op)
        if rule is None:
            raise NotLoweredError
        named = dict(zip(schema.parameters, args, strict=False)) | kwargs
        return rule(Call(op, named, frozenset(kwargs), result_device(op, args, kwargs), self._compute_padded))

    def _compute_padded(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """Records an op on padded values. A reduction needs its lowering, which alone leaves the padding out."""
        return self.compute_by_lowering(op, args, kwargs) if ignores_padding() else self.compute(op, args, kwargs)

    def _as_simpler_ops(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if private.is_composite(op):
            with self.recording_inner_ops():
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        sizes = [size for x in private.tree_leaves((args, kwargs)) if isinstance(x, DynamicTensor) for size in x.sizes]
        if all(size.is_usual for size in sizes) and not decomposing.ops:
            raise NotLoweredError
        try:
            return self.decompose(op, args, kwargs)
        except AttributeError:  # some of torch's decompositions take every SymInt for one of Dynamo's
            raise NotLoweredError from None
