"""The default generator's state in recorded code. Draws match eager's in distribution only, so they are compared
with each other."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_ext as tx


@pytest.mark.parametrize("draw", [lambda: torch.rand(3), lambda: torch.poisson(torch.full((9,), 50.0))])
def test_seeding_inside_is_seeding_outside(draw):
    torch.manual_seed(7)
    expected, following = tx.compile(draw)(), torch.rand(2)
    inside = tx.compile(lambda: (torch.manual_seed(7), draw())[1])
    for _ in range(2):
        assert torch.equal(inside(), expected)
        assert torch.initial_seed() == 7 and torch.equal(torch.rand(2), following)


def test_a_seed_alone_leaves_the_generator_as_eager_does():
    tx.compile(lambda x: (torch.manual_seed(7), x + 1)[1])(torch.ones(1))
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(7).get_state())


def test_a_seed_counts_only_in_the_branch_that_is_taken():
    draw = tx.compile(lambda p: (tx.cond(p, lambda: torch.manual_seed(1) and None, lambda: None), torch.rand(3))[1])
    assert torch.equal(draw(torch.tensor(True)), draw(torch.tensor(True)))
    assert not torch.equal(draw(torch.tensor(False)), draw(torch.tensor(False)))


@pytest.mark.parametrize("keep", [lambda state: state, torch.clone])
def test_a_saved_state_repeats_the_draws(run, keep):
    def program(cf, x):
        def step(carry, row):
            state = keep(torch.get_rng_state())
            first = row + torch.rand_like(row)
            torch.set_rng_state(state)
            return carry, torch.stack([first, row + torch.rand_like(row)])

        return cf.scan(step, None, x)[1]

    if keep is torch.clone and run.__name__ == "exported":
        with pytest.raises(tx.Error, match="cannot be exported"):
            run(program, torch.zeros(3, 4))
        return
    draws = run(program, torch.zeros(3, 4))
    assert torch.equal(draws[:, 0], draws[:, 1]) and len(draws[:, 0].unique(dim=0)) == 3


def test_a_state_crosses_the_call():
    state, first = tx.compile(lambda: (torch.get_rng_state(), torch.rand(3)))()
    assert torch.equal(tx.compile(lambda state: (torch.set_rng_state(state), torch.rand(3))[1])(state), first)
    torch.set_rng_state(state)
    assert torch.equal(tx.compile(lambda: torch.rand(3))(), first)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_changes_no_draw(use_reentrant):
    def gradient(x, wrap):
        x = x.detach().requires_grad_()
        F.dropout(wrap(lambda t: F.dropout(t, 0.5).sin(), x + torch.rand(64)), 0.5).sum().backward()
        return x.grad, torch.rand(2)

    results = []
    for wrap in (lambda f, t: f(t), lambda f, t: checkpoint(f, t, use_reentrant=use_reentrant)):
        torch.manual_seed(0)
        results.append(tx.compile(gradient)(torch.ones(64), wrap))
    torch.testing.assert_close(*results)
