"""Causal attention over `keys[:i + 1]`, beside the masked form that JAX needs."""

import functools
import math

import torch

import torch_ext as tx
from benchmarks.timing import median_seconds, print_table

_LENGTH = 2048


def _sliced(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    def step(i: int, query: torch.Tensor) -> tuple[int, torch.Tensor]:
        return i + 1, torch.softmax(keys[: i + 1] @ query / math.sqrt(len(query)), 0) @ values[: i + 1]

    return tx.scan(step, 0, queries)[1]


def _masked(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    def step(i: int, query: torch.Tensor) -> tuple[int, torch.Tensor]:
        scores = (keys @ query / math.sqrt(len(query))).masked_fill(torch.arange(len(keys)) > i, -math.inf)
        return i + 1, torch.softmax(scores, 0) @ values

    return tx.scan(step, 0, queries)[1]


def run(rounds: int) -> None:
    rows, threads = [], torch.get_num_threads()
    for width in (32, 64, 128):
        inputs = torch.randn(3, _LENGTH, width).unbind()
        runs = {form.__name__: functools.partial(tx.compile(form), *inputs) for form in (_sliced, _masked)}
        torch.testing.assert_close(*(form() for form in runs.values()))
        for count in sorted({1, threads}):
            torch.set_num_threads(count)
            sliced, masked = median_seconds(runs, rounds).values()
            rows.append([str(width), str(count), 1e3 * sliced, 1e3 * masked, masked / sliced])
    print_table(
        f"Causal attention at length {_LENGTH:,}, one query a step, both forms compiled by torch_ext.",
        ["width", "threads", "sliced, ms", "masked, ms", "speed-up"],
        rows,
    )
