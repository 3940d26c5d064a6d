"""Padding with a tensor's own elements, and its gradient."""

from collections.abc import Iterator, Sequence

from torch_ext._ir.array import Array, NotLoweredError, iota, replaced, zeros
from torch_ext._ir.views import inverse
from torch_ext._ops.indexing import gather, scatter, to_front
from torch_ext._ops.table import Rules

rules = Rules()


def _sources(x: Array, padding: Sequence[int], rank: int, reflects: bool) -> Iterator[tuple[int, Array]]:
    """Returns each padded dimension, with the position in `x` of each of its elements. Negative padding crops."""
    if len(padding) != 2 * rank or x.ndim not in (rank + 1, rank + 2) or 0 in x.shape[-rank - 1 :]:
        raise NotLoweredError
    for k, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        dim = x.ndim - 1 - k
        last, count = x.shape[dim] - 1, x.shape[dim] + before + after
        if count < 1 or (reflects and max(before, after) > last):
            raise NotLoweredError
        position = iota([count], 0) - before
        yield dim, last - abs(last - abs(position)) if reflects else position.max(0).min(last)


def _register(name: str, rank: int, reflects: bool) -> None:
    @rules.lowers(name)
    def forward(x: Array, padding: Sequence[int]) -> Array:
        for dim, sources in list(_sources(x, padding, rank, reflects)):
            x = gather(x, [dim], [sources]).transpose(inverse(to_front(dim, x.ndim)))
        return x

    @rules.lowers(f"{name}_backward")
    def backward(grad: Array, x: Array, padding: Sequence[int]) -> Array:
        for dim, sources in _sources(x, padding, rank, reflects):
            total = zeros(replaced(grad.shape, dim, x.shape[dim]), grad.dtype)
            grad = scatter(total, [dim], [sources], grad.transpose(to_front(dim, x.ndim)), "add")
        return grad


for _rank in (1, 2, 3):
    _register(f"reflection_pad{_rank}d", _rank, reflects=True)
    _register(f"replication_pad{_rank}d", _rank, reflects=False)
