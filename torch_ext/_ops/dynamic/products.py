"""`matmul` where a size varies."""

import math

import torch
from torch import Tensor

from torch_ext._tracing.dynamic_tensor import DynamicTensor, sizes_of


def folding_moves_padding(left: object, right: object) -> bool:
    """Returns whether torch would merge the left operand's leading dimensions, which moves its padding."""
    is_by_matrix = isinstance(left, DynamicTensor) and isinstance(right, Tensor) and right.ndim <= 2
    return is_by_matrix and any(size.known is None for size in left.sizes[1:-1])  # type: ignore[attr-defined]


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if folding_moves_padding(left, right):
        matrix = right if right.ndim == 2 else right[:, None]
        product = matmul(left, matrix.expand(*left.shape[:-2], -1, -1))
        return product if right.ndim == 2 else product.squeeze(-1)
    if min(left.ndim, right.ndim) < 3 or not any(isinstance(x, DynamicTensor) for x in (left, right)):
        return left @ right
    batches = [[size.known for size in sizes_of(x)[:-2]] for x in (left, right)]
    if None in (*batches[0], *batches[1]):
        return left @ right
    # torch 2.11 would ask for all the sizes as ints.
    batch = torch.broadcast_shapes(*batches)
    stacks = [x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (left, right)]
    return torch.bmm(*stacks).view(*batch, left.shape[-2], right.shape[-1])
