"""`debug.print`: a composite with a side effect."""

import builtins
from collections.abc import Sequence
from typing import Any

import torch

from torch_ext._base.errors import ArgumentError
from torch_ext._ir import fallback
from torch_ext._library.api import composite
from torch_ext._library.registry import register_lowering
from torch_ext._tracing.number import Number, as_python_number
from torch_ext._tracing.recording import active, current


def _text(values: Sequence[Any], format: str, names: Sequence[str], texts: Sequence[str | None]) -> str:
    given = iter(values)
    fields = [next(given) if text is None else text for text in texts]
    positional = len(fields) - len(names)
    return format.format(*fields[:positional], **dict(zip(names, fields[positional:], strict=True)))


@composite("torch_ext.print", side_effect=True)
def _print(*values: Any, format: str, names: Sequence[str], texts: Sequence[str | None]) -> None:
    """Writes a line to standard output, as Python's str.format makes it from format.

    The fields are texts, with an operand for each gap. The last of them have the given names.
    """
    if active.recording is None:
        builtins.print(_text(values, format, names, texts))


def _print_from_the_host(*values: torch.Tensor, **attributes: Any) -> None:
    recording = current()
    operands = [x.array() if isinstance(x, Number) else recording.read(x) for x in values]
    fallback.record_effect("debug.print", lambda *real: builtins.print(_text(real, **attributes)), operands)


for _backend in ("native", "xla"):
    register_lowering("torch_ext.print", _print_from_the_host, backend=_backend, priority=-1)


def print(format: str, /, *args: Any, **kwargs: Any) -> None:
    """Prints `format.format(*args, **kwargs)` each time that the program gets here, as at every step of a loop.

    Tensors and numbers have their values of that moment. On the device it prints when the pending work runs.
    """
    if not isinstance(format, str):
        raise ArgumentError.at(
            f"debug.print takes a format first, but received a {type(format).__name__}", 'Write print("{}", x).'
        )
    fields = [*args, *kwargs.values()]
    texts = [None if isinstance(x, torch.Tensor) or as_python_number(x) is not None else str(x) for x in fields]
    _print(
        *(x for x, text in zip(fields, texts, strict=True) if text is None),
        format=format,
        names=list(kwargs),
        texts=texts,
    )
