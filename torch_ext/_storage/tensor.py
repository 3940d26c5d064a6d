"""The tensors that recorded code holds. They have a shape, strides and a dtype, but no memory."""

import weakref
from typing import Any, NoReturn, Self

import torch

from torch_ext import _torch_private as private
from torch_ext._base import limits
from torch_ext._base.errors import DataDependenceError
from torch_ext._ir import symbolic
from torch_ext._ir.dtypes import type_text
from torch_ext._storage.cells import Cell, Scope, View, escaped_error


def _escaped(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise escaped_error()


class RecordedTensor(torch.Tensor):
    recorded_view: View
    # Only here may the object itself change shape or storage, since the change is not carried.
    made_in: Scope | None

    __torch_function__ = private.no_torch_function

    @classmethod
    def over(cls, view: View, made_in: Scope | None = None) -> Self:
        if len(view.geometry.sizes) > limits.MAX_RANK:
            raise limits.rank_error(len(view.geometry.sizes))
        for size in view.geometry.sizes if symbolic.state.symbols else ():
            symbolic.require_several(size)
        tensor = private.wrapper_subclass(cls, view.dtype, *view.geometry, view.cell.device)
        tensor.recorded_view = view
        tensor.made_in = made_in
        if view.cell.tensors is not None:
            view.cell.tensors.append(weakref.ref(tensor))
        return tensor

    @property
    def cell(self) -> Cell:
        return self.recorded_view.cell

    # While its recording is open, that recording's mode gets every op first.
    __torch_dispatch__: Any = classmethod(_escaped)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"<recorded {type_text(self.recorded_view.dtype, self.recorded_view.geometry.sizes)}>"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def tolist(self) -> Any:
        self.recorded_view.cell.require_live()
        return super().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        self.recorded_view.cell.require_live()
        return super().numpy(force=force)

    def __reduce_ex__(self, protocol: object) -> Any:
        self.recorded_view.cell.require_live()
        raise DataDependenceError.at("A recorded tensor cannot be saved", "Return it, and save the result.")

    def __copy__(self) -> torch.Tensor:
        return self.view_as(self)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)
