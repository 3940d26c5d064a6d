"""torch.func's transforms through loops and branches. The oracle of `vmap` is a Python loop over the batch."""

import math
import warnings

import pytest
import torch
from fuzzing import transformed_programs
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close
from ways import exported

import torch_ext as tx


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def ragged(x, w):
    steps = 0
    while x.abs().sum() < 9:
        x = x * 1.3 + 0.1 * w.sin() + 0.01 * x[0].sqrt() if x[0] > 0 else x * 1.5 - 0.1 * w * w
        steps += 1
    return x / (steps + 1)


def explicit(x, w):
    carry, rows = tx.scan(lambda c, row: (torch.tanh(c * row + w), c * c), x, torch.stack([w, x, w * x]))
    grown = tx.while_loop(lambda c: c.abs().sum() < 4, lambda c: c * 1.5 + w, carry)
    return tx.cond(grown[0] > 0, lambda: grown * grown[0].log(), lambda: rows.sum(0))


def in_a_loop(function, in_dims=(0, None)):
    return lambda xs, w: torch.stack([function(x, w) for x in xs])


def scalar(function):
    return lambda *args: function(*args).sin().sum()


# From a function, and what stands for vmap, to a function of a batch and a vector.
NESTINGS = {
    "vmap": lambda f, vmap: vmap(f, (0, None)),
    "vmap of vmap": lambda f, vmap: lambda xs, w: vmap(lambda x, w: vmap(f, (0, None))(xs * x[0], w), (0, None))(xs, w),
    "vmap of grad": lambda f, vmap: vmap(grad(scalar(f), 1), (0, None)),
    "grad of vmap": lambda f, vmap: grad_and_value(scalar(vmap(f, (0, None))), (0, 1)),
    "jacrev of vmap": lambda f, vmap: jacrev(vmap(f, (0, None)), 1),
    "vmap of jacfwd": lambda f, vmap: vmap(jacfwd(f), (0, None)),
    "hessian of vmap": lambda f, vmap: hessian(scalar(vmap(f, (0, None))), 1),
    "jacrev of jacrev": lambda f, _: lambda xs, w: jacrev(jacrev(f, 1))(xs[0], w),
    "jacrev of jacfwd": lambda f, _: lambda xs, w: jacrev(jacfwd(f, 1), 1)(xs[0], w),
}


def expected(name, function, *args):
    with tx.options(eager=True):
        return NESTINGS[name](function, in_a_loop)(*args)


@pytest.mark.parametrize("name", NESTINGS)
@pytest.mark.parametrize("function", [ragged, explicit])
def test_inside_compile(function, name):
    args = randn(5, 3), randn(3)
    assert_close(tx.compile(NESTINGS[name](function, vmap), strict=True)(*args), expected(name, function, *args))
    assert tx.metrics.counter("fallbacks") == 0


@pytest.mark.parametrize("name", NESTINGS)
@pytest.mark.parametrize("function", [tx.compile(ragged), explicit], ids=["compiled", "our loops"])
def test_outside(function, name):
    args = randn(4, 3), randn(3)
    assert_close(NESTINGS[name](function, vmap)(*args), expected(name, function, *args))
    assert tx.metrics.counter("fallbacks") == 0


@pytest.mark.parametrize("name", ["vmap of grad", "hessian of vmap"])
def test_export(name):
    args = randn(4, 3), randn(3)
    assert_close(exported(lambda _, *args: NESTINGS[name](ragged, vmap)(*args), *args), expected(name, ragged, *args))


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    assert transformed_programs.check(seed) == "agreed"


@pytest.mark.parametrize(
    ("function", "shape"),
    [(tx.compile(ragged), [3]), (explicit, [3]), (tx.compile(vmap(ragged)), [2, 3])],
    ids=["plain", "ours", "vmap"],
)
def test_gradgradcheck(function, shape):
    args = [randn(*shape).requires_grad_() for _ in "xw"]
    assert torch.autograd.gradcheck(function, args, check_batched_grad=False, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, args, fast_mode=True)


