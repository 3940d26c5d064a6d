"""The offset search on a folder of problems in MiniMalloc's format."""

import dataclasses
import random
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.cut_problems import cut_problem
from benchmarks.timing import print_table
from torch_ext.planner import Buffer, plan, read_csv

Buffers = Sequence[Buffer]


def mirrored(buffers: Buffers) -> Buffers:
    """With time running backwards."""
    end = max((buffer.upper for buffer in buffers), default=0)

    def mirror(buffer: Buffer) -> Buffer:
        gaps = tuple((end - upper, end - lower, *window) for lower, upper, *window in buffer.gaps)
        return dataclasses.replace(buffer, lower=end - buffer.upper, upper=end - buffer.lower, gaps=gaps)

    return [mirror(buffer) for buffer in buffers]


def shuffled(buffers: Buffers) -> Buffers:
    return random.Random(0).sample(buffers, len(buffers))


_FORMS: dict[str, Callable[[Buffers], Buffers]] = {"as given": list, "mirrored": mirrored, "shuffled": shuffled}


def _capacity_of(path: Path) -> int | None:
    """MiniMalloc's files are named NAME.CAPACITY.csv."""
    match = re.fullmatch(r".+\.(\d+)\.csv", path.name)
    return int(match[1]) if match else None


def _ratio(height: int, lower_bound: int) -> str:
    return f"{height / lower_bound:.5f}" if lower_bound else "-"


def _print_fitting(paths: Sequence[Path], time_limit: float) -> None:
    rows, totals = [], dict.fromkeys(_FORMS, 0.0)
    for path in paths:
        buffers = read_csv(path)
        greedy = plan(buffers, time_limit=0)
        rows.append([path.name, f"{len(buffers):,}", _ratio(greedy.height, greedy.lower_bound)])
        for form, transform in _FORMS.items():
            problem, start = transform(buffers), time.process_time()
            status = plan(problem, _capacity_of(path), time_limit).status
            spent = time.process_time() - start
            totals[form] += spent
            rows[-1].append(f"{spent:.3f}" + ("" if status in ("optimal", "fits") else f" ({status})"))
    print_table(
        "CPU seconds to fit the capacity in the file's name.",
        ["problem", "buffers", "first plan over bound", *_FORMS],
        [*rows, ["in all", "", "", *(f"{total:.3f}" for total in totals.values())]],
    )


def _print_minimising(paths: Sequence[Path], time_limit: float) -> None:
    rows = []
    for path in paths:
        buffers, start = read_csv(path), time.process_time()
        result = plan(buffers, time_limit=time_limit)
        spent = time.process_time() - start
        sizes = (f"{number:,}" for number in (len(buffers), result.lower_bound, result.height))
        rows.append([path.name, *sizes, _ratio(result.height, result.lower_bound), result.status, f"{spent:.2f}"])
    print_table(
        f"The lowest plan within {time_limit:g} s.",
        ["problem", "buffers", "lower bound", "height", "over bound", "status", "CPU seconds"],
        rows,
    )


def cut_rectangles() -> None:
    times, misses = [], 0
    for seed in range(200):
        buffers, capacity = cut_problem(seed)
        start = time.process_time()
        misses += plan(buffers, capacity, 3).status == "timeout"
        times.append(time.process_time() - start)
    print_table(
        "Rectangles that are cut into 60 to 500 buffers, with 3 s for each.",
        ["problems", "fit", "median CPU seconds", "CPU seconds in all"],
        [[str(len(times)), str(len(times) - misses), statistics.median(times), sum(times)]],
    )


def run(folder: Path, time_limit: float) -> None:
    paths = sorted(folder.rglob("*.csv"))
    if not paths:
        print(f"\nThe packing suite is skipped: {folder} holds no CSV file. Name a folder with --problems.")
        return
    if with_capacity := [path for path in paths if _capacity_of(path) is not None]:
        _print_fitting(with_capacity, time_limit)
    _print_minimising(paths, time_limit)
