"""How near each of the ten loops is to what this machine could do at best."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import torch_ext as tx
from benchmarks.timing import median_seconds

_STEPS = 2000


class Need(NamedTuple):
    """The least that a step needs of the resource that limits it."""

    resource: str
    amount: float
    reason: str


_MIB = 1 << 20
# Arithmetic counts one for each float32 lane of an instruction. Our sin takes 24 instructions, and our exp 13.
NEEDS = {
    "oscillator": Need("latency", 12, "a chain of 3 operations for each of 4 slopes"),
    "pendulums": Need("arithmetic", 4096 * 27, "sin and 3 more, 4,096 times"),
    "kalman": Need("latency", 30, "three products of 8 terms in two chains, a dot product, a division"),
    "hmm": Need("arithmetic", 64 * 64 * 18, "exp and 5 more, 64 x 64 times"),
    "heat": Need("bandwidth", 3 * _MIB, "reads 2 MiB, writes 1"),
    "sinkhorn": Need("arithmetic", 2 * 256 * 256 * 18, "exp and 5 more, twice 256 x 256 times"),
    "conjugate_gradient": Need("bandwidth", 1 * _MIB, "reads a matrix of 1 MiB"),
    "gru": Need("arithmetic", 8 * 320 * 768, "8 x 320 x 768 multiply-adds"),
    "sgd": Need("arithmetic", 32 * 128 * (2 * 64 + 3 * 16), "five products"),
    "decode": Need("bandwidth", 6.5 * _MIB, "reads 6 MiB of weights, and the caches"),
}


def _step_seconds(body: Callable[[torch.Tensor], torch.Tensor], start: torch.Tensor, rounds: int) -> float:
    function = tx.compile(lambda x: tx.fori_loop(0, _STEPS, lambda i, x: body(x), x))
    return median_seconds({"": functools.partial(function, start)}, rounds)[""] / _STEPS


def _chain(x: torch.Tensor) -> torch.Tensor:
    for _ in range(24):
        x = x * 0.5 + 0.25
    return x


def _seconds_on_one_thread(resource: str, amount: float, rounds: int) -> float:
    """By a loop that does nothing else: one chain of multiply-adds, a product that stays in the cache, or a sum."""
    if resource == "latency":
        return amount * _step_seconds(_chain, torch.zeros(()), rounds) / 24
    if resource == "arithmetic":
        weight = torch.eye(192)
        return amount * _step_seconds(lambda x: x @ weight, torch.ones(32, 192), rounds) / (32 * 192 * 192)
    rows = torch.zeros(int(amount) // 4096, 1024)
    return _step_seconds(lambda x: torch.maximum(rows, x[:, None]).sum(1), torch.zeros(len(rows)), rounds)


def least_seconds(need: Need, rounds: int) -> float:
    """If the threads shared the work evenly and at no cost."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _seconds_on_one_thread(
            need.resource, need.amount / (1 if need.resource == "latency" else threads), rounds
        )
    finally:
        torch.set_num_threads(threads)
