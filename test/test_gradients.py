"""A gradient through compiled code is an error. It is never dropped or wrong."""

import pytest
import torch

import torch_ext as tx


@pytest.fixture
def w():
    return torch.full((2,), 2.0, requires_grad=True)


@pytest.mark.parametrize(
    "compute",
    [
        lambda w: tx.fori_loop(0, 3, lambda i, c: c * w, torch.ones(2)),
        lambda w: tx.fori_loop(0, 0, lambda i, c: c.detach(), w),
        lambda w: tx.fori_loop(0, 3, lambda i, c: (c[1], c[2], c[2] * w), (torch.ones(2),) * 3)[0],
        lambda w: tx.scan(lambda c, x: (c * w, c), torch.ones(2), torch.ones(3))[1][-1],
        lambda w: tx.cond(torch.tensor(False), lambda: torch.ones(2), lambda: w * 2),
        lambda w: tx.compile(lambda x: x * 2)(w),
    ],
)
def test_backward_raises(w, compute):
    with pytest.raises(tx.Error, match="backward"):
        (compute(w) + w).sum().backward()
    with pytest.raises(tx.Error, match="backward"):
        torch.autograd.grad((compute(w) + w).sum(), w)


@pytest.mark.parametrize(
    "body", [lambda out, w, c: (out.add_(w), c)[1], lambda out, w, c: c.add_(w), lambda out, w, c: c.add_(w) * 2]
)
def test_backward_through_a_written_tensor_raises(w, body):
    out = torch.zeros(2)
    tx.fori_loop(0, 3, lambda i, c: body(out, w, c), out)
    with pytest.raises(tx.Error, match="backward"):
        out.sum().backward()


def test_written_tensor_is_marked_at_every_call(w):
    function = tx.compile(lambda out: out.add_(w) * 0)
    for _ in range(2):
        out = torch.zeros(2)
        function(out)
        with pytest.raises(tx.Error, match="backward"):
            out.sum().backward()


def test_only_what_depends_on_a_parameter_requires_grad(w):
    a, b, n = tx.fori_loop(
        0, 3, lambda i, c: (c[0] * w, c[1] + w.detach(), c[2] + 1), (torch.ones(2), torch.ones(2), 0)
    )
    assert (a.tolist(), a.requires_grad, b.requires_grad, n.requires_grad) == ([8, 8], True, False, False)
    with torch.no_grad():
        assert not tx.fori_loop(0, 3, lambda i, c: c * w, w).requires_grad


def test_updating_a_parameter_by_hand(w):
    with torch.no_grad():
        tx.fori_loop(0, 3, lambda i, c: w.mul_(2).new_zeros(()), torch.zeros(()))
    assert (w.tolist(), w.is_leaf) == ([16, 16], True)


@pytest.mark.parametrize(
    "train",
    [
        lambda w, opt: (w * 2).sum().backward(),
        lambda w, opt: torch.autograd.grad(w.sum(), w),
        lambda w, opt: opt.step(),
    ],
)
def test_training_in_a_body_is_refused(w, train):
    optimizer = torch.optim.SGD([w], lr=0.1, momentum=0.9)
    w.grad = torch.ones(2)
    with pytest.raises(tx.Error, match="not supported"):
        tx.fori_loop(0, 3, lambda i, c: (train(w, optimizer), c)[1], 0)
    assert w.tolist() == [2, 2]


def test_forward_mode_is_refused():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(tx.Error, match="Forward-mode"):
        tx.compile(lambda x: x * 2)(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))
