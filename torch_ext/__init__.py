"""Compile PyTorch loops to one native program."""

from torch_ext import metrics
from torch_ext._compile import compile
from torch_ext._control.api import cond, fori_loop, scan, while_loop
from torch_ext._errors import Error
from torch_ext._lowering_context import LoweringContext, lower
from torch_ext._options import options

__all__ = [
    "Error",
    "LoweringContext",
    "compile",
    "cond",
    "fori_loop",
    "lower",
    "metrics",
    "options",
    "scan",
    "while_loop",
]
