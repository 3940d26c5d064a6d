"""Settings that hold inside a `with` block, for the thread or task that entered it."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from types import EllipsisType
from typing import Any, NamedTuple

from torch_ext._base.errors import ArgumentError


class Options(NamedTuple):
    backend: str = "native"
    special_scalars: str = "unless_parameter"
    loop_allocations: str = "relax"
    l1_bytes: int | None = None
    eager: bool = False
    exact: bool = False
    checks_memory: bool = os.environ.get("TORCH_EXT_CHECK", "") not in ("", "0")


_CHOICES: dict[str, tuple[Any, ...]] = {
    "backend": ("native", "xla"),
    "special_scalars": ("unless_parameter", "inline", "device_data"),
    "loop_allocations": ("relax", "keep", "error"),
    "eager": (False, True),
    "exact": (False, True),
}
_DEFAULTS = Options()
_current = contextvars.ContextVar("torch_ext.options", default=_DEFAULTS)
current_options = _current.get


def check_option(name: str, value: object) -> None:
    if value not in _CHOICES[name]:
        choices = ", ".join(map(repr, _CHOICES[name]))
        raise ArgumentError.at(f"{name} cannot be {value!r}", f"Choose one of {choices}.")


@functools.cache
def _private_cache_bytes() -> int:
    """Returns the size of a core's second-level cache. Where that is unknown or small, 512 KiB."""
    try:
        kibibytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):
        kibibytes = 0
    return max(kibibytes, 512) * 1024


def local_capacity() -> int:
    """Returns the bytes of local memory that each thread has."""
    return current_options().l1_bytes or _private_cache_bytes()


@contextlib.contextmanager
def overridden(**changes: Any) -> Iterator[None]:
    token = _current.set(current_options()._replace(**changes))
    try:
        yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def options(
    *,
    backend: str | None = None,
    special_scalars: str | None = None,
    loop_allocations: str | None = None,
    l1_bytes: int | EllipsisType | None = ...,
    eager: bool | None = None,
    exact: bool | None = None,
) -> Iterator[None]:
    """Changes the given settings inside a `with` block. The others stay as they are.

    Args:
        backend: "native", machine code for this CPU, or "xla", whatever platform jaxlib has.
        special_scalars: what becomes of a scalar that is 0, 1 or -1. "unless_parameter" makes a literal a
            constant and a 0-dim tensor a parameter, "inline" makes both constants, and "device_data" makes
            both parameters.
        loop_allocations: what becomes of a buffer whose size depends on a loop variable. "relax" reserves its
            maximum outside the loop, "keep" allocates it at every step, with a warning, and "error" refuses it.
        l1_bytes: the capacity of each thread's local memory. None takes it from the CPU's cache.
        eager: run loops and compiled functions as plain Python, for a debugger.
        exact: round after every op: no multiply-add is fused, and nothing but a reduction is reordered.
    """
    given = {
        "backend": backend,
        "special_scalars": special_scalars,
        "loop_allocations": loop_allocations,
        "eager": eager,
        "exact": exact,
    }
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name, value in changes.items():
        check_option(name, value)
    if l1_bytes is not ...:
        if l1_bytes is not None and not (type(l1_bytes) is int and 0 < l1_bytes < 2**63):
            raise ArgumentError.at(f"l1_bytes cannot be {l1_bytes!r}", "Give a positive int, or None.")
        changes["l1_bytes"] = l1_bytes
    with overridden(**changes):
        yield
