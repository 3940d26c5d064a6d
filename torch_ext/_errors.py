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


class Mistake(Error):
    """What the package itself raises."""

    @classmethod
    def at(cls, cause: str, *advice: str, line: _C.SourceLine | None = None) -> "Error":
        """The error whose first line is the cause and the user's line, followed by details and the remedy."""
        return cls("\n".join([f"{cause} ({line_text(line or user_line())}).", *advice]))


def _rebuild(name: str, arguments: tuple[object, ...]) -> object:
    kinds = [Error]
    for kind in kinds:
        if kind.__name__ == name:
            return kind(*arguments)
        kinds += kind.__subclasses__()
    return Error(*arguments)


class ArgumentError(Mistake, ValueError):
    """A function of torch_ext was given something that it does not take."""


class OperandError(Mistake):
    """A torch op was given operands that it does not take."""


class CarryMismatchError(Mistake):
    """A body does not return what it was given, or two branches return different things."""


class DataDependenceError(Mistake):
    """Python asked for a value that exists only when the program runs."""


class StateError(Mistake):
    """A body changes Python state, or a recorded value is used after its loop."""


class AliasError(Mistake):
    """Memory is written under one name and used under another."""


class UnsupportedError(Mistake, NotImplementedError):
    """Valid torch code that torch_ext cannot compile."""


class CompositeError(Mistake, ValueError):
    """A composite or a lowering of one is defined or called wrongly."""


class LimitError(Mistake):
    """A program is larger than torch_ext compiles."""


class MissingExtraError(Mistake, ImportError):
    pass


class LostValueError(Mistake):
    """A tensor on the device has no value, because the work that was to compute it failed."""


class IndexRangeError(Mistake, IndexError):
    pass


class DivisionByZeroError(Mistake, ZeroDivisionError):
    pass


class LinearAlgebraError(Mistake, torch.linalg.LinAlgError):  # type: ignore[misc, name-defined]
    """A matrix is singular, is not positive-definite, or is not finite."""


class NumberRangeError(Mistake, OverflowError):
    """A number does not fit the type that must hold it."""


class AllocationError(Mistake):
    """A buffer cannot be placed: its size depends on a loop variable, or its memory is too small."""


class LoopAllocationWarning(UserWarning):
    """A buffer is allocated at every step of a loop, because its size depends on the loop's variable."""
