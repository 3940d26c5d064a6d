"""The built-ins and container methods that must know of recorded and staged values."""

import collections
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_ext._ir.dtypes import python_type
from torch_ext._staging import access, calls, effects, iterables, lists, reductions
from torch_ext._staging.branches import fork
from torch_ext._staging.loops import is_older
from torch_ext._staging.numbers import number_in
from torch_ext._staging.session import session_now
from torch_ext._staging.values import Choice, Text, has_rows, require_keys, require_read
from torch_ext._state.places import MISSING
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.number import Number, ResultNumber

Function = Callable[..., Any]
_STANDS_FOR: dict[type, type] = {Text: str, iterables.StagedRange: range}


def _class_of(value: Any) -> type | None:
    """Returns the class that Python would find, where that is not the value's own."""
    if isinstance(value, Number) and not isinstance(value, ResultNumber):
        return python_type(value.dtype)
    return _STANDS_FOR.get(type(value))


def _about_type(test: Callable[[Any], bool], value: Any) -> Any:
    if type(value) is Choice:
        if any(value.options[k] is MISSING for k in value.allowed):
            return fork(value, functools.partial(_about_type, test))
        return value.has_option([k for k in value.allowed if _about_type(test, value.options[k])])
    cls = _class_of(value)
    return test(value if cls is None else range(0) if cls is range else cls())


@calls.replaces(isinstance)
def _isinstance(_: Function, value: Any, classes: Any) -> Any:
    return _about_type(lambda x: isinstance(x, classes), value)


@calls.replaces(torch.is_tensor, torch.overrides.is_tensor_like, callable)
def _type_test(function: Function, value: Any) -> Any:
    return _about_type(function, value)


