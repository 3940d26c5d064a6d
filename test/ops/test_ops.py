"""Each op that has a lowering, on samples from torch's own database of ops."""

import itertools
import random
import re

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

import torch_ext as tx
from torch_ext._frontend.rules import ALL_RULES

RANDOM = {"bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "uniform"}
# The size of what repeat_interleave gives depends on data.
NAMES = [name for rules in ALL_RULES for name, row in rules.rows.items() if "lowering" in row]
LOWERED = {name.partition(".")[0].strip("_") for name in NAMES} - RANDOM - {"repeat_interleave"}
LOWERED |= {"nn.functional.pad", "nn.functional.layer_norm", "linalg.vector_norm", "matmul", "einsum"}
OPS = [
    op
    for op in op_db
    if {op.name, op.name.removeprefix("nn.functional.")} & LOWERED and not re.search("empty|rand|complex", op.full_name)
]
# Their lowerings leave some of these samples to ATen.
PARTLY_LOWERED = {
    *((name, torch.int32) for name in ("arange", "linspace", "linspace.tensor_overload", "nn.functional.hardtanh")),
    *((name, torch.int32) for name in ("logspace", "logspace.tensor_overload")),
    *itertools.product(
        ("nn.functional.embedding", "nn.functional.embedding_bag", "linalg.vector_norm"), (torch.float32, torch.float64)
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_matches_eager(op, dtype):
    if dtype not in op.supported_dtypes("cpu"):
        dtype = next(other for other in (torch.float64, torch.int64) if other in op.supported_dtypes("cpu"))
    samples = list(op.sample_inputs("cpu", dtype))
    for sample in random.Random(0).sample(samples, min(len(samples), 4)):
        if op.name in ("topk", "kthvalue", "mode") and sample.input.unique().numel() < sample.input.numel():
            # torch does not say which of equal elements it takes, so the input is made to have none.
            sample.input = torch.randperm(sample.input.numel()).view(sample.input.shape).to(dtype)
        leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))

        def call(*given):
            args, kwargs = tree_unflatten(list(given), structure)
            return op(*args, **kwargs)

        torch.testing.assert_close(tx.compile(call)(*leaves), call(*leaves), rtol=1e-4, atol=1e-4, equal_nan=True)
    assert tx.metrics.counter("fallbacks") == 0 or (op.full_name, dtype) in PARTLY_LOWERED, tx.metrics.report()
