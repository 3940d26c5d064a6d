"""Python's operators, on values that may be recorded or staged."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_ext._base.errors import DataDependenceError
from torch_ext._conversion.expressions import Site
from torch_ext._dispatch.indexing import is_proven
from torch_ext._staging import calls, effects, iterables, texts
from torch_ext._staging.branches import branch, fork, not_, truth
from torch_ext._staging.forms import number_dtype
from torch_ext._staging.session import current_session
from torch_ext._staging.values import Choice, Text, has_rows, require_keys, require_read
from torch_ext._state.places import MISSING
from torch_ext._state.snapshot import PLAIN_TYPES
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._tracing.number import Number, ResultNumber
from torch_ext._tracing.number_rules import Span

Thunk = Callable[[], Any]
_ARITHMETIC = {
    "Add": "add", "Sub": "sub", "Mult": "mul", "MatMult": "matmul", "Div": "truediv", "FloorDiv": "floordiv",
    "Mod": "mod", "Pow": "pow", "LShift": "lshift", "RShift": "rshift", "BitAnd": "and", "BitOr": "or", "BitXor": "xor",
}  # fmt: skip
_COMPARISONS = {"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"}
_NAMES = _ARITHMETIC | _COMPARISONS | {f"In{node}": f"i{name}" for node, name in _ARITHMETIC.items()}
_OPERATORS = {node: getattr(operator, f"__{name}__") for node, name in _NAMES.items()}
_UNARY = {"USub": "__neg__", "UAdd": "__pos__", "Invert": "__invert__"}
_NUMBERS = frozenset((bool, int, float, torch.Tensor, torch.nn.Parameter, RecordedTensor, Number))


def binary(name: str, left: Any, right: Any) -> Any:
    function = _OPERATORS.get(name)
    if function is None:
        holds = _is(left, right) if name.startswith("Is") else _contains(right, left)
        return not_(holds) if "Not" in name else holds
    if (
        name in ("Pow", "InPow")
        and is_proven(right)
        and right.span.lowest < 0 <= right.span.highest
        and number_dtype(left) is torch.int64
    ):
        # An int to a power is a float only where that is negative.
        natural = Number.holding(right.array(), Span(0, right.span.highest, True))
        return branch(right < 0, lambda: left**right, lambda: left**natural, None, [])
    if (type(left) in _NUMBERS and type(right) in _NUMBERS) or (session := current_session()) is None:
        return function(left, right)
    if type(left) is Choice or type(right) is Choice:
        if name in ("Eq", "NotEq") and (holds := _test_of_options(left, right, function)) is not None:
            return holds
        return calls.on_options(functools.partial(binary, name), left, right)
    if (
        name in _COMPARISONS
        and type(left) is type(right) in (tuple, list)
        and effects.holds_recorded((left, right))
        and not (has_rows(left) or has_rows(right))
    ):
        return _compare_items(name, left, right)
    if isinstance(left, str | Text) or type(right) is Text:
        return texts.operate(function, left, right)
    if name == "InAdd" and type(left) is list:
        left.extend(calls.RUNTIME.spliced(right))
        return left
    if has_rows(left) or has_rows(right):
        require_read(left, right)
        return calls.call_as_is(function, left, right) if name in _COMPARISONS else function(left, right)
    calls.note_reads(session, (left, right))
    if isinstance(left, np.ndarray) and name.startswith("In"):
        return calls.write_array(session, left, lambda: function(left, right))
    return _by_users_method(name, left, right, function)


def _compare_items(name: str, left: Sequence[Any], right: Sequence[Any]) -> Any:
    """The first pair of items that differ decides."""
    if not (left and right) or (name in ("Eq", "NotEq") and len(left) != len(right)):
        return _OPERATORS[name](len(left), len(right))

    def decide() -> Any:
        return name == "NotEq" if name in ("Eq", "NotEq") else binary(name, left[0], right[0])

    are_equal = left[0] is right[0] or truth(binary("Eq", left[0], right[0]))
    return branch(are_equal, lambda: _compare_items(name, left[1:], right[1:]), decide, None, [left, right])


def _by_users_method(name: str, left: Any, right: Any, function: Callable[[Any, Any], Any]) -> Any:
    own = _NAMES[name]
    plain = _NAMES[name.removeprefix("In")]
    if method := calls.special_method(left, f"__{own}__" if hasattr(type(left), f"__{own}__") else f"__{plain}__"):
        if type(right) is type(left) or not isinstance(right, type(left)):  # a subclass would come first
            result = method(left, right)
            return function(left, right) if result is NotImplemented else result
    elif type(left) in _NUMBERS and name not in _COMPARISONS:
        method = calls.special_method(right, f"__r{plain}__")
        if method and (result := method(right, left)) is not NotImplemented:
            return result
    return function(left, right)


def _test_of_options(left: Any, right: Any, test: Callable[[Any, Any], bool]) -> Any:
    """Returns the test as one of which option a choice has, or None if it depends on more."""
    choice, other = (left, right) if type(left) is Choice else (right, left)
    options = {k: choice.options[k] for k in choice.allowed}
    is_decided = other is None or PLAIN_TYPES.issuperset(map(type, options.values()))
    if type(other) not in PLAIN_TYPES or not is_decided or any(x is MISSING for x in options.values()):
        return None
    return choice.has_option([k for k, x in options.items() if test(x if type(x) in PLAIN_TYPES else MISSING, other)])


def _is(left: Any, right: Any) -> Any:
    if left is right:
        return True
    if type(left) is Choice or type(right) is Choice:
        holds = _test_of_options(left, right, operator.is_)
        return calls.on_options(_is, left, right) if holds is None else holds
    if not (isinstance(left, RecordedTensor) or isinstance(right, RecordedTensor)):
        return False
    if all(
        type(x) is bool or (isinstance(x, Number) and not isinstance(x, ResultNumber) and x.dtype is torch.bool)
        for x in (left, right)
    ):
        return left == right
    if all(isinstance(x, torch.Tensor) and not isinstance(x, Number | torch.nn.Parameter) for x in (left, right)):
        carried = getattr(current_session(), "carried", ())
        if (id(left) in carried or id(right) in carried) and (left.dtype, left.shape) == (right.dtype, right.shape):
            raise DataDependenceError.at("Whether these are one tensor is known only when the compiled code runs")
    return False


def _contains(container: Any, item: Any) -> Any:
    if current_session() is None:
        return item in container
    if type(container) is Choice or type(item) is Choice:
        return calls.on_options(_contains, container, item)
    if isinstance(container, torch.Tensor):
        return truth((container == item).any())
    if method := calls.special_method(container, "__contains__"):
        return truth(method(container, item))
    if (
        isinstance(item, Number)
        and type(container) in (range, iterables.StagedRange)
        and not item.dtype.is_floating_point
    ):
        offset, count = item - container.start, calls.callee(len)(container)
        position = offset // container.step
        return truth((offset % container.step == 0) & (position >= 0) & (position < count))
    is_searched = type(container) in (list, tuple) or (
        isinstance(item, Number) and type(container) in (set, frozenset, dict)
    )
    if is_searched and (has_rows(container) or any(isinstance(x, torch.Tensor | Choice) for x in (item, *container))):
        require_keys(container)
        return calls.RUNTIME.any_of(container, lambda other: other is item or binary("Eq", other, item))
    if isinstance(container, dict) and type(value := dict.get(container, item)) is Choice:
        return value.has_option([k for k, x in enumerate(value.options) if x is not MISSING])
    return (str(item) if type(item) is Text else item) in (str(container) if type(container) is Text else container)


def unary(name: str, value: Any) -> Any:
    if type(value) is Choice:
        return fork(value, functools.partial(unary, name))
    return (calls.special_method(value, _UNARY[name]) or getattr(operator, _UNARY[name]))(value)


def and_(value: Any, rest: Thunk, site: Site, roots: Sequence[Any] | None = None) -> Any:
    return branch(truth(value), rest, lambda: value, site, [value, *(roots or [rest])])


def or_(value: Any, rest: Thunk, site: Site) -> Any:
    return branch(truth(value), lambda: value, rest, site, [value, rest])


def compare(site: Site, names: Sequence[str], left: Any, *operands: Thunk) -> Any:
    right = operands[0]()
    holds = binary(names[0], left, right)
    if len(names) == 1:
        return holds
    return and_(holds, lambda: compare(site, names[1:], right, *operands[1:]), site, [right, *operands])
