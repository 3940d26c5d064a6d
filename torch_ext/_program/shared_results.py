"""Makes the results of a call share storage with each other as the code's own tensors did.

The program gives one tensor for each such storage, and the results are made as views of that after it has run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext._ir.sources import geometry_of
from torch_ext._ir.strides import Geometry, any_overlap, relocated
from torch_ext._program.joined_outputs import JoinedOutputs, at_sizes
from torch_ext._storage.cells import Cell
from torch_ext._storage.joining import fills, have_one_history
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording


class _Place(NamedTuple):
    """Where one result lies among the program's outputs."""

    output: int
    geometry: Geometry | None = None  # within that output. None: the output itself.
    is_detached: bool = False

    def among(self, outputs: Sequence[Tensor], symbols: Sequence[int]) -> Tensor:
        owner = outputs[self.output]
        if self.geometry is None:
            return owner
        geometry, dense = at_sizes(self.geometry, symbols), Geometry.dense(tuple(owner.shape))
        # Joining may have made the owner a view. One that no strides can follow would be a copy in eager too.
        moved = relocated(geometry, dense, geometry_of(owner))
        with torch.enable_grad():
            owner = owner.detach() if self.is_detached else owner
            if moved is None:
                return owner.clone(memory_format=torch.contiguous_format).as_strided(*geometry)
            return owner.as_strided(*moved)


class SharedResults:
    def __init__(self, recording: Recording, tensors: Sequence[Tensor]) -> None:
        self._recording = recording
        self.outputs: list[Tensor] = []
        groups: dict[Cell, dict[int, Tensor]] = {}
        for tensor in tensors:
            groups.setdefault(recording.cell_of(tensor), {})[id(tensor)] = tensor
        places: dict[int, _Place] = {}
        for members in groups.values():
            places |= self._place_together(list(members.values()))
        self._places = [places[id(tensor)] for tensor in tensors]
        self._count, self._links = len(self.outputs), recording.device.result_links(recording, self.outputs)
        self.outputs += map(recording.new_tensor, self._links.scalars if self._links else ())
        self._joined = JoinedOutputs(
            recording, self.outputs[: self._count], lambda x: self._add(recording.new_tensor(x))
        )
        is_as_given = self._places == list(map(_Place, range(len(tensors))))
        self._is_needed = bool(self._joined or self._links) or not is_as_given

    def __bool__(self) -> bool:
        return self._is_needed

    def _add(self, tensor: Tensor) -> int:
        self.outputs.append(tensor)
        return len(self.outputs) - 1

    def _place_together(self, members: list[Tensor]) -> dict[int, _Place]:
        """Makes tensors of one cell views of one of them, if that holds all the others and has their history."""
        owner = self._owner_among(members) if len(members) > 1 and not isinstance(members[0], Number) else None
        if owner is None:
            return {id(member): _Place(self._add(member)) for member in members}
        output, start = self._add(owner), self._recording.view_of(owner).geometry.offset
        places = {id(owner): _Place(output)}
        for x in members:
            geometry = self._recording.view_of(x).geometry
            places.setdefault(
                id(x), _Place(output, geometry._replace(offset=geometry.offset - start), not x.requires_grad)
            )
        return places

    def _owner_among(self, members: list[Tensor]) -> Tensor | None:
        views = list(map(self._recording.view_of, members))
        if any(view.picks or view.recast or view.cell.layout for view in views):
            return None
        if not any_overlap(view.geometry for view in views):
            return None
        if not have_one_history(members) or self._recording.autograd.hooks:
            return None
        start = min(view.geometry.offset for view in views)
        span = max(view.geometry.offset + view.geometry.span for view in views) - start
        candidates = [x for x in members if x.requires_grad] or members
        return next((x for x in candidates if fills(self._recording.view_of(x).geometry, start, span)), None)

    def results(self, given: Sequence[Any], symbols: Sequence[int]) -> list[Any]:
        outputs = list(given)
        if self._links:
            self._links.apply(outputs[: self._count], outputs[self._count :])
        if self._joined:
            self._joined.join(outputs, symbols)
        made = {place: place.among(outputs, symbols) for place in dict.fromkeys(self._places)}
        return [made[place] for place in self._places]
