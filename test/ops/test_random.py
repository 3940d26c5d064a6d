import math

import pytest
import torch
from ways import directly

import torch_ext as tx

DRAWS = {
    "rand": lambda x: torch.rand_like(x),
    "randn": lambda x: torch.randn_like(x),
    "randn64": lambda x: torch.randn_like(x, dtype=torch.float64),
    "uniform": lambda x: torch.empty_like(x).uniform_(-2, 3),
    "normal": lambda x: torch.normal(x + 1, 3.0),
    "exponential": lambda x: torch.empty_like(x).exponential_(2.0),
    "bernoulli": lambda x: torch.bernoulli(x + 0.3),
    "randint": lambda x: torch.randint(-3, 7, x.shape, device=x.device),
    "dropout": lambda x: torch.nn.functional.dropout(x + 1, 0.25),
    "multinomial": lambda x: torch.multinomial(x[:, None] + torch.arange(4, device=x.device), 1)[:, 0],
}

RARER_DRAWS = {
    "rand in bfloat16": lambda x: torch.rand_like(x, dtype=torch.bfloat16).float(),
    "log_normal": lambda x: torch.empty_like(x).log_normal_(0.5, 0.3),
    "cauchy": lambda x: torch.empty_like(x).cauchy_(1, 2).atan(),
    "geometric": lambda x: torch.empty_like(x).geometric_(0.3),
    "randperm": lambda x: torch.randperm(len(x)) * 100 // len(x),
    "with replacement": lambda x: torch.multinomial(torch.tensor([0.0, 1, 0, 5, 2, 0]), len(x), True),
    "without replacement": lambda x: torch.multinomial(x[:, None] + torch.arange(5) ** 2, 3)[:, 2],
}


@pytest.mark.parametrize("name", DRAWS)
def test_distribution_matches_eager(run, name):
    assert_same_distribution(run, DRAWS[name])


@pytest.mark.parametrize("name", RARER_DRAWS)
def test_rarer_distributions(name):
    assert_same_distribution(directly, RARER_DRAWS[name])


def assert_same_distribution(run, draw):
    ours = run(lambda cf, xs: cf.scan(lambda c, x: (c, draw(x)), None, xs)[1], torch.zeros(200, 100))
    theirs = draw(torch.zeros(20000))
    assert ours.dtype == theirs.dtype
    # Kolmogorov and Smirnov's distance, which for equal distributions exceeds this once in a million.
    grid = theirs.sort().values
    below = [torch.searchsorted(sample.flatten().sort().values, grid, right=True) for sample in (ours, theirs)]
    assert (below[0] - below[1]).abs().max() / 20000 < math.sqrt(math.log(2e6) / 20000)
    steps = ours.double()
    for a, b in ((steps[1:], steps[:-1]), (steps[:, 1:], steps[:, :-1])):
        assert torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs() < 0.04
    assert tx.metrics.counter("fallbacks") == 0


def test_fresh_everywhere_and_repeatable(run):
    def program(cf, xs):
        def step(c, x):
            inner = cf.fori_loop(0, 2, lambda i, d: d + torch.rand_like(d), x)
            chosen = cf.cond(inner[0] > 1, lambda: torch.rand_like(x), lambda: -torch.rand_like(x))
            return c, torch.stack([torch.rand_like(x), torch.rand_like(x), inner, chosen])

        return cf.scan(step, None, xs)[1]

    results = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        results.append(run(program, torch.zeros(5, 2, dtype=torch.float64)))
    assert torch.cat(results[:2]).unique().numel() == 2 * results[0].numel()
    assert torch.equal(results[0], results[2])


def test_draw_in_a_while_condition(run):
    def program(cf, xs):
        return cf.scan(
            lambda c, x: (c, cf.while_loop(lambda n: torch.rand_like(x) < 0.75, lambda n: n + 1, x)), None, xs
        )[1]

    assert run(program, torch.zeros(4000)).mean().item() == pytest.approx(3, abs=0.3)


def test_own_generator_gives_eager_numbers():
    generator = torch.Generator().manual_seed(3)
    ours = tx.fori_loop(0, 4, lambda i, c: c + torch.randn(3, generator=generator), torch.zeros(3))
    generator.manual_seed(3)
    torch.testing.assert_close(ours, sum(torch.randn(3, generator=generator) for _ in range(4)))


def test_recording_draws_nothing():
    state = torch.get_rng_state()
    tx.lower(lambda x: x + torch.rand(2) + torch.poisson(x) + torch.randperm(2), torch.ones(2))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("compiles_backward", [False, True])
def test_gradients_through_draws_from_a_generator_in_nested_loops(compiles_backward):
    generator = torch.Generator()

    def loss(x):
        for _ in range(12):
            for _ in range(10):
                x = (x * torch.rand(3, generator=generator)).sin() + 1
        return (x * torch.randn(3, generator=generator)).sum()

    def gradient(forward, x):
        return torch.autograd.grad(forward(x), x)[0]

    compiled = tx.compile(loss, strict=True)
    ours = tx.compile(lambda x: gradient(loss, x)) if compiles_backward else lambda x: gradient(compiled, x)
    outcomes = []
    for function in (ours, lambda x: gradient(loss, x)):
        generator.manual_seed(5)
        outcomes.append([*(function(torch.ones(3, requires_grad=True)) for _ in range(3)), generator.get_state()])
    torch.testing.assert_close(*outcomes)


def test_a_generator_is_seeded_saved_and_restored_where_the_code_does_it():
    generator = torch.Generator()

    def draws(x):
        for i in range(12):
            generator.manual_seed(i)
            state = generator.get_state()
            x = x + torch.rand(3, generator=generator)
            generator.set_state(state)
            x = x * torch.rand(3, generator=generator)
        return x

    ours = tx.compile(draws, strict=True)(torch.ones(3)), generator.get_state()
    torch.testing.assert_close(ours, (draws(torch.ones(3)), generator.get_state()))
