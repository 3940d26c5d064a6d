"""Ops and dtypes without generated code run as counted calls into ATen."""

import pytest
import torch
from oracle import assert_agrees, assert_same
from torch.special import airy_ai
from ways import compiled, directly

import torch_ext as tx
from torch_ext._dispatch import aten_call
from torch_ext._ir import fallback


def test_each_call_is_counted_and_reported():
    def program(cf, a, x):
        return cf.fori_loop(0, 5, lambda i, c: airy_ai(c * c + i + 1) @ a, x)

    assert_agrees(directly, program, torch.rand(3, 3), torch.rand(3))
    assert tx.metrics.counter("fallbacks") == 5
    assert "5 x aten.special_airy_ai.default at test_fallbacks.py" in tx.metrics.report()


@pytest.mark.parametrize(
    "step",
    [
        lambda i, c: c + torch.histogram(c, 3).hist + torch.histogram(c, 2).bin_edges[:, None],
        lambda i, c: torch.asin(torch.fft.fft(c + 2).conj() * (1 + 1j) * (i + 1)).real,
        lambda i, c: (c + 1j).acos_().imag.clamp(-2, 2),
        lambda i, c: airy_ai(c, out=c.new_empty(0)) - c,
        lambda i, c: c.view(torch.uint8).flip(0).view(torch.float32) + c.view(torch.int32).sign(),
    ],
)
@pytest.mark.parametrize("run", [directly, compiled])
def test_ops(run, step):
    assert_agrees(run, lambda cf, x: cf.fori_loop(0, 3, step, x), torch.randn(3, 3), tolerance=1e-4)
    assert tx.metrics.counter("fallbacks") > 0


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_other_dtypes(dtype):
    def program(cf, xs, out):
        def body(i, c):
            x, t = c
            out[i] = x * t + xs[i] + i
            return torch.cat([out[i, 1:], x[:1]]) / 2, t + 0.25

        return cf.fori_loop(0, 4, body, (xs[0], 0.5)), cf.fori_loop(0, 4, lambda i, c: c + xs[i], 0.0)

    assert_agrees(directly, program, torch.randn(4, 40, dtype=dtype), torch.zeros(4, 40, dtype=dtype), tolerance=0)


def test_writes_through_a_real_part():
    def program(cf, z):
        return cf.fori_loop(0, 2, lambda i, c: (z.real.add_(1), c + z.conj())[1], z * 0)

    assert_agrees(directly, program, torch.randn(3, dtype=torch.complex64))


def test_custom_op_runs_once_a_step():
    seen = []

    @torch.library.custom_op("torch_ext_test::note", mutates_args=("x",))
    def note(x: torch.Tensor, n: int) -> None:
        seen.append(x.item())
        x += n

    x = torch.zeros(())
    tx.fori_loop(0, 3, lambda i, c: note(x, 2), None)
    assert (seen, x.item()) == ([0, 2, 4], 6)


def test_float_arguments_do_not_recompile():
    x = torch.randn(5)
    for p in (1.5, 2.5):
        assert_same(
            tx.fori_loop(0, 1, lambda i, c: airy_ai(c.renorm(p, 0, 0.5)), x[None]), airy_ai(x[None].renorm(p, 0, 0.5))
        )
    assert tx.metrics.counter("compiles") == 1


def test_atens_error_arrives_as_itself():
    with pytest.raises(RuntimeError, match="ldl_factor"):
        tx.fori_loop(0, 3, lambda i, c: torch.linalg.ldl_factor_ex(c * (1 - i), check_errors=True)[0], torch.eye(2))


def test_an_op_is_tried_once_for_each_signature(monkeypatch):
    trials, original = [], fallback._result_slots
    monkeypatch.setattr(fallback, "_result_slots", lambda *args: trials.append(args[0]) or original(*args))
    aten_call._result_types_for.cache_clear()
    for k, x in [(2, torch.randn(3, 4)), (2, torch.randn(3, 4)), (3, torch.randn(3, 4)), (3, torch.randn(3, 5))]:
        assert_same(tx.compile(lambda x: x.histogram(k))(x), x.histogram(k))
    assert len(trials) == 3


def test_an_empty_product_of_bools():
    def product(a, b):
        return a @ b

    a, b = torch.ones(0, 3, dtype=torch.bool), torch.ones(3, 2, dtype=torch.bool)
    torch.testing.assert_close(tx.compile(product)(a, b), a @ b)
