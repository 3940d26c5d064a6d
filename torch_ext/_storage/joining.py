"""Makes separate copies of real tensors share storage as their originals did."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ext._ir.strides import Geometry, any_overlap
from torch_ext._torch_private import autograd


def fills(geometry: Geometry, start: int, span: int) -> bool:
    """Returns whether it is that stretch of its storage, in row-major order."""
    return geometry == Geometry.dense(geometry.sizes)._replace(offset=start) and geometry.span == span


def have_one_history(tensors: Sequence[Tensor]) -> bool:
    """Returns whether those that have a gradient all pass it to one base, by torch's own views."""
    with_gradient = [x for x in tensors if x.requires_grad]
    has_one_base = len({id(autograd.base_of(x)) for x in with_gradient}) == 1
    return len(with_gradient) < 2 or (has_one_base and all(map(autograd.has_history_of_base, with_gradient)))


def join(copies: list[Tensor], members: dict[int, Geometry], *, has_one_history: bool) -> None:
    """Replaces the copies at these positions by tensors that lie so in one storage, if they overlap there."""
    if len(members) > 1 and any_overlap(members.values()):
        with torch.enable_grad():
            _join(copies, members, has_one_history)


def _join(copies: list[Tensor], members: dict[int, Geometry], has_one_history: bool) -> None:
    start = min(geometry.offset for geometry in members.values())
    span = max(geometry.offset + geometry.span for geometry in members.values()) - start
    members = {k: geometry._replace(offset=geometry.offset - start) for k, geometry in members.items()}
    with_gradient = [k for k in members if copies[k].requires_grad]
    if len(with_gradient) > 1 and not has_one_history:
        # As views of one tensor they would all take its path to the inputs.
        storage = _assembled([(copies[k].detach(), geometry) for k, geometry in members.items()], span)
        for k, geometry in members.items():
            copies[k].data = storage.as_strided(*geometry)
        return
    owner = next((k for k in with_gradient or members if fills(members[k], 0, span)), None)
    if owner is None:
        parts = sorted(((copies[k], geometry) for k, geometry in members.items()), key=lambda x: x[0].requires_grad)
        storage = _assembled(parts, span)
    else:
        storage = copies[owner]
    made = {} if owner is None else {(members[owner], storage.requires_grad): storage}
    for k, geometry in members.items():
        key = geometry, copies[k].requires_grad
        if key not in made:
            made[key] = (storage if key[1] else storage.detach()).as_strided(*geometry)
        copies[k] = made[key]


def _assembled(parts: Sequence[tuple[Tensor, Geometry]], span: int) -> Tensor:
    """Returns a vector that has each tensor at its place. Where they overlap, the gradient goes to the last."""
    storage = parts[0][0].new_zeros(span)
    for tensor, geometry in parts:
        if geometry.is_nested and not geometry.repeats:
            storage.as_strided(*geometry).copy_(tensor)
        else:  # each address must take one element, or its gradient would count twice
            addresses = torch.arange(span, device="cpu").as_strided(*geometry).flatten()
            order = torch.arange(len(addresses), device="cpu")
            chosen = order.new_full((span,), -1).scatter_(0, addresses, order)[addresses] == order
            storage[addresses[chosen]] = tensor.flatten()[chosen]
    return storage
