"""`compile`: a function that is recorded once for each signature."""

import collections
import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar, overload

import torch

from torch_ext import _torch_private as private
from torch_ext._base import counters
from torch_ext._base.errors import ArgumentError, CaptureError, CaptureWarning, UnsupportedError, line_text, user_line
from torch_ext._base.locks import fork_safe
from torch_ext._base.options import current_options
from torch_ext._frontend.variants import Variant, signature_of
from torch_ext._layout.ops import clone_in_layout
from torch_ext._library.registry import registry
from torch_ext._staging.api import runs_as_python
from torch_ext._staging.attempts import PythonRaises, stage
from torch_ext._staging.loops import describe
from torch_ext._staging.program import Call, Growing
from torch_ext._staging.running import RunAgain, in_python_after
from torch_ext._staging.runtime import callee
from torch_ext._staging.session import Plan
from torch_ext._staging.sizes import GROWTH
from torch_ext._torch_private import dynamo
from torch_ext._tracing.device import device_of
from torch_ext._tracing.recording import active
from torch_ext._tracing.retrace import RunEagerly

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_MAX_SIGNATURES = 256
_MAX_VARIANTS = 64


class _ListIsRead(BaseException):
    """A list argument that was taken to be only appended to is not."""


class _Recordings:
    def __init__(self, function: Callable[..., Any], *, strict: bool) -> None:
        self._function, self._strict = function, strict
        self._name = getattr(function, "__name__", type(function).__name__)
        self._lock = fork_safe(threading.Lock())
        self._by_signature: collections.OrderedDict[Hashable, list[Variant]] = collections.OrderedDict()
        self._growing: dict[int, bool] = {}  # by the position of a list argument that has grown: whether it is unread
        self._capacity_scale = 1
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
        if runs_as_python():
            return self._function(*args, **kwargs)
        given = self._with_growing_lists(args) if self._growing else args
        arguments, structure = private.flatten_call(given, kwargs)
        signature = (
            structure,
            current_options(),
            private.mode_signature(),
            registry.offer_count,
            *signature_of(arguments),
        )
        for variant in self._by_signature.get(signature, ()):
            if (found := variant.inputs_for(arguments)) is not None:
                break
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
            return staged.finish(variant.runner.run(found[0], printed), args, kwargs, found[1])
        except RunAgain as again:
            failure = again
        if failure.needs_room:
            self._capacity_scale = staged.plan.capacity_scale * GROWTH
            self._by_signature.pop(signature, None)
            return self.call(args, kwargs, failure.printed)
        result = in_python_after(failure, self._function, args, kwargs)
        self._note_python_run(
            signature, f"its program raised {describe(failure.error)}", is_unexpected=failure.is_refusal
        )
        return result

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
        return private.tree_map(
            lambda x: clone_in_layout(x) if isinstance(x, torch.Tensor) else x, self._function(*args, **kwargs)
        )

    def _record(self, signature: Hashable, call: Call) -> Variant | RunEagerly | None:
        """Returns None if the call must be looked at again."""
        earlier = self._by_signature.get(signature, [])
        why = (
            "its first call"
            if not self._by_signature
            else "a changed mode, attribute, float or captured tensor"
            if earlier
            else "a new signature"
        )
        reason = f"{self._name} at {line_text(user_line())}: {why}"
        counters.count("traces", reason)
        counters.debug(f"recording {reason}")
        plan = Plan(capacity_scale=self._capacity_scale, is_minimal=signature in self._minimal)
        plan.stages_captured = any(x.has_wrong_assumption or x.staged.plan.stages_captured for x in earlier)
        try:
            staged = stage(call, plan, is_reused=True, can_run_python=True)
        except RunEagerly as reason:
            return reason
        except _ListIsRead:
            return None
        staged.report_notices(strict=self._strict)
        for position in staged.changes.appended_arguments:
            self._growing.setdefault(position, True)
        variant = Variant(staged, self._name, call.arguments)
        staged.forget_state()
        with self._lock:
            earlier = [other for other in self._by_signature.pop(signature, ()) if other.is_current()]
            self._by_signature[signature] = [variant, *earlier][:_MAX_VARIANTS]
            if len(self._by_signature) > _MAX_SIGNATURES:
                self._by_signature.popitem(last=False)
        return variant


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
        dynamic: accepted as torch.compile accepts it. Each shape has its own program, whatever it is.
        strict: makes each `CaptureWarning` an error.
    """
    if dynamic is not None and not isinstance(dynamic, bool):
        raise ArgumentError.at(f"compile's dynamic must be None, True or False, but is {dynamic!r}")
    if fn_or_module is ...:
        return functools.partial(compile, dynamic=dynamic, strict=strict)
    if not callable(fn_or_module):
        raise ArgumentError.at(f"compile takes a function or a module, but received a {type(fn_or_module).__name__}")
    recordings = _Recordings(fn_or_module, strict=bool(strict))

    @functools.wraps(fn_or_module, updated=())
    @private.hidden_from_dynamo
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if dynamo.is_making_one_graph():
            return fn_or_module(*args, **kwargs)
        if active.recording is not None:
            return callee(fn_or_module)(*args, **kwargs)
        return recordings.call(args, kwargs)

    compiled.compiles = fn_or_module  # type: ignore[attr-defined]
    return compiled
