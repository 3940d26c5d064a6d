"""The errors that name a user's mistake, and the user's line that they point to."""

import contextlib
import os

import torch

from torch_ext import _C

_C.set_library_paths(
    [*(os.path.dirname(path) + os.sep for path in (__file__, torch.__file__)), contextlib.__file__, "<eval_with_key>"]
)
# The innermost line on the stack that is in neither torch nor torch_ext.
user_line = _C.user_line


def line_text(line: _C.SourceLine) -> str:
    return f"{os.path.basename(line.file)}:{line.line}"


class Error(RuntimeError):
    """The base of every error that names a user's mistake."""

    __module__ = "torch_ext"

    def __init_subclass__(cls) -> None:
        cls.__module__ = "torch_ext"

    def __reduce__(self) -> tuple[object, ...]:
        # The subclasses are not exported, so pickle cannot find them by name.
        return _rebuild, (type(self).__name__, self.args)

    @classmethod
    def at(cls, cause: str, *advice: str, line: _C.SourceLine | None = None) -> "Error":
        """The error whose first line is the cause and the user's line, followed by details and the remedy."""
        return cls("\n".join([f"{cause} ({line_text(line or user_line())}).", *advice]))


def _rebuild(name: str, arguments: tuple[object, ...]) -> object:
    return globals().get(name, Error)(*arguments)


class ArgumentError(Error, ValueError):
    """A function of torch_ext was given something that it does not take."""


class OperandError(Error):
    """A torch op was given operands that it does not take."""


class CarryMismatchError(Error):
    """A body does not return what it was given, or two branches return different things."""


class DataDependenceError(Error):
    """Python asked for a value that exists only when the program runs."""


class StateError(Error):
    """A body changes Python state, or a recorded value is used after its loop."""


class AliasError(Error):
    """Memory is written under one name and used under another."""


class UnsupportedError(Error, NotImplementedError):
    """Valid torch code that torch_ext cannot compile."""


class CompositeError(Error, ValueError):
    """A composite or a lowering of one is defined or called wrongly."""


class MissingExtraError(Error, ImportError):
    pass


class LostValueError(Error):
    """A tensor on the device has no value, because the work that was to compute it failed."""


class IndexRangeError(Error, IndexError):
    pass


class DivisionByZeroError(Error, ZeroDivisionError):
    pass


class LinearAlgebraError(Error, torch.linalg.LinAlgError):  # type: ignore[misc, name-defined]
    """A matrix is singular, is not positive-definite, or is not finite."""


class NumberRangeError(Error, OverflowError):
    """A number does not fit the type that must hold it."""


class AllocationError(Error):
    """A buffer cannot be placed: its size depends on a loop variable, or its memory is too small."""


class LoopAllocationWarning(UserWarning):
    """A buffer is allocated at every step of a loop, because its size depends on the loop's variable."""
