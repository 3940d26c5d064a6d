"""Draws are tested by goodness of fit, and `torch.distributions` beside eager's own draws."""

import math

import pytest
import torch
from torch import distributions as dist

import torch_ext as tx

COUNT = 20_000
# Kolmogorov's distance, times the root of the count, exceeds this once in 100,000 times.
LIMIT = 2.5


def drawn(function, *parameters):
    samples = tx.compile(function)(*(torch.full([COUNT], float(x), dtype=torch.float64) for x in parameters))
    assert tx.metrics.counter("fallbacks") == 0
    return samples


def assert_fits(samples, cdf, *, is_discrete=False):
    values, counts = samples.unique(return_counts=True)
    gaps = counts.cumsum(0) / COUNT - cdf(values)
    assert gaps.abs().max() * math.sqrt(COUNT) < LIMIT
    assert not is_discrete or torch.equal(values, values.round())


@pytest.mark.parametrize("shape", [0.05, 0.7, 1, 3.5, 1e4])
def test_gamma(shape):
    assert_fits(drawn(torch._standard_gamma, shape), lambda x: torch.igamma(torch.tensor(shape).double(), x))


@pytest.mark.parametrize("rate", [0.01, 3, 9.99, 10, 47, 1e6])
def test_poisson(rate):
    assert_fits(
        drawn(torch.poisson, rate), lambda k: torch.igammac(k + 1, torch.tensor(rate).double()), is_discrete=True
    )


@pytest.mark.parametrize(("count", "p"), [(1, 0.3), (19, 0.5), (20, 0.5), (300, 0.02), (300, 0.9), (50_000, 0.4)])
def test_binomial(count, p):
    table = dist.Binomial(count, torch.tensor(p).double()).log_prob(torch.arange(count + 1.0).double()).exp().cumsum(0)
    assert_fits(drawn(torch.binomial, count, p), lambda k: table[k.long()], is_discrete=True)


def test_degenerate_parameters_end():
    def draw(x):
        return torch._standard_gamma(x), torch.binomial(x, x / x), torch.poisson(x.nan_to_num(0, math.inf))

    gamma, binomial, poisson = tx.compile(draw)(torch.tensor([0, 7, math.inf, math.nan]))
    assert gamma[0] == torch.finfo().tiny and binomial[1] == 7 and poisson[0] == 0
    with pytest.raises(tx.Error, match="not negative"):
        tx.compile(torch.poisson)(torch.tensor([-1.0]))


def _matrix(p):
    return torch.eye(2) * p + 0.3


