"""Rules that only make code faster: each happens, and none changes a result."""

import re

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_agrees
from ways import compiled

import torch_ext as tx
from benchmarks import contenders
from benchmarks.awkward_loops import AWKWARD


def kernel_text(program, *arguments):
    return tx.lower(lambda *x: program(tx, *x), *arguments).kernel_text()


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_loops(name):
    workload = AWKWARD[name]
    workload = type(workload)(7, workload.body, workload.carry, workload.data)
    for got, want in zip(contenders.ours(workload)(), contenders.eager(workload)(), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=1e-5 * want.abs().max().item())


def _written_row(i, x, y):
    x = x * 0.5 + y
    x[i] = y[i + 1]
    return x, y.flip(1)


SHORT_ROWS = {
    "elementwise": lambda i, x, y: (x * y.sum(1, keepdim=True).tanh(), y + x),
    "swapped": lambda i, x, y: (y, x + 1),
    "only swapped": lambda i, x, y: (y, x),
    "one twice": lambda i, x, y: (x * y,) * 2,
    "written": _written_row,
    "flattened": lambda i, x, y: ((x + y).view(-1).roll(1).view(x.shape), y * 0.9),
    "stacked": lambda i, x, y: (torch.stack([x[:, 1], y[:, 2] * x[:, 0], x[:, 0]], 1), y.cumsum(0) / 50),
    "sorted": lambda i, x, y: ((x + y).sort(1)[0], y.t().contiguous().t() * 2),
    "sliced": lambda i, x, y: (x + (y[:i] * 2).sum(0), y * x[i]),
}


@pytest.mark.parametrize("name", SHORT_ROWS)
@pytest.mark.parametrize("is_nested", [False, True])
def test_short_rows(name, is_nested):
    def program(tx, x, y, z):
        def body(i, c):
            x, y = SHORT_ROWS[name](i, *c)
            return tx.cond(i == 1, lambda: (x + z, y.clone()), lambda: (x.clone(), y - z)) if is_nested else (x, y)

        def outer(_, c):
            x, y = tx.fori_loop(0, 3, body, c)
            return x - z, y

        return tx.fori_loop(0, 2, outer, (x, y)) if is_nested else tx.fori_loop(0, 5, body, (x, y)), z.view(-1)

    assert_agrees(compiled, program, *torch.randn(3, 101, 3).unbind())


def test_short_rows_are_read_along_the_long_dimension():
    def program(tx, x):
        return tx.fori_loop(0, 9, lambda i, x: x.flip(0) / x.square().sum(1, keepdim=True).sqrt(), x)

    kernels, _, statements = kernel_text(program, torch.randn(1000, 3)).partition("allocate")
    in_loop = set(re.findall(r"^    launch (kernel\d+)", statements, re.MULTILINE))
    texts = [
        text for text in re.split(r"^(?=kernel)", kernels, flags=re.MULTILINE) if re.match(r"\w*", text)[0] in in_loop
    ]
    assert texts and not any("3 * lane" in text for text in texts)


STENCILS = {
    "roll": lambda x: x.roll(1, -1) - x.roll(-3, -1) + x.roll((2, 5), (0, 1)),
    "pad": lambda x: F.pad(x, (2, 17))[:, 19:] + F.pad(x, (20, 0, 1, 1))[2:, :-20],
    "periodic": lambda x: (y := torch.cat([x[:, -1:], x[:, 1:], x[:, :2]], 1))[:, :-2] * y[:, 2:],
    "roll of a pad": lambda x: F.pad(x.exp(), (1, 1)).roll(40, 1)[:, 1:-1],
    "pad of a roll": lambda x: F.pad(x.roll(1, 1), (33, 0))[:, : x.shape[1]],
    "summed": lambda x: x - x.roll(7, 1).mul(x).sum(1, keepdim=True) / x.shape[1],
}


@pytest.mark.parametrize("name", STENCILS)
@pytest.mark.parametrize("shape", [(3, 50), (1, 100_003), (301, 333)])
def test_stencils(name, shape):
    assert_agrees(
        compiled, lambda tx, x: tx.fori_loop(0, 2, lambda i, x: STENCILS[name](x).tanh(), x), torch.randn(shape)
    )


def test_a_stencil_has_no_copy_and_an_interior_without_masks():
    def program(tx, x):
        return tx.fori_loop(0, 9, lambda i, x: x.roll(1) + F.pad(x, (0, 1))[1:], x)

    text = kernel_text(program, torch.randn(1000))
    assert len(re.findall(r"^    launch", text, re.MULTILINE)) == 1 and "rotate" in text
    loops = re.findall(r"^  for .*\n((?:    .*\n)+)", text, re.MULTILINE)
    assert any(" add(" in loop and "select" not in loop for loop in loops)


@pytest.mark.parametrize("shape", [(200_003,), (5, 30_001), (9001, 19), (3, 4099, 11)])
def test_long_reductions_are_divided_and_give_the_same_bits_on_any_threads(shape):
    def program(_, x):
        longest = shape.index(max(shape))
        return (
            x.sum(),
            x.amax(longest),
            (x > 0.5).sum(longest),
            x.exp().mean(),
            x.movedim(longest, -1) @ x.flatten()[: max(shape)],
        )

    x, threads = torch.rand(shape), torch.get_num_threads()
    shared = assert_agrees(compiled, program, x)
    torch.set_num_threads(1)
    try:
        assert all(map(torch.equal, compiled(program, x), shared))
    finally:
        torch.set_num_threads(threads)
    assert "shard" in kernel_text(lambda _, x: x.sum(), x)


@pytest.mark.parametrize(("size", "shared"), [(500, 0), (30_000, 2)])
def test_a_cheap_kernel_stays_on_the_cores_that_hold_its_data(size, shared):
    def step(i, state):
        speed = state[1] - state[0].flip(0).sin()
        return state[0] + speed, speed

    def swing(*state):
        return tx.fori_loop(0, 2, step, state)

    state = torch.randn(size), torch.randn(size)
    assert tx.lower(swing, *state).kernel_text().split("loop:")[1].count("on threads") == shared
    torch.testing.assert_close(swing(*state), step(1, step(0, state)))


@pytest.mark.parametrize("rows", [2048, 2101])
@pytest.mark.parametrize("combine", [lambda p, v: p @ v, lambda p, v: (v - p[:, None]).amax(0)], ids=["product", "max"])
def test_a_long_reduction_over_a_slice_is_shared(rows, combine):
    def program(n, p, v):
        return combine(p[:n], v[:n])

    p, v = torch.randn(rows, dtype=torch.float64), torch.randn(rows, 64, dtype=torch.float64)
    assert "on threads" in tx.lower(program, torch.tensor(1), p, v).kernel_text()
    function = tx.compile(program)
    for n in (1, 63, 64, 65, 1000, 2048, rows - 1, rows):
        beyond = (torch.arange(rows) >= n)[:, None]
        torch.testing.assert_close(function(torch.tensor(n), p, v.masked_fill(beyond, torch.nan)), program(n, p, v))
