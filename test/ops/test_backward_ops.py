"""What training dispatches needs no fallback: the gradients of everyday layers, and the optimizers' ops on lists."""

import copy

import pytest
import torch
from op_database import Status, compare, compiled, gradients_of, on_device
from oracle import assert_same
from torch.nn import functional

import torch_ext as tx

ACTIVATIONS = (
    *("relu", "relu6", "elu", "selu", "celu", "leaky_relu", "gelu", "silu", "mish", "softplus", "softsign", "glu"),
    *("hardtanh", "hardsigmoid", "hardswish", "hardshrink", "softshrink", "logsigmoid", "sigmoid", "tanh"),
)
LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits")
# Each takes a [4, 6] input, 6 weights, and 4 classes below 4, of which one repeats.
LAYERS = {
    **{name: lambda x, w, k, name=name: getattr(functional, name)(x * 3) for name in ACTIVATIONS},
    **{name: lambda x, w, k, name=name: getattr(functional, name)(x, w.sigmoid().expand(4, 6)) for name in LOSSES},
    "gelu by tanh": lambda x, w, k: functional.gelu(x, approximate="tanh"),
    "elu in place": lambda x, w, k: functional.elu_(x * 2),
    "prelu": lambda x, w, k: functional.prelu(x, w),
    "softmax": lambda x, w, k: x.softmax(0) + x.log_softmax(1),
    "layer_norm": lambda x, w, k: functional.layer_norm(x, [6], w, w * 2) + functional.layer_norm(x, [4, 6]),
    "weight_norm": lambda x, w, k: torch._weight_norm(x, w[:4, None], 0),
    "cross_entropy": lambda x, w, k: functional.cross_entropy(x, k, ignore_index=1, label_smoothing=0.1),
    "nll_loss": lambda x, w, k: functional.nll_loss(x, k, w.detach(), reduction="none"),
    "nll_loss of images": lambda x, w, k: functional.nll_loss(x.view(1, 6, 2, 2), k.view(1, 2, 2), w.detach().exp()),
    "binary_cross_entropy": lambda x, w, k: functional.binary_cross_entropy(x[0].sigmoid(), w.detach().sigmoid()),
    "embedding": lambda x, w, k: functional.embedding(k, x, padding_idx=1, scale_grad_by_freq=True),
    "bags of sums": lambda x, w, k: functional.embedding_bag(k.view(2, 2), x, mode="sum", per_sample_weights=x[:2, :2]),
    "bags of means": lambda x, w, k: functional.embedding_bag(k.view(2, 2), x, mode="mean", padding_idx=1),
    "bags of maxima": lambda x, w, k: functional.embedding_bag(k.view(2, 2), x, mode="max"),
    "indexing": lambda x, w, k: x[k] + x.index_select(0, k) + x.gather(1, k[:, None]) + x.take(k).sum(),
    "masked_scatter": lambda x, w, k: x.masked_scatter(k[:, None] == 1, w),
    "running sums": lambda x, w, k: x.cumsum(1) + x.sort(1).values + x.max(0).values,
    "padding": lambda x, w, k: functional.pad(x, [2, 3], "reflect") * functional.pad(x, [6, -1], "replicate"),
    "distances": lambda x, w, k: torch.cdist(x, w[None], p=3) + functional.pdist(x),
}


def assert_compiled_gradients(way, layer, dtype, tolerance):
    arguments = torch.randn(4, 6).to(dtype), torch.randn(6).to(dtype), torch.tensor([3, 1, 0, 3])
    outcome = compare(way, gradients_of(LAYERS[layer]), arguments, {}, tolerance=tolerance)
    assert outcome == (Status.COMPILED, "", True)


@pytest.mark.parametrize("layer", LAYERS)
def test_gradients(layer):
    assert_compiled_gradients(on_device, layer, torch.float32, 1e-5)


@pytest.mark.parametrize("layer", ["hardswish", "layer_norm", "cross_entropy", "embedding", "indexing"])
def test_gradients_in_compiled_code(layer):
    assert_compiled_gradients(compiled, layer, torch.float32, 1e-5)


