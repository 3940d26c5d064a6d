"""The back end of torch.compile. Nothing here imports it, so torch finds it by its entry point."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import Python, assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_ext as tx


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    yield
    assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()
    assert not torch.compiler.is_compiling()


def ours(function, **settings):
    return torch.compile(function, backend="torch_ext", **settings)


def with_gradients(function, *arguments):
    arguments = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in arguments]
    result = function(*arguments)
    total = sum(x.sin().sum() for x in torch.utils._pytree.tree_leaves(result) if isinstance(x, torch.Tensor))
    return result, torch.autograd.grad(total, [x for x in arguments if x.requires_grad], materialize_grads=True)


def test_training_matches_eager():
    theirs = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
    mine = copy.deepcopy(theirs)
    batches = torch.randn(3, 5, 2, 6, 6)
    for model, forward in ((theirs, theirs), (mine, ours(mine, fullgraph=True))):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            optimizer.zero_grad()
            forward(batch).square().mean().backward()
            optimizer.step()
    assert_same(mine.state_dict(), theirs.state_dict(), 1e-4)
    assert tx.metrics.counter("traces") == 1


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_and_floats_that_change(dynamic):
    def function(x, eps):
        return F.layer_norm(x.view(x.shape[0] * 2, -1), [2], eps=eps)[: x.shape[0] - 1] / x.shape[0] * eps, len(x) + 1

    compiled = ours(function, dynamic=dynamic)
    for rows, eps in ((3, 0.1), (5, 0.2), (6, 0.3), (5, 0.4)):
        x = torch.randn(rows, 4)
        assert_same(compiled(x, eps), function(x, eps))


def test_storage_is_shared_as_in_eager():
    def function(x):
        y = x * 2
        return y, y[1], x[:, 1], x.add_(1), (x + 1).T

    def outcome(function):
        x = torch.arange(12.0).view(4, 3)[1:]
        y, row, column, same, turned = function(x)
        column += 10
        row *= 3
        return x, y, same is x, turned.T.view(-1)

    assert_same(outcome(ours(function)), outcome(function))


def test_a_graph_that_cannot_be_recorded_is_a_counted_fallback():
    def bump(whole, part):
        part += 1
        return whole * 2

    x = torch.tensor([0.0, 2, 3])
    assert ours(lambda x: x.nonzero().sum(), fullgraph=True)(x) == 3
    assert ours(bump)(x, x[1:]).tolist() == [0, 6, 8]
    assert tx.metrics.counter("fallbacks") == 2
    assert "a whole graph of torch.compile: aten.nonzero" in tx.metrics.report()
    tx.metrics.reset()


def test_gradients_flow_through_shared_results():
    def function(x):
        y = (x * x).T
        return y[0], y[:, 1:], x[1], y.detach()

    x = torch.randn(3, 4)
    assert_same(with_gradients(ours(function), x), with_gradients(function, x))
    assert not ours(function)(x.requires_grad_())[3].requires_grad


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x / scale


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Doubled.apply(x) * x,
        lambda x: checkpoint(lambda y: y.tanh() * x, x + 1, use_reentrant=False),
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        lambda x: x * 2 if x.sum() > 0 else x * 3,
        without_gradient,
    ],
    ids=["function", "checkpoint", "cond", "branch", "no_grad"],
)
def test_what_dynamo_captures(function):
    x = torch.randn(5)
    assert_same(with_gradients(ours(function), x), with_gradients(function, x))


def indexed(cf, x, w):
    scaled = w * 0.5
    return cf.fori_loop(1, len(x), lambda i, c: {"h": (c["h"] @ scaled + x[i] * i).tanh()}, {"h": x[0]})["h"] + 1


def until_small(cf, x, w):
    steps, y = cf.while_loop(lambda c: c[1].abs().max() > 0.1, lambda c: (c[0] + 1, c[1] * w.sigmoid()[0]), (0, x))
    return y * steps


def scanned(cf, x, w):
    total, ys = cf.scan(lambda total, row: (total + row @ w, (row.cos() * total, None)), 0.0, x, reverse=True)
    return total.view(-1, 1), ys[0]


def nested(cf, x, w):
    def body(i, c):
        return cf.cond(i % 2 == 0, lambda y: y @ w, lambda y: cf.fori_loop(0, i, lambda _, z: z.sin(), y), c)

    return cf.fori_loop(0, 4, body, x)


def written(cf, x, w):
    out = torch.zeros_like(x)

    def body(i, c):
        out[i] = c
        return c @ w

    cf.fori_loop(0, len(x), body, x[0])
    return out * 2


def sliced(cf, x, w):
    def body(i, c):
        weight, y = c
        return weight * 0.5, y + x[: i + 1].mean(0) * weight + x.T[:, i] @ w

    return cf.fori_loop(0, len(x), body, (1.0, x[0]))[1]


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("program", [sliced, indexed, until_small, scanned, nested, written])
def test_our_control_flow(program, fullgraph):
    compiled = ours(lambda x, w: program(tx, x, w), fullgraph=fullgraph)
    for rows in (4, 6):
        # A saturated tanh leaves a float32 gradient few exact digits.
        arguments = torch.randn(rows, 3) / 2, torch.randn(3, 3)
        assert_same(with_gradients(compiled, *arguments), with_gradients(lambda *a: program(Python, *a), *arguments))
    assert tx.metrics.counter("traces") == 2 or not fullgraph


@tx.composite("test.cubed")
def cubed(x):
    return x**3


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_functions_and_composites(fullgraph):
    inner, x = tx.compile(torch.tanh), torch.randn(4)
    assert_same(ours(lambda x: cubed(inner(x + 1)) * 2, fullgraph=fullgraph)(x), (x + 1).tanh() ** 3 * 2)


def test_loops_break_the_graphs_of_other_back_ends():
    def function(x):
        return tx.fori_loop(0, 3, lambda i, c: c * 2, x + 1) - 1

    assert torch.compile(function, backend="eager")(torch.ones(())) == 15
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(function, backend="eager", fullgraph=True)(torch.ones(()))


def test_one_graph_refuses_a_body_that_changes_python_state():
    seen = []
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        ours(lambda x: tx.fori_loop(0, 3, lambda i, c: seen.append(c) or c * 2, x), fullgraph=True)(torch.ones(2))


def test_a_graph_may_leave_grad_mode_changed():
    def function(x):
        y = (x * 2).T
        torch.set_grad_enabled(False)
        return y

    compiled = ours(function)
    for _ in range(2):
        with torch.enable_grad():
            assert compiled(torch.ones(2, 3, requires_grad=True)).requires_grad
            assert not torch.is_grad_enabled()


def test_a_graph_on_the_device():
    device = tx.device()
    assert ours(lambda x: (x.to(device) + 1).sum())(torch.ones(3)).item() == 6
    assert ours(lambda x: x * 2)(torch.ones((), device=device)).item() == 2


def test_modes_are_refused():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="takes no mode"):
        ours(lambda x: x + 1, mode="max-autotune")(torch.ones(2))
