"""`compile`: a function that is recorded once for each signature."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from torch_ext import _torch_private as private
from torch_ext._base import counters
from torch_ext._base.errors import ArgumentError, UnsupportedError, line_text, user_line
from torch_ext._base.locks import fork_safe
from torch_ext._base.options import current_options
from torch_ext._control.api import runs_as_python
from torch_ext._control.places import Reach
from torch_ext._frontend.function import RecordedFunction, record_function
from torch_ext._ir.sources import Captured, shardings
from torch_ext._layout.ops import clone_in_layout
from torch_ext._library.registry import registry
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private import dynamo
from torch_ext._tracing.device import device_of
from torch_ext._tracing.recording import active
from torch_ext._tracing.retrace import RunEagerly

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_MAX_SIGNATURES = 256
# Recordings that share a signature differ in a module's mode, an inspected float or a rebound tensor.
_MAX_VARIANTS = 64
_VALUE_TYPES = frozenset((type(None), bool, int, str, bytes, torch.dtype, torch.device))


def _layout_of(tensor: torch.Tensor) -> Hashable:
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.requires_grad,
        tensor.is_cpu,
        shardings.get(tensor) if shardings.data else None,
    )


class _Identity:
    """Compares an object by which one it is, and keeps it alive so that no other gets its id."""

    def __init__(self, held: object) -> None:
        self.held = held

    def __hash__(self) -> int:
        return id(self.held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.held is self.held


def _signature_of(arguments: Sequence[Any]) -> list[Hashable]:
    signature: list[Any] = []
    first_positions: dict[int, int] = {}
    for position, argument in enumerate(arguments):
        kind = type(argument)
        if isinstance(argument, torch.Tensor):
            is_dense = argument.layout is torch.strided and not argument.is_nested
            signature.append(
                (kind, is_dense and _layout_of(argument), first_positions.setdefault(id(argument), position))
            )
        elif kind in _VALUE_TYPES:
            signature.append((kind, argument))
        elif isinstance(argument, float):
            signature.append(float)
        elif isinstance(argument, np.ndarray):
            raise ArgumentError.at("A compiled function cannot take a NumPy array", "Pass torch.from_numpy(array).")
        elif isinstance(argument, slice | range | complex | np.generic | set | frozenset):
            signature.append(repr(argument))
        else:
            signature.append(_Identity(argument))
    return signature


class _Variant:
    """One recording, and what must still be true for it to serve another call."""

    def __init__(self, recorded: RecordedFunction, arguments: Sequence[Any]) -> None:
        self.trace = recorded.trace
        self.is_lazy = recorded.recording.device.is_lazy
        self.uses_storage_offsets = recorded.recording.uses_storage_offsets
        reach = recorded.watch.reach
        tensors = recorded.recording.captured_tensors()
        self._floats = [(position, repr(arguments[position])) for position in recorded.fixed_floats]
        self._modes = [(module, module.training) for module in reach.modules]
        self._bindings = reach.bindings_toward([*tensors, *reach.modules])
        # An object that is passed is an argument, so all that it holds counts, not only its tensors.
        objects = [("argument", x) for x in arguments if not callable(x) and not isinstance(x, torch.Tensor | float)]
        self._bindings += [(place.get, *item) for place, contents in Reach(objects).places for item in contents.items()]
        self._layouts = [(tensor, _layout_of(tensor), tensor.storage_offset()) for tensor in tensors]
        # A tensor that is read through another must stay where it is in that one.
        wholes = {x.cell: x.source.tensor for x in recorded.recording.inputs if isinstance(x.source, Captured)}
        pairs = [
            (wholes.get(handle.view.cell), handle.tensor)
            for handle in recorded.recording.handles.values()
            if not isinstance(handle.tensor, RecordedTensor)
        ]
        self._parts = [(a, b, b.data_ptr() - a.data_ptr()) for a, b in pairs if a is not None and a is not b]
        self._assumptions = recorded.recording.assumptions

    def is_current(self) -> bool:
        """Returns whether the tensors that it captured are still those that the function would find."""
        for get, key, value in self._bindings:
            if get(key) is not value:
                return False
        for tensor, layout, offset in self._layouts:
            if _layout_of(tensor) != layout or tensor.storage_offset() != offset:
                return False
        return not self._parts or all(b.data_ptr() - a.data_ptr() == distance for a, b, distance in self._parts)

    def serves(self, arguments: Sequence[Any]) -> bool:
        for position, text in self._floats:
            if repr(arguments[position]) != text:
                return False
        for module, training in self._modes:
            if module.training is not training:
                return False
        return all(holds(arguments) for holds in self._assumptions) if self._assumptions else True


class _Recordings:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._lock = fork_safe(threading.Lock())
        self._by_signature: collections.OrderedDict[Hashable, list[_Variant]] = collections.OrderedDict()

    @dynamo.never_traced
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if runs_as_python():
            return self._function(*args, **kwargs)
        arguments, structure = private.flatten_call(args, kwargs)
        signature = (
            structure,
            current_options(),
            private.mode_signature(),
            registry.offer_count,
            *_signature_of(arguments),
        )
        for variant in self._by_signature.get(signature, ()):
            if variant.serves(arguments) and variant.is_current():
                break
        else:
            if device_of(arguments).is_lazy:
                return self._call_on_device(args, kwargs)
            try:
                variant = self._record(signature, arguments, private.tree_flatten((args, kwargs))[1])
            except RunEagerly as reason:
                counters.count("fallbacks", f"all of {self._name}, because {reason}")
                return self._function(*args, **kwargs)
        if variant.is_lazy:
            return self._call_on_device(args, kwargs)
        if variant.uses_storage_offsets and any(isinstance(x, torch.Tensor) and x.storage_offset() for x in arguments):
            raise UnsupportedError.at(
                f"{self._name} uses as_strided, so its arguments must begin where their storage does",
                "Clone an argument that is a slice of another tensor.",
            )
        return variant.trace.run(self._name, arguments)

    def _call_on_device(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the function itself, as the device records and caches its ops."""
        return private.tree_map(
            lambda x: clone_in_layout(x) if isinstance(x, torch.Tensor) else x, self._function(*args, **kwargs)
        )

    def _record(self, signature: Hashable, arguments: Sequence[Any], structure: private.TreeSpec) -> _Variant:
        why = (
            "its first call"
            if not self._by_signature
            else "a changed mode, float or captured tensor"
            if signature in self._by_signature
            else "a new signature"
        )
        reason = f"{self._name} at {line_text(user_line())}: {why}"
        counters.count("traces", reason)
        counters.debug(f"recording {reason}")
        variant = _Variant(record_function(self._function, arguments, structure, is_reused=True), arguments)
        with self._lock:
            earlier = [other for other in self._by_signature.pop(signature, ()) if other.is_current()]
            self._by_signature[signature] = [variant, *earlier][:_MAX_VARIANTS]
            if len(self._by_signature) > _MAX_SIGNATURES:
                self._by_signature.popitem(last=False)
        return variant


@private.hidden_from_dynamo
def compile(fn_or_module: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Returns a function that gives what `fn_or_module` gives, from one native program. Also a decorator.

    It is recorded once for each signature: the structure of the arguments; the shapes, strides, dtypes and
    `requires_grad` of tensors, and which are the same; the values of ints, bools and strings; grad and autocast
    mode; the options; and each module's `training`. A float argument is data, unless Python inspects it.

    Captured tensors, parameters and buffers are read afresh at every call. Other captured Python values are fixed
    at recording. A result never shares storage with an input.
    """
    if not callable(fn_or_module):
        raise ArgumentError.at(f"compile takes a function or a module, but received a {type(fn_or_module).__name__}")
    recordings = _Recordings(fn_or_module)

    @functools.wraps(fn_or_module, updated=())
    @private.hidden_from_dynamo
    def compiled(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if dynamo.is_making_one_graph() or active.recording is not None:
            return fn_or_module(*args, **kwargs)
        result: _Result = recordings.call(args, kwargs)
        return result

    return compiled
