"""QR, eigenvalues, singular values and the matrix exponential.

On the native back end each is a kernel of ATen. Each also decomposes into loops, so that it exports.
"""

from typing import Any

import torch
from torch import Tensor

from torch_ext._ir.array import Array, NotLoweredError, check, constant, emit, iota, where, zeros
from torch_ext._library.api import composite
from torch_ext._library.factorisations import offer_natively, record
from torch_ext._ops import factorisations as kernels
from torch_ext._ops.chosen_kernels import require_native
from torch_ext._ops.factorisations import LinearAlgebraError, require_matrices, require_square, transposed
from torch_ext._ops.table import Rules
from torch_ext._staging.api import fori_loop, while_loop

rules = Rules()

_MOST_SWEEPS = 60
_TAYLOR_DEGREE = 18


def _identity(like: Tensor, order: int) -> Tensor:
    return torch.eye(order, dtype=like.dtype).expand(*like.shape[:-2], order, order).clone()


def _scale_of(a: Tensor) -> Tensor:
    """Returns a divisor after which squares of the elements neither overflow nor all vanish."""
    largest = a.abs().amax((-2, -1), keepdim=True)
    return largest.where(largest > 0, 1)


def _householder(a: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    rows, scale = torch.arange(a.shape[-2])[:, None], _scale_of(a)

    def reflect(k: Any, carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        q, r = carry
        head, tail = r[..., k, k][..., None, None], r[..., k][..., None].where(rows > k, 0)
        rest = tail.norm(dim=-2, keepdim=True)
        diagonal = -torch.hypot(head, rest).copysign(head)
        vector = torch.where(rows == k, 1, tail / (head - diagonal).where(rest != 0, 1))
        scaled = vector * ((diagonal - head) / diagonal).where(rest != 0, 0)
        return q - (q @ vector) @ scaled.mT, r - scaled @ (vector.mT @ r)

    q, r = fori_loop(0, min(a.shape[-2:]), reflect, (_identity(a, a.shape[-2]), a / scale))
    return q[..., :columns], r[..., :columns, :].triu() * scale


@composite("torch_ext.qr")
def qr(a: Tensor, *, complete: bool) -> tuple[Tensor, Tensor]:
    """Q with orthonormal columns and an upper triangular R with Q @ R == a, by LAPACK's reflections.

    With complete, Q is square.
    """
    return _householder(a, a.shape[-2] if complete else min(a.shape[-2:]))


def _jacobi(a: Tensor, *, is_symmetric: bool) -> tuple[Tensor, Tensor]:
    """Rotates pairs of columns until they are orthogonal, or those and rows until a symmetric matrix is diagonal.

    Returns the result and the product of the rotations. Step s takes all pairs whose numbers add up to s.
    """
    order, precision = a.shape[-1], torch.finfo(a.dtype).eps
    own = torch.arange(order)

    def rotate(step: Any, carry: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        a, vectors, has_moved = carry
        other = (step - own) % order
        if is_symmetric:
            diagonal, coupling = a.diagonal(0, -2, -1), (a + a.mT)[..., own, other] / 2
        else:
            diagonal, coupling = (a * a).sum(-2), (a * a[..., other]).sum(-2)
        limit = precision * ((diagonal * diagonal[..., other]).abs().sqrt() + precision**2)
        moves, gap = (coupling.abs() > limit) & (own != other), (diagonal[..., other] - diagonal) / 2
        tangent = (coupling / (gap.abs() + torch.hypot(gap, coupling))).where(moves, 0)
        tangent = tangent.where((gap > 0) | ((gap == 0) & (own < other)), -tangent)[..., None, :]

        def turned(x: Tensor) -> Tensor:
            return (x - tangent * x[..., other]) * (1 + tangent * tangent).rsqrt()

        return turned(turned(a).mT) if is_symmetric else turned(a), turned(vectors), has_moved | moves.any()

    def sweep(carry: Any) -> Any:
        return *fori_loop(0, order, rotate, (*carry[:2], torch.tensor(False))), carry[3] + 1

    start = a, _identity(a, order), torch.tensor(True), torch.tensor(0)
    rotated, vectors, _, _ = while_loop(lambda carry: carry[2] & (carry[3] < _MOST_SWEEPS), sweep, start)
    return rotated, vectors


@composite("torch_ext.eigh")
def eigh(a: Tensor, *, upper: bool, with_vectors: bool) -> tuple[Tensor, ...]:
    """The eigenvalues of a symmetric matrix in rising order, and with_vectors the eigenvectors as columns.

    Only the lower triangle is read, or with upper the upper one. The vectors' signs are unspecified.
    """
    a = a.mT if upper else a
    scale = _scale_of(a.tril())
    rotated, vectors = _jacobi((a.tril() + a.tril(-1).mT) / scale, is_symmetric=True)
    values, order = (rotated.diagonal(0, -2, -1) * scale[..., 0]).sort()
    return (values, vectors.take_along_dim(order[..., None, :], -1)) if with_vectors else (values,)


@composite("torch_ext.svd")
def svd(a: Tensor, *, full: bool, with_vectors: bool) -> tuple[Tensor, ...]:
    """The singular values S in falling order, or with_vectors U, S and Vh with U @ diag(S) @ Vh == a.

    With full, U and Vh are square. The vectors' signs are unspecified.
    """
    is_wide, scale = a.shape[-2] < a.shape[-1], _scale_of(a)
    columns, right = _jacobi((a.mT if is_wide else a) / scale, is_symmetric=False)
    values, order = (columns.norm(dim=-2) * scale[..., 0]).sort(descending=True)
    if not with_vectors:
        return (values,)
    columns, right = (x.take_along_dim(order[..., None, :], -1) for x in (columns, right))
    # Reflections complete the basis where a singular value is zero.
    left, r = _householder(columns, columns.shape[-2 if full else -1])
    right = right.where(r.diagonal(0, -2, -1)[..., None, :] >= 0, -right)
    return (right, values, left.mT) if is_wide else (left, values, right.mT)


@composite("torch_ext.matrix_exp")
def matrix_exp(a: Tensor) -> Tensor:
    """The sum of a's powers, each over its factorial."""
    halvings = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True).log2().ceil().nan_to_num(0, 0, 0).clamp(min=0)
    small, one = a / 2**halvings, _identity(a, a.shape[-1])
    series = fori_loop(0, _TAYLOR_DEGREE, lambda k, total: one + small @ total / (_TAYLOR_DEGREE - k), one)
    result: Tensor = fori_loop(0, halvings.max().long(), lambda k, x: (x @ x).where(halvings > k, x), series)
    return result


offer_natively("qr", kernels.qr)
offer_natively("eigh", kernels.eigh)
offer_natively("svd", kernels.svd)
offer_natively("matrix_exp", kernels.matrix_exp)


def _recorded(function: Any, kernel: Any, a: Array, **attributes: Any) -> list[Array]:
    # XLA would run the decomposition, whose vectors have other signs than torch's. So there these fall back.
    require_native()
    require_matrices(a)
    if a.size:
        return record(function, a, **attributes)
    results = kernel(a, **attributes)
    return list(results) if isinstance(results, tuple) else [results]


def _checked_finite(name: str, a: Array) -> Array:
    """ATen's iteration would fail, and a kernel must not."""
    is_finite = abs(a) < float("inf")
    check(is_finite, LinearAlgebraError, f"{name} cannot converge, because the matrix has values that are not finite")
    return where(is_finite, a, 0)


@rules.lowers("linalg_qr.", by_columns=True)
def lower_qr(a: Array, mode: str = "reduced") -> tuple[Array, ...]:
    if mode not in ("reduced", "complete", "r"):
        raise NotLoweredError
    q, r = _recorded(qr, kernels.qr, a, complete=mode == "complete")
    return zeros((0,), a.dtype) if mode == "r" else q, r


@rules.lowers("_linalg_eigh.", by_columns=True)
def lower_eigh(a: Array, triangle: str = "L", with_vectors: bool = True) -> tuple[Array, ...]:
    require_native()
    require_square(a)
    if triangle not in ("L", "U"):
        raise NotLoweredError
    row, column, upper = iota(a.shape[-2:], 0), iota(a.shape[-2:], 1), triangle == "U"
    read = _checked_finite("linalg.eigh", where(row <= column if upper else row >= column, a, 0))
    results = _recorded(eigh, kernels.eigh, read, upper=upper, with_vectors=with_vectors)
    return results[0], results[1] if with_vectors else zeros((0,), a.dtype)


@rules.lowers("_linalg_svd.", by_columns=True)
def lower_svd(a: Array, is_full: bool = False, with_vectors: bool = True) -> tuple[Array, ...]:
    require_native()
    require_matrices(a)
    results = _recorded(svd, kernels.svd, _checked_finite("linalg.svd", a), full=is_full, with_vectors=with_vectors)
    return tuple(results) if with_vectors else (zeros((0,), a.dtype), results[0], zeros((0,), a.dtype))


@rules.lowers("linalg_matrix_exp.")
def lower_matrix_exp(a: Array) -> Array:
    require_square(a)
    return record(matrix_exp, a)[0] if a.size else a


@rules.lowers("linalg_eig.", by_columns=True)
def eig(a: Array) -> tuple[Array, ...]:
    require_native()
    require_square(a)
    return kernels.eig(_checked_finite("linalg.eig", a))


rules.lowers("_linalg_eigvals.", "linalg_eigvals.")(lambda a: eig(a)[0])


@rules.lowers("linalg_pinv.atol_rtol_tensor")
def pinv(a: Array, *, atol: Array | None = None, rtol: Array | None = None, hermitian: bool = False) -> Array:
    require_matrices(a)
    *batch, rows, columns = a.shape
    if a.size == 0:
        return zeros((*batch, columns, rows), a.dtype)
    if hermitian:
        values, left = lower_eigh(a)
        right = transposed(left)
    else:
        left, values, right = lower_svd(a)
    atol = constant(0, values.dtype) if atol is None else atol.to(values.dtype)
    default = constant(torch.finfo(a.dtype).eps * max(rows, columns), values.dtype)
    rtol = where(atol > 0, 0, default) if rtol is None else rtol.to(values.dtype)
    largest = abs(values).reduce("max", [len(batch)])
    tolerance = atol.max(rtol * largest).expand(largest.shape).broadcast(values.shape, range(len(batch)))
    inverted = where(abs(values) > tolerance, 1 / values, 0)
    return emit("dot", [transposed(right) * inverted.reshape((*batch, 1, values.shape[-1])), transposed(left)])
