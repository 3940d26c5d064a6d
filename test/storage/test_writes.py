"""Writes in place: the caller sees those of the Python loop, and no others."""

import pytest
import torch
from oracle import assert_agrees

import torch_ext as tx


@pytest.mark.parametrize("steps", [0, 4])
def test_rows_of_a_captured_tensor(agrees, steps):
    def program(cf, out, x):
        def body(i, c):
            out[i] = c
            return c * 2

        return cf.fori_loop(0, steps, body, x)

    agrees(program, torch.zeros(5, 70), torch.randn(70))


def test_reads_see_earlier_steps_and_not_later_writes(agrees):
    def program(cf, out):
        def body(i, c):
            old = out[i] * 2
            out[i] = out[i - 1] + 1
            return c + old + out[i]

        return cf.fori_loop(1, 5, body, out[0] * 0)

    agrees(program, torch.randn(5, 70))


def test_views_stay_views(agrees):
    def program(cf, out):
        def body(i, c):
            row, column = out[i], out.T[i]
            row[1:].mul_(2)
            column += 1
            out[i, i] = i
            out[:2, -1 - i].neg_()
            out.diagonal().add_(0.5)
            out.view(-1)[1::3] *= 0.9
            return c + row.sum()

        return cf.fori_loop(0, 4, body, 0.0)

    agrees(program, torch.randn(4, 4))


def test_dynamic_programme(agrees):
    def program(cf, table, a, b):
        def cell(i, j):
            best = torch.minimum(table[i - 1, j], table[i, j - 1]) + 1
            table[i, j] = torch.minimum(best, table[i - 1, j - 1] + (a[i - 1] != b[j - 1]))

        cf.fori_loop(1, 7, lambda i, _: cf.fori_loop(1, 8, lambda j, _: cell(i, j), None), None)
        return table[-1, -1] + 0

    table = torch.arange(7)[:, None] + torch.arange(8)
    assert agrees(program, table, torch.tensor(list(b"kitten")), torch.tensor(list(b"sitting"))) == 3


def test_strided_captured_tensor(agrees):
    def program(cf, whole):
        out = whole.T[::2]
        cf.fori_loop(0, 3, lambda i, _: out[i].add_(i + 1).new_zeros(()), whole.new_zeros(()))

    agrees(program, torch.zeros(4, 6))


@pytest.mark.parametrize("size", [3, 300])
@pytest.mark.parametrize("steps", [0, 1, 2, 3])
class TestCarries:
    def test_written_and_returned(self, agrees, size, steps):
        agrees(lambda cf, x: cf.fori_loop(0, steps, lambda i, c: c.mul_(2), x), torch.randn(size))

    def test_written_then_replaced(self, agrees, size, steps):
        agrees(lambda cf, x: cf.fori_loop(0, steps, lambda i, c: c.add_(1) * 2, x), torch.randn(size))

    def test_double_buffering(self, agrees, size, steps):
        def body(i, c):
            old, new = c
            new[1:-1] = 0.5 * (old[:-2] + old[2:])
            return new, old

        agrees(lambda cf, a, b: cf.fori_loop(0, steps, body, (a, b)), torch.randn(size), torch.randn(size))

    def test_written_one_step_after_it_is_handed_on(self, agrees, size, steps):
        def program(cf, a, b):
            return cf.fori_loop(0, steps, lambda i, c: (c[1].add_(1) + c[0], c[0]), (a, b))

        agrees(program, torch.randn(size), torch.randn(size))

    def test_written_and_also_captured(self, agrees, size, steps):
        def program(cf, x):
            return cf.fori_loop(0, steps, lambda i, c: (c[0].add_(1), c[1] + x), (x, x * 0))

        agrees(program, torch.randn(size))

    def test_one_written_tensor_as_two_carries(self, agrees, size, steps):
        agrees(
            lambda cf, x: cf.fori_loop(0, steps, lambda i, c: (c[0].add_(1), c[1].mul_(2)), (x, x)), torch.randn(size)
        )


def test_carry_that_is_the_last_row_written(agrees):
    def program(cf, out):
        def body(i, previous):
            out[i] = previous * 2 + 1
            return out[i]

        return cf.fori_loop(1, 5, body, out[0])

    agrees(program, torch.randn(5, 2))


@pytest.mark.parametrize("size", [2, 200])
def test_writes_in_branches(agrees, size):
    def program(cf, out, count):
        def keep(i):
            out[count] = i
            count.add_(1)

        cf.fori_loop(0, 9, lambda i, _: cf.cond(i % 3 == 1, lambda: keep(i), lambda: None), None)

    agrees(program, torch.zeros(4, size), torch.tensor(0))


def test_scan_writes_to_its_rows(agrees):
    agrees(lambda cf, xs: cf.scan(lambda c, x: (c + x, x.add_(c)), xs[0] * 0, xs), torch.randn(4, 3))


def test_layout_of_results_decides_what_is_a_view(agrees):
    def body(i, c):
        transposed = c.T * 2
        transposed.contiguous().add_(1)
        transposed.T.reshape(-1).add_(10)
        return transposed.T

    agrees(lambda cf, x: cf.fori_loop(0, 2, body, x), torch.randn(2, 3))


def test_masks_indices_and_out(agrees):
    def program(cf, x, bins, picks):
        def body(i, c):
            c = c.clone()
            c[c < 0] = 0.5
            c[picks] += 1
            bins.index_add_(0, picks, c[:3])
            torch.mul(bins, 0.5, out=bins)
            return c.unsqueeze_(0)[0] - 1

        return cf.fori_loop(0, 3, body, x)

    agrees(program, torch.randn(5), torch.zeros(5), torch.tensor([4, 0, 2]))


