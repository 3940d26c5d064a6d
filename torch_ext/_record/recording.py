"""The state of one recording: its graph, its open scopes, and the real tensors that it has met."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._errors import ArgumentError, UnsupportedError
from torch_ext._record import overlaps
from torch_ext._record.array import Array, graph, literal
from torch_ext._record.dtypes import NATIVE, code_of
from torch_ext._record.memory import Cell, Scope, View, escaped_error
from torch_ext._record.sources import Captured, Lifted, RandomState, Source, geometry_of
from torch_ext._record.strides import Geometry, dense_strides
from torch_ext._record.tensor import RecordedTensor

CPU = torch.device("cpu")


class Input(NamedTuple):
    """A cell that stands for memory outside the program."""

    cell: Cell
    leaf: Array
    source: Source


class Handle(NamedTuple):
    """A tensor through which the recorded code reaches an input."""

    tensor: torch.Tensor
    view: View
    source: Source  # the same tensor, when the program runs
    grad_fn: object  # the tensor's, before the recorded code could change it


class _Active(threading.local):
    recording: "Recording | None" = None


active = _Active()


def current() -> "Recording":
    if active.recording is None:
        raise escaped_error()
    return active.recording


def require_plain(tensor: torch.Tensor) -> None:
    if tensor.device.type != "cpu":
        raise ArgumentError.at(f"Compiled code cannot read a tensor on {tensor.device}", "Move it to the CPU.")
    if tensor.layout is not torch.strided or tensor.is_nested or private.has_own_dispatch(tensor):
        kind = (
            "nested" if tensor.is_nested else type(tensor).__name__ if tensor.layout is torch.strided else tensor.layout
        )
        raise UnsupportedError.at(f"Compiled code cannot read a {kind} tensor", "Make it a dense tensor first.")


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Autocast keeps its casts of weights. A recording must neither capture a real one nor leave its own."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(was_enabled)


class Recording:
    def __init__(self, *, is_reused: bool, covers: Sequence[torch.Tensor] = ()) -> None:
        # A recording that runs again must not rely on what captured tensors hold now.
        self.is_reused = is_reused
        self.builder = _C.Builder()
        self.scopes = [Scope()]
        self.inputs: list[Input] = []
        self.device = CPU
        # While this is false the modes let ops through, so torch_ext's own code sees plain torch.
        self.is_user_code = False
        # Set while a torch function is tried again because it could not work with a recorded number.
        self.wants_real_numbers = False
        # What a reused recording must verify before each run.
        self.assumptions: list[Callable[[], bool]] = []
        self.uses_storage_offsets = False
        self.handles: dict[int, Handle] = {}  # by the tensor's id
        # A captured tensor that lies inside one of these is a view of it, rather than an input of its own.
        self._covers = covers
        self._by_memory: dict[object, View] = {}
        self._random_state: Cell | None = None

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        outer = active.recording, getattr(graph, "builder", self.builder)
        active.recording, graph.builder = self, self.builder
        try:
            yield
        finally:
            active.recording, graph.builder = outer
            self.scopes[0].close()

    @contextlib.contextmanager
    def running(self, *, user_code: bool) -> Iterator[None]:
        before, self.is_user_code = self.is_user_code, user_code
        try:
            yield
        finally:
            self.is_user_code = before

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls the user's code, recording its ops."""
        with self.running(user_code=True), _without_autocast_cache():
            return function(*args, **kwargs)

    def record_region(self, fill: Callable[[Scope], Sequence[Array]]) -> _C.Region:
        """The region whose results `fill` gives. Its writes to outer cells are undone."""
        scope = Scope()
        self.scopes.append(scope)
        self.builder.open_region()
        results: Sequence[Array] = ()
        try:
            results = fill(scope)
        finally:
            self.scopes.pop().close()
            region = self.builder.close_region([result.value for result in results])
        return region

    def add_input(self, source: Source, like: torch.Tensor, geometry: Geometry) -> View:
        """A view of memory outside the program, which is arranged as `geometry` says."""
        # Where elements overlap, as after unfold, the whole stretch of memory is read.
        stored = geometry if geometry.is_nested else Geometry((geometry.span,), (1,), geometry.offset)
        is_known = not stored.sizes and like.dtype in NATIVE and isinstance(source, Captured) and not self.is_reused
        with private.plain_torch():
            number = like.item() if is_known else 0
        origin = _C.Origin.SCALAR_TENSOR if is_known else _C.Origin.TENSOR
        value = self.builder.data((code_of(like.dtype), stored.sizes), origin, number, stored.strides, source)
        leaf = Array(value, like.dtype, stored.sizes)
        cell = Cell(leaf, stored, self.scopes[0])
        if stored.repeats or like.is_conj() or like.is_neg():
            cell.why_read_only = ("An expanded or lazily conjugated input is written in place", "Clone it first.")
        self.inputs.append(Input(cell, leaf, source))
        return View(cell, geometry, like.dtype)

    def view_of(self, tensor: torch.Tensor) -> View:
        if isinstance(tensor, RecordedTensor):
            return tensor.recorded_view
        handle = self.handles.get(id(tensor))
        if handle is None:
            with private.plain_torch():
                require_plain(tensor)
                handle = self.handles[id(tensor)] = Handle(
                    tensor, self._capture(tensor), Captured(tensor), tensor.grad_fn
                )
        return handle.view

    def _capture(self, tensor: torch.Tensor) -> View:
        geometry = geometry_of(tensor)
        whole = next((cover for cover in self._covers if overlaps.lies_inside(tensor, cover)), tensor)
        # `p` and `p.data` are one input.
        memory = (whole.data_ptr() or id(whole), whole.dtype, geometry_of(whole), whole.is_conj(), whole.is_neg())
        if memory not in self._by_memory:
            self._by_memory[memory] = self.add_input(Captured(whole), whole, geometry_of(whole))
        return self._by_memory[memory]._replace(geometry=geometry)

    def captured_tensors(self) -> list[torch.Tensor]:
        return [handle.tensor for handle in self.handles.values() if isinstance(handle.source, Captured)]

    def read(self, tensor: torch.Tensor) -> Array:
        return self.view_of(tensor).read(self.scope)

    def new_view(self, value: Array, strides: tuple[int, ...] | None = None) -> View:
        geometry = Geometry(value.shape, dense_strides(value.shape) if strides is None else strides)
        return View(Cell(value, geometry, self.scope), geometry, value.dtype)

    def new_tensor(self, value: Array, strides: tuple[int, ...] | None = None) -> RecordedTensor:
        return RecordedTensor.over(self.new_view(value, strides), self.device, self.scope)

    def lift(self, tensor: torch.Tensor) -> RecordedTensor:
        """A new tensor that starts, at each step, with the values of a real one that nobody else holds."""
        with private.plain_torch():
            if tensor.ndim == 0 and tensor.dtype in NATIVE:
                return self.new_tensor(literal(tensor.item(), tensor.dtype))
            dtype, shape, source = tensor.dtype, tuple(tensor.shape), Lifted(tensor.contiguous())
        leaf = self.builder.data((code_of(dtype), shape), _C.Origin.TENSOR, 0, (), source)
        return self.new_tensor(Array(leaf, dtype, shape))

    def next_random_state(self) -> Array:
        """An int64 that differs for every draw."""
        if self._random_state is None:
            with private.plain_torch():
                like = torch.empty((), dtype=torch.int64, device=CPU)
            self._random_state = self.add_input(RandomState(), like, Geometry((), ())).cell
        state = self.scope.read(self._random_state)
        self.scope.write(self._random_state, state + 1)
        return state
