"""Tensors that share memory in eager torch behave so here."""

import pytest
import torch
from fuzzing.shared_programs import Reversed
from oracle import assert_agrees
from plain_oracle import assert_alike, assert_compiles
from torch.testing import assert_close
from ways import compiled, directly

import torch_ext as tx

SHARING = {
    "twice": lambda y: (y, y),
    "transposed": lambda y: (y.t(), y),
    "overlapping parts": lambda y: (y[1:], y[:2, 1:]),
    "of a transposed result": lambda y: ((z := y.t() * 2), z[1]),
    "detached": lambda y: (y, y.detach()[1]),
    "row by an index": lambda y: (y, y[y.argmax() % 3]),
    "windows": lambda y: (y.flatten()[2:7], y.flatten().unfold(0, 3, 2)),
    "two choices": lambda y: (y if y.sum() > 0 else y + 1, y[1:] if y.max() > 0 else y[1:] + 1),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", SHARING)
def test_results_of_a_function(name, requires_grad):
    def program(compile):
        x = torch.arange(9.0).view(3, 3).requires_grad_(requires_grad)
        first, second = compile(lambda x: SHARING[name](x * 2))(x)
        first.mul_(3)
        return (
            first,
            second,
            first is second,
            torch.autograd.grad(first.sum() + second.sum(), x) if requires_grad else 0,
        )

    assert_close(program(tx.compile), program(lambda function: function))


@pytest.mark.parametrize("steps", [0, 3])
def test_results_of_a_loop(steps):
    def body(carry):
        y = carry[1] * 2
        return carry[0] + 1, y, y, y[0]

    _, a, b, row = tx.while_loop(lambda c: c[0] < steps, body, (0, torch.ones(2, 2), torch.ones(2, 2), torch.ones(2)))
    a.zero_()
    assert bool(b.any()) == bool(row.any()) == (steps == 0)


@pytest.mark.parametrize("choice", [0, 1, 2])
def test_writes_reach_what_a_branch_chose(run, choice):
    def program(cf, a, b, choice):
        def step(carry, i):
            inner = cf.cond(choice == 1, lambda: b[i], lambda: b[i] * 2)
            chosen = cf.cond(choice == 0, lambda: a, lambda: inner)
            chosen.add_(1)
            a.mul_(2)
            b[i, 0] = 7
            return carry, chosen + inner

        return cf.scan(step, None, torch.arange(2, device=a.device))[1], a * 1, b * 1

    class Python:
        cond = staticmethod(lambda p, on_true, on_false: on_true() if p else on_false())
        scan = staticmethod(lambda step, carry, xs: (carry, torch.stack([step(carry, x)[1] for x in xs])))

    def arguments():
        return torch.ones(3), torch.arange(6.0).view(2, 3), torch.tensor(choice)

    assert_close(run(program, *arguments()), program(Python, *arguments()))


def test_a_write_beside_changing_strides_is_allowed_where_it_cannot_show():
    def body(i, carry):
        return (carry * 2).reshape(-1).add_(i).view(2, 2).t()

    start = torch.arange(4.0).view(2, 2)
    assert_close(tx.fori_loop(0, 3, body, start), body(2, body(1, body(0, start))))


@pytest.mark.parametrize("run", [directly, compiled])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("written", [0, 1, 2])
def test_results_that_are_one_tensor_which_a_writing_body_hands_on(run, steps, written):
    def program(tx, x, log):
        def body(i, carry):
            log[i] = carry[1][0]
            return carry[1], carry[1], carry[2]

        y = x * 2
        results = tx.fori_loop(0, steps, body, (x + 1, y, y))
        results[written].zero_()
        return [result.clone() for result in results]

    assert_agrees(run, program, torch.arange(1.0, 4.0), torch.zeros(2))


def test_tensors_that_a_branch_swaps_can_be_written_in_nested_loops():
    def program(a, xs):
        b, c = a * 2, a * 3
        for i in range(12):
            for row in xs:
                if row.sum() > a[0] % 3 - 1:
                    a, b = b, a
                    if row[1] > 0:
                        b, c = c, b
                a[b > c] += 0.5
                c -= row
            b[i % 3] = a[0]
        return a + 0, b + 0, c + 0

    assert_compiles(program, torch.arange(3.0), torch.randint(-2, 3, (12, 3)).float())


def test_a_branch_that_gives_one_tensor_two_names_is_not_taken_for_a_swap():
    def program(a, xs):
        b, c = a * 2, a * 3
        for row in xs:
            if row[0] > 0:
                a, b = b, a
            if row[1] > 0:
                b, c = c, a
            a += row
            b = b + c
        return a + 0, b + 0, c + 0

    xs = torch.randint(-2, 3, (12, 3)).float()
    assert_alike(tx.compile(program)(torch.arange(3.0), xs), program(torch.arange(3.0), xs))


def reversed_view(w, flag):
    y = w * 2
    return y, Reversed.apply(y)


def detached_by_a_choice(w, flag):
    y = w * 2
    return y, y.detach() if flag else y * 3


def detached_by_a_loop(w, flag):
    y = previous = w * 2
    for _ in range(3 * flag.long()):
        y = y * 2
        previous = y.detach()
    return y, previous


def reversed_by_cond(w, flag):
    y = w * 2
    return y, tx.cond(flag, lambda: Reversed.apply(y), lambda: y * 3)


@pytest.mark.parametrize("compile", [tx.compile, lambda function: function], ids=["compiled", "directly"])
@pytest.mark.parametrize(
    ("function", "gradient"),
    [(reversed_view, -4), (detached_by_a_choice, 2), (detached_by_a_loop, 16), (reversed_by_cond, -4)],
)
def test_results_in_one_storage_keep_their_own_gradients(compile, function, gradient):
    w = torch.ones(2, requires_grad=True)
    first, second = compile(function)(w, torch.tensor(True))
    (first + 3 * second).sum().backward()
    assert w.grad.tolist() == [gradient] * 2
    assert first.data_ptr() == second.data_ptr()


@pytest.mark.parametrize("form", ["fori_loop", "cond"])
def test_a_write_reaches_parts_that_overlap(run, form):
    def program(cf, x):
        def parts(*_):
            made = x * 2
            return made[3:], made[:2], made[1:4], made[1:4]

        others = x[:2] + 0, x[:2] + 1, x[:3] + 2, x[:3] + 3
        a, b, c, d = cf.cond(x[1] > 0, parts, lambda: others) if form == "cond" else cf.fori_loop(0, 2, parts, others)
        c.neg_()
        a.add_(100)
        return torch.cat([a, b, c, d])

    assert run(program, torch.arange(5.0)).tolist() == [94, 108, 0, -2, -2, -4, 94, -2, -4, 94]
