"""`compile`: a function that is recorded once for each signature."""

import collections
import copy
import functools
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch.compiler import is_dynamo_compiling

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base import counters
from torch_ext._base.errors import ArgumentError, CaptureError, CaptureWarning, UnsupportedError, line_text, user_line
from torch_ext._base.locks import fork_safe
from torch_ext._base.options import current_options
from torch_ext._device import pending
from torch_ext._frontend.repeated_calls import RepeatedCalls
from torch_ext._frontend.symbolic_calls import SizeHistory
from torch_ext._frontend.transformed_calls import TransformedCalls, is_under_transform
from torch_ext._frontend.variants import Variant, signature_of
from torch_ext._layout.ops import clone_in_layout
from torch_ext._library.registry import registry
from torch_ext._staging.api import runs_as_python
from torch_ext._staging.attempts import PythonRaises, stage
from torch_ext._staging.loops import describe
from torch_ext._staging.program import Call, Growing, StagedCall
from torch_ext._staging.running import RunAgain, in_python_after
from torch_ext._staging.runtime import callee
from torch_ext._staging.session import Plan
from torch_ext._staging.sizes import GROWTH
from torch_ext._state.snapshot import Compiled
from torch_ext._torch_private import dynamo
from torch_ext._tracing.device import device_of
from torch_ext._tracing.recording import active
from torch_ext._tracing.retrace import RunEagerly

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_MAX_SIGNATURES = 256
_MAX_VARIANTS = 64
_MANY_PENDING_CALLS = 20

Signature = tuple[Hashable, tuple[int, ...]]  # all but the ints, sizes and strides; and those
# As `compile` takes it, or a function that names each number of the first call which is a symbol from the start.
Dynamic = bool | None | Callable[[Sequence[Any]], Sequence[Hashable]]


class _ListIsRead(BaseException):
    """A list argument that was taken to be only appended to is not."""


