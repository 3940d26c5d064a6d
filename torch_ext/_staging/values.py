"""The Python values that only the running program knows in full, besides tensors and numbers."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from torch_ext._base.errors import DataDependenceError
from torch_ext._ir.array import Array
from torch_ext._state.places import MISSING
from torch_ext._state.snapshot import Holder
from torch_ext._tracing.concrete import evaluate
from torch_ext._tracing.extent import Atom, Extent
from torch_ext._tracing.number import Number
from torch_ext._tracing.number_rules import Span
from torch_ext._tracing.recording import active
from torch_ext._tracing.size_number import number_for


class _Dead(enum.Enum):
    DEAD = "never read"


# The value of a variable that no later code reads. Beside any other value, it may be taken for that.
DEAD: Any = _Dead.DEAD


def bounded(value: Array, lowest: float, highest: float) -> Extent:
    """Returns a recorded integer as a symbolic size with a proven range."""
    return Extent.of(Atom(value.value.stamp, lambda: value, lowest, highest))


def number_of(extent: Extent) -> Any:
    """Returns a symbolic size as an int, or as a recorded number with a proven range."""
    known = extent.known
    return (
        Number.holding(extent.array(), Span(extent.lowest, extent.highest, True))
        if known is None
        else number_for(known)
    )


class Staged(Holder):
    """Refuses whatever code that has not been converted does with it."""

    __slots__ = ()
    what: str

    def _refuse(self, *_: Any) -> NoReturn:
        raise DataDependenceError.at(f"This code needs {self.what}", "It is known only when the compiled code runs.")

    __bool__ = __len__ = __iter__ = __index__ = __int__ = __float__ = __str__ = __getitem__ = __call__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __enter__ = __exit__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __matmul__ = _refuse
    __eq__ = __ne__ = __hash__ = __format__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


class Choice(Staged):
    """One of several values of different types, such as None or a tensor. `tag` says which."""

    __slots__ = ("allowed", "options", "tag")
    what = "the type of a value that differs from run to run"

    def __init__(self, tag: Number, options: Sequence[Any]) -> None:
        self.tag, self.options = tag, options
        self.allowed = list(range(len(options)))  # fewer inside a branch that has tested it

    def held(self) -> Iterable[Any]:
        return self.options

    def has_option(self, positions: Sequence[int]) -> Any:
        """Returns whether it is one of these options, as a bool or a recorded one."""
        inside = [k for k in self.allowed if k in positions]
        if len(inside) in (0, len(self.allowed)):
            return bool(inside)
        test: Any = self.tag == inside[0]
        for position in inside[1:]:
            test = test | (self.tag == position)
        test.narrows = self, inside
        return test


@contextlib.contextmanager
def narrowed(test: Number, truth: bool) -> Iterator[None]:
    """Takes the test's result for granted."""
    if test.narrows is None:
        yield
        return
    choice, inside = test.narrows
    before = choice.allowed
    choice.allowed = [k for k in before if (k in inside) == truth] or before
    try:
        yield
    finally:
        choice.allowed = before


class Rows(Staged):
    """A run of a list's items, which stands in the list as one item. It never changes.

    The items have one form. Each of its leaves is a buffer, of which the first `count` rows are in use.
    """

    __slots__ = ("buffers", "constants", "count", "form", "make_item")
    what = "the items of a list that a loop or a branch has made"

    def __init__(
        self,
        form: Any,
        buffers: Sequence[torch.Tensor],
        count: Extent,
        make_item: Callable[[list[Any]], Any],
        constants: Sequence[Any],
    ) -> None:
        self.form, self.buffers, self.count, self.make_item, self.constants = form, buffers, count, make_item, constants

    def held(self) -> Iterable[Any]:
        return self.constants

    def like(self, buffers: Sequence[torch.Tensor], count: Extent) -> "Rows":
        return Rows(self.form, buffers, count, self.make_item, self.constants)


def has_rows(items: Any) -> bool:
    return isinstance(items, list) and any(map(_ROW_TYPES.__contains__, map(type, items)))


class Unread(Rows):
    """The items that a list had before the call, while it is assumed that the function only appends to it."""

    __slots__ = ("on_read",)

    def __init__(self, on_read: Callable[[], NoReturn]) -> None:
        self.on_read = on_read

    def held(self) -> Iterable[Any]:
        return ()

    def _read(self, *_: Any) -> NoReturn:
        self.on_read()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.on_read()

    __bool__ = __len__ = __iter__ = __str__ = __repr__ = __getitem__ = __add__ = __radd__ = __lt__ = __gt__ = _read
    __eq__ = __ne__ = __hash__ = __format__ = _read


_ROW_TYPES = frozenset((Rows, Unread))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Text(Holder):
    """The string `function(*arguments)`, among whose arguments are recorded values."""

    function: Callable[..., str]
    arguments: tuple[Any, ...]

    def held(self) -> Iterable[Any]:
        return self.arguments

    def __str__(self) -> str:
        """Returns the string now, which works if the values are the same at every step."""
        recording = active.recording
        if recording is None:  # as in the message of an exception that has ended the recording
            return self.function(*self.arguments)

        def known(value: Any) -> Any:
            if isinstance(value, Number):
                return value.python_value()
            if isinstance(value, torch.Tensor):
                return evaluate(recording, recording.read(value), "This use of a formatted string")
            if type(value) in (list, tuple):
                return type(value)(map(known, value))
            return (
                str(value)
                if isinstance(value, Text | Staged)
                else {k: known(x) for k, x in value.items()}
                if type(value) is dict
                else value
            )

        arguments = known(self.arguments)
        with recording.running(user_code=False):
            return self.function(*arguments)

    def __repr__(self) -> str:
        return repr(str(self))

    def __eq__(self, other: object) -> bool:
        return str(self) == other

    def __hash__(self) -> int:
        return hash(str(self))

    def __len__(self) -> int:
        return len(str(self))

    def __iter__(self) -> Iterator[str]:
        return iter(str(self))


def require_read(*values: Any) -> None:
    """Says that code reads these, which a list that was assumed to be only appended to must then be recorded for."""
    for value in values:
        if type(value) is list and value and type(value[0]) is Unread:
            value[0].on_read()


def require_keys(value: Any) -> None:
    """Refuses a dict of which it is not known which keys it has."""
    if isinstance(value, dict) and any(
        type(x) is Choice and any(y is MISSING for y in x.options) for x in dict.values(value)
    ):
        raise DataDependenceError.at("Which keys this dict has is known only when the compiled code runs")
