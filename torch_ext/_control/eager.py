"""The plain Python loops that `options(eager=True)` runs. Their results take the form of compiled ones."""

from collections.abc import Callable
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._control.loop_forms import scan_length, scan_pair
from torch_ext._ir.dtypes import NUMBER_DTYPES
from torch_ext._ir.sources import geometry_of
from torch_ext._ir.strides import Geometry
from torch_ext._storage import joining
from torch_ext._torch_private import autograd
from torch_ext._tracing.number import as_python_number

Function = Callable[..., Any]


def _copies_of(tree: Any) -> dict[int, torch.Tensor]:
    """Returns a copy of each tensor, by its id. Those that overlap still do."""
    tensors = list({id(x): x for x in private.tree_leaves(tree) if isinstance(x, torch.Tensor)}.values())
    copies = [tensor.clone() for tensor in tensors]
    groups: dict[object, dict[int, Geometry]] = {}
    for k, x in enumerate(tensors) if len(tensors) > 1 and private.foreign_mode() is None else ():
        is_plain = type(x) is torch.Tensor and x.layout is torch.strided and not autograd.is_transformed(x)
        if is_plain and not (x.is_nested or x.is_conj() or x.is_neg()) and x.numel():
            groups.setdefault((x.untyped_storage().data_ptr(), x.dtype), {})[k] = geometry_of(x)
    for members in groups.values():
        joining.join(copies, members, has_one_history=joining.have_one_history([tensors[k] for k in members]))
    return dict(zip(map(id, tensors), copies, strict=True))


def _as_result(tree: Any, *, is_copied: bool = True) -> Any:
    copies = _copies_of(tree) if is_copied else {}

    def convert(leaf: Any) -> Any:
        number = as_python_number(leaf)
        if number is not None:
            return torch.tensor(number, dtype=NUMBER_DTYPES[type(number)])
        return copies.get(id(leaf), leaf)

    return private.tree_map(convert, tree)


def fori_loop(lower: Any, upper: Any, body: Function, carry: Any) -> Any:
    for i in range(lower, upper):
        carry = body(i, carry)
    return _as_result(carry)


def while_loop(cond: Function, body: Function, carry: Any) -> Any:
    while cond(carry):
        carry = body(carry)
    return _as_result(carry)


def cond(predicate: Any, on_true: Function, on_false: Function, operands: tuple[Any, ...]) -> Any:
    return _as_result((on_true if predicate else on_false)(*operands), is_copied=False)


def scan(step: Function, carry: Any, xs: Any, reverse: bool) -> tuple[Any, Any]:
    """Runs a scan as a Python loop.

    There must be a row: without one, only recording the step can tell the types of its outputs.
    """
    rows = range(scan_length(xs))
    ys = []
    for row in reversed(rows) if reverse else rows:
        carry, y = scan_pair(step(carry, private.tree_map(lambda x, row=row: None if x is None else x[row], xs)))
        ys.append(_as_result(y))

    def stack(*column: Any) -> Any:
        return torch.stack(column) if isinstance(column[0], torch.Tensor) else column[0]

    return _as_result(carry), private.tree_map(stack, *(reversed(ys) if reverse else ys))
