"""Describes a fallback for torch's C interface, through which it needs no Python.

That interface takes no Scalar and no generator. An op that has one, or that writes, goes through Python.
"""

from collections.abc import Mapping
from typing import Any

import torch

from torch_ext import _C
from torch_ext import _torch_private as private

Argument = _C.DirectArgument


class _NotDirectError(Exception):
    pass


def _argument(kind: str, value: Any, operands: Mapping[int, int]) -> Argument:
    outer, _, inner = kind.removesuffix("]").partition("[")
    if outer == "Optional":
        return Argument.optional([] if value is None else [_argument(inner, value, operands)])
    if outer == "List" and isinstance(value, list | tuple):
        return Argument.list([_argument(inner, item, operands) for item in value])
    if kind == "Tensor" and id(value) in operands:
        return Argument.operand(operands[id(value)])
    if kind in ("int", "bool") and type(value) in (int, bool):
        return Argument.integer(value)
    if kind == "float" and type(value) in (int, float):
        return Argument.real(value)
    if kind == "str" and type(value) is str:
        return Argument.text(value)
    raise _NotDirectError


def direct_arguments(
    op: private.OpOverload, named: Mapping[str, Any], operands: Mapping[int, int]
) -> list[Argument] | None:
    """Returns all of the op's arguments, or None. `operands` numbers the tensors by their ids."""
    parameters, results = private.declared_types(op)
    is_pure = not (private.schema_of(op).written or torch.Tag.nondeterministic_seeded in op.tags)
    if op.namespace != "aten" or not is_pure or set(results) != {"Tensor"}:
        return None
    try:
        return [_argument(kind, named.get(name, default), operands) for name, kind, default in parameters]
    except _NotDirectError:
        return None
