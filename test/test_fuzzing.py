"""A few of the fuzzer's seeds, and the faults that it has found."""

import math

import pytest
import torch
from fuzzing import csv_files, differential


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_random_programs(first):
    outcomes = [differential.compare(seed) for seed in range(first, first + 20)]
    assert outcomes.count("agreed") >= 15


def test_random_csv_files():
    assert {csv_files.check_file(seed) for seed in range(300)} == {"planned", "refused"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_nan_times_false_is_nan(agrees, dtype):
    x = torch.tensor([math.nan, 2, math.inf, -math.inf], dtype=dtype)
    agrees(lambda cf, x, mask: cf.fori_loop(0, 1, lambda i, c: c * mask, x), x, x == 2)


@pytest.mark.parametrize("reshaped", [lambda x: x.sum(1), lambda x: x.flatten(), lambda x: x.T[0]])
def test_a_shifted_copy_within_a_reshaped_tensor(agrees, reshaped):
    def shift(i, column):
        row = reshaped(column * 2)
        row[1:] = row[:-1].clone()
        return row[:, None]

    agrees(lambda cf, x: cf.fori_loop(0, 2, shift, x), torch.arange(7.0)[:, None])


def test_a_mask_with_no_dimensions(agrees):
    def body(i, x):
        x[x.sum() > 3] = 0.5
        return x + 1

    agrees(lambda cf, x: cf.fori_loop(0, 3, body, x), torch.ones(2))
    agrees(lambda cf, x: cf.fori_loop(0, 5, body, x), torch.ones(()))


@pytest.mark.parametrize("descending", [False, True])
def test_sorting_a_slice_of_bools(agrees, descending):
    def body(i, x):
        return torch.cat([x[:i].sort(descending=descending).values, x[i:]])

    agrees(lambda cf, x: cf.fori_loop(0, 5, body, x), torch.tensor([True, False, True, False, False, True]))
