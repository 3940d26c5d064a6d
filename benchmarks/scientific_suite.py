"""Plain torch loops beside the same in JAX, and what a fallback costs."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

import torch_ext as tx
from benchmarks.scientific import Case
from benchmarks.timing import geometric_mean, median_seconds, print_table, seconds


def _waiting(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args).block_until_ready()


def beside_jax(title: str, cases: Mapping[str, Callable[[], Case]], rounds: int) -> None:
    import jax

    rows = []
    for name, build in cases.items():
        torch.manual_seed(0)
        case = build()
        ours = functools.partial(tx.compile(case.function, strict=True), *case.args)
        arrays = [jax.numpy.asarray(x.numpy()) for x in case.args]
        theirs = functools.partial(_waiting, jax.jit(case.in_jax(jax, jax.numpy)), *arrays)
        tx.metrics.reset()
        first_calls = seconds(ours), seconds(theirs)
        assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()
        expected = np.asarray(theirs())
        np.testing.assert_allclose(ours().detach(), expected, rtol=0, atol=case.tolerance * np.abs(expected).max())
        times = median_seconds({"ours": ours, "jax": theirs}, rounds)
        rows.append([name, 1e3 * times["ours"], times["jax"] / times["ours"], *first_calls])
    rows.append(["geometric mean", None, geometric_mean(row[2] for row in rows), None, None])  # type: ignore[misc]
    print_table(title, ["program", "ms", "speed-up over JAX", "first call, s", "JAX's, s"], rows)  # type: ignore[arg-type]


def fallbacks(rounds: int, steps: int = 2000) -> None:
    z = torch.randn(8, dtype=torch.complex64)
    ops = {
        "airy_ai, by the C interface": (torch.special.airy_ai, torch.randn(8)),
        "complex asinh, by the C interface": (torch.asinh, z),
        "complex asinh_, through Python": (torch.asinh_, z),
    }
    rows = []
    for name, (op, start) in ops.items():

        def repeat(x: torch.Tensor, op: Any = op) -> torch.Tensor:
            x = x.clone()
            for _ in range(steps):
                x = op(x)
            return x

        runs = {"ours": functools.partial(tx.compile(repeat), start), "eager": functools.partial(repeat, start)}
        tx.metrics.reset()
        torch.testing.assert_close(runs["ours"](), runs["eager"]())
        assert tx.metrics.counter("fallbacks") >= steps
        times = median_seconds(runs, rounds)
        rows.append([name, 1e6 * times["ours"] / steps, 1e6 * times["eager"] / steps])
    print_table("One fallback in a loop.", ["op", "µs", "eager, µs"], rows)  # type: ignore[arg-type]
