"""tx.planner.plan: valid offsets and honest statuses."""

import _thread
import dataclasses
import itertools
import os
import random
import threading

import numpy as np
import pytest
from naive_packing import (
    SHARED,
    assert_valid,
    assert_valid_without_gaps,
    can_fit,
    collide,
    most_live,
    needs_shared_problems,
)

import torch_ext as tx
from benchmarks.cut_problems import cut_problem
from benchmarks.packing_suite import mirrored, shuffled
from torch_ext._planner.packing import search
from torch_ext.planner import Buffer, plan, read_csv

PROBLEMS = int(os.environ.get("TORCH_EXT_TEST_PROGRAMS", "400"))
FOREVER = float("inf")


def numbered(*rows):
    return [Buffer(k, *row) for k, row in enumerate(rows)]


def solved(buffers, *arguments, **keywords):
    result = plan(buffers, *arguments, **keywords)
    assert_valid(buffers, result.offsets, result.height)
    assert result.lower_bound == most_live(buffers)
    return result


def small_problem(rng, features):
    """Every moment is filled to the same load, so that the bound is hard to reach."""
    buffers, load = [], rng.randint(4, 8)
    for time in range(rng.randint(3, 7)):
        while len(buffers) < 11 and (room := load - sum(b.size for b in buffers if b.upper > time)) > 0:
            buffer = Buffer(len(buffers), time, time + rng.randint(1, 4), rng.randint(min(2, room), min(5, room)))
            buffers.append(with_features(rng, buffer, features, buffers))
    return buffers


def with_features(rng, buffer, features, earlier):
    if "alignments" in features and rng.random() < 0.4:
        buffer = dataclasses.replace(buffer, alignment=rng.choice([2, 3, 4]))
    if "gaps" in features:
        gaps = []
        for time in range(buffer.lower, buffer.upper):
            window = sorted(rng.sample(range(buffer.size + 1), 2)) if "windows" in features else ()
            gaps += [(time, time + 1, *window)] * (rng.random() < (0.6 if window else 0.2))
        buffer = dataclasses.replace(buffer, gaps=gaps)
    if "pins" in features and rng.random() < 0.25:
        offset = buffer.alignment * rng.randint(0, 3)
        if not any(other.offset is not None and collide(buffer, offset, other, other.offset) for other in earlier):
            buffer = dataclasses.replace(buffer, offset=offset)
    return buffer


def cut_rectangle(rng, count, side=1000):
    """Cuts a square into pieces, so that a plan with no waste is known to exist."""
    pieces = [(0, side, side)]
    while len(pieces) < count:
        lower, upper, size = pieces.pop(rng.choices(range(len(pieces)), [(u - lo) * s for lo, u, s in pieces])[0])
        if rng.random() < 0.5 and upper - lower > 1:
            cut = rng.randrange(lower + 1, upper)
            pieces += [(lower, cut, size), (cut, upper, size)]
        else:
            cut = rng.randint(1, size)
            pieces += [(lower, upper, part) for part in (cut, size - cut) if part]
    return numbered(*pieces)


def endless_problem():
    """Each buffer wastes a byte, which no bound of the search can see."""
    return [Buffer(k, 0, 1, 2 * k + 1, alignment=2) for k in range(40)]


@pytest.mark.parametrize(
    "features",
    ["", "alignments", "pins", "gaps", "gaps windows", "alignments pins gaps", "alignments pins gaps windows"],
)
def test_statuses_agree_with_brute_force(features):
    rng, searched = random.Random(features), 0
    for _ in range(PROBLEMS):
        buffers = small_problem(rng, features.split())
        best = solved(buffers, time_limit=FOREVER)
        assert best.status == "optimal"
        assert best.height == best.lower_bound or not can_fit(buffers, best.height - 1), buffers
        assert solved(buffers, best.height, FOREVER).status in ("optimal", "fits")
        if best.height > 0:
            assert solved(buffers, best.height - 1, FOREVER).status == "infeasible"
        searched += plan(buffers, time_limit=0).height > best.height
    assert searched > 0


def test_the_bound_is_not_always_reachable():
    buffers = numbered(
        (0, 1, 4), (0, 3, 1), (0, 4, 1), (1, 2, 3), (1, 5, 1), (2, 3, 1), (2, 4, 2), (3, 5, 2), (4, 5, 3)
    )
    assert not can_fit(buffers, 6)
    result = solved(buffers)
    assert (result.status, result.height, result.lower_bound) == ("optimal", 7, 6)
    assert solved(buffers, 6).status == "infeasible"


