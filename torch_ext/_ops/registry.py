"""Finds the lowering of an ATen op. One function serves an op's overloads, its in-place form and `out=`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch_ext import _torch_private as private
from torch_ext._graph.array import Array, NotLoweredError
from torch_ext._graph.dtypes import COMPUTED

_Function = TypeVar("_Function", bound=Callable[..., Any])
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
        """If so, it is told of its first operand by the keyword `is_contiguous`."""
        return "is_contiguous" in self._keywords

    def __call__(self, args: list[Any], kwargs: dict[str, Any]) -> Array | tuple[Array, ...]:
        """Tensors are Arrays here, and Python numbers are themselves."""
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


_LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str, **traits: bool) -> Callable[[_Function], _Function]:
    """Registers a function for ops such as "add", or for one overload: "max.other", or "max." for the default.

    The function raises NotLoweredError for a use that should run in ATen instead.
    """

    def register(function: _Function) -> _Function:
        _LOWERINGS.update(dict.fromkeys(names, Lowering(function, **traits)))
        return function

    return register


elementwise = functools.partial(lowers, is_elementwise=True)


@functools.cache
def lowering_for(op: private.OpOverload) -> Lowering | None:
    schema = private.schema_of(op)
    names = [schema.name]
    if schema.written == ("self",):
        names.append("__" + schema.name[3:] if schema.name.startswith("__i") else schema.name.removesuffix("_"))
    elif schema.written != schema.outs:
        return None
    if "names" in schema.parameters:
        return None
    candidates = (key for name in names for key in (f"{name}.{schema.overload}", name))
    return next((_LOWERINGS[key] for key in candidates if key in _LOWERINGS), None)
