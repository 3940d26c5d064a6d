"""The public names that need the op table. The public modules take them from here."""

from torch_ext._device.api import device, scalar, sync
from torch_ext._frontend.compile import compile
from torch_ext._frontend.control_flow import cond, fori_loop, scan, while_loop
from torch_ext._frontend.explain import explain
from torch_ext._frontend.lowering_context import LoweringContext, lower
from torch_ext._frontend.scan_layers import scan_layers
from torch_ext._ir.layout import Layout
from torch_ext._layout.inspection import layout_of, raw, transfers
from torch_ext._layout.ops import empty, stream_layout, to_layout, view_layout
from torch_ext._library.api import composite
from torch_ext._library.printing import print
from torch_ext._library.registry import register_lowering
from torch_ext._sharding import Mesh, mark_sharding

__all__ = [
    "Layout",
    "LoweringContext",
    "Mesh",
    "compile",
    "composite",
    "cond",
    "device",
    "empty",
    "explain",
    "fori_loop",
    "layout_of",
    "lower",
    "mark_sharding",
    "print",
    "raw",
    "register_lowering",
    "scalar",
    "scan",
    "scan_layers",
    "stream_layout",
    "sync",
    "to_layout",
    "transfers",
    "view_layout",
    "while_loop",
]
