"""The composites that are defined, and the lowerings that are offered for them."""

import collections
import inspect
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_ext import _C
from torch_ext._base.errors import ArgumentError, CompositeError
from torch_ext._base.locks import fork_safe
from torch_ext._base.options import check_option

Function = Callable[..., Any]
_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_]*([.][a-zA-Z0-9_$]+)+")  # StableHLO's rule


class Definition(NamedTuple):
    name: str
    version: int
    side_effect: bool
    body: Function

    @property
    def namespace(self) -> str:
        return self.name.partition(".")[0]

    @property
    def meaning(self) -> str:
        return inspect.getdoc(self.body) or ""


class Offer(NamedTuple):
    function: Function
    priority: int

    def __str__(self) -> str:
        return f"{getattr(self.function, '__qualname__', type(self.function).__name__)} (priority {self.priority})"


class _Registry:
    def __init__(self) -> None:
        self.lock = fork_safe(threading.Lock())
        self.definitions: dict[tuple[str, int], Definition] = {}
        self.offers: dict[tuple[str, str], tuple[Offer, ...]] = collections.defaultdict(tuple)  # by name and back end
        self.offer_count = 0  # what was recorded under an earlier count may have missed a lowering


registry = _Registry()


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise CompositeError.at(
            f"{name!r} is not a valid name for a composite",
            'A name is a namespace, a dot and the op, in ASCII letters, digits and underscores: "acme.gelu".',
        )


def define(definition: Definition) -> None:
    key = definition.name, definition.version
    with registry.lock:
        if key in registry.definitions:
            raise CompositeError.at(
                f"Version {definition.version} of the composite {definition.name} is already defined",
                "Give the new one another version or another name.",
            )
        registry.definitions[key] = definition


def register_lowering(name: str, fn: Function, *, backend: str = "native", priority: int = 0) -> None:
    """Offers a back end a better implementation of the composite with this name.

    `fn` takes what the composite takes, is recorded as its body is, and must return the same shapes and dtypes. It
    may return NotImplemented to decline a signature. The highest priority that accepts wins, the decomposition comes
    last, and a tie is an error.
    """
    check_name(name)
    check_option("backend", backend)
    if not callable(fn) or type(priority) is not int:
        raise ArgumentError.at("register_lowering takes a function and an int as its priority")
    with registry.lock:
        registry.offers[name, backend] += (Offer(fn, priority),)
        registry.offer_count += 1
    _C.forget_expansions()
