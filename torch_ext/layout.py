"""Where and how a tensor is stored: convert, view and stream."""

from torch_ext._layout.description import Layout
from torch_ext._layout.inspection import layout_of, raw, transfers
from torch_ext._layout.ops import empty, stream_layout, to_layout, view_layout

__all__ = ["Layout", "empty", "layout_of", "raw", "stream_layout", "to_layout", "transfers", "view_layout"]
