"""A bar chart of speed ratios, as SVG."""

import math
from collections.abc import Mapping

_ROW, _LEFT, _TOP = 24, 150, 44
_PER_DOUBLING = 80


def speed_chart(title: str, ratios: Mapping[str, float]) -> str:
    """On a logarithmic axis, on which a loss points to the left."""
    lowest = min(math.floor(math.log2(min(ratios.values()))), -1)
    highest = max(math.ceil(math.log2(max(ratios.values()))), 1)

    def x(ratio: float) -> float:
        return _LEFT + (math.log2(ratio) - lowest) * _PER_DOUBLING

    bottom = _TOP + _ROW * len(ratios)
    parts = [f'<text x="8" y="22" font-weight="bold">{title}</text>']
    for tick in (2.0**power for power in range(lowest, highest + 1)):
        parts.append(f'<path d="M{x(tick):.0f} {_TOP - 6}V{bottom}" stroke="{"#444" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{x(tick):.0f}" y="{bottom + 16}" text-anchor="middle">{tick:g}</text>')
    for row, (name, ratio) in enumerate(ratios.items()):
        y, (left, right) = _TOP + row * _ROW, sorted((x(1), x(ratio)))
        colour = "#3572a5" if ratio >= 1 else "#c8553d"
        parts.append(f'<text x="{_LEFT - 8}" y="{y + 13}" text-anchor="end">{name}</text>')
        parts.append(f'<rect x="{left:.0f}" y="{y}" width="{right - left:.0f}" height="17" fill="{colour}"/>')
        parts.append(f'<text x="{right + 5:.0f}" y="{y + 13}">{ratio:.3g}</text>')
    size = f'width="{x(2.0**highest) + 50:.0f}" height="{bottom + 26}"'
    heading = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([heading, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