FAMILIES = {
    "Bernoulli": lambda p: dist.Bernoulli(p / 3),
    "Beta": lambda p: dist.Beta(p, 0.6),
    "Binomial": lambda p: dist.Binomial(40, p / 3),
    "Categorical": lambda p: dist.Categorical(logits=p * torch.arange(3.0)),
    "Cauchy": lambda p: dist.Cauchy(p, p),
    "Chi2": dist.Chi2,
    "ContinuousBernoulli": lambda p: dist.ContinuousBernoulli(p / 4),
    "Dirichlet": lambda p: dist.Dirichlet(p * torch.tensor([0.2, 1, 3])),
    "Exponential": dist.Exponential,
    "FisherSnedecor": lambda p: dist.FisherSnedecor(p + 2, p + 3),
    "Gamma": lambda p: dist.Gamma(p, 2.0),
    "GeneralizedPareto": lambda p: dist.GeneralizedPareto(p, p, p / 9),
    "Geometric": lambda p: dist.Geometric(p / 4),
    "Gumbel": lambda p: dist.Gumbel(p, p),
    "HalfCauchy": dist.HalfCauchy,
    "HalfNormal": dist.HalfNormal,
    "Independent": lambda p: dist.Independent(dist.Normal(p * torch.ones(2), 1.0), 1),
    "InverseGamma": lambda p: dist.InverseGamma(p + 1, p),
    "Kumaraswamy": lambda p: dist.Kumaraswamy(p, p + 1),
    "LKJCholesky": lambda p: dist.LKJCholesky(3, p),
    "Laplace": lambda p: dist.Laplace(p, p),
    "LogNormal": lambda p: dist.LogNormal(p, 0.5),
    "LogisticNormal": lambda p: dist.LogisticNormal(p * torch.ones(2), 1.0),
    "LowRankMultivariateNormal": lambda p: dist.LowRankMultivariateNormal(
        torch.zeros(2), p * torch.ones(2, 1), torch.ones(2)
    ),
    "MixtureSameFamily": lambda p: dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)), dist.Normal(p * torch.arange(2.0), 1.0)
    ),
    "Multinomial": lambda p: dist.Multinomial(9, logits=p * torch.arange(3.0)),
    "MultivariateNormal": lambda p: dist.MultivariateNormal(torch.zeros(2), _matrix(p)),
    "NegativeBinomial": lambda p: dist.NegativeBinomial(5, p / 3),
    "Normal": lambda p: dist.Normal(p, p),
    "OneHotCategorical": lambda p: dist.OneHotCategorical(logits=p * torch.arange(3.0)),
    "Pareto": lambda p: dist.Pareto(p, p + 1),
    "Poisson": lambda p: dist.Poisson(9 * p),
    "RelaxedBernoulli": lambda p: dist.RelaxedBernoulli(torch.tensor(1.5), p / 3),
    "RelaxedOneHotCategorical": lambda p: dist.RelaxedOneHotCategorical(
        torch.tensor(1.5), logits=p * torch.arange(3.0)
    ),
    "StudentT": lambda p: dist.StudentT(p + 2),
    "Uniform": lambda p: dist.Uniform(-p, p),
    "VonMises": lambda p: dist.VonMises(p, p),
    "Weibull": lambda p: dist.Weibull(p, p),
    "Wishart": lambda p: dist.Wishart(p + 4, _matrix(p)),
}


@pytest.mark.filterwarnings("ignore:Singular sample", "ignore:Low df")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_distribution_samples_and_scores_in_a_loop(name):
    family, count = FAMILIES[name], 2000

    def draw(distribution):
        # Wishart's correction draws again for a number of matrices that is data.
        return distribution.rsample([count], 0) if name == "Wishart" else distribution.sample([count])

    def step(p, _):
        samples = draw(family(p))
        return p + 0.25, (samples, family(p).log_prob(samples))

    _, (samples, scores) = tx.scan(step, torch.tensor(1.0), torch.zeros(3))
    assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()
    last = family(torch.tensor(1.5))
    torch.testing.assert_close(scores[2], last.log_prob(samples[2]), rtol=1e-3, atol=1e-3)
    ours, theirs = (x.reshape(count, -1)[:, -1].float().sort().values for x in (samples[2], draw(last)))
    places = torch.cat([ours, theirs])
    gaps = torch.searchsorted(ours, places, right=True) - torch.searchsorted(theirs, places, right=True)
    assert gaps.abs().max() / math.sqrt(2 * count) < LIMIT


@pytest.mark.parametrize("name", ["Gamma", "Beta", "Dirichlet"])
def test_the_gradient_of_rsample(name):
    def moment(p):
        return (FAMILIES[name](p).rsample([COUNT]) ** 2).mean()

    p = torch.tensor(1.5, requires_grad=True)
    ours, theirs = (torch.autograd.grad(function(p), p)[0] for function in (tx.compile(moment), moment))
    torch.testing.assert_close(ours, theirs, rtol=0.05, atol=0)
    assert tx.metrics.counter("fallbacks") == 0


def test_draws_on_xla_are_those_of_native_code():
    def draw(x):
        return torch._standard_gamma(x), torch.poisson(x), torch.binomial(x.round(), x / 40)

    results = []
    for backend in ("native", "xla"):
        torch.manual_seed(0)
        with tx.options(backend=backend):
            results.append(tx.compile(draw)(torch.linspace(0.5, 39, 50).double()))
    torch.testing.assert_close(*results)
    assert tx.metrics.counter("fallbacks") == 0
