"""CPU memory that the device reads where it lies, for a view or a stream of it.

The device is lazy and cannot see writes to that memory, so what reads it must not wait: a small source is copied for
each op, and an op on a large one runs at once. Only a result that is too large to be wanted whole stays pending.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_ext._base.errors import StateError
from torch_ext._ir.sources import Captured, geometry_of
from torch_ext._torch_private import autograd

MAX_COPIED_BYTES = 4 << 20
MAX_PROMPT_RESULT_BYTES = 16 << 20


class Borrowed(Captured):
    name = "the source of a view or a stream"

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self.is_large = geometry_of(tensor).span * tensor.element_size() > MAX_COPIED_BYTES
        self._version = autograd.version_of(tensor)

    @property
    def is_stale(self) -> bool:
        return self.is_large and autograd.version_of(self.tensor) != self._version

    def freeze(self) -> None:
        if not self.is_large:
            super().freeze()

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        if self.is_stale:
            raise StateError.at(
                "The source of a stream was written in place before a pending op had read it",
                "Call torch_ext.sync() before the write.",
            )
        return self.tensor
