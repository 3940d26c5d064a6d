"""Globals of torch that are replaced while any thread records. Each replacement asks whether its own thread does."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_ext._base.locks import fork_safe


class Patch:
    """Replaces one attribute, from the first entry by any thread until the last exit."""

    def __init__(self, module: str, name: str, replacement: Callable[[Any], Any]) -> None:
        self._module, self._name, self._replacement = module, name, replacement
        self._lock = fork_safe(threading.Lock())
        self._count = 0
        self._original: Any = None

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Does nothing if the module has not been imported."""
        owner = sys.modules.get(self._module)
        if owner is None:
            yield
            return
        with self._lock:
            if not self._count:
                self._original = getattr(owner, self._name)
                setattr(owner, self._name, self._replacement(self._original))
            self._count += 1
        try:
            yield
        finally:
            with self._lock:
                self._count -= 1
                if not self._count:
                    setattr(owner, self._name, self._original)


_COMPILING_FLAG = Patch("torch.compiler", "_is_compiling_flag", lambda _: True)


def reporting_compilation() -> contextlib.AbstractContextManager[None]:
    """Makes `torch.compiler.is_compiling()` true. Newer releases of torch keep that for each thread."""
    has_global = hasattr(torch.compiler, "_is_compiling_flag")
    return _COMPILING_FLAG.applied() if has_global else torch.compiler._compile_session_context()


def default_generator_patch(recorded: Callable[[], Any]) -> Patch:
    """Sends `torch.manual_seed`, `get_rng_state` and their like to `recorded()`, unless that is None."""

    class Generator:
        def __getattr__(self, name: str) -> Any:
            return getattr(recorded() or torch.default_generator, name)

    return Patch("torch.random", "default_generator", lambda _: Generator())


def dynamo_patches(is_recording: Callable[[], bool]) -> list[Patch]:
    """Keeps Dynamo out of recorded code, as it skips for good each function that it meets under a dispatch mode."""

    def compile_unless_recording(compile: Any) -> Any:
        def maybe_compile(model: Any = None, **settings: Any) -> Any:
            is_by_operator = sys._getframe(1).f_globals.get("__name__", "").startswith("torch._higher_order_ops")
            return model if is_by_operator and is_recording() else compile(model, **settings)

        return maybe_compile

    def no_callback_if_recording(choose: Any) -> Any:
        return lambda callback: None if is_recording() else choose(callback)

    return [
        Patch("torch", "compile", compile_unless_recording),
        Patch("torch._dynamo.eval_frame", "_callback_from_stance", no_callback_if_recording),
    ]


def is_same_generator(first: Any, second: Any) -> bool:
    """Returns whether they share one state. An op gets another Python object than its caller gave."""
    return bool(first._cdata == second._cdata)


def is_default_generator(generator: Any) -> bool:
    return generator is None or is_same_generator(generator, torch.default_generator)
