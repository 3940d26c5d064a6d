"""What cannot be honoured is an error that names the cause, the user's line and the remedy."""

import pickle
import re

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline

import torch_ext as tx


@pytest.fixture(autouse=True)
def _library_stays_usable():
    yield
    assert tx.fori_loop(0, 3, lambda i, c: c + i, torch.zeros(1)).item() == 3
    assert torch.ones(2).sum().item() == 2


def message_of(function, *args, error=tx.Error):
    with pytest.raises(error) as caught:
        function(*args)
    assert isinstance(caught.value, tx.Error)
    assert re.search(r"\(test_errors\.py:\d+\)", str(caught.value))
    return re.sub(r"py:\d+", "py:N", str(caught.value))


def test_carry_mismatch_lists_every_leaf():
    init = {"h": torch.zeros(8, 256), "n": torch.tensor(0), "fine": torch.ones(1)}
    message = message_of(tx.fori_loop, 0, 3, lambda i, c: {**c, "h": c["h"][:, 1:], "n": c["n"] / 2}, init)
    assert_expected_inline(
        message,
        """\
fori_loop's body must return what it was given (test_errors.py:N).
  carry["h"]: given float32[8, 256], returned float32[8, 255]
  carry["n"]: given int64[], returned float32[]
Give init these shapes and dtypes, or convert the result inside the body.""",
    )


def test_carry_structure_mismatch():
    message = message_of(tx.while_loop, lambda c: c[0] < 1, lambda c: c[0], (torch.zeros(()), 1))
    assert_expected_inline(
        message,
        """\
while_loop's body must return what it was given (test_errors.py:N).
  carry: given (*, *), returned *
Return the same structure: the same containers, lengths and keys.""",
    )


def test_branch_mismatch():
    x = torch.ones(2)
    assert_expected_inline(
        message_of(tx.cond, x[0] > 0, lambda: (x, x), lambda: (x, x.long())),
        """\
cond's branches must return the same (test_errors.py:N).
  result[1]: on_true gives float32[2], on_false gives int64[2]
Convert or reshape the result inside one of the branches.""",
    )


def test_the_index_as_a_key():
    assert_expected_inline(
        message_of(tx.fori_loop, 0, 3, lambda i, c: {0: c}[i], 0),
        """\
Python's use of a recorded number needs a value that is known only when the compiled code runs (test_errors.py:N).
It depends on the loop, on an argument, on a random draw, or on a tensor that the body writes.
Only code whose source Python can find is converted. In other code, choose with torch_ext.cond or torch.where.""",
    )


def test_an_int_that_no_float_holds_cannot_start_a_float_carry():
    assert "a Python int, returned a Python float" in message_of(tx.fori_loop, 0, 3, lambda i, c: c + 0.5, 2**60 + 1)


def test_a_fraction_cannot_start_an_integer_carry():
    assert "a Python float, returned int64[]" in message_of(tx.fori_loop, 0, 3, lambda i, c: torch.tensor(1), 0.5)


@pytest.mark.parametrize(
    "inspect",
    [
        lambda i, c: c.numpy(),
        lambda i, c: np.asarray(c),
        lambda i, c: {0: 1}.get(i),
        lambda i, c: torch.zeros(i),
        lambda i, c: torch.arange(i),
        lambda i, c: c.roll(i),
        lambda i, c: c.repeat(i),
        lambda i, c: c.repeat_interleave(c.long()),
    ],
)
def test_python_cannot_look_at_what_depends_on_the_loop(inspect):
    assert "torch.where" in message_of(tx.fori_loop, 0, 3, lambda i, c: (inspect(i, c), c)[1], torch.ones(3))


def test_python_can_look_at_what_does_not():
    mask, scale = torch.tensor([True, False, True]), torch.tensor(2.0)

    def body(i, c):
        return c * float(scale) + sum(mask.tolist()) + c[mask].sum() if mask.any() and scale.item() > 1 else c

    assert tx.fori_loop(0, 2, body, torch.ones(3)).tolist() == [26, 26, 26]


def test_a_test_of_what_the_body_writes_later_is_staged():
    flag = torch.tensor(True)

    def body(i, c):
        c = c + 1 if flag else c
        flag.fill_(False)
        return c

    assert tx.fori_loop(0, 3, body, torch.zeros(1)) == 1
    assert not flag


