"""`assert`, `raise`, `try` and `with`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch_ext._conversion.expressions import Site
from torch_ext._ir.array import graph
from torch_ext._staging import calls
from torch_ext._staging.branches import branch, not_
from torch_ext._staging.session import REFUSALS, current_session


class HandledError(Exception):
    """The running program has met an error that the user's code would handle. Only Python can go on from there."""


class _Manager:
    def __init__(self, value: Any, enter: Callable[..., Any], leave: Callable[..., Any]) -> None:
        self._value, self._enter, self._leave = value, enter, leave

    def __enter__(self) -> Any:
        return self._enter(self._value)

    def __exit__(self, *details: Any) -> Any:
        # It can suppress neither a refusal nor the signals that end a recording.
        is_ours = details[0] is not None and (issubclass(details[0], REFUSALS) or not issubclass(details[0], Exception))
        return self._leave(self._value, *details) and not is_ours


def manager(value: Any) -> Any:
    """Returns the context manager, with its methods converted if the user has written them."""
    if type(value) is contextlib.suppress:
        return _suppressing(value._exceptions)  # type: ignore[attr-defined]
    enter, leave = (calls.special_method(value, name) for name in ("__enter__", "__exit__"))
    return _Manager(value, enter, leave) if enter and leave else value


@contextlib.contextmanager
def _suppressing(classes: tuple[Any, ...]) -> Iterator[None]:
    try:
        with handling(lambda: classes):
            yield
    except REFUSALS:
        raise
    except classes:
        pass


def raised(error: Any) -> Any:
    error = error() if isinstance(error, type) and issubclass(error, BaseException) else error
    if session := current_session():
        session.raised = error
    return error


def assert_(test: Any, site: Site, *message: Callable[[], Any]) -> None:
    def fail() -> None:
        raise raised(AssertionError(*(part() for part in message)))

    branch(not_(test), fail, lambda: None, None, message)


@contextlib.contextmanager
def handling(classes: Callable[[], tuple[Any, ...]]) -> Iterator[None]:
    """Surrounds the body of a `try` that has handlers for these."""
    session, outer = current_session(), graph.on_error
    try:
        caught = classes()
    except (NameError, AttributeError):  # Python evaluates them only when something is raised
        caught = (Exception,)

    def translate(error: Exception) -> BaseException:
        if isinstance(error, caught) and not isinstance(error, REFUSALS):
            return HandledError(error)
        return outer(error) if outer else error

    if session is None:
        yield
        return
    graph.on_error, size = translate, session.recording.builder.size
    try:
        yield
    finally:
        graph.on_error = outer
        session.may_be_handled |= session.recording.builder.size > size


def raise_if_unbound(variables: tuple[str, ...]) -> None:
    """Blocks share a function's variables as closure cells, for which Python has another error."""
    error = sys.exception()
    if type(error) is NameError and error.name in variables and "free variable" in str(error):
        message = f"cannot access local variable '{error.name}' where it is not associated with a value"
        raise UnboundLocalError(message).with_traceback(error.__traceback__) from None
