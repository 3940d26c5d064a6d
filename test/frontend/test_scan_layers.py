"""Equal layers as one loop."""

import copy

import pytest
import torch
from oracle import assert_same
from torch import nn

import torch_ext as tx

LAYERS = {
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh()),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
    "no parameters": nn.Softsign,
}


@pytest.mark.parametrize("way", ["cpu", "compiled", "device"])
@pytest.mark.parametrize("kind", LAYERS)
def test_values_gradients_and_buffers(kind, way):
    def train(layers, x, forward):
        y = forward(x.requires_grad_())
        y.sin().sum().backward()
        return y.detach(), x.grad, [p.grad for p in layers.parameters()], list(layers.buffers())

    plain, x = nn.Sequential(*(LAYERS[kind]() for _ in range(3))), torch.randn(5, 4)
    device = tx.device() if way == "device" else "cpu"
    layers = copy.deepcopy(plain).to(device)
    wrap = tx.compile if way == "compiled" else lambda function: function
    ours = train(layers, x.to(device, copy=True), wrap(lambda x: tx.scan_layers(layers, x)))
    assert_same(ours, train(plain, x, plain), 1e-4)


def test_the_layer_is_recorded_once():
    layers = [nn.Linear(4, 4) for _ in range(6)]
    text = tx.lower(lambda x: tx.scan_layers(layers, x), torch.ones(2, 4)).stablehlo_text()
    assert (text.count("stablehlo.while"), text.count("dot_general")) == (1, 1)
    assert tx.scan_layers([], 3) == 3


def _with_hook():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([nn.Linear(2, 2), nn.Linear(2, 2, bias=False)], "differ in bias"),
        ([nn.Linear(2, 2), nn.Linear(2, 2).double()], "differ in weight"),
        ([nn.ReLU(), nn.ReLU(), nn.Tanh()], "0 and 2 differ in the class"),
        ([nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)], "negative_slope"),
        ([nn.Dropout(), nn.Dropout().eval()], "training"),
        ([nn.Linear(2, 2), _with_hook()], "hooks"),
        ([torch.relu], "sequence of modules"),
        (nn.ReLU(), "sequence of modules"),
    ],
)
def test_layers_that_differ_are_refused(layers, cause):
    with pytest.raises(tx.Error, match=cause):
        tx.scan_layers(layers, torch.ones(2))
