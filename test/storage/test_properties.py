"""Random programs against the Python loop. TORCH_EXT_TEST_PROGRAMS sets how many."""

import os
import random

import pytest
import torch
from fuzzing.smooth_programs import random_program
from oracle import Python, assert_same

import torch_ext as tx

PROGRAMS = int(os.environ.get("TORCH_EXT_TEST_PROGRAMS", "60"))


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_loop(agrees, seed):
    program, arguments = random_program(seed)
    agrees(lambda cf, *xs: [x + 1 for x in program(cf, *xs)], *arguments, tolerance=1e-8)


def gradients_of_random_loop(cf, seed):
    program, tensors = random_program(seed)
    inputs = [x.requires_grad_() for x in tensors]
    written = inputs[3] * 1
    # Eager torch would refuse a tensor that is written after it was saved.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        results = [*program(cf, *inputs[:3], written, inputs[4]), written]
    total = sum((x * (k + x.detach().cos())).sum() for k, x in enumerate(results))
    return torch.stack(torch.autograd.grad(total, inputs, allow_unused=True, materialize_grads=True))


@pytest.mark.parametrize("seed", range(PROGRAMS // 3))
def test_gradient_of_a_random_loop(seed):
    assert_same(gradients_of_random_loop(tx, seed), gradients_of_random_loop(Python, seed), 1e-7)


def _random_view(rng, x, index):
    for _ in range(rng.randint(1, 4)):
        kind, dim = rng.randrange(7), rng.randrange(max(x.ndim, 1))
        if x.ndim == 0 or kind == 0:
            x = x.unsqueeze(dim)
        elif kind == 1:
            x = x.transpose(dim, rng.randrange(x.ndim))
        elif kind == 2:
            x = x[
                (slice(None),) * dim
                + (slice(rng.randrange(x.shape[dim]), rng.choice([None, 5, 7]), rng.randint(1, 3)),)
            ]
        elif kind == 3 and x.shape[dim]:
            x = x[(slice(None),) * dim + (index % x.shape[dim],)]
        elif kind == 4 and x.ndim > 1:
            x = x.diagonal(rng.randint(-1, 1))
        elif kind == 5:
            x = x.flatten(dim)
        elif x.shape[dim] % 2 == 0:
            x = x.unflatten(dim, (2, x.shape[dim] // 2))
        if x.numel() == 0:
            break
    return x


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_views(agrees, seed):
    def program(cf, storage):
        def body(i, total):
            rng = random.Random(seed)
            for _ in range(4):
                view = _random_view(rng, storage, i)
                weights = torch.arange(view.numel(), device=view.device).view(view.shape)
                total = total + (view * weights).sum()
                view += weights + i
            return total

        return cf.fori_loop(0, 3, body, storage.sum())

    rng = random.Random(-seed)
    shape = [rng.choice([1, 3, 4, 6, 8]) for _ in range(rng.randint(1, 4))]
    order = rng.sample(range(len(shape)), len(shape))
    agrees(program, torch.randint(100, shape).permute(order))


@pytest.mark.parametrize("seed", range(PROGRAMS // 2))
def test_random_views_of_a_tensor_with_gaps(seed):
    def read(x):
        rng = random.Random(seed)
        views = [_random_view(rng, x, 1) for _ in range(4)]
        return [(view + 1, view.expand(2, *view.shape).flatten()) for view in [*views, x.unfold(0, min(len(x), 2), 1)]]

    x = _random_view(random.Random(-seed), torch.randn(6, 8, 4), 2)
    for source in (x[None], x.expand(3, *x.shape), torch.randn(9).unfold(0, 4, 2)):
        assert_same(tx.compile(read)(source), read(source), tolerance=0)
