"""What must be true of a call for a recording to serve it."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from torch_ext import _C
from torch_ext._base.errors import ArgumentError
from torch_ext._frontend.symbolic_calls import has_numbers
from torch_ext._ir.sources import Captured, is_sparse, shardings
from torch_ext._staging.inputs import is_input
from torch_ext._staging.program import Growing, StagedCall
from torch_ext._staging.running import Runner
from torch_ext._state.guards import StateGuards
from torch_ext._storage.tensor import RecordedTensor

_VALUE_TYPES = frozenset((type(None), bool, str, bytes, torch.dtype, torch.device))


def _layout_of(tensor: torch.Tensor) -> Hashable:
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.requires_grad,
        tensor.is_cpu,
        shardings.get(tensor) if shardings.data else None,
    )


class _Identity:
    """Compares an object by which one it is, and keeps it alive so that no other gets its id."""

    def __init__(self, held: object) -> None:
        self.held = held

    def __hash__(self) -> int:
        return id(self.held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.held is self.held


def signature_of(arguments: Sequence[Any]) -> tuple[list[Hashable], list[int]]:
    """Returns an item for each argument, and apart from those the ints and the tensors' sizes and strides."""
    signature: list[Any] = []
    numbers: list[int] = []
    first_positions: dict[int, int] = {}
    for position, argument in enumerate(arguments):
        kind = type(argument)
        if isinstance(argument, torch.Tensor) and not is_sparse(argument):
            layout: Any = has_numbers(argument) and _layout_of(argument)
            if layout:
                numbers += *layout[0], *layout[1]
            first = first_positions.setdefault(id(argument), position)
            signature.append((kind, layout and (len(layout[0]), layout[2:]), first))
        elif kind is int:
            signature.append(kind)
            numbers.append(argument)
        elif kind in _VALUE_TYPES:
            signature.append((kind, argument))
        elif isinstance(argument, float):
            signature.append(float)
        elif kind is Growing:
            signature.append(kind)
        elif isinstance(argument, np.ndarray):
            raise ArgumentError.at("A compiled function cannot take a NumPy array", "Pass torch.from_numpy(array).")
        elif isinstance(argument, slice | range | complex | np.generic | set | frozenset):
            signature.append(repr(argument))
        else:
            signature.append(_Identity(argument))
    return signature, numbers


def _signature_of_state(arguments: Sequence[Any], leaves: Sequence[Any]) -> list[object]:
    # Which tensors are the same counts between the two as well.
    own = [_Identity(x) if isinstance(x, np.ndarray | torch.nn.Parameter) else x for x in leaves]
    found = signature_of([*(x for x in arguments if isinstance(x, torch.Tensor)), *own])[0][-len(leaves) :]
    numbers = signature_of([x for x in own if has_numbers(x) and not (type(x) is int and is_input(x))])[1]
    return [*(x if type(x) is _Identity else key for x, key in zip(own, found, strict=True)), numbers]


class Variant:
    """One recording of a signature. Others may differ from it in the Python state that they have read."""

    def __init__(self, staged: StagedCall, name: str, arguments: Sequence[Any], sizes: _C.sizes.Guards | None) -> None:
        self.sizes = sizes  # None: it serves the sizes that it was recorded with
        self.staged, self.runner = staged, Runner(staged, name)
        recording, session = staged.recording, staged.session
        guards = StateGuards(staged.snapshot, session.names, staged.state.slots, staged.unread)
        self._values, self._objects = guards.values, guards.objects
        leaves = staged.state.leaves(staged.state.values()) or []
        self._state = _signature_of_state(arguments, leaves) if leaves else []
        inputs = [*arguments, *leaves]
        self._numbers = [(position, repr(inputs[position])) for position in staged.plan.fixed_numbers]
        self._arrays = list(session.arrays.values())
        self._layouts = [(x, _layout_of(x), x.storage_offset()) for x in recording.captured_tensors()]
        # A tensor that is read through another must stay where it is in that one.
        wholes = {x.cell: x.source.tensor for x in recording.inputs if isinstance(x.source, Captured)}
        pairs = [
            (wholes.get(x.view.cell), x.tensor)
            for x in recording.handles.values()
            if not isinstance(x.tensor, RecordedTensor)
        ]
        self._parts = [(a, b, b.data_ptr() - a.data_ptr()) for a, b in pairs if a is not None and a is not b]
        self._assumptions = recording.assumptions
        self.has_wrong_assumption = False

    def guards_of_plain_call(self) -> tuple[tuple[_C.Guards, ...], tuple[torch.Tensor, ...]] | None:
        """Returns the guards and the captured tensors, if a call checks nothing else and only gives results."""
        staged = self.staged
        checks_more = staged.state.slots or self._numbers or self._arrays or self._assumptions or self._parts
        if checks_more or staged.recording.uses_storage_offsets or not staged.only_gives_results:
            return None
        return (self._values, self._objects), tuple(tensor for tensor, _, _ in self._layouts)

    def is_current(self) -> bool:
        """Returns whether the objects and tensors that it captured are still those that the function would find."""
        if not self._objects.hold():
            return False
        for tensor, layout, offset in self._layouts:
            if _layout_of(tensor) != layout or tensor.storage_offset() != offset:
                return False
        return not self._parts or all(b.data_ptr() - a.data_ptr() == distance for a, b, distance in self._parts)

    def inputs_for(self, arguments: list[Any]) -> tuple[list[Any], list[Any]] | None:
        """Returns the program's inputs and the values of its state, or None if it does not serve this call."""
        if not (self._values.hold() and (self.is_current() if self._layouts else self._objects.hold())):
            return None
        state, values = self.staged.state, []
        if state.slots:
            leaves = state.leaves(values := state.values())
            if leaves is None or (leaves and _signature_of_state(arguments, leaves) != self._state):
                return None
            arguments = arguments + leaves
        for position, text in self._numbers:
            if repr(arguments[position]) != text:
                return None
        for array, seen in self._arrays:
            if array.shape != seen.shape or array.tobytes() != seen.tobytes():
                return None
        if self._assumptions and not all(holds(arguments) for holds in self._assumptions):
            self.has_wrong_assumption = True
            return None
        return arguments, values
