"""Carries that a body adds while it is recorded, for values whose types it learns only then."""

from collections.abc import Callable, Sequence

from torch_ext._autograd.loop import Stacked
from torch_ext._ir.array import Array
from torch_ext._tracing.recording import Recording


class Appender:
    def __init__(self, recording: Recording) -> None:
        self._builder = recording.builder
        self._depth = recording.builder.depth
        self.arguments: list[Array] = []
        self.initial: list[Callable[[], Array]] = []  # called outside the loop
        self.next: list[Array] = []
        self.stacked: dict[int, Stacked] = {}  # those that are outputs with a gradient, by position

    def declare(self, like: tuple[int, Sequence[int]], initial: Callable[[], Array]) -> Array:
        """Returns a new carry's value at the start of a step. The caller adds its next value to `next`."""
        self.arguments.append(Array.of(self._builder.argument(like, self._depth)))
        self.initial.append(initial)
        return self.arguments[-1]

    def add(
        self, like: tuple[int, Sequence[int]], initial: Callable[[], Array], update: Callable[[Array], Array]
    ) -> None:
        self.next.append(update(self.declare(like, initial)))
