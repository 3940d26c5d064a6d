"""Loops beside eager torch, JAX and Inductor."""

import contextlib
import dataclasses
import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks import contenders, limits
from benchmarks.awkward_loops import AWKWARD
from benchmarks.chart import speed_chart
from benchmarks.loops import MAKERS, WORKLOADS, Workload, zeros
from benchmarks.timing import Run, geometric_mean, median_seconds, print_table, seconds
from torch_ext._backend import cache

CONTENDERS: dict[str, Callable[[Workload], Run]] = {
    "ours": contenders.ours,
    "plain": contenders.ours_plain,
    "xla": contenders.ours_on_xla,
    "eager": contenders.eager,
    "jax": contenders.jax_jit,
    "inductor": contenders.inductor,
}
_PEERS = {"jax": "JAX", "inductor": "Inductor"}
Times = dict[str, float]


def _require_agreement(name: str, workload: Workload, actual: object, expected: object) -> None:
    for got, want in list(zip(actual, expected, strict=True))[: workload.compared]:
        got, want = np.asarray(got), np.asarray(want)
        if got.dtype != want.dtype or not np.abs(got - want).max() <= 1e-4 * np.abs(want).max():
            raise SystemExit(f"{name} disagrees with the Python loop")


def _first_call_from_disk(workload: Workload) -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCH_EXT_CACHE_DIR"] = folder
        try:
            for _ in range(2):
                cache.clear()
                gc.collect()  # with Inductor loaded, a full collection takes longer than the call
                elapsed = seconds(contenders.ours(workload))
        finally:
            os.environ["TORCH_EXT_CACHE_DIR"] = ""
    return elapsed


def _measure(name: str, workload: Workload, systems: Sequence[str], rounds: int) -> tuple[Times, Times]:
    """Seconds a step, and seconds of the first call."""
    runs, first = {}, {}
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
    expected = contenders.eager(workload)()
    for system, run in runs.items():
        _require_agreement(f"{system} on {name}", workload, run(), expected)
    return {system: time / workload.steps for system, time in median_seconds(runs, rounds).items()}, first


def _ratio(times: Times, peer: str, own: str = "ours") -> float | None:
    return times[peer] / times[own] if peer in times and own in times else None


def _over_the_faster(times: Times, own: str = "ours") -> float | None:
    return min(filter(None, (_ratio(times, peer, own) for peer in _PEERS)), default=None)


def _print_with_means(title: str, header: list[str], rows: list[list], first_ratio: int) -> None:
    means = [geometric_mean(row[k] for row in rows) for k in range(first_ratio, len(header))]
    print_table(title, header, [*rows, ["geometric mean", *[""] * (first_ratio - 1), *means]])


def _warm_up(systems: Sequence[str]) -> None:
    """Each system's one-off start-up is kept out of the first workload's time."""
    trivial = Workload(2, lambda xp, i, carry, data: (xp.sin(carry[0]),), (zeros(3),), ())
    for system in systems:
        CONTENDERS[system](trivial)()
    _first_call_from_disk(trivial)


