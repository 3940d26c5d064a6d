"""The ten benchmark loops, for all their steps."""

import pytest
import torch
from oracle import Python, assert_same

import torch_ext as tx
from benchmarks.loops import WORKLOADS, Torch


@pytest.mark.parametrize("name", WORKLOADS)
def test_matches_the_python_loop(run, name):
    workload = WORKLOADS[name]
    carry, data = (tuple(map(torch.tensor, arrays)) for arrays in (workload.carry, workload.data))

    def program(cf, carry, data):
        return cf.fori_loop(0, workload.steps, lambda i, c: workload.body(Torch, i, c, data), carry)

    assert_same(run(program, carry, data)[: workload.compared], program(Python, carry, data)[: workload.compared], 1e-4)
    assert tx.metrics.counter("fallbacks") == 0
