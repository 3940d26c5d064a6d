"""What autograd saves for backward is the value of that moment, which stays whatever is written or closed later."""

from collections.abc import Callable

import torch

from torch_ext._ir.sources import is_sparse
from torch_ext._storage.cells import Cell, View
from torch_ext._tracing.dynamic_tensor import over, parts_of
from torch_ext._tracing.recording import current

Saved = Callable[[], torch.Tensor]


def _frozen(view: View) -> Callable[[], View]:
    cell = view.cell
    value = current().scope.read(cell)
    source = _frozen(view.recast.source) if view.recast else None

    def thaw() -> View:
        if source and view.recast:
            inner = source()
            return view._replace(cell=inner.cell, recast=view.recast._replace(source=inner))
        return view._replace(cell=Cell(value, cell.geometry, current().scope, cell.device))

    return thaw


def save(tensor: torch.Tensor) -> Saved:
    if is_sparse(tensor):
        return lambda: tensor
    frame, windows, own_sizes = parts_of(tensor)
    thaw = _frozen(frame)
    return lambda: over(thaw(), windows, own_sizes)


def restore(saved: Saved) -> torch.Tensor:
    return saved()
