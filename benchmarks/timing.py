"""Times several contenders in turns, so that a noisy moment hits them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

Run = Callable[[], object]
# Lets the threads of the last contender stop spinning.
_PAUSE_SECONDS = 0.03
# A shorter sample would measure the core waking up.
_SAMPLE_SECONDS = 0.02


def seconds(run: Run) -> float:
    """Times one call. A run that changes its inputs has a method `reset`, which is called before."""
    if reset := getattr(run, "reset", None):
        reset()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def median_seconds(contenders: Mapping[str, Run], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(_PAUSE_SECONDS)
            # This run also brings its data back into the cache, and wakes its threads.
            repeats = math.ceil(_SAMPLE_SECONDS / seconds(run))
            samples[name].append(sum(seconds(run) for _ in range(repeats)) / repeats)
    return {name: statistics.median(times) for name, times in samples.items()}


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(known) if known else None


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str | float | None]]) -> None:
    """As Markdown."""

    def text(cell: str | float | None) -> str:
        if cell is None or isinstance(cell, str):
            return "-" if cell is None else cell
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"

    cells = [list(header), *([text(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
