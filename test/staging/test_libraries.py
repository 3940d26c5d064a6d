"""Loops in installed libraries, and torch's own recurrent layers and distributions."""

import pytest
import snntorch
import torch
import torch.distributions as D
import torchcrf
import torchdiffeq
from plain_oracle import assert_alike, assert_compiles
from torch import nn

import torch_ext as tx


def gradients(result, leaves):
    return torch.autograd.grad(result.square().sum(), list(leaves))


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_torchdiffeq(method):
    a = torch.tensor([[-0.1, 2.0], [-2.0, -0.1]], dtype=torch.float64)

    def solve(start, times):
        return torchdiffeq.odeint(lambda t, y: (y**3) @ a, start, times, method=method)

    start = torch.tensor([1.0, 0.5], dtype=torch.float64)
    assert_compiles(solve, start, torch.linspace(0, 3, 120, dtype=torch.float64))


def test_crf():
    crf, emissions, tags = torchcrf.CRF(5), torch.randn(120, 3, 5), torch.randint(5, (120, 3))
    mask = torch.arange(120)[:, None] < torch.tensor([120, 70, 31])
    assert_compiles(crf, emissions, tags, mask)
    assert_compiles(crf.decode, emissions, mask)
    ours, theirs = (gradients(f(emissions, tags, mask), crf.parameters()) for f in (tx.compile(crf), crf))
    assert_alike(ours, theirs, 1e-3)


def test_snntorch():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(6, 12), nn.Linear(12, 3)
            self.hidden, self.output = snntorch.Leaky(beta=0.9), snntorch.Synaptic(alpha=0.8, beta=0.7)

        def forward(self, xs):
            membrane, (current, voltage) = self.hidden.init_leaky(), self.output.init_synaptic()
            record = []
            for step in range(len(xs)):
                spikes, membrane = self.hidden(self.first(xs[step]), membrane)
                spikes, current, voltage = self.output(self.second(spikes), current, voltage)
                record.append(voltage)
            return torch.stack(record)

    network, xs = Network(), torch.rand(120, 2, 6)
    assert_compiles(network, xs)
    assert_alike(*(gradients(f(xs), network.parameters()) for f in (tx.compile(network), network)), 1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False),
        lambda: nn.RNN(3, 4, 2, batch_first=True),
        lambda: nn.GRU(3, 4, 2, bidirectional=True),
        lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(3, 5, proj_size=2),
    ],
)
@pytest.mark.parametrize("shape", [(20, 11, 3), (20, 3)])
def test_recurrent_layer_is_one_loop(make, shape):
    layer, xs = make(), torch.randn(shape)
    assert len(tx.lower(layer, xs).loop_signatures()) == layer.num_layers * (1 + layer.bidirectional)
    assert_compiles(layer, xs)
    assert_alike(*(gradients(f(xs)[0], layer.parameters()) for f in (tx.compile(layer), layer)), 1e-4)


@pytest.mark.parametrize(
    ("make", "value"),
    [
        (lambda x: D.Normal(x, x.exp()), 0.3),
        (lambda x: D.Normal(x, 0.5), 0.3),
        (lambda x: D.Bernoulli(logits=x), 1.0),
        (lambda x: D.Categorical(logits=x), 1),
        (lambda x: D.Gamma(x.exp(), 2.0), 0.3),
        (lambda x: D.Beta(x.exp(), 2.0), 0.3),
        (lambda x: D.Poisson(x.exp()), 2.0),
        (lambda x: D.Uniform(-9 - x.abs(), 9.0), 0.3),
        (lambda x: D.LogNormal(x, 1.0), 0.3),
        (lambda x: D.Independent(D.Laplace(x, 1.0), 1), [0.3, 0.1, 0.2]),
        (lambda x: D.MultivariateNormal(x, torch.eye(3) + x.outer(x)), [0.3, 0.1, 0.2]),
    ],
)
def test_distribution_with_its_checks(make, value):
    def likelihood(xs, value):
        total = 0
        for x in xs:
            total = total + make(x).log_prob(value).sum()
        return total

    arguments = torch.randn(20, 3), torch.tensor(value)
    assert all(x.is_rolled for x in tx.explain(likelihood, *arguments).loops if x.file == __file__)
    assert_alike(tx.compile(likelihood, strict=True)(*arguments), likelihood(*arguments), 1e-4)


def test_a_distribution_refuses_what_it_does_in_python():
    def function(scales):
        # The first torch.compile in a process turns the default off.
        return sum(D.Normal(0.0, scale, validate_args=True).sample() for scale in scales)

    compiled, scales = tx.compile(function), torch.ones(20)
    assert compiled(scales).isfinite()
    scales[13] = -2
    with pytest.raises(ValueError, match=r"(?s)Expected parameter scale.*-2"):
        compiled(scales)