def run(names: Sequence[str], skipped: Sequence[str], rounds: int, chart: Path | None) -> None:
    systems = [system for system in CONTENDERS if system not in skipped and (system != "xla" or "jax" not in skipped)]
    _warm_up(systems)
    results = {name: _measure(name, WORKLOADS[name], systems, rounds) for name in names}
    for name, (_, first) in results.items():
        first["disk"] = _first_call_from_disk(WORKLOADS[name])

    peers = {"eager": "eager", **_PEERS}
    _print_with_means(
        "A step. Each ratio is the other's time over ours, so above 1 we are faster.",
        [
            "workload",
            "ours, µs",
            *(f"over {label}" for label in peers.values()),
            "over the faster",
            "plain call over it",
        ],
        [
            [
                name,
                1e6 * t["ours"],
                *(_ratio(t, peer) for peer in peers),
                _over_the_faster(t),
                _over_the_faster(t, "plain"),
            ]
            for name, (t, _) in results.items()
        ],
        first_ratio=2,
    )
    rows = []
    for name, (times, _) in results.items():
        need = limits.NEEDS[name]
        least = limits.least_seconds(need, rounds)
        rows.append([name, need.resource, need.reason, 1e6 * least, times["ours"] / least])
    print_table("The machine's limit for a step.", ["workload", "limit", "why", "least, µs", "our time over it"], rows)
    _print_with_means(
        "The first call: recording, compiling and all the steps.",
        ["workload", "cold, ms", "from disk, ms", "cold over JAX", "from disk over JAX", "cold over Inductor"],
        [
            [name, 1e3 * t["ours"], 1e3 * t["disk"], _ratio(t, "jax"), _ratio(t, "jax", "disk"), _ratio(t, "inductor")]
            for name, (_, t) in results.items()
        ],
        first_ratio=3,
    )
    if "xla" in systems:
        _print_with_means(
            "Our StableHLO on the XLA back end. The ratio is our time over JAX's, so below 1 we are faster.",
            ["workload", "ours on XLA, µs", "time over JAX's"],
            [[name, 1e6 * t["xla"], _ratio(t, "xla", "jax")] for name, (t, _) in results.items()],
            first_ratio=2,
        )
    if chart and (ratios := {name: ratio for name, (t, _) in results.items() if (ratio := _over_the_faster(t))}):
        peers = [title for peer, title in _PEERS.items() if peer not in skipped]
        rival = peers[0] if len(peers) == 1 else "the faster of JAX and Inductor"
        chart.write_text(speed_chart(f"Our speed over {rival}", ratios))


def _compare(title: str, workloads: Mapping[str, Workload], skipped: Sequence[str], rounds: int) -> None:
    systems = ["ours", *(peer for peer in _PEERS if peer not in skipped)]
    times = {name: _measure(name, workload, systems, rounds)[0] for name, workload in workloads.items()}
    _print_with_means(
        title,
        ["workload", "ours, µs", *(f"over {label}" for label in _PEERS.values()), "over the faster"],
        [
            [name, 1e6 * t["ours"], *(_ratio(t, peer) for peer in _PEERS), _over_the_faster(t)]
            for name, t in times.items()
        ],
        first_ratio=2,
    )


def in_float64(names: Sequence[str], skipped: Sequence[str], rounds: int) -> None:
    import jax

    def widened(workload: Workload) -> Workload:
        carry, data = (
            [x.astype(np.float64) if x.dtype == np.float32 else x for x in xs] for xs in (workload.carry, workload.data)
        )
        return dataclasses.replace(workload, carry=tuple(carry), data=tuple(data))

    with jax.enable_x64(True):
        _compare("A step in float64.", {name: widened(WORKLOADS[name]) for name in names}, skipped, rounds)


def with_more_data(names: Sequence[str], skipped: Sequence[str], rounds: int) -> None:
    workloads = {make.__name__: make(10) for make in MAKERS if make.__name__ in names}
    _compare("A step with ten times the data.", workloads, skipped, rounds)


def in_awkward_shapes(skipped: Sequence[str], rounds: int) -> None:
    _compare("A step of other loops, in awkward shapes.", AWKWARD, skipped, rounds)


@contextlib.contextmanager
def _busy_cores() -> Iterator[None]:
    spinners = []
    try:
        for core in os.sched_getaffinity(0):
            spinners.append(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            os.sched_setaffinity(spinners[-1].pid, {core})
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def under_load(names: Sequence[str], rounds: int) -> None:
    def on(threads: int, run: Run) -> Run:
        return lambda: (torch.set_num_threads(threads), run())

    threads, rows = torch.get_num_threads(), []
    runs = {name: contenders.ours(WORKLOADS[name]) for name in names}
    with _busy_cores():
        for name, run in runs.items():
            times = median_seconds({"one": on(1, run), "all": on(threads, run)}, rounds)
            rows.append([name, 1e6 * times["one"] / WORKLOADS[name].steps, times["all"] / times["one"]])
    print_table(
        "With a busy process on each core.", ["workload", "one thread, µs", "all threads' time over that"], rows
    )
