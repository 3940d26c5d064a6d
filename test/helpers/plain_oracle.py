"""Compares a compiled function with the Python that it is, in values and in types."""

import copy

import torch
from torch.utils._pytree import tree_flatten

import torch_ext as tx


def assert_alike(actual, expected, tolerance=1e-5):
    (ours, our_structure), (theirs, their_structure) = tree_flatten(actual), tree_flatten(expected)
    assert our_structure == their_structure
    for a, b in zip(ours, theirs, strict=True):
        assert type(a) is type(b), (a, b)
        if isinstance(b, torch.Tensor | float):
            scale = torch.as_tensor(b).detach().double().abs().nan_to_num(0, 0, 0)
            largest = float(scale.max()) if scale.numel() else 0
            is_float = isinstance(b, float) or b.is_floating_point()
            torch.testing.assert_close(a, b, rtol=0, atol=tolerance * max(largest, 1e-3) * is_float, equal_nan=True)
        else:
            assert a == b


def unrolled_loops(function, *args):
    """Returns those that a user would expect to be rolled."""
    expected = ("it is short", "it goes over a", "its last slice")
    return [x for x in tx.explain(function, *args).loops if not x.is_rolled and not x.reason.startswith(expected)]


def assert_compiles(function, *args, tolerance=1e-5, calls=2):
    """Checks the results and the arguments afterwards, that its loops are rolled, and that no Python runs."""
    assert not unrolled_loops(function, *args)
    compiled, ours, theirs = tx.compile(function, strict=True), copy.deepcopy(args), copy.deepcopy(args)
    for _ in range(calls):
        expected = function(*theirs)
        tx.metrics.reset()
        assert_alike((compiled(*ours), ours), (expected, theirs), tolerance)
        assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()
