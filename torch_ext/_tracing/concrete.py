"""Gives Python the value of a recorded tensor, where that is the same at every step and every run."""

from typing import Any

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._backend.runner import Runner
from torch_ext._base.errors import DataDependenceError
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array
from torch_ext._ir.sources import Captured, Lifted, NumberArgument, have_same_bytes, strided_copy
from torch_ext._tracing.recording import Recording
from torch_ext._tracing.retrace import Retrace

BRANCH_ADVICE = (
    "Only code whose source Python can find is converted. In other code, choose with torch_ext.cond or torch.where."
)


def is_knowable(value: Array, *, keeps_state: bool = False) -> bool:
    """Returns whether it is the same at every step. With `keeps_state`, it must be so at the next call too."""
    leaves = value.value.leaves()
    if keeps_state and any(getattr(leaf.source, "is_state", False) for leaf in leaves or ()):
        return False
    kinds = (Captured, Lifted, NumberArgument, type(None))
    return leaves is not None and all(isinstance(leaf.source, kinds) for leaf in leaves)


def symbolic_size_behind(value: Array) -> Any:
    """Returns a symbolic size on which a knowable value depends, or None."""
    if not symbolic.state.symbols:
        return None
    context = _C.LoweringContext(_C.SpecialScalars.frozen, [value.value], [], [], [], [])
    count = context.computation("").symbol_count()
    sizes = (leaf.known_size for leaf in context.leaves())
    return next(filter(symbolic.is_symbolic, sizes), _C.sizes.symbol(count - 1) if count else None)


def evaluate(recording: Recording, value: Array, purpose: str, advice: str = BRANCH_ADVICE) -> torch.Tensor:
    """Returns the value as a real tensor. `purpose` completes "... needs a value" in the error."""
    if not is_knowable(value):
        raise DataDependenceError.at(
            f"{purpose} needs a value that is known only when the compiled code runs",
            "It depends on the loop, on an argument, on a random draw, or on a tensor that the body writes.",
            advice,
        )
    sources = [leaf.source for leaf in value.value.leaves() or ()]
    if floats := {source.position for source in sources if isinstance(source, NumberArgument)}:
        if recording.is_finished:
            raise DataDependenceError.at(
                f"{purpose} in a backward pass needs the value of a float argument", "Pass a tensor."
            )
        recording.specialisation.fixed_numbers |= floats
        raise Retrace(recording.specialisation)
    if (size := symbolic_size_behind(value)) is not None:
        recording.symbols.fix(size)
    with private.plain_torch():
        for source in sources:
            if recording.is_reused and isinstance(source, Captured):
                _assume_unchanged(recording, source.tensor)
        if value.value.is_leaf:
            source = value.value.source
            if source is None:
                return torch.scalar_tensor(value.value.number, dtype=value.dtype)
            if source.tensor.shape == value.shape:
                tensor: torch.Tensor = source.tensor.detach().clone().cpu()
                return tensor
        context = _C.LoweringContext(_C.SpecialScalars.device_data, [value.value], [], [], [], [])
        fetched = {x: strided_copy(x.tensor, "cpu") for x in sources if isinstance(x, Captured) and not x.tensor.is_cpu}
        return Runner(context, [value], [], purpose)((), fetched)[0]  # type: ignore[arg-type]


def _assume_unchanged(recording: Recording, tensor: torch.Tensor) -> None:
    seen = tensor.detach().clone()
    recording.assumptions.append(lambda _: have_same_bytes(tensor, seen))
