"""Every call that converted code makes: the callee is converted too, replaced, or called with real arguments."""

import array
import contextlib
import functools
import os
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from torch_ext import _torch_private as private
from torch_ext._conversion.convert import convert
from torch_ext._staging import effects, lists, purity
from torch_ext._staging.branches import branch, fork, truth
from torch_ext._staging.loops import is_older, iterator_of
from torch_ext._staging.session import Session, current_session, session_now
from torch_ext._staging.values import Choice, Text, has_rows, require_keys
from torch_ext._state.objects import is_composite
from torch_ext._state.places import MISSING
from torch_ext._state.snapshot import PLAIN_TYPES, Compiled, module_name_of, names_in
from torch_ext._torch_private import modules
from torch_ext._tracing.number import Number

Function = Callable[..., Any]
_Handler = TypeVar("_Handler", bound=Function)

RUNTIME = types.ModuleType("runtime")  # what converted code calls. `runtime` fills it.
_replacements: dict[int, Function] = {}
_methods: dict[str, list[tuple[type, Function]]] = {}
# Each gives a function that stands for a callable of some package that need not be installed, or None.
recognisers: list[Callable[[Any], Function | None]] = []
_MANAGER_FACTORY = contextlib.contextmanager(iter).__code__
_ARRAY_WRITERS = frozenset(
    ("fill", "sort", "put", "resize", "partition", "copyto", "fill_diagonal", "place", "putmask")
)


def replaces(*functions: Any) -> Callable[[_Handler], _Handler]:
    """Makes converted code call the handler instead, with the function first."""

    def register(handler: _Handler) -> _Handler:
        _replacements.update((id(function), functools.partial(handler, function)) for function in functions)
        return handler

    return register


def replaces_methods(cls: type, names: str) -> Callable[[_Handler], _Handler]:
    """As `replaces`, with the bound method first."""

    def register(handler: _Handler) -> _Handler:
        for name in names.split():
            _methods.setdefault(name, []).append((cls, handler))
        return handler

    return register


def converted(function: Any) -> Function | None:
    """Returns None unless it is a Python function, of a module whose code is converted."""
    if type(function) is not types.FunctionType or not purity.is_converted(purity.module_of_code(function)):
        return None
    session = current_session()
    if session is None:
        return None
    if function.__code__ not in session.codes:
        session.codes.add(function.__code__)
        session.names |= names_in(function.__code__)
    made = None if purity.only_dispatches(function) else convert(function, RUNTIME)
    if made is not None or function.__name__ in ("__init__", "__new__"):  # those of dataclasses only store
        return made or function
    session.note_unconverted()
    return functools.partial(call_as_is, function)


def special_method(value: Any, name: str) -> Function | None:
    """Returns a method such as `__add__` of the value's class, converted, if the user has written it."""
    cls = type(value)
    if cls in PLAIN_TYPES or module_name_of(cls).startswith(("torch.", "torch_ext.")):
        return None
    return converted(getattr(cls, name, None))


def callee(function: Any) -> Any:
    if current_session() is None:
        return function
    if (replacement := _replacements.get(id(function))) is not None:
        return replacement
    cls = type(function)
    if issubclass(cls, Compiled):
        return callee(function.function)
    if cls is types.FunctionType:
        if private.is_scripted_only_in_tracing(function):
            return callee(function.__wrapped__)
        if function.__code__ is _MANAGER_FACTORY:
            return contextlib.contextmanager(callee(function.__wrapped__))
        return _recognised(function) or converted(function) or functools.partial(call_foreign, function)
    if cls is types.MethodType or cls is types.BuiltinMethodType:
        return _method(function)
    if cls is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if cls is Choice:
        return lambda *args, **kwargs: fork(function, lambda option: callee(option)(*args, **kwargs), args, kwargs)
    if isinstance(function, torch.nn.Module) and modules.calls_only_forward(function):
        forward = function.forward
        is_layer = module_name_of(forward).startswith("torch.nn.modules.") and not modules.has_children(function)
        return functools.partial(call_as_is, forward) if is_layer else callee(forward)
    if (method := converted(getattr(cls, "__call__", None))) is not None:  # noqa: B004
        return functools.partial(method, function)
    if isinstance(function, type):
        return _recognised(function) or functools.partial(_construct, function)
    return functools.partial(call_foreign, function) if callable(function) else function