@pytest.mark.parametrize(
    "read",
    [
        lambda xs, i: xs[i],
        lambda xs, i: xs[-i - 1],
        lambda xs, i: xs.index_select(0, i.reshape(1))[0],
        lambda xs, i: xs[torch.arange(2) + i - 1][0],
        lambda xs, i: xs.gather(0, torch.full((2,), i))[0],
        lambda xs, i: xs.clone().index_fill(0, i, 0)[0],
        lambda xs, i: (xs[i], xs[0])[1],
    ],
)
def test_index_out_of_range(read):
    xs = torch.ones(4)
    message = message_of(tx.fori_loop, 0, 9, lambda i, c: c + read(xs, i), 0.0, error=IndexError)
    assert re.match(r"Index (4|-5) is out of range for dimension 0 with size 4", message)


def test_run_time_error_points_to_the_line_of_its_own_call():
    xs = torch.ones(2)
    lines = set()

    def first(i, c):
        return c + xs[i]

    def second(i, c):
        return c + xs[i]

    for body in (first, second):
        with pytest.raises(IndexError) as caught:
            tx.fori_loop(0, 3, body, 0.0)
        lines.add(str(caught.value))
    assert len(lines) == 2
    assert tx.metrics.counter("compiles") == 1


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero(divide):
    message_of(tx.fori_loop, 0, 4, lambda i, c: divide(c, c * 0 + 2 - i), torch.arange(20), error=ZeroDivisionError)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tx.fori_loop(0, 2.5, lambda i, c: c, 0), "upper must be an int"),
        (lambda: tx.fori_loop(torch.zeros(2), 2, lambda i, c: c, 0), "is float32[2]"),
        (lambda: tx.fori_loop(0, 2, 3, 0), "body must be a function"),
        (lambda: tx.fori_loop(0, 2, lambda i, c: c, {"a": np.zeros(2)}), 'carry["a"] is a ndarray'),
        (lambda: tx.fori_loop(0, 2, lambda i, c: None, torch.ones(1)), "returned None"),
        (lambda: tx.fori_loop(0, 2, lambda i, c: c, 2**70), "int64"),
        (lambda: tx.fori_loop(0, 2, lambda i, c: c, torch.ones(2, device="meta")), "on meta"),
        (lambda: tx.fori_loop(0, 2, lambda i, c: c, torch.ones(2).to_sparse()), "sparse"),
        (lambda: tx.fori_loop(0, 2, lambda i, c: c + torch.ones(3), torch.ones(2)), "[2] and [3]"),
        (lambda: tx.fori_loop(0, 2, lambda i, c: c @ c, torch.ones(2, 3)), "[2, 3] and [2, 3]"),
        (lambda: tx.fori_loop(0, 2, lambda i, c: c.add_(0.5), torch.arange(2)), "cannot write"),
        (lambda: tx.fori_loop(0, 2, lambda i, c: c[i / 2], torch.ones(2)), "is a float"),
        (lambda: tx.fori_loop(0, 2, lambda i, c: i.add_(1), 0), "Numbers are values"),
        (lambda: tx.fori_loop(0, 2, lambda i, c: c.t_(), torch.ones(2, 2)), "changes the shape"),
        (lambda: tx.fori_loop(0, 2, lambda i, c: (c[1:].add_(c[:-1]), c)[1], torch.ones(4)), "other positions"),
        (lambda: tx.while_loop(lambda c: c > 0, lambda c: c, torch.ones(2)), "one bool, but is bool[2]"),
        (lambda: tx.scan(lambda c, x: c, 0, torch.ones(2)), "pair (carry, y)"),
        (lambda: tx.scan(lambda c, x: (c, x), 0, (torch.ones(2), torch.ones(3))), "xs[0] has 2, xs[1] has 3"),
        (lambda: tx.scan(lambda c, x: (c, x), 0, torch.ones(())), "0-dim"),
        (lambda: tx.cond(torch.ones(()), lambda: 1, lambda: 2), "one bool"),
        (lambda: tx.compile(3), "function or a module"),
        (lambda: tx.options(special_scalars="never").__enter__(), "'device_data'"),
        (lambda: tx.metrics.counter("nothing"), "'compiles'"),
    ],
)
def test_bad_input(call, words):
    assert words in message_of(call)


def test_an_exception_in_the_body_arrives_as_itself():
    def body(i, c):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        tx.fori_loop(0, 2, lambda i, c: tx.fori_loop(0, 2, body, c), 0)


def test_errors_cross_processes():
    with pytest.raises(IndexError) as caught:
        tx.fori_loop(0, 2, lambda i, c: c[i + 5] + c, torch.ones(2))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