def test_a_gradient_penalty_in_a_training_loop():
    def train(w, xs):
        for x in xs:
            w, x = w.detach().requires_grad_(), x.detach().requires_grad_()
            (slope,) = torch.autograd.grad((ragged(x, w) * w).sum(), x, create_graph=True)
            w = w - 0.01 * torch.autograd.grad(slope.square().sum(), w, allow_unused=True, materialize_grads=True)[0]
        return w.detach()

    args = randn(3), randn(10, 3)
    assert_close(tx.compile(train, strict=True)(*args), train(*args))


def test_backward_through_a_batch_of_a_module():
    cell, xs = torch.nn.GRUCell(2, 3).double(), randn(4, 12, 2)

    def run(rows):
        state = rows.new_zeros(3)
        for row in rows:
            state = torch.tanh(cell.weight_ih[:3] @ row + cell.weight_hh[:3] @ state)
        return state

    weights = cell.weight_ih, cell.weight_hh
    wanted = torch.autograd.grad(torch.stack(list(map(run, xs))).sin().sum(), weights)
    for batched in (tx.compile(vmap(run)), vmap(tx.compile(run))):
        assert_close(torch.autograd.grad(batched(xs).sin().sum(), weights), wanted)
    assert tx.metrics.counter("fallbacks") == 0


def test_per_sample_gradients_with_functional_call():
    net, xs = (
        torch.nn.Sequential(torch.nn.Conv1d(1, 2, 3), torch.nn.GELU(), torch.nn.LayerNorm(4)).double(),
        randn(5, 1, 6),
    )
    function = vmap(grad(lambda weights, x: functional_call(net, weights, x).sin().sum()), (None, 0))
    weights = {name: value.detach() for name, value in net.named_parameters()}
    assert_close(tx.compile(function)(weights, xs), function(weights, xs))
    assert tx.metrics.counter("fallbacks") == 0


def test_a_lane_that_is_not_there_neither_raises_nor_hangs():
    def function(x, table):
        if x < 0:
            return table[0]
        assert x < 5
        while x != 0:
            x = x - 1
        return table[x] + torch.linalg.cholesky((x + 1.0).view(1, 1))[0, 0]

    batched, table = tx.compile(vmap(function, (0, None)), strict=True), torch.arange(3.0)
    assert batched(torch.tensor([-7, 2, 4, -1]), table).tolist() == [0, 1, 1, 0]
    with pytest.raises(AssertionError):
        batched(torch.tensor([-7, 2, 5, -1]), table)


def test_prints_and_fallbacks_run_for_the_lanes_that_are_there(capsys):
    def function(x):
        if x > 0:
            print(int(x))
            x = torch.special.airy_ai(x)
        return x

    xs = torch.tensor([2.0, -1, 3])
    assert_close(tx.compile(vmap(function))(xs), torch.where(xs > 0, torch.special.airy_ai(xs), xs))
    assert capsys.readouterr().out == "2\n3\n" and tx.metrics.counter("fallbacks") == 2


def test_randomness():
    def walk(x):
        while x.abs() < 3:
            x = x + torch.randn(())
        return x

    starts = torch.zeros(500)
    different, same = (tx.compile(vmap(walk, randomness=kind))(starts) for kind in ("different", "same"))
    assert len(different.unique()) == 500 and abs(different.mean()) < 0.7 and len(same.unique()) == 1
    with pytest.raises(RuntimeError, match="randomness error mode"):
        tx.compile(vmap(walk))(starts)


def test_writes():
    def bump(x, total):
        x.mul_(2)
        total += 1
        return x + total

    xs, total = torch.ones(2, 3), torch.zeros(3)
    assert tx.compile(vmap(bump, (0, None)))(xs, total).tolist() == [[3] * 3] * 2
    assert (xs.sum(), total.sum()) == (12, 3)
    with pytest.raises(RuntimeError, match="inplace arithmetic"):
        tx.compile(vmap(lambda x, total: total.add_(x), (0, None)))(xs, total)


def test_dimensions_structures_and_chunks():
    def function(pair, *, scale):
        return {"sum": ragged(pair["x"], pair["w"]) * scale, "shared": pair["w"] * 2}

    batched = vmap(function, ({"x": 1, "w": None},), {"sum": -1, "shared": None})
    pair = {"x": randn(3, 5), "w": randn(3)}
    wanted = in_a_loop(ragged)(pair["x"].T, pair["w"])
    assert_close(tx.compile(batched)(pair, scale=2.0), {"sum": 2 * wanted.T, "shared": 2 * pair["w"]})
    assert_close(tx.compile(vmap(ragged, (1, None), chunk_size=2))(pair["x"], pair["w"]), wanted)


