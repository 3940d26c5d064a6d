"""`composite`, and what a call of one does: inside a recording, on the device, and elsewhere."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch

from torch_ext import _torch_private as private
from torch_ext._autograd.composite import CompositeBackward
from torch_ext._base.errors import CompositeError, user_line
from torch_ext._control import leaves
from torch_ext._library import registry
from torch_ext._library.attributes import plain_value
from torch_ext._library.bodies import Call, result_from
from torch_ext._library.registry import Definition
from torch_ext._library.resolution import record_use
from torch_ext._storage import history as gradients
from torch_ext._storage.cells import CPU
from torch_ext._torch_private import dynamo
from torch_ext._tracing.device import device_of
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.number import Number, as_python_number
from torch_ext._tracing.recording import Recording, active

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_parameters_of = functools.cache(lambda function: inspect.signature(function).parameters)


class Use:
    """One call, with its arguments sorted into operands and attributes."""

    def __init__(self, definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.definition = definition
        self.draws = False  # known once it is recorded
        parameters = _parameters_of(definition.body)
        by_position = [name for name, x in parameters.items() if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        defaults = {
            name: x.default
            for name, x in parameters.items()
            if x.default is not x.empty and x.kind is not x.POSITIONAL_ONLY and name not in by_position[: len(args)]
        }
        named = {
            name: x
            for name, x in kwargs.items()
            if name in by_position and isinstance(x, torch.Tensor) and not isinstance(x, Number)
        }
        self.attributes = {
            name: plain_value(x, f"{name} of {definition.name}")
            for name, x in (defaults | kwargs).items()
            if name not in named
        }
        self.operands, self.structure = private.tree_flatten((args, named))
        for operand in self.operands:
            if not (operand is None or isinstance(operand, torch.Tensor) or as_python_number(operand) is not None):
                raise CompositeError.at(
                    f"An operand of {definition.name} must be a tensor or a number, but is a {type(operand).__name__}",
                    "Pass an attribute by keyword.",
                )

    def run_body(self, operands: Sequence[Any]) -> Any:
        args, kwargs = private.tree_unflatten(operands, self.structure)
        return self.definition.body(*args, **kwargs, **self.attributes)

    def record(self, recording: Recording) -> Any:
        recording.builder.set_line(user_line())
        kinds = [leaves.type_of(recording, operand, "An operand") for operand in self.operands]
        values = [
            leaves.array_of(recording, operand, kind)
            for operand, kind in zip(self.operands, kinds, strict=True)
            if kind
        ]
        call = Call(self.structure, tuple(kind and kind._replace(device=CPU) for kind in kinds), self.attributes)
        body, results = record_use(self.definition, call, values)
        self.draws = body.draws
        device = next((kind.device for kind in kinds if kind and kind.device != CPU), CPU)
        return result_from(body, [recording.new_tensor(result, device=device) for result in results])


def _with_gradient(use: Use, recording: Recording, result: Any) -> Any:
    edges = list(map(recording.edge_of, use.operands))
    if not (torch.is_grad_enabled() and any(edges)):
        return result
    what = f"backward through {use.definition.name}, which draws random numbers or has a side effect,"
    is_repeatable = not (use.draws or use.definition.side_effect)
    node = CompositeBackward(use.run_body, use.operands) if is_repeatable else gradients.ErrorNode(what, edges)
    use.operands = []
    flat, structure = private.tree_flatten(result)
    for k, leaf in enumerate(flat):
        if isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
            flat[k] = gradients.with_history(leaf, gradients.Edge(node, k))
    return private.tree_unflatten(flat, structure)


@dynamo.never_traced
@private.hidden_from_dynamo
def call_composite(definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    use = Use(definition, args, kwargs)
    if any(isinstance(operand, DynamicTensor) for operand in use.operands):
        # A decomposition has one signature, whose sizes are fixed.
        return definition.body(*args, **kwargs)
    if active.recording is not None:
        with active.recording.running(user_code=False):
            return _with_gradient(use, active.recording, use.record(active.recording))

    return device_of(use.operands).call_composite(use, lambda: definition.body(*args, **kwargs))


def composite(
    name: str, version: int = 0, side_effect: bool = False
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Makes a function one named op, which an exported program keeps as a `stablehlo.composite`.

    Positional arguments are its operands, and keywords its attributes. The docstring states its meaning. The body is
    one implementation, the decomposition, recorded once for each signature. Outside a recording it is a plain function.

    An op with a `side_effect` is never removed, merged, hoisted or reordered against another.
    """
    registry.check_name(name)
    if type(version) is not int or not 0 <= version < 2**31:
        raise CompositeError.at(f"The version of {name} must be an int that is not negative, but is {version!r}")

    def decorate(body: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        definition = Definition(name, version, bool(side_effect), body)
        registry.define(definition)

        @functools.wraps(body)
        def op(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            if dynamo.is_making_one_graph() and not definition.side_effect:
                return cast(_Result, definition.body(*args, **kwargs))
            result: _Result = call_composite(definition, args, kwargs)
            return result

        return op

    return decorate
