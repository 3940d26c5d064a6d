"""Python's effects: those that the program repeats, such as `print` and `raise`, and those that it cannot."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_ext._base.errors import DataDependenceError, Error, StateError, user_line
from torch_ext._ir.array import Array, constant, require
from torch_ext._ir.fallback import record_effect
from torch_ext._staging.results import Splitter
from torch_ext._staging.session import REFUSALS, Session
from torch_ext._staging.values import Staged, Text, require_read
from torch_ext._state.objects import is_composite, parts_of, rebuilt
from torch_ext._tracing.number import Number


def holds_recorded(value: Any, depth: int = 5) -> bool:
    """Returns whether a value's text may differ from run to run."""
    if isinstance(value, torch.Tensor | Staged | Text):
        return True
    is_data = isinstance(value, list | tuple | dict) or hasattr(type(value), "__dataclass_fields__")
    return (
        bool(depth)
        and is_data
        and is_composite(type(value))
        and any(holds_recorded(x, depth - 1) for x in parts_of(value)[1])
    )


def as_it_is_now(value: Any) -> Any:
    """Returns a copy that later writes and appends do not change."""
    if isinstance(value, torch.Tensor) and not isinstance(value, Number):
        return value.clone()
    if type(value) in (list, tuple, dict):
        keys, parts = parts_of(value)
        return rebuilt(value, keys, list(map(as_it_is_now, parts)))
    return value


def on_host(session: Session, name: str, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Makes the program call a function here, with the values that the arguments have now."""
    recording, splitter = session.recording, Splitter(session, copies_older=True)
    with recording.running(user_code=False):
        recording.start_op()
        make = splitter.split(tuple(arguments), copies_inputs=True)
        needs_grad = [not isinstance(x, Number) and x.requires_grad for x in splitter.tensors]

        def call(*real: torch.Tensor) -> None:
            function(*make([x.requires_grad_(flag) for x, flag in zip(real, needs_grad, strict=True)], {}))

        record_effect(name, call, [Array.of(recording.read(tensor).value) for tensor in splitter.tensors])


def repeat(session: Session, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Makes the program call a function that only reports, such as `print`. An exported program leaves it out."""
    if session.plan.is_exported:
        return
    require_read(*args)
    prints, session.has_prints = session.prints, True

    def call(args: Any, kwargs: Any) -> None:
        prints.run(lambda: function(*args, **kwargs))

    session.recording.op_count += 1
    on_host(session, "print", call, (args, kwargs))


def is_users_error(session: Session, error: Exception) -> bool:
    """Returns whether Python would raise it too on this path, rather than staging having caused it."""
    if isinstance(error, REFUSALS):
        return False
    is_of_lookup = isinstance(error, NameError | LookupError | ZeroDivisionError)
    return error is session.raised or is_of_lookup or (not isinstance(error, Error) and "NoneType" in str(error))


def line_of(error: BaseException) -> str:
    """Returns the innermost line of the traceback that is not ours."""
    lines, entry = [], error.__traceback__
    while entry:
        if not entry.tb_frame.f_globals.get("__name__", "").startswith("torch_ext."):
            lines.append(f"{os.path.basename(entry.tb_frame.f_code.co_filename)}:{entry.tb_lineno}")
        entry = entry.tb_next
    here = user_line()
    return lines[-1] if lines else f"{os.path.basename(here.file)}:{here.line}"


def has_fixed_message(session: Session, error: Exception) -> bool:
    return session.plan.is_exported or not holds_recorded(error.args)


def raise_unless(session: Session, holds: Array | None, error: Exception) -> None:
    """Makes the program raise an exception like this one, unless `holds`. That must be None if the message varies."""
    cls, attributes, note = type(error), dict(vars(error)), f"In compiled code, from {line_of(error)}"

    def made(arguments: tuple[Any, ...]) -> Exception:
        fresh = cls.__new__(cls, *arguments)
        fresh.args = arguments
        vars(fresh).update(copy.copy(attributes), __notes__=[*attributes.get("__notes__", ()), note])
        return fresh

    def raise_now(*arguments: Any) -> None:
        raise made(arguments)

    if has_fixed_message(session, error):
        arguments = () if holds_recorded(error.args) else error.args
        require(constant(False, torch.bool) if holds is None else holds, lambda _: made(arguments))
    else:
        on_host(session, "raise", raise_now, error.args)


def once(session: Session, what: str, function: Callable[[], Any]) -> Any:
    """Does what the program cannot repeat. A plain loop is unrolled for it, and otherwise there is a warning."""
    if any(region.is_plain for region in session.regions):
        raise StateError.at(
            f"{what} cannot be part of a compiled loop or branch", "Do it before, and pass in a tensor."
        )
    session.warn(f"{what} happens only while the code is recorded, and not each time that it runs")
    line = user_line()
    session.effect_counts[line.file, line.line, what] += 1
    key, results = (
        (line.file, line.line, what, session.effect_counts[line.file, line.line, what]),
        session.plan.effect_results,
    )
    if key not in results or getattr(results[key], "closed", False) is True:
        try:
            results[key] = function()
        except DataDependenceError:
            if not what.endswith(("write()", "to a file")):
                raise
            results[key] = None  # its text is not known yet, and the warning says that it is not repeated
    return results[key]
