"""`lower(dynamic_shapes=...)`: StableHLO with dynamic dimensions."""

import pytest
import torch
import torch.nn.functional as F
import ways
from oracle import assert_same
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import torch_ext as tx

N, B = Dim("n"), Dim("b")
with torch.random.fork_rng():
    ENCODER, LSTM = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), nn.LSTM(4, 8)


def running(xs, h):
    states = []
    for x in xs:
        h = torch.tanh(x + h)
        states.append(h)
    return torch.stack(states)


def many_ops(x):
    moved = torch.cat([x, x.flip(0)]).cumsum(0), x.T.reshape(-1), F.pad(x, (0, 0, 1, 2)), x.roll(1, 0), x[::2]
    return moved, x[torch.arange(len(x)) // 2], x.argmax(0), x.softmax(0), x.sort(0)[0], x @ x.T, x.var(0)


def prefixes(xs):
    return tx.fori_loop(0, len(xs), lambda i, c: c * 0.5 + xs[i] + xs[:i].sum(0), torch.zeros(3))


def gradient(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(running(x, torch.zeros(3)).sum(), x)


CASES = {
    "by name": (running, lambda n: [(n, n + 2), (n + 2,)], {"xs": {0: N, 1: B}, "h": (B,)}),
    "derived": (lambda x, y: x[1:] - x[:-1] + y, lambda n: [(n + 1,), (n,)], ({0: N + 1}, {0: N})),
    "hints": (lambda x, y: x[1:] + y, lambda n: [(n + 1,), (n,)], ({0: Dim.AUTO}, {0: Dim.DYNAMIC})),
    "a range": (lambda x: x * 2 if 2 < len(x) < 99 else x, lambda n: [(n,)], ({0: Dim("n", min=3, max=50)},)),
    "ops": (many_ops, lambda n: [(n, 3)], ([N, None],)),
    "slices": (prefixes, lambda n: [(n, 3)], ({0: N},)),
    "gradient": (gradient, lambda n: [(n, 3)], ({0: N, 1: Dim.STATIC},)),
    "encoder": (ENCODER, lambda n: [(n + 1, n, 8)], {"src": {0: B, 1: N}}),
    "lstm": (LSTM, lambda n: [(n, n + 1, 4)], ({0: N, 1: B},)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_runs_at_other_sizes_after_refinement(name):
    function, shapes, dims = CASES[name]
    context = tx.lower(function, *map(torch.randn, shapes(9)), dynamic_shapes=dims)
    text, parameters = context.stablehlo_text(), list(context.parameter_id_tensor_mapping().values())
    assert "tensor<?" in text and "s0" in context.ir_text()
    for n in (4, 13):
        inputs = parameters[: len(shapes(n))] = list(map(torch.randn, shapes(n)))
        assert_same(
            ways.run_stablehlo(ways.refined(text, parameters), parameters), tree_leaves(function(*inputs)), 1e-4
        )


def test_containers_have_dims_in_their_own_structure():
    given = {"a": torch.ones(5), "b": [torch.ones(5, 2)]}
    context = tx.lower(lambda d: d["a"] @ d["b"][0], given, dynamic_shapes=({"b": [{0: N}], "a": {0: N}},))
    assert "tensor<?xf32>" in context.stablehlo_text() and "tensor<?x2xf32>" in context.stablehlo_text()


@pytest.mark.parametrize(
    ("function", "dims", "message"),
    [
        (lambda x, y: x + y, ({0: N}, {0: B}), "b is declared to vary freely, but the code needs it to be n"),
        (lambda x, y: x + y, ({0: N}, None), "n is declared to vary, but the code needs it to be 9"),
        (lambda x, y: x if len(x) > 5 else y, ({0: N}, None), "right only where n-6 >= 0"),
        (lambda x, y: x[1:] if len(x) > 2 else y, ({0: N}, None), "right only where n-3 >= 0"),
        (lambda x, y: x, ({0: Dim("n", max=4)}, None), r"has 9 for x.shape\[0\], which its Dim does not allow"),
        (lambda x, y: x, ({0: N}, {0: N + 1}), "has 8 for n in y.shape"),
        (lambda x, y: x, ({1: N}, None), "dimension 1 of x, whose rank is 1"),
        (lambda x, y: x, ({0: "n"}, None), "has 'n' for x.shape"),
        (lambda x, y: x, {"z": None}, "an item for each argument"),
    ],
)
def test_dims_that_the_code_or_the_example_contradicts(function, dims, message):
    with pytest.raises(tx.Error, match=message):
        tx.lower(function, torch.ones(9), torch.ones(9), dynamic_shapes=dims)


def test_a_test_of_an_automatic_dim_is_a_warning():
    with pytest.warns(tx.CaptureWarning, match=r"right only where x.shape\[0\]-6 >= 0"):
        tx.lower(lambda x: x * 2 if len(x) > 5 else x, torch.ones(9), dynamic_shapes=({0: Dim.AUTO},))


@pytest.mark.parametrize(
    "product", [lambda x: x @ x.mT, lambda x: x.transpose(0, 1) @ x[0, :2].T, lambda x: x @ x[0, 0]]
)
def test_matmul_keeps_a_size_symbolic(product):
    compiled = tx.compile(product, dynamic=True)
    tx.metrics.reset()
    for length in (5, 9, 6):
        x = torch.randn(3, length, 8)
        torch.testing.assert_close(compiled(x), product(x))
    assert tx.metrics.counter("traces") == 1
