"""A whole training step as a loop's body: forward, backward and a stock optimizer."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from oracle import Python, assert_same

import torch_ext as tx

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.01),
    "nesterov": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01),
    "amsgrad": functools.partial(torch.optim.Adam, lr=0.01, amsgrad=True),
    "rmsprop": functools.partial(torch.optim.RMSprop, momentum=0.5, centered=True),
}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.unused = torch.nn.Linear(3, 8), torch.nn.Linear(8, 2), torch.nn.Linear(1, 1)

    def forward(self, x):
        return self.last(self.first(x).tanh())


def clear_first(tx, steps, loss_of, model, optimizer):
    def body(i, _):
        optimizer.zero_grad()
        loss = loss_of(i)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return tx.fori_loop(0, steps, body, torch.zeros((), dtype=torch.float64))


def clear_last(tx, steps, loss_of, model, optimizer):
    def body(i, total):
        loss = loss_of(i)
        loss.backward()
        optimizer.step()
        model.zero_grad()
        return total + loss.item()

    return tx.fori_loop(0, steps, body, 0.0)


def zeros_and_clipping(tx, steps, loss_of, model, optimizer):
    def body(i, _):
        optimizer.zero_grad(set_to_none=False)
        loss_of(i).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    tx.fori_loop(0, steps, body, None)


def accumulate_in_a_branch(tx, steps, loss_of, model, optimizer):
    def update():
        optimizer.step()
        optimizer.zero_grad()

    def body(i, _):
        (loss_of(i) / 3).backward()
        tx.cond(i % 3 == 2, update, lambda: None)

    tx.fori_loop(0, steps, body, None)


def accumulate_in_a_loop(tx, steps, loss_of, model, optimizer):
    def body(i, _):
        optimizer.zero_grad()
        tx.fori_loop(0, 2, lambda j, _: loss_of(i + j).backward(), None)
        optimizer.step()

    tx.fori_loop(0, steps, body, None)


def closure(tx, steps, loss_of, model, optimizer):
    def evaluate(i):
        optimizer.zero_grad()
        (loss := loss_of(i)).backward()
        return loss

    return tx.fori_loop(0, steps, lambda i, total: total + optimizer.step(lambda: evaluate(i)).item(), 0.0)


def through_a_scan(tx, steps, loss_of, model, optimizer):
    def body(i, _):
        optimizer.zero_grad()
        start = torch.zeros((), dtype=torch.float64, device=model.last.bias.device)
        tx.scan(lambda total, j: (total.tanh() + loss_of(i + j), None), start, torch.arange(3))[0].backward()
        optimizer.step()

    tx.fori_loop(0, steps, body, None)


def parameters_as_the_carry(tx, steps, loss_of, model, optimizer):
    def body(i, parameters):
        (loss_of(i) + parameters[0].square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return parameters

    return [x.detach() for x in tx.fori_loop(0, steps, body, list(model.parameters()))]


STYLES = [clear_first, clear_last, zeros_and_clipping, accumulate_in_a_branch, accumulate_in_a_loop, closure]
STYLES += [through_a_scan, parameters_as_the_carry]


def trained(control, wrap, style, optimizer_name, runs, device="cpu"):
    """All that can be seen after each of several runs, the first of which has a fresh optimizer."""
    torch.manual_seed(0)
    model = Net().double().to(device)
    xs, ys = (torch.randn(12, 4, width, dtype=torch.float64).to(device) for width in (3, 2))
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    train = wrap(lambda steps: style(control, steps, lambda i: F.mse_loss(model(xs[i]), ys[i]), model, optimizer))
    seen = []
    for steps in runs:
        result = train(torch.tensor(steps))
        state = [optimizer.state.get(parameter, {}) for parameter in model.parameters()]
        seen.append(copy.deepcopy((result, [(x.detach(), x.grad) for x in model.parameters()], state)))
    return seen


def check(wrap, style, optimizer_name, runs, device="cpu"):
    actual = trained(tx, wrap, style, optimizer_name, runs, device)
    assert_same(actual, trained(Python, lambda f: f, style, optimizer_name, runs), 1e-9)
    assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    check(lambda f: f, clear_first, name, [5, 3])


@pytest.mark.parametrize("wrap", [lambda f: f, tx.compile])
@pytest.mark.parametrize("style", STYLES)
def test_ways_to_write_a_step(wrap, style):
    check(wrap, style, "momentum", [0, 2, 7, 4])


@pytest.mark.parametrize("style", [clear_first, accumulate_in_a_branch])
def test_on_the_device(style):
    check(lambda f: f, style, "adamw", [4, 3], tx.device())


def test_on_xla():
    with tx.options(backend="xla"):
        check(lambda f: f, accumulate_in_a_branch, "adamw", [7])


@pytest.mark.parametrize("name", ["momentum", "adamw"])
def test_a_compiled_step_without_a_loop(name):
    def once(_, i, loss_of, model, optimizer):
        optimizer.zero_grad()
        (loss := loss_of(i)).backward()
        optimizer.step()
        return loss

    def detached(wrap):
        return lambda f: (lambda g: lambda i: g(i).detach())(wrap(f))

    runs = [0, 1, 2, 3]
    assert_same(
        trained(tx, detached(tx.compile), once, name, runs),
        trained(Python, detached(lambda f: f), once, name, runs),
        1e-9,
    )
    assert tx.metrics.counter("traces") == 2, "one for the first step, and one for the others"


def test_a_compiled_step_follows_a_scheduler():
    def run(wrap):
        w = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step = wrap(lambda: (optimizer.zero_grad(), w.square().sum().backward(), optimizer.step()))
        for _ in range(4):
            step()
            scheduler.step()
        return w

    assert_same(run(tx.compile), run(lambda f: f))
    assert tx.metrics.counter("compiles") == 1


def test_an_old_gradient_keeps_its_value():
    def run(tx):
        w = torch.ones(2, requires_grad=True)
        w.grad = first = torch.full((2,), 5.0)

        def body(i, total):
            old = w.grad.view(-1)
            w.grad = None
            (w * w * i).sum().backward()
            return total + old * w.grad

        return tx.fori_loop(1, 4, body, torch.zeros(2)), w.grad, first

    assert_same(run(tx), run(Python))


def test_accumulation_is_in_place_and_runs_hooks():
    def run(tx):
        w = torch.ones(2, requires_grad=True)
        w.grad = first = torch.ones(2)
        w.register_hook(lambda gradient: gradient * 3)
        tx.fori_loop(0, 3, lambda i, _: (w * i).sum().backward(), None)
        return first, w.grad is first

    assert_same(run(tx), run(Python))


def test_leaves_of_the_body(agrees):
    def program(tx, x):
        def body(i, x):
            x = x.detach().requires_grad_()
            y = x.sin()
            y.retain_grad()
            (y * x[i]).sum().backward()
            return (x - 0.1 * x.grad + y.grad).detach()

        return tx.fori_loop(0, 3, body, x)

    agrees(program, torch.randn(3))


def test_torch_func_in_a_body():
    def program(tx, x):
        return tx.fori_loop(0, 3, lambda i, x: x - 0.1 * torch.func.grad(lambda y: (y.sin() * y).sum())(x), x)

    x = torch.randn(3)
    assert_same(program(tx, x), program(Python, x))


def test_a_gradient_that_may_be_missing():
    w = torch.ones(2, requires_grad=True)

    def body(i, total):
        tx.cond(i > 0, lambda: w.sum().backward(), lambda: None)
        return total + (0 if w.grad is None else w.grad.sum())

    assert tx.fori_loop(0, 3, body, 0.0) == 0 + 2 + 4


def test_backward_into_earlier_steps_is_an_error():
    w = torch.ones(2, requires_grad=True)

    def body(i, h):
        (h := h * w).sum().backward(retain_graph=True)
        return h

    with pytest.raises(tx.Error, match="earlier steps through carry"):
        tx.fori_loop(0, 3, body, torch.ones(2))
    assert w.grad is None
