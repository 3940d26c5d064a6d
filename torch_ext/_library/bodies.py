"""Records a decomposition or a lowering as a closed function of its operands."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import CompositeError
from torch_ext._control.leaves import LeafType
from torch_ext._ir.array import Array
from torch_ext._ir.sources import RandomState, Source
from torch_ext._library.registry import Function
from torch_ext._program.trace import Trace, record_once
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording, active
from torch_ext._tracing.retrace import Specialisation, record_until_stable


class Call(NamedTuple):
    """A composite's arguments, without the values of its operands."""

    structure: private.TreeSpec  # of (args, kwargs)
    kinds: tuple[LeafType | None, ...]  # of its leaves. None stands for None.
    attributes: dict[str, Any]


class Body(NamedTuple):
    computation: _C.Computation
    result: Any  # as the function returned it, with a _Type for each tensor
    draws: bool  # if so, it takes a seed after its operands

    def same_result_as(self, other: "Body") -> bool:
        return repr(self.result) == repr(other.result)


def record_body(what: str, function: Function, call: Call, *, takes_seed: bool = False) -> Body | None:
    """Records the function, or returns None if it returns NotImplemented."""

    results: list[Any] = []
    specialisation = Specialisation()

    def record(recording: Recording) -> tuple[Any, Sequence[Array]]:
        recording.is_closed = True
        operands = [
            Array.of(recording.builder.data(k.code, _C.Origin.TENSOR, 0, (), Source())) for k in call.kinds if k
        ]
        values = iter(operands)
        args, kwargs = private.tree_unflatten(
            [kind and _operand(recording, next(values), kind, what) for kind in call.kinds], call.structure
        )
        if takes_seed:
            recording.next_random_state()
        results[:] = [recording.call(function, *args, **kwargs, **call.attributes)]
        return [leaf for leaf in private.tree_leaves(results) if isinstance(leaf, torch.Tensor)], operands

    def attempt() -> tuple[Trace, Recording]:
        recording = Recording(is_reused=True, specialisation=specialisation)
        return record_once(record, recording, is_called=False), recording

    # The ops of this recording pass through the modes of the one around it.
    with active.recording.running(user_code=False) if active.recording else contextlib.nullcontext():
        trace, recording = record_until_stable(specialisation, attempt)
    if recording.handles:
        raise CompositeError.at(f"{what} reads a tensor that is not one of its operands", "Pass it by position.")
    types = (_Type(output.dtype, output.shape) for output in trace.outputs)
    result = private.tree_map(lambda leaf: next(types) if isinstance(leaf, torch.Tensor) else leaf, results[0])
    if result is NotImplemented:
        return None
    return Body(trace.as_function(), result, any(isinstance(x.source, RandomState) for x in recording.inputs))


class _Type:
    """Stands for a tensor in a result. A LeafType is a tuple, which a pytree would look into."""

    def __init__(self, *kind: Any) -> None:
        self.kind = LeafType(*kind)

    def __repr__(self) -> str:
        return str(self.kind)


def result_from(body: Body, tensors: Sequence[Any]) -> Any:
    remaining = iter(tensors)
    return private.tree_map(lambda leaf: next(remaining) if isinstance(leaf, _Type) else leaf, body.result)


def _operand(recording: Recording, value: Array, kind: LeafType, what: str) -> RecordedTensor:
    if kind.is_number:
        return Number.holding(value)
    view = recording.new_view(value)
    view.cell.why_read_only = (f"{what} writes in place to an operand", "Return a new tensor instead.")
    return RecordedTensor.over(view)
