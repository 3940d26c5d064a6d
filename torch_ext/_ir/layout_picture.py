"""Draws a layout as SVG: the collapsed tensor on the left, and its shards as they are stored on the right."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch_ext import _C
from torch_ext._base.errors import ArgumentError

_COLOURS = ("#8ecae6", "#ffb703", "#90be6d", "#f4978e", "#b8a1e3", "#f9e27d")
_PADDING = "#e9ecef"
_SIDE, _GAP, _MARGIN, _TOP = 300, 10, 20, 62
_MAX_CELLS = 4096


def _box(x: float, y: float, width: float, height: float, fill: str, stroke: str = "none", weight: float = 1) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" '
        f'fill="{fill}" stroke="{stroke}" stroke-width="{weight}"/>'
    )


def _text(x: float, y: float, words: str, anchor: str = "start", size: int = 13) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size}">{words}</text>'


def _sizes(sizes: Sequence[int]) -> str:
    return "&#215;".join(map(str, sizes))


def _cells(counts: Sequence[int]) -> Iterator[tuple[int, tuple[int, ...]]]:
    return enumerate(itertools.product(*map(range, counts)))


def draw(layout: Any, shape: Sequence[int], geometry: _C.layout.Geometry) -> str:
    if len(geometry.collapsed) != 2:
        raise ArgumentError.at(f"A picture has two dimensions, but {list(shape)} collapses to {geometry.collapsed}")
    (rows, columns), shard, grid = geometry.collapsed, geometry.shard_scalars, layout.grid
    tile, tiles = (layout.tile, geometry.shard_tiles) if layout.tile else (shard, [1, 1])
    face = layout.faces or tile
    if geometry.stored_elements > _MAX_CELLS * face[0] * face[1]:
        raise ArgumentError.at(f"A picture has room for {_MAX_CELLS} shards, tiles or faces", "Draw a smaller shape.")
    padded = tiles[0] * tile[0], tiles[1] * tile[1]
    scale = _SIDE / max(grid[0] * padded[0], grid[1] * padded[1])
    right = _SIDE + 2 * _MARGIN
    tiling = f" in {_sizes(tiles)} tiles of {_sizes(tile)}" if layout.tile else ""
    parts = [
        _text(_MARGIN, 24, f"{_sizes(shape) or 'A scalar'} as {_sizes((rows, columns))}, on a grid of {_sizes(grid)}"),
        _text(_MARGIN, 44, "A colour for each core", size=11),
        _text(right, 24, f"Shards of {_sizes(shard)}{tiling}"),
        _text(right, 44, f"Offsets in elements. Grey is padding ({layout.pad})", size=11),
    ]
    for number, (down, across) in _cells(grid):
        height = scale * min(max(rows - down * shard[0], 0), shard[0])
        width = scale * min(max(columns - across * shard[1], 0), shard[1])
        colour = _COLOURS[number % len(_COLOURS)]
        parts.append(
            _box(_MARGIN + scale * across * shard[1], _TOP + scale * down * shard[0], width, height, colour, "#333")
        )
        left, top = right + across * (scale * padded[1] + _GAP), _TOP + down * (scale * padded[0] + _GAP)
        parts += [
            _box(left, top, scale * padded[1], scale * padded[0], _PADDING),
            _box(left, top, width, height, colour),
        ]
        offset = number * padded[0] * padded[1]
        for _, (tile_row, tile_column) in _cells(tiles):
            x, y = left + scale * tile_column * tile[1], top + scale * tile_row * tile[0]
            for _, (face_row, face_column) in _cells([tile[0] // face[0], tile[1] // face[1]]):
                corner = x + scale * face_column * face[1], y + scale * face_row * face[0]
                parts.append(_box(*corner, scale * face[1], scale * face[0], "none", "#777", 0.4))
                if scale * face[0] >= 12 and scale * face[1] >= 6 * len(str(offset)) + 4:
                    parts.append(_text(corner[0] + 3, corner[1] + 11, str(offset), size=10))
                offset += face[0] * face[1]
            parts.append(_box(x, y, scale * tile[1], scale * tile[0], "none", "#333"))
    total_width = right + _SIDE + _GAP * grid[1] + _MARGIN
    total_height = round(_TOP + grid[0] * (scale * padded[0] + _GAP)) + _GAP
    size = f'width="{total_width}" height="{total_height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    return "\n".join([head, _box(0, 0, total_width, total_height, "white"), *parts, "</svg>\n"])
