"""The leaves of a carry or of a branch's result: their types, and how two of those become one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import ArgumentError, CarryMismatchError
from torch_ext._ir.array import Array, Shape, literal
from torch_ext._ir.dtypes import COMPLEX, COMPUTED, NUMBER_DTYPES, code_of, kind_rank, python_type, type_text
from torch_ext._ir.fallback import call_aten
from torch_ext._ir.layout import Layout
from torch_ext._ir.strides import Geometry
from torch_ext._ir.tiled import stored_as
from torch_ext._storage.cells import CPU, View
from torch_ext._storage.history import Edge, with_history
from torch_ext._storage.layout_views import layout_in
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._tracing.number import Number, ResultNumber, as_python_number
from torch_ext._tracing.recording import Recording


class LeafType(NamedTuple):
    dtype: torch.dtype
    shape: Shape = ()
    is_number: bool = False
    device: torch.device = CPU
    layout: Layout | None = None

    @property
    def code(self) -> tuple[int, Shape]:
        return code_of(self.dtype), self.shape

    def __str__(self) -> str:
        return (
            f"a Python {python_type(self.dtype).__name__}"
            if self.is_number
            else type_text(self.dtype, self.shape)
            + f" on {self.device.type}" * (self.device != CPU)
            + f" in {self.layout}" * bool(self.layout)
        )


def type_of(recording: Recording, leaf: Any, path: str) -> LeafType | None:
    """Returns the leaf's type, or None for a leaf that holds no data and must stay as it is."""
    if isinstance(leaf, torch.Tensor):
        view = recording.view_of(leaf)
        return LeafType(view.dtype, view.geometry.sizes, isinstance(leaf, Number), view.cell.device, layout_in(view))
    number = as_python_number(leaf)
    if number is not None:
        return LeafType(NUMBER_DTYPES[type(number)], is_number=True)
    if leaf is None or isinstance(leaf, str):
        return None
    raise ArgumentError.at(
        f"{path} is a {type(leaf).__name__}, but must be a tensor or a number",
        "Tuples, lists, dicts, named tuples and other registered pytrees may hold them.",
    )


def _fits(number: Any, dtype: torch.dtype) -> bool:
    """Returns whether a tensor of this dtype keeps the meaning of a Python or recorded number."""
    if dtype.is_floating_point or dtype.is_complex:
        return type(number) is not int or float(number) == number
    if isinstance(number, Number):
        return kind_rank(number.dtype) <= kind_rank(dtype)
    lowest, highest = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return bool(lowest <= number <= highest and number == int(number))


def is_exact_in(number: Any, dtype: torch.dtype) -> bool:
    """Returns whether a tensor of this dtype can stand for the number in arithmetic."""
    if dtype.itemsize >= 8:
        return True
    if isinstance(number, Number):
        return False
    return dtype.itemsize == 4 and (
        dtype is not torch.float32 or number != number or float(np.float32(number)) == number
    )


def joined(first: LeafType, first_leaf: Any, second: LeafType, second_leaf: Any) -> LeafType | None:
    """Returns the type that holds both, or None. A number takes the type of a tensor."""
    if first.is_number and second.is_number:
        wider = max(first, second, key=lambda kind: kind_rank(kind.dtype))
        return wider if _fits(first_leaf, wider.dtype) and _fits(second_leaf, wider.dtype) else None
    if first.is_number:
        return second if _fits(first_leaf, second.dtype) else None
    if second.is_number:
        return first if _fits(second_leaf, first.dtype) else None
    if first.layout and second.layout and first.layout != second.layout:
        return None
    # A plain tensor takes the other's layout.
    first, second = (kind._replace(layout=first.layout or second.layout) for kind in (first, second))
    # A 0-dim tensor on the CPU mixes with tensors on the device, and so may move there.
    return (
        max(first, second, key=lambda kind: kind.device != CPU)
        if first == second or first[:2] == second[:2] == (first.dtype, ())
        else None
    )


def array_of(recording: Recording, leaf: Any, kind: LeafType, origin: _C.Origin = _C.Origin.LITERAL) -> Array:
    if isinstance(leaf, torch.Tensor):
        value = recording.read(leaf)
    else:
        number: Any = as_python_number(leaf)
        value = literal(number, kind.dtype if kind.dtype in COMPUTED else NUMBER_DTYPES[type(number)], origin)
    if value.dtype is not kind.dtype and not {value.dtype, kind.dtype} <= COMPUTED | COMPLEX:
        value = call_aten("aten._to_copy.default", lambda tensor: tensor.to(kind.dtype), value)
    value = value.to(kind.dtype).rounded().expand(kind.shape)
    # A carry that is handed on as it is must stay recognisable as that.
    return value if kind.layout is None or value.value.op == "argument" else stored_as(value, kind.layout)


def leaf_holding(
    recording: Recording, value: Array, kind: LeafType, edge: Edge | None, strides: Shape | None = None
) -> torch.Tensor:
    if kind.is_number:
        return Number.holding(value)
    view = recording.new_view(value, strides, device=kind.device)
    view.cell.layout = kind.layout
    return with_history(RecordedTensor.over(view), edge)


def has_other_strides(view: View, geometry: Geometry) -> bool:
    """Returns whether `reshape` or `contiguous` may copy one and not the other."""
    triples = zip(view.geometry.sizes, view.geometry.strides, geometry.strides, strict=False)
    differs = view.cell.has_unknown_strides or any(size > 1 and a != b for size, a, b in triples)
    return differs and len(geometry.sizes) > 1


def as_recorded_number(leaf: Any) -> Any:
    """Returns a Python number as a recorded one, and anything else as it is."""
    number = as_python_number(leaf)
    return (
        leaf if number is None else Number.holding(literal(number, NUMBER_DTYPES[type(number)], _C.Origin.DEVICE_DATA))
    )


def as_result(leaf: Any) -> Any:
    """Marks a recorded number as one that our loop functions return."""
    return ResultNumber.holding(leaf.array()) if isinstance(leaf, Number) else leaf


def own(recording: Recording, leaf: torch.Tensor) -> torch.Tensor:
    """Marks a result as made here. A carry is not, as the body may not change its shape in place."""
    assert isinstance(leaf, RecordedTensor)
    leaf.made_in = recording.scope
    return leaf


def describe(tree: Any) -> str:
    class Blank:
        def __repr__(self) -> str:
            return "*"

    return repr(private.tree_map(lambda _: Blank(), tree))


def leaves_like(structure: private.TreeSpec, tree: Any) -> Sequence[Any] | None:
    """Returns the leaves of `tree` in the order of `structure`, whatever the order of its dicts. None if it differs."""
    try:
        leaves: list[Any] = structure.flatten_up_to(tree)
    except ValueError:
        return None
    is_flat = all(isinstance(leaf, torch.Tensor) or private.is_leaf(leaf) for leaf in leaves)
    return leaves if is_flat else None


def mismatch(cause: str, differences: Sequence[str], remedy: str) -> Exception:
    return CarryMismatchError.at(cause, *(f"  {line}" for line in differences), remedy)


def truth_of(recording: Recording, predicate: Any, what: str) -> Array:
    kind = type_of(recording, predicate, what) if predicate is not None else None
    if kind is None or not (kind.is_number or (kind.dtype is torch.bool and math.prod(kind.shape) == 1)):
        raise ArgumentError.at(
            f"{what} must be one bool, but is {kind or repr(predicate)}",
            "Compare it with something, and reduce many with any() or all().",
        )
    return array_of(recording, predicate, kind).reshape(()).to(torch.bool)
