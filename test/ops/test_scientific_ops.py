"""Order statistics, sizes that are data, spectral factorisations, and the cost of what still falls back."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F
from op_database import Status, compare, compiled, gradients_of, on_xla
from ways import exported

import torch_ext as tx


def assert_compiles(way, function, *args):
    outcome = compare(way, function, args, {})
    assert outcome.status == Status.COMPILED, outcome.reason


@pytest.mark.parametrize("way", [compiled, on_xla])
def test_order_statistics_with_ties_and_nans(way):
    def program(x):
        running = x.cummax(1), x.cummin(0), x.logcumsumexp(1)
        return x.median(1), x[1:].nanmedian(1), x.median(), x.kthvalue(3, 1).values, x[3:].mode().values, running

    x = torch.randint(4, (6, 9)).float()
    x[0], x[1, 2], x[1, 5], x[2, :2] = math.nan, math.nan, math.nan, -math.inf
    assert_compiles(way, program, x)


def test_gradients_of_order_statistics_and_grid_sampling():
    def program(x, grid):
        sampled = F.grid_sample(x.view(1, 2, 2, 3, 2), grid, padding_mode="reflection", align_corners=False)
        flat = F.grid_sample(x.view(1, 2, 4, 3), grid[0, :1, ..., :2], align_corners=True)
        return sampled, flat, x.median(0).values, x.cummax(1).values, x.logcumsumexp(0), x.quantile(0.3)

    assert_compiles(compiled, gradients_of(program), torch.randn(4, 6), torch.randn(1, 2, 2, 2, 3))


def test_unique_in_a_loop():
    def program(x):
        total = torch.zeros(())
        for k in range(1, 9):
            values, inverse, counts = torch.unique(x % k, return_inverse=True, return_counts=True)
            total = total + (values * counts * counts).sum() + inverse[3] + (x // k).unique_consecutive().shape[0]
        return total, x.unique()

    assert_compiles(compiled, program, torch.randint(20, (30,)))


def test_a_count_of_a_mask_is_a_size():
    def program(x):
        for k in range(9):
            done = x.sum(1) > 1
            x = x + 0.2
            x[done] = torch.full((int(done.sum()), 2), -0.5) + torch.arange(done.sum().item())[:, None] / (k + 5)
        return x

    assert_compiles(compiled, program, torch.randn(11, 2))


@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 6), (4, 4)], ids=str)
def test_factorisations_export_as_composites(shape):
    def program(a):
        u, s, vh = torch.linalg.svd(a)
        inner = min(shape[-2:])
        values, vectors = torch.linalg.eigh(a @ a.mT - 1)
        products = u[..., :inner] * s[..., None, :] @ vh[..., :inner, :], u.mT @ u, vh @ vh.mT
        return (
            *torch.linalg.qr(a),
            s,
            values,
            vectors * values[..., None, :] @ vectors.mT,
            *products,
            (a @ a.mT).matrix_exp(),
        )

    a = torch.randn(shape, dtype=torch.float64)
    a[..., 1] = a[..., 0]  # so that a square one is singular
    a[..., 0, 1] += shape != (4, 4)
    text = tx.lower(program, a).stablehlo_text()
    assert all(f'"torch_ext.{name}"' in text for name in ("qr", "svd", "eigh", "matrix_exp"))
    first = 2 * (shape == (4, 4))  # QR is not unique there
    torch.testing.assert_close(exported(lambda _, a: program(a), a)[first:], program(a)[first:])


def test_integer_layers_export():
    def program(x, weight):
        plain = F.conv2d(x, weight, weight[:, 0, 0, 0], stride=2, padding=1, groups=2)
        transposed = F.conv_transpose2d(
            x.long(), weight.long(), stride=(2, 1), padding=1, output_padding=(1, 0), dilation=(1, 2), groups=2
        )
        return plain, transposed, F.hardtanh(x, -2, 3), F.max_pool2d(x, 2, padding=1)

    args = torch.randint(-99, 99, (2, 4, 5, 6), dtype=torch.int32), torch.randint(9, (4, 2, 3, 2), dtype=torch.int32)
    assert_compiles(on_xla, program, *args)


def test_a_fallback_runs_no_python_at_a_step():
    def program(x, steps):
        for _ in range(steps):
            x = torch.special.airy_ai(x)
        return x

    function, x, calls = tx.compile(program, dynamic=True), torch.randn(5), []
    torch.testing.assert_close(function(x, 30), program(x, 30))
    tx.metrics.reset()
    sys.setprofile(lambda *event: calls.append(event))
    function(x, 5000)
    sys.setprofile(None)
    assert len(calls) < 1000 and tx.metrics.counter("fallbacks") == 5000


def test_a_fallback_that_fails_raises_torchs_error():
    with pytest.raises(torch.linalg.LinAlgError, match="failed to converge"):
        tx.compile(lambda z: torch.linalg.eigh(z / 0))(torch.ones(3, 3, dtype=torch.complex64))


@pytest.mark.parametrize(("low", "high"), [(-0.75, 1.25), (0.25, 0.25)])
def test_a_histogram_between_bounds_that_are_data(low, high):
    x = torch.randn(200)
    ours = tx.compile(lambda x, ends: x.histc(7, ends[0].item(), ends[1].item()))(x, torch.tensor([low, high]))
    assert torch.equal(ours, x.histc(7, low, high)) and tx.metrics.counter("fallbacks") == 0
