"""What torch_ext has done in this process."""

from torch_ext import _errors, _events

__all__ = ["counter", "report", "reset"]


def counter(name: str) -> int:
    """The count since the last `reset`.

    "traces": recordings of a whole call. "compiles": programs made ready to run that were not in this
    process's cache. "executions": runs of a program. "fallbacks": calls from a program into ATen for an op or
    a dtype that has no generated code.
    """
    if name not in _events.COUNTERS:
        choices = ", ".join(map(repr, _events.COUNTERS))
        raise _errors.ArgumentError.at(f"There is no counter named {name!r}", f"Choose one of {choices}.")
    return _events.totals[name]


def report() -> str:
    """The counters, each with its causes and the lines of your code that they come from.

    It ends with the implementation that each composite was given.
    """
    lines = []
    with _events.lock:
        for name in _events.REPORTED:
            lines.append(f"{name}: {_events.totals[name]}")
            lines += [f"  {count} x {reason}" for reason, count in _events.reasons[name].most_common()]
    return "\n".join(lines)


def reset() -> None:
    """Sets the counters to zero. Compiled programs stay in the cache."""
    with _events.lock:
        _events.totals.clear()
        _events.reasons.clear()
