"""The ten loops beside eager torch, JAX and Inductor."""

import sys
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks import contenders
from benchmarks.loops import WORKLOADS, Workload, zeros
from benchmarks.timing import Run, geometric_mean, median_seconds, print_table, seconds

CONTENDERS: dict[str, Callable[[Workload], Run]] = {
    "ours": contenders.ours,
    "plain": contenders.ours_plain,
    "xla": contenders.ours_on_xla,
    "eager": contenders.eager,
    "jax": contenders.jax_jit,
    "inductor": contenders.inductor,
}
Times = dict[str, float]


def _require_agreement(name: str, workload: Workload, actual: object, expected: object) -> None:
    for got, want in list(zip(actual, expected, strict=True))[: workload.compared]:
        got, want = np.asarray(got), np.asarray(want)
        if not np.abs(got - want).max() <= 1e-4 * np.abs(want).max():
            raise SystemExit(f"{name} disagrees with the Python loop")


def _measure(name: str, systems: Sequence[str], rounds: int) -> tuple[Times, Times]:
    """Seconds a step, and seconds of the first call."""
    workload, runs, first = WORKLOADS[name], {}, {}
    for system in systems:
        run = CONTENDERS[system](workload)
        try:
            first[system] = seconds(run)
        except Exception as error:
            if system != "inductor":
                raise
            print(f"{name}: Inductor refuses: {str(error).splitlines()[0]}", file=sys.stderr)
        else:
            runs[system] = run
    expected = runs["eager"]()
    for system, run in runs.items():
        _require_agreement(f"{system} on {name}", workload, run(), expected)
    return {system: time / workload.steps for system, time in median_seconds(runs, rounds).items()}, first


def _ratio(times: Times, peer: str, own: str = "ours") -> float | None:
    return times[peer] / times[own] if peer in times and own in times else None


def _print_with_means(title: str, header: list[str], rows: list[list], first_ratio: int) -> None:
    means = [geometric_mean(row[k] for row in rows) for k in range(first_ratio, len(header))]
    print_table(title, header, [*rows, ["geometric mean", *[""] * (first_ratio - 1), *means]])


def run(names: Sequence[str], skipped: Sequence[str], rounds: int) -> None:
    systems = [system for system in CONTENDERS if system not in skipped and (system != "xla" or "jax" not in skipped)]
    # Each system's one-off start-up is kept out of the first workload's time.
    warm_up = Workload(2, lambda xp, i, carry, data: (xp.sin(carry[0]),), (zeros(3),), ())
    for system in systems:
        CONTENDERS[system](warm_up)()
    results = {name: _measure(name, systems, rounds) for name in names}

    peers = {"eager": "eager", "jax": "JAX", "inductor": "Inductor"}
    _print_with_means(
        "A step. Each ratio is the other's time over ours, so above 1 we are faster.",
        ["workload", "ours, µs", "plain call, µs", *(f"over {label}" for label in peers.values()), "plain over JAX"],
        [
            [name, 1e6 * t["ours"], 1e6 * t["plain"], *(_ratio(t, peer) for peer in peers), _ratio(t, "jax", "plain")]
            for name, (t, _) in results.items()
        ],
        first_ratio=3,
    )
    _print_with_means(
        "The first call: recording, compiling and all the steps.",
        ["workload", "ours, ms", "over JAX", "over Inductor"],
        [[name, 1e3 * t["ours"], _ratio(t, "jax"), _ratio(t, "inductor")] for name, (_, t) in results.items()],
        first_ratio=2,
    )
    if "xla" in systems:
        _print_with_means(
            "Our StableHLO on the XLA back end. The ratio is our time over JAX's, so below 1 we are faster.",
            ["workload", "ours on XLA, µs", "time over JAX's"],
            [[name, 1e6 * t["xla"], _ratio(t, "xla", "jax")] for name, (t, _) in results.items()],
            first_ratio=2,
        )
