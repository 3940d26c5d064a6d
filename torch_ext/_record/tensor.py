"""The tensors that recorded code holds. They have a shape, strides and a dtype, but no memory."""

import weakref
from typing import Any, NoReturn, Self

import torch

from torch_ext import _limits
from torch_ext import _torch_private as private
from torch_ext._device import storage as storages
from torch_ext._errors import DataDependenceError
from torch_ext._graph.dtypes import type_text
from torch_ext._record.memory import Cell, Scope, View, escaped_error

_CPU = torch.device("cpu")


def _escaped(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise escaped_error()


def device_of(view: View) -> torch.device:
    return torch.device(storages.NAME, 0) if view.cell.is_on_device else _CPU


class RecordedTensor(torch.Tensor):
    recorded_view: View
    # Only here may the object itself change shape or storage, since the change is not carried.
    made_in: Scope | None

    __torch_function__ = private.no_torch_function

    @classmethod
    def over(cls, view: View, made_in: Scope | None = None) -> Self:
        if len(view.geometry.sizes) > _limits.MAX_RANK:
            raise _limits.rank_error(len(view.geometry.sizes))
        tensor = private.hollow_tensor(cls, view.dtype, *view.geometry, device_of(view))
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