def _recognised(function: Any) -> Function | None:
    return next(filter(None, (recognise(function) for recognise in recognisers)), None)


def _method(method: Any) -> Function:
    if (made := _recognised(method)) is not None:
        return made
    for cls, handler in _methods.get(getattr(method, "__name__", ""), ()):
        if isinstance(method.__self__, cls) and not purity.is_converted(purity.module_of(method)):
            return functools.partial(handler, method)
    if type(method) is types.MethodType:
        inner = method.__func__
        if hasattr(inner, "compiles"):
            return functools.partial(callee(inner), method.__self__)
        if (made := converted(inner)) is not None:
            return functools.partial(made, method.__self__)
    return functools.partial(call_foreign, method)


@contextlib.contextmanager
def _converting_post_init(made: Any) -> Iterator[None]:
    """A dataclass's `__init__` has no source, and calls this method."""
    method = special_method(made, "__post_init__") if type(made).__dictoffset__ else None
    own = vars(made) if method else {}
    own["__post_init__"] = method and functools.partial(method, made)
    try:
        yield
    finally:
        del own["__post_init__"]


def _construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if issubclass(cls, BaseException):
        return cls(*args, **kwargs)
    initialise = converted(cls.__init__) if type(cls).__call__ is type.__call__ else None
    if initialise is None:
        only_stores = hasattr(cls, "_fields") or cls is types.SimpleNamespace
        if only_stores or (purity.is_converted(module_name_of(cls)) and is_composite(cls)):
            return cls(*args, **kwargs)
        return call_foreign(cls, *args, **kwargs)
    made = cls.__new__(cls) if cls.__new__ is object.__new__ else cls.__new__(cls, *args, **kwargs)
    if isinstance(made, cls):
        with _converting_post_init(made):
            initialise(made, *args, **kwargs)
    return made


