"""torch's default generator as recorded state, which loops and branches carry like any other.

A draw hashes a key and then counts it up. The first key is the next number of the real generator. Code that seeds,
saves or restores the generator also carries `base`, the real generator's state that the key started from, and
`first`, the key before any draw. After the run the real generator gets `base`, advanced once if anything was drawn.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import DataDependenceError, OperandError, UnsupportedError
from torch_ext._ir.array import Array, WeakScalar, literal
from torch_ext._ir.dtypes import code_of
from torch_ext._ir.fallback import record_call
from torch_ext._ir.sources import Lifted, RandomState, Source, draw_key
from torch_ext._ir.strides import Geometry
from torch_ext._storage.cells import CPU, Cell, View
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private.patches import default_generator_patch
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording, active
from torch_ext._tracing.retrace import Retrace


class _EntryState(Source):
    def fetch(self, arguments: Sequence[Any]) -> torch.Tensor:
        return torch.default_generator.get_state()


class _Snapshot(RecordedTensor):
    """What `get_rng_state` gives while nothing looks at its bytes: the values of the three cells."""

    values_of_cells: list[Array]
    view_of_bytes: View

    @property
    def recorded_view(self) -> View:
        if (recording := active.recording) is not None:
            recording.specialisation.materialises_random_state = True
            raise Retrace(recording.specialisation)
        return self.view_of_bytes

    @recorded_view.setter
    def recorded_view(self, view: View) -> None:
        self.view_of_bytes = view


def _generator_at(state: torch.Tensor, has_drawn: object = False) -> torch.Generator:
    generator = torch.Generator().set_state(state)
    if has_drawn:
        draw_key(generator)
    return generator


def _state_and_key(generator: torch.Generator) -> list[torch.Tensor]:
    return [generator.get_state(), draw_key(generator)]


class RecordedGenerator:
    """Has the methods of `torch.Generator` that `torch.random` calls. It is also the program's epilogue."""

    device = CPU

    def __init__(self, recording: Recording) -> None:
        if recording.is_closed or recording.is_finished:
            raise UnsupportedError.at("A composite or a backward function cannot use the random generator's state")
        self._recording, self._key = recording, recording.random_key()
        entry = next(x for x in recording.inputs if isinstance(x.source, RandomState))
        entry.source.advances = False  # type: ignore[attr-defined]
        with private.plain_torch():
            self._shape = tuple(torch.default_generator.get_state().shape)
            self._entry_state = self._leaf(
                Lifted(_EntryState().fetch(())) if not recording.is_reused else _EntryState()
            )
        self._base = Cell(self._entry_state, Geometry.dense(self._shape), recording.scopes[0])
        self._first = Cell(entry.leaf, Geometry((), ()), recording.scopes[0])
        self._seeds: dict[tuple[int, int], int] = {}  # by the stamp of the state that each gives
        recording.epilogues.append(self)

    def _leaf(self, source: Source) -> Array:
        return Array.of(
            self._recording.builder.data((code_of(torch.uint8), self._shape), _C.Origin.TENSOR, 0, (), source)
        )

    def _read(self) -> list[Array]:
        return [self._recording.scope.read(cell) for cell in (self._base, self._first, self._key)]

    def _write(self, *values: Array) -> torch.Generator:
        for cell, value in zip((self._base, self._first, self._key), values, strict=True):
            self._recording.scope.write(cell, value)
        return torch.default_generator

    def _start_from(self, name: str, make: Any, *operands: Array) -> Array:
        """Continues from the generator that `make` gives when the program runs. Returns its state."""
        given = [(x, Geometry.dense(x.shape)) for x in operands]
        with private.plain_torch():
            types = [torch.empty(self._shape, dtype=torch.uint8), torch.empty((), dtype=torch.int64)]
        (state, _), (key, _) = record_call(name, lambda *real: _state_and_key(make(*real)), given, results_like=types)
        self._write(state, key, key)
        return state

    def manual_seed(self, seed: Any) -> torch.Generator:
        if isinstance(seed, torch.Tensor):
            number = Number.item_of(self._recording.read(seed)).array().to(torch.int64)
            operand = WeakScalar(number.value, number.dtype, ())
            self._start_from("torch.manual_seed", lambda real: torch.Generator().manual_seed(real), operand)
            return torch.default_generator
        with private.plain_torch():
            generator = torch.Generator().manual_seed(operator.index(seed))
            state, key = _state_and_key(generator)
            base, first = self._leaf(Lifted(state)), literal(int(key), torch.int64, _C.Origin.DEVICE_DATA)
        self._seeds[base.value.stamp] = generator.initial_seed()
        return self._write(base, first, first)

    def seed(self) -> int:
        raise UnsupportedError.at("Compiled code cannot call torch.seed()", "Call it before.")

    def initial_seed(self) -> int:
        base = self._base.value.value
        if base.is_same(self._entry_state.value):
            seed = torch.default_generator.initial_seed()
            self._recording.assumptions.append(lambda _: torch.default_generator.initial_seed() == seed)
            return seed
        if base.stamp not in self._seeds:
            raise DataDependenceError.at("initial_seed() needs a value that is known only when the compiled code runs")
        return self._seeds[base.stamp]

    def get_state(self) -> torch.Tensor:
        base, first, key = values = self._read()
        if self._recording.specialisation.materialises_random_state:
            return self._recording.new_tensor(
                self._start_from("torch.get_rng_state", _generator_at, base, key.ne(first))
            )
        snapshot = _Snapshot.over(self._recording.new_view(base))
        snapshot.values_of_cells = values
        return snapshot

    def set_state(self, state: torch.Tensor) -> torch.Generator:
        if isinstance(state, _Snapshot):
            state.view_of_bytes.cell.require_live()
            return self._write(*state.values_of_cells)
        value = self._recording.read(state)
        if (value.dtype, value.shape) != (torch.uint8, self._shape):
            raise OperandError.at("set_rng_state takes a tensor that get_rng_state gave")
        self._start_from("torch.set_rng_state", _generator_at, value)
        return torch.default_generator

    def finals(self) -> list[Array]:
        return [self._base.value, self._key.value.ne(self._first.value)]

    def commit(self, arguments: Sequence[Any], finals: Sequence[torch.Tensor]) -> None:
        torch.default_generator.set_state(_generator_at(finals[0].cpu(), finals[1]).get_state())


def recorded_generator() -> RecordedGenerator | None:
    """Returns the default generator of this thread's recording, or None outside the user's recorded code."""
    recording = active.recording
    if recording is None or not recording.is_user_code:
        return None
    found = (x for x in recording.epilogues if isinstance(x, RecordedGenerator))
    return next(found, None) or RecordedGenerator(recording)


GENERATOR_PATCH = default_generator_patch(recorded_generator)
