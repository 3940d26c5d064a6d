"""Records any ATen op, whatever it takes, returns and writes, as one call from the program."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._base.errors import UnsupportedError
from torch_ext._dispatch.direct_call import direct_arguments
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, WeakScalar
from torch_ext._ir.dtypes import MASK_DTYPES, NUMBER_DTYPES
from torch_ext._ir.fallback import ResultTypes, record_call
from torch_ext._ir.strides import Geometry
from torch_ext._ops.random import fresh_key
from torch_ext._ops.table import op_info
from torch_ext._torch_private import functorch
from torch_ext._torch_private.patches import is_default_generator
from torch_ext._tracing.concrete import evaluate
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording
from torch_ext._tracing.user_generator import user_generator

_SHAPE_ADVICE = (
    "The shape of this result cannot depend on data. "
    "State its size (output_size, minlength, num_classes), or use torch.where with a mask."
)


def needs_values(op: private.OpOverload, named: dict[str, Any]) -> bool:
    """Returns whether the shape of the result, or a Python value that it returns, depends on the data."""
    schema = private.schema_of(op)
    if schema.name == "index" or named.get("output_size") is not None:
        return False
    if schema.name == "linalg_lstsq":  # the other drivers give residuals only at full rank
        return named.get("driver") not in (None, "gelsy")
    if schema.name == "arange":
        return any(isinstance(x, private.SYMBOLIC_TYPES) for x in named.values())
    return schema.returns_python_values or not {
        torch.Tag.dynamic_output_shape,
        torch.Tag.data_dependent_output,
    }.isdisjoint(op.tags)


def with_known_masks(recording: Recording, indices: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Returns the indices with each mask replaced by the positions that it selects, which must be known now."""
    resolved: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in MASK_DTYPES:
            resolved.append(index)
            continue
        mask = evaluate(recording, recording.read(index), "Indexing with a mask", _SHAPE_ADVICE)
        with private.plain_torch():
            positions = mask.nonzero(as_tuple=True)
        resolved += map(recording.lift, positions)
    return resolved


def _run_now(recording: Recording, op: private.OpOverload, named: dict[str, Any], device: torch.device) -> Any:
    def known(value: Any) -> Any:
        if isinstance(value, private.SYMBOLIC_TYPES):
            return value.node.number.python_value()
        if isinstance(value, torch.Tensor):
            return evaluate(recording, recording.read(value), str(op), _SHAPE_ADVICE)
        return value

    arguments = private.tree_map(known, named) | ({"device": "cpu"} if "device" in named else {})
    if private.schema_of(op).written:
        raise UnsupportedError.at(f"{op} cannot write to out= in compiled code", "Use the result that it returns.")
    with private.plain_torch():
        result = op(**arguments)
    return private.tree_map(lambda x: recording.lift(x, device=device) if isinstance(x, torch.Tensor) else x, result)


@dataclasses.dataclass(frozen=True)
class _Operand:
    number: int


def _filled(pattern: Any, operands: Sequence[Any]) -> Any:
    if type(pattern) in (list, tuple):
        return [_filled(item, operands) for item in pattern]
    return operands[pattern.number] if type(pattern) is _Operand else pattern


@functools.lru_cache(maxsize=4096)
def _result_types_for(signature: Hashable) -> ResultTypes:
    return ResultTypes()


