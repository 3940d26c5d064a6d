"""`compile`, and what does and does not cause another recording or compile."""

import dataclasses
import math

import pytest
import torch
from oracle import assert_same

import torch_ext as tx


def counts():
    return tx.metrics.counter("traces"), tx.metrics.counter("compiles")


def test_linear_while_loop_compiles_once_for_any_counter():
    linear = torch.nn.Linear(4, 4)

    def apply(counter, x):
        return tx.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, linear(c[1])), (counter, x))

    x = torch.randn(2, 4)
    for start in (10, 1, 0):
        expected = x
        for _ in range(start):
            expected = linear(expected)
        assert_same(apply(torch.tensor(start), x), (torch.tensor(0), expected))
    assert tx.metrics.counter("compiles") == 1

    for start in (10, 1, 0):
        (signature,) = tx.lower(apply, torch.tensor(start), x).loop_signatures()
        assert signature.cond_inputs == signature.body_inputs == signature.body_outputs
        assert signature.body_inputs[:2] == ((torch.int64, ()), (torch.float32, (2, 4)))
        assert (torch.float32, (4, 4)) in signature.body_inputs


def test_wiring_is_part_of_the_key():
    a, b, c = torch.tensor([2.0]), torch.tensor([3.0]), torch.tensor([5.0])
    assert tx.compile(lambda a, b, c: a * b + c)(a, b, c).item() == 11
    assert tx.compile(lambda a, b, c: a * c + b)(a, b, c).item() == 13
    assert tx.compile(lambda a, b, c: a * b + c)(a, b, c).item() == 11
    assert counts() == (3, 2)


def test_bounds_values_and_floats_are_data():
    for lower, upper, rate, power, start in (
        (0, 5, 0.1, 2.0, 0.0),
        (1, 0, 2.5, 0.5, 1.0),
        (-1, torch.tensor(1), -3.0, 3.0, -1.0),
    ):
        x = torch.rand(3)
        result = tx.fori_loop(lower, upper, lambda i, c: (c[0] * rate + x**power, c[1] + 0.5), (x, start))
        assert result[1] == start + 0.5 * max(upper - lower, 0)
    assert tx.metrics.counter("compiles") == 1


def test_a_literal_that_changes_becomes_data():
    for rate in (0.0, 1.0, 0.5, -1.0, 0.0, 1.0):
        assert tx.fori_loop(0, 1, lambda i, c: c - rate * c, torch.ones(())).item() == 1 - rate
    assert tx.metrics.counter("compiles") == 2


def test_signature():
    function = tx.compile(lambda x, y, n=2: x * n + y)
    x = torch.randn(2, 2)
    calls = [(x, -x), (x, x), (x.T, -x), (x.double(), -x), (x[0], -x), (x, -x, 3), (x, -x, True)]
    for _ in range(2):
        for args in calls:
            assert_same(function(*args), args[0] * (*args, 2)[2] + args[1])
        with torch.no_grad():
            function(x, -x)
        with tx.options(special_scalars="device_data"):
            function(x, -x)
        assert tx.metrics.counter("traces") == len(calls) + 2


def test_pytrees_and_keywords():
    @tx.compile
    def function(tree, *, scale, name):
        return {name: [tree["a"] * scale, None], "same": tree["b"][0], "count": 3}

    x = torch.randn(2)
    assert_same(function({"a": x, "b": (x + 1,)}, name="y", scale=2.0), {"y": [x * 2, None], "same": x + 1, "count": 3})
    assert function.__name__ == "function"


def test_float_argument_is_data():
    function = tx.compile(lambda x, rate: x * (1 - rate / 2) if isinstance(rate, float) else x)
    for rate in (0.5, 0.0, 1.0, 2.0):
        assert function(torch.ones(()), rate).item() == 1 - rate / 2
    assert counts() == (1, 1)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, rate: x * len(f"{rate}"),
        lambda x, rate: x * len([0] * int(rate * 10)),
        lambda x, rate: torch.nn.functional.layer_norm(x, [3], eps=rate),
        lambda x, rate: torch.arange(0, 2, rate).sum() + x,
    ],
)
def test_inspected_float_joins_the_signature(body):
    function, x = tx.compile(body), torch.randn(3)
    for rate in (0.25, 1.0, 0.25):
        assert_same(function(x, rate), body(x, rate))
    assert tx.metrics.counter("traces") == 2


@pytest.mark.parametrize(
    "body",
    [
        lambda x, rate: x * 2 if rate * 2 > 1 else -x,
        lambda x, rate: x * math.exp(rate),
        lambda x, rate: x * int(rate * 10),
        lambda x, rate: x * rate.is_integer(),
    ],
)
def test_float_stays_data_through_branches_and_math(body):
    function, x = tx.compile(body), torch.randn(3)
    for rate in (0.25, 1.0, 0.25):
        assert_same(function(x, rate), body(x, rate))
    assert tx.metrics.counter("traces") == 1


