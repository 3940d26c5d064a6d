"""What a run does not use gets no gradient, and hooks run."""

import pytest
import torch
from oracle import Python
from torch import nn
from torch.testing import assert_close

import torch_ext as tx


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
@pytest.mark.parametrize("inside", [False, True])
def test_only_the_branches_taken_give_gradients(steps, inside):
    def program(cf, compile):
        first, second = nn.Parameter(torch.tensor([0.0, 2.0])), nn.Parameter(torch.tensor([3.0, 4.0]))
        x = torch.ones(2, requires_grad=True)

        def loss(count):
            root = first.sqrt() if steps < 2 else first.exp()
            return cf.fori_loop(0, count, lambda i, c: cf.cond(i == 1, lambda: c * root, lambda: c * second), x).sum()

        compile(lambda n: loss(n).backward())(torch.tensor(steps)) if inside else loss(torch.tensor(steps)).backward()
        return first.grad, second.grad, x.grad

    assert_close(program(tx, tx.compile), program(Python, lambda function: function))


@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9)])
def test_heads_that_take_turns(make):
    def program(cf):
        heads = [nn.Parameter(torch.ones(2)) for _ in range(3)]
        optimizer = make(heads)

        def body(i, _):
            optimizer.zero_grad()
            cf.cond(i % 3 == 2, lambda: heads[0].square().sum(), lambda: heads[1].exp().sum()).backward()
            nn.utils.clip_grad_norm_(heads, 1.0)
            optimizer.step()

        for _ in range(2):
            cf.fori_loop(0, 5, body, None)
        return heads, [head.grad for head in heads], optimizer.state_dict()["state"]

    assert_close(program(tx), program(Python))


@pytest.mark.parametrize("inside", [False, True])
def test_hooks_on_a_grad_fn(inside):
    def loss(x):
        y = x.sin()
        y.grad_fn.register_prehook(lambda given: (given[0] * 2,))
        y.grad_fn.register_hook(lambda made, given: (made[0] + given[0],))
        return y.square().sum()

    def gradient(x, function=loss):
        return torch.autograd.grad(function(x), x)

    x = torch.arange(3.0, requires_grad=True)
    assert_close(tx.compile(gradient)(x) if inside else gradient(x, tx.compile(loss)), gradient(x))


def test_a_hook_on_the_node_of_a_loop_is_refused():
    def loss(x):
        y = tx.fori_loop(0, 2, lambda i, c: c.sin(), x)
        y.grad_fn.register_prehook(lambda given: given)
        return torch.autograd.grad(y.sum(), x)

    with pytest.raises(tx.Error, match="hook on the grad_fn"):
        tx.compile(loss)(torch.ones(2, requires_grad=True))
