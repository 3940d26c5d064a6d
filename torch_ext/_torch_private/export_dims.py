"""Reads the `Dim`s of torch.export."""

import math
from typing import Any, NamedTuple

import torch


class VaryingSize(NamedTuple):
    """`factor * root + offset`."""

    root: str | None  # None: a size of its own, whose relations the recording finds
    lowest: int
    highest: float
    factor: int = 1
    offset: int = 0
    may_be_constant: bool = False


def _range(dim: Any) -> tuple[int, float]:
    return dim.min or 0, dim.max if type(dim.max) is int else math.inf


def is_dim(value: Any) -> bool:
    return isinstance(value, torch.export.Dim | type(torch.export.Dim.AUTO))


def read_dim(dim: Any) -> VaryingSize | None:
    """Returns None for one that is static."""
    if not isinstance(dim, torch.export.Dim):
        return (
            None
            if dim.type.name == "STATIC"
            else VaryingSize(None, *_range(dim), may_be_constant=dim.type.name == "AUTO")
        )
    if hasattr(dim, "root"):
        derived: Any = dim
        return VaryingSize(derived.root.__name__, *_range(derived.root), derived.fn(1) - derived.fn(0), derived.fn(0))
    return VaryingSize(dim.__name__, *_range(dim))
