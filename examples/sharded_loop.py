"""Power iteration with the matrix divided over two processes on this machine. It needs the `xla` extra."""

import argparse
import os
import socket
import subprocess
import sys

import jax
import torch
from jax._src import distributed, xla_bridge
from jaxlib import _jax as jaxlib

import torch_ext as tx

PROCESSES, SIZE, STEPS = 2, 512, 50
LOOPBACK = "127.0.0.1"


def iterate(matrix: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    def step(_: int, vectors: torch.Tensor) -> torch.Tensor:
        product = matrix @ vectors
        return product / product.norm(dim=0)

    return tx.fori_loop(0, STEPS, step, vectors)


def join_on_loopback(rank: int, port: int) -> None:
    """Across machines, `jax.distributed.initialize` alone is enough. This keeps every socket on 127.0.0.1."""
    address = f"{LOOPBACK}:{port}"
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address, PROCESSES, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    # jax has no public way to tell gloo, which carries the collectives, where to listen.
    collectives = jaxlib.make_gloo_tcp_collectives(distributed.global_state.client, hostname=LOOPBACK)
    xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(collectives))


def work(rank: int, port: int) -> None:
    join_on_loopback(rank, port)
    torch.manual_seed(0)  # every process must hold the same values
    matrix, vectors = torch.rand(SIZE, SIZE), torch.rand(SIZE, 4)
    alone = iterate(matrix, vectors)

    tx.sharding.mark_sharding(matrix, tx.sharding.Mesh((PROCESSES,), ("rows",)), ("rows", None))
    with tx.options(backend="xla"):
        together = iterate(matrix, vectors)

    torch.testing.assert_close(together, alone)
    print(f"process {rank} of {jax.process_count()}: differs from one process by {(together - alone).abs().max():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", nargs=2, type=int, metavar=("RANK", "PORT"), help=argparse.SUPPRESS)
    if worker := parser.parse_args().worker:
        return work(*worker)
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    # gRPC would send even a local connection through a proxy.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, __file__, "--worker"]
    workers = [subprocess.Popen([*command, str(rank), str(port)], env=environment) for rank in range(PROCESSES)]
    try:
        sys.exit(max(abs(worker.wait(timeout=240)) for worker in workers))
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    main()
