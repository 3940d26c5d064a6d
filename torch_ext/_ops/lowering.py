"""A lowering: an ATen op as a function over the primitives."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from torch_ext._ir.array import Array, NotLoweredError
from torch_ext._ir.dtypes import COMPLEX, COMPUTED

# Already checked, or without meaning for a recorded tensor.
_PLACEMENT = ("layout", "device", "pin_memory", "non_blocking")


def _dtypes_in(value: Any) -> set[torch.dtype]:
    if isinstance(value, Array):
        return {value.dtype}
    if type(value) is list:
        return set().union(*map(_dtypes_in, value))
    return {value} if type(value) is torch.dtype else {torch.complex128} if isinstance(value, complex) else set()


@dataclasses.dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    is_elementwise: bool = False  # the result's strides follow the operands'
    keeps_strides: bool = False  # they follow the first operand's
    keeps_format: bool = False  # it is channels-last if one of the first two operands is
    by_columns: bool = False  # its matrices are column-major, as LAPACK's are
    any_dtype: bool = False  # it only moves elements
    takes_complex: bool = False
    complex_function: Callable[..., Any] | None = None  # used instead where a number is complex
    needs_valid_padding: bool = False  # other values could fail its check, or keep its loop going

    @functools.cached_property
    def _keywords(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.function).parameters)

    @functools.cached_property
    def asks_if_contiguous(self) -> bool:
        """Returns whether the lowering takes `is_contiguous`, which describes its first operand."""
        return "is_contiguous" in self._keywords

    def __call__(self, args: list[Any], kwargs: dict[str, Any]) -> Array | tuple[Array, ...]:
        """Calls the lowering, with an Array for each tensor and Python numbers as they are."""
        if kwargs:
            kwargs = {
                name: value
                for name, value in kwargs.items()
                if name not in _PLACEMENT and (value is not None or name in self._keywords)
            }
            if not self._keywords.issuperset(kwargs) or kwargs.get("dtype") not in (None, *COMPUTED, *COMPLEX):
                raise NotLoweredError
        function = self.function
        if not self.any_dtype and (others := _dtypes_in([*args, *kwargs.values()]) - COMPUTED):
            if not (others <= COMPLEX and (self.takes_complex or self.complex_function)):
                raise NotLoweredError
            function = self.complex_function or function
        result: Array | tuple[Array, ...] = function(*args, **kwargs)
        return tuple(x if x is None else x.rounded() for x in result) if isinstance(result, tuple) else result.rounded()
