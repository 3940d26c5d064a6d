"""The rules for ops that read and write tensors whose sizes vary at positions that are data."""

from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._ir.array import Array, NotLoweredError, concat, ignoring_padding, replaced, zeros
from torch_ext._ir.dtypes import MASK_DTYPES
from torch_ext._ops.dynamic.compute import ONE, Call, elementwise, lengths_of, store
from torch_ext._ops.indexing import gather
from torch_ext._ops.promotion import wrap_dim
from torch_ext._ops.table import Rules
from torch_ext._tracing.dynamic_tensor import masked, read, same_size, sizes_of
from torch_ext._tracing.extent import Extent
from torch_ext._tracing.recording import current
from torch_ext._tracing.slices import checked_position

rules = Rules()

aten = torch.ops.aten


def _positions(index: torch.Tensor, size: Extent, dim: int, *, wraps: bool, padding: int = 0) -> Array:
    """Returns the positions, checked against the true size."""
    if index.dtype in MASK_DTYPES or index.dtype.is_floating_point:
        raise NotLoweredError
    positions, sizes = read(index), sizes_of(index)
    if positions.size:
        with ignoring_padding(positions.shape, lengths_of(sizes)):
            positions = checked_position(positions, size, dim, wraps=wraps)
    return masked(positions, sizes, padding)


@rules.field("dynamic_rule", "embedding", "index_select", "index")
def _take_rows(call: Call) -> Any:
    source = "weight" if call.name == "embedding" else "self"
    index, dim = call.named["index" if call.name == "index_select" else "indices"], call.named.get("dim", 0)
    if call.name == "index":
        given = [(k, part) for k, part in enumerate(index) if part is not None]
        if len(given) != 1:
            raise NotLoweredError
        ((dim, index),) = given
    sizes = sizes_of(call.named[source])
    dim = wrap_dim(dim, len(sizes))
    positions = _positions(index, sizes[dim], dim, wraps=call.name == "index")
    if call.name == "index_select":
        positions = positions.reshape([positions.size])
    # Not the op's own lowering, which would check the padding too, and so take the time of the bound.
    rows, rank = gather(read(call.named[source]), [dim], [positions]), positions.ndim
    rows = rows.transpose([*range(rank, rank + dim), *range(rank), *range(rank + dim, rows.ndim)])
    taken = sizes_of(index) or ((ONE,) if call.name == "index_select" else ())
    return call.result(rows, sizes[:dim] + taken + sizes[dim + 1 :])


@rules.field("dynamic_rule", "gather")
def _gather(call: Call) -> Any:
    x, index = call.named["self"], call.named["index"]
    sizes, dim = sizes_of(x), wrap_dim(call.named["dim"], x.ndim)
    if x.ndim != index.ndim:
        raise NotLoweredError
    for k, (size, count) in enumerate(zip(sizes, sizes_of(index), strict=True)):
        if k != dim and (count.bound > size.bound or not count.compare("le", size).assume(True)):
            raise NotLoweredError
    return call.result(call.run(self=read(x), index=_positions(index, sizes[dim], dim, wraps=False)), sizes_of(index))


def _written(call: Call, dim: int, **changed: Any) -> Any:
    """Records the op on a tensor with one more position along `dim`, to which the padding of the index points."""
    target = call.named["self"]
    value = read(target)
    longer = current().new_tensor(
        concat([value, zeros(replaced(value.shape, dim, 1), value.dtype)], dim), device=call.device
    )
    result = current().read(call.run(self=longer, **changed)).narrow(dim, 0, value.shape[dim])
    if not private.schema_of(call.op).written:
        return call.result(result, sizes_of(target))
    store(target, result)
    return target


@rules.field("dynamic_rule", "scatter", "scatter_add", dynamic_rule_writes=True)
def _scatter(call: Call) -> Any:
    index, source, sizes = call.named["index"], call.named.get("src"), sizes_of(call.named["self"])
    dim, counts = wrap_dim(call.named["dim"], len(sizes)), sizes_of(index)
    fits = len(counts) == len(sizes) and all(k == dim or count == sizes[k] for k, count in enumerate(counts))
    if not fits or "out" in call.named or (source is not None and sizes_of(source) != counts):
        raise NotLoweredError
    positions = _positions(index, sizes[dim], dim, wraps=False, padding=sizes[dim].bound)
    return _written(call, dim, index=positions, **({} if source is None else {"src": read(source)}))


@rules.field("dynamic_rule", "index_put", "_index_put_impl", dynamic_rule_writes=True)
def _put(call: Call) -> Any:
    x, values, sizes = call.named["self"], call.named["values"], sizes_of(call.named["self"])
    given = [(dim, index) for dim, index in enumerate(call.named["indices"]) if index is not None]
    if len(given) != 1:
        raise NotLoweredError
    ((dim, index),) = given
    if index.dtype is torch.bool and index.ndim == x.ndim and not (values.ndim or call.named.get("accumulate")):
        op = aten.masked_fill_.Tensor if private.schema_of(call.op).written else aten.masked_fill.Tensor
        return elementwise(
            call._replace(op=op, named={"self": x, "mask": index, "value": values}, keywords=frozenset())
        )
    positions = _positions(index, sizes[dim], dim, wraps=True, padding=sizes[dim].bound)
    part, own = sizes[:dim] + sizes_of(index) + sizes[dim + 1 :], sizes_of(values)
    pairs = list(zip(reversed(own), reversed(part), strict=False))
    if len(own) > len(part) or any(
        size != 1 and same_size(size, wanted, call.name).bound != max(size.bound, wanted.bound)
        for size, wanted in pairs
    ):
        raise NotLoweredError
    return _written(call, dim, indices=[None] * dim + [positions], values=read(values))


@rules.field("dynamic_rule", "embedding_dense_backward")
def _embedding_backward(call: Call) -> Any:
    gradient, indices = call.named["grad_output"], call.named["indices"]
    sizes = sizes_of(gradient)
    if call.named["scale_grad_by_freq"] or sizes[:-1] != sizes_of(indices):
        raise NotLoweredError
    return call.run(grad_output=masked(read(gradient), sizes, 0), indices=masked(read(indices), sizes[:-1], 0))


@rules.field("dynamic_rule", "index_add", dynamic_rule_writes=True)
def _add_rows(call: Call) -> Any:
    index, source, sizes = call.named["index"], call.named["source"], sizes_of(call.named["self"])
    dim = wrap_dim(call.named["dim"], len(sizes))
    if "out" in call.named or sizes_of(source) != sizes[:dim] + (sizes_of(index) or (ONE,)) + sizes[dim + 1 :]:
        raise NotLoweredError
    positions = _positions(index, sizes[dim], dim, wraps=False, padding=sizes[dim].bound)
    return _written(call, dim, index=positions, source=read(source))
