"""What a loop wrote when the body around it was last recorded.

A loop that writes to outer tensors is recorded twice: once to find them. Without this, each level of nesting would
double the time.
"""

import contextlib
import threading
from collections.abc import Iterator

from torch_ext._record.memory import Cell
from torch_ext._record.recording import Recording


class Foresight:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.written: list[Cell] = []
        self._inner: list[Foresight] = []  # of the loops in its body, in order
        self._loops_met = 0

    @staticmethod
    def for_next_loop(recording: Recording) -> "Foresight":
        outer = _innermost.foresight
        if outer is None or outer.recording is not recording:
            return Foresight(recording)
        if outer._loops_met == len(outer._inner):
            outer._inner.append(Foresight(recording))
        outer._loops_met += 1
        return outer._inner[outer._loops_met - 1]

    @contextlib.contextmanager
    def in_body(self) -> Iterator[None]:
        outer, _innermost.foresight, self._loops_met = _innermost.foresight, self, 0
        try:
            yield
        finally:
            _innermost.foresight = outer


class _Innermost(threading.local):
    foresight: Foresight | None = None


_innermost = _Innermost()
