"""Says how tensors are divided over devices. XLA's partitioner does the rest."""

from torch_ext._frontend.api import Mesh, mark_sharding

__all__ = ["Mesh", "mark_sharding"]
