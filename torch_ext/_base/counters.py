"""Counts what the library does, for `metrics`, and tells of it under TORCH_EXT_DEBUG."""

import collections
import os
import sys
import threading

from torch_ext._base.locks import fork_safe

COUNTERS = ("traces", "compiles", "executions", "fallbacks")
REPORTED = (*COUNTERS, "composites")
# Reasons name source lines, which a program that generates code has without end.
_MAX_REASONS = 1000

lock = fork_safe(threading.Lock())
totals: collections.Counter[str] = collections.Counter()
reasons: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)


def count(counter: str, reason: str | None = None, times: int = 1) -> None:
    with lock:
        totals[counter] += times
        if reason is not None:
            known = reasons[counter]
            known[reason if reason in known or len(known) < _MAX_REASONS else "others"] += times


def debug_level() -> int:
    setting = os.environ.get("TORCH_EXT_DEBUG", "")
    return int(setting) if setting.isdecimal() else 0


def debug(message: str) -> None:
    if debug_level() >= 1:
        print(f"torch_ext: {message}", file=sys.stderr)
