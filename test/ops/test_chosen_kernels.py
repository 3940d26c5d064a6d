"""Convolution and linear algebra run in ATen's kernels, and pooling and upsampling in ours. None is a fallback."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_agrees, assert_same
from torch import linalg
from torch.utils._pytree import tree_leaves
from ways import compiled, directly, exported, on_device, on_xla

import torch_ext as tx


@pytest.fixture(autouse=True)
def _no_fallback():
    yield
    assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()


def with_gradients(function):
    def program(cf, *arguments):
        arguments = [x.detach().requires_grad_() for x in arguments]
        results = tree_leaves(function(*arguments))
        total = sum(x.sin().sum() for x in results if x.requires_grad)
        return [x.detach() for x in results], torch.autograd.grad(total, arguments)

    return program


def random(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


@pytest.mark.parametrize("run", [compiled, exported])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w, b: F.conv1d(x, w, b, 3, 2, 2, 2), [(2, 4, 12), (6, 2, 3), (6,)]),
        (lambda x, w: F.conv3d(x, w, None, (1, 2, 1), (0, 1, 3), groups=2), [(2, 3, 5, 4), (4, 1, 2, 3, 2)]),
        (lambda x, w, b: F.conv_transpose2d(x, w, b, (2, 1), (3, 0), 1, 2, (2, 3)), [(2, 4, 4, 3), (4, 3, 3, 2), (6,)]),
    ],
)
def test_convolution(run, function, shapes):
    assert_agrees(run, with_gradients(function), *random(*shapes), tolerance=1e-10)


def positive_definite(a):
    return a @ a.mT + torch.eye(a.shape[-1], device=a.device)


SOLVERS = {
    "cholesky": lambda a, b: torch.cholesky_solve(b, linalg.cholesky(positive_definite(a), upper=True), upper=True),
    "triangular": lambda a, b: linalg.solve_triangular(a, b.mT, upper=False, left=False),
    "solve": lambda a, b: (linalg.solve(a, b), linalg.inv(a)),
    "det": lambda a, b: (linalg.det(a), linalg.slogdet(a.mT), linalg.lu(b)),
}


@pytest.mark.parametrize("run", [on_device, exported])
@pytest.mark.parametrize("name", SOLVERS)
def test_solvers(run, name):
    assert_agrees(run, with_gradients(SOLVERS[name]), *random((2, 3, 3), (3, 2)), tolerance=1e-9)


def test_kernels_without_a_stablehlo_form():
    def function(a):
        return linalg.qr(a), linalg.svdvals(a), linalg.eigvalsh(a.mT @ a), linalg.pinv(a), (a.mT @ a / 9).matrix_exp()

    assert_agrees(compiled, with_gradients(function), *random((2, 4, 3)), tolerance=1e-9)
    with pytest.raises(tx.Error, match=r"aten::geqrf at .*test_chosen_kernels.py.* has no StableHLO form"):
        tx.lower(lambda a: torch.geqrf(a), torch.randn(3, 3)).stablehlo_text()


def test_stablehlo_has_its_own_ops():
    def function(x, a):
        return F.conv1d(x, x), linalg.solve_triangular(linalg.cholesky(a), a, upper=False)

    text = tx.lower(function, torch.randn(2, 2, 2), torch.eye(2)).stablehlo_text()
    assert all(f'"stablehlo.{name}"' in text for name in ("convolution", "cholesky", "triangular_solve"))


def test_an_invariant_kernel_leaves_the_loop():
    def function(a, x):
        return tx.fori_loop(0, 5, lambda i, c: linalg.solve(a, c), x)

    before, _, inside = tx.lower(function, torch.eye(9), torch.ones(9)).kernel_text().partition("loop:")
    assert "aten::linalg_lu_factor_ex" in before
    assert "aten::linalg_lu_solve" in inside


@pytest.mark.parametrize("run", [directly, on_xla])
@pytest.mark.parametrize(
    ("function", "message"),
    [(linalg.cholesky, "not positive-definite: its leading minor of order 2"), (linalg.inv, "singular: .* element 2")],
)
def test_errors_are_torchs_and_ours(run, function, message):
    def program(cf, steps):
        return cf.fori_loop(0, steps, lambda i, c: c + function(torch.ones(2, 2)), torch.zeros(2, 2))

    with pytest.raises(linalg.LinAlgError, match=message) as caught:
        run(program, 1)
    assert isinstance(caught.value, tx.Error)
    assert not run(program, 0).any()


@pytest.mark.parametrize("function", [linalg.svd, linalg.eigh])
def test_an_iteration_refuses_nan(function):
    with pytest.raises(linalg.LinAlgError, match="not finite"):
        tx.compile(function)(torch.full((3, 3), torch.nan))


def test_operands_that_do_not_fit():
    with pytest.raises(tx.Error, match="to have 3 channels"):
        tx.compile(F.conv2d)(torch.ones(1, 2, 4, 4), torch.ones(1, 3, 2, 2))
    with pytest.raises(tx.Error, match="square"):
        tx.compile(linalg.inv)(torch.ones(2, 3))


def test_autocast_does_not_reach_inside_a_kernel():
    x, a = torch.randn(2, 3, 4, 4), torch.randn(5, 5)
    results = F.conv2d(x.to(tx.device()), x.to(tx.device())), linalg.inv(a.to(tx.device()))
    with torch.autocast("cpu"):
        tx.sync()
    assert_same(results, (F.conv2d(x, x), linalg.inv(a)))


def test_results_have_atens_strides():
    def strides(x, a):
        x = x.contiguous(memory_format=torch.channels_last)
        return [y.stride() for y in (F.conv2d(x, x[..., :2, :2]), F.max_pool2d(x, 2), linalg.inv(a))]

    arguments = torch.randn(2, 3, 4, 4), torch.eye(3)
    assert tx.compile(strides)(*arguments) == strides(*arguments)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, (3, 2), 2, 1, (1, 2), ceil_mode=True, return_indices=True),
        lambda x: (F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool3d(x, 2, 2, 1, True), F.avg_pool2d(x, (7, 3))),
        lambda x: (F.adaptive_avg_pool2d(x, (3, 8)), F.adaptive_max_pool3d(x, (3, 2, 4), return_indices=True)),
        lambda x: (F.interpolate(x, (10, 4)), F.interpolate(x, scale_factor=1.7, mode="bicubic")),
        lambda x: F.interpolate(x, (3, 9), mode="bilinear", antialias=True),
        lambda x: F.interpolate(x[None], (2, 9, 6), mode="trilinear", align_corners=True),
        lambda x: F.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
    ],
)
def test_windows_and_norms(function):
    assert_agrees(compiled, with_gradients(function), *random((2, 4, 7, 6)), tolerance=1e-9)


def test_max_pooling_of_ties_and_nan():
    x = torch.tensor([1, 1, torch.nan, 0, -torch.inf, -torch.inf, 0, 1, torch.nan, 2, -torch.inf, -torch.inf])
    assert_agrees(exported, lambda cf, x: F.max_pool2d(x, 2, return_indices=True), x.view(1, 2, 6))


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm(training):
    def program(cf, x, mean, variance):
        return torch.native_batch_norm(x, variance * 2, None, mean, variance, training, 0.1, 1e-3)

    assert_agrees(on_device, program, torch.randn(4, 3, 2), torch.randn(3), torch.rand(3))
