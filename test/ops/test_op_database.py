"""A seeded sample of torch's database of ops, and each core op, on the device. scripts/survey-ops runs all of it."""

import random
from pathlib import Path

import pytest
import torch
from core_ops import OVERLOADS, run_overload
from op_database import Status, entries, on_device, run_entry

import torch_ext as tx

# Its result has a size that depends on data.
CORE_FALLBACKS = {"nonzero"}
PAGE = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
DOCUMENTED_FALLBACKS = PAGE.partition("### Falls back")[2].partition("\n### ")[0]


@pytest.mark.parametrize("op", random.Random(0).sample(entries(torch.float32), 120), ids=lambda op: op.full_name)
def test_entry(op):
    outcome = run_entry(on_device, op, torch.float32, most_samples=1)
    allowed = [Status.REFUSED] if "sparse" in op.name else [Status.COMPILED]
    name = f"`{op.full_name.replace('nn.functional.', 'F.')}`"
    # A newer torch has ops that the page does not.
    allowed += [Status.FALLS_BACK] * (name in DOCUMENTED_FALLBACKS or name not in PAGE)
    assert outcome.status in allowed, outcome.reason


@pytest.mark.parametrize("name", OVERLOADS)
def test_core_overload(name):
    outcome = run_overload(name)
    assert outcome.status == (Status.FALLS_BACK if name in CORE_FALLBACKS else Status.COMPILED), outcome.reason


@pytest.mark.parametrize("select", [torch.nonzero, torch.unique, lambda x: x.masked_select(x > 1)])
def test_a_mask_in_a_loop(select):
    x = torch.tensor([0, 2, 1, 2])
    once = x + select(x).sum()
    for start in (x, x.to(tx.device())):
        assert torch.equal(tx.fori_loop(0, 2, lambda i, c: c + select(c).sum(), start).cpu(), once + select(once).sum())


@pytest.mark.parametrize("select", [torch.bincount, lambda x: x.repeat_interleave(x)])
def test_a_size_that_depends_on_data(select):
    x = torch.tensor([0, 2, 1, 2])
    assert torch.equal(select(x.to(tx.device()) * 2).cpu(), select(x * 2))
    for start in (x, x.to(tx.device())):
        with pytest.raises(tx.Error, match="cannot depend on data"):
            tx.fori_loop(0, 2, lambda i, c: c + select(c).sum(), start)


@pytest.mark.parametrize("weights", [None, torch.float32, torch.float64, torch.float16, torch.int32], ids=str)
@pytest.mark.parametrize("count", [0, 1, 40])
def test_bincount_with_enough_bins(agrees, weights, count):
    def program(cf, labels, amounts, start):
        def step(i, total):
            return total + torch.bincount((labels + i) % 5, amounts, minlength=6)

        return cf.fori_loop(0, 3, step, start)

    labels, amounts = torch.randint(5, (count,), dtype=torch.int32), weights and torch.randint(9, (count,)).to(weights)
    agrees(program, labels, amounts, labels.bincount(amounts, 6))


def test_bincount_with_too_few_bins():
    def counts(x):
        return torch.bincount(x + 1, minlength=3)

    compiled, x = tx.compile(counts), torch.tensor([0, 4, 1])
    assert compiled(x % 2).tolist() == [0, 2, 1]
    with pytest.raises(tx.Error, match="no bin for the number 5"):
        compiled(x)
    with pytest.raises(tx.Error, match="negative number -3"):
        compiled(-x)
    assert torch.equal(tx.compile(lambda: counts(x))(), counts(x))
    assert torch.equal(counts(x.to(tx.device())).cpu(), counts(x))
    assert torch.equal(torch.compile(counts, backend="torch_ext", fullgraph=True)(x), counts(x))


def test_least_squares_in_a_loop():
    def fit(a, b):
        for _ in range(12):
            b = b - 0.1 * a @ torch.linalg.lstsq(a, b).solution
        return b

    a, b = torch.randn(9, 3).double(), torch.randn(9, 2).double()
    torch.testing.assert_close(tx.compile(fit)(a, b), fit(a, b))
    with pytest.raises(tx.Error, match="cannot depend on data"):
        tx.compile(lambda a, b: torch.linalg.lstsq(a, b, driver="gelsd").residuals)(a, b)


@pytest.mark.parametrize("strides", [(3, 1), (1, 2), (8, 2)])
def test_empty_strided_in_compiled_code(strides):
    def filled(x):
        result = x.new_empty_strided(x.shape, strides).copy_(x)
        assert result.stride() == strides
        return result

    x = torch.randn(2, 3)
    assert torch.equal(tx.compile(filled)(x), x) and tx.metrics.counter("fallbacks") == 0
