"""Views that see the same bytes as something else."""

from collections.abc import Callable
from typing import Any

import torch

from torch_ext._ir.array import Array, complex_of, concat, parts_of
from torch_ext._ir.dtypes import COMPLEX
from torch_ext._ir.fallback import call_aten
from torch_ext._ir.strides import Geometry
from torch_ext._storage.cells import Recast, View


def _as_real(z: Array) -> Array:
    return concat([part.reshape((*z.shape, 1)) for part in parts_of(z)], z.ndim)


def _as_complex(x: Array) -> Array:
    return complex_of(*(x.narrow(x.ndim - 1, k, 1).reshape(x.shape[:-1]) for k in (0, 1)))


def _conjugate(z: Array) -> Array:
    real, imaginary = parts_of(z)
    return complex_of(real, -imaginary)


def _spread(z: Array) -> Array:
    return _as_real(z).reshape((*z.shape[:-1], 2 * z.shape[-1]))


def _paired(x: Array) -> Array:
    return _as_complex(x.reshape((*x.shape[:-1], x.shape[-1] // 2, 2)))


_OF_COMPLEX: dict[str, tuple[Callable[[Array], Array], ...]] = {
    "view_as_real": (_as_real, _as_complex),
    "view_as_complex": (_as_complex, _as_real),
    "_conj": (_conjugate, _conjugate),
    "_neg_view": (Array.__neg__, Array.__neg__),
}


def _recast_functions(name: str, before: torch.dtype, after: torch.dtype) -> tuple[Callable[[Array], Array], ...]:
    def through_aten(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Array], Array]:
        return lambda value: call_aten(f"aten.{name}", function, value)

    if name == "view" and before.itemsize == after.itemsize and torch.bool not in (before, after):
        return (lambda value: value.bitcast(after)), (lambda value: value.bitcast(before))
    if {before, after} <= {torch.float32, torch.float64, *COMPLEX}:
        if name in _OF_COMPLEX:
            return _OF_COMPLEX[name]
        if {before, after} in ({x, x.to_real()} for x in COMPLEX):
            return (_spread, _paired) if before in COMPLEX else (_paired, _spread)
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
