"""Gradients through loops beside JAX's, and a training loop beside eager torch."""

import copy
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F

import torch_ext as tx
from benchmarks.loops import WORKLOADS, Arrays, Jax, Torch, Workload
from benchmarks.timing import Run, median_seconds, print_table

_TRAINING_STEPS = 1000


def _ours(workload: Workload, *, as_one_program: bool) -> Run:
    """Of the sum of the first carry, for the initial carry and all the data."""
    inputs = [torch.tensor(x, requires_grad=True) for x in (*workload.carry, *workload.data)]
    count = len(workload.carry)

    def total(*inputs: torch.Tensor) -> torch.Tensor:
        data = inputs[count:]
        return tx.fori_loop(0, workload.steps, lambda i, c: workload.body(Torch, i, c, data), inputs[:count])[0].sum()

    if as_one_program:
        whole = tx.compile(lambda *inputs: torch.autograd.grad(total(*inputs), inputs))
        return lambda: whole(*inputs)
    forward = tx.compile(total)
    return lambda: torch.autograd.grad(forward(*inputs), inputs)


def _jax(workload: Workload) -> Run:
    import jax

    spellings, count = Jax(), len(workload.carry)

    def total(inputs: Arrays) -> object:
        data = inputs[count:]
        final = jax.lax.fori_loop(0, workload.steps, lambda i, c: workload.body(spellings, i, c, data), inputs[:count])
        return final[0].sum()

    function, inputs = jax.jit(jax.grad(total)), jax.device_put((*workload.carry, *workload.data))
    return lambda: jax.block_until_ready(function(inputs))


def gradients(rounds: int) -> None:
    rows = []
    for name in ("oscillator", "gru"):
        workload = WORKLOADS[name]
        runs = {
            "jax": _jax(workload),
            "backward": _ours(workload, as_one_program=False),
            "whole": _ours(workload, as_one_program=True),
        }
        for run in runs.values():
            for got, want in zip(run(), runs["jax"](), strict=True):
                if not np.abs(np.asarray(got) - want).max() <= 1e-3 * np.abs(want).max():
                    raise SystemExit(f"the gradients of {name} disagree")
        times = median_seconds(runs, rounds)
        micros = [1e6 * times[way] / workload.steps for way in runs]
        rows.append([name, *micros, times["jax"] / times["backward"], times["jax"] / times["whole"]])
    print_table(
        "Forward and backward, for one step. Above 1 we are faster.",
        ["workload", "JAX, µs", "two calls, µs", "one program, µs", "two calls over JAX", "one program over JAX"],
        rows,
    )


def _trainer(model: torch.nn.Module, loop: Callable[..., object], xs: torch.Tensor, ys: torch.Tensor) -> Run:
    optimizer = torch.optim.AdamW(model.parameters())

    def step(i: int, _: None) -> None:
        optimizer.zero_grad()
        F.mse_loss(model(xs[i]), ys[i]).backward()
        optimizer.step()

    return lambda: loop(0, _TRAINING_STEPS, step, None)


def _python_loop(lower: int, upper: int, body: Callable[[int, None], None], carry: None) -> None:
    for i in range(lower, upper):
        body(i, carry)


def training(rounds: int) -> None:
    first = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Tanh(), torch.nn.Linear(128, 16))
    models = [copy.deepcopy(first) for _ in range(3)]
    data = torch.randn(_TRAINING_STEPS, 32, 64), torch.randn(_TRAINING_STEPS, 32, 16)
    runs = {
        "eager": _trainer(models[0], _python_loop, *data),
        "tx.fori_loop": _trainer(models[1], tx.fori_loop, *data),
        "the same in tx.compile": tx.compile(_trainer(models[2], tx.fori_loop, *data)),
    }
    for run, model in zip(runs.values(), models, strict=True):
        run()
        torch.testing.assert_close(model.state_dict(), models[0].state_dict(), rtol=0, atol=1e-3)
    times = median_seconds(runs, rounds)
    print_table(
        f"{_TRAINING_STEPS:,} AdamW steps of a 64-128-16 network, batch 32.",
        ["method", "ms", "over eager"],
        [[name, 1e3 * time, times["eager"] / time] for name, time in times.items()],
    )
