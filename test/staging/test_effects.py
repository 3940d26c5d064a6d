"""Prints, exceptions, and state that lasts from call to call."""

import linecache
import logging
import random
import traceback

import numpy as np
import pytest
import torch
from plain_oracle import assert_alike
from torch import nn

import torch_ext as tx

NUMBERS = iter(range(999))


def test_prints_and_logs_run_at_their_step(capsys, caplog):
    logger = logging.getLogger("a solver")

    def function(x):
        for i in range(30):
            x = x * 2
            if i % 12 == 0:
                print(f"step {i:3d}: {x[0]:.1f}", x, "%.2f" % x.sum().item(), "{}".format(i / 2), sep="|")  # noqa: UP031, UP032
                logger.warning("at %d", i)
        print("done")
        return x

    function(torch.ones(2))
    expected = capsys.readouterr().out, caplog.messages
    compiled = tx.compile(function, strict=True)
    for _ in range(2):
        caplog.clear()
        compiled(torch.ones(2))
        assert (capsys.readouterr().out, caplog.messages) == expected


def test_raise_on_the_path_taken_with_its_message():
    def function(xs):
        for i, x in enumerate(xs):
            if not x.isfinite():
                raise FloatingPointError(f"diverged at step {i}")
            assert x < 100, "too large"
        return xs.sum()

    compiled, xs = tx.compile(function, strict=True), torch.ones(50)
    assert compiled(xs) == 50
    xs[31] = torch.inf
    with pytest.raises(FloatingPointError, match="diverged at step 31"):
        compiled(xs)
    xs[7] = 200
    with pytest.raises(AssertionError, match="too large"):
        compiled(xs)


def test_a_handler_runs_when_the_program_raises():
    def function(xs, out):
        failures = 0
        for i, x in enumerate(xs):
            out[i] += 1
            try:
                out[i] += math_root(x)
            except ValueError:
                failures += 1
        return failures, out + 0

    def math_root(x):
        if x < 0:
            raise ValueError("negative")
        return x.sqrt()

    compiled = tx.compile(function)
    for xs in (torch.rand(20), torch.randn(20)):
        assert_alike(compiled(xs, torch.zeros(20)), function(xs, torch.zeros(20)))


def test_state_at_the_moment_of_an_error():
    seen = []

    @tx.compile
    def function(xs):
        for x in xs:
            if x > 11:
                raise KeyError("stop")
            seen.append(x.item())

    with pytest.raises(KeyError):
        function(torch.arange(30))
    assert seen == list(range(12))


def test_a_traceback_has_the_users_line():
    def function(x):
        for _ in range(50):
            if x.ndim:
                x = x @ torch.ones(3, 3)
        return x

    with pytest.raises(RuntimeError) as caught:
        tx.lower(function, torch.ones(2))
    frame = [x for x in traceback.extract_tb(caught.tb) if x.filename == __file__][-1]
    assert (frame.name, frame.line) == ("function", "x = x @ torch.ones(3, 3)")


@pytest.mark.parametrize("draw", [lambda: np.random.rand(), lambda: random.random(), lambda: next(NUMBERS)])
def test_what_cannot_be_repeated_names_its_line(draw):
    def function(x):
        for _ in range(20):
            x = x + draw()
        return x

    with pytest.warns(tx.CaptureWarning, match="only while the code is recorded") as caught:
        tx.compile(function)(torch.zeros(()))
    assert (caught[0].filename, caught[0].lineno) == (__file__, draw.__code__.co_firstlineno)
    with pytest.raises(tx.Error, match=rf"test_effects.py:{draw.__code__.co_firstlineno}"):
        tx.compile(function, strict=True)(torch.zeros(()))


def test_draws_of_the_first_call_are_pythons():
    def function(x):
        for _ in range(20):
            x = x * 0.5 + random.random()
        return x

    random.seed(1)
    expected = function(torch.zeros(())), random.random()
    random.seed(1)
    with pytest.warns(tx.CaptureWarning):
        assert_alike((tx.compile(function)(torch.zeros(())), random.random()), expected)


def test_a_generator_with_its_own_seed_is_no_effect():
    def function(x):
        generator = np.random.default_rng(3)
        return x + generator.normal() + random.Random(2).random()

    assert_alike(tx.compile(function, strict=True)(torch.zeros(())), function(torch.zeros(())))


def test_a_write_to_a_file_warns(tmp_path):
    def function(x):
        with open(tmp_path / "log", "a") as file:
            file.write("called\n")
        return x + 1

    with pytest.warns(tx.CaptureWarning):
        assert tx.compile(function)(torch.zeros(())) == 1
    assert (tmp_path / "log").read_text() == "called\n"


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state, self.t, self.calls, self.history = nn.LSTMCell(2, 2), None, 0.0, 0, []

    @torch.no_grad()
    def forward(self, x):
        self.state = self.cell(x * self.t, self.state)
        self.t += 0.1
        self.calls += 1
        if self.calls % 3 == 0:
            self.history.append((self.t, self.state[0].sum()))
        return self.state[0]


def test_state_that_the_function_advances_is_data():
    ours, theirs = Stream(), Stream()
    theirs.load_state_dict(ours.state_dict())
    compiled = tx.compile(ours, strict=True)
    for x in torch.randn(12, 2):
        assert_alike(compiled(x), theirs(x))
    assert_alike(*([x.state, x.t, x.calls, x.history] for x in (ours, theirs)))
    assert tx.metrics.counter("traces") == 2, "one without a state, and one with it"


def test_a_list_argument_that_only_grows_is_not_recorded_for_each_length():
    compiled, log = tx.compile(lambda log, x: log.append(x + 1)), []
    for k in range(9):
        compiled(log, torch.tensor(k))
    assert ([x.item() for x in log], tx.metrics.counter("traces")) == (list(range(1, 10)), 2)


def test_a_list_that_grows_and_is_read():
    seen = []

    @tx.compile
    def mean_so_far(x):
        seen.append(x)
        return torch.stack(seen).mean()

    assert [mean_so_far(torch.tensor(x)).item() for x in (1.0, 3.0, 8.0)] == [1, 2, 4]


scale = 2.0


def test_what_was_read_is_guarded(monkeypatch):
    offsets, table = np.zeros(2), {"shift": [1.0]}
    compiled = tx.compile(lambda x: x * scale + table["shift"][0] + float(offsets[1]))
    assert compiled(torch.ones(())) == 3
    monkeypatch.setitem(globals(), "scale", 5.0)
    assert compiled(torch.ones(())) == 6
    table["shift"][0] = 2.0
    assert compiled(torch.ones(())) == 7
    offsets[1] = 10
    assert compiled(torch.ones(())) == 17


def test_a_notebooks_cell():
    source = "def halve(x):\n    while x > 1:\n        x = x / 2\n    return x\n"
    linecache.cache["<cell 3>"] = len(source), None, source.splitlines(keepends=True), "<cell 3>"
    names = {"__name__": "__main__"}
    exec(compile(source, "<cell 3>", "exec"), names)
    assert tx.compile(names["halve"])(torch.tensor(12.0)) == 0.75
