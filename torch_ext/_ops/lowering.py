"""A lowering: an ATen op as a function over the primitives."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch_ext._ir.array import Array, NotLoweredError
from torch_ext._ir.dtypes import COMPUTED

# Already checked, or without meaning for a recorded tensor.
_PLACEMENT = ("layout", "device", "pin_memory", "non_blocking")


def _is_computed(value: Any) -> bool:
    if isinstance(value, Array):
        return value.dtype in COMPUTED
    return all(map(_is_computed, value)) if type(value) is list else not isinstance(value, complex)


@dataclasses.dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    is_elementwise: bool = False  # the result's strides follow the operands'
    keeps_strides: bool = False  # they follow the first operand's
    keeps_format: bool = False  # it is channels-last if one of the first two operands is
    by_columns: bool = False  # its matrices are column-major, as LAPACK's are
    any_dtype: bool = False  # it only moves elements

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
            if not self._keywords.issuperset(kwargs) or kwargs.get("dtype") not in (None, *COMPUTED):
                raise NotLoweredError
        if not (self.any_dtype or _is_computed([*args, *kwargs.values()])):
            raise NotLoweredError
        result: Array | tuple[Array, ...] = self.function(*args, **kwargs)
        return tuple(x if x is None else x.rounded() for x in result) if isinstance(result, tuple) else result.rounded()
