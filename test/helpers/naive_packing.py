"""The planner's oracles. They look at every moment or every offset, and share nothing with it."""

import itertools
from pathlib import Path

import numpy as np
import pytest

SHARED = Path(__file__).parent.parent.parent.parent / "shared" / "planner"
needs_shared_problems = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/planner holds the public problems")


def live_bytes(buffer, time):
    """As (first, past the last), counted from the buffer's offset."""
    if not buffer.lower <= time < buffer.upper:
        return 0, 0
    for lower, upper, *window in buffer.gaps:
        if lower <= time < upper:
            return tuple(window) or (0, 0)
    return 0, buffer.size


def _moments(buffers):
    return {time for buffer in buffers for span in [(buffer.lower,), *buffer.gaps] for time in span[:2]}


def collide(first, first_offset, second, second_offset):
    if first.upper <= second.lower or second.upper <= first.lower:
        return False
    for time in _moments([first, second]):
        (a, b), (c, d) = live_bytes(first, time), live_bytes(second, time)
        if max(first_offset + a, second_offset + c) < min(first_offset + b, second_offset + d):
            return True
    return False


def most_live(buffers):
    windows = ([live_bytes(buffer, time) for buffer in buffers] for time in _moments(buffers))
    return max((sum(b - a for a, b in live) for live in windows), default=0)


def assert_valid(buffers, offsets, height):
    assert list(offsets) == [buffer.id for buffer in buffers]
    assert height == max((offsets[buffer.id] + buffer.size for buffer in buffers), default=0)
    for buffer in buffers:
        offset = offsets[buffer.id]
        assert offset >= 0 and offset % buffer.alignment == 0 and buffer.offset in (None, offset), buffer
    for first, second in itertools.combinations(buffers, 2):
        assert not collide(first, offsets[first.id], second, offsets[second.id]), (first, second)


def assert_valid_without_gaps(buffers, offsets, height):
    """For many buffers: each against all that start during its life."""
    rows = np.array(sorted((b.lower, b.upper, offsets[b.id], offsets[b.id] + b.size) for b in buffers))
    lower, upper, bottom, top = map(np.ascontiguousarray, rows.T)
    assert bottom.min() >= 0 and top.max() == height
    for k, end in enumerate(np.searchsorted(lower, upper)):
        assert not ((bottom[k + 1 : end] < top[k]) & (top[k + 1 : end] > bottom[k])).any()


def can_fit(buffers, capacity):
    """Tries every offset of every buffer."""
    cells = [
        sum(1 << (time * capacity + byte) for time in range(b.lower, b.upper) for byte in range(*live_bytes(b, time)))
        for b in buffers
    ]
    choices = [
        [own << offset for offset in range(0, capacity - b.size + 1, b.alignment) if b.offset in (None, offset)]
        for b, own in zip(buffers, cells, strict=True)
    ]

    def extend(choices):
        if not choices:
            return True
        fewest, *others = sorted(choices, key=len)
        return any(extend([[c for c in other if not c & taken] for other in others]) for taken in fewest)

    return extend(choices)