def call_foreign(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    session, owner, name = session_now(), purity.owner_of(function), getattr(function, "__name__", "This call")
    if isinstance(owner, torch.Tensor):
        return call_as_is(function, *args, **kwargs)
    if purity.makes_generator(function) and any(x is not None for x in (*args, *kwargs.values())):
        session.seeded.append(call_as_is(function, *args, **kwargs))
        return session.seeded[-1]
    call = functools.partial(call_as_is, function, *args, **kwargs)
    if (owner is os.environ and name in ("get", "__getitem__")) or function is os.getenv:
        seen = call()
        session.recording.assumptions.append(lambda _: function(*args, **kwargs) == seen)
        return seen
    if name in ("__next__", "send") and is_older(session, owner):
        return effects.once(session, f"Taking an item from a {type(owner).__name__}", call)
    if isinstance(owner, bytearray | array.array) and name in dir(list):
        return write_array(session, owner, call)
    if purity.has_effect(function):
        is_own = any(owner is x for x in session.seeded) and not is_older(session, owner)
        return call() if is_own else effects.once(session, f"{getattr(function, '__qualname__', name)}()", call)
    target = kwargs.get("out", next(iter(args), None) if owner is None else owner)
    if ("out" in kwargs or name in _ARRAY_WRITERS) and isinstance(target, np.ndarray):
        return write_array(session, target, call)
    if name not in ("from_numpy", "as_tensor"):  # they share its memory
        note_reads(session, (owner, *args, *kwargs.values()))
    if purity.module_of(function) in ("builtins", "itertools", "collections", "_functools", "functools"):
        return call_as_is(function, *map(_as_argument_of_builtin, args), **kwargs)
    return call()


def _as_argument_of_builtin(value: Any) -> Any:
    return iterator_of(session_now(), value) if hasattr(type(value), "__next__") else value


def note_reads(session: Session, values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, np.ndarray) and session.outlives_call(value):
            session.arrays.setdefault(id(value), (value, value.copy()))


def write_array(session: Session, target: Any, write: Callable[[], Any]) -> Any:
    base = getattr(target, "base", None)
    if is_older(session, target) or (base is not None and is_older(session, base)):
        return effects.once(session, "A write to an array that is no tensor", write)
    return write()


def _first_choice(value: Any, depth: int = 3) -> Choice | None:
    """Also gives each list inside its real items, which needs their number now."""
    if type(value) is Choice:
        return value
    if type(value) not in (tuple, list, dict) or not depth:
        return None
    if has_rows(value):
        value[:] = lists.expanded(value)
    require_keys(value)
    parts = value.values() if type(value) is dict else value
    return next(
        (x for part in parts if type(part) not in PLAIN_TYPES and (x := _first_choice(part, depth - 1)) is not None),
        None,
    )


def _with(value: Any, old: Any, new: Any, depth: int = 3) -> Any:
    if value is old:
        return new
    if type(value) not in (tuple, list, dict) or not depth:
        return value
    own = list(value.values() if type(value) is dict else value)
    parts = [_with(part, old, new, depth - 1) for part in own]
    if all(a is b for a, b in zip(own, parts, strict=True)):
        return value
    return dict(zip(value, parts, strict=True)) if type(value) is dict else type(value)(parts)


def _is_recorded_bool(value: Any) -> bool:
    return type(value) is Number and value.dtype is torch.bool


def call_as_is(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls code that knows only real Python values, tensors and recorded numbers."""
    session = current_session()
    if session is not None and (flag := next((name for name, x in kwargs.items() if _is_recorded_bool(x)), None)):
        # An option such as `is_causal` chooses what is recorded.
        on, off = (functools.partial(call_as_is, function, *args, **kwargs | {flag: x}) for x in (True, False))
        return branch(truth(kwargs[flag]), on, off, None, [function, args, kwargs])
    if session is None or not session.has_staged_values:
        return function(*args, **kwargs)
    for name, value in kwargs.items():
        if type(value) is Choice:  # the key itself may be absent

            def call_with_keyword(option: Any, name: str = name) -> Any:
                return call_as_is(
                    function, *args, **{k: x for k, x in (kwargs | {name: option}).items() if x is not MISSING}
                )

            return fork(value, call_with_keyword, function, args, kwargs, takes_missing=True)
    if (choice := _first_choice((args, kwargs), 4)) is not None:

        def call_with(option: Any) -> Any:
            own, named = _with((args, kwargs), choice, option, 4)
            return call_as_is(function, *own, **named)

        return fork(choice, call_with, function, args, kwargs)
    return function(*(str(x) if type(x) is Text else x for x in args), **kwargs)


def on_options(action: Function, *values: Any) -> Any:
    """Returns `action(*values)` for whichever option the first choice among them has."""
    choice = next(x for x in values if type(x) is Choice)
    return fork(choice, lambda option: action(*(option if x is choice else x for x in values)), values)


def with_plain_result(function: Any) -> Function:
    """Returns a body of one of our own loop functions, converted. Its results have one type each."""

    def plain(value: Any) -> Any:
        if type(value) is not Choice:
            return value
        first, *rest = value.allowed
        option = value.options[first]
        return (
            branch(value.has_option([first]), lambda: option, lambda: plain(value), None, [value], is_explicit=True)
            if rest
            else option
        )

    def call(*args: Any) -> Any:
        result = callee(function)(*args)
        if not session_now().has_staged_values or _first_choice((result,), 5) is None:
            return result
        return private.tree_map(plain, result)

    return call
