"""Where the memory behind a data leaf comes from when the program runs."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_ext._record.strides import Geometry


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class Source:
    name = "a tensor"

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        """The tensor for one call, given that call's flat arguments."""
        raise NotImplementedError

    def is_like(self, other: "Source") -> bool:
        """Whether two recordings that have these in the same place are the same program."""
        return type(other) is type(self)


class Captured(Source):
    """A tensor from around the recorded code, read afresh at each run."""

    name = "a captured tensor"

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        return self.tensor

    def is_like(self, other: Source) -> bool:
        return isinstance(other, Captured) and other.tensor is self.tensor


class Lifted(Source):
    """The data of a `torch.tensor([...])` in the recorded code. Nobody else can see it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        return self.tensor

    def is_like(self, other: Source) -> bool:
        return isinstance(other, Lifted) and have_same_bytes(self.tensor, other.tensor)


class TensorArgument(Source):
    name = "an argument"

    def __init__(self, position: int) -> None:
        self.position = position

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        tensor: torch.Tensor = arguments[self.position]
        return tensor


class FloatArgument(Source):
    def __init__(self, position: int) -> None:
        self.position = position

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        return torch.scalar_tensor(arguments[self.position], dtype=torch.float64, device="cpu")


class RandomState(Source):
    """Drawn from torch's generator at each run, so `torch.manual_seed` repeats a run."""

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        return torch.empty((), dtype=torch.int64, device="cpu").random_()


def have_same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    def raw(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)

    return first.shape == second.shape and (first.numel() == 0 or torch.equal(raw(first), raw(second)))
