"""Carries, captures, nesting and bounds."""

import collections

import pytest
import torch

Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(("lower", "upper"), [(0, 5), (0, 1), (0, 0), (3, 1), (-2, 2), (1, 2)])
def test_bounds(agrees, lower, upper):
    agrees(lambda cf, x: cf.fori_loop(lower, upper, lambda i, c: c * 2 + i, x), torch.randn(3))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_tensor_bounds(agrees, dtype):
    def program(cf, lower, upper, x):
        return cf.fori_loop(lower, upper, lambda i, c: c + i, x)

    agrees(program, torch.tensor(1, dtype=dtype), torch.tensor(6, dtype=dtype), torch.zeros(2))


@pytest.mark.parametrize("start", [10, 1, 0])
def test_linear_while_a_counter_falls(agrees, start):
    def program(cf, counter, x, weight, bias):
        def step(c):
            return c[0] - 1, torch.nn.functional.linear(c[1], weight, bias)

        return cf.while_loop(lambda c: c[0] > 0, step, (counter, x))

    agrees(program, torch.tensor(start), torch.randn(2, 4), torch.randn(4, 4), torch.randn(4))


def test_accumulator_that_starts_at_zero(agrees):
    agrees(lambda cf, xs: cf.fori_loop(0, 5, lambda i, total: total + xs[i], 0.0), torch.randn(5, 3))


def test_int_accumulator_becomes_a_float_tensor(agrees):
    agrees(lambda cf, xs: cf.fori_loop(0, 5, lambda i, total: total + xs[i].sum(), 0), torch.randn(5, 3))


def test_a_type_travels_along_the_carries(agrees):
    def program(cf, x):
        return cf.fori_loop(0, 6, lambda i, c: (c[1], c[2], c[2] + x), (0.0, 0.0, 0.0))

    agrees(program, torch.randn(2))


@pytest.mark.parametrize("size", [(), (3,), (300,)])
@pytest.mark.parametrize("steps", [0, 1, 2, 9])
def test_fibonacci(agrees, size, steps):
    def program(cf, a, b):
        return cf.fori_loop(0, steps, lambda i, c: (c[1], c[0] + c[1]), (a, b))

    agrees(program, torch.zeros(size, dtype=torch.int64), torch.ones(size, dtype=torch.int64))


@pytest.mark.parametrize("steps", range(5))
def test_large_carries_rotate(agrees, steps):
    def program(cf, *xs):
        return cf.fori_loop(0, steps, lambda i, c: (c[1], c[2], c[0], c[3].flip(0), c[3]), xs)

    agrees(program, *torch.randn(5, 200).clone().unbind())


def test_ignored_carry(agrees):
    agrees(lambda cf, a, b: cf.fori_loop(0, 3, lambda i, c: (c[0] + 1, c[1]), (a, b)), torch.ones(2), torch.ones(3))


def test_carry_replaced_without_being_read(agrees):
    agrees(lambda cf, a, b: cf.fori_loop(0, 3, lambda i, c: b * i, a), torch.ones(2), torch.randn(2))


@pytest.mark.parametrize("three", [3, torch.tensor(3)])
def test_two_carries_that_both_equal_three(agrees, three):
    agrees(lambda cf, a, b: cf.fori_loop(0, 4, lambda i, c: (c[0] + 1, c[1] * 2), (a, b)), three, three + 0)


@pytest.mark.parametrize("size", [2, 200])
def test_one_tensor_as_two_carries(agrees, size):
    agrees(lambda cf, x: cf.fori_loop(0, 4, lambda i, c: (c[0] + 1, c[1] * 2), (x, x)), torch.randn(size))


@pytest.mark.parametrize("size", [2, 200])
def test_one_tensor_returned_twice(agrees, size):
    def body(i, c):
        y = c[0] - 2 * c[1].flip(0)
        return y, y

    agrees(lambda cf, a, b: cf.fori_loop(0, 3, body, (a, b)), torch.randn(size), torch.randn(size))


@pytest.mark.parametrize("size", [2, 200])
def test_carried_and_captured(agrees, size):
    def program(cf, x):
        y = -x
        return cf.fori_loop(0, 4, lambda i, c: c * y + y, y)

    agrees(program, torch.randn(size))


def test_body_returns_a_captured_tensor(agrees):
    agrees(lambda cf, x, w: cf.fori_loop(0, 3, lambda i, c: (w, c[0] + c[1]), (x, x)), *torch.randn(2, 99).clone())


def test_cond_reads_only_the_second_carry(agrees):
    def program(cf, x, n):
        return cf.while_loop(lambda c: c[1] < 4, lambda c: (c[0] * 2, c[1] + 1), (x, n))

    agrees(program, torch.ones(3), torch.tensor(0))


def test_cond_reads_only_a_captured_tensor(agrees):
    agrees(lambda cf, go, x: cf.while_loop(lambda c: go, lambda c: c + 1, x), torch.tensor(False), torch.ones(2))


def test_cond_reads_a_captured_tensor_that_the_body_writes(agrees):
    def program(cf, left, x):
        def body(c):
            left.sub_(1)
            return c * 2

        return cf.while_loop(lambda c: left > 0, body, x)

    agrees(program, torch.tensor(4), torch.ones(2))


def test_cond_that_writes(agrees):
    def program(cf, asked, x):
        return cf.while_loop(lambda c: asked.add_(1) < 4, lambda c: c * 2, x)

    agrees(program, torch.tensor(0), torch.ones(2))


def test_cond_that_indexes(agrees):
    agrees(lambda cf, xs: cf.while_loop(lambda k: xs[k] > 0, lambda k: k + 1, 0), torch.tensor([3, 1, 4, 0, 5]))


