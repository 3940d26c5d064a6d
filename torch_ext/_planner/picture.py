"""Draws a plan as SVG, with time across and offset up."""

import html
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from torch_ext._planner.buffer import Buffer, live_stretches
from torch_ext._planner.packing import Plan

_WIDTH, _HEIGHT = 1200, 720
_RIGHT, _TOP, _BOTTOM = _WIDTH - 30, 50, _HEIGHT - 50
_FONT_SIZE, _LETTER_WIDTH = 11, 6.7
_COLOURS = ("#8ecae6", "#ffd08a", "#a7d7a9", "#f4acb7", "#cdb4db", "#e9e18b", "#9ad1cb", "#d6bfa3")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class _Axes(NamedTuple):
    left: float
    start: int
    end: int
    top: int

    def x(self, time: int) -> float:
        return self.left + (time - self.start) / (self.end - self.start) * (_RIGHT - self.left)

    def y(self, offset: int) -> float:
        return _BOTTOM - offset / self.top * (_BOTTOM - _TOP)


def _plain(name: Hashable) -> str:
    return html.escape(_NOT_IN_XML.sub("\ufffd", str(name)))


def _text(x: float, y: float, content: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{content}</text>'


def _ticks(low: int, high: int, most: int) -> range:
    steps = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    step = next(step for step in steps if step * most >= high - low)
    return range(-(-low // step) * step, high + 1, step)


def _frame(axes: _Axes) -> Iterator[str]:
    yield f'<path d="M{axes.left:.1f} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="black"/>'
    for time in _ticks(axes.start, axes.end, 6):
        yield f'<path d="M{axes.x(time):.1f} {_BOTTOM}v4" stroke="black"/>'
        yield _text(axes.x(time), _BOTTOM + 17, f"{time:,}")
    for offset in _ticks(0, axes.top, 10):
        yield f'<path d="M{axes.left:.1f} {axes.y(offset):.1f}h-4" stroke="black"/>'
        yield _text(axes.left - 7, axes.y(offset) + 4, f"{offset:,}", "end")
    yield _text((axes.left + _RIGHT) / 2, _HEIGHT - 12, "time")
    yield _text(axes.left - 7, _TOP - 14, "offset", "end")


def _shapes(buffer: Buffer, offset: int, colour: str, axes: _Axes) -> Iterator[str]:
    name = _plain(buffer.id)
    tip = f"{name}: {buffer.size:,} bytes at {offset:,}, live over [{buffer.lower}, {buffer.upper})"
    for lower, upper, bottom, top in live_stretches(buffer):
        x, y = axes.x(lower), axes.y(offset + top)
        width, height = axes.x(upper) - x, axes.y(offset + bottom) - y
        # An outline would hide a thin buffer.
        outline = ' stroke="#444" stroke-width="0.4"' if min(width, height) > 2 else ""
        place = f'x="{x:.3f}" y="{y:.3f}" width="{width:.3f}" height="{height:.3f}"'
        yield f'<rect {place} fill="{colour}"{outline}><title>{tip}</title></rect>'
        if height > _FONT_SIZE and width > _LETTER_WIDTH * len(str(buffer.id)) + 2:
            yield _text(x + width / 2, y + height / 2 + 4, name)


def svg_text(buffers: Sequence[Buffer], plan: Plan, capacity: int | None = None) -> str:
    """Draws the plan. A buffer shows its id where there is room, and always as a tooltip."""
    start = min((buffer.lower for buffer in buffers), default=0)
    end = max([start + 1, *(buffer.upper for buffer in buffers)])
    caption = f"{len(buffers):,} buffers in {plan.height:,} bytes. Lower bound (blue): {plan.lower_bound:,}."
    levels = [(plan.lower_bound, "#1d4ed8")]
    if capacity is not None:
        caption += f" Capacity (red): {capacity:,}."
        levels.append((capacity, "#dc2626"))
    # A capacity far above the plan is left out, so that it does not flatten the picture.
    levels = [(level, colour) for level, colour in levels if level <= 2 * plan.height]
    top = max(1, plan.height, *(level for level, _ in levels))
    axes = _Axes(20 + _LETTER_WIDTH * max(6, len(f"{top:,}")), start, end, top)

    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="monospace" '
        f'font-size="{_FONT_SIZE}">',
        f'<path d="M0 0H{_WIDTH}V{_HEIGHT}H0z" fill="white"/>',
        _text(_WIDTH / 2, 24, caption),
    ]
    for k, buffer in enumerate(buffers):
        lines += _shapes(buffer, plan.offsets[buffer.id], _COLOURS[k % len(_COLOURS)], axes)
    for level, colour in levels:
        lines.append(
            f'<path d="M{axes.left:.1f} {axes.y(level):.1f}H{_RIGHT}" stroke="{colour}" stroke-dasharray="6"/>'
        )
    return "\n".join([*lines, *_frame(axes), "</svg>", ""])
