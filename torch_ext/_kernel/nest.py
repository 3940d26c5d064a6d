"""A nest's schedule, and the ways to look at it and to run it."""

import collections
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from torch_ext._base.errors import ArgumentError, IndexRangeError, LoopAllocationWarning, UnsupportedError
from torch_ext._base.options import current_options
from torch_ext._C import nest as native
from torch_ext._kernel.arguments import bindings_of, checked_sizes, dense_input
from torch_ext._kernel.errors import refusals_as
from torch_ext._kernel.plan import Plan, describe
from torch_ext._kernel.program import Program, Signature
from torch_ext._kernel.tensor import Loop, Tensor
from torch_ext._tracing import recording


@dataclasses.dataclass(frozen=True)
class _Placement:
    tensor: Tensor
    at: Loop | None
    memory: str
    copy: Tensor | None = None


class Nest:
    """The loops that compute `outputs` from `inputs`. Call it with a CPU tensor for each input.

    At first each stage is computed whole, one after another. The methods change where things are computed and
    kept, but not what is computed. `dram_bytes` is the capacity of ordinary memory, by default the machine's.
    """

    def __init__(
        self, inputs: Tensor | Sequence[Tensor], outputs: Tensor | Sequence[Tensor], *, dram_bytes: int | None = None
    ) -> None:
        if dram_bytes is not None and not (type(dram_bytes) is int and 0 < dram_bytes < 2**63):
            raise ArgumentError.at(f"dram_bytes cannot be {dram_bytes!r}", "Give a positive int, or None.")
        self._signature = _signature_of(_as_tensors(inputs), _as_tensors(outputs), dram_bytes)
        self._returns_one = isinstance(outputs, Tensor)
        self._placements: list[_Placement] = []
        self._splits: dict[Loop, tuple[Loop, int]] = {}  # by axis
        self._parallel: list[Loop] = []
        self._programs: dict[str, Program] = {}  # by policy

    def compute_at(self, stage: Tensor, at: Loop | None, *, memory: str = "dram") -> None:
        """Computes, at each step of the loop, just the part of `stage` that the step reads.

        None is before all loops.
        """
        self._check_placement(stage, at, memory)
        if stage in self._signature.inputs or stage in self._signature.outputs:
            raise ArgumentError.at(f"{stage.name} is an input or an output, so its memory is the caller's")
        self._placements = [placement for placement in self._placements if placement.copy or placement.tensor != stage]
        self._placements.append(_Placement(stage, at, memory))
        self._programs.clear()

    def cache_read(self, tensor: Tensor, at: Loop | None, *, memory: str = "l1") -> str:
        """Copies, at each step of the loop, the part of `tensor` that the step reads. Returns the copy's name."""
        self._check_placement(tensor, at, memory)
        if any(placement.copy and (placement.tensor, placement.at) == (tensor, at) for placement in self._placements):
            raise ArgumentError.at(f"{tensor.name} is already cached at {at}")
        copies = [placement.copy for placement in self._placements if placement.copy]
        taken = {known.name for known in (*self._signature.inputs, *self._signature.stages, *copies)}
        name = f"{tensor.name}_{memory}"
        while name in taken:
            name += "_"
        self._placements.append(_Placement(tensor, at, memory, Tensor(name, tensor.shape, tensor.dtype)))
        self._programs.clear()
        return name

    def split(self, axis: Loop, length: int) -> Loop:
        """Runs an axis in blocks of `length`, of which the last may be shorter. Returns the loop over the blocks."""
        self._check_loop(axis)
        if axis._variable not in axis._stage._axes or axis in self._splits:
            raise ArgumentError.at(f"The {axis} cannot be split", "Only an axis of a stage can be, and only once.")
        if not (type(length) is int and 0 < length < 2**62):
            raise ArgumentError.at(f"A block cannot have the length {length!r}", "Give a positive int.")
        outer = Loop(axis._stage, native.variable(f"{axis._variable}_block"))
        self._splits[axis] = outer, length
        self._programs.clear()
        return outer

    def parallel(self, loop: Loop) -> None:
        """Shares the loop's steps among `torch.get_num_threads()` threads. Each has its own buffers inside it."""
        self._check_loop(loop)
        if loop._variable in loop._stage._uses.reductions:
            raise ArgumentError.at(f"The {loop} is a reduction, and cannot be parallel")
        self._parallel.append(loop)
        self._programs.clear()

    def __str__(self) -> str:
        """Returns the loops as scheduled, with each buffer where it is filled."""
        return str(self._build().nest).rstrip()

    def plan(self, /, **sizes: int) -> Plan:
        """Places the buffers under the current options. Offsets and totals need a value for every size."""
        sizes = checked_sizes(sizes, self._signature.sizes)
        program = self._program()
        layout = program.lay_out(sizes, program.machine()) if len(sizes) == len(self._signature.sizes) else None
        with refusals_as():
            return describe(program.placed, layout, bindings_of(sizes))

    def kernel_text(self) -> str:
        """Returns the kernel IR that becomes machine code."""
        return self._program().lower().program.text()

    def __call__(self, /, *tensors: torch.Tensor, **sizes: int) -> Any:
        """Returns the outputs. A size that no input's shape gives is passed by name."""
        inputs = self._signature.inputs
        if recording.active.recording is not None:
            raise UnsupportedError.at("A nest cannot be called in a loop's body or a compiled function")
        if len(tensors) != len(inputs):
            raise ArgumentError.at(f"The nest takes {list(inputs)}, but got {len(tensors)} arguments")
        dense = [dense_input(declared, given) for declared, given in zip(inputs, tensors, strict=True)]
        outputs = self._program().run(dense, checked_sizes(sizes, self._signature.sizes))
        return outputs[0] if self._returns_one else tuple(outputs)

    def _program(self) -> Program:
        policy = current_options().loop_allocations
        if policy not in self._programs:
            self._programs[policy] = Program(self._signature, self._build(), policy)
        for warning in self._programs[policy].warnings:
            warnings.warn(warning, LoopAllocationWarning, stacklevel=3)
        return self._programs[policy]

    def _build(self) -> native.BuiltNest:
        inputs, outputs, stages, sizes, _ = self._signature
        schedule = native.Schedule(
            [native.size(name) for name in sizes],
            [tensor._native for tensor in inputs],
            [tensor._native for tensor in outputs],
        )
        for stage in stages:
            assert stage._formula is not None
            schedule.add_stage(stage._native, stage._axes, stage._formula)
        for placement in self._placements:
            copy = placement.copy._native if placement.copy else None
            schedule.place(placement.tensor._native, _level(placement.at), native.Memory[placement.memory], copy)
        for axis, (outer, length) in self._splits.items():
            schedule.split(_level(axis), outer._variable, length)
        for loop in self._parallel:
            schedule.parallel(_level(loop))
        with refusals_as():
            built = schedule.build()
        with refusals_as(IndexRangeError):
            built.check_reads({})
        return built

    def _check_loop(self, loop: object) -> None:
        if not isinstance(loop, Loop):
            raise ArgumentError.at(f"{loop!r} is not a loop", 'Name one as in stage.loop("i").')
        stage = loop._stage
        is_known = loop._variable in (*stage._axes, *stage._uses.reductions)
        if stage not in self._signature.stages or not (is_known or loop in dict(self._splits.values())):
            raise ArgumentError.at(f"The {loop} is not part of this nest")

    def _check_placement(self, tensor: object, at: object, memory: object) -> None:
        if not isinstance(tensor, Tensor) or tensor not in (*self._signature.inputs, *self._signature.stages):
            raise ArgumentError.at(f"{tensor!r} is not a tensor of this nest")
        if at is not None:
            self._check_loop(at)
        if memory not in ("dram", "l1"):
            raise ArgumentError.at(f"memory cannot be {memory!r}", "Choose one of 'dram', 'l1'.")


