"""Compile PyTorch loops to one native program."""

import typing as _typing

# Each name is imported at its first use, so that what needs no torch, such as the planner, starts at once.
if _typing.TYPE_CHECKING:
    from torch_ext import debug, kernel, layout, metrics, planner, sharding
    from torch_ext._base.errors import CaptureWarning, Error
    from torch_ext._base.options import options
    from torch_ext._frontend.api import (
        LoweringContext,
        compile,
        composite,
        cond,
        device,
        explain,
        fori_loop,
        lower,
        register_lowering,
        scalar,
        scan,
        scan_layers,
        sync,
        while_loop,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        if name in _MODULES:
            return importlib.import_module(f"torch_ext.{name}")
        home = importlib.import_module(f"torch_ext.{_WITHOUT_TORCH.get(name, '_frontend.api')}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


_MODULES = ("debug", "kernel", "layout", "metrics", "planner", "sharding")
_WITHOUT_TORCH = {"CaptureWarning": "_base.errors", "Error": "_base.errors", "options": "_base.options"}

__all__ = [
    "CaptureWarning",
    "Error",
    "LoweringContext",
    "compile",
    "composite",
    "cond",
    "debug",
    "device",
    "explain",
    "fori_loop",
    "kernel",
    "layout",
    "lower",
    "metrics",
    "options",
    "planner",
    "register_lowering",
    "scalar",
    "scan",
    "scan_layers",
    "sharding",
    "sync",
    "while_loop",
]
