"""Packing problems whose capacity is known to fit: a rectangle of time by space, cut into buffers."""

import random
from typing import NamedTuple

from torch_ext.planner import Buffer


class _Rectangle(NamedTuple):
    lower: int
    upper: int
    size: int

    @property
    def area(self) -> int:
        return (self.upper - self.lower) * self.size


def _cut(rng: random.Random, whole: _Rectangle, pinwheels: float) -> list[_Rectangle]:
    lower, upper, size = whole
    if upper - lower > 2 and size > 2 and rng.random() < pinwheels:
        (early, late), (low, high) = (
            sorted(rng.sample(range(lower + 1, upper), 2)),
            sorted(rng.sample(range(1, size), 2)),
        )
        parts = [(lower, late, low), (late, upper, high), (early, upper, size - high), (lower, early, size - low)]
        return [_Rectangle(*part) for part in (*parts, (early, late, high - low))]
    if upper - lower > 1 and (size == 1 or rng.random() < 0.5):
        moment = rng.randrange(lower + 1, upper)
        return [_Rectangle(lower, moment, size), _Rectangle(moment, upper, size)]
    part = rng.randrange(1, size)
    return [_Rectangle(lower, upper, part), _Rectangle(lower, upper, size - part)]


def cut_problem(seed: int) -> tuple[list[Buffer], int]:
    """Returns 60 to 500 buffers, less up to 5% of them, and the capacity."""
    rng = random.Random(seed)
    count, pinwheels = rng.randint(60, 500), rng.choice([0.1, 0.3, 0.6])
    capacity = rng.choice([1 << 10, 1 << 14, 1 << 20])
    parts = [_Rectangle(0, rng.choice([100, 1000, 100_000]), capacity)]
    while len(parts) < count:
        (k,) = rng.choices(range(len(parts)), [part.area - 1 for part in parts])
        parts[k : k + 1] = _cut(rng, parts[k], pinwheels)
    kept = rng.sample(parts, len(parts) - rng.randint(0, len(parts) // 20))
    return [Buffer(str(k), *part) for k, part in enumerate(kept)], capacity
