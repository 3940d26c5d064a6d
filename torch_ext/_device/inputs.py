"""The storages of the lazy device that one recording has met, each as a cell."""

import weakref
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import AliasError, UnsupportedError
from torch_ext._device import links
from torch_ext._device import storage as storages
from torch_ext._device.borrowing import Borrowed
from torch_ext._device.pending import Write
from torch_ext._dispatch.function_mode import needs_gradient
from torch_ext._ir.array import Array, check, where
from torch_ext._ir.sources import geometry_of
from torch_ext._ir.strides import Geometry
from torch_ext._storage.cells import Cell, View
from torch_ext._storage.layout_views import Alias
from torch_ext._storage.recasts import recast
from torch_ext._tracing.recording import Recording

_SEEN_TWICE = "A loop or a branch writes to a tensor, and also uses one that an earlier one made the same memory"
_OUTDATED = (
    "A tensor is used after a write to one that a loop or a branch made the same memory,"
    " with a gradient or through a view that is not known"
)
_ADVICE = "Clone one of the two."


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
        if storage.outdated is not None:
            _require_current(storage)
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

    def storages(self) -> dict[Cell, _C.Storage]:
        return {known.cell: known.storage for known in self._cells.values()}

    def is_a_storages_value(self, value: Array) -> bool:
        return any(value.value.is_same(known.before) for known in self._cells.values())

    def writes(self, operands: Any, *, is_one_op: bool) -> list[Write]:
        """Returns what the recorded code has done to the storages of the device, and to those linked to them."""
        written = [known for known in self._cells.values() if known.cell in self._recording.scopes[0].first_writes]
        writes = [
            Write(storage, before, storages.as_own_value(cell.value, is_shared=self.is_a_storages_value(cell.value)))
            for storage, cell, before in written
        ]
        values = {write.storage.address: write for write in writes}
        for storage, cell, _ in written:
            for other, change in links.changes_by(storage, cell.value) if storage.memory is not None else ():
                known = self._cells.get(other.address)
                if known is not None and (not is_one_op or known.cell in self._recording.scopes[0].first_writes):
                    check(~change.happens, AliasError, _SEEN_TWICE, _ADVICE)
                    continue
                # Autograd gives the history of the write to the written tensor alone.
                _note_outdated(
                    other, change.happens if needs_gradient(private.tree_leaves(operands)) else change.is_unknown
                )
                before = other.value
                now = Array.of(values[other.address].after if other.address in values else before)
                after = storages.as_own_value(where(change.mask, change.values, now), is_shared=True)
                values[other.address] = Write(other, before, after)
        return list(values.values())


def _note_outdated(storage: _C.Storage, flag: Array) -> None:
    if storage.outdated is not None and links.known_flag(storage.outdated) is not False:
        flag |= Array.of(storage.outdated.value)
    if not flag.value.is_constant or flag.value.number:
        storage.outdated = _C.Storage(storages.as_own_value(flag, is_shared=True), ())


def _require_current(storage: _C.Storage) -> None:
    assert storage.outdated is not None
    if links.known_flag(storage.outdated) is False:
        storage.outdated = None
    else:
        check(~Array.of(storage.outdated.value), AliasError, _OUTDATED, _ADVICE)


def inputs_of(recording: Recording) -> DeviceInputs:
    if recording.device_inputs is None:
        recording.device_inputs = DeviceInputs(recording)
    inputs: DeviceInputs = recording.device_inputs
    return inputs
