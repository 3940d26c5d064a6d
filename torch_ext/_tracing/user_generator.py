"""A `torch.Generator` of the user's as recorded state.

A draw is a call of ATen from one state to the next. So a backward pass can repeat it, and gets the same numbers.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._base.errors import OperandError
from torch_ext._ir.array import Array, WeakScalar
from torch_ext._ir.fallback import record_call
from torch_ext._ir.sources import Source
from torch_ext._ir.strides import Geometry
from torch_ext._storage.cells import CPU
from torch_ext._torch_private.patches import is_same_generator
from torch_ext._tracing.recording import Recording


class _State(Source):
    name = "a generator's state"

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        return self.generator.get_state()

    def is_like(self, other: Source) -> bool:
        return isinstance(other, _State) and is_same_generator(self.generator, other.generator)


class UserGenerator:
    """Holds the state while recording. As the program's epilogue, it gives the real generator the last one."""

    device = CPU

    def __init__(self, recording: Recording, generator: torch.Generator) -> None:
        self._recording, self.generator = recording, generator
        with private.plain_torch():
            self._like = generator.get_state()
        self.geometry = Geometry.dense(tuple(self._like.shape))
        self._cell = recording.add_input(_State(generator), self._like, self.geometry).cell
        recording.epilogues.append(self)

    def get_state(self) -> Array:
        return self._recording.scope.read(self._cell)

    def set_state(self, state: Array) -> None:
        if (state.dtype, state.shape) != (torch.uint8, self.geometry.sizes):
            raise OperandError.at("set_state takes a tensor that get_state gave")
        self._recording.scope.write(self._cell, state)

    def manual_seed(self, seed: Array) -> None:
        def state_for(real: int) -> list[torch.Tensor]:
            return [torch.Generator().manual_seed(real).get_state()]

        operand = WeakScalar(seed.value, seed.dtype, ()), Geometry((), ())
        self.set_state(record_call("Generator.manual_seed", state_for, [operand], results_like=[self._like])[0][0])

    def finals(self) -> list[Array]:
        return [self._cell.value]

    def commit(self, arguments: Sequence[Any], finals: Sequence[torch.Tensor]) -> None:
        self.generator.set_state(finals[0].cpu())


def user_generator(recording: Recording, generator: torch.Generator) -> UserGenerator | None:
    """Returns None in a decomposition or a later backward pass, which have no epilogue and use the real generator."""
    if recording.is_closed or recording.is_finished:
        return None
    found = (x for x in recording.epilogues if isinstance(x, UserGenerator))
    known = next((x for x in found if is_same_generator(x.generator, generator)), None)
    return known or UserGenerator(recording, generator)
