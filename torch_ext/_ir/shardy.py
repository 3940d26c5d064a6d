"""Meshes and shardings in Shardy's syntax, which is how the graph holds them."""

import re
from collections.abc import Mapping, Sequence

Axes = str | Sequence[str] | None  # those that divide one dimension, the slowest first


def names_in(axes: Axes) -> tuple[str, ...]:
    return () if axes is None else tuple(axes) if isinstance(axes, tuple | list) else (axes,)  # type: ignore[return-value]


def mesh_text(sizes: Mapping[str, int]) -> str:
    return "[" + ", ".join(f'"{name}"={size}' for name, size in sizes.items()) + "]"


def dimensions_text(spec: Sequence[Axes]) -> str:
    return "[" + ", ".join("{" + ", ".join(f'"{name}"' for name in names_in(axes)) + "}" for axes in spec) + "]"


def axes_in(mesh: str) -> dict[str, int]:
    return {name: int(size) for name, size in re.findall(r'"(\w+)"=(\d+)', mesh)}


def spec_in(dimensions: str) -> list[Axes]:
    return [tuple(re.findall(r"\w+", names)) or None for names in re.findall(r"{(.*?)}", dimensions)]
