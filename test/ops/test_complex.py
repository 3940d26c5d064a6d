"""Complex numbers and Fourier transforms."""

import functools
import math
import random

import pytest
import torch
from op_database import Status, compare, compiled, entries, on_device, on_xla, run_entry

import torch_ext as tx
from torch_ext import _C

DTYPES = [torch.complex64, torch.complex128]


def assert_compiles(way, function, *args, tolerance=1e-4):
    outcome = compare(way, function, args, {}, tolerance=tolerance)
    assert outcome.status == Status.COMPILED, outcome.reason


@pytest.mark.parametrize("op", random.Random(0).sample(entries(torch.complex64), 60), ids=lambda op: op.full_name)
def test_entry(op):
    outcome = run_entry(on_device, op, torch.complex64, most_samples=1)
    assert outcome.status <= (Status.REFUSED if "sparse" in op.name else Status.FALLS_BACK), outcome.reason


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("way", [compiled, on_xla])
def test_functions(way, dtype):
    def program(z, w, x):
        names = ["exp", "expm1", "log", "log1p", "log2", "sqrt", "rsqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
        names += ["sgn", "sigmoid", "abs", "angle", "reciprocal", "conj_physical"]
        mixed = z * w.conj() / (w + 2j) - 3 * x, z**w, z**2, z**-0.5, 1j * x, torch.polar(z.imag, z.real), (z * x).sum()
        return [getattr(torch, name)(z) for name in names], mixed, torch.vdot(z, w), z.view(3, 7) @ w.view(7, 3)

    z, w = torch.randn(2, 21, dtype=dtype)
    assert_compiles(way, program, z, w, torch.randn(21), tolerance=1e-5 if dtype is torch.complex64 else 1e-6)


@pytest.mark.parametrize("function", [torch.exp, torch.log, torch.sqrt, torch.abs, torch.angle, torch.tanh, torch.sgn])
def test_axes_branch_cuts_and_large_values(function):
    parts = torch.tensor([0.0, -0.0, 1, -1, 1e-20, 80, -1e30])
    z = torch.complex(*torch.cartesian_prod(parts, parts[:-1]).T)
    torch.testing.assert_close(tx.compile(function)(z), function(z), equal_nan=True)


def test_the_log_of_zero_comes_back():
    z = torch.tensor([0j, complex(math.inf, 0)])
    torch.testing.assert_close(tx.compile(lambda z: z.log().exp())(z), z)


@pytest.mark.parametrize("way", [compiled, on_device, on_xla])
def test_views_of_parts_and_conjugates_share_memory(way):
    def program(z, pairs):
        mirror = z.conj()
        z.imag[1:] *= 2
        mirror[0] += 1j
        torch.view_as_complex(pairs).mul_(z)
        z.view(torch.float32)[2] = 5
        return mirror + 0, mirror.imag + 0, torch.view_as_real(z).sum(0)

    assert_compiles(way, program, torch.randn(4, dtype=torch.complex64), torch.randn(4, 2))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_loop_and_its_gradient(dtype):
    def program(z, gain, dt):
        for k in range(12):
            z = torch.fft.ifft(torch.fft.fft(z) * torch.exp(1j * dt * gain)) + 0.1 * z.conj() * z / (k + 1)
        return z

    results = []
    for function in (program, tx.compile(program, strict=True)):
        torch.manual_seed(0)
        z, gain = (0.3 * torch.randn(16, dtype=dtype)).requires_grad_(), torch.randn(16, requires_grad=True)
        result = function(z, gain, 0.2)
        results.append((result, torch.autograd.grad((result.abs() ** 2 + result.imag).sum(), (z, gain))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert tx.metrics.counter("fallbacks") == 0


def test_lanes_that_stop_at_their_own_steps():
    def escape_times(c):
        z, count = torch.zeros_like(c), torch.zeros(c.shape)
        for _ in range(30):
            is_inside = z.abs() < 2
            z, count = torch.where(is_inside, z * z + c, z), count + is_inside
        return z, count

    assert_compiles(compiled, escape_times, torch.randn(1000, dtype=torch.complex128), tolerance=1e-7)


def _transforms(x, z):
    fft = torch.fft
    real = fft.rfft(x), fft.rfft2(x, norm="ortho"), fft.fftn(x), fft.fft(x, n=7, dim=0), fft.ihfft(x, dim=1)
    return real, fft.ifftn(z, dim=(0, 2)), fft.irfft(z, n=9, dim=1), fft.irfftn(z), fft.hfft(z), fft.fftshift(z)


@pytest.mark.parametrize("shape", [(3, 4, 6), (5, 1, 2), (2, 70, 131)], ids=str)
@pytest.mark.parametrize("way", [compiled, on_xla])
def test_transforms(way, shape):
    assert_compiles(
        way, _transforms, torch.randn(shape).double(), torch.randn(shape, dtype=torch.complex128), tolerance=1e-9
    )


def test_transforms_without_mkl(request):
    request.addfinalizer(functools.partial(_C.allow_planned_fft, True))
    _C.allow_planned_fft(False)
    assert_compiles(compiled, _transforms, torch.randn(3, 4, 6), torch.randn(3, 4, 6, dtype=torch.complex64))


def test_one_program_transforms_every_length():
    function = tx.compile(lambda x: torch.fft.ifft(torch.fft.fft(x * 1j) * x).real, dynamic=True)
    for length in (20, 33, 64):
        x = torch.randn(length)
        torch.testing.assert_close(function(x), function.__wrapped__(x), rtol=1e-4, atol=1e-4)
    assert tx.metrics.counter("compiles") == 1
