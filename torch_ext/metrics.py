"""What torch_ext has done in this process."""

from torch_ext._base import counters as _counters
from torch_ext._base import errors as _errors

__all__ = ["counter", "report", "reset"]


def counter(name: str) -> int:
    """Returns the count since the last `reset`.

    "traces": recordings of a whole call. "compiles": programs made ready to run that were not in this
    process's cache. "executions": runs of a program. "fallbacks": calls from a program into ATen for an op or
    a dtype that has no generated code.
    """
    if name not in _counters.COUNTERS:
        choices = ", ".join(map(repr, _counters.COUNTERS))
        raise _errors.ArgumentError.at(f"There is no counter named {name!r}", f"Choose one of {choices}.")
    return _counters.totals[name]


def report() -> str:
    """Returns the counters, each with its causes and the lines of your code that they come from.

    It ends with the implementation that each composite was given.
    """
    lines = []
    with _counters.lock:
        for name in _counters.REPORTED:
            lines.append(f"{name}: {_counters.totals[name]}")
            lines += [f"  {count} x {reason}" for reason, count in _counters.reasons[name].most_common()]
    return "\n".join(lines)


def reset() -> None:
    """Sets the counters to zero. Compiled programs stay in the cache."""
    with _counters.lock:
        _counters.totals.clear()
        _counters.reasons.clear()
