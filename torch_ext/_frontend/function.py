"""Records a function of tensors once, for `compile` and `lower`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._control.python_state import StateWatch
from torch_ext._ir.array import Array
from torch_ext._ir.dtypes import code_of
from torch_ext._ir.sources import FloatArgument, TensorArgument, geometry_of
from torch_ext._program.trace import Trace, make_trace
from torch_ext._tracing.number import FloatParameter
from torch_ext._tracing.recording import Recording, require_recordable


class RecordedFunction(NamedTuple):
    trace: Trace
    recording: Recording
    watch: StateWatch
    fixed_floats: frozenset[int]  # the positions of the float arguments that Python inspected


def _stand_in(recording: Recording, position: int, tensor: torch.Tensor) -> torch.Tensor:
    """Returns a recorded tensor for an argument, which the function may also know by a name that later calls do not
    share.
    """
    with private.plain_torch():
        require_recordable(tensor)
        geometry = geometry_of(tensor)._replace(offset=0)
    source = TensorArgument(position)
    return recording.stand_in(tensor, recording.add_input(source, tensor, geometry), source)


def _record_once(
    function: Callable[..., Any], arguments: Sequence[Any], structure: private.TreeSpec, is_reused: bool
) -> tuple[Trace, Recording]:
    def record(recording: Recording) -> tuple[Any, list[Array]]:
        given, declared = list(arguments), []
        stand_ins: dict[int, torch.Tensor] = {}
        for position, argument in enumerate(arguments):
            if isinstance(argument, torch.Tensor):
                # An exported program has a parameter for each argument, even if two examples are one tensor.
                if id(argument) not in stand_ins or not is_reused:
                    stand_ins[id(argument)] = _stand_in(recording, position, argument)
                    declared.append(recording.inputs[-1].leaf)
                given[position] = stand_ins[id(argument)]
            elif isinstance(argument, float) and position not in recording.specialisation.fixed_numbers:
                kind = code_of(torch.float64), ()
                declared.append(
                    Array.of(recording.builder.data(kind, _C.Origin.TENSOR, 0, (), FloatArgument(position)))
                )
                recording.float_sources.append(declared[-1].value.source)
                given[position] = FloatParameter.holding(declared[-1])
        args, kwargs = private.tree_unflatten(given, structure)
        return recording.call(function, *args, **kwargs), declared

    return make_trace(record, is_reused=is_reused, is_called=is_reused)


def record_function(
    function: Callable[..., Any], arguments: Sequence[Any], structure: private.TreeSpec, *, is_reused: bool
) -> RecordedFunction:
    """Records a call. `arguments` are the leaves of `(args, kwargs)`, which has this structure."""
    name = getattr(function, "__name__", type(function).__name__)
    roots = [("self" if isinstance(function, torch.nn.Module) else name, function), ("arguments", tuple(arguments))]
    watch = StateWatch(f"The compiled function {name}", roots, may_count=True)
    record_once = functools.partial(_record_once, function, arguments, structure, is_reused)
    trace, recording = watch.record(record_once, lambda pair: pair[0].fingerprint())
    return RecordedFunction(trace, recording, watch, frozenset(recording.specialisation.fixed_numbers))
