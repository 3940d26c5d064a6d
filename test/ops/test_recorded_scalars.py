"""Each float among the arguments of torch's own samples, as a recorded number."""

import os
import random

import pytest
import torch
from op_database import Status, compare, entries
from torch.utils._pytree import tree_flatten

import torch_ext as tx

ENTRIES = entries(torch.float32)
# TORCH_EXT_TEST_ALL_OPS=1 tries every entry.
CHOSEN = ENTRIES if os.environ.get("TORCH_EXT_TEST_ALL_OPS") else random.Random(0).sample(ENTRIES, 150)


def flattened(args, kwargs):
    return tree_flatten((args, kwargs), is_leaf=lambda x: isinstance(x, torch.Size))


def as_arguments(function, args, kwargs):
    """Floats are arguments of a compiled function, so Python can have their values."""
    leaves, structure = flattened(args, kwargs)
    positions = [k for k, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor | float)]

    def call(*given):
        changed = dict(zip(positions, given, strict=True))
        args, kwargs = structure.unflatten([changed.get(k, leaf) for k, leaf in enumerate(leaves)])
        return function(*args, **kwargs)

    return tx.compile(call)(*(leaves[k] for k in positions)), args


def as_items(function, args, kwargs):
    """Floats come from `.item()`, so only the running program knows them."""
    leaves, structure = flattened(args, kwargs)

    def call(boxed):
        given = [box.item() if type(leaf) is float else leaf for box, leaf in zip(boxed, leaves, strict=True)]
        args, kwargs = structure.unflatten(given)
        return function(*args, **kwargs)

    boxes = [torch.tensor(leaf, dtype=torch.float64) if type(leaf) is float else None for leaf in leaves]
    return tx.compile(call)(boxes), args


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", CHOSEN, ids=lambda op: op.full_name)
def test_floats_as_recorded_numbers(op):
    samples = {}
    for sample in op.sample_inputs("cpu", torch.float32):
        leaves, structure = flattened((sample.input, *sample.args), sample.kwargs)
        if any(type(leaf) is float for leaf in leaves):
            samples.setdefault((str(structure), tuple(map(type, leaves))), sample)
    for sample in list(samples.values())[:4]:
        arguments = op.op, (sample.input, *sample.args), sample.kwargs
        has_values = "empty" not in op.name
        outcome = compare(as_arguments, *arguments, has_values=has_values)
        depends_on_data = "DataDependenceError" in outcome.reason or "sparse" in op.name
        assert outcome.status <= Status.FALLS_BACK or depends_on_data, f"{outcome.reason} for {sample.summary()}"
        outcome = compare(as_items, *arguments, has_values=has_values)
        assert outcome.status <= Status.REFUSED, f"{outcome.reason} for {sample.summary()}"