@calls.replaces(type)
def _type(_: Function, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1:
        return type(*args, **kwargs)
    if type(args[0]) is Choice:
        return fork(args[0], functools.partial(_type, type))
    is_ours = isinstance(args[0], torch.Tensor) and type(args[0]).__module__.startswith("torch_ext.")
    return _class_of(args[0]) or (torch.Tensor if is_ours else type(args[0]))


def _or_default(value: Any, default: Any) -> Any:
    if type(value) is Choice and any(x is MISSING for x in value.options):
        return fork(value, lambda option: default if option is MISSING else option, default, takes_missing=True)
    return default if value is MISSING else value


@calls.replaces(getattr, hasattr)
def _getattr(function: Function, value: Any, name: Any, *default: Any) -> Any:
    if type(value) is Choice or type(name) is Choice:
        return calls.on_options(functools.partial(_getattr, function), value, name, *default)
    session_now().names.add(name := str(name) if type(name) is Text else name)
    if function is getattr and not default:
        return access.attribute(value, name)
    cls = _class_of(value)
    try:
        found = MISSING if cls and not hasattr(cls, name) else access.raw_attribute(value, name)
    except AttributeError:
        found = MISSING
    if function is getattr:
        return _or_default(found, *default)
    return (
        found.has_option([k for k, x in enumerate(found.options) if x is not MISSING])
        if type(found) is Choice
        else found is not MISSING
    )


@calls.replaces(setattr)
def _setattr(_: Function, target: Any, name: Any, value: Any) -> None:
    access.set_attribute(target, str(name), value)


@calls.replaces(len)
def _len(_: Function, value: Any) -> Any:
    if type(value) is Choice:
        return fork(value, functools.partial(_len, len))
    if isinstance(value, DynamicTensor):
        return iterables.rows_of(value)
    if isinstance(value, RecordedTensor) and value.ndim:
        return value.size(0)
    if type(value) is iterables.StagedRange:
        return value.steps().count
    if has_rows(value):
        return lists.length_of(value)
    require_keys(value)
    return (calls.special_method(value, "__len__") or len)(value)


@calls.replaces(range)
def _range(_: Function, *bounds: Any) -> Any:
    if any(type(x) is Choice for x in bounds):
        return calls.call_as_is(range, *bounds)
    bounds = tuple(map(number_in, bounds))
    return iterables.staged_range(*bounds) if any(isinstance(x, Number) for x in bounds) else range(*bounds)


def _source(iterable: Any) -> Any:
    if type(iterable) is Choice:
        return reductions.spliced(iterable)
    return iterable if iterables.steps_of(iterable) is not None else reductions.unpacked(iterable)


@calls.replaces(zip)
def _zip(_: Function, *sources: Any, strict: bool = False) -> Any:
    return iterables.zipped(*map(_source, sources), strict=strict)


@calls.replaces(enumerate)
def _enumerate(_: Function, iterable: Any, start: Any = 0) -> Any:
    return iterables.enumerated(_source(iterable), start)


@calls.replaces(reversed)
def _reversed(_: Function, sequence: Any) -> Any:
    require_keys(sequence)
    return iterables.in_reverse(reductions.spliced(sequence) if type(sequence) is Choice else sequence)


@calls.replaces(itertools.count)
def _count(_: Function, start: Any = 0, step: Any = 1) -> Any:
    return iterables.counted(start, step)


@calls.replaces(itertools.product)
def _product(_: Function, *sources: Any, repeat: int = 1) -> Any:
    own = list(map(_source, sources))
    return (
        iterables.product(own * repeat)
        if repeat == 1 or not any(hasattr(x, "__next__") for x in own)
        else itertools.product(*own, repeat=repeat)
    )


@calls.replaces(itertools.pairwise)
def _pairwise(_: Function, source: Any) -> Any:
    return iterables.pairs(_source(source))


@calls.replaces(list)
def _list(_: Function, iterable: Any = ()) -> Any:
    return reductions.spliced(iterable)


@calls.replaces(iter)
def _iter(_: Function, *args: Any) -> Any:
    is_iterator = len(args) != 1 or hasattr(type(args[0]), "__next__")
    return iter(*args) if is_iterator else iter(reductions.unpacked(args[0]))


@calls.replaces(next)
def _next(_: Function, iterator: Any, *default: Any) -> Any:
    session = session_now()
    if not is_older(session, iterator):
        return next(iterator, *default)
    return effects.once(session, f"Taking an item from a {type(iterator).__name__}", lambda: next(iterator, *default))


@calls.replaces(sorted)
def _sorted(function: Function, iterable: Any, *, key: Any = None, reverse: bool = False) -> Any:
    return calls.call_foreign(function, iterable, key=key and calls.callee(key), reverse=reverse)


@calls.replaces(map, filter, functools.reduce, itertools.starmap, itertools.takewhile, itertools.dropwhile)
def _with_callback(function: Function, callback: Any, /, *rest: Any) -> Any:
    return calls.call_foreign(function, callback and calls.callee(callback), *rest)


@calls.replaces(dict, functools.partial, object.__setattr__)
@calls.replaces_methods(dict, "update setdefault")
@calls.replaces_methods(collections.deque, "append appendleft")
@calls.replaces_methods(list, "append")
def _store(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls what only keeps its arguments, and so can take any."""
    name = getattr(function, "__name__", "")
    if name in ("dict", "update") and args and (type(args[0]) is Choice or has_rows(args[0])):
        return calls.call_as_is(lambda items: function(items, **kwargs), args[0])
    if name == "setdefault":
        owner = function.__self__  # type: ignore[attr-defined]
        owner[args[0]] = _or_default(dict.get(owner, args[0], MISSING), args[1] if len(args) > 1 else None)
        return owner[args[0]]
    return function(*args, **kwargs)


@calls.replaces_methods(dict, "get pop")
def _look_up(method: Any, key: Any, *default: Any) -> Any:
    if type(key) is Choice:
        return calls.on_options(functools.partial(_look_up, method), key, *default)
    return _or_default(method(key, *default), *(default or [None]))


@calls.replaces_methods(dict, "keys values items popitem")
def _view(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    require_keys(method.__self__)
    return method(*args, **kwargs)


@calls.replaces_methods(list, "extend")
def _extend(method: Any, iterable: Any) -> None:
    method(reductions.spliced(iterable))


@calls.replaces_methods(list, "pop insert remove clear index count sort reverse copy __len__ __iter__ __getitem__")
def _list_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    items, name = method.__self__, method.__name__
    require_read(items)
    if name == "pop" and (has_rows(items) or any(isinstance(x, Number) for x in args)):
        return lists.pop(items, *args)
    if name == "reverse":
        items[:] = lists.item_of(items, slice(None, None, -1))
        return None
    if name in ("copy", "clear") or (name == "insert" and type(args[0]) is int and args[0] == 0):
        return method(*args)
    if has_rows(items):
        items[:] = lists.expanded(items)
    return calls.call_as_is(method, *args, **kwargs)


@calls.replaces_methods(torch.Size, "numel")
def _element_count(method: Any) -> Any:
    return math.prod(method.__self__)
