"""Views that see the same bytes as something else."""

from collections.abc import Callable
from typing import Any

import torch

from torch_ext._ir.array import Array
from torch_ext._ir.fallback import call_aten
from torch_ext._ir.strides import Geometry
from torch_ext._storage.cells import Recast, View


def _recast_functions(name: str, before: torch.dtype, after: torch.dtype) -> tuple[Callable[[Array], Array], ...]:
    def through_aten(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Array], Array]:
        return lambda value: call_aten(f"aten.{name}", function, value)

    if name == "view" and before.itemsize == after.itemsize and torch.bool not in (before, after):
        return (lambda value: value.bitcast(after)), (lambda value: value.bitcast(before))
    pairs: dict[str, Any] = {
        "view": (lambda t: t.view(after), lambda t: t.view(before)),
        "view_as_real": (torch.view_as_real, torch.view_as_complex),
        "view_as_complex": (torch.view_as_complex, torch.view_as_real),
        "_conj": (torch.conj_physical, torch.conj_physical),
        "_neg_view": (torch.neg, torch.neg),
    }
    return tuple(map(through_aten, pairs[name]))


def recast(source: View, name: str, geometry: Geometry, dtype: torch.dtype) -> View:
    """Returns the result of the view op `name`, which has this geometry and dtype."""
    return View(
        source.cell, geometry, dtype, (), Recast(source, geometry, *_recast_functions(name, source.dtype, dtype))
    )
