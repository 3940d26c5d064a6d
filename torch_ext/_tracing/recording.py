"""The state of one recording: its graph, its open scopes, and the real tensors that it has met."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base import limits
from torch_ext._base.errors import AliasError, ArgumentError, StateError, UnsupportedError, user_line
from torch_ext._ir import overlaps, symbolic
from torch_ext._ir.array import Array, Shape, check, concat, constant, graph, literal
from torch_ext._ir.dtypes import NATIVE, code_of
from torch_ext._ir.sources import Captured, Lifted, RandomState, Source, geometry_of
from torch_ext._ir.strides import Geometry, dense_strides
from torch_ext._storage.cells import CPU, Cell, Scope, View, escaped_error
from torch_ext._storage.history import Edge, History, InputNode, edge_of, gradient_error, replace_history, with_history
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private import autograd
from torch_ext._tracing.autograd_state import AutogradState
from torch_ext._tracing.device import HOST, Device, device_of, find_device, known_device
from torch_ext._tracing.retrace import Retrace, RunEagerly, Specialisation

_MAX_CONSTANTS = 1024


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

    device: torch.device

    def finals(self) -> list[Array]: ...
    def commit(self, arguments: Sequence[Any], finals: Sequence[torch.Tensor]) -> None: ...


class _Active(threading.local):
    recording: "Recording | None" = None


active = _Active()


def current() -> "Recording":
    if active.recording is None:
        raise escaped_error()
    return active.recording


def require_plain(tensor: torch.Tensor, recording: "Recording | None" = None) -> None:
    device = find_device(tensor.device) if recording else None
    if tensor.device.type != "cpu" and not (device and device.is_read_as_memory(recording)):
        advice = 'Move it to the CPU, or use backend="xla" on its GPU.' if tensor.is_cuda else "Move it to the CPU."
        raise ArgumentError.at(f"Compiled code cannot read a tensor on {tensor.device}", advice)
    if tensor.layout is not torch.strided or tensor.is_nested or private.has_own_dispatch(tensor):
        kind = (
            "nested" if tensor.is_nested else type(tensor).__name__ if tensor.layout is torch.strided else tensor.layout
        )
        raise UnsupportedError.at(f"Compiled code cannot read a {kind} tensor", "Make it a dense tensor first.")


def require_recordable(tensor: torch.Tensor, recording: "Recording") -> None:
    if private.has_own_torch_function(type(tensor)) and not private.has_own_dispatch(tensor):
        raise RunEagerly(f"a {type(tensor).__name__} has its own __torch_function__")
    require_plain(tensor, recording)


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Turns autocast's cache off.

    Autocast keeps its casts of weights. A recording must neither capture a real one nor leave its own.
    """
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(was_enabled)


def _from_constants(tensor: torch.Tensor) -> Array:
    """Returns the tensor from scalar constants, which are the only ones that the IR has."""
    if tensor.dtype not in NATIVE or not 0 < tensor.numel() <= _MAX_CONSTANTS:
        raise UnsupportedError.at(
            f"A decomposition can hold a table of 1 to {_MAX_CONSTANTS} real numbers", "Pass it as an operand."
        )
    return concat([constant(number, tensor.dtype).reshape([1]) for number in tensor.flatten().tolist()], 0).reshape(
        tensor.shape
    )


def required_gradient(present: Array, gradient: torch.Tensor) -> torch.Tensor:
    cause = "A gradient is read that is None at some steps or in some branches, and a tensor in others"
    check(present, StateError, cause, "Call backward first, or give it zeros before the loop.")
    return gradient


