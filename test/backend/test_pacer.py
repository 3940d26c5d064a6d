"""The runtime's choice between one thread and all, on a clock that the test moves."""

import random

import pytest

from torch_ext import _C

LAP = 100_000  # nanoseconds


def run_laps(pacer, laps, *, alone, shared, threads=2, noise=0.0):
    """The time that they took, as a multiple of the faster way's."""
    generator, now = random.Random(0), 0
    pacer.start_run(now)
    for _ in range(laps):
        now += round(LAP * (alone if pacer.works_alone else shared))
        now += round(LAP * 5) if generator.random() < noise else 0
        pacer.end_lap(now, threads)
    return now / (laps * LAP * (min(alone, shared) + 5 * noise))


@pytest.mark.parametrize("noise", [0.0, 0.05])
@pytest.mark.parametrize(
    ("alone", "shared", "threads"), [(1, 2, 2), (1, 1.3, 2), (1.3, 1, 2), (2, 1, 2), (8, 1, 8), (1, 4, 8)]
)
def test_it_stays_close_to_the_faster_way(alone, shared, threads, noise):
    assert run_laps(_C.Pacer(), 50_000, alone=alone, shared=shared, threads=threads, noise=noise) < 1.08


def test_it_follows_a_change():
    pacer = _C.Pacer()
    for alone, shared in [(1, 2), (2, 1), (1, 2)]:
        run_laps(pacer, 1000, alone=alone, shared=shared)
        pacer.start_run(0)
        assert pacer.works_alone == (alone < shared)


def test_it_learns_over_short_runs():
    pacer = _C.Pacer()
    ratios = [run_laps(pacer, 20, alone=1, shared=2) for _ in range(100)]
    assert ratios[0] == 2
    assert sum(ratios[50:]) / 50 < 1.05
