"""Where and how a tensor is stored: convert, view and stream."""

from torch_ext._frontend.api import Layout, empty, layout_of, raw, stream_layout, to_layout, transfers, view_layout

__all__ = ["Layout", "empty", "layout_of", "raw", "stream_layout", "to_layout", "transfers", "view_layout"]