def record_aten_call(
    recording: Recording, op: private.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
) -> Any:
    schema = private.schema_of(op)
    named = dict(zip(schema.parameters, args, strict=False)) | kwargs
    if needs_values(op, named):
        return _run_now(recording, op, named, device)

    leaves, structure = private.tree_flatten(named)
    leaves = [int(x) if symbolic.is_symbolic(x) else x for x in leaves]
    leaves = [x.node.number if isinstance(x, private.SYMBOLIC_TYPES) else x for x in leaves]
    positions = [k for k, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    # A tensor that is given twice is one operand, so the op sees that it is.
    operands = list({id(leaves[k]): leaves[k] for k in positions}.values())
    numbering = {id(operand): number for number, operand in enumerate(operands)}
    wiring = [(k, numbering[id(leaves[k])]) for k in positions]
    template = [None if k in positions else leaf for k, leaf in enumerate(leaves)]
    marks = dict(wiring)
    pattern = private.tree_unflatten([_Operand(marks[k]) if k in marks else x for k, x in enumerate(leaves)], structure)
    # Elsewhere a recorded number acts as the Python number that the op's Scalar overload would get.
    stay_tensors = {
        id(x)
        for name, value in named.items()
        for x in private.tree_leaves(value)
        if name.startswith("ind") or type(value) is list
    }

    def written_in(arguments: dict[str, Any]) -> list[torch.Tensor]:
        return [x for name in schema.written for x in private.tree_leaves(arguments.get(name)) if x is not None]

    def function(*real: Any) -> list[torch.Tensor]:
        arguments = {name: _filled(value, real) for name, value in pattern.items()}
        if "device" in schema.parameters:
            arguments["device"] = next((x.device for x in real if isinstance(x, torch.Tensor)), "cpu")
        if owner:
            # The trial call has zeros for a state.
            arguments["generator"] = torch.Generator().set_state(real[-1]) if is_recorded else torch.Generator()
        with _seeded_by(real[-1]) if is_keyed else contextlib.nullcontext():
            result = _call(op, arguments)
        if is_recorded and type(result) is torch.Tensor and not (schema.written or owner):
            return [result]
        results, result_structure = private.tree_flatten(result)
        result_types.structure = result_structure, [isinstance(x, torch.Tensor) for x in results]
        fresh = [] if any(schema.returned) else [x for x in results if isinstance(x, torch.Tensor)]
        return written_in(arguments) + fresh + ([arguments["generator"].get_state()] if owner else [])

    def operand(tensor: torch.Tensor) -> tuple[Array, Geometry]:
        geometry = recording.view_of(tensor).geometry
        if isinstance(tensor, Number) and id(tensor) not in stay_tensors:
            return tensor.array(), geometry
        return recording.read(tensor), geometry

    values = [operand(tensor) for tensor in operands]
    draws = torch.Tag.nondeterministic_seeded in op.tags
    # A draw from the default generator is seeded by the recorded random state, and so can be repeated.
    is_keyed = draws and is_default_generator(named.get("generator"))
    if draws and not is_keyed and recording.randomness:
        raise functorch.NeedsTorchError("it draws from a generator of the user's")
    owner = user_generator(recording, named["generator"]) if draws and not is_keyed else None
    if is_keyed:
        values.append((WeakScalar(fresh_key().value, torch.int64, ()), Geometry((), ())))
    elif owner:
        values.append((owner.get_state(), owner.geometry))
    # Another library's op may be defined again, or have results that depend on its own state.
    is_pure = op.namespace == "aten"
    kinds = tuple((type(x), x.dtype, geometry.sizes, geometry.strides) for x, geometry in values)
    constants = tuple((type(x), x) for x in template)
    signature: Any = op, repr(structure), constants, tuple(wiring), kinds, torch.get_default_dtype()
    result_types = _result_types_for(signature) if is_pure else ResultTypes()
    is_recorded = False
    as_tensors = {id(x): k for k, x in enumerate(operands) if not isinstance(values[k][0], WeakScalar)}
    arguments = direct_arguments(op, private.tree_unflatten(leaves, structure), as_tensors)
    direct = None if arguments is None else (op, arguments)
    with _keeping_random_state(named["generator"]) if draws and not is_keyed else contextlib.nullcontext():
        results = record_call(str(op), function, values, is_pure=is_pure, result_types=result_types, direct=direct)
    is_recorded = True
    if owner:
        owner.set_state(results.pop()[0])

    targets = written_in(named)
    for target, (value, strides) in zip(targets, results, strict=False):
        view = recording.view_of(target)
        if value.shape == view.geometry.sizes:
            view.write(recording.scope, value)
        else:
            recording.rebind(target, recording.new_view(value, strides, device=device), f"out= of {op}")
    if any(schema.returned):
        return schema.results_among(named)
    result_structure, are_tensors = result_types.structure
    fresh = iter(results[len(targets) :])
    return private.tree_unflatten(
        [recording.new_tensor(*next(fresh), device=device) if is_tensor else None for is_tensor in are_tensors],
        result_structure,
    )


@contextlib.contextmanager
def _keeping_random_state(generator: torch.Generator) -> Iterator[None]:
    """Restores the generator afterwards, so that the trial call which finds an op's types uses up no numbers."""
    with private.plain_torch():
        state = generator.get_state()
    try:
        yield
    finally:
        with private.plain_torch():
            generator.set_state(state)


@contextlib.contextmanager
def _seeded_by(key: int) -> Iterator[None]:
    with _keeping_random_state(torch.default_generator):
        torch.default_generator.manual_seed(key)
        yield


def _call(op: private.OpOverload, arguments: dict[str, Any]) -> Any:
    schema = private.schema_of(op)
    if not op_info(op).takes_python_numbers:
        other = next((x for x in arguments.values() if isinstance(x, torch.Tensor)), None)
        for name in schema.tensors:
            number = arguments.get(name)
            if isinstance(number, int | float):
                dtype = NUMBER_DTYPES[type(number)] if other is None else torch.result_type(other, number)
                arguments[name] = torch.scalar_tensor(number, dtype=dtype, device="cpu")
    return op(**arguments)
