"""Single ops: top-k, and a cached call."""

import functools
from collections.abc import Callable

import torch

import torch_ext as tx
from benchmarks.timing import median_seconds, print_table

_REPEATS = 5000


def _repeat(op: Callable[..., object], *operands: torch.Tensor) -> None:
    for _ in range(_REPEATS):
        op(*operands)


def top_k(rounds: int) -> None:
    x = torch.randn(1_000_000)

    def decomposed(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        positions = x.argsort(descending=True, stable=True)[:10]
        return x.gather(0, positions), positions

    runs = {
        "ours": functools.partial(tx.compile(lambda x: x.topk(10)), x),
        "its decomposition, compiled": functools.partial(tx.compile(decomposed), x),
        "torch.topk": functools.partial(torch.topk, x, 10),
    }
    for run in runs.values():
        torch.testing.assert_close(tuple(run()), tuple(x.topk(10)))
    times = median_seconds(runs, rounds)
    print_table(
        "The top 10 of 1,000,000 floats.",
        ["method", "ms", "time over ours"],
        [[name, 1e3 * time, time / times["ours"]] for name, time in times.items()],
    )


def cached_call(rounds: int) -> None:
    import jax

    ours, theirs = tx.compile(lambda x: x + 1), jax.jit(lambda x: x + 1)
    runs = {
        "tx.compile": functools.partial(_repeat, ours, torch.ones(4)),
        "jax.jit": functools.partial(_repeat, theirs, jax.numpy.ones(4)),
    }
    times = median_seconds(runs, rounds)
    print_table(
        "A cached call that adds 1 to 4 floats.",
        ["function", "µs", "time over jax.jit's"],
        [[name, 1e6 * time / _REPEATS, time / times["jax.jit"]] for name, time in times.items()],
    )
