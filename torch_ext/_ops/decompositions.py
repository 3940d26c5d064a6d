"""Ops that are always recorded as other torch ops, with their arguments as they come.

Those here put a part into a whole. As a view and a write they cost the part; torch's decompositions cost the whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _scattered(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scatter(whole: Tensor, part: Tensor, *where: Any) -> Tensor:
        result = whole.clone()
        view(result, *where).copy_(part)
        return result

    return scatter


def _into_zeros(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def backward(gradient: Tensor, sizes: Sequence[int], *where: Any) -> Tensor:
        result = gradient.new_zeros(sizes)
        view(result, *where).copy_(gradient)
        return result

    return backward


OWN_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
for _name, _view in (("slice", aten.slice.Tensor), ("select", aten.select.int), ("diagonal", aten.diagonal.default)):
    OWN_DECOMPOSITIONS[getattr(aten, f"{_name}_scatter").default] = _scattered(_view)
    OWN_DECOMPOSITIONS[getattr(aten, f"{_name}_backward").default] = _into_zeros(_view)
