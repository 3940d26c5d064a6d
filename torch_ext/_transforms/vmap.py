"""`vmap` in recorded code. torch has checked and flattened its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._autograd.batch import Batch, BatchBackward, Entry, lane_tensor
from torch_ext._base.errors import OperandError
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, iota
from torch_ext._storage.cells import Scope
from torch_ext._storage.history import Edge, with_history
from torch_ext._torch_private import functorch
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.recording import current
from torch_ext._tracing.size_number import formula_in


def _commit_outer_writes(batch: Batch, scope: Scope) -> None:
    recording = current()
    for cell in scope.outer_writes():
        value, is_batched = batch.value_of(scope.after[cell])
        if is_batched and not recording.is_random_key(cell):
            raise OperandError.at(
                "vmap: inplace arithmetic(self, *extra_args) is not possible, as self is the same for all lanes "
                "and what is written to it is not",
                "Use an op that returns a new tensor, or pass the tensor with a dimension for the lanes.",
            )
        # The draws go on after those of the lane that made most.
        recording.scope.write(cell, value.reduce("max") if is_batched else value)
    for base, _, after in scope.histories.values():
        recording.set_history(base, after)
    scope.after = {}


def _flat_out_dims(out_dims: Any, result: Any, name: str) -> list[int | None]:
    if isinstance(result, torch.Tensor) and type(out_dims) is tuple and len(out_dims) == 1:
        return list(out_dims)
    flat = functorch.broadcast_to_leaves(out_dims, private.tree_flatten(result)[1])
    if flat is None:
        raise ValueError(
            f"vmap({name}, ..., out_dims={out_dims}): out_dims is not compatible with the structure of `outputs`"
        )
    return flat


def vmap(
    function: Callable[..., Any],
    name: str,
    in_dims: Sequence[int | None],
    leaves: Sequence[Any],
    structure: private.TreeSpec,
    out_dims: Any,
    randomness: str,
) -> Any:
    recording = current()
    pairs = enumerate(zip(leaves, in_dims, strict=True))
    wholes = {k: leaf.movedim(dim, 0) for k, (leaf, dim) in pairs if dim is not None}
    if any(isinstance(x, DynamicTensor) and any(n.known is None for n in x.sizes) for x in wholes.values()):
        raise functorch.NeedsTorchError("a size of an operand of vmap depends on the loop")
    batch = Batch(symbolic.as_symbolic(formula_in(next(iter(wholes.values())).shape[0])))
    scope, entries, values = Scope(), list[Entry](), list[Array]()
    with batch.recording_lane(scope, values):
        lanes = {k: lane_tensor(batch, whole, entries) for k, whole in wholes.items()}
        with recording.drawing_in_lanes(randomness, batch.lane_of(iota([batch.lanes], 0))):
            result = function(*private.tree_unflatten([lanes.get(k, x) for k, x in enumerate(leaves)], structure))
        outputs, dims = private.tree_leaves(result), _flat_out_dims(out_dims, result, name)
        for output, dim in zip(outputs, dims, strict=True):
            if dim is not None and not isinstance(output, torch.Tensor):
                raise ValueError(f"vmap({name}, ...): `{name}` must only return Tensors, got type {type(output)}")
        written = [k for k, lane in lanes.items() if recording.cell_of(lane) in scope.first_writes]
        tensors = [*(lanes[k] for k in written), *(x for x in outputs if isinstance(x, torch.Tensor))]
        values += map(recording.read, tensors)
        exits, devices = list(map(recording.edge_of, tensors)), [x.device for x in tensors]
    _commit_outer_writes(batch, scope)
    node = BatchBackward(batch, scope, entries, exits)
    positions = iter(range(len(tensors)))

    def stacked(k: int) -> torch.Tensor:
        return with_history(
            recording.new_tensor(batch.stacked(values[k]), device=devices[k]), exits[k] and Edge(node, k)
        )

    def finished(output: Any, dim: int | None) -> Any:
        if not isinstance(output, torch.Tensor):
            return output
        k = next(positions)
        if dim is not None:
            return stacked(k).movedim(0, dim)
        value, is_batched = batch.value_of(values[k])
        if is_batched:
            raise ValueError(f"vmap({name}, ...): `{name}` can not return a BatchedTensor when out_dim is None")
        return with_history(recording.new_tensor(value, device=devices[k]), exits[k])

    for k in written:
        wholes[k].copy_(stacked(next(positions)))
    return private.tree_unflatten(list(map(finished, outputs, dims)), private.tree_flatten(result)[1])
