"""Memory that holds a tensor in a layout, and the graph values that do."""

from collections.abc import Sequence

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._ir.array import Array, graph
from torch_ext._ir.layout import Layout, full_type, geometry_in, native
from torch_ext._ir.sources import Lifted, Source


class Tiled(Lifted):
    """A device's buffer in a layout. Native code reads it as it is, and all else gets the plain tensor."""

    def __init__(self, stored: torch.Tensor, shape: Sequence[int], layout: Layout) -> None:
        self.stored = stored
        self.type = full_type(stored.dtype, shape, layout)

    @staticmethod
    def of(tensor: torch.Tensor, layout: Layout) -> "Tiled":
        """Tiles a copy of a CPU tensor."""
        with private.plain_torch():
            plain = tensor.detach().resolve_conj().resolve_neg()
            stored = torch.empty(geometry_in(layout, plain.shape).stored_elements, dtype=plain.dtype, device="cpu")
            tiled = Tiled(stored, plain.shape, layout)
            _C.layout.tile(tiled.type, plain.stride(), plain.data_ptr(), stored.data_ptr(), torch.get_num_threads())
        return tiled

    @property
    def tensor(self) -> torch.Tensor:  # type: ignore[override]
        """Returns a new, untiled copy."""
        with private.plain_torch():
            plain = torch.empty(self.type[1], dtype=self.stored.dtype, device="cpu")
            _C.layout.untile(
                self.type, plain.stride(), self.stored.data_ptr(), plain.data_ptr(), torch.get_num_threads()
            )
        return plain

    def for_native_code(self) -> Source:
        return Lifted(self.stored)

    def leaf(self) -> _C.Value:
        builder = _C.Builder()
        builder.set_line(_C.user_line())
        return _C.layout.data(builder, self.type, self)


def stored_as(value: Array, layout: Layout) -> Array:
    """Returns the value itself if it is already stored so, else a to_layout of it."""
    return Array.of(_C.layout.typed_as(graph.builder, value.value, native(layout)))


def raw_of(value: Array, layout: Layout) -> Array:
    return Array.of(_C.layout.raw(graph.builder, value.value, native(layout)))
