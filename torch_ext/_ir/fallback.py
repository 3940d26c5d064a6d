"""Ops and dtypes without generated code: the running program calls back into ATen, and the call is counted."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base import counters
from torch_ext._base.errors import DataDependenceError, OperandError, UnsupportedError, line_text, user_line
from torch_ext._ir.array import Array, Shape, WeakScalar, graph
from torch_ext._ir.dtypes import code_of, python_type, type_text
from torch_ext._ir.strides import Geometry, strides_after


class _Slot(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    strides: Shape  # of the tensor that ATen is to see. The program's memory is always dense.
    is_number: bool = False

    def over(self, address: int) -> torch.Tensor:
        count = torch.Size(self.shape).numel()
        if count == 0:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        memory = (ctypes.c_char * (count * self.dtype.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=self.dtype).view(self.shape)

    def empty(self, device: str) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def load(self, address: int) -> Any:
        # A copy, as the op may write to its operand or keep it.
        return self.over(address).item() if self.is_number else self.empty("cpu").copy_(self.over(address))

    def stand_in(self, device: str) -> Any:
        if self.is_number:
            return python_type(self.dtype)(1)
        return self.empty(device) if device == "meta" else self.empty(device).zero_()


class ResultTypes:
    """The types of a fallback's results, from one trial call. Calls with the same signature share one."""

    results: list[_Slot] | None = None
    structure: Any = None  # for the caller, which has flattened them


class _HostCall:
    """A function that the program calls, with the addresses of the operands and then of the results."""

    is_fallback = True
    direct: _C.DirectCall | None = None  # the same call without Python, which the program tries first

    def __init__(
        self, name: str, function: Callable[..., Sequence[torch.Tensor]], operands: list[_Slot], results: list[_Slot]
    ) -> None:
        self.name = name
        self.function = function
        self.operands = operands
        self.results = results
        self.line = user_line()
        self.on_error = graph.on_error
        self.reason = f"{name} at {line_text(self.line)}"

    def count(self, calls: int) -> None:
        counters.count("fallbacks", self.reason, calls)

    def __call__(self, addresses: list[int]) -> None:
        if self.is_fallback:
            self.count(1)
        with private.OnlyKernels():
            operands = [slot.load(address) for slot, address in zip(self.operands, addresses, strict=False)]
            try:
                results = self.function(*operands)
            except Exception as error:
                error.add_note(f"In compiled code, from {self.reason}")
                if self.on_error is None:
                    raise
                raise self.on_error(error) from None
            for slot, address, result in zip(self.results, addresses[len(operands) :], results, strict=True):
                if (result.dtype, result.shape) != (slot.dtype, slot.shape):
                    raise DataDependenceError.at(
                        f"{self.name} returned {type_text(result.dtype, result.shape)} where "
                        f"{type_text(slot.dtype, slot.shape)} was recorded",
                        "The shapes in compiled code cannot depend on data.",
                        line=self.line,
                    )
                slot.over(address).copy_(result)


def _result_slots(
    name: str, function: Callable[..., Sequence[torch.Tensor]], operands: list[_Slot], is_pure: bool
) -> list[_Slot]:
    # The CPU's kernel is the authority on types. A meta kernel may differ from it, but needs no valid data.
    failures = []
    for device in ("cpu", "meta") if is_pure else ("meta", "cpu"):
        try:
            with private.OnlyKernels():
                results = function(*(slot.stand_in(device) for slot in operands))
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
            failures.append(error)
            continue
        if any(result.layout is not torch.strided or result.is_nested for result in results):
            raise UnsupportedError.at(f"{name} returns a tensor that is not dense, which compiled code cannot hold")
        return [_slot_like(result.dtype, Geometry(tuple(result.shape), result.stride())) for result in results]
    raise OperandError.at(f"{name} refuses its operands", str(failures[0]).partition("\n")[0]) from failures[0]


def _slot_like(dtype: torch.dtype, geometry: Geometry, *, is_number: bool = False) -> _Slot:
    sizes = tuple(map(int, geometry.sizes))  # the call is made for sizes that are constants
    return _Slot(dtype, sizes, strides_after(sizes, [geometry]), is_number)


def record_call(
    name: str,
    function: Callable[..., Sequence[torch.Tensor]],
    operands: Sequence[tuple[Array, Geometry]],
    *,
    is_pure: bool = True,
    result_types: ResultTypes | None = None,
    results_like: Sequence[torch.Tensor] | None = None,
    direct: tuple[private.OpOverload, list[_C.DirectArgument]] | None = None,
) -> list[tuple[Array, Shape]]:
    """Records a call of `function` on real tensors. Returns each result with its strides.

    Their types are those of `results_like`, or else are found by one trial call.
    """
    slots = [_slot_like(value.dtype, geometry, is_number=isinstance(value, WeakScalar)) for value, geometry in operands]
    result_types = result_types or ResultTypes()
    if results_like is not None:
        with private.plain_torch():
            result_types.results = [_slot_like(x.dtype, Geometry.dense(tuple(x.shape))) for x in results_like]
    if result_types.results is None:
        result_types.results = _result_slots(name, function, slots, is_pure)
    results = result_types.results
    types = [(code_of(slot.dtype), slot.shape) for slot in results]
    handler = _HostCall(name, function, slots, results)
    if direct and len(results) == len(private.declared_types(direct[0])[1]):
        schema = private.schema_of(direct[0])
        given = [(code_of(slot.dtype), slot.shape) for slot in slots]
        handler.direct = _C.DirectCall(f"aten::{schema.name}", schema.overload, direct[1], given, types)
    values = graph.builder.call(name, [value.value for value, _ in operands], types, handler)
    return [(Array.of(value), slot.strides) for value, slot in zip(values, results, strict=True)]


def record_effect(name: str, function: Callable[..., Any], operands: Sequence[Array]) -> None:
    """Records a call that is meant to run on the host, and so is no fallback."""
    slots = [_slot_like(x.dtype, Geometry.dense(x.shape), is_number=isinstance(x, WeakScalar)) for x in operands]
    handler = _HostCall(name, lambda *real: function(*real) or (), slots, [])
    handler.is_fallback = False
    graph.builder.call(name, [operand.value for operand in operands], [], handler)


def call_aten(name: str, function: Callable[[torch.Tensor], torch.Tensor], operand: Array) -> Array:
    """Records a fallback from one tensor to one tensor."""
    plain = Array(operand.value, operand.dtype, operand.shape)
    return record_call(name, lambda tensor: [function(tensor)], [(plain, Geometry.dense(operand.shape))])[0][0]
