"""A composite's attributes, as Python values and as MLIR's."""

from typing import Any

import torch

from torch_ext import _C
from torch_ext._base.errors import CompositeError
from torch_ext._tracing.number import Number, as_python_number


def _string(text: str) -> str:
    return _C.string_literal(text.encode(errors="backslashreplace"))


def plain_value(value: Any, name: str) -> Any:
    """Returns the attribute in built-in types only. Its repr identifies it."""
    if isinstance(value, Number):
        return value.python_value()
    if value is None or type(value) is str or isinstance(value, torch.dtype):
        return value
    if isinstance(value, torch.SymInt):
        return int(value)
    if (number := as_python_number(value)) is not None:
        return number
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(plain_value(item, name) for item in value)
    if isinstance(value, dict) and all(type(key) is str and key for key in value):
        return {key: plain_value(item, name) for key, item in value.items()}
    raise CompositeError.at(
        f"The attribute {name} cannot be serialised, because it holds a {type(value).__name__}",
        "An attribute is a bool, int, float, string, dtype or None, or a list or dict of those.",
        "Pass a tensor by position.",
    )


def mlir_text(value: Any) -> str:
    """MLIR's unit attribute does not survive serialisation, so None is left out of a dict, and is {} in a list."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | torch.SymInt):
        return f"{int(value)} : i64"
    if isinstance(value, float):
        return f"{_C.number_literal(value)} : f64"
    if isinstance(value, str | torch.dtype):
        return _string(value if isinstance(value, str) else str(value).removeprefix("torch."))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(mlir_text, value))}]"
    items = sorted((key, item) for key, item in (value or {}).items() if item is not None)
    entries = (
        f"{key if key.isidentifier() and key.isascii() else _string(key)} = {mlir_text(item)}" for key, item in items
    )
    return f"{{{', '.join(entries)}}}"
