"""The storages of the lazy device that one recording has met, each as a cell."""

import weakref
from typing import NamedTuple

import torch

from torch_ext import _C
from torch_ext._base.errors import UnsupportedError
from torch_ext._device import storage as storages
from torch_ext._device.borrowing import Borrowed
from torch_ext._device.pending import Write
from torch_ext._ir.array import Array
from torch_ext._ir.sources import geometry_of
from torch_ext._ir.strides import Geometry
from torch_ext._storage.cells import Cell, View
from torch_ext._storage.layout_views import Alias
from torch_ext._storage.recasts import recast
from torch_ext._tracing.recording import Recording


class _DeviceCell(NamedTuple):
    storage: _C.Storage
    cell: Cell
    before: _C.Value


class DeviceInputs:
    def __init__(self, recording: Recording) -> None:
        self._recording: Recording = weakref.proxy(recording)  # a cycle would keep the inputs' memory alive
        self._cells: dict[int, _DeviceCell] = {}  # by the storage's address
        self._borrowed: dict[object, View] = {}
        self.aliases: dict[_C.Storage, View] = {}  # the views and streams

    def view_of(self, tensor: torch.Tensor) -> View:
        """Returns the tensor as a view of its storage's cell, which starts with its value, computed or not."""
        storage = storages.storage_of(tensor)
        if storage.alias is not None:
            if storage not in self.aliases:
                self.aliases[storage] = self._view_through(storage.alias)
            return self._part_of_alias(self.aliases[storage], tensor)
        if storage.address not in self._cells:
            storages.adopt_type(storage, tensor)
            value = storage.value
            cell = Cell(
                Array.of(value), storages.geometry_of_storage(storage), self._recording.scopes[0], storages.handle()
            )
            cell.sharding, cell.layout = storage.sharding, storage.layout
            self._cells[storage.address] = _DeviceCell(storage, cell, value)
        cell, geometry, dtype = self._cells[storage.address].cell, geometry_of(tensor), tensor.dtype
        view = View(cell, geometry, dtype)
        if dtype is not cell.value.dtype:
            flat = View(cell, Geometry.dense((cell.value.size,)), cell.value.dtype)
            count = cell.value.size * flat.dtype.itemsize // dtype.itemsize
            view = recast(flat, "view", Geometry.dense((count,)), dtype)._replace(geometry=geometry)
        for name, applies in (("_conj", tensor.is_conj()), ("_neg_view", tensor.is_neg())):
            view = recast(view, name, geometry, dtype) if applies else view
        return view

    def _view_through(self, alias: Alias) -> View:
        source = alias.source
        if not source.is_cpu:
            return alias.layout_view.over(self.view_of(source), alias.geometry)
        memory = (Borrowed, source.data_ptr(), source.dtype, geometry_of(source), source.is_conj(), source.is_neg())
        if memory not in self._borrowed:
            self._borrowed[memory] = self._recording.add_input(Borrowed(source), source, geometry_of(source))
            self._borrowed[memory].cell.device = storages.handle()
        return alias.layout_view.over(self._borrowed[memory], alias.geometry)

    @staticmethod
    def _part_of_alias(whole: View, tensor: torch.Tensor) -> View:
        geometry, dtype = geometry_of(tensor), tensor.dtype
        if dtype.itemsize != whole.dtype.itemsize:
            raise UnsupportedError.at(
                f"A view or a stream of {whole.dtype} cannot be seen as {dtype}", "Clone it first."
            )
        view = whole._replace(geometry=geometry)
        flags = {"view": dtype is not whole.dtype, "_conj": tensor.is_conj(), "_neg_view": tensor.is_neg()}
        for name, applies in flags.items():
            view = recast(view, name, geometry, dtype) if applies else view
        return view

    def borrowed(self) -> list[tuple[Cell, Borrowed]]:
        return [(x.cell, x.source) for x in self._recording.inputs if isinstance(x.source, Borrowed)]

    def cells(self) -> list[Cell]:
        return [known.cell for known in self._cells.values()]

    def is_a_storages_value(self, value: Array) -> bool:
        return any(value.value.is_same(known.before) for known in self._cells.values())

    def writes(self) -> list[Write]:
        """Returns what the recorded code has done to the storages of the device."""
        return [
            Write(storage, before, storages.as_own_value(cell.value, is_shared=self.is_a_storages_value(cell.value)))
            for storage, cell, before in self._cells.values()
            if cell in self._recording.scopes[0].first_writes
        ]


def inputs_of(recording: Recording) -> DeviceInputs:
    if recording.device_inputs is None:
        recording.device_inputs = DeviceInputs(recording)
    inputs: DeviceInputs = recording.device_inputs
    return inputs
