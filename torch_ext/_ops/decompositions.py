"""Ops that are always recorded as other torch ops, with their arguments as they come.

Those here put a part into a whole. As a view and a write they cost the part; torch's decompositions cost the whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._ops.table import Rules

rules = Rules()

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


for _name, _view in (("slice", aten.slice.Tensor), ("select", aten.select.int), ("diagonal", aten.diagonal.default)):
    rules.add(f"{_name}_scatter.", decomposition=_scattered(_view))
    rules.add(f"{_name}_backward.", decomposition=_into_zeros(_view))
