"""The buffers behind a list that grows: reading a row, and writing some at the end, with gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_ext._autograd.cotangent import Cotangent, Cotangents, any_present
from torch_ext._autograd.forward import Tangents, same_memory
from torch_ext._base.errors import AliasError
from torch_ext._dispatch.indexing import pick
from torch_ext._ir.array import Array, Shape, Stretch, constant, emit, window, zeros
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


class _Place(NamedTuple):
    """The rows of a buffer that one append writes. Putting them and taking them are each other's derivative."""

    position: Array
    length: Array | None  # if it varies
    block_shape: Shape
    buffer_shape: Shape

    def _tensor(self, value: Array, node: type["_Node"], *operands: torch.Tensor | None) -> torch.Tensor:
        recording = current()
        made = recording.new_tensor(value, device=next(recording.cell_of(x).device for x in operands if x is not None))
        edges = list(map(recording.edge_of, operands))
        return with_history(made, Edge(node(edges, self), 0)) if any(edges) else made

    def put(self, buffer: torch.Tensor | None, block: torch.Tensor | None) -> torch.Tensor:
        """None stands for zeros."""
        dtype = next(current().view_of(x).dtype for x in (buffer, block) if x is not None)
        whole, part = (
            zeros(shape, dtype) if x is None else current().read(x)
            for x, shape in ((buffer, self.buffer_shape), (block, self.block_shape))
        )
        starts, steps = _starts(self.position, whole.ndim), [1] * whole.ndim
        if self.length is None or self.block_shape[0] == 1:
            whole = emit("update_slice", [whole, part, *starts], steps=steps)
        else:
            whole = emit("update_window", [whole, part, *starts, self.length], dims=[0], steps=steps)
        return self._tensor(whole, _PutBackward, buffer, block)

    def take(self, buffer: torch.Tensor) -> torch.Tensor:
        whole = current().read(buffer)
        if self.length is None or self.block_shape[0] == 1:
            part = emit("dynamic_slice", [whole, *_starts(self.position, whole.ndim)], shape=self.block_shape)
        else:
            part = window(
                whole, [Stretch(0, self.position, self.length, self.block_shape[0])], constant(0, whole.dtype)
            )
        return self._tensor(part, _TakeBackward, buffer)


class _Node(AutogradNode):
    def __init__(self, edges: Sequence[Edge | None], place: _Place) -> None:
        super().__init__()
        self._edges, self._place = edges, place

    def edges(self) -> Sequence[Edge | None]:
        return self._edges

    @staticmethod
    def _result(tensor: torch.Tensor, present: Array | None, *, is_zeroed: bool = False) -> Cotangent:
        return Cotangent(tensor if torch.is_grad_enabled() else same_memory(tensor, None), present, is_zeroed)


class _PutBackward(_Node):
    """Hands the buffer's gradient on as it is. No earlier append reads the rows that this one has written."""

    def backward(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        gradient, present, length = gradients[0], gradients[0].present, self._place.length
        if length is not None:
            present = length > 0 if present is None else present & (length > 0)
        return [gradient, self._result(self._place.take(gradient.tensor), present)]

    def forward(self, tangents: Tangents) -> dict[int, Cotangent]:
        made = self._place.put(
            *(tangents[edge].zeroed() if edge and edge in tangents else None for edge in self._edges)
        )
        return {0: self._result(made, any_present(tangents.values()), is_zeroed=True)}


class _TakeBackward(_Node):
    def backward(self, gradients: dict[int, Cotangent], needed: Sequence[bool]) -> Cotangents:
        return [self._result(self._place.put(None, gradients[0].tensor), gradients[0].present)]

    def forward(self, tangents: Tangents) -> dict[int, Cotangent]:
        (tangent,) = tangents.values()
        return {0: self._result(self._place.take(tangent.tensor), tangent.present)}


def appended(buffer: torch.Tensor, block: torch.Tensor, position: Extent, length: Extent) -> torch.Tensor:
    """Returns the buffer with the first `length` rows of `block` from `position` on.

    A single row is written even if the length turns out to be 0, so a buffer whose count varies has a spare row.
    """
    recording = current()
    whole = recording.read(buffer)
    count = min(length.bound, whole.shape[0])
    block = recording.call(lambda: block[:count]) if count < recording.read(block).shape[0] else block
    count_now = None if length.known is not None else length.array()
    return _Place(position.array(), count_now, recording.read(block).shape, whole.shape).put(buffer, block)
