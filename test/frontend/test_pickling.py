"""Compiled functions are pickled and copied as what they wrap."""

import copy
import inspect
import io
import multiprocessing
import pickle

import pytest
import torch
from torch import nn

import torch_ext as tx


def halve(x):
    for _ in range(3):
        x = x / 2
    return x


@tx.compile
def decorated(x, shift=1):
    """Shifts."""
    return x + shift


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))
        self.step = tx.compile(self._step)
        self.inner = tx.compile(nn.Identity())

    def _step(self, x):
        return self.inner(x) * self.gain

    @tx.compile
    def forward(self, x):
        return self.step(x) + 1


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def saved(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


ways = pytest.mark.parametrize("copied", [pickled, saved, copy.deepcopy, copy.copy])


@ways
def test_functions(copied):
    compiled = tx.compile(halve, dynamic=False, strict=True)
    compiled(torch.ones(2))
    assert copied(decorated) is decorated
    other = copied(compiled)
    assert [other(torch.full((size,), 8.0)).sum() for size in (2, 3, 4)] == [2, 3, 4]
    assert tx.metrics.counter("compiles") == 3


@pytest.mark.parametrize("copied", [pickled, saved, copy.deepcopy])
@pytest.mark.parametrize(
    "part", [lambda model: model, tx.compile, lambda model: model.step, lambda model: model.forward]
)
def test_a_copy_has_its_own_module(copied, part):
    model, x = Filter(), torch.ones(2)
    original = part(model)
    expected = original(x).tolist()
    other = copied(original)
    model.gain.data.zero_()
    assert other(x).tolist() == expected != original(x).tolist()


def test_a_pickle_names_only_what_is_public():
    assert b"torch_ext._" not in pickle.dumps(tx.compile(halve))


def test_it_still_looks_like_its_function():
    assert (decorated.__name__, decorated.__doc__, str(inspect.signature(decorated))) == (
        "decorated",
        "Shifts.",
        "(x, shift=1)",
    )
    assert inspect.ismethod(Filter().forward)


class Halved(torch.utils.data.Dataset):
    transform = None

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.transform(torch.tensor(8.0 * index))


def test_a_loader_whose_workers_are_spawned():
    data = Halved()
    data.transform = tx.compile(halve)
    loader = torch.utils.data.DataLoader(
        data, 2, num_workers=1, multiprocessing_context=multiprocessing.get_context("spawn")
    )
    assert next(iter(loader)).tolist() == [0, 1]
