"""What a recording needs of the place where tensors live. The lazy device is one more implementation."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext._backend.runner import Runner
from torch_ext._base.errors import ArgumentError, UnsupportedError
from torch_ext._base.options import current_options
from torch_ext._ir.array import Array
from torch_ext._ir.layout import Layout
from torch_ext._ir.sources import Source, shardings
from torch_ext._storage.cells import CPU, Sharding, View

Executable = Callable[[Sequence[Any], Mapping[Source, torch.Tensor] | None, Sequence[int]], list[torch.Tensor]]


class Output(NamedTuple):
    value: Array
    device: torch.device
    layout: Layout | None = None


class Program(NamedTuple):
    """A finished recording, as a device takes it."""

    name: str
    outputs: Sequence[Output]
    effects: list[_C.Effect]
    written: Sequence[Source]
    close: Callable[[], _C.LoweringContext]


class ResultLinks(abc.ABC):
    """How a program's results share storage, with its inputs or with each other, in some runs only."""

    scalars: list[Array]  # that decide it, which the program must also give

    @abc.abstractmethod
    def apply(self, results: Sequence[torch.Tensor], scalars: Sequence[torch.Tensor]) -> None:
        """Makes later writes to any of them reach the others."""


class Device(abc.ABC):
    """A `recording` here is a `Recording`, which is defined above this module."""

    handle: torch.device
    # Whether it adds a program to work that runs later, and so records it again at each call.
    is_lazy: bool

    @abc.abstractmethod
    def view_of(self, recording: Any, tensor: torch.Tensor) -> View:
        """Makes one of its real tensors an input of the recording."""

    @abc.abstractmethod
    def read(self, tensor: torch.Tensor, why: str) -> torch.Tensor:
        """Returns the values of one of its real tensors on the CPU, in memory that must only be read."""

    @abc.abstractmethod
    def bind(self, source: Source) -> Source:
        """Returns a source that gives, when the program runs, what this one gives when the program is called."""

    @abc.abstractmethod
    def load(self, recording: Any, program: Program) -> Executable:
        """Returns the function that runs the program, given a call's arguments, any fetched inputs, and the symbols."""

    @abc.abstractmethod
    def call_composite(self, use: Any, run_body: Callable[[], Any]) -> Any:
        """Runs one use of a composite on its real tensors. `run_body` calls the plain function."""

    def result_links(self, recording: Any, results: Sequence[torch.Tensor]) -> ResultLinks | None:
        """Returns None unless its results exist before the program has run, and may share storage."""
        return None

    def is_read_as_memory(self, recording: Any) -> bool:
        """Returns whether the recording takes one of its real tensors as it takes a CPU tensor."""
        return True

    def sharding_of(self, tensor: torch.Tensor) -> Sharding | None:
        """Returns how `mark_sharding` has marked one of its real tensors."""
        return shardings.get(tensor) if shardings else None

    def finish_side_effects(self, why: str) -> None:  # noqa: B027
        """Runs any side effect that it has put off."""


class _Cpu(Device):
    handle = CPU
    is_lazy = False

    def view_of(self, recording: Any, tensor: torch.Tensor) -> View:
        view: View = recording.capture(tensor)
        return view

    def read(self, tensor: torch.Tensor, why: str) -> torch.Tensor:
        return tensor

    def bind(self, source: Source) -> Source:
        return source

    def load(self, recording: Any, program: Program) -> Executable:
        outputs = [x.value for x in program.outputs]
        return Runner(program.close(), outputs, program.written, program.name, recording.family)

    def call_composite(self, use: Any, run_body: Callable[[], Any]) -> Any:
        for device in _devices.values() if use.definition.side_effect else ():
            device.finish_side_effects(f"{use.definition.name}, which must follow earlier side effects")
        return run_body()


class _Cuda(_Cpu):
    """torch's current GPU, which only XLA can compute on."""

    @property
    def handle(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", torch.cuda.current_device())

    def read(self, tensor: torch.Tensor, why: str) -> torch.Tensor:
        return tensor.cpu()

    def load(self, recording: Any, program: Program) -> Executable:
        outputs, devices = [x.value for x in program.outputs], [*(x.device for x in program.outputs), self.handle]
        return Runner(program.close(), outputs, program.written, program.name, recording.family, devices=devices)


HOST, _CUDA = _Cpu(), _Cuda()
_devices: dict[str, Device] = {CPU.type: HOST}


def register_device(device: Device) -> None:
    _devices[device.handle.type] = device


def find_device(handle: torch.device) -> Device | None:
    if handle.type == "cuda" and current_options().backend == "xla" and torch.cuda.is_available():
        return _CUDA if handle.index in (None, _CUDA.handle.index) else None
    return _devices.get(handle.type)


def device_of(tensors: Sequence[Any]) -> Device:
    """Returns the device that runs an op on these values: the CPU, unless a tensor is on another that is known."""
    others = (find_device(x.device) for x in tensors if isinstance(x, torch.Tensor) and not x.is_cpu)
    return next(filter(None, others), HOST)


def known_device(handle: torch.device) -> Device:
    """Returns the device on which a tensor is to be made, or raises."""
    device = find_device(handle)
    if device is None:
        raise UnsupportedError.at(f"Compiled code cannot make a tensor on {handle}")
    if handle.index and device.is_lazy:
        raise ArgumentError.at(f"There is no device {handle}", f"The only one is {device.handle}.")
    return device
