"""Where the memory behind a data leaf comes from when the program runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_ext import _C
from torch_ext._ir import symbolic
from torch_ext._ir.strides import Geometry

_C.connect_tensors(torch.Tensor, torch.Tensor.__dlpack_c_exchange_api__)

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
# The CPU tensors that mark_sharding has marked.
shardings = WeakIdKeyDictionary()


def geometry_of(tensor: torch.Tensor) -> Geometry:
    sizes, strides, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    if symbolic.state.symbols:
        sizes, strides = (tuple(map(symbolic.as_symbolic, numbers)) for numbers in (sizes, strides))
    return Geometry(sizes, strides, symbolic.as_symbolic(offset))


def is_sparse(value: object) -> bool:
    """Returns whether it is a sparse tensor, which recorded code holds as it does any other Python object."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout in _SPARSE  # type: ignore[attr-defined]


def as_parameter(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Returns the tensor as a program takes it: one whose elements overlap as the memory that it spans."""
    return (
        tensor
        if symbolic.is_symbolic(*shape) or tuple(tensor.shape) == tuple(shape)
        else tensor.as_strided(shape, (1,))
    )


def strided_copy(tensor: torch.Tensor, device: str | None = None) -> torch.Tensor:
    """Copies with the same strides, gaps included, and with any lazy conjugation or negation carried out."""
    stretch = tensor.detach().as_strided((geometry_of(tensor).span,), (1,))
    return stretch.clone().to(device).as_strided(tensor.shape, tensor.stride())


class Source:
    name = "a tensor"

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        """Returns the tensor for one call, given that call's flat arguments."""
        raise NotImplementedError

    def for_native_code(self) -> "Source":
        """Returns the memory that a leaf with a layout is read from."""
        return self

    def is_like(self, other: "Source") -> bool:
        """Returns whether two recordings that have these in the same place are the same program."""
        return type(other) is type(self)


class Captured(Source):
    """A tensor from around the recorded code, read afresh at each run."""

    name = "a captured tensor"

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        return self.tensor

    def freeze(self) -> None:
        """Keeps the tensor as it is now, for a program that runs later."""
        self.tensor = strided_copy(self.tensor)

    def is_like(self, other: Source) -> bool:
        return isinstance(other, Captured) and other.tensor is self.tensor


class Lifted(Source):
    """Memory that nobody else can see or change: a `torch.tensor([...])` in recorded code, or a device's buffer."""

    on_xla: Any = None  # the same values as XLA holds them, once it has been given them
    is_spilled = False  # from a sync that the program did not ask for

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        return self.tensor

    def is_like(self, other: Source) -> bool:
        return other is self or (isinstance(other, Lifted) and have_same_bytes(self.tensor, other.tensor))


class TensorArgument(Source):
    name = "an argument"

    def __init__(self, position: int) -> None:
        self.position = position

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        tensor: torch.Tensor = arguments[self.position]
        return tensor


class NumberArgument(Source):
    def __init__(self, position: int, dtype: torch.dtype, *, is_state: bool) -> None:
        self.position, self.dtype = position, dtype
        self.is_state = is_state  # the function itself advances it, so its value differs at each call

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        return torch.scalar_tensor(arguments[self.position], dtype=self.dtype, device="cpu")


class RandomState(Source):
    """A seed that is drawn from torch's generator at each run, so `torch.manual_seed` repeats a run."""

    _frozen: torch.Tensor | None = None
    advances = True  # false for a program that sets the generator's state itself

    def freeze(self) -> None:
        """Draws it now, for a program that runs later."""
        self._frozen = self.fetch(())

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        if self._frozen is not None:
            return self._frozen
        return draw_key(None if self.advances else torch.default_generator.clone_state())


def draw_key(generator: torch.Generator | None) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)


def have_same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    def raw(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)

    return first.shape == second.shape and (first.numel() == 0 or torch.equal(raw(first), raw(second)))
