"""Calls of ATen's tuned kernels from compiled code. They need no Python, and are no fallbacks."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._base.options import current_options
from torch_ext._ir.array import Array, NotLoweredError, Shape, graph
from torch_ext._ir.dtypes import NATIVE, code_of


def _text(argument: Any) -> str:
    """Returns an argument in the syntax of csrc/ir/aten_arguments.h."""
    if isinstance(argument, Array):
        return "Tensor"
    if isinstance(argument, list | tuple):
        return str([int(item) for item in argument])
    return repr(int(argument) if isinstance(argument, bool) else argument)


def require_native() -> None:
    """Leaves a kernel that has no StableHLO form to fall back on XLA."""
    if current_options().backend != "native":
        raise NotLoweredError


def call_own_kernel(name: str, arguments: Mapping[str, Any], dtype: torch.dtype, shape: Shape) -> Array:
    """Calls one of the kernels in csrc/ir/aten_arguments.h."""
    operands = [argument.value for argument in arguments.values() if isinstance(argument, Array)]
    texts = [f"{parameter}={_text(argument)}" for parameter, argument in arguments.items()]
    return Array.of(graph.builder.aten(f"torch_ext::{name}", operands, texts, 1, [0], (code_of(dtype), shape)))


def call_kernel(
    op: private.OpOverload,
    arguments: Sequence[Any],
    shapes: Sequence[Shape | None],
    dtype: torch.dtype | None = None,
    *,
    takes_integers: bool = False,
) -> list[Array]:
    """Returns the results that `shapes` has a shape for, all in one dtype: by default, the first operand's.

    The call is a primitive, which passes move and drop. So the op must be pure, and must accept these arguments
    whatever the tensors hold. An optional argument can only be None.
    """
    schema = private.schema_of(op)
    operands = [argument for argument in arguments if isinstance(argument, Array)]
    if operands[0].dtype not in (NATIVE if takes_integers else (torch.float32, torch.float64)):
        raise NotLoweredError
    kept = {position: shape for position, shape in enumerate(shapes) if shape is not None}
    sizes = [math.prod(shape) for shape in kept.values()]
    whole = Array.of(
        graph.builder.aten(
            f"aten::{schema.name}",
            [operand.value for operand in operands],
            [f"{name}={_text(argument)}" for name, argument in zip(schema.parameters, arguments, strict=True)],
            len(shapes),
            list(kept),
            (code_of(dtype or operands[0].dtype), next(iter(kept.values())) if len(kept) == 1 else (sum(sizes),)),
        )
    )
    if len(kept) == 1:
        return [whole]
    starts = itertools.accumulate(sizes, initial=0)
    return [whole.narrow(0, next(starts), math.prod(shape)).reshape(shape) for shape in kept.values()]
