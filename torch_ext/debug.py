"""Looking inside compiled code."""

from torch_ext._frontend.api import print

__all__ = ["print"]
