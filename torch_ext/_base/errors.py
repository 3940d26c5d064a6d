"""The errors that name a user's mistake, and the user's line that they point to."""

import contextlib
import importlib.util
import os

from torch_ext import _C


def _folder_of(package: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    return [os.path.dirname(spec.origin) + os.sep] if spec and spec.origin else []


_C.set_library_paths([*_folder_of("torch_ext"), *_folder_of("torch"), contextlib.__file__, "<eval_with_key>"])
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


class UserError(Error):
    """An `Error` that the package itself raises."""

    @classmethod
    def at(cls, cause: str, *advice: str, line: _C.SourceLine | None = None) -> "Error":
        """Returns the error whose first line is the cause and the user's line, followed by details and the remedy."""
        return cls("\n".join([f"{cause} ({line_text(line or user_line())}).", *advice]))


def _rebuild(name: str, arguments: tuple[object, ...]) -> object:
    kinds = [Error]
    for kind in kinds:
        if kind.__name__ == name:
            return kind(*arguments)
        kinds += kind.__subclasses__()
    return Error(*arguments)


class ArgumentError(UserError, ValueError):
    """A function of torch_ext was given something that it does not take."""


class OperandError(UserError):
    """A torch op was given operands that it does not take."""


class CarryMismatchError(UserError):
    """A body does not return what it was given, or two branches return different things."""


class DataDependenceError(UserError):
    """Python asked for a value that exists only when the program runs."""


class StateError(UserError):
    """A body changes Python state, or a recorded value is used after its loop."""


class AliasError(UserError):
    """Memory is written under one name and used under another."""


class CaptureError(UserError):
    """What would be a CaptureWarning, under `strict=True`."""


class UnsupportedError(UserError, NotImplementedError):
    """Valid torch code that torch_ext cannot compile."""


class CompositeError(UserError, ValueError):
    """A composite or a lowering of one is defined or called wrongly."""


class LimitError(UserError):
    """A program is larger than torch_ext compiles."""


class MissingExtraError(UserError, ImportError):
    pass


class LostValueError(UserError):
    """A tensor on the device has no value, because the work that was to compute it failed."""

    @classmethod
    def of_failed_work(cls, failure: str) -> Error:
        return cls.at(
            "This tensor has no value, because the work that was to compute it failed", f"It raised {failure}"
        )


class IndexRangeError(UserError, IndexError):
    pass


class DivisionByZeroError(UserError, ZeroDivisionError):
    pass


class NumberRangeError(UserError, OverflowError):
    """A number does not fit the type that must hold it."""


class AllocationError(UserError):
    """A buffer cannot be placed: its size depends on a loop variable, or its memory is too small."""


class CapacityError(AllocationError):
    """More is live in l1 at once than it holds."""


class LoopAllocationWarning(UserWarning):
    """A buffer is allocated at every step of a loop, because its size depends on the loop's variable."""


class CaptureWarning(UserWarning):
    """The compiled code may differ from the Python here, or has been unrolled."""

    __module__ = "torch_ext"
