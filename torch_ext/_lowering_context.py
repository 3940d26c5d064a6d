"""A closed program to look at: its parameters, its loops' signatures and its IR."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._backend.cache import to_kernels
from torch_ext._errors import ArgumentError
from torch_ext._function import record_function
from torch_ext._options import check_option, current_options
from torch_ext._record.dtypes import DTYPES
from torch_ext._record.recording import active

Types = tuple[tuple[torch.dtype, tuple[int, ...]], ...]


class LoopSignature(NamedTuple):
    """Each lists (dtype, shape) for the loop's counters and carries, then for the values that it captures."""

    cond_inputs: Types
    body_inputs: Types
    body_outputs: Types


def _types(pairs: Sequence[tuple[int, Sequence[int]]]) -> Types:
    return tuple((DTYPES[code], tuple(shape)) for code, shape in pairs)


class LoweringContext:
    """A recorded graph with its parameters numbered. `lower` makes one from a function."""

    def __init__(self, name: str = "main", special_scalars: str | None = None) -> None:
        self._policy = current_options().special_scalars if special_scalars is None else special_scalars
        check_option("special_scalars", self._policy)
        self._built: _C.LoweringContext | None = None
        self.set_name_string(name)

    @property
    def _context(self) -> _C.LoweringContext:
        if self._built is None:
            raise ArgumentError.at("This LoweringContext holds no graph yet", "Make one with torch_ext.lower.")
        return self._built

    def get_name_string(self) -> str:
        return self._name

    def set_name_string(self, name: str) -> None:
        """The name is a label. It changes nothing about the program."""
        if not isinstance(name, str):
            raise ArgumentError.at(f"A context's name must be a string, but is a {type(name).__name__}")
        self._name = name

    def loop_signatures(self) -> list[LoopSignature]:
        """One for each loop, in the order in which they start."""
        return [LoopSignature(*map(_types, lists)) for lists in self._context.loop_signatures()]

    def ir_text(self) -> str:
        """The graph as it was recorded."""
        return self._context.computation(self._name).text()

    def kernel_text(self) -> str:
        """The kernels and buffers that this machine would run."""
        return to_kernels(self._context.computation(self._name)).text()


def lower(fn: Callable[..., Any], *example_args: Any) -> LoweringContext:
    """Records `fn(*example_args)` without running it or changing the arguments.

    The tensors and floats among the arguments become parameters 0..n-1, used or not.
    """
    if not callable(fn):
        raise ArgumentError.at(f"lower takes a function or a module, but received a {type(fn).__name__}")
    if active.recording is not None:
        raise ArgumentError.at("lower cannot be called from code that is being recorded")
    arguments, structure = private.tree_flatten((example_args, {}))
    context = LoweringContext()
    context._built = record_function(fn, arguments, structure, is_reused=False).trace.context
    return context
