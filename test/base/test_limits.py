"""What is too large is refused, and whatever fails, the next call works."""

import pytest
import torch
from processes import needs_plain_malloc, run_script

import torch_ext as tx
from torch_ext._base import limits


@pytest.fixture(autouse=True)
def _the_next_call_works():
    yield
    for device in ("cpu", tx.device()):
        assert tx.fori_loop(0, 4, lambda i, c: c + i, torch.zeros((), device=device)).item() == 6


def nested(depth, x):
    if depth == 0:
        return x + 1
    if depth % 2:
        return tx.fori_loop(0, 1, lambda i, c: nested(depth - 1, c), x)
    return tx.cond(x[0] > 5, torch.neg, lambda c: nested(depth - 1, c), x)


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_nesting(backend):
    with tx.options(backend=backend):
        assert nested(limits.MAX_NESTING, torch.zeros(2)).tolist() == [1, 1]
        with pytest.raises(tx.Error, match=r"nested deeper than the limit of 48 \(test_limits.py"):
            nested(10_000, torch.zeros(2))


def test_rank():
    x = torch.arange(8.0).view(2, *[1] * 61, 2, 2)
    assert torch.equal(tx.compile(lambda x: (x + x.flip(0)).cumsum(-1))(x), (x + x.flip(0)).cumsum(-1))
    with pytest.raises(tx.Error, match="65 dimensions, but the limit is 64"):
        tx.compile(lambda x: x[None])(x)
    with pytest.raises(tx.Error, match="65 dimensions, but the limit is 64"):
        tx.fori_loop(0, 2, lambda i, c: c, x[None])


def test_graph_size(monkeypatch):
    def endless(x):
        while True:
            x = x.sin()

    def endless_numbers(i, x):
        while True:
            i = i + 1

    monkeypatch.setattr(limits, "MAX_NODES", 500)
    with pytest.raises(tx.Error, match="limit of 500 nodes"):
        tx.compile(endless)(torch.ones(2))
    with pytest.raises(tx.Error, match="limit of 500 nodes"):
        tx.fori_loop(0, 2, endless_numbers, 0)


def test_a_long_program():
    def long(x):
        for k in range(700):
            x = (x + 0.5).sin() if k % 3 else x - x.mean()
        return x

    x = torch.randn(40, dtype=torch.float64)
    torch.testing.assert_close(tx.compile(long)(x), long(x))


@needs_plain_malloc
@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.expand(1 << 24, 1 << 24) + 1,
        lambda x: x.expand(1 << 30, 1 << 30) + 1,
        lambda x: x.expand(1 << 40).sort().values[0],
        lambda x: tx.scan(lambda c, _: (c, c), x.expand(1 << 20), x.expand(1 << 30)),
    ],
)
def test_memory_that_cannot_be_had(function, backend):
    with tx.options(backend=backend), pytest.raises((MemoryError, RuntimeError), match="memory"):
        tx.compile(function)(torch.ones(()))


def test_temporaries_whose_sum_overflows():
    def function(x):
        parts = [(x.expand(1 << 53) * k).cumsum(0) for k in range(2, 302)]
        return sum(part.flip(0) @ parts[0].cumsum(0) for part in reversed([*parts, sum(parts).cumsum(0)]))

    with pytest.raises((MemoryError, tx.Error), match="memory"):
        tx.compile(function)(torch.ones(()))


@needs_plain_malloc
def test_a_tensor_too_large_for_memory_does_not_block_the_device():
    small, huge = torch.ones(2, device=tx.device()) + 1, torch.ones(63 << 30, device=tx.device())
    if huge.nbytes <= limits.physical_bytes():
        del huge
        pytest.skip("this machine could hold it")
    with pytest.raises((MemoryError, RuntimeError), match="memory"):
        tx.sync()
    assert small.tolist() == [2, 2]
    with pytest.raises(tx.Error, match="no value"):
        huge[0].item()


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_an_exception_in_a_callback_arrives_as_itself(backend, error, monkeypatch):
    def refuse(*_):
        raise error("from the callback")

    with monkeypatch.context() as patch, tx.options(backend=backend), pytest.raises(error, match="from the callback"):
        patch.setattr("builtins.print", refuse)
        tx.while_loop(lambda c: c >= 0, lambda c: tx.debug.print("{}", c) or c + 1, 0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_one_division_that_overflows(run, dtype):
    lowest = torch.iinfo(dtype).min

    def program(cf, a, b):
        return cf.fori_loop(0, 1, lambda i, c: (c[0].div(b, rounding_mode="trunc"), c[1] % b), (a, a))

    quotient, remainder = run(program, torch.tensor([lowest], dtype=dtype), torch.tensor([-1], dtype=dtype))
    assert (quotient.item(), remainder.item()) == (lowest, 0)


@pytest.mark.parametrize(("package", "old", "needed"), [("torch", "2.9.1+cpu", "2.11"), ("llvmlite", "0.43.0", "0.50")])
def test_an_old_dependency_is_named(package, old, needed):
    output = run_script(f"""
        import {package}

        {package}.__version__ = "{old}"
        try:
            import torch_ext

            torch_ext.fori_loop(0, 2, lambda i, c: c + i, 0)
        except ImportError as error:
            print(error)
    """)
    assert " ".join(output).startswith(f"torch_ext needs {package} {needed} or later, but {old} is installed.")