def _level(loop: Loop | None) -> tuple[native.Tensor | None, native.Expr]:
    return (None, native.Expr(0)) if loop is None else (loop._stage._native, loop._variable)


def _as_tensors(given: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    tensors = tuple(given) if isinstance(given, Sequence) else (given,)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise ArgumentError.at(
                f"A nest is made of tensors from tx.kernel.input and compute, but got a {type(tensor).__name__}"
            )
    return tensors


def _signature_of(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...], dram_bytes: int | None) -> Signature:
    for tensor in inputs:
        if tensor._formula is not None:
            raise ArgumentError.at(f"{tensor.name} is computed, so it cannot be an input")
    for tensor in outputs:
        if tensor._formula is None or None in tensor._extents:
            raise ArgumentError.at(f"{tensor} cannot be an output", "An output is computed, and has a full shape.")
    if not outputs or len(set(outputs)) < len(outputs):
        raise ArgumentError.at("A nest needs at least one output, and none twice")

    reached, waiting = set(outputs), list(outputs)
    while waiting:
        unseen = set(waiting.pop()._uses.tensors) - reached
        reached |= unseen
        waiting += unseen
    stages = sorted(reached - set(inputs), key=lambda tensor: tensor._rank_in_order)
    if missing := [tensor.name for tensor in stages if tensor._formula is None]:
        raise ArgumentError.at(f"The nest reads {', '.join(missing)}, which its inputs do not list")
    name, count = collections.Counter(tensor.name for tensor in (*inputs, *stages)).most_common(1)[0]
    if count > 1:
        raise ArgumentError.at(f"The nest has {count} tensors named {name}")
    sizes = dict.fromkeys(size for tensor in (*inputs, *stages) for size in tensor._uses.sizes)
    return Signature(inputs, outputs, tuple(stages), tuple(sizes), dram_bytes)
