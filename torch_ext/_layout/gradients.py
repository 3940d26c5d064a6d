"""What autograd is told about layouts. They change no value, so a gradient passes through as it is."""

import math
from typing import Any

import torch

from torch_ext._ir.layout import Layout, geometry_in
from torch_ext._storage.history import gradient_error


class _SameValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, made: list[torch.Tensor]) -> torch.Tensor:
        # The result arrives in a list, or autograd would take it for an input and return a view of it.
        ctx.device, ctx.dtype = source.device, source.dtype
        return made[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient.to(ctx.device, ctx.dtype), None


class _Refused(_SameValues):
    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        raise gradient_error("A gradient through raw", "Detach its result, or compute from the tensor itself.")


def needs_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def passing_gradient(made: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Gives `made`, which has the values of `source` and no history, a gradient that goes to `source`."""
    is_differentiable = needs_gradient(source) and (made.is_floating_point() or made.is_complex())
    return _SameValues.apply(source, [made]) if is_differentiable else made


def refusing_gradient(made: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return _Refused.apply(source, [made]) if needs_gradient(source) else made


def shards_combined(x: torch.Tensor, pieces: Layout, how: str, axis: int, shape: list[int]) -> torch.Tensor:
    """Returns what a stream that reduces gives, in torch's own ops, which autograd can follow."""
    geometry = geometry_in(pieces, x.shape)
    order, count, shard = geometry.order, pieces.grid[axis], geometry.shard_scalars[axis]
    ordered = (
        x.reshape((1,) * (2 - x.ndim) + tuple(x.shape)).permute(order).reshape(geometry.collapsed).movedim(axis, 0)
    )
    if missing := count * shard - len(ordered):
        lowest = -math.inf if x.is_floating_point() else 0 if x.dtype is torch.bool else torch.iinfo(x.dtype).min
        ordered = torch.cat([ordered, ordered.new_full((missing, *ordered.shape[1:]), 0 if how == "sum" else lowest)])
    shards = ordered.unflatten(0, (count, shard))
    combined = (shards.sum(0, dtype=x.dtype) if how == "sum" else shards.amax(0)).movedim(0, axis)
    full = [1] * (2 - len(shape)) + shape
    inverse = sorted(range(len(order)), key=order.__getitem__)
    stored: torch.Tensor = combined.reshape([full[dim] for dim in order])
    return stored.permute(inverse).reshape(shape)
