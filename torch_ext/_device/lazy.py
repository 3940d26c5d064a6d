"""The lazy device as recordings see it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._device import composites, pending
from torch_ext._device import storage as storages
from torch_ext._device.deferral import defer
from torch_ext._device.inputs import inputs_of
from torch_ext._device.result_links import links_among
from torch_ext._ir.sources import Lifted, Source, geometry_of
from torch_ext._storage.cells import Sharding, View
from torch_ext._tracing.device import Device, Executable, Program, ResultLinks
from torch_ext._tracing.recording import Recording


class LazyDevice(Device):
    is_lazy = True

    def __init__(self) -> None:
        self.handle = storages.handle()

    def view_of(self, recording: Recording, tensor: torch.Tensor) -> View:
        if self.is_read_as_memory(recording) and storages.storage_of(tensor).alias is None:
            return recording.capture(tensor)
        recording.device = self
        return inputs_of(recording).view_of(tensor)

    def is_read_as_memory(self, recording: Recording) -> bool:
        return recording.is_exported

    def sharding_of(self, tensor: torch.Tensor) -> Sharding | None:
        storage = storages.storage_of(tensor)
        return storage.sharding if geometry_of(tensor) == storages.geometry_of_storage(storage) else None

    def read(self, tensor: torch.Tensor, why: str) -> torch.Tensor:
        return pending.computed(tensor, why)

    def bind(self, source: Source) -> Source:
        with private.plain_torch():
            return Lifted(source.fetch(()))

    def load(self, recording: Recording, program: Program) -> Executable:
        return lambda arguments, fetched, symbols: defer(recording, program.outputs, program.effects)

    def result_links(self, recording: Recording, results: Sequence[torch.Tensor]) -> ResultLinks | None:
        return links_among(recording, results)

    def call_composite(self, use: Any, run_body: Callable[[], Any]) -> Any:
        return composites.call_composite(use)

    def finish_side_effects(self, why: str) -> None:
        if pending.side_effects():
            pending.sync(why)
