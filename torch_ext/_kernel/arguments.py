"""Checks what a nest is called with, and finds its sizes."""

import operator
from collections.abc import Mapping, Sequence

import torch

from torch_ext._base.errors import ArgumentError, UnsupportedError
from torch_ext._C import nest as native
from torch_ext._ir.dtypes import type_text
from torch_ext._kernel.tensor import Tensor
from torch_ext._torch_private import is_forward_ad_active
from torch_ext._tracing.recording import require_plain

Bindings = dict[native.Expr, native.Expr]


def bindings_of(sizes: Mapping[str, int]) -> Bindings:
    return {native.size(name): native.Expr(value) for name, value in sizes.items()}


def checked_sizes(given: Mapping[str, int], names: Sequence[str]) -> dict[str, int]:
    for name, value in given.items():
        if name not in names:
            raise ArgumentError.at(f"The nest has no size {name}", f"Its sizes: {', '.join(names) or 'none'}.")
        if isinstance(value, bool | torch.Tensor) or not hasattr(value, "__index__") or not 0 <= value < 2**63:
            raise ArgumentError.at(f"The size {name} cannot be {value!r}", "Give an int that is not negative.")
    return {name: operator.index(value) for name, value in given.items()}


def _require_all(sizes: Mapping[str, int], names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in sizes]:
        raise ArgumentError.at(f"The value of {', '.join(missing)} is not known", f"Pass {missing[0]}=... as well.")


def dense_input(declared: Tensor, given: object) -> torch.Tensor:
    if not isinstance(given, torch.Tensor):
        raise ArgumentError.at(f"{declared.name} must be a tensor, but is a {type(given).__name__}")
    require_plain(given)
    if not given.is_cpu:
        raise ArgumentError.at(f"{declared.name} is on {given.device}, but a nest runs on CPU tensors")
    if given.dtype != declared.dtype or given.dim() != len(declared.shape):
        raise ArgumentError.at(f"The nest takes {declared}, but got {type_text(given.dtype, given.shape)}")
    if (given.requires_grad and torch.is_grad_enabled()) or is_forward_ad_active():
        raise UnsupportedError.at(f"A nest has no gradient, but {declared.name} needs one", "Detach it.")
    if given.numel() and not given.data_ptr():
        raise ArgumentError.at(f"The storage of {declared.name} has been freed")
    return given.resolve_neg().contiguous()


def shape_at(tensor: Tensor, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Returns the tensor's shape at these sizes, without the dimensions that have no end."""
    bindings = bindings_of(sizes)
    shape = tuple(extent.substitute(bindings).value or 0 for extent in tensor._extents if extent is not None)
    if any(extent < 0 for extent in shape):
        raise ArgumentError.at(f"{tensor} would have the shape {list(shape)}{_at(sizes)}")
    return shape


def infer_sizes(
    inputs: Sequence[Tensor], shapes: Sequence[Sequence[int]], given: Mapping[str, int], names: Sequence[str]
) -> dict[str, int]:
    """Solves each extent that is linear in one unknown size, and then checks them all."""
    equations = [
        (extent, actual)
        for tensor, shape in zip(inputs, shapes, strict=True)
        for extent, actual in zip(tensor._extents, shape, strict=True)
        if extent is not None
    ]
    # A plain `N` decides before `2 * N` does, so that the message blames the right dimension.
    equations.sort(key=lambda equation: str(equation[0]) not in names)
    sizes = dict(given)
    for _ in names:
        for extent, actual in equations:
            sizes |= _solve(extent.substitute(bindings_of(sizes)), actual, names)
    _require_all(sizes, names)
    for tensor, shape in zip(inputs, shapes, strict=True):
        if (expected := shape_at(tensor, sizes)) != tuple(shape):
            raise ArgumentError.at(f"{tensor} must have the shape {list(expected)}{_at(sizes)}, but has {list(shape)}")
    return sizes


def _solve(extent: native.Expr, actual: int, names: Sequence[str]) -> dict[str, int]:
    for name in names:
        slope, offset = extent.slope(native.size(name)), extent.substitute(bindings_of({name: 0})).value
        if slope and offset is not None:
            return {name: max((actual - offset) // slope, 0)}
    return {}


def _at(sizes: Mapping[str, int]) -> str:
    return " at " + ", ".join(f"{name} = {value}" for name, value in sizes.items()) if sizes else ""
