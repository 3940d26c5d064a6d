"""The sixteen plain programs of the benchmarks, and random source."""

import pytest
import torch
from fuzzing import source_programs
from plain_oracle import assert_alike, unrolled_loops
from torch.utils._pytree import tree_leaves
from ways import run_stablehlo

import torch_ext as tx
from benchmarks.plain import CASES


@pytest.mark.parametrize("name", CASES)
def test_program_is_rolled_and_right(name):
    (function, args), (reference, same_args) = CASES[name](120), CASES[name](120)
    assert not unrolled_loops(function, *args)
    compiled = tx.compile(function, strict=True)
    for _ in range(2):
        assert_alike(compiled(*args), reference(*same_args), 1e-3)
    assert tx.metrics.counter("fallbacks") == 0


@pytest.mark.parametrize("name", ["advantages", "poisson_relaxation", "stacked_rnn", "thermostat", "viterbi"])
def test_export(name):
    function, args = CASES[name](120)
    context = tx.lower(function, *args)
    text = context.stablehlo_text()
    assert "stablehlo.while" in text
    outputs = run_stablehlo(text, context.parameter_id_tensor_mapping().values())
    for actual, expected in zip(outputs, tree_leaves(function(*args)), strict=False):
        torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["adaptive_steps", "greedy_decoding", "noise_gate", "train_regressor"])
def test_on_xla(name):
    (function, args), (reference, same_args) = CASES[name](60), CASES[name](60)
    with tx.options(backend="xla"):
        assert_alike(tx.compile(function, strict=True)(*args), reference(*same_args), 1e-3)


@pytest.mark.parametrize("seed", [*range(40), 194, 225, 869, 4314])
def test_random_source(seed):
    assert source_programs.check(seed) == "agreed"


def test_export_of_a_length_that_is_data():
    def function(xs):
        return torch.stack([x for x in xs if x > 0])

    context = tx.lower(function, xs := torch.randn(20))
    padded, length = run_stablehlo(context.stablehlo_text(), context.parameter_id_tensor_mapping().values())
    assert torch.equal(padded[:length], function(xs))
    assert not padded[length:].any()
