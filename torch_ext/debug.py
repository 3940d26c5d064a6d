"""Looking inside compiled code."""

from torch_ext._composites.printing import print

__all__ = ["print"]
