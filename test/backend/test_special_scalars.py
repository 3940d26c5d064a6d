"""Each cell of the policy table: which scalars are parameters, and that feeding one another value counts."""

import pytest
import torch
from ways import run_stablehlo

import torch_ext as tx

POLICIES = ("unless_parameter", "inline", "device_data")
IS_PARAMETER = {
    "literal": {"device_data"},
    "tensor": {"unless_parameter", "device_data"},
    "filled tensor": {"unless_parameter", "device_data"},
    "input": set(POLICIES),
}


def fed(context, replacements):
    parameters = context.parameter_id_tensor_mapping()
    parameters |= {k: torch.full_like(parameters[k], value) for k, value in replacements.items()}
    return run_stablehlo(context.stablehlo_text(), parameters.values())[0].tolist()


def built_on_the_device(kind, value, policy):
    x = torch.tensor([2.0, 3.0], device=tx.device())
    scalar = (
        value
        if kind == "literal"
        else x.new_full((), value)
        if kind == "filled tensor"
        else torch.tensor(value).to(x.device)
    )
    context = tx.LoweringContext(special_scalars=policy)
    context.build([x * scalar], [x, scalar] if kind == "input" else [x])
    return context, scalar


def lowered(kind, value, policy):
    x, scalar = torch.tensor([2.0, 3.0]), value if kind == "literal" else torch.tensor(value)
    with tx.options(special_scalars=policy):
        return (tx.lower(torch.mul, x, scalar) if kind == "input" else tx.lower(lambda x: x * scalar, x)), scalar


@pytest.mark.parametrize("make", [built_on_the_device, lowered])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", IS_PARAMETER)
@pytest.mark.parametrize("value", [0.0, 1.0, -1.0, 2.5])
def test_policy_table(make, policy, kind, value):
    context, scalar = make(kind, value, policy)
    is_parameter = policy in IS_PARAMETER[kind] or value == 2.5
    parameters = context.parameter_id_tensor_mapping()
    assert [x.tolist() for x in parameters.values()] == [[2, 3], value][: 1 + is_parameter]
    assert f"device_data={str(is_parameter).lower()}" in context.ir_text()
    assert fed(context, {}) == [2 * value, 3 * value]
    if kind != "literal":
        assert context.tensor_parameter_id(scalar) == (1 if is_parameter else -1)
    if is_parameter:
        assert fed(context, {1: 7}) == [14, 21]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("value", [1.0, 2.5])
@pytest.mark.parametrize("flag", [True, False])
def test_flag_set_by_hand(policy, value, flag):
    scalar = tx.scalar(value, device_data=flag)
    tx.sync()
    context = tx.LoweringContext(special_scalars=policy)
    context.build([scalar.neg()])
    assert (scalar.dtype, context.tensor_parameter_id(scalar)) == (torch.float32, 0 if flag else -1)
    assert fed(context, {0: 7} if flag else {}) == (-7 if flag else -value)


def test_a_constant_cannot_be_an_input():
    scalar = tx.scalar(1, device_data=False)
    with pytest.raises(tx.Error, match="device_data=False"):
        tx.LoweringContext().build([scalar + 1], [scalar])


@pytest.mark.parametrize("policy", POLICIES)
def test_carries_and_bounds_are_parameters(policy):
    upper, start = torch.tensor(1, device=tx.device()), torch.tensor(0.0, device=tx.device())
    context = tx.LoweringContext(special_scalars=policy)
    context.build([tx.fori_loop(0, upper, lambda i, c: c + 2.5, start)])
    assert fed(context, {context.tensor_parameter_id(upper): 4, context.tensor_parameter_id(start): 1}) == 11


@pytest.mark.parametrize("policy", POLICIES)
def test_equal_scalars_are_not_merged(policy):
    a, b = (torch.tensor(3.0, device=tx.device()) for _ in range(2))
    c = a.clone()
    context = tx.LoweringContext(special_scalars=policy)
    context.build([a - b * c])
    assert fed(context, {context.tensor_parameter_id(b): 5, context.tensor_parameter_id(c): 2}) == -7


@pytest.mark.parametrize("device", ["cpu", "ext"])
def test_a_constant_is_not_reused_after_its_tensor_changes(device):
    tx.device()
    scale, x = torch.tensor(1.0, device=device), torch.ones(2, device=device)
    with tx.options(special_scalars="inline"):
        function = tx.compile(lambda x: x * scale)
        for value in (1.0, 0.0, -1.0, 3.0, 1.0):
            scale.data.fill_(value)
            assert function(x).tolist() == tx.fori_loop(0, 1, lambda i, c: c * scale, x).tolist() == [value] * 2


@pytest.mark.parametrize(("policy", "most"), [("device_data", 1), ("unless_parameter", 2)])
@pytest.mark.parametrize("shift", range(4))
def test_learning_rate_through_special_values(policy, most, shift):
    rates = [0.0, 1.0, -1.0, 0.25, 0.5, 0, 1, 0.25, -1, 0.1]
    expected, target = torch.randn(4), torch.randn(4)
    w, goal = expected.to(tx.device()), target.to(tx.device())
    with tx.options(special_scalars=policy):
        for rate in rates[shift:] + rates[:shift]:
            w -= rate * (0.25 * (w - goal))
            expected -= rate * (0.25 * (expected - target))
            tx.sync()
    torch.testing.assert_close(w.cpu(), expected)
    assert tx.metrics.counter("compiles") <= most