def test_windows_interlock():
    first = Buffer("a", 0, 2, 4, gaps=[(0, 1, 0, 2), (1, 2, 2, 4)])
    second = Buffer("b", 0, 2, 4, gaps=[(0, 1, 2, 4), (1, 2, (0, 2))])
    assert solved([first, second]).offsets == {"a": 0, "b": 0}


def test_a_gap_is_used_by_another_buffer():
    assert solved([Buffer("a", 0, 9, 8, gaps=[(3, 6)]), Buffer("b", 3, 6, 8)]).height == 8


def test_the_room_beneath_a_pin_is_used():
    assert solved([Buffer("pinned", 0, 4, 8, offset=8), Buffer("free", 0, 4, 8)]).offsets == {"pinned": 8, "free": 0}


def test_buffers_that_are_never_live():
    assert (plan([]).height, plan([]).status, plan([], 0).offsets) == (0, "optimal", {})
    result = solved(numbered((0, 4, 0), (2, 2, 16), (0, 4, 8)))
    assert (result.height, result.lower_bound, result.status) == (16, 8, "optimal")


def test_a_roomy_capacity_ends_the_search():
    result = solved(endless_problem(), 10**6, FOREVER)
    assert result.status == "fits" and result.height > result.lower_bound


def test_a_capacity_below_the_bound_needs_no_search():
    assert solved(endless_problem(), 1599, FOREVER).status == "infeasible"


@pytest.mark.parametrize("capacity", [None, 1610])
@pytest.mark.parametrize("time_limit", [0, 0.02])
def test_a_timeout_still_gives_a_valid_plan(capacity, time_limit):
    assert solved(endless_problem(), capacity, time_limit).status == "timeout"


def test_there_is_a_default_time_limit(monkeypatch):
    monkeypatch.setattr("torch_ext._planner.packing.SECONDS_TO_MINIMISE", 0.01)
    monkeypatch.setattr("torch_ext._planner.packing.SECONDS_TO_FIT", 0.01)
    assert plan(endless_problem()).status == plan(endless_problem(), 1610).status == "timeout"


def test_another_thread_can_run_and_interrupt_a_search():
    is_searching = threading.Event()
    thread = threading.Thread(target=lambda: is_searching.wait() and _thread.interrupt_main())
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        search(endless_problem(), None, FOREVER, lambda height, bound: is_searching.set())
    thread.join()


def test_the_same_steps_give_the_same_plan():
    rng = random.Random(0)
    buffers = [Buffer(k, t := rng.randrange(100), t + rng.randint(1, 40), rng.randint(1, 999)) for k in range(300)]
    first, second = (search(buffers, None, FOREVER, steps=20_000_000) for _ in range(2))
    assert first == second
    assert first.height < plan(buffers, time_limit=0).height


@pytest.mark.parametrize("seed", range(5))
def test_a_cut_square_is_put_together_again(seed):
    buffers = cut_rectangle(random.Random(seed), 100)
    result = search(buffers, 1000, FOREVER, steps=10**9)
    assert_valid(buffers, result.offsets, 1000)


@pytest.mark.parametrize("seed", range(5))
def test_a_cut_square_is_put_together_around_pins(seed):
    buffers = cut_rectangle(random.Random(seed), 60)
    known = search(buffers, 1000, FOREVER, steps=10**9).offsets
    # Upside down, so that the pins are not where the search would put them anyway.
    buffers[::8] = [dataclasses.replace(b, offset=1000 - known[b.id] - b.size) for b in buffers[::8]]
    assert_valid(buffers, search(buffers, 1000, FOREVER, steps=10**9).offsets, 1000)


def test_many_buffers_that_are_all_live_together():
    buffers = [Buffer(k, k, 40_000 - k, 1 + k % 97) for k in range(20_000)]
    result = plan(buffers)
    assert_valid_without_gaps(buffers, result.offsets, sum(buffer.size for buffer in buffers))


def test_sizes_and_times_have_64_bits():
    big = 2**62 + 1
    result = solved(numbered((-(2**63) + 1, 0, big), (0, 2**63 - 1, big), (-5, 5, 2**61)))
    assert (result.height, result.status) == (big + 2**61, "optimal")


