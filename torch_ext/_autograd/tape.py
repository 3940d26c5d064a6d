"""Gives a reverse loop what each forward step computed, in bounded memory, for any number of steps.

The forward loop keeps the residuals of its last steps in a ring. If it took more steps than the ring holds, the ring is
filled again for each earlier stretch, from the nearest of a stack of checkpoints.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from torch_ext import _C
from torch_ext._autograd.regions import Effects, Pairs, Template, values_of
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, constant, emit, where
from torch_ext._tracing.array_loop import array_loop
from torch_ext._tracing.recording import current

# For each loop. Only what its steps write is ever touched.
RING_BYTES = 64 << 20
CHECKPOINT_BYTES = 32 << 20
# With fewer, the time would grow faster with the number of steps than the memory shrinks.
RING_SLOTS = range(4, 1 << 16)
CHECKPOINTS = range(12, 256)

Arrays = Sequence[Array]


class ForwardLoop(NamedTuple):
    initial: Arrays
    arguments: Arrays
    cond: _C.Region
    body: _C.Region
    results: Sequence[_C.Value]
    steps: int | None  # where the program's structure says how many it takes
    runs: bool  # whether it is known to take one


def _integer(number: int) -> Array:
    return constant(number, torch.int64)


def _slots(budget: int, values: Arrays, allowed: range) -> int:
    size = sum(value.size * value.dtype.itemsize for value in values) * current().lanes
    symbolic.upper_bound(size)  # for its guard
    return min(max(budget // max(symbolic.estimate(size), 1), allowed.start), allowed.stop)


def _residual_buffers(count: int, values: Arrays) -> list[Array]:
    return [emit("undefined", [], shape=(count, *value.shape), dtype=value.dtype) for value in values]


def row_of(rows: Array, position: Array) -> Array:
    starts = [position, *[_integer(0)] * (rows.ndim - 1)]
    return emit("dynamic_slice", [rows, *starts], shape=(1, *rows.shape[1:])).reshape(rows.shape[1:])


def stored(buffers: Arrays, position: Array, values: Arrays) -> list[Array]:
    return [
        emit("update_slice", [rows, x.reshape((1, *x.shape)), position, *[_integer(0)] * x.ndim], steps=[1] * rows.ndim)
        for rows, x in zip(buffers, values, strict=True)
    ]


class Tape:
    def __init__(self, loop: ForwardLoop, step: Template) -> None:
        """Finds the residuals that the backward step reads.

        `step` is a backward step, recorded on top of the loop's body.
        """
        self._loop, self._step = loop, step
        self._depth = current().builder.depth + 1
        self._next = dict(zip((x.value.stamp for x in loop.arguments), _C.gradient.results_of(loop.body), strict=True))
        # A carry that never changes, such as the bound, need not be saved.
        pairs = zip(values_of(loop.arguments), values_of(loop.initial), strict=True)
        self._fixed = [(argument, first) for argument, first in pairs if self._next[argument.stamp].is_same(argument)]
        residuals = _C.gradient.residuals_of_step(step.region, loop.results[0].stamp[0])
        self._residuals = [Array.of(value) for value in self._changing(residuals)]
        self._slots = _slots(RING_BYTES, self._residuals, RING_SLOTS)
        self._is_enough = not self._residuals or (loop.steps is not None and symbolic.fits_now(loop.steps, self._slots))
        if self._is_enough:
            self._slots = max(loop.steps or 1, 1)

    def _changing(self, values: Sequence[_C.Value]) -> list[_C.Value]:
        return [value for value in values if not any(value.is_same(argument) for argument, _ in self._fixed)]

    def _slot_of(self, time: Array) -> Array:
        return time if self._is_enough else time.rem(self._slots)

    def _run_forward(self) -> tuple[Array, list[Array]]:
        """Records the forward loop again, with a count and the ring.

        Where both are in one graph, it replaces the first.
        """
        loop, scope = self._loop, current().scope
        count = len(loop.arguments)
        succeeds = not any(earlier.is_same(loop.results[0]) for earlier, _ in scope.successors) and scope.merges_loops
        effects = Effects.ALL if succeeds else Effects.NONE
        results = [*_C.gradient.results_of(loop.body), *values_of(self._residuals)]
        body = Template(_C.gradient.region_of(results, _C.gradient.effects_in(loop.body), self._depth))

        def bound_to(carries: Arrays) -> Pairs:
            return list(zip(values_of(loop.arguments), values_of(carries[:count]), strict=True))

        def step(*carries: Array) -> Arrays:
            made, (time, *ring) = body.replay(bound_to(carries), effects), carries[count:]
            return [*made[:count], time + 1, *stored(ring, self._slot_of(time), made[count:])]

        finals = array_loop(
            [*loop.initial, _integer(0), *_residual_buffers(self._slots, self._residuals)],
            lambda *carries: Template(loop.cond).replay(bound_to(carries), effects)[0],
            step,
        )
        if succeeds:
            scope.successors.append((loop.results[0], finals[0].value))
        return finals[count], finals[count + 1 :]

    def _run_back(self, begin: Array, end: Array, ring: Arrays, arguments: Arrays, initial: Arrays) -> list[Array]:
        def step(after: Array, *carries: Array) -> Arrays:
            time = after - 1
            saved = [row_of(rows, self._slot_of(time)) for rows in ring]
            pairs = zip(values_of([*self._residuals, *arguments]), values_of([*saved, *carries]), strict=True)
            return [time, *self._step.replay([*self._fixed, *pairs])]

        return array_loop([end, *initial], lambda after, *_: after > begin, step)[1:]

    def _state(self) -> list[_C.Value]:
        """Returns the carries from which the residuals of the later steps can be computed."""
        state: dict[tuple[int, int], _C.Value] = {}
        wanted = values_of(self._residuals)
        while wanted:
            read = self._changing(_C.gradient.arguments_read(_C.gradient.region_of(wanted, [], self._depth)))
            fresh = {argument.stamp: argument for argument in read if argument.stamp not in state}
            state |= fresh
            wanted = [self._next[stamp] for stamp in fresh]
        return list(state.values())

    def reverse(self, arguments: Arrays, initial: Arrays) -> list[Array]:
        """Returns the last results of the backward step, which is given its earlier ones as `arguments`."""
        steps, ring = self._run_forward()
        if self._is_enough:
            return self._run_back(_integer(0), steps, ring, arguments, initial)
        state = self._state()
        firsts = {
            argument.value.stamp: first
            for argument, first in zip(self._loop.arguments, self._loop.initial, strict=True)
        }
        wanted = [*(self._next[argument.stamp] for argument in state), *values_of(self._residuals)]
        advance = Template(_C.gradient.region_of(wanted, [], self._depth))

        def take_step(carries: Arrays, time: Array, ring: Arrays) -> Arrays:
            made = advance.replay([*self._fixed, *zip(state, values_of(carries), strict=True)], Effects.NONE)
            return [*made[: len(state)], *stored(ring, self._slot_of(time), made[len(state) :])]

        stack = _Checkpoints([firsts[argument.stamp] for argument in state], self._slots, take_step)
        kept = len(stack.empty) + len(ring)

        def stretch(end: Array, *carries: Array) -> Arrays:
            begin = (end - self._slots).max(0)
            refilled = stack.refill(begin, end, end.eq(steps), carries[:kept])
            return [begin, *refilled, *self._run_back(begin, end, refilled[-len(ring) :], arguments, carries[kept:])]

        finals = array_loop([steps, *stack.empty, *ring, *initial], lambda end, *_: end > 0, stretch)[1:]
        current().scope.overwritten += zip(values_of(ring), values_of(finals[kept - len(ring) : kept]), strict=True)
        return finals[kept:]


class _Checkpoints:
    """A stack of (time, state). Its carries are its height, and a shelf for the times and for each of the state."""

    def __init__(self, initial: Arrays, stretch: int, take_step: Callable[[Arrays, Array, Arrays], Arrays]) -> None:
        self._first = [_integer(0), *initial]
        self._stretch = stretch
        self._take_step = take_step
        self._capacity = _slots(CHECKPOINT_BYTES, self._first, CHECKPOINTS)
        self.empty = [_integer(0), *_residual_buffers(self._capacity + 1, self._first)]

    def refill(self, begin: Array, end: Array, is_filled: Array, carries: Arrays) -> list[Array]:
        """Returns the stack and the ring once the ring holds the steps [begin, end).

        It takes the top checkpoint off.
        """
        count = len(self._first)
        height, buffers, ring = carries[0], carries[1 : 1 + count], carries[1 + count :]
        below = (height - 1).max(0)
        time, *state = (
            where(height > 0, row_of(rows, below), first) for rows, first in zip(buffers, self._first, strict=True)
        )

        def step(time: Array, *carries: Array) -> Arrays:
            return [time + 1, *self._take_step(carries[: count - 1], time, carries[count - 1 :])]

        def hop(*carries: Array) -> Arrays:
            point, (height, *rest) = carries[:count], carries[count:]
            buffers, ring = rest[:count], rest[count:]
            is_early = point[0] < begin
            # The hops shorten as the stack fills, so that what is left of it is enough to take each apart later.
            stretches = _divided_up((begin - point[0]).max(0), _integer(self._stretch))
            taken = _divided_up(stretches, ((self._capacity - height) / 2).max(1))
            stop = where(is_early, begin - (stretches - taken) * self._stretch, end)
            pushed = stored(buffers, height, point)
            moved = array_loop([*point, *ring], lambda time, *_: time < stop, step)
            return [*moved[:count], height + is_early.to(torch.int64), *pushed, *moved[count:]]

        start = [where(is_filled, end, time), *state, below, *buffers, *ring]
        return array_loop(start, lambda time, *_: time < end, hop)[count:]


def _divided_up(count: Array, divisor: Array) -> Array:
    return (count + divisor - 1) / divisor