class Recording:
    def __init__(self, *, is_reused: bool, specialisation: Specialisation | None = None) -> None:
        _C.flush_tape()  # so that the device's earlier ops have earlier nodes
        # A recording that runs again must not rely on what captured tensors hold now.
        self.is_reused = is_reused
        self.builder = _C.Builder()
        self.scopes = [Scope()]  # those that are open, outermost first
        self._all_scopes = list(self.scopes)
        self.inputs: list[Input] = []
        self.device: Device = HOST  # that runs it
        self.is_finished = False  # its program has been made, and only a backward pass can be added
        self.operands: Sequence[Any] = ()  # of the torch function that is being recorded
        # Gives a value that is None unless a flag holds. The front end, which can express that, replaces it.
        self.optional: Callable[[Array, torch.Tensor], torch.Tensor | None] = required_gradient
        self.session: Any = None  # what carries Python's own state and control flow, where they are staged
        self.op_count = 0  # of the ATen ops so far
        self.is_exported = False  # it never runs
        self.runs_eagerly_if_refused = False  # so a refusal is better than a check that may fail
        self.is_closed = False  # it may have no parameter but those declared, as a decomposition
        self.device_inputs: Any = None  # what its device keeps of the tensors that it has met
        # While this is false the modes let ops through, so torch_ext's own code sees plain torch.
        self.is_user_code = False
        # Set while a torch function is tried again because it could not work with a recorded number.
        self.wants_real_numbers = False
        # What a reused recording must verify before each run, given its arguments.
        self.assumptions: list[Callable[[Sequence[Any]], bool]] = []
        self.epilogues: list[Epilogue] = []
        self.autograd = AutogradState()
        self.number_sources: list[Source] = []
        self.uses_storage_offsets = False
        self.symbols = symbolic.state.symbols
        self.has_dynamic_sizes = bool(self.symbols)
        self.size_numbers: dict[Any, Any] = {}  # the recorded number for each symbolic size
        self.extent_by_stamp: dict[tuple[int, int], Any] = {}  # the Extent that each such node computes
        self.handles: dict[int, Handle] = {}  # by the tensor's id
        self.sparse_matrices: dict[int, tuple[torch.Tensor, Any]] = {}  # likewise, each with what it stands for
        self.specialisation = specialisation or Specialisation()
        self._by_memory: dict[object, View] = {}
        self._random_key: Cell | None = None
        self.lanes = 1  # of all the calls of `vmap` around the code that is being recorded
        self.randomness: list[tuple[str, Array]] = []  # for each of those, its setting and the lane's number

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    @property
    def family(self) -> Hashable:
        return None if self.symbols else self.specialisation.family

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        outer = active.recording, graph.builder
        active.recording, graph.builder = self, self.builder
        try:
            with self.symbols.in_use():
                yield
        finally:
            active.recording, graph.builder = outer
            self.scopes[0].close()

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Goes on with a finished recording, to add its backward pass."""
        root, self.is_finished = self.scope, True
        root.is_open, root.successors, root.overwritten = True, [], []
        root.first_writes.clear()
        self.device_inputs = None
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
        """Gives the next nodes the line that the user's code is at."""
        if self.builder.size > limits.MAX_NODES:
            raise limits.size_error()
        self.builder.set_line(user_line())

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls the user's code, recording its ops."""
        with self.running(user_code=True), _without_autocast_cache():
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def inside(self, scope: Scope, *, has_region: bool = True) -> Iterator[None]:
        """Records into the region of a new scope, or goes on with that of a closed one.

        On leaving, its writes to outer tensors and to their histories are undone, and its effects are kept in it.
        Without a region its nodes lie beside those of the scope around it.
        """
        if len(self.scopes) > limits.MAX_NESTING:
            raise limits.nesting_error()
        if scope.is_open:
            self._all_scopes.append(scope)
        else:
            scope.reopen()
            for base, _, edge in scope.histories.values():
                if isinstance(base, RecordedTensor):
                    replace_history(base, edge)
        self.scopes.append(scope)
        if has_region:
            self.builder.open_region()
        earlier = self.builder.take_effects()
        try:
            yield
        finally:
            self._restore_histories(scope)
            self.scopes.pop().close()
            scope.effects += self.builder.take_effects()
            for effect in earlier:
                self.builder.keep_effect(effect)
            if has_region:
                self.builder.close_region([])

    def region_of(self, scope: Scope, results: Sequence[Array], *, is_template: bool = False) -> _C.Region:
        """Returns the region of a closed scope, which cannot be entered again."""
        region = _C.gradient.region_of([x.value for x in results], scope.effects, self.builder.depth + 1)
        scope.effects, scope.after = [], {}
        if scope.successors and not is_template:
            self.builder.open_region()
            merged = _C.gradient.replay(self.builder, region, (), scope.successors, _C.gradient.Effects.ALL)
            region = self.builder.close_region(merged)
        return region

    def record_region(self, fill: Callable[[Scope], Sequence[Array]], *, is_template: bool = False) -> _C.Region:
        """Returns the region whose results `fill` gives."""
        scope = Scope()
        with self.inside(scope):
            results = fill(scope)
        return self.region_of(scope, results, is_template=is_template)

    def _restore_histories(self, scope: Scope) -> None:
        for key, (base, before, _) in list(scope.histories.items()):
            after = edge_of(base)
            if after == before:
                del scope.histories[key]
            elif isinstance(base, RecordedTensor):
                scope.histories[key] = History(base, before, after)
                replace_history(base, before)

    def scope_of(self, tensor: torch.Tensor) -> Scope:
        """Returns the scope in which this tensor object was made. A view's memory may be older."""
        if not isinstance(tensor, RecordedTensor):
            return self.scopes[0]
        return tensor.made_in or tensor.cell.scope

    def note_write(self, tensor: torch.Tensor, *, is_differentiable: bool) -> None:
        """Notes the history of a tensor that is about to be written, before autograd replaces it."""
        base = autograd.base_of(tensor)
        if is_differentiable and not isinstance(base, RecordedTensor):
            if any(base is real for real in self.specialisation.rewritten):
                raise gradient_error("This write, with a gradient, to a captured tensor")
            self.specialisation.rewritten.append(base)
            raise Retrace(self.specialisation)
        if is_differentiable and isinstance(base, RecordedTensor) and base.cell.aliases:
            base.cell.aliases.note_gradient_write(base.cell)
        home = self.scope_of(base)
        for scope in reversed(self.scopes):
            if scope is home and id(base) not in self.handles:
                break
            if id(base) not in scope.histories:
                scope.histories[id(base)] = History(base, edge_of(base))

    def set_history(self, tensor: torch.Tensor, edge: Edge | None) -> None:
        """Sets the history of the tensor's whole base, which a loop or a branch has written."""
        base = autograd.base_of(self.tracked(tensor))
        self.note_write(base, is_differentiable=True)
        replace_history(base, edge)

    def tracked(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor that has this one's history here."""
        if not self.autograd.stand_ins:
            return tensor
        with self.running(user_code=True):
            stand_in: torch.Tensor = self.autograd.stand_in_for(tensor)
        return stand_in

    def edge_of(self, leaf: object) -> Edge | None:
        if not isinstance(leaf, torch.Tensor):
            return None
        if not isinstance(leaf, RecordedTensor):
            self.view_of(leaf)  # so that a gradient can leave the recording through it
        tensor = self.tracked(leaf)
        edge = edge_of(tensor)
        if edge and isinstance(tensor, RecordedTensor) and autograd.is_python_node(edge.vertex):
            self.autograd.function_results.setdefault(edge, tensor)
        return edge

    def release(self) -> None:
        """Breaks the cycles between scopes and cells, so that the inputs are freed without a collection."""
        self.size_numbers.clear()
        for scope in self._all_scopes:
            for cell in (*scope.last_reads, *scope.first_writes):
                cell.aliases = None
            scope.last_reads.clear()
            scope.first_writes.clear()
            scope.size_numbers.clear()
            scope.histories.clear()

    def forget_tensors(self) -> None:
        """Drops the references to real tensors' histories.

        A result's history holds the recording. If an input were given that history, neither would be freed.
        """
        for source in [x.source for x in self.inputs] + [x.source for x in self.handles.values()]:
            if isinstance(source, Captured):
                source.tensor = source.tensor.detach()
        self.handles, self._by_memory, self.specialisation = {}, {}, Specialisation(family=self.specialisation.family)

    def add_input(self, source: Source, like: torch.Tensor, geometry: Geometry) -> View:
        """Returns a view of memory outside the program, which is arranged as `geometry` says."""
        # Where elements overlap, as after unfold, the whole stretch of memory is read.
        stored = geometry if geometry.is_nested else Geometry((geometry.span,), (1,), geometry.offset)
        is_known = not stored.sizes and like.dtype in NATIVE and isinstance(source, Captured) and not self.is_reused
        with private.plain_torch():
            number = like.item() if is_known else 0
        origin = _C.Origin.SCALAR_TENSOR if is_known else _C.Origin.TENSOR
        value = self.builder.data((code_of(like.dtype), stored.sizes), origin, number, stored.strides, source)
        leaf = Array(value, like.dtype, stored.sizes)
        cell = Cell(leaf, stored, self.scopes[0])
        home = device_of([like])
        cell.sharding = home.sharding_of(like) if stored is geometry else None
        if home is not HOST:
            self.device, cell.device = home, home.handle
        if stored.repeats or like.is_conj() or like.is_neg():
            cell.why_read_only = ("An expanded or lazily conjugated input is written in place", "Clone it first.")
        self.inputs.append(Input(cell, leaf, source))
        return View(cell, geometry, like.dtype)

    def view_of(self, tensor: torch.Tensor) -> View:
        view = tensor.recorded_view if isinstance(tensor, RecordedTensor) else self._view_of_real(tensor)
        if view.cell.why_unreadable:
            raise AliasError.at(*view.cell.why_unreadable)
        return view

    def _view_of_real(self, tensor: torch.Tensor) -> View:
        if id(tensor) in self.autograd.stand_ins:
            return self.autograd.stand_ins[id(tensor)].recorded_view  # type: ignore[attr-defined, no-any-return]
        handle = self.handles.get(id(tensor))
        if handle is None:
            with private.plain_torch():
                view = device_of([tensor]).view_of(self, tensor)
                handle = self.handles[id(tensor)] = Handle(tensor, view, Captured(tensor), edge_of(tensor))
                self.autograd.reals[id(tensor)] = tensor
                self.autograd.real_nodes.add(tensor.grad_fn)
        return handle.view

    def cell_of(self, tensor: torch.Tensor) -> Cell:
        return tensor.cell if isinstance(tensor, RecordedTensor) else self.view_of(tensor).cell

    def capture(self, tensor: torch.Tensor) -> View:
        """Makes a tensor's memory an input."""
        if autograd.is_transformed(tensor) and (reason := self.specialisation.why_torch_transforms):
            raise UnsupportedError.at(f"A transform of torch.func cannot pass through this loop or branch, as {reason}")
        require_recordable(tensor, self)
        geometry = geometry_of(tensor)
        whole = next((cover for cover in self.specialisation.covers if overlaps.lies_inside(tensor, cover)), tensor)
        # `p` and `p.data` are one input.
        memory = (whole.data_ptr() or id(whole), whole.dtype, geometry_of(whole), whole.is_conj(), whole.is_neg())
        if memory not in self._by_memory:
            self._by_memory[memory] = self.add_input(Captured(whole), whole, geometry_of(whole))
        return self._by_memory[memory]._replace(geometry=geometry)

    def stand_in(self, real: torch.Tensor, view: View, source: Source) -> torch.Tensor:
        """Returns a recorded tensor for an input, whose history starts here."""
        with private.plain_torch():
            edge = Edge(InputNode(), 0) if real.requires_grad else None
        tensor = with_history(RecordedTensor.over(view), edge)
        self.handles[id(tensor)] = Handle(tensor, view, source, edge)
        self.autograd.reals[id(tensor)] = real
        return tensor

    def captured_tensors(self) -> list[torch.Tensor]:
        return [x.tensor for x in self.handles.values() if not isinstance(x.tensor, RecordedTensor)]

    def input_cells(self) -> list[Cell]:
        """Returns the cells that stand for memory outside the program, on any device."""
        return [*(x.cell for x in self.inputs), *(self.device_inputs.cells() if self.device_inputs else ())]

    def read(self, tensor: torch.Tensor) -> Array:
        return self.view_of(tensor).read(self.scope)

    def new_view(self, value: Array, strides: Shape | None = None, *, device: torch.device = CPU) -> View:
        if device is not CPU and device != CPU:
            self.device = known_device(device)
        geometry = Geometry(value.shape, dense_strides(value.shape) if strides is None else strides)
        return View(Cell(value, geometry, self.scope, device), geometry, value.dtype)

    def new_tensor(self, value: Array, strides: Shape | None = None, *, device: torch.device = CPU) -> torch.Tensor:
        return RecordedTensor.over(self.new_view(value, strides, device=device), self.scope)

    def rebind(self, tensor: torch.Tensor, view: View, what: str) -> None:
        """Makes the tensor object itself another view, as `t_`, `resize_` and `t.data = ...` do."""
        if type(tensor) is not RecordedTensor or tensor.made_in is not self.scope:
            raise UnsupportedError.at(
                f"{what} changes the shape or the storage of a tensor from outside the body",
                "Use the form that returns a new tensor, or copy_ to change only the values.",
            )
        if (view.dtype, view.geometry.sizes) != (tensor.recorded_view.dtype, tensor.recorded_view.geometry.sizes):
            self.autograd.grad_states.pop(id(tensor), None)  # as `module.double()` does to its parameters
        with private.plain_torch(), torch.inference_mode(tensor.is_inference()):
            tensor.data = RecordedTensor.over(view)
        tensor.recorded_view = view

    def lift(self, tensor: torch.Tensor, *, device: torch.device = CPU) -> torch.Tensor:
        """Returns a new tensor that starts, at each step, with the values of a real one that nobody else holds."""
        with private.plain_torch():
            if tensor.ndim == 0 and tensor.dtype in NATIVE:
                return self.new_tensor(literal(tensor.item(), tensor.dtype), device=device)
            if self.is_closed:
                return self.new_tensor(_from_constants(tensor))
            dtype, shape, source = tensor.dtype, tuple(tensor.shape), Lifted(tensor.contiguous())
        leaf = self.builder.data((code_of(dtype), shape), _C.Origin.TENSOR, 0, (), source)
        return self.new_tensor(Array(leaf, dtype, shape), device=device)

    def random_key(self) -> Cell:
        """Returns the cell that counts the draws. See `random_state`."""
        if self._random_key is None:
            with private.plain_torch():
                like = torch.empty((), dtype=torch.int64, device="cpu")
            self._random_key = self.add_input(RandomState(), like, Geometry((), ())).cell
        return self._random_key

    def is_random_key(self, cell: Cell) -> bool:
        return cell is self._random_key

    @contextlib.contextmanager
    def drawing_in_lanes(self, randomness: str, lane: Array) -> Iterator[None]:
        self.randomness.append((randomness, lane))
        try:
            yield
        finally:
            self.randomness.pop()

    def next_random_state(self) -> Array:
        """Returns an int64 that differs for every draw."""
        state = self.scope.read(self.random_key())
        self.scope.write(self.random_key(), state + 1)
        return state