@pytest.mark.parametrize(
    "buffers",
    [
        numbered((0, 1, 2**62), (0, 1, 2**62)),
        numbered(*[(0, 1, 2**63 - 2)] * 5, (0, 1, 1)),
        numbered(*[(0, 1, 1, 2**62)] * 3),
        numbered((0, 1, 2**62 + 1), (0, 1, 1, 1, 2**62)),
        [Buffer(k, 0, 2, 3, 2**62, gaps=[(0, 1, 1, 2)]) for k in range(3)],
    ],
)
def test_overflow_is_an_error(buffers):
    with pytest.raises(tx.Error, match="overflow 64 bits"):
        plan(buffers)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"upper": -1}, r"Buffer 'a': upper ends the lifetime \[0, -1\) before it starts \(test_packing.py:\d+\)"),
        ({"size": -1}, "size must be at least 0, but is -1"),
        ({"size": 1.5}, "size must be an int, but is 1.5"),
        ({"size": True}, "size must be an int"),
        ({"size": 2**63}, "size does not fit 64 bits"),
        ({"alignment": 0}, "alignment must be at least 1"),
        ({"offset": -4}, "offset must be at least 0"),
        ({"offset": 6, "alignment": 4}, "offset must be a multiple of the alignment 4"),
        ({"offset": 2**63 - 4}, "offset plus size does not fit"),
        ({"id": []}, "id must be hashable"),
        ({"gaps": 3}, "gaps must be a sequence"),
        ({"gaps": (1, 2)}, "gaps must hold"),
        ({"gaps": [(5, 11)]}, "no part of the lifetime"),
        ({"gaps": [(1, 4), (3, 5)]}, "which overlap"),
        ({"gaps": [(1, 4, 2, 9)]}, r"the bytes \[2, 9\)"),
    ],
)
def test_a_bad_buffer_is_refused(fields, message):
    with pytest.raises(tx.Error, match=message):
        Buffer(**{"id": "a", "lower": 0, "upper": 10, "size": 8} | fields)


def test_numpy_ints_are_taken():
    assert plan([Buffer("a", *np.array([0, 2, 8]))], np.int64(8), np.float32(1)).height == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.csv"], "read_csv reads a file"),
        ([[(0, 1, 2)]], "received a tuple"),
        ([[], -1], "capacity must be at least 0"),
        ([[], 1.5], "capacity must be an int"),
        ([[], None, float("nan")], "time_limit must be 0 or more seconds"),
        ([[], None, "1"], "time_limit must be"),
        ([[Buffer("a", 0, 1, 1)] * 2], "Two buffers have the id 'a'"),
        ([[Buffer("a", 0, 2, 8, offset=0), Buffer("b", 1, 3, 8, offset=4)]], "'a' and 'b' are pinned at 0 and 4"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(tx.Error, match=message):
        plan(*arguments)


@needs_shared_problems
@pytest.mark.parametrize(("name", "is_mirrored"), list(itertools.product("ABCDEFGHIJK", [False, True])))
def test_minimalloc_problems_fit(name, is_mirrored):
    buffers = read_csv(SHARED / "minimalloc" / f"{name}.1048576.csv")
    buffers = shuffled(mirrored(buffers)) if is_mirrored else buffers
    result = search(buffers, 2**20, FOREVER, steps=3 * 10**9)
    assert result.status in ("optimal", "fits") and result.height <= 2**20
    assert_valid_without_gaps(buffers, result.offsets, result.height)


@needs_shared_problems
@pytest.mark.parametrize(("name", "bound"), [("G", 3_030_937_746), ("S", 1_498_635_932), ("Y", 497_261_190_115)])
def test_large_traces_come_within_a_percent(name, bound):
    buffers = read_csv(SHARED / "idealloc" / f"iopddl_{name}_1.csv")
    result = search(buffers, None, FOREVER, steps=2 * 10**8)
    assert result.lower_bound == bound and result.height <= 1.01 * bound
    assert_valid_without_gaps(buffers, result.offsets, result.height)


def test_cut_rectangles_fit_their_capacity():
    statuses = [plan(*cut_problem(seed), time_limit=60).status for seed in (5, 6, 10, 11, 12, 17)]
    assert set(statuses) <= {"fits", "optimal"}
