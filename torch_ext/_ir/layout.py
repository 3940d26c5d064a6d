"""Layout, the description of how a tensor is stored."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torch_ext import _C
from torch_ext._base.errors import ArgumentError
from torch_ext._ir.dtypes import code_of
from torch_ext._ir.layout_picture import draw

_LARGEST = 2**62


@contextlib.contextmanager
def verified(what: str) -> Iterator[None]:
    """Turns the verifier's refusal into the user's error."""
    try:
        yield
    except _C.RuleError as error:
        raise ArgumentError.at(f"{what} is refused: {error}") from None


def as_int(name: str, value: Any) -> int:
    if isinstance(value, bool | torch.Tensor) or not hasattr(value, "__index__"):
        raise ArgumentError.at(f"{name} takes ints, but received {value!r}")
    if abs(number := operator.index(value)) >= _LARGEST:
        raise ArgumentError.at(f"{number} overflows as a value of {name}")
    return number


def as_ints(name: str, values: Any) -> tuple[int, ...]:
    if not isinstance(values, tuple | list | range):
        raise ArgumentError.at(f"{name} must be a sequence of ints, but is {values!r}")
    return tuple(as_int(name, value) for value in values)


def _as_ranges(ranges: Any) -> tuple[tuple[int, ...], ...]:
    if not isinstance(ranges, tuple | list) or not all(isinstance(x, tuple | list) and len(x) == 2 for x in ranges):
        raise ArgumentError.at(f"collapse must be a sequence of (begin, end) ranges, but is {ranges!r}")
    return tuple(as_ints("collapse", pair) for pair in ranges)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where and how a tensor is stored. `Layout()` is that of a plain tensor: row-major, in "dram".

    A shape of rank below 2 gains leading 1s. Its dimensions are permuted, collapsed, divided over the grid, and each
    shard is divided into tiles. Both divisions round up.

    Args:
        grid: the cores along each dimension of the collapsed shape.
        tile: rows and columns, for the last two dimensions.
        memory: "system", "dram", or "l1", each core's small local memory.
        collapse: half-open ranges of the permuted dimensions, each merged into one. -1 is the last dimension.
        pad: what fills the padding: "undef", "zero", "one", "inf" or "neginf".
        faces: the rows and columns of the row-major blocks that make up a tile.
        permute: the logical dimensions, in the order in which they are stored.
    """

    __module__ = "torch_ext.layout"

    grid: Sequence[int] = (1, 1)
    tile: Sequence[int] | None = None
    memory: str = "dram"
    collapse: Sequence[tuple[int, int]] = ((0, -1),)
    pad: str = "zero"
    faces: Sequence[int] | None = None
    permute: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name, choices in (("memory", _C.layout.MEMORY_NAMES), ("pad", _C.layout.PADDING_NAMES)):
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                raise ArgumentError.at(f"{name} cannot be {value!r}", f"Choose one of {', '.join(map(repr, choices))}.")
        object.__setattr__(self, "collapse", _as_ranges(self.collapse))
        object.__setattr__(self, "grid", as_ints("grid", self.grid))
        for name in ("tile", "faces", "permute"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, as_ints(name, value))
                if not value:
                    raise ArgumentError.at(f"{name} cannot be empty", "Give None to leave it out.")
        with verified("This layout"):
            native(self)

    def shard_shape(self, shape: Sequence[int], tiles: bool = True) -> tuple[int, ...]:
        """Returns what each core holds of a tensor: in tiles, if it has any.

        With `tiles=False` in scalars, before padding.
        """
        geometry = geometry_in(self, shape)
        return tuple(geometry.shard_tiles if tiles else geometry.shard_scalars)

    def to_svg(self, shape: Sequence[int]) -> str:
        """Returns a picture of how a tensor of this shape is stored. It must collapse to two dimensions."""
        return draw(self, as_ints("shape", shape), geometry_in(self, shape))


@functools.lru_cache(maxsize=1024)
def native(layout: Layout) -> _C.layout.Layout:
    memory, pad = _C.layout.MEMORY_NAMES.index(layout.memory), _C.layout.PADDING_NAMES.index(layout.pad)
    return _C.layout.Layout(
        layout.grid, layout.tile or (), memory, layout.collapse, pad, layout.faces or (), layout.permute or ()
    )


def from_native(layout: _C.layout.Layout) -> Layout:
    grid, tile, memory, collapse, pad, faces, permute = layout.fields()
    memory_name, pad_name = _C.layout.MEMORY_NAMES[memory], _C.layout.PADDING_NAMES[pad]
    return Layout(grid, tile or None, memory_name, collapse, pad_name, faces or None, permute or None)


def geometry_in(layout: Layout, shape: Sequence[int]) -> _C.layout.Geometry:
    with verified("This layout"):
        return _C.layout.Geometry(native(layout), as_ints("shape", shape))


def full_type(
    dtype: torch.dtype, shape: Sequence[int], layout: Layout
) -> tuple[int, Sequence[int], _C.layout.Layout | None]:
    return code_of(dtype), tuple(shape), native(layout)
