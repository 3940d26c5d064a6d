"""The state of one recording: its graph, its open scopes, and the real tensors that it has met."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torch_ext import _C, _limits
from torch_ext import _torch_private as private
from torch_ext._device import storage as storages
from torch_ext._device.pending import Write
from torch_ext._errors import ArgumentError, UnsupportedError, user_line
from torch_ext._graph import overlaps
from torch_ext._graph.array import Array, Shape, concat, constant, graph, literal
from torch_ext._graph.dtypes import NATIVE, code_of
from torch_ext._graph.sources import Captured, Lifted, RandomState, Source, geometry_of, shardings
from torch_ext._graph.strides import Geometry, dense_strides
from torch_ext._layout.aliases import Alias
from torch_ext._layout.borrowing import Borrowed
from torch_ext._record.gradients import Edge, Entry, History, StandInNeeded, edge_of, replace_history, with_history
from torch_ext._record.histories import Histories
from torch_ext._record.memory import Cell, Scope, View, escaped_error
from torch_ext._record.recasts import recast
from torch_ext._record.tensor import RecordedTensor
from torch_ext._torch_private import autograd

_MAX_SPELLED_OUT = 1024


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
    edge: Edge | None  # the tensor's, before the recorded code could change it


class Epilogue(Protocol):
    """Python state that a run changes, such as a `.grad`."""

    is_on_device: bool

    def finals(self) -> list[Array]: ...
    def commit(self, arguments: Sequence[Any], finals: Sequence[torch.Tensor]) -> None: ...


class _DeviceCell(NamedTuple):
    storage: _C.Storage
    cell: Cell
    before: _C.Value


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


def _spelled_out(tensor: torch.Tensor) -> Array:
    """The tensor from scalar constants, which are the only ones that the IR has."""
    if tensor.dtype not in NATIVE or not 0 < tensor.numel() <= _MAX_SPELLED_OUT:
        raise UnsupportedError.at(
            f"A decomposition can hold a table of 1 to {_MAX_SPELLED_OUT} real numbers", "Pass it as an operand."
        )
    return concat([constant(number, tensor.dtype).reshape([1]) for number in tensor.flatten().tolist()], 0).reshape(
        tensor.shape
    )


class Recording:
    def __init__(self, *, is_reused: bool, covers: Sequence[torch.Tensor] = ()) -> None:
        # A recording that runs again must not rely on what captured tensors hold now.
        self.is_reused = is_reused
        self.builder = _C.Builder()
        self.scopes = [Scope()]  # those that are open, outermost first
        self._all_scopes = list(self.scopes)
        self.inputs: list[Input] = []
        self.touches_device = False
        self.is_closed = False  # it may have no parameter but those declared, as a decomposition
        self._device_cells: dict[int, _DeviceCell] = {}  # by the storage's address
        # While this is false the modes let ops through, so torch_ext's own code sees plain torch.
        self.is_user_code = False
        # Set while a torch function is tried again because it could not work with a recorded number.
        self.wants_real_numbers = False
        # What a reused recording must verify before each run, given its arguments.
        self.assumptions: list[Callable[[Sequence[Any]], bool]] = []
        self.epilogues: list[Epilogue] = []
        self.histories = Histories()
        self.float_sources: list[Source] = []
        self.uses_storage_offsets = False
        self.has_varying_sizes = False
        self.extent_by_stamp: dict[tuple[int, int], Any] = {}  # the Extent that each such node computes
        self.handles: dict[int, Handle] = {}  # by the tensor's id
        # A captured tensor that lies inside one of these is a view of it, rather than an input of its own.
        self._covers = covers
        self._by_memory: dict[object, View] = {}
        self._aliases: dict[_C.Storage, View] = {}  # the views and streams of the device
        self._random_state: Cell | None = None

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        outer = active.recording, graph.builder
        active.recording, graph.builder = self, self.builder
        try:
            yield
        finally:
            active.recording, graph.builder = outer
            self.scopes[0].close()

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Goes on with a finished recording, to add its backward pass."""
        root = self.scope
        root.is_open, root.successors, root.overwritten = True, [], []
        for stale in (root.first_writes, self._device_cells, self._aliases):
            stale.clear()
        self.builder.take_effects()
        with self.activated(), autograd.replaying_views():
            yield

    @contextlib.contextmanager
    def running(self, *, user_code: bool) -> Iterator[None]:
        before, self.is_user_code = self.is_user_code, user_code
        try:
            yield
        finally:
            self.is_user_code = before

    def start_op(self) -> None:
        """The next nodes come from the line that the user's code is at."""
        if self.builder.size > _limits.MAX_NODES:
            raise _limits.size_error()
        self.builder.set_line(user_line())

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls the user's code, recording its ops."""
        with self.running(user_code=True), _without_autocast_cache():
            return function(*args, **kwargs)

    def record_region(self, fill: Callable[[Scope], Sequence[Array]], *, is_template: bool = False) -> _C.Region:
        """The region whose results `fill` gives. Its writes to outer tensors, and to their histories, are undone."""
        if len(self.scopes) > _limits.MAX_NESTING:
            raise _limits.nesting_error()
        scope = Scope()
        self.scopes.append(scope)
        self._all_scopes.append(scope)
        self.builder.open_region()
        results: Sequence[Array] = ()
        try:
            results = fill(scope)
        finally:
            self._restore_histories(scope)
            self.scopes.pop().close()
            region = self.builder.close_region([result.value for result in results])
        if scope.successors and not is_template:
            self.builder.open_region()
            merged = _C.gradient.replay(self.builder, region, (), scope.successors, _C.gradient.Effects.ALL)
            region = self.builder.close_region(merged)
        return region

    def _restore_histories(self, scope: Scope) -> None:
        for key, (base, before, _) in list(scope.histories.items()):
            after = edge_of(base)
            if after == before:
                del scope.histories[key]
            elif isinstance(base, RecordedTensor):
                scope.histories[key] = History(base, before, after)
                replace_history(base, before)

    def home_of(self, tensor: torch.Tensor) -> Scope:
        """The scope in which this tensor object was made, which for a view may not be that of its memory."""
        if not isinstance(tensor, RecordedTensor):
            return self.scopes[0]
        return tensor.made_in or tensor.cell.scope

    def note_write(self, tensor: torch.Tensor, *, is_differentiable: bool) -> None:
        """Call it before autograd gives the written tensor a new history."""
        base = autograd.base_of(tensor)
        if is_differentiable and not isinstance(base, RecordedTensor):
            raise StandInNeeded(base)
        home = self.home_of(base)
        for scope in reversed(self.scopes):
            if scope is home and id(base) not in self.handles:
                break
            if id(base) not in scope.histories:
                scope.histories[id(base)] = History(base, edge_of(base))

    def set_history(self, tensor: torch.Tensor, edge: Edge | None) -> None:
        """Of all of the tensor's base, which a loop or a branch has written."""
        base = autograd.base_of(self.tracked(tensor))
        self.note_write(base, is_differentiable=True)
        replace_history(base, edge)

    def tracked(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor that has this one's history here."""
        if not self.histories.stand_ins:
            return tensor
        with self.running(user_code=True):
            stand_in: torch.Tensor = self.histories.stand_in_for(tensor)
        return stand_in

    def edge_of(self, leaf: object) -> Edge | None:
        if not isinstance(leaf, torch.Tensor):
            return None
        if not isinstance(leaf, RecordedTensor):
            self.view_of(leaf)  # so that a gradient can leave the recording through it
        return edge_of(self.tracked(leaf))

    def release(self) -> None:
        """Scopes and cells refer to each other. Parting them frees the inputs now, not at some later collection."""
        for scope in self._all_scopes:
            scope.last_reads.clear()
            scope.first_writes.clear()
            scope.size_numbers.clear()
            scope.histories.clear()

    def forget_tensors(self) -> None:
        """A result's history holds the recording. If an input were given that history, neither would be freed."""
        for source in [x.source for x in self.inputs] + [x.source for x in self.handles.values()]:
            if isinstance(source, Captured):
                source.tensor = source.tensor.detach()
        self.handles, self._by_memory, self._covers = {}, {}, ()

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
        cell.sharding = shardings.get(like) if shardings and stored is geometry else None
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
                view = self.view_on_device(tensor) if storages.is_on_device(tensor) else self._capture(tensor)
                handle = self.handles[id(tensor)] = Handle(tensor, view, Captured(tensor), edge_of(tensor))
                self.histories.reals[id(tensor)] = tensor
                self.histories.real_nodes.add(tensor.grad_fn)
        return handle.view

    def cell_of(self, tensor: torch.Tensor) -> Cell:
        return tensor.cell if isinstance(tensor, RecordedTensor) else self.view_of(tensor).cell

    def view_on_device(self, tensor: torch.Tensor) -> View:
        """All the tensors over one storage share a cell, which starts with the storage's value, computed or not."""
        self.touches_device = True
        storage = storages.storage_of(tensor)
        if storage.alias is not None:
            if storage not in self._aliases:
                self._aliases[storage] = self._view_through(storage.alias)
            return self._part_of_alias(self._aliases[storage], tensor)
        if storage.address not in self._device_cells:
            storages.adopt_type(storage, tensor)
            value = storage.value
            cell = Cell(Array.of(value), storages.geometry_of_storage(storage), self.scopes[0], is_on_device=True)
            cell.sharding, cell.layout = storage.sharding, storage.layout
            self._device_cells[storage.address] = _DeviceCell(storage, cell, value)
        cell, geometry, dtype = self._device_cells[storage.address].cell, geometry_of(tensor), tensor.dtype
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
            return alias.lens.over(self.view_on_device(source), alias.geometry)
        memory = (Borrowed, source.data_ptr(), source.dtype, geometry_of(source), source.is_conj(), source.is_neg())
        if memory not in self._by_memory:
            self._by_memory[memory] = self.add_input(Borrowed(source), source, geometry_of(source))
            self._by_memory[memory].cell.is_on_device = True
        return alias.lens.over(self._by_memory[memory], alias.geometry)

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
        return [(x.cell, x.source) for x in self.inputs if isinstance(x.source, Borrowed)]

    def is_a_storages_value(self, value: Array) -> bool:
        return any(value.value.is_same(known.before) for known in self._device_cells.values())

    def device_writes(self) -> list[Write]:
        """What the recorded code has done to the storages of the device."""
        return [
            Write(storage, before, storages.as_own_value(cell.value, is_shared=self.is_a_storages_value(cell.value)))
            for storage, cell, before in self._device_cells.values()
            if cell in self.scopes[0].first_writes
        ]

    def _capture(self, tensor: torch.Tensor) -> View:
        require_plain(tensor)
        geometry = geometry_of(tensor)
        whole = next((cover for cover in self._covers if overlaps.lies_inside(tensor, cover)), tensor)
        # `p` and `p.data` are one input.
        memory = (whole.data_ptr() or id(whole), whole.dtype, geometry_of(whole), whole.is_conj(), whole.is_neg())
        if memory not in self._by_memory:
            self._by_memory[memory] = self.add_input(Captured(whole), whole, geometry_of(whole))
        return self._by_memory[memory]._replace(geometry=geometry)

    def stand_in(self, real: torch.Tensor, view: View, source: Source) -> torch.Tensor:
        """A recorded tensor for an input, whose history starts here."""
        with private.plain_torch():
            edge = Edge(Entry(), 0) if real.requires_grad else None
        tensor = with_history(RecordedTensor.over(view), edge)
        self.handles[id(tensor)] = Handle(tensor, view, source, edge)
        self.histories.reals[id(tensor)] = real
        return tensor

    def captured_tensors(self) -> list[torch.Tensor]:
        return [x.tensor for x in self.handles.values() if not isinstance(x.tensor, RecordedTensor)]

    def read(self, tensor: torch.Tensor) -> Array:
        return self.view_of(tensor).read(self.scope)

    def new_view(self, value: Array, strides: Shape | None = None, *, on_device: bool = False) -> View:
        self.touches_device |= on_device
        geometry = Geometry(value.shape, dense_strides(value.shape) if strides is None else strides)
        return View(Cell(value, geometry, self.scope, on_device), geometry, value.dtype)

    def new_tensor(self, value: Array, strides: Shape | None = None, *, on_device: bool = False) -> torch.Tensor:
        return RecordedTensor.over(self.new_view(value, strides, on_device=on_device), self.scope)

    def rebind(self, tensor: torch.Tensor, view: View, what: str) -> None:
        """Makes the tensor object itself another view, as `t_`, `resize_` and `t.data = ...` do."""
        if type(tensor) is not RecordedTensor or tensor.made_in is not self.scope:
            raise UnsupportedError.at(
                f"{what} changes the shape or the storage of a tensor from outside the body",
                "Use the form that returns a new tensor, or copy_ to change only the values.",
            )
        with private.plain_torch(), torch.inference_mode(tensor.is_inference()):
            tensor.data = RecordedTensor.over(view)
        tensor.recorded_view = view

    def lift(self, tensor: torch.Tensor, *, on_device: bool = False) -> torch.Tensor:
        """A new tensor that starts, at each step, with the values of a real one that nobody else holds."""
        with private.plain_torch():
            if tensor.ndim == 0 and tensor.dtype in NATIVE:
                return self.new_tensor(literal(tensor.item(), tensor.dtype), on_device=on_device)
            if self.is_closed:
                return self.new_tensor(_spelled_out(tensor))
            dtype, shape, source = tensor.dtype, tuple(tensor.shape), Lifted(tensor.contiguous())
        leaf = self.builder.data((code_of(dtype), shape), _C.Origin.TENSOR, 0, (), source)
        return self.new_tensor(Array(leaf, dtype, shape), on_device=on_device)

    def next_random_state(self) -> Array:
        """An int64 that differs for every draw."""
        if self._random_state is None:
            with private.plain_torch():
                like = torch.empty((), dtype=torch.int64, device="cpu")
            self._random_state = self.add_input(RandomState(), like, Geometry((), ())).cell
        state = self.scope.read(self._random_state)
        self.scope.write(self._random_state, state + 1)
        return state