def test_data_attribute(agrees):
    def program(cf, p):
        def body(i, _):
            p.data -= 0.1 * p

        cf.fori_loop(0, 3, body, None)

    agrees(program, torch.randn(3))


def test_disjoint_views_of_one_tensor(agrees):
    def program(cf, state):
        x, v = state[:, 0], state[:, 1]
        cf.fori_loop(0, 3, lambda i, _: (v.sub_(x), x.add_(v), None)[2], None)

    agrees(program, torch.randn(4, 2))


def test_overlapping_views_of_one_tensor(agrees):
    def program(cf, x):
        left, right, column = x.view(-1)[:5], x.view(-1)[3:], x[:, 1]
        return cf.fori_loop(0, 3, lambda i, c: c + left.add_(1).sum() + right.mul_(2)[0] + column, 0.0)

    agrees(program, torch.randn(3, 3))


def _writes_under_two_dtypes(cf, x):
    bits = x.view(torch.int32)
    return cf.fori_loop(0, 3, lambda i, c: c + x.mul_(2).sum() + (bits[0, 0] >> 23), 0.0)


def _writes_what_a_carry_still_is(cf, x):
    return cf.fori_loop(0, 3, lambda i, c: x.add_(1) + c, x)


def _returns_one_tensor_twice_then_writes(cf, x):
    def body(i, c):
        y = c[0].add_(1) + c[1]
        return y, y

    return cf.fori_loop(0, 3, body, (x + 0, x + 1))


def _returns_a_captured_tensor_then_writes(cf, x):
    return cf.fori_loop(0, 3, lambda i, c: (c.add_(1), x)[1], x * 2)


def _collects_a_written_carry(cf, x):
    return cf.scan(lambda c, row: (c.add_(row), c), x[0] * 1, x)


def _reads_in_an_inner_loop_what_it_overwrites(cf, x):
    def body(i, c):
        return cf.fori_loop(0, 2, lambda j, total: total + c[0] + (x.add_(1) * 0), c[1]), c[1] + 1

    return cf.fori_loop(0, 2, body, (x, x * 0))


@pytest.mark.parametrize(
    "program",
    [
        _writes_under_two_dtypes,
        _writes_what_a_carry_still_is,
        _returns_one_tensor_twice_then_writes,
        _returns_a_captured_tensor_then_writes,
        _collects_a_written_carry,
        _reads_in_an_inner_loop_what_it_overwrites,
    ],
)
def test_two_names_give_pythons_result_or_an_error(run, program):
    try:
        assert_agrees(run, program, torch.randn(2, 2))
    except tx.Error as error:
        assert type(error).__name__ == "AliasError"


def test_in_place_op_between_rows_and_between_columns(agrees):
    def program(cf, table):
        def body(i, _):
            table[i] += table[i - 1]
            table[:, i] -= table[:, i - 1]
            table[i] *= table[i]
            table[1:, 0] /= table[0, i]

        cf.fori_loop(1, 3, body, None)

    agrees(program, torch.rand(3, 3).double() + 1)


@pytest.mark.parametrize(
    "write",
    [
        lambda a, i: a[i].div_(a[i, i]),
        lambda a, i: a[:, i].div_(a[i, i]),
        lambda a, i: a.sub_(a[i]),
        lambda a, i: a[i, 1:].add_(a[i, :-1]),
    ],
)
def test_in_place_op_that_reads_what_it_writes_elsewhere(write):
    table = torch.rand(3, 3)
    with pytest.raises(tx.Error, match="Clone the operand"):
        tx.fori_loop(0, 3, lambda i, c: (write(table, i), c)[1], None)


def test_result_never_shares_storage_with_an_input():
    x = torch.ones(3)
    for result in (
        tx.fori_loop(0, 2, lambda i, c: c, x),
        tx.fori_loop(0, 2, lambda i, c: c.add_(0), x),
        tx.compile(lambda t: t[1:])(x),
    ):
        result.zero_()
        assert x.tolist() == [1, 1, 1]


def test_a_write_invalidates_what_autograd_saved():
    x, w = torch.ones(2), torch.ones(2, requires_grad=True)
    write = tx.compile(lambda: x.add_(1))
    write()
    loss = (w * x).sum()
    write()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("in_branch", [False, True])
def test_a_row_costs_a_row(in_branch):
    def fill(out):
        def write(i):
            before = out[i].sum()
            out[i] = out[i - 1] + 1
            return before + out[i, 0]

        def body(i, c):
            return c + (tx.cond(c >= 0, lambda: write(i), lambda: c) if in_branch else write(i))

        return tx.fori_loop(1, 1000, body, torch.zeros(()))

    text = tx.lower(fill, torch.zeros(1000, 100)).kernel_text()
    assert [line for line in text.splitlines() if "[1000, 100]" in line] == [
        "  allocate b0: float32[1000, 100] in pointer 0"
    ]


def test_nested_loops_that_write_are_not_recorded_twice_for_each_level():
    depth, counts, recordings = 12, torch.zeros(2), torch.zeros(()).numpy()

    def nested(level):
        def body(i, carry):
            if level == depth:
                recordings[...] += 1
                counts[i] += 1
            else:
                nested(level + 1)
            return carry

        tx.fori_loop(0, 2, body, None)

    nested(1)
    assert counts.tolist() == [2 ** (depth - 1)] * 2
    assert recordings == depth + 1


def test_an_inner_loop_that_writes_elsewhere_once_a_number_is_a_tensor():
    first, second = torch.zeros(2), torch.zeros(2)

    def body(i, total):
        target = first if total.ndim == 0 else second
        tx.fori_loop(0, 2, lambda j, _: (target.add_(1), None)[1], None)
        return total + torch.ones(2)

    tx.fori_loop(0, 3, body, 0)
    assert (first + second).tolist() == [6, 6]