def test_pytree_carry(agrees):
    def body(i, c):
        return {"p": Point(c["p"].y, c["p"].x + i), "none": None, "n": [c["n"][0] + 0.5]}

    def program(cf, x):
        return cf.fori_loop(0, 3, body, {"n": [1.0], "p": Point(x, 2 * x), "none": None})

    agrees(program, torch.randn(2))


def test_nested_loops(agrees):
    def program(cf, table):
        def row(i, total):
            return cf.fori_loop(0, i + 1, lambda j, inner: inner + table[i, j] * j, total)

        return cf.fori_loop(0, 5, row, torch.zeros_like(table[0, 0]))

    agrees(program, torch.randn(5, 5))


def test_nested_loops_over_large_carries(agrees):
    def program(cf, x):
        def outer(i, c):
            a, b = cf.fori_loop(0, i, lambda j, d: (d[1], d[0].roll(1) + d[1]), c)
            return b.flip(0), a

        return cf.fori_loop(0, 4, outer, (x, -x))

    agrees(program, torch.randn(130))


def test_tensor_made_in_the_body_is_new_at_each_step(agrees):
    def body(i, c):
        fresh = torch.tensor([1.0, 2.0], device=c.device)
        fresh += c
        other = c.new_zeros(2)
        other[i % 2] += 1
        return fresh + other

    agrees(lambda cf, x: cf.fori_loop(0, 4, body, x), torch.zeros(2))


def test_empty_and_strided_tensors(agrees):
    def program(cf, empty, matrix):
        return cf.fori_loop(
            0, 3, lambda i, c: (c[0] * 2, c[1] + matrix[::2, 1:].T[0] + c[0].sum()), (empty, matrix[::2, 0])
        )

    agrees(program, torch.zeros(0, 3), torch.randn(4, 6).T)


def test_newton_iteration(agrees):
    def program(cf, a):
        def body(c):
            return 0.5 * (c[0] + a / c[0]), c[1] + 1

        return cf.while_loop(lambda c: (c[0] * c[0] - a).abs().max() > 1e-9, body, (a, 0))

    agrees(program, torch.rand(5, dtype=torch.float64) + 1)


@pytest.mark.parametrize("reverse", [False, True])
def test_scan(agrees, reverse):
    def program(cf, h, xs, ns):
        def step(h, row):
            h = torch.tanh(h + row["x"]) * row["n"]
            return h, (h.sum(), {"twice": 2 * h})

        return cf.scan(step, h, {"x": xs, "n": ns}, reverse=reverse)

    agrees(program, torch.randn(3), torch.randn(6, 3), torch.arange(6))


def test_scan_without_outputs_or_carry(agrees):
    agrees(lambda cf, xs: cf.scan(lambda c, x: (c + x, None), 0.0, xs), torch.randn(4, 2))
    agrees(lambda cf, xs: cf.scan(lambda c, x: (None, x * 2), None, xs), torch.randn(4, 2))


def test_scan_collects_numbers(agrees):
    agrees(lambda cf, xs: cf.scan(lambda n, x: (n + 1, n / 2), 0, xs), torch.zeros(4))


def test_scan_over_no_rows(run):
    carry, ys = run(
        lambda cf, h, xs: cf.scan(lambda c, x: (c + x, c[:2] > x[:2]), h, xs), torch.ones(3), torch.zeros(0, 3)
    )
    assert carry.tolist() == [1, 1, 1]
    assert (ys.shape, ys.dtype) == ((0, 2), torch.bool)


def test_no_steps_over_no_rows(agrees):
    agrees(lambda cf, xs, x: cf.fori_loop(0, len(xs), lambda i, c: c + xs[i], x), torch.zeros(0, 3), torch.ones(3))


@pytest.mark.parametrize("flag", [True, False])
def test_cond(agrees, flag):
    def program(cf, pred, x, w):
        return cf.cond(pred, lambda a, k: {"y": a @ w, "n": k}, lambda a, k: {"n": a.sum(), "y": a}, x, x[0])

    agrees(program, torch.tensor(flag), torch.randn(3), torch.randn(3, 3))


def test_number_from_one_branch_takes_the_type_of_the_other(run):
    result = run(lambda cf, x: cf.cond(x.sum() > 0, lambda: 2, lambda: x), torch.ones(2))
    assert (result.tolist(), result.dtype) == ([2, 2], torch.float32)


def test_cond_in_a_loop(agrees):
    def program(cf, n):
        def body(c):
            return cf.cond(c[0] % 2 == 0, lambda: c[0] // 2, lambda: 3 * c[0] + 1), c[1] + 1

        return cf.while_loop(lambda c: c[0] != 1, body, (n, 0))

    assert agrees(program, torch.tensor(27))[1] == 111


def test_branch_that_is_not_taken_cannot_fail(agrees):
    def program(cf, xs, divisor):
        def body(i, c):
            c = cf.cond(i < 3, lambda: c + xs[i], lambda: c)
            return cf.cond(divisor != 0, lambda: c // divisor, lambda: c)

        return cf.fori_loop(0, 6, body, xs[0] * 0)

    agrees(program, torch.arange(3), torch.tensor(0))


def test_loop_in_a_branch(agrees):
    def program(cf, x):
        def body(i, c):
            return cf.cond(c.sum() > 0, lambda: cf.fori_loop(0, i, lambda j, d: d - 0.3, c), lambda: c.abs())

        return cf.fori_loop(0, 5, body, x)

    agrees(program, torch.randn(100))
