"""Makes the results of a call share storage with each other as the code's own tensors did.

The program gives one tensor for each such storage, and the results are made as views of that after it has run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext import _C
from torch_ext._ir import symbolic
from torch_ext._ir.strides import Geometry, are_interleaved, share_elements
from torch_ext._storage.aliases import links_of
from torch_ext._storage.cells import Cell, View
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private import autograd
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
        sizes, strides, (offset,) = _C.sizes.Shapes([*self.geometry[:2], self.geometry[2:]]).at(symbols)
        with torch.enable_grad():
            return (owner.detach() if self.is_detached else owner).as_strided(sizes, strides, offset)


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
        # Triples of a result, the output that says whether it is another's memory in this run, and where it is then.
        self._conditional: list[tuple[_Place, int, _Place]] = []
        self._first_scalar, self._links = len(self.outputs), recording.device.result_links(recording, self.outputs)
        self.outputs += map(recording.new_tensor, self._links.scalars if self._links else ())
        for cell, members in () if recording.device.is_lazy else groups.items():
            if cell.aliases and len(members) == 1:
                self._place_by_links(next(iter(members.values())), groups, places)
        self._places = [places[id(tensor)] for tensor in tensors]
        is_as_given = self._places == list(map(_Place, range(len(tensors))))
        self._is_needed = bool(self._conditional or self._links) or not is_as_given

    def __bool__(self) -> bool:
        return self._is_needed

    def _add(self, tensor: Tensor) -> int:
        self.outputs.append(tensor)
        return len(self.outputs) - 1

    def _place_together(self, members: list[Tensor]) -> dict[int, _Place]:
        views = (
            [] if len(members) == 1 or isinstance(members[0], Number) else list(map(self._recording.view_of, members))
        )
        if not _overlap(views):
            return {id(member): _Place(self._add(member)) for member in members}
        start = min(view.geometry.offset for view in views)
        span = max(view.geometry.offset + view.geometry.span for view in views) - start
        owner = next((x for x, view in zip(members, views, strict=True) if _fills(view, start, span)), None)
        most = max(members, key=lambda member: member.requires_grad)
        if owner is None or owner.requires_grad != most.requires_grad:
            owner = self._storage_of(most, start, span)
        if owner is None:
            return {id(member): _Place(self._add(member)) for member in members}
        output = self._add(owner)
        return {
            id(x): _Place(output)
            if x is owner
            else _Place(output, view.geometry._replace(offset=view.geometry.offset - start), not x.requires_grad)
            for x, view in zip(members, views, strict=True)
        }

    def _storage_of(self, member: Tensor, start: int, span: int) -> Tensor | None:
        """Returns that stretch of the member's storage as a vector, unless the storage has gaps that are not known."""
        recording = self._recording
        base = autograd.base_of(member)
        view = recording.view_of(base if member.requires_grad else member)
        geometry = view.cell.geometry
        if geometry.span != view.cell.value.size or geometry.repeats or (member.requires_grad and not view.is_whole):
            return None
        if not member.requires_grad:
            return RecordedTensor.over(view._replace(geometry=Geometry((span,), (1,), start)))
        order = sorted(range(len(geometry.sizes)), key=lambda dim: -geometry.strides[dim])
        first = start - geometry.offset
        with torch.enable_grad():
            flat: Tensor = recording.call(lambda: base.permute(order).view(-1)[first : first + span])
        return flat

    def _place_by_links(self, tensor: Tensor, groups: dict[Cell, dict[int, Tensor]], places: dict[int, _Place]) -> None:
        if type(tensor) is not RecordedTensor or not tensor.recorded_view.is_whole:
            return
        for link in links_of(tensor.cell):
            for other in groups.get(link.view.cell, {}).values() if link.is_exact and not link.view.picks else ():
                view, place = self._recording.view_of(other), places[id(other)]
                if view.is_same(link.view):
                    target = place
                elif view.is_whole and place.geometry is None and _fills(view, 0, view.geometry.span):
                    target = _Place(place.output, link.view.geometry, not tensor.requires_grad)
                else:
                    continue
                if other.requires_grad or not tensor.requires_grad:
                    flag = self._add(self._recording.new_tensor(link.holds))
                    self._conditional.append((places[id(tensor)], flag, target))

    def results(self, outputs: Sequence[Any], symbols: Sequence[int]) -> list[Any]:
        if self._links:
            self._links.apply(outputs[: self._first_scalar], outputs[self._first_scalar :])
        made = {place: place.among(outputs, symbols) for place in dict.fromkeys(self._places)}
        moved = set()
        for place, flag, target in self._conditional:
            if place not in moved and outputs[flag]:
                moved.add(place)
                made[place] = made[target] if target in made else target.among(outputs, symbols)
        return [made[place] for place in self._places]


def _fills(view: View, start: int, span: int) -> bool:
    """Returns whether the view is that stretch of its storage, in row-major order."""
    return view.geometry == Geometry.dense(view.geometry.sizes)._replace(offset=start) and view.geometry.span == span


def _may_share(first: Geometry, second: Geometry) -> bool:
    return not are_interleaved(first, second) if symbolic.state.symbols else share_elements(first, second)


def _overlap(views: Sequence[View]) -> bool:
    """Returns whether the views are at known places, and two have an element in common."""
    if any(view.picks or view.recast or view.cell.layout for view in views):
        return False
    end = 0
    earlier: list[Geometry] = []
    for view in sorted(views, key=lambda view: view.geometry.offset):
        if view.geometry.offset >= end:
            earlier = []
        elif any(_may_share(view.geometry, other) for other in earlier):
            return True
        earlier.append(view.geometry)
        end = max(end, view.geometry.offset + view.geometry.span)
    return False