def test_captured_tensors_are_read_afresh():
    module, shift = torch.nn.Sequential(torch.nn.Linear(3, 3)), torch.zeros(3)
    x = torch.randn(3)

    def plain(x):
        return module(x) + shift

    function = tx.compile(plain)

    def check():
        assert_same(function(x), plain(x))

    check()
    module[0].weight.data.mul_(2)
    shift.numpy()[0] = 5
    module[0].bias.data = torch.randn(3)
    check()
    assert tx.metrics.counter("traces") == 1
    shift = torch.randn(3)
    check()
    module[0].weight = torch.nn.Parameter(torch.randn(3, 3))
    check()
    module[0] = torch.nn.Linear(3, 3)
    check()
    module[0].weight.data = torch.randn(3, 3).T
    check()


def test_argument_that_is_also_captured():
    x = torch.ones(2)
    function = tx.compile(lambda y: y + x)
    assert function(x).tolist() == [2, 2]
    assert function(x * 5).tolist() == [6, 6]


def test_grad_attribute_is_read_afresh():
    w = torch.ones(2, requires_grad=True)
    step = tx.compile(lambda: w.data.sub_(w.grad))
    for value in (1.0, 2.0):
        w.grad = torch.full((2,), value)
        step()
    assert w.tolist() == [-2, -2]


def test_inspected_captured_tensor_is_not_stale():
    flag = torch.tensor(True)
    function = tx.compile(lambda x: x + 1 if flag else x - 1)
    assert function(torch.zeros(())) == 1
    flag.fill_(False)
    assert function(torch.zeros(())) == -1


def test_branching_on_an_argument():
    function = tx.compile(lambda x: x if x.sum() > 0 else -x)
    assert [function(torch.full([2], sign)).tolist() for sign in (1.0, -2.0)] == [[1, 1], [2, 2]]
    assert counts() == (1, 1)


def test_branching_in_code_without_source_is_an_error():
    with pytest.raises(tx.Error, match="cond"):
        tx.compile(eval("lambda x: x if x.sum() > 0 else -x"))(torch.ones(2))


def test_object_argument_is_not_stale():
    @dataclasses.dataclass
    class Settings:
        scale: float
        shift: torch.Tensor

    function, settings = tx.compile(lambda x, s: x * s.scale + s.shift), Settings(2.0, torch.zeros(()))
    assert function(torch.ones(()), settings) == 2
    settings.scale, settings.shift = 3.0, torch.ones(())
    assert function(torch.ones(()), settings) == 4


def test_module_modes_and_buffers():
    ours, theirs = (torch.nn.BatchNorm1d(3) for _ in range(2))
    function = tx.compile(ours)
    for training in (True, False, True, False):
        x = torch.randn(5, 3)
        ours.train(training), theirs.train(training)
        assert_same(function(x), theirs(x))
        assert_same(ours.state_dict(), theirs.state_dict())
    assert tx.metrics.counter("traces") == 2


def test_a_counter_is_data():
    calls = 0

    @tx.compile
    def function(x):
        nonlocal calls
        calls += 1
        return x * calls

    assert [function(torch.ones(())).item() for _ in range(4)] == [1, 2, 3, 4]
    assert (calls, type(calls), counts()) == (4, int, (1, 1))


def test_written_argument_that_overlaps_another_is_an_error():
    function, x = tx.compile(lambda a, b: a.add_(1) + b), torch.zeros(4)
    assert function(x[:2], x[2:]).tolist() == [1, 1]
    with pytest.raises(tx.Error, match="shares memory"):
        function(x[:2], x[1:3])
    assert x.tolist() == [1, 1, 0, 0]


def test_compiled_function_inside_a_loop():
    double = tx.compile(lambda x: x * 2)
    assert tx.fori_loop(0, 3, lambda i, c: double(c), torch.ones(1)).item() == 8
    assert tx.metrics.counter("executions") == 1


def test_eager_option_runs_python():
    seen = []
    with tx.options(eager=True):
        total = tx.compile(lambda: tx.fori_loop(0, 3, lambda i, c: seen.append(i) or c + i, 0))()
        carry, ys = tx.scan(lambda c, x: (c + x, c), 0.0 + torch.zeros(()), torch.ones(3), reverse=True)
        assert tx.while_loop(lambda c: c < 3, lambda c: tx.cond(c > 0, lambda: c * 2, lambda: c + 1), 0) == 4
    assert (seen, total.item(), carry.item(), ys.tolist()) == ([0, 1, 2], 3, 3, [2, 1, 0])
    assert counts() == (0, 0)


def test_lower_changes_nothing():
    x, captured = torch.zeros(2), torch.zeros(2)
    tx.lower(lambda x: (x.add_(1), captured.add_(1)), x)
    assert x.tolist() == captured.tolist() == [0, 0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.GRU(4, 5, 2),
        lambda: torch.nn.LSTM(4, 5),
        lambda: torch.nn.LSTMCell(4, 5),
        lambda: torch.nn.TransformerEncoderLayer(4, 2, 8).eval(),
        lambda: torch.nn.Sequential(
            torch.nn.Linear(4, 6), torch.nn.GELU(), torch.nn.RMSNorm(6), torch.nn.LogSoftmax(-1)
        ),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_modules(make, mode):
    module, x = make(), torch.randn(3, 4)
    with mode():
        assert_same(tx.compile(module)(x), module(x))
    assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()
