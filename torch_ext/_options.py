"""Settings that hold inside a `with` block, for the thread or task that entered it."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch_ext._errors import ArgumentError


class Options(NamedTuple):
    backend: str = "native"
    special_scalars: str = "unless_parameter"
    eager: bool = False


_CHOICES: dict[str, tuple[Any, ...]] = {
    "backend": ("native", "xla"),
    "special_scalars": ("unless_parameter", "inline", "device_data"),
    "eager": (False, True),
}
_DEFAULTS = Options()
_current = contextvars.ContextVar("torch_ext.options", default=_DEFAULTS)
current_options = _current.get


def check_option(name: str, value: object) -> None:
    if value not in _CHOICES[name]:
        choices = ", ".join(map(repr, _CHOICES[name]))
        raise ArgumentError.at(f"{name} cannot be {value!r}", f"Choose one of {choices}.")


@contextlib.contextmanager
def options(
    *, backend: str | None = None, special_scalars: str | None = None, eager: bool | None = None
) -> Iterator[None]:
    """Changes the given settings inside a `with` block. The others stay as they are.

    Args:
        backend: "native", machine code for this CPU, or "xla", whatever platform jaxlib has.
        special_scalars: what becomes of a scalar that is 0, 1 or -1. "unless_parameter" makes a literal a
            constant and a 0-dim tensor a parameter, "inline" makes both constants, and "device_data" makes
            both parameters.
        eager: run loops and compiled functions as plain Python, for a debugger.
    """
    given = {"backend": backend, "special_scalars": special_scalars, "eager": eager}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name, value in changes.items():
        check_option(name, value)
    token = _current.set(current_options()._replace(**changes))
    try:
        yield
    finally:
        _current.reset(token)
