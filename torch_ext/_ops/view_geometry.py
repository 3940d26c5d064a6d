"""The geometry of views whose sizes are symbolic, which torch's meta kernels do not take.

Each rule has the op's own arguments, which torch has already accepted for the sizes of this call.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch_ext._ir.array import Shape, replaced
from torch_ext._ir.strides import Geometry
from torch_ext._ir.symbolic import larger, smaller

_Function = TypeVar("_Function", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


def _rule(*names: str) -> Callable[[_Function], _Function]:
    return lambda function: RULES.update(dict.fromkeys(names, function)) or function


def _keeping(x: Geometry, dims: Sequence[int]) -> Geometry:
    return Geometry(tuple(x.sizes[dim] for dim in dims), tuple(x.strides[dim] for dim in dims), x.offset)


def _without(x: Geometry, dropped: Sequence[int]) -> Geometry:
    return _keeping(x, [dim for dim in range(len(x.sizes)) if dim not in dropped])


def _with_last(x: Geometry, size: int, stride: int) -> Geometry:
    return Geometry((*x.sizes, size), (*x.strides, stride), x.offset)


def _part(x: Geometry, dim: int, start: int, size: int, step: int = 1) -> Geometry:
    stride = x.strides[dim]
    return Geometry(replaced(x.sizes, dim, size), replaced(x.strides, dim, stride * step), x.offset + start * stride)


@_rule("alias", "detach", "lift_fresh")
def _same(x: Geometry) -> Geometry:
    return x


@_rule("as_strided", "_reshape_alias")
def _as_strided(x: Geometry, size: Shape, stride: Shape, storage_offset: int | None = None) -> Geometry:
    return Geometry(size, stride, x.offset if storage_offset is None else storage_offset)


@_rule("permute")
def _permute(x: Geometry, dims: Sequence[int]) -> Geometry:
    return _keeping(x, dims)


@_rule("transpose", "t")
def _transpose(x: Geometry, dim0: int = 0, dim1: int = -1) -> Geometry:
    dims = list(range(len(x.sizes)))
    if dims:
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return _keeping(x, dims)


@_rule("squeeze")
def _squeeze(x: Geometry, dim: int | Sequence[int] | None = None) -> Geometry:
    rank = len(x.sizes)
    dims = range(rank) if dim is None or not rank else [dim] if isinstance(dim, int) else dim
    return _without(x, [k % rank for k in dims if x.sizes[k] == 1])


@_rule("unsqueeze")
def _unsqueeze(x: Geometry, dim: int) -> Geometry:
    dim %= len(x.sizes) + 1
    stride = x.sizes[dim] * x.strides[dim] if dim < len(x.sizes) else 1
    return Geometry((*x.sizes[:dim], 1, *x.sizes[dim:]), (*x.strides[:dim], stride, *x.strides[dim:]), x.offset)


@_rule("expand")
def _expand(x: Geometry, size: Shape, *, implicit: bool = False) -> Geometry:
    while len(x.sizes) < len(size):
        x = _unsqueeze(x, 0)
    triples = list(zip(x.sizes, x.strides, size, strict=True))
    pairs = [(n, 0) if own == 1 and n != 1 and n >= 0 else (own, stride) for own, stride, n in triples]
    _require(all(n < 0 or n == kept for n, (kept, _) in zip(size, pairs, strict=True)))
    return Geometry(tuple(n for n, _ in pairs), tuple(stride for _, stride in pairs), x.offset)


@_rule("select")
def _select(x: Geometry, dim: int, index: int) -> Geometry:
    dim %= len(x.sizes)
    index = index if index >= 0 else index + x.sizes[dim]
    _require(0 <= index < x.sizes[dim])
    return _without(_part(x, dim, index, 1), [dim])


@_rule("slice")
def _slice(x: Geometry, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Geometry:
    dim %= len(x.sizes)
    size = x.sizes[dim]

    def clamped(bound: int) -> int:
        return min(bound, size) if bound >= 0 else max(bound + size, 0)

    first, last = 0 if start is None else clamped(start), size if end is None else clamped(end)
    step = int(step)
    return _part(x, dim, first, (max(last - first, 0) + step - 1) // step, step)


@_rule("split_with_sizes", "unsafe_split_with_sizes")
def _split_with_sizes(x: Geometry, split_sizes: Shape, dim: int = 0) -> list[Geometry]:
    dim %= len(x.sizes)
    _require(sum(split_sizes) == x.sizes[dim])
    return [_part(x, dim, sum(split_sizes[:k]), size) for k, size in enumerate(split_sizes)]


@_rule("split", "unsafe_split")
def _split(x: Geometry, split_size: int, dim: int = 0) -> list[Geometry]:
    sizes, left = [], x.sizes[dim]
    while left > split_size:
        sizes.append(split_size)
        left -= split_size
    return _split_with_sizes(x, (*sizes, left), dim)


@_rule("unbind")
def _unbind(x: Geometry, dim: int = 0) -> list[Geometry]:
    return [_select(x, dim, k) for k in range(x.sizes[dim])]


@_rule("diagonal")
def _diagonal(x: Geometry, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Geometry:
    dim1, dim2 = dim1 % len(x.sizes), dim2 % len(x.sizes)
    skipped = max(-offset, 0), max(offset, 0)
    size = larger(smaller(x.sizes[dim1] - skipped[0], x.sizes[dim2] - skipped[1]), 0)
    start = x.offset + (skipped[0] * x.strides[dim1] + skipped[1] * x.strides[dim2] if size else 0)
    return _with_last(_without(x, [dim1, dim2]), size, x.strides[dim1] + x.strides[dim2])._replace(offset=start)


@_rule("unfold")
def _unfold(x: Geometry, dimension: int, size: int, step: int) -> Geometry:
    if not x.sizes:
        return _with_last(x, size, 1)
    dim = dimension % len(x.sizes)
    _require(size <= x.sizes[dim])
    return _with_last(_part(x, dim, 0, (x.sizes[dim] - size) // step + 1, step), size, x.strides[dim])


@_rule("view_as_real")
def _as_real(x: Geometry) -> Geometry:
    return Geometry((*x.sizes, 2), (*(2 * stride for stride in x.strides), 1), 2 * x.offset)


@_rule("view_as_complex")
def _as_complex(x: Geometry) -> Geometry:
    _require((x.sizes[-1], x.strides[-1]) == (2, 1) and all(n % 2 == 0 for n in (*x.strides[:-1], x.offset)))
    return Geometry(x.sizes[:-1], tuple(stride // 2 for stride in x.strides[:-1]), x.offset // 2)


@_rule("view", "_unsafe_view")
def _view(x: Geometry, size: Shape) -> Geometry:
    count, given = math.prod(x.sizes), math.prod(n for n in size if n >= 0)
    size = tuple(count // given if n < 0 else n for n in size)
    _require(math.prod(size) == count)
    # Each run of dimensions without gaps is divided anew, from the innermost out.
    strides, left, run = [], list(size), 1
    step = x.strides[-1] if x.sizes else 1
    for dim in reversed(range(len(x.sizes))):
        run *= x.sizes[dim]
        if dim and (x.sizes[dim - 1] == 1 or x.strides[dim - 1] == run * step):
            continue
        taken = 1
        while left and (not dim or left[-1] == 1 or taken < run):
            strides.append(taken * step)
            taken *= left.pop()
        _require(taken == run)
        step, run = x.strides[dim - 1], 1
    return Geometry(size, (*[1] * len(left), *reversed(strides)), x.offset)


def _require(holds: bool) -> None:
    """The test holds in this call, and has left its guards."""
    assert holds
