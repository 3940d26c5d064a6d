"""Decides whether a step runs in the background. That takes a core from it, so both ways are timed."""

import statistics
import time

_TRIAL = 5  # steps
_CYCLE = 400


class Overlap:
    """For the steps that have one program."""

    def __init__(self) -> None:
        self._count = 0
        self._periods: dict[bool, list[float]] = {False: [], True: []}
        self._pays = self._is_used = False
        self._start = 0.0

    def start_step(self) -> bool:
        """Returns whether this one is to go on in the background. A step that is rarely repeated never does."""
        trial, self._count = self._count % _CYCLE // _TRIAL, self._count + 1
        if trial == 4 and all(self._periods.values()):
            self._pays = statistics.median(self._periods[True]) < statistics.median(self._periods[False])
            self._periods = {False: [], True: []}
        self._is_used = trial % 2 == 1 if trial < 4 else self._pays
        self._start = time.perf_counter() if trial < 4 else 0.0
        return self._is_used

    def end_step(self) -> None:
        """Notes that it has ended, and that the next has been recorded."""
        if self._start:
            self._periods[self._is_used].append(time.perf_counter() - self._start)
            self._start = 0.0
