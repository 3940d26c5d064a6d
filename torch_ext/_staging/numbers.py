"""The built-in and `math` functions of numbers, on recorded numbers."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_ext._ir.array import Array, require
from torch_ext._ir.fallback import record_call
from torch_ext._ir.strides import Geometry
from torch_ext._staging import calls
from torch_ext._staging.branches import as_python_number, truth
from torch_ext._staging.carrying import as_number
from torch_ext._staging.session import session_now
from torch_ext._staging.values import Choice
from torch_ext._tracing.concrete import is_knowable
from torch_ext._tracing.number import Number, ResultNumber

Function = Callable[..., Any]

_SAME_NAMES = (
    "sqrt exp expm1 exp2 log log1p log2 log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh erf erfc "
    "lgamma atan2 hypot copysign fmod pow"
)
_REAL = {getattr(math, name): getattr(torch, name) for name in _SAME_NAMES.split()}
_REAL |= {math.fabs: torch.abs, math.degrees: torch.rad2deg, math.radians: torch.deg2rad}
_TOTAL = frozenset(
    (
        math.atan,
        math.tanh,
        math.asinh,
        math.erf,
        math.erfc,
        math.fabs,
        math.atan2,
        math.copysign,
        math.degrees,
        math.radians,
    )
)
_OVERFLOWING = frozenset((math.exp, math.expm1, math.exp2, math.sinh, math.cosh, math.hypot, math.pow))
_UFUNCS = {
    getattr(np, name): getattr(torch, name)
    for name in [
        "sqrt",
        "exp",
        "expm1",
        "log",
        "log1p",
        "log2",
        "log10",
        "sin",
        "cos",
        "tan",
        "sinh",
        "cosh",
        "tanh",
        "arcsin",
        "arccos",
        "arctan",
        "arctan2",
        "hypot",
    ]
}
# Functions without a kernel, by the type of their result. The program calls Python for them.
_ON_HOST: dict[Any, type] = {math.gamma: float, math.cbrt: float, math.remainder: float, math.ldexp: float}
_ON_HOST |= dict.fromkeys((math.gcd, math.lcm, math.isqrt, math.comb, math.perm, math.factorial), int)


def number_in(value: Any) -> Any:
    """Returns a tensor's one element, as Python's functions of numbers take it."""
    if not isinstance(value, torch.Tensor):
        return value
    return as_python_number(Number.holding(value.array(), value.span) if isinstance(value, ResultNumber) else value)


def takes_numbers(*functions: Function) -> Callable[[Function], Function]:
    """Registers a handler for the calls in which an argument is a number that only the program knows."""

    def register(handler: Function) -> Function:
        def dispatch(function: Function, /, *args: Any, **kwargs: Any) -> Any:
            if any(type(x) is Choice for x in args):
                return calls.on_options(lambda *options: dispatch(function, *options, **kwargs), *args)
            numbers = list(map(number_in, args))
            if any(isinstance(x, Number) for x in numbers):
                return handler(function, *numbers, **kwargs)
            return calls.call_as_is(function, *numbers, **kwargs)

        calls.replaces(*functions)(dispatch)
        return handler

    return register


def _as_float(number: Any) -> Array:
    return as_number(number).array().to(torch.float64)


def _computed(function: Function, *numbers: Any) -> Array:
    recording = session_now().recording
    count = recording.op_count  # arithmetic on numbers is not work on tensors
    result = recording.read(function(*(recording.new_tensor(Array.of(_as_float(x).value)) for x in numbers)))
    recording.op_count = count
    return result


@takes_numbers(*_REAL)
def _real(function: Function, *numbers: Any) -> Any:
    if function is math.log and len(numbers) == 2:
        return operator.truediv(*map(calls.callee(math.log), numbers))
    if function is math.hypot and len(numbers) != 2:
        return _real(math.sqrt, sum(x * x for x in map(_float_of, numbers)))
    result, operands = _computed(_REAL[function], *numbers), list(map(_as_float, numbers))
    if function not in _TOTAL:
        is_nan, is_infinite = result.ne(result), abs(result).eq(math.inf)
        for operand in operands:
            is_nan, is_infinite = is_nan & operand.eq(operand), is_infinite & abs(operand).ne(math.inf)
        if function in _OVERFLOWING:
            require(~is_infinite, lambda _: OverflowError("math range error"))
        if function not in _OVERFLOWING or function is math.pow:
            require(~(is_nan | is_infinite), lambda _: ValueError("math domain error"))
    return Number.holding(result)


@calls.replaces(*_UFUNCS)
def _ufunc(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if (
        kwargs
        or not any(isinstance(x, Number) for x in args)
        or not all(isinstance(x, Number | int | float) for x in args)
    ):
        return calls.call_foreign(function, *args, **kwargs)
    return Number.holding(_computed(_UFUNCS[function], *args))


@takes_numbers(math.isnan, math.isinf, math.isfinite)
def _classify(function: Function, number: Number) -> Any:
    return Number.holding(_computed(getattr(torch, function.__name__), number))


@takes_numbers(math.isclose)
def _is_close(_: Function, a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Any:
    a, b = _as_float(a), _as_float(b)
    gap, allowed = abs(a - b), (abs(a).max(abs(b)) * _as_float(rel_tol)).max(_as_float(abs_tol))
    return Number.holding(a.eq(b) | ((gap <= allowed) & gap.ne(math.inf)))


def _float_of(number: Any) -> Any:
    is_float = not isinstance(number, Number) or number.dtype is torch.float64
    return number if is_float else type(number).holding(_as_float(number))


@takes_numbers(float, np.float64)
def _float(_: Function, number: Number) -> Any:
    return _float_of(number)


@takes_numbers(int, math.trunc, math.floor, math.ceil)
def _integer(function: Function, number: Number) -> Any:
    return (math.trunc if function is int else function)(number)


@takes_numbers(operator.index)
def _index(_: Function, number: Number) -> Any:
    if number.dtype.is_floating_point:
        raise TypeError("'float' object cannot be interpreted as an integer")
    return +number


def _on_host(function: Function, numbers: tuple[Any, ...], kind: type) -> Any:
    recorded = [x for x in numbers if isinstance(x, Number)]
    if all(is_knowable(x.array(), keeps_state=True) for x in recorded):
        return function(*(x.python_value() if isinstance(x, Number) else x for x in numbers))
    dtype, operands = (
        torch.float64 if kind is float else torch.int64,
        [(as_number(x).array(), Geometry((), ())) for x in numbers],
    )

    def call(*real: Any) -> list[torch.Tensor]:
        return [torch.tensor(function(*real), dtype=dtype)]

    with session_now().recording.running(user_code=False):
        return Number.holding(
            record_call(function.__name__, call, operands, results_like=[torch.empty((), dtype=dtype)])[0][0]
        )


@takes_numbers(*_ON_HOST)
def _without_kernel(function: Function, *numbers: Any) -> Any:
    return _on_host(function, numbers, _ON_HOST[function])


@calls.replaces(round)
def _round(function: Function, number: Any, ndigits: Any = None) -> Any:
    if isinstance(number, Number) and ndigits is not None:
        return _on_host(round, (number, ndigits), float if number.dtype.is_floating_point else int)
    return calls.call_as_is(function, number, ndigits)


@calls.replaces(bool)
def _bool(_: Function, value: Any = False) -> Any:
    return truth(value)
