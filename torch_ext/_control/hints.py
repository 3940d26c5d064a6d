"""What a loop wrote when the body around it was last recorded.

A loop that writes to outer tensors is recorded twice: once to find them. Without this, each level of nesting would
double the time.
"""

import contextlib
import threading
from collections.abc import Iterator

from torch_ext._storage.cells import Cell
from torch_ext._tracing.recording import Recording


class LoopHints:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.written: list[Cell] = []
        self._inner: list[LoopHints] = []  # of the loops in its body, in order
        self._loops_met = 0

    @staticmethod
    def for_next_loop(recording: Recording) -> "LoopHints":
        outer = _innermost.hints
        if outer is None or outer.recording is not recording:
            return LoopHints(recording)
        if outer._loops_met == len(outer._inner):
            outer._inner.append(LoopHints(recording))
        outer._loops_met += 1
        return outer._inner[outer._loops_met - 1]

    @contextlib.contextmanager
    def in_body(self) -> Iterator[None]:
        outer, _innermost.hints, self._loops_met = _innermost.hints, self, 0
        try:
            yield
        finally:
            _innermost.hints = outer


class _Innermost(threading.local):
    hints: LoopHints | None = None


_innermost = _Innermost()
