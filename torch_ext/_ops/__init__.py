"""ATen ops as short functions over the primitives. Importing a module registers its lowerings."""

from torch_ext._ops import (
    convolution,
    creation,
    elementwise,
    indexing,
    movement,
    nn,
    ordering,
    pooling,
    products,
    random,
    reductions,
    resampling,
    special,
)
from torch_ext._ops.registry import Lowering, lowering_for

__all__ = [
    "Lowering",
    "convolution",
    "creation",
    "elementwise",
    "indexing",
    "lowering_for",
    "movement",
    "nn",
    "ordering",
    "pooling",
    "products",
    "random",
    "reductions",
    "resampling",
    "special",
]
