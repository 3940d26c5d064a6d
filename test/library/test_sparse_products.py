import pytest
import torch

import torch_ext as tx

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LAYOUTS = {
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "coo": torch.Tensor.to_sparse,
    "coo with repeats": lambda a: torch.sparse_coo_tensor(
        a.nonzero().T.flip(1).repeat(1, 2), a[a != 0].flip(0).repeat(2) / 2, a.shape
    ),
}


def matrix(rows, columns, dtype=torch.float64):
    dense = torch.randn(rows, columns, dtype=dtype) * (torch.rand(rows, columns) < 0.2)
    dense[1], dense[2] = 0, 0.1
    return dense


def iterated(a, x):
    for _ in range(6):
        x = torch.tanh(a.t() @ (a @ x) / 9)
    return x


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(50,), (50, 3)], ids=str)
def test_products_and_the_dense_gradient(layout, shape):
    dense, x = matrix(40, 50), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    results = tx.compile(iterated, strict=True)(LAYOUTS[layout](dense), x), iterated(dense, x)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sin().sum(), x)] for y in results))
    assert tx.metrics.counter("fallbacks") == 0


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_each_spelling_in_our_loops(backend):
    dense = matrix(6, 6, torch.float32)
    a = dense.to_sparse_csr()

    def step(a, x):
        return (
            torch.sparse.mm(a, x) / 4
            + torch.addmm(x, a, x, beta=0.5, alpha=0.1)
            + (x.T @ a).T / a.shape[0]
            + a.mv(x[:, 0])[:, None] / 5
        )

    x = torch.randn(6, 2)
    with tx.options(backend=backend):
        torch.testing.assert_close(tx.fori_loop(0, 2, lambda i, x: step(a, x), x), step(dense, step(dense, x)))
    assert tx.metrics.counter("fallbacks") == 0


def test_a_large_product_is_the_same_on_any_number_of_threads():
    a, x = matrix(900, 900, torch.float32).to_sparse_csr(), torch.randn(900)
    function, threads = tx.compile(lambda x: a @ x), torch.get_num_threads()
    shared = function(x)
    torch.set_num_threads(1)
    try:
        assert torch.equal(function(x), shared)
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(shared, a @ x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_later_changes_to_the_matrix_are_seen(layout):
    model = torch.nn.Module()
    model.a, x = LAYOUTS[layout](matrix(5, 5)), torch.randn(5, dtype=torch.float64)
    function = tx.compile(lambda x: iterated(model.a, x))
    for change in (lambda: None, lambda: model.a.values().mul_(2), lambda: model.a.add_(model.a), model.a.zero_):
        change()
        torch.testing.assert_close(function(x), iterated(model.a.to_dense(), x))
    model.a = LAYOUTS[layout](matrix(5, 5))
    torch.testing.assert_close(function(x), iterated(model.a.to_dense(), x))


def test_refusals():
    a, x = matrix(4, 4).to_sparse_csr(), torch.ones(4, dtype=torch.float64)
    broken = torch.sparse_csr_tensor([0, 1], [7], x[:1], (1, 4), check_invariants=False)
    learned = a.to_sparse_coo().requires_grad_()
    for function, cause in (
        (lambda x: (a * 2) @ x, "cannot apply"),
        (lambda x: a @ x.float(), "cannot multiply"),
        (lambda x: broken @ x, "out of range"),
        (lambda x: learned @ x, "no gradient"),
    ):
        with pytest.raises(tx.Error, match=cause):
            tx.compile(function)(x)
