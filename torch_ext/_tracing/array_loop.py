"""Loops over values of the graph, for lowerings and gradients."""

from collections.abc import Callable, Sequence

from torch_ext._ir.array import Array, broadcast_shape, where
from torch_ext._tracing.recording import current

Arrays = Sequence[Array]


def array_loop(initial: Arrays, cond: Callable[..., Array], body: Callable[..., Arrays]) -> list[Array]:
    recording = current()
    builder = recording.builder
    arguments = [Array.of(builder.argument(value.type, builder.depth)) for value in initial]
    regions = recording.record_region(lambda _: [cond(*arguments)]), recording.record_region(lambda _: body(*arguments))
    return [Array.of(x) for x in builder.loop([x.value for x in initial], [x.value for x in arguments], *regions)]


def iterate(is_active: Array, initial: Arrays, step: Callable[..., Arrays]) -> list[Array]:
    """Steps each element for as long as it is active. `step` returns whether it still is, and then the new values."""

    def body(is_active: Array, *values: Array) -> Arrays:
        goes_on, *stepped = step(*values)
        return [is_active & goes_on, *(where(is_active, new, old) for new, old in zip(stepped, values, strict=True))]

    shape = broadcast_shape([x.shape for x in (is_active, *initial)])
    return array_loop([x.expand(shape) for x in (is_active, *initial)], lambda flags, *_: flags.reduce("max"), body)[1:]
