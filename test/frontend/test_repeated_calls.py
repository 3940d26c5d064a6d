"""A repeated call is checked in C++, and must notice all that the first check would."""

import sys

import pytest
import torch
from oracle import assert_same

import torch_ext as tx


def warmed(function, *args):
    compiled = tx.compile(function)
    for _ in range(3):
        compiled(*args)
    return compiled


def test_it_enters_almost_no_python():
    x, calls = torch.ones(4), []
    compiled = warmed(lambda x, scale, n: x * scale + n, x, 2.0, 3)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        result = compiled(x, 5.0, 3)
    finally:
        sys.setprofile(None)
    assert result.tolist() == [8] * 4 and len(calls) <= 5, calls
    assert tx.metrics.counter("executions") == 4


@pytest.mark.parametrize(
    "other",
    [
        lambda x: (x.double(), x, 1),
        lambda x: (x.T, x, 1),
        lambda x: (x[1:], x[1:], 1),
        lambda x: (x._neg_view(), x, 1),
        lambda x: (x, x, 2),
        lambda x: (x, x, True),
        lambda x: (x, x, 1.5),
        lambda x: (x, x, 1),
    ],
)
def test_other_arguments(other):
    def function(a, b, k):
        return a * k - b + (a is b)

    x = torch.arange(9.0).view(3, 3)
    assert_same(warmed(function, x, x + 1, 1)(*other(x)), function(*other(x)))


def test_state_and_modes():
    layer, x = torch.nn.Linear(3, 3).requires_grad_(False), torch.ones(2, 3)
    layer.scale = 2
    compiled = warmed(lambda x: layer(x) * layer.scale + torch.ones(()), x)
    layer.scale = 3
    layer.bias.data = torch.zeros(3)
    assert_same(compiled(x), layer(x) * 3 + 1)
    compiled(x)
    with torch.autocast("cpu"):
        assert compiled(x).dtype is torch.bfloat16
    assert compiled(x.clone().requires_grad_()).requires_grad
    compiled(x), compiled(x)
    layer.weight.requires_grad_()
    assert compiled(x).requires_grad


def test_an_error_is_the_usual_one():
    compiled = warmed(lambda x, i: x[i], torch.ones(3), torch.tensor([1]))
    with pytest.raises(IndexError, match="7"):
        compiled(torch.ones(3), torch.tensor([7]))
