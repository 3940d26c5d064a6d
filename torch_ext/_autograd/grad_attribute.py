"""`.grad` while recording: a tensor and whether it is there, each in a cell, so that loops and branches carry them."""

import enum
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._autograd.cotangent import Cotangent, add_arrays
from torch_ext._base.errors import AliasError, OperandError
from torch_ext._ir.array import Array, constant, literal, zeros
from torch_ext._ir.dtypes import code_of
from torch_ext._ir.sources import Source
from torch_ext._ir.strides import Geometry
from torch_ext._storage.cells import CPU, Cell, Scope, View
from torch_ext._storage.history import Edge, ErrorNode, edge_of, gradient_error, with_history
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private import autograd
from torch_ext._tracing.recording import Recording


class Reader(enum.Enum):
    """What the code that reads a `.grad` does with it."""

    ANY = enum.auto()
    CLEARS = enum.auto()  # which does no harm to one that is absent
    TAKES_ZEROS = enum.auto()  # it treats zeros as it treats None


class Zeros(Source):
    def __init__(self, dtype: torch.dtype, shape: Sequence[int]) -> None:
        self._dtype, self._shape = dtype, shape

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        return torch.zeros(self._shape, dtype=self._dtype, device="cpu")


def _has_grad(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf and tensor.grad is not None


class _GradOf(Source):
    name = "a .grad"

    def __init__(self, owner: Source) -> None:
        self._owner = owner

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        owner = self._owner.fetch(arguments)
        return owner.grad.detach().contiguous() if _has_grad(owner) else owner.new_zeros(owner.shape)  # type: ignore[union-attr]


class _HasGrad(Source):
    def __init__(self, owner: Source) -> None:
        self._owner = owner

    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(_has_grad(self._owner.fetch(arguments)), device="cpu")


def root_leaf(recording: Recording, source: Source, dtype: torch.dtype, shape: Sequence[int]) -> Array:
    """Returns a value that every scope can read, made from inside any."""
    source = recording.device.bind(source)
    return Array.of(recording.builder.data((code_of(dtype), shape), _C.Origin.TENSOR, 0, (), source))


class GradState:
    """One tensor's `.grad`. Where there is none the value is zeros, so adding to it is right in either case."""

    def __init__(self, recording: Recording, tensor: torch.Tensor) -> None:
        self._recording, self._tensor = recording, tensor
        view = recording.view_of(tensor)
        self._dtype, self._geometry = view.dtype, Geometry.dense(view.geometry.sizes)
        handle = recording.handles.get(id(tensor))
        self._owner = handle.source if handle else None
        self._was_replaced = False
        self._history: tuple[Edge | None, Scope] | None = None  # from `create_graph`, and where that was
        self.is_assumed_present = False  # inside a branch on `uncertain_flag`
        with private.plain_torch():
            real = recording.autograd.reals.get(id(tensor))
            self._real_grad = real.grad if real is not None and real.is_leaf else None
            if real is not None and (owner := self._owner):
                state = real.is_leaf, autograd.hooks_of(real)
                recording.assumptions.append(
                    lambda arguments: ((x := owner.fetch(arguments)).is_leaf, autograd.hooks_of(x)) == state
                )
        self.device = view.cell.device
        self._first_flag, value = self._initial(view.cell.device)
        scope = recording.scopes[0] if handle else recording.scope_of(tensor)
        self._value = Cell(value, self._geometry, scope, view.cell.device)
        self._value.tensors = []
        self._flag = Cell(self._first_flag, Geometry((), ()), scope)
        if handle:
            recording.epilogues.append(self)

    def _initial(self, device: torch.device) -> tuple[Array, Array]:
        recording, kind = self._recording, (self._dtype, self._geometry.sizes)
        if self._owner and device == CPU:
            return root_leaf(recording, _HasGrad(self._owner), torch.bool, ()), root_leaf(
                recording, _GradOf(self._owner), *kind
            )
        flag = literal(self._real_grad is not None, torch.bool, _C.Origin.DEVICE_DATA)
        if self._real_grad is None:
            return flag, root_leaf(recording, Zeros(*kind), *kind)
        view = recording.view_of(self._real_grad)
        if not view.is_whole:
            raise gradient_error("A .grad that is a view of another tensor, in a loop on the device,", "Clone it.")
        return flag, view.cell.value

    def _is_present(self) -> bool | None:
        """Returns whether there is a gradient, or None if only the running program knows."""
        flag = self._flag.value.value
        if not flag.is_same(self._first_flag.value):
            return bool(flag.number) if flag.is_constant else None
        was_present, owner = self._real_grad is not None, self._owner
        if owner:
            self._recording.assumptions.append(lambda arguments: _has_grad(owner.fetch(arguments)) == was_present)
        return was_present

    def get(self, reader: Reader) -> Any:
        """Returns the gradient, or None."""
        scope = self._recording.scope
        needs_answer = not (reader is Reader.CLEARS and self._owner and scope is self._flag.scope)
        is_present = self._is_present() if needs_answer else None
        if is_present is False:
            return None
        tensor = RecordedTensor.over(View(self._value, self._geometry, self._dtype), scope)
        if self._history is not None:
            edge, home = self._history
            stale = ErrorNode("A derivative of a .grad outside the step or the branch that made it", [])
            tensor = with_history(tensor, edge if home.is_open else Edge(stale, 0))  # type: ignore[assignment]
        if is_present is None and reader is Reader.ANY and not self.is_assumed_present:
            return self._recording.optional(scope.read(self._flag), tensor)
        return tensor

    def uncertain_flag(self) -> Array | None:
        """Returns whether there is a gradient, if only the running program knows."""
        return self._recording.scope.read(self._flag) if self._is_present() is None else None

    def _write(self, value: Array, is_present: bool) -> None:
        scope = self._recording.scope
        scope.write(self._value, value)
        scope.write(self._flag, constant(is_present, torch.bool))

    def _detach_old_gradients(self) -> None:
        """Gives the tensors that were the gradient until now a cell of their own, with its present value."""
        scope, gone = self._recording.scope, Scope()
        gone.close()
        cells = [Cell(self._value.value, self._geometry, home, self._value.device) for home in (gone, scope)]
        for reference in self._value.tensors or ():
            if (tensor := reference()) is not None:
                tensor.recorded_view = tensor.recorded_view._replace(cell=cells[tensor.made_in is scope])
        self._value.tensors, self._was_replaced = [], True

    def set(self, gradient: torch.Tensor | None) -> None:
        recording, self._history = self._recording, None
        if gradient is None:
            self._detach_old_gradients()
            return self._write(zeros(self._geometry.sizes, self._dtype), False)
        view = recording.view_of(gradient)
        if (view.dtype, view.geometry.sizes) != (self._dtype, self._geometry.sizes):
            raise OperandError.at("A .grad must have the shape and the dtype of its tensor")
        if view.cell is self._value and view.is_whole:  # as `p.grad /= n` ends
            return None
        value = view.read(recording.scope)
        self._detach_old_gradients()
        self._write(value, True)
        view.cell.why_read_only = ("A tensor is written under its old name after it became a .grad", "Write to .grad.")
        if type(gradient) is RecordedTensor and gradient.made_in is recording.scope and view.geometry == self._geometry:
            gradient.recorded_view = View(self._value, self._geometry, self._dtype)
            self._value.tensors = [weakref.ref(gradient)]
        return None

    def add_with_history(self, gradient: Cotangent) -> None:
        """Records `backward(create_graph=True)`. No history is carried between steps, or leaves the program."""
        earlier = self.get(Reader.CLEARS) if self._is_present() else None
        if self._is_present() is None:
            raise gradient_error(
                "backward(create_graph=True) into a .grad that an earlier step or branch may have left",
                "Call zero_grad() before it, or use torch.autograd.grad.",
            )
        with torch.enable_grad():
            total = gradient.zeroed() if earlier is None else earlier + gradient.zeroed()
        self.add(gradient)
        self._history = edge_of(total), self._recording.scope

    def add(self, gradient: Cotangent) -> None:
        scope, flag, term = self._recording.scope, self._flag.value, self._recording.read(gradient.zeroed())
        is_known = flag.value.is_constant
        scope.write(
            self._value, term if is_known and not flag.value.number else add_arrays(scope.read(self._value), term)
        )
        if gradient.present is None or (is_known and flag.value.number):
            scope.write(self._flag, constant(True, torch.bool))
        else:
            scope.write(self._flag, gradient.present if is_known else scope.read(self._flag) | gradient.present)

    def finals(self) -> list[Array]:
        recording = self._recording
        if self._value not in recording.scope.first_writes:
            return []
        if self._real_grad is not None and self.device == CPU and id(self._real_grad) in recording.handles:
            raise AliasError.at(
                "Compiled code changes a .grad that it also has under another name", "Read it as .grad."
            )
        flag = self._flag.value
        if not flag.value.is_constant:
            return [self._value.value, flag]
        return [self._value.value if flag.value.number else flag]

    def commit(self, arguments: Sequence[Any], finals: Sequence[torch.Tensor]) -> None:
        assert self._owner is not None
        owner = self._owner.fetch(arguments)
        is_known_absent = len(finals) == 1 and finals[0].dtype is torch.bool
        if is_known_absent or (len(finals) == 2 and not finals[1]):
            owner.grad = None
        elif owner.grad is None or self._was_replaced:
            owner.grad = finals[0].to(owner.device)
        else:
            owner.grad.detach().copy_(finals[0])


def grad_state(recording: Recording, tensor: torch.Tensor) -> GradState:
    if id(tensor) not in recording.autograd.grad_states:
        recording.autograd.grad_states[id(tensor)] = GradState(recording, tensor)
    state: GradState = recording.autograd.grad_states[id(tensor)]
    return state
