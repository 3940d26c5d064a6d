"""The buffers behind a list that grows: reading a row, and writing some at the end, with gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_ext._autograd.cotangent import Cotangent, Cotangents
from torch_ext._base.errors import AliasError
from torch_ext._dispatch.indexing import pick
from torch_ext._ir.array import Array, Stretch, constant, emit, window
from torch_ext._staging.session import Session
from torch_ext._staging.values import Rows
from torch_ext._storage.history import AutogradNode, Edge, with_history
from torch_ext._tracing.extent import Extent
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import current

LISTED = (
    "A tensor is written in place that a list also holds, after a loop or a branch has appended it",
    "Append a clone of it.",
)


def item_at(rows: Rows, position: int | Number) -> Any:
    """Returns the item at a position that is known to be in range."""
    recording = current()
    with recording.running(user_code=True):
        if isinstance(position, Number):
            return rows.make_item([pick(buffer, 0, position.array()) for buffer in rows.buffers])
        return rows.make_item([buffer[position] for buffer in rows.buffers])


def mark_listed(session: Session, tensor: torch.Tensor) -> None:
    """Refuses writes to a tensor of which a list now holds a copy, also those of the next step."""
    cell = session.recording.cell_of(tensor)
    for shared in cell.aliases.sharing(cell) if cell.aliases else (cell,):
        scopes = session.recording.scopes
        loops = [x.scope for x in session.regions if x.is_loop and shared.scope in scopes[: scopes.index(x.scope)]]
        if loops and any(shared in scope.first_writes for scope in scopes[scopes.index(loops[0]) :]):
            raise AliasError.at(*LISTED)
        if not shared.why_read_only:
            shared.why_read_only = LISTED
            session.listed.append(shared)


def unwritten(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return current().new_tensor(emit("undefined", [], shape=shape, dtype=dtype), device=device)


def _starts(position: Array, rank: int) -> list[Array]:
    return [position, *[constant(0, torch.int64)] * (rank - 1)]


class _AppendBackward(AutogradNode):
    """Hands the buffer's gradient on as it is. No earlier append reads the rows that this one has written."""

    def __init__(
        self, edges: Sequence[Edge | None], position: Array, length: Array | None, shape: Sequence[int]
    ) -> None:
        super().__init__()
        self._edges, self._position, self._length, self._shape = edges, position, length, shape

    def edges(self) -> Sequence[Edge | None]:
        return self._edges

    def backward(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        recording, gradient = current(), gradients[0]
        whole, present = recording.read(gradient.tensor), gradient.present
        if self._length is None or self._shape[0] == 1:
            part = emit("dynamic_slice", [whole, *_starts(self._position, whole.ndim)], shape=self._shape)
        else:
            part = window(whole, [Stretch(0, self._position, self._length, self._shape[0])], constant(0, whole.dtype))
        if self._length is not None:
            present = self._length > 0 if present is None else present & (self._length > 0)
        return [gradient, Cotangent(recording.new_tensor(part, device=gradient.tensor.device), present)]


def appended(buffer: torch.Tensor, block: torch.Tensor, position: Extent, length: Extent) -> torch.Tensor:
    """Returns the buffer with the first `length` rows of `block` from `position` on.

    A single row is written even if the length turns out to be 0, so a buffer whose count varies has a spare row.
    """
    recording = current()
    whole = recording.read(buffer)
    count = min(length.bound, whole.shape[0])
    block = recording.call(lambda: block[:count]) if count < recording.read(block).shape[0] else block
    part, start = recording.read(block), position.array()
    starts, steps = _starts(start, whole.ndim), [1] * whole.ndim
    if length.known is not None or count == 1:
        whole = emit("update_slice", [whole, part, *starts], steps=steps)
    else:
        whole = emit("update_window", [whole, part, *starts, length.array()], dims=[0], steps=steps)
    made, edges = (
        recording.new_tensor(whole, device=recording.cell_of(buffer).device),
        list(map(recording.edge_of, (buffer, block))),
    )
    if not any(edges):
        return made
    return with_history(
        made, Edge(_AppendBackward(edges, start, None if length.known else length.array(), part.shape), 0)
    )
