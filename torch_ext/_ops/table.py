"""The op table: all that is known of each ATen op, and of each torch function that is caught before dispatch.

A module declares its part in a `Rules`, and `torch_ext._frontend` installs them all. A row is named "add" for every
overload, "max.other" for one, or "max." for the default one.
"""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch_ext import _torch_private as private
from torch_ext._ops.lowering import Lowering

Function = Callable[..., Any]
_Function = TypeVar("_Function", bound=Function)
_INHERITED = ("dynamic_rule", "dynamic_rule_writes", "takes_complex", "complex_lowering", "numbers_are_data")


class Kind(enum.Enum):
    """How a call is recorded, where the op's schema does not tell."""

    VIEW = enum.auto()
    LIFT = enum.auto()  # brings a real tensor into the recording
    EMPTY_STRIDED = enum.auto()
    ITEM = enum.auto()
    INDEX = enum.auto()
    METADATA = enum.auto()  # reads no element, and so runs at once


class Autocast(enum.Enum):
    """The dtype in which an op runs under autocast on the lazy device."""

    FLOAT32 = enum.auto()
    LOWER_PRECISION = enum.auto()
    PROMOTE = enum.auto()


@dataclasses.dataclass(frozen=True)
class OpInfo:
    """One row of the table."""

    kind: Kind | None = None
    lowering: Lowering | None = None
    takes_complex: bool = False  # the lowering serves complex numbers too
    complex_lowering: Function | None = None  # or this function does
    checked_lowering: Lowering | None = None  # where data can change the shape: it checks that the data does not
    sparse_rule: Function | None = None  # in torch ops, where an operand is sparse
    decomposition: Function | None = None  # into torch ops; used before all else
    uses_torch_decomposition: bool = False  # although that is outside torch's core set
    never_falls_back: bool = False  # its schema hides a write, which a call into ATen would lose
    reinterprets: bool = False  # a view that sees the same bytes as something else
    takes_python_numbers: bool = False  # for its tensor parameters, in a fallback
    dynamic_rule: Function | None = None  # for operands whose sizes vary
    dynamic_rule_writes: bool = False  # that rule also serves the in-place and `out=` forms
    dynamic_decomposition: Function | None = None
    dynamic_view_rule: Function | None = None
    numbers_are_data: bool = False  # its lowering only casts them, so the device's replays take any value
    autocast: Autocast = Autocast.FLOAT32
    device_kernel: Function | None = None  # the lazy device's own, in place of recording the op
    device_composite: Function | None = None  # the same above autograd, which differentiates the ops that it calls


class Rules:
    """The rows and function handlers that one module declares."""

    def __init__(self) -> None:
        self.rows: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        self.functions: dict[object, Function] = {}

    def add(self, *ops: str | private.OpOverload, **fields: Any) -> None:
        """Sets fields of `OpInfo` for each op."""
        for op in ops:
            self.rows[op if isinstance(op, str) else _row_name(op)].update(fields)

    def field(self, field: str, *ops: str | private.OpOverload, **others: Any) -> Callable[[_Function], _Function]:
        """Returns a decorator that makes a function one field of each op."""

        def declare(function: _Function) -> _Function:
            self.add(*ops, **{field: function}, **others)
            return function

        return declare

    def lowers(self, *ops: str, **traits: bool) -> Callable[[_Function], _Function]:
        """Returns a decorator that declares a lowering, which also serves the in-place and `out=` forms.

        The function raises NotLoweredError for a use that should run in ATen instead.
        """

        def declare(function: _Function) -> _Function:
            self.add(*ops, lowering=Lowering(function, **traits))  # type: ignore[arg-type]
            return function

        return declare

    def elementwise(self, *ops: str, **traits: bool) -> Callable[[_Function], _Function]:
        return self.lowers(*ops, is_elementwise=True, **traits)

    def handles(self, *functions: object) -> Callable[[_Function], _Function]:
        """Returns a decorator that declares `handler(recording, function, *args, **kwargs)` for torch functions."""

        def declare(handler: _Function) -> _Function:
            self.functions.update(dict.fromkeys(functions, handler))
            return handler

        return declare


TABLE = Rules()
handler_of = TABLE.functions.get


def install(parts: Iterable[Rules]) -> None:
    """Adds rules to the table."""
    for part in parts:
        for name, fields in part.rows.items():
            assert TABLE.rows[name].keys().isdisjoint(fields), f"two modules declare the same field of {name}"
            TABLE.rows[name].update(fields)
        TABLE.functions.update(part.functions)
    op_info.cache_clear()


def _row_name(op: private.OpOverload) -> str:
    schema = private.schema_of(op)
    return f"{schema.name}.{schema.overload}"


def _fields(name: str, overload: str) -> dict[str, Any]:
    return TABLE.rows.get(name, {}) | TABLE.rows.get(f"{name}.{overload}", {})


@functools.cache
def op_info(op: private.OpOverload) -> OpInfo:
    """Returns the op's row. A form that writes takes the lowering and the dynamic rule of the functional form."""
    schema = private.schema_of(op)
    fields = _fields(schema.name, schema.overload)
    if schema.written:
        name = "__" + schema.name[3:] if schema.name.startswith("__i") else schema.name.removesuffix("_")
        functional = _fields(name, schema.overload)
        if schema.written == ("self",):
            fields.setdefault("lowering", functional.get("lowering"))
        elif schema.written != schema.outs:
            fields["lowering"] = None
        fields |= {key: functional[key] for key in _INHERITED if key in functional}
    if "names" in schema.parameters:
        fields["lowering"] = None
    if fields.get("lowering") and (fields.get("takes_complex") or fields.get("complex_lowering")):
        changes = {"takes_complex": True, "complex_function": fields.get("complex_lowering")}
        fields["lowering"] = dataclasses.replace(fields["lowering"], **changes)
    return OpInfo(**fields)


def ops_with(field: str) -> list[private.OpOverload]:
    """Returns the ops that have this field, each of which must be declared for one overload."""
    return [private.aten_op(name) for name, fields in TABLE.rows.items() if field in fields]
