"""Turns the links of a recording's cells into links of the storages that its results get."""

from collections.abc import Sequence

import torch

from torch_ext._device import storage as storages
from torch_ext._device.inputs import inputs_of
from torch_ext._device.links import Link, Memory, memory_of
from torch_ext._ir.array import Array, constant
from torch_ext._storage import aliases
from torch_ext._storage.cells import Cell, View
from torch_ext._tracing.device import ResultLinks
from torch_ext._tracing.recording import Recording


class DeviceResultLinks(ResultLinks):
    def __init__(self, recording: Recording, results: Sequence[torch.Tensor]) -> None:
        self.scalars: list[Array] = []
        self._inputs = inputs_of(recording).storages()
        self._own: dict[Cell, int] = {}  # the position of the result that is all of it
        self._links: dict[Cell | int, list[aliases.Link]] = {}  # a result that is part of a cell goes by its position
        for position, view in enumerate(map(recording.view_of, results)):
            if not view.cell.aliases or view.cell in self._inputs:
                continue
            self._links |= {cell: aliases.links_of(cell) for cell in aliases.ancestors(view.cell)}
            if view.is_whole and view.cell not in self._own:
                self._own[view.cell] = position
            else:
                self._links[position] = [aliases.Link(view.cell, view, constant(True, torch.bool), not view.recast)]
        cells = sorted((key for key in self._links if isinstance(key, Cell)), key=lambda cell: cell.number)
        self._order: list[Cell | int] = [*cells, *(key for key in self._links if isinstance(key, int))]
        for key in self._order:
            for link in self._links[key]:
                self.scalars += [*(pick.position for pick in link.view.picks if link.is_exact), link.holds]

    def apply(self, results: Sequence[torch.Tensor], scalars: Sequence[torch.Tensor]) -> None:
        computed = iter(storages.storage_of(scalar) for scalar in scalars)
        memories: dict[Cell | int, Memory] = {}

        def link_to(view: View, is_exact: bool) -> Link:
            picks = tuple((next(computed), pick.size, pick.stride) for pick in view.picks if is_exact)
            geometry = view.geometry if is_exact else None
            return Link(memories[view.cell], view.cell.geometry, geometry, picks, next(computed))

        for key in self._order:
            if isinstance(key, Cell) and key in self._inputs:
                memories[key] = memory_of(self._inputs[key])
        for key in self._order:
            if key in memories:
                continue
            position = self._own.get(key) if isinstance(key, Cell) else key
            like = key.value if isinstance(key, Cell) else results[key]
            memory = memories[key] = Memory(tuple(like.shape), like.dtype)
            for link in self._links[key]:
                memory.add(link_to(link.view, link.is_exact))
            if position is not None and storages.is_on_device(results[position]):
                memory.give_to(storages.storage_of(results[position]))


def links_among(recording: Recording, results: Sequence[torch.Tensor]) -> ResultLinks | None:
    links = DeviceResultLinks(recording, results)
    return links if links.scalars else None
