"""The arena of each of the ten loops, beside its lower bound and XLA's temporaries."""

from collections.abc import Sequence

import torch

import torch_ext as tx
from benchmarks.loops import WORKLOADS, Arrays, Jax, Torch, Workload
from benchmarks.timing import print_table


def lowered(workload: Workload) -> tx.LoweringContext:
    def function(carry: Arrays, data: Arrays) -> Arrays:
        return tx.fori_loop(0, workload.steps, lambda i, state: workload.body(Torch, i, state, data), carry)

    return tx.lower(function, *(tuple(map(torch.tensor, arrays)) for arrays in (workload.carry, workload.data)))


def _xla_temporary_bytes(workload: Workload) -> int:
    import jax

    spellings = Jax()

    @jax.jit
    def function(carry: Arrays, data: Arrays) -> Arrays:
        return jax.lax.fori_loop(0, workload.steps, lambda i, state: workload.body(spellings, i, state, data), carry)

    return function.lower(workload.carry, workload.data).compile().memory_analysis().temp_size_in_bytes


def run(names: Sequence[str], with_xla: bool) -> None:
    rows = []
    for name in names:
        plan = lowered(WORKLOADS[name]).memory_plan()
        unshared = sum(buffer.size for buffer in plan.buffers)
        sizes = (f"{number:,}" for number in (len(plan.buffers), unshared, plan.arena_bytes, plan.lower_bound_bytes))
        ratio = f"{plan.arena_bytes / plan.lower_bound_bytes:.3f}" if plan.lower_bound_bytes else None
        rows.append([name, *sizes, ratio, f"{_xla_temporary_bytes(WORKLOADS[name]):,}" if with_xla else None])
    print_table(
        "Bytes of temporaries. Neither system counts parameters and outputs.",
        ["workload", "buffers", "their sum", "arena", "lower bound", "arena over bound", "XLA"],
        rows,
    )
