"""Compile PyTorch loops to one native program."""

from torch_ext import _supported  # noqa: F401 (first, as the others would fail on an old torch)

# isort: split
from torch_ext import debug, kernel, layout, metrics, planner, sharding
from torch_ext._compile import compile
from torch_ext._composites import linear_algebra as _linear_algebra  # noqa: F401 (it registers lowerings)
from torch_ext._composites.api import composite
from torch_ext._composites.registry import register_lowering
from torch_ext._control.api import cond, fori_loop, scan, while_loop
from torch_ext._device.api import device, scalar, sync
from torch_ext._errors import Error
from torch_ext._lowering_context import LoweringContext, lower
from torch_ext._options import options
from torch_ext._record import foreach as _foreach  # noqa: F401 (it registers its handlers)

__all__ = [
    "Error",
    "LoweringContext",
    "compile",
    "composite",
    "cond",
    "debug",
    "device",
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
    "sharding",
    "sync",
    "while_loop",
]
