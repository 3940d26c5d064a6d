"""Gradients that may be absent.

Eager autograd sends nothing back through a value that a run did not use. Zeros would not do: they turn into NaN at a
root or a logarithm of 0, and an optimizer would take a step with them. So a gradient has a flag where need be.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from torch_ext import _C
from torch_ext._ir.array import Array, constant
from torch_ext._tracing.dynamic_tensor import new_tensor, read, sizes_of
from torch_ext._tracing.recording import current


class Cotangent(NamedTuple):
    tensor: torch.Tensor
    present: Array | None = None  # None: in every run
    is_zeroed: bool = False  # where it is absent, the tensor holds zeros rather than anything

    def zeroed(self) -> torch.Tensor:
        """Returns the tensor with zeros where it is absent."""
        if self.present is None or self.is_zeroed:
            return self.tensor
        return torch.where(current().new_tensor(self.present, device=self.tensor.device), self.tensor, 0)

    def flag(self) -> Array:
        return constant(True, torch.bool) if self.present is None else self.present


Cotangents = Sequence[Cotangent | None]


def any_present(parts: Iterable[Cotangent]) -> Array | None:
    flags = {_stamp(part): part.present for part in parts}
    return None if None in flags else functools.reduce(operator.or_, flags.values())


def _stamp(part: Cotangent) -> tuple[int, int] | None:
    return None if part.present is None else part.present.value.stamp


def add_arrays(total: Array, addend: Array) -> Array:
    recording = current()
    if total.dtype in (torch.float32, torch.float64):
        return Array.of(_C.gradient.accumulate(recording.builder, total.value, addend.value))
    return recording.read(recording.new_tensor(total) + recording.new_tensor(addend))


def _add(total: torch.Tensor, addend: torch.Tensor) -> torch.Tensor:
    sizes = sizes_of(total)
    if total.requires_grad or addend.requires_grad or sizes != sizes_of(addend):
        return total + addend
    return new_tensor(add_arrays(read(total), read(addend)), sizes, device=total.device)


def total_of(parts: Sequence[Cotangent]) -> Cotangent:
    if len(set(map(_stamp, parts))) > 1:
        return Cotangent(functools.reduce(_add, (part.zeroed() for part in parts)), any_present(parts), True)
    total = functools.reduce(_add, (part.tensor for part in parts))
    return Cotangent(total, parts[0].present, all(part.is_zeroed for part in parts))
