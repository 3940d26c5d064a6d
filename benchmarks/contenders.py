"""One workload, as each system would have its users write it."""

from typing import Any

import torch

import torch_ext as tx
from benchmarks.loops import Arrays, Jax, Torch, Workload
from benchmarks.timing import Run


def tensors(workload: Workload) -> tuple[Arrays, Arrays]:
    return tuple(map(torch.tensor, workload.carry)), tuple(map(torch.tensor, workload.data))


def loop(workload: Workload, carry: Arrays, data: Arrays) -> Arrays:
    return tx.fori_loop(0, workload.steps, lambda i, state: workload.body(Torch, i, state, data), carry)


def ours(workload: Workload) -> Run:
    function, arguments = tx.compile(lambda carry, data: loop(workload, carry, data)), tensors(workload)
    return lambda: function(*arguments)


def ours_on_xla(workload: Workload) -> Run:
    natively = ours(workload)

    def run() -> object:
        with tx.options(backend="xla"):
            return natively()

    return run


def ours_plain(workload: Workload) -> Run:
    """Records the body again at every call."""
    arguments = tensors(workload)
    return lambda: loop(workload, *arguments)


def eager(workload: Workload) -> Run:
    initial, data = tensors(workload)

    def run() -> Arrays:
        carry = initial
        for i in range(workload.steps):
            carry = workload.body(Torch, i, carry, data)
        return carry

    return run


def jax_jit(workload: Workload) -> Run:
    import jax

    spellings = Jax()

    @jax.jit
    def function(carry: Arrays, data: Arrays) -> Arrays:
        return jax.lax.fori_loop(0, workload.steps, lambda i, state: workload.body(spellings, i, state, data), carry)

    arguments = jax.block_until_ready(jax.device_put((workload.carry, workload.data)))
    return lambda: jax.block_until_ready(function(*arguments))


def inductor(workload: Workload) -> Run:
    def whole(carry: Arrays, data: Arrays) -> Arrays:
        def body(i: torch.Tensor, *state: Any) -> Arrays:
            return i + 1, *workload.body(Torch, i, state, data)

        return torch.while_loop(lambda i, *_: i < workload.steps, body, (torch.tensor(0), *carry))[1:]

    torch.compiler.reset()
    function = torch.compile(whole, fullgraph=True, dynamic=False, options={"cpp_wrapper": True})
    arguments = tensors(workload)
    return lambda: function(*arguments)
