"""Calls whose signature is checked, and whose program is run, in C++.

They have only tensors and numbers as positional arguments, and a native program that has no effect.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._backend.native import NativeLaunch
from torch_ext._base import counters
from torch_ext._base.options import current_options
from torch_ext._frontend.variants import Variant
from torch_ext._ir.sources import Captured, Lifted, NumberArgument, Source, TensorArgument, shardings
from torch_ext._library.registry import registry

_MAX_CALLS = 256


def _input_for(source: Source) -> int | torch.Tensor | None:
    if isinstance(source, TensorArgument | NumberArgument):
        return source.position
    return source.tensor if isinstance(source, Captured | Lifted) else None


def _guards_of_settings() -> _C.Guards:
    guards = _C.Guards(None)
    for setting in (current_options, *private.SETTINGS):
        guards.add_result(setting, setting())
    guards.add_attribute(registry, "offer_count", registry.offer_count)
    guards.add_size(shardings.data, len(shardings.data))
    return guards


class RepeatedCalls:
    def __init__(self) -> None:
        self._table: dict[bytes, tuple[Any, ...]] = {}
        outside_modes = _C.Guards(None)
        private.guard_against_modes(outside_modes)
        # Takes the positional arguments, and returns the result or else NotImplemented.
        self.call: Callable[[tuple[Any, ...]], Any] = _C.call_repeater(outside_modes, self._table, torch.nn.Parameter)

    def clear(self) -> None:
        self._table.clear()

    def add(self, args: tuple[Any, ...], variant: Variant, symbols: Sequence[int]) -> None:
        """Takes a call that has just succeeded."""
        runner, checked = variant.staged.trace.plain_runner, variant.guards_of_plain_call()
        if (
            runner is None
            or checked is None
            or shardings.data
            or any(hasattr(x, "is_fallback") for x in runner.handlers)
        ):
            return
        (guards, captured), launch = checked, runner.launch(symbols)
        key, captured_key, inputs = _C.call_key(args), _C.call_key(captured), tuple(map(_input_for, runner.sources))
        if key is None or captured_key is None or any(x is None for x in inputs):
            return
        if not isinstance(launch, NativeLaunch) or launch.checks_memory or torch.is_autocast_enabled("cpu"):
            return
        make_result = variant.staged.make_result

        def finish(outputs: list[torch.Tensor]) -> Any:
            counters.count("executions")
            return make_result(outputs, {})

        if len(self._table) >= _MAX_CALLS:
            self.clear()
        self._table[key] = (
            (_guards_of_settings(), *guards),
            *(captured, captured_key, launch.invocation, inputs, tuple(launch.allocators(symbols))),
            *(launch.own_symbols(symbols), runner.handlers, finish, launch),
        )
