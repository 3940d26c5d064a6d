"""Collectives and DDP over gloo, with two processes on loopback."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torch_ext as tx


def _collectives(rank, device):
    def own(size=4):
        return (torch.arange(size) + 10.0 * rank).to(device) * 2

    summed, largest, sent, reduced, matrix = own(), own(), own(), own(), own(8).view(2, 4)
    dist.all_reduce(summed)
    work = dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True)
    work.wait()
    assert work.get_future().value()[0].device == largest.device
    dist.broadcast(sent, 1)
    dist.reduce(reduced, 0)
    dist.all_reduce(matrix[1])
    gathered, joined, part, swapped, received = [own(), own()], own(8), own(2), own(), own()
    dist.all_gather(gathered, own())
    dist.all_gather_into_tensor(joined, own())
    dist.reduce_scatter_tensor(part, own())
    dist.all_to_all_single(swapped, own())
    collected, scattered = [own(), own()], own()
    dist.gather(own(), collected if rank == 0 else None)
    dist.scatter(scattered, [own() + 1, own() + 2] if rank == 0 else None)
    for request in [dist.irecv(received, 1 - rank), dist.isend(own(), 1 - rank)]:
        request.wait()
    dist.barrier()
    objects = [None, None]
    dist.all_gather_object(objects, rank)
    assert objects == [0, 1]
    results = [summed, largest, sent, matrix, *gathered, joined, part, swapped, received, *collected, scattered]
    return [(x + 1).cpu() for x in results + [reduced] * (rank == 0)]


def _training(rank, device):
    torch.manual_seed(rank)
    layers = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2)).to(device)
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(6, 4).to(device)).square().mean().backward()
        optimizer.step()
        tx.sync()
    return [parameter.detach().cpu() for parameter in model.parameters()]


@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="this torch has no gloo")
def test_two_processes_agree_with_the_cpu(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, __file__, str(rank), str(tmp_path / "store")] for rank in range(2)]
    workers = [subprocess.Popen(x, env=environment, stderr=subprocess.PIPE, text=True) for x in commands]
    try:
        errors = [worker.communicate(timeout=120)[1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], "\n".join(errors)


if __name__ == "__main__":
    rank, ours = int(sys.argv[1]), tx.device()
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
    for program in (_collectives, _training):
        torch.testing.assert_close(program(rank, ours), program(rank, "cpu"))
    dist.destroy_process_group()