class _Recordings:
    _has_warned_of_syncs = False

    def __init__(self, function: Callable[..., Any], *, strict: bool, dynamic: Dynamic) -> None:
        self._function, self._strict, self._dynamic = function, strict, dynamic
        self._name = getattr(function, "__name__", type(function).__name__)
        self.repeated = RepeatedCalls()
        self._transformed = transformed_calls(function, self._name, strict=strict)
        self._family = None if dynamic is False else object()
        self._histories: dict[Hashable, SizeHistory] = {}
        self._lock = fork_safe(threading.Lock())
        # By signature and numbers. Those with symbolic sizes have None for the numbers.
        self._by_signature: collections.OrderedDict[Hashable, list[Variant]] = collections.OrderedDict()
        self._growing: dict[int, bool] = {}  # by the position of a list argument that has grown: whether it is unread
        self._capacity_scale = 1
        self._calls_since_sync = 0, 0  # on the device: the number of that sync, and the calls
        self._minimal: set[Hashable] = set()  # the signatures for which Python has succeeded where a program failed

    def _with_growing_lists(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        def give_up(position: int) -> None:
            self._growing[position] = False
            raise _ListIsRead

        return tuple(
            Growing(x, functools.partial(give_up, k))
            if self._growing.get(k) and type(x) is list and sum(x is y for y in args) == 1
            else x
            for k, x in enumerate(args)
        )

    @dynamo.never_traced
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], printed: int = 0) -> Any:
        if is_under_transform():
            return self._transformed(args, kwargs, self._function)
        if runs_as_python():
            return self._function(*args, **kwargs)
        given = self._with_growing_lists(args) if self._growing else args
        arguments, structure = private.flatten_call(given, kwargs)
        kinds, numbers = signature_of(arguments)
        general = (structure, current_options(), private.mode_signature(), registry.offer_count, *kinds)
        signature = general, tuple(numbers)
        if served := self._find(signature, arguments):
            variant, found, symbols = served
        else:
            if device_of(arguments).is_lazy:
                return self._call_on_device(args, kwargs)
            recorded = self._record(signature, Call(self._function, given, kwargs, has_inputs=True))
            if recorded is None:
                return self.call(args, kwargs, printed)
            if isinstance(recorded, RunEagerly):
                result = self._function(*args, **kwargs)
                self._note_python_run(signature, str(recorded), is_unexpected=isinstance(recorded, PythonRaises))
                return result
            variant, values = recorded, recorded.staged.state.values()
            found = arguments + (variant.staged.state.leaves(values) or []), values
            symbols = variant.staged.recording.symbols.values
        staged = variant.staged
        if staged.recording.device.is_lazy:
            return self._call_on_device(args, kwargs)
        if staged.recording.uses_storage_offsets and any(
            isinstance(x, torch.Tensor) and x.storage_offset() for x in found[0]
        ):
            raise UnsupportedError.at(
                f"{self._name} uses as_strided, so its arguments must begin where their storage does",
                "Clone an argument that is a slice of another tensor.",
            )
        try:
            result = staged.finish(variant.runner.run(found[0], printed, symbols), args, kwargs, found[1])
        except RunAgain as again:
            failure = again
        else:
            if served and structure is None:
                self.repeated.add(args, variant, symbols)
            return result
        if failure.needs_room:
            self._capacity_scale = staged.plan.capacity_scale * GROWTH
            self._by_signature.pop((general, None) if symbols else signature, None)
            return self.call(args, kwargs, failure.printed)
        result = in_python_after(failure, self._function, args, kwargs)
        if symbols and failure.is_refusal:
            self._by_signature.pop((general, None), None)
            self._history_of(signature, arguments).give_up()
        reason = f"its program raised {describe(failure.error)}"
        self._note_python_run(signature, reason, is_unexpected=failure.is_refusal and not symbols)
        return result

    def _find(self, signature: Signature, arguments: list[Any]) -> tuple[Variant, Any, Sequence[int]] | None:
        """Returns a recording that serves the call, its inputs, and the values of its symbols."""
        for variant in self._by_signature.get(signature, ()):
            if (found := variant.inputs_for(arguments)) is not None:
                return variant, found, ()
        for variant in self._by_signature.get((signature[0], None), ()):
            symbols = variant.sizes and variant.sizes.match(signature[1])
            if symbols and (found := variant.inputs_for(arguments)) is not None:
                return variant, found, symbols
        return None

    def _history_of(self, signature: Signature, arguments: Sequence[Any]) -> SizeHistory:
        general, numbers = signature
        with self._lock:
            if general not in self._histories:
                if len(self._histories) >= _MAX_SIGNATURES:
                    del self._histories[next(iter(self._histories))]
                names = (
                    self._dynamic(arguments)
                    if callable(self._dynamic)
                    else range(len(numbers))
                    if self._dynamic
                    else None
                )
                self._histories[general] = SizeHistory(numbers, names)
            return self._histories[general]

    def _note_python_run(self, signature: Hashable, reason: str, *, is_unexpected: bool) -> None:
        counters.count("fallbacks", f"all of {self._name}, because {reason}")
        if is_unexpected and signature not in self._minimal:
            self._minimal.add(signature)
            self._by_signature.pop(signature, None)
        elif is_unexpected:
            message, line = f"{self._name} has run as plain Python, because {reason}", user_line()
            if self._strict:
                raise CaptureError.at(message)
            warnings.warn_explicit(message, CaptureWarning, line.file, line.line)

    def _call_on_device(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the function itself, as the device records and caches its ops."""
        syncs, calls = self._calls_since_sync
        self._calls_since_sync = pending.sync_count(), calls + 1 if syncs == pending.sync_count() else 1
        if self._calls_since_sync[1] == _MANY_PENDING_CALLS and not _Recordings._has_warned_of_syncs:
            _Recordings._has_warned_of_syncs, line = True, user_line()
            message = (
                f"{self._name} has been called {_MANY_PENDING_CALLS} times on the device with no sync, so the calls "
                "become one large program. Unlike torch_xla.compile, compile does not sync: call torch_ext.sync() "
                "after each step."
            )
            warnings.warn_explicit(message, UserWarning, line.file, line.line)
        return private.tree_map(
            lambda x: clone_in_layout(x) if isinstance(x, torch.Tensor) else x, self._function(*args, **kwargs)
        )

    def _record(self, signature: Signature, call: Call) -> Variant | RunEagerly | None:
        """Returns None if the call must be looked at again."""
        earlier = [*self._by_signature.get(signature, ()), *self._by_signature.get((signature[0], None), ())]
        why = (
            "its first call"
            if not self._by_signature
            else "a changed mode, attribute, float, captured tensor or test of a size"
            if earlier
            else "a new signature"
        )
        reason = f"{self._name} at {line_text(user_line())}: {why}"
        counters.count("traces", reason)
        counters.debug(f"recording {reason}")
        effect_results: dict[object, Any] = {}

        def staged_call() -> StagedCall:
            plan = Plan(family=self._family, capacity_scale=self._capacity_scale, effect_results=effect_results)
            plan.is_minimal = signature in self._minimal
            plan.stages_captured = any(x.has_wrong_assumption or x.staged.plan.stages_captured for x in earlier)
            return stage(call, plan, is_reused=True, can_run_python=True)

        try:
            staged, sizes = self._stage(signature, call, staged_call)
        except RunEagerly as reason:
            return reason
        except _ListIsRead:
            return None
        staged.report_notices(strict=self._strict)
        for position in staged.changes.appended_arguments:
            self._growing.setdefault(position, True)
        variant = Variant(staged, self._name, call.arguments, sizes)
        key = (signature[0], None) if sizes else signature
        staged.forget_state()
        with self._lock:
            self.repeated.clear()
            earlier = [other for other in self._by_signature.pop(key, ()) if other.is_current()]
            self._by_signature[key] = [variant, *earlier][:_MAX_VARIANTS]
            if len(self._by_signature) > _MAX_SIGNATURES:
                self._by_signature.popitem(last=False)
        return variant

    def _stage(
        self, signature: Signature, call: Call, staged_call: Callable[[], StagedCall]
    ) -> tuple[StagedCall, _C.sizes.Guards | None]:
        """Records with symbolic sizes if that is wanted and works, and otherwise with constant ones."""
        if self._dynamic is False or signature in self._minimal:
            return staged_call(), None
        history = self._history_of(signature, call.arguments)
        general = history.symbolic_call(call, signature[1])
        tried, staged = list(general.formulas), None
        try:
            staged = general.record(staged_call)
        except (Exception, RunEagerly) as error:  # constant sizes give the error, if it is the user's
            history.forget_given_names()
            counters.debug(f"recording with constant sizes, after {describe(error)}")
            if counters.debug_level() >= 2:
                counters.debug("".join(traceback.format_exception(error)))
        made = (staged, general.guards()) if staged else (staged_call(), None)
        history.note_outcome(tried, general.formulas if staged else signature[1])
        return made


def transformed_calls(function: Callable[..., Any], name: str, *, strict: bool = False) -> TransformedCalls:
    return TransformedCalls(function, name, functools.partial(CompiledFunction, strict=strict, dynamic=False))


_Function = TypeVar("_Function", bound=Callable[..., Any])


@overload
def compile(
    fn_or_module: Callable[_Parameters, _Result], *, dynamic: bool | None = None, strict: bool = False
) -> Callable[_Parameters, _Result]: ...
@overload
def compile(*, dynamic: bool | None = None, strict: bool = False) -> Callable[[_Function], _Function]: ...


@private.hidden_from_dynamo
def compile(fn_or_module: Any = ..., *, dynamic: bool | None = None, strict: bool = False) -> Any:
    """Returns a function that does what `fn_or_module` does, as one native program. Also a decorator.

    Plain `for`, `while` and `if` become the program's own loops and branches. The function's changes to variables,
    attributes and containers are made at every call.

    It is recorded once for each signature: the structure of the arguments; the shapes, strides, dtypes and
    `requires_grad` of tensors, and which are the same; the values of ints, bools and strings; grad and autocast
    mode; and the options. A float argument is data, unless Python needs its value. Captured tensors are read afresh
    at every call, and a change to any other value that it has read records it again. A result never shares storage
    with an input.

    Args:
        dynamic: with None, a size or an int argument that is seen to change becomes a symbol, and one program
            serves its later values. With True all start as symbols. With False each value has its own program.
        strict: makes each `CaptureWarning` an error.
    """
    if dynamic is not None and not isinstance(dynamic, bool):
        raise ArgumentError.at(f"compile's dynamic must be None, True or False, but is {dynamic!r}")
    if fn_or_module is ...:
        return functools.partial(compile, dynamic=dynamic, strict=strict)
    if not callable(fn_or_module):
        raise ArgumentError.at(f"compile takes a function or a module, but received a {type(fn_or_module).__name__}")
    return CompiledFunction(fn_or_module, strict=bool(strict), dynamic=dynamic)


compile.__module__ = "torch_ext"  # pickles name it


class CompiledFunction(Compiled):
    """It binds as a function does. It is pickled and copied as what it wraps, without its programs."""

    __slots__ = ("__dict__", "__weakref__", "_call_again", "_recordings", "_settings")

    def __init__(self, function: Callable[..., Any], *, strict: bool, dynamic: Dynamic) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self._settings = function, {"strict": strict, "dynamic": dynamic}
        self._recordings = _Recordings(function, strict=strict, dynamic=dynamic)
        self._call_again = self._recordings.repeated.call

    @private.hidden_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if dynamo.is_making_one_graph():
                return self.function(*args, **kwargs)
        elif not kwargs and active.recording is None and (result := self._call_again(args)) is not NotImplemented:
            return result
        if active.recording is not None:
            return callee(self.function)(*args, **kwargs)
        return self._recordings.call(args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<compiled {self.function!r}>"

    def __reduce__(self) -> Any:
        # As a decorator, it has taken the name by which its function would be found.
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (functools.partial(compile, **self._settings), (self.function,))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        function = copy.deepcopy(self.function, memo)
        if id(self) in memo:  # what it wraps holds it
            return memo[id(self)]
        return self if function is self.function else CompiledFunction(function, **self._settings)  # type: ignore[arg-type]
