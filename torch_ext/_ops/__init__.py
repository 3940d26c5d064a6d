"""ATen ops as short functions over the primitives. Importing a module registers its lowerings."""

from torch_ext._ops import (
    creation,
    elementwise,
    indexing,
    movement,
    nn,
    ordering,
    products,
    random,
    reductions,
    special,
)
from torch_ext._ops.registry import Lowering, lowering_for

__all__ = [
    "Lowering",
    "creation",
    "elementwise",
    "indexing",
    "lowering_for",
    "movement",
    "nn",
    "ordering",
    "products",
    "random",
    "reductions",
    "special",
]
