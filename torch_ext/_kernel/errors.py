"""Turns what the compiler refuses into errors that name the user's line."""

import contextlib
from collections.abc import Iterator

from torch_ext import _C
from torch_ext._base.errors import ArgumentError, NumberRangeError, UserError


@contextlib.contextmanager
def refusals_as(kind: type[UserError] = ArgumentError) -> Iterator[None]:
    try:
        yield
    except _C.Overflow as overflow:
        raise NumberRangeError.at(str(overflow)) from None
    except _C.RuleError as refusal:
        raise kind.at(*str(refusal).split("\n")) from None


def check_name(name: object) -> None:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise ArgumentError.at(f"{name!r} cannot be a name", "Give a short string.")
