"""Loop nests that are written and scheduled by hand."""

from torch_ext._kernel.nest import Nest
from torch_ext._kernel.tensor import amax, compute, input, size, sum
from torch_ext._kernel.value import where

__all__ = ["Nest", "amax", "compute", "input", "size", "sum", "where"]
