"""A few of the fuzzer's seeds, and the faults that it has found."""

import math
import warnings

import pytest
import torch
from oracle import Python, assert_same

import torch_ext as tx
from fuzzing import csv_files, differential, exported_programs, loop_nests, shared_programs, sized_programs


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_random_programs(first):
    outcomes = [differential.compare(seed) for seed in range(first, first + 20)]
    assert outcomes.count("agreed") >= 15


def test_a_carry_that_only_seems_to_be_handed_on():
    assert differential.compare(20235, False) == "agreed"


@pytest.mark.parametrize("first", [0, 30])
def test_random_loop_nests(first):
    assert [loop_nests.check(seed) for seed in range(first, first + 30)].count("agreed") >= 25


@pytest.mark.parametrize("first", [0, 10, 20])
def test_random_programs_at_many_sizes(first):
    assert all(sized_programs.check(seed).startswith("agreed") for seed in range(first, first + 10))


@pytest.mark.parametrize("first", [0, 15])
def test_random_results_that_share_storage(first):
    assert all(shared_programs.check(seed) == "agreed" for seed in range(first, first + 15))


@pytest.mark.parametrize("first", [0, 10])
def test_random_programs_exported_to_c(first):
    assert [exported_programs.check(seed) for seed in range(first, first + 10)].count("agreed") >= 8


def test_a_program_that_writes_is_not_taken_for_unstable():
    assert differential.is_stable(lambda cf, x: x.mul_(2) + 1, [torch.rand(3).double()])
    assert not differential.is_stable(lambda cf, x: x.mul_(1e15).sin(), [torch.rand(3).double() + 1])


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


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(
    "computed", [lambda x, at: x[at], lambda x, at: x[at] * 2, lambda x, at: x.gather(0, at), lambda x, at: x.cumsum(0)]
)
def test_a_shifted_copy_within_a_computed_tensor(agrees, computed, steps):
    def program(cf, x, at):
        def shift(i, carry):
            row = computed(carry, at)
            row[1:] = row[:-1].clone()
            return row

        return cf.fori_loop(0, steps, shift, x)

    agrees(program, torch.arange(1.0, 6.0), torch.tensor([3, 0, 4, 1, 2]))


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


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_nan_survives_large_reductions(backend, dtype):
    def reductions(x):
        extremes = x.max(), x.amax(0), x.amin(1), x.argmax(0), x.cummax(0).values, x.max(1).indices
        extremes += x.logsumexp(0).isnan(), x.log_softmax(1).isnan(), x.softmax(1).isnan()
        return *extremes, x.relu().sum(0), x.clamp(-1, 1).sum(1), x.minimum(x.flip(0)).sum(1)

    x = torch.randint(-3, 4, (70, 99)).to(dtype)
    x[3, 5], x[8, 1], x[9, 1] = math.nan, math.inf, -math.inf
    with tx.options(backend=backend):
        assert_same(tx.compile(reductions)(x), reductions(x), tolerance=0)


@pytest.mark.parametrize("narrow", [torch.int8, torch.uint8, torch.int32], ids=str)
def test_bit_ops_of_narrowed_integers_on_xla(narrow):
    def bits(x):
        return x.to(narrow) & (x.to(narrow) % 3), x.to(narrow) | 5, x.to(narrow).long() & x, x.to(narrow) ^ 3

    x = torch.arange(70) * 1_000_000_007
    with tx.options(backend="xla"):
        assert_same(tx.compile(bits)(x), bits(x))


@pytest.mark.parametrize("shape", [(2, 2), (2, 4), (3, 4), (2, 8), (2, 16)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_small_tensor_that_is_written_out_of_order(shape, dtype):
    def body(i, c):
        return c * 0.5 + torch.cat([x, c, c], 1).sin().view(3, *shape).sum(0)

    x = torch.rand(shape, dtype=dtype)
    assert_same(tx.fori_loop(0, 3, body, x + 1), Python.fori_loop(0, 3, body, x + 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_floats_that_no_integer_holds(agrees, dtype):
    integers = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    numbers = [math.nan, math.inf, -math.inf, -1.5, 300, -200, 7e4, 2**31 + 256, -(2**31), 2**40 + 2**17, -1e19]
    agrees(lambda cf, x: [x.to(integer) for integer in integers], torch.tensor(numbers, dtype=dtype))


def test_results_of_a_branch_that_share_memory_through_an_inner_one():
    def program(a, xs):
        b, total = a * 2, a * 0
        for i in range(12):
            if i % 3 == 0:
                b[i % 2] = 0.5 + i
                b = b + 1
                if xs[i] > 0:
                    total, a = total + a, b
        return a, b, total

    with warnings.catch_warnings(action="ignore", category=tx.CaptureWarning):
        torch.testing.assert_close(
            tx.compile(program)(torch.ones(3), torch.ones(12)), program(torch.ones(3), torch.ones(12))
        )


def test_a_carry_that_a_drawing_body_only_detaches_loses_its_gradient():
    x = torch.ones(2, requires_grad=True)
    detached, _ = tx.fori_loop(0, 1, lambda i, c: (c[0].detach(), torch.rand(2)), (x, torch.ones(2)))
    assert torch.autograd.grad((detached + 0 * x).sum(), x)[0].tolist() == [0, 0]