def test_a_composite_keeps_its_name():
    text = tx.lower(vmap(lambda x: x.softmax(0)), torch.randn(4, 3)).stablehlo_text()
    assert '"torch_ext.softmax"' in text and "vmap0 = [true]" in text


def test_results_have_a_history_only_if_something_outside_needs_it():
    function = tx.compile(lambda x, w: (*vjp(ragged, x, w)[1](x), *jvp(ragged, (x, w), (w, w))))
    assert not any(y.requires_grad for y in function(randn(3), randn(3)))
    assert all(y.requires_grad for y in function(randn(3), randn(3).requires_grad_()))


def test_an_absent_tangent_meets_no_infinite_slope():
    def function(w):
        x = torch.zeros_like(w.detach())
        for _ in range(10):
            x = x.sqrt() + w
        return x

    w = randn(3).abs()
    assert_close(tx.compile(lambda w: jvp(function, (w,), (w,)))(w), jvp(function, (w,), (w,)))


def test_forward_mode_passes_no_grad_and_takes_a_functions_own_rule():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda x: x * 2)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        jvp = staticmethod(lambda ctx, tangent: tangent * 7)

    def without_grad(x):
        with torch.no_grad():
            return x * x

    for function in (without_grad, Doubled.apply):

        def tangent(x, function=function):
            return jvp(function, (x,), (x,))[1]

        x = randn(3)
        assert_close(tx.compile(tangent)(x), tangent(x))


def test_forward_mode_saves_no_steps():
    def function(x, steps):
        for _ in range(steps):
            x = x + 0.001 * x.sin()
        return x

    text = tx.lower(lambda x: jvp(lambda x: function(x, 12345), (x,), (x,)), randn(7)).stablehlo_text()
    assert "dynamic_update_slice" not in text


def test_outside_a_function_with_effects_runs_as_python_and_says_so():
    calls = []

    def function(x):
        calls.append(1)
        return x * x

    with pytest.warns(tx.CaptureWarning, match=r"tx\.compile\(torch\.vmap"):
        assert vmap(tx.compile(function))(torch.arange(3.0)).tolist() == [0, 1, 4]
    assert calls == [1]


def test_outside_a_repeated_call_is_not_recorded_again():
    batched = vmap(grad(scalar(tx.compile(ragged))), (0, None))
    with warnings.catch_warnings(action="error"):
        batched(randn(4, 3), randn(3))
    tx.metrics.reset()
    batched(randn(4, 3), randn(3))
    assert tx.metrics.counter("traces") == 0


@pytest.mark.filterwarnings("ignore:Using backward")
def test_backward_with_create_graph_in_a_training_loop():
    def train(w, xs):
        for x in xs:
            w.grad = None
            (ragged(x, w) * w).sum().backward(create_graph=True)
            (curvature,) = torch.autograd.grad(w.grad, w, torch.ones_like(w))
            with torch.no_grad():
                w -= 0.01 * w.grad / (1 + curvature.abs())
        return w.detach()

    w, xs = randn(3), randn(10, 3)
    assert_close(tx.compile(train, strict=True)(w.clone().requires_grad_(), xs), train(w.clone().requires_grad_(), xs))


def test_a_batch_inside_a_lane_stops_with_that_lane():
    def count(x, limit):
        steps = 0
        while x < limit:
            x, steps = x * 1.5, steps + 1
        return x + steps

    def row(xs, limit):
        return vmap(count, (0, None))(xs, limit) if limit < 50 else xs

    xs, limits = 0.1 + randn(40, 40).abs(), torch.tensor([3.0, math.inf, 20, 0] * 10)
    wanted = [
        torch.stack([count(x, limit) for x in own]) if limit < 50 else own
        for own, limit in zip(xs, limits, strict=True)
    ]
    assert_close(tx.compile(vmap(row), strict=True)(xs, limits), torch.stack(wanted))
