"""Strings that depend on recorded values, and the functions that show them."""

import builtins
import logging
import operator
import pprint
import sys
import time
from collections.abc import Callable
from typing import Any

from torch_ext._staging import calls, effects
from torch_ext._staging.session import current_session, session_now
from torch_ext._staging.values import Text, require_read

Function = Callable[..., Any]
_CONVERSIONS = {-1: lambda value: value, ord("s"): str, ord("r"): repr, ord("a"): ascii}
_LEVELS = {"debug": 10, "info": 20, "warning": 30, "warn": 30, "error": 40, "critical": 50}


def text_of(function: Function, *arguments: Any) -> Any:
    """Returns the string `function(*arguments)`, as a `Text` if it may differ from run to run."""
    session = current_session()
    if session is None or not effects.holds_recorded(arguments):
        return function(*arguments)
    require_read(*arguments)
    session.has_staged_values = True
    # A later write must not change it.
    return Text(function, tuple(map(effects.as_it_is_now, arguments)))


def _formatted(value: Any, conversion: int, spec: str) -> str:
    return format(_CONVERSIONS[conversion](value), spec)


def _joined(*parts: str) -> str:
    return "".join(parts)


def field(value: Any, conversion: int, spec: Any) -> Any:
    return text_of(_formatted, value, conversion, spec)


def text(*parts: Any) -> Any:
    return text_of(_joined, *parts)


def operate(function: Function, left: Any, right: Any) -> Any:
    if function in (operator.add, operator.iadd, operator.mod, operator.imod, operator.mul):
        return text_of(function, left, right)
    return function(*(str(x) if type(x) is Text else x for x in (left, right)))


def _call_method(string: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(string, name)(*args, **kwargs)


def text_method(string: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    gives_string = name in (
        "format",
        "join",
        "strip",
        "lstrip",
        "rstrip",
        "upper",
        "lower",
        "replace",
        "ljust",
        "rjust",
        "center",
        "zfill",
    )
    return (
        text_of(_call_method, string, name, args, kwargs)
        if gives_string
        else _call_method(str(string), name, args, kwargs)
    )


@calls.replaces(text_method)
def _own(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@calls.replaces_methods(str, "format join")
def _method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = tuple(map(calls.RUNTIME.spliced, args)) if method.__name__ == "join" else args
    return text_method(method.__self__, method.__name__, *args, **kwargs)


@calls.replaces(str, repr, ascii, format)
def _convert(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs) if kwargs else text_of(function, *args)


@calls.replaces(builtins.print, pprint.pprint)
def _print(function: Function, /, *args: Any, **kwargs: Any) -> None:
    session, file = session_now(), kwargs.get("file")
    if file is sys.stdout:
        del kwargs["file"]
    elif file is sys.stderr:
        del kwargs["file"]
        return effects.repeat(session, lambda *own, **named: function(*own, file=sys.stderr, **named), *args, **kwargs)
    elif file is not None:
        return effects.once(session, "A write to a file", lambda: function(*args, **kwargs))  # type: ignore[no-any-return]
    return effects.repeat(session, function, *args, **kwargs)


@calls.replaces(time.sleep)
def _sleep(function: Function, seconds: Any) -> None:
    effects.repeat(session_now(), function, seconds)


def _of_standard_stream(function: Any) -> Function | None:
    stream = next(
        (name for name in ("stdout", "stderr") if getattr(function, "__self__", None) is getattr(sys, name)), None
    )
    if stream is None or function.__name__ not in ("write", "flush"):
        return None
    name = function.__name__
    return lambda *args: effects.repeat(
        session_now(), lambda *own: getattr(getattr(sys, stream), name)(*own) and None, *args
    )


calls.recognisers.append(_of_standard_stream)


@calls.replaces(*(getattr(logging, name) for name in (*_LEVELS, "log")))
@calls.replaces_methods(logging.Logger, " ".join((*_LEVELS, "log")))
def _log(function: Any, /, *args: Any, **kwargs: Any) -> None:
    session, logger = session_now(), getattr(function, "__self__", logging.root)
    level = _LEVELS.get(function.__name__) or args[0]
    # A message that is turned off costs nothing, as in Python.
    is_enabled = logger.isEnabledFor(level)
    session.recording.assumptions.append(lambda _: logger.isEnabledFor(level) == is_enabled)
    if is_enabled:
        effects.repeat(session, function, *args, **kwargs)