@pytest.mark.parametrize("layer", ["gelu", "hardswish", "softmax", "layer_norm", "cross_entropy", "embedding"])
def test_gradients_in_bfloat16(layer):
    assert_compiled_gradients(on_device, layer, torch.bfloat16, 3e-2)


def test_dropouts_gradient_follows_its_draw():
    x = torch.ones(1000).to(tx.device()).requires_grad_()
    y = functional.dropout(x, 0.5)
    y.sum().backward()
    assert torch.equal(x.grad.cpu(), y.cpu()) and set(y.cpu().tolist()) == {0, 2}
    assert tx.metrics.counter("fallbacks") == 0


@pytest.mark.parametrize(
    "look_up", [lambda table, rows: table[rows], lambda table, rows: functional.embedding(rows, table)]
)
def test_the_gradient_of_a_look_up_is_one_scatter(look_up):
    table = torch.randn(50, 4).to(tx.device()).requires_grad_()
    context = tx.LoweringContext()
    context.build(torch.autograd.grad(look_up(table, torch.tensor([3, 3, 7]).to("ext")).sum(), table))
    assert context.stablehlo_text().count('stablehlo.scatter"') == 1


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, k: functional.cross_entropy(x, k + 3),
        lambda x, k: functional.binary_cross_entropy(x + 2, x),
        lambda x, k: functional.embedding_bag(k, x, k.flip(0)),
        lambda x, k: x.masked_scatter(x < 2, x[0]),
    ],
)
def test_bad_values_raise(loss):
    with pytest.raises(tx.Error, match=r"out of range|between 0 and 1|offsets|cannot fill"):
        tx.compile(loss)(torch.rand(2, 3), torch.tensor([0, 1]))


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adagrad", "Adamax"])
@pytest.mark.parametrize("place", ["device", "loop"])
def test_optimizers_on_lists(name, place):
    def train(model, x, loop):
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.1, weight_decay=0.1, foreach=True)

        def step(i, carry):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()

        with tx.options(eager=not loop):
            tx.fori_loop(0, 3, step, None)
        return list(model.parameters())

    model, x = torch.nn.Linear(3, 2), torch.randn(5, 3)
    device = tx.device() if place == "device" else "cpu"
    assert_same(train(copy.deepcopy(model).to(device), x.to(device), place == "loop"), train(model, x, False))
    assert tx.metrics.counter("fallbacks") == 0


def test_lists_of_unequal_length():
    with pytest.raises(tx.Error, match="lists of one length"):
        tx.compile(lambda x: torch._foreach_add([x, x], [x]))(torch.ones(2))


@pytest.mark.parametrize("shape", [(4, 3), (4,), (4, 1), (1, 3)], ids=str)
@pytest.mark.parametrize(("full", "reduction"), [(False, "mean"), (True, "none"), (True, "sum")])
def test_gaussian_nll_loss(shape, full, reduction):
    criterion = torch.nn.GaussianNLLLoss(full=full, eps=0.3, reduction=reduction)

    def step(mean, target, variance):
        loss = criterion(mean, target, variance)
        return loss, torch.autograd.grad(loss.sum(), (mean, variance))

    mean, target, variance = (torch.rand(x).double().requires_grad_() for x in ((4, 3), (4, 3), shape))
    compiled = tx.compile(step, strict=True)
    torch.testing.assert_close(compiled(mean, target, variance), step(mean, target, variance))
    given = tuple(x.detach() for x in (mean, target, variance))
    with pytest.raises(tx.Error, match="forward mode"):
        tx.compile(lambda *xs: torch.func.jvp(criterion, xs, xs))(*given)
    with pytest.raises(ValueError, match="negative"):
        compiled(mean, target, (variance - 1).detach().requires_grad_())
    with pytest.raises(ValueError, match="does not fit"):
        compiled(mean, target, variance.new_ones(1, 1))
