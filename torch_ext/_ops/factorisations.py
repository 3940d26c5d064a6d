"""The factorisations of matrices, and the solves with their factors, as calls of ATen's kernels.

Operands have equal batch dimensions here.
"""

import torch

from torch_ext._base.errors import UserError
from torch_ext._base.options import current_options
from torch_ext._ir.array import Array, NotLoweredError, check, constant, emit, iota, where, zeros
from torch_ext._ops.chosen_kernels import call_kernel
from torch_ext._ops.table import Rules

rules = Rules()


class LinearAlgebraError(UserError, torch.linalg.LinAlgError):  # type: ignore[misc, name-defined]
    """A matrix is singular, is not positive-definite, or is not finite."""


aten = torch.ops.aten


def require_matrices(*operands: Array) -> None:
    """Leaves operands that are not plainly valid matrices to ATen, which names the fault."""
    dtype = operands[0].dtype
    if dtype not in (torch.float32, torch.float64) or any(x.ndim < 2 or x.dtype is not dtype for x in operands):
        raise NotLoweredError


def require_square(a: Array, *others: Array) -> None:
    require_matrices(a, *others)
    if a.shape[-1] != a.shape[-2]:
        raise NotLoweredError


def transposed(a: Array) -> Array:
    return a.transpose([*range(a.ndim - 2), a.ndim - 1, a.ndim - 2])


def cholesky_factor(a: Array, upper: bool) -> Array:
    return call_kernel(aten.linalg_cholesky_ex.default, [a, upper, False], [a.shape, None])[0]


def cholesky_with_status(a: Array, upper: bool) -> tuple[Array, Array]:
    factor, status = call_kernel(aten.linalg_cholesky_ex.default, [a, upper, False], [a.shape, a.shape[:-2]])
    return factor, status.to(torch.int32)


def lu_factor(a: Array) -> tuple[Array, Array, Array]:
    shapes = [a.shape, (*a.shape[:-2], min(a.shape[-2:])), a.shape[:-2]]
    factors, pivots, status = call_kernel(aten.linalg_lu_factor_ex.default, [a, True, False], shapes)
    return factors, pivots.to(torch.int32), status.to(torch.int32)


def lu_solve(factors: Array, pivots: Array, b: Array, adjoint: bool) -> Array:
    valid = pivots.max(1).min(factors.shape[-1])
    return call_kernel(aten.linalg_lu_solve.default, [factors, valid, b, True, adjoint], [b.shape])[0]


def solve_triangular(a: Array, b: Array, upper: bool, left: bool = True, has_unit_diagonal: bool = False) -> Array:
    if b.size == 0:
        return b
    return call_kernel(aten.linalg_solve_triangular.default, [a, b, upper, left, has_unit_diagonal], [b.shape])[0]


# StableHLO has no op for those below, so on XLA they are fallbacks.


def _require_native(*operands: Array) -> None:
    require_matrices(*operands)
    if current_options().backend != "native":
        raise NotLoweredError


def _checked_finite(name: str, a: Array) -> Array:
    """ATen's iteration would fail, and a kernel must not."""
    is_finite = abs(a) < float("inf")
    check(is_finite, LinearAlgebraError, f"{name} cannot converge, because the matrix has values that are not finite")
    return where(is_finite, a, 0)


@rules.lowers("linalg_qr.", by_columns=True)
def qr(a: Array, mode: str = "reduced") -> tuple[Array, ...]:
    _require_native(a)
    if mode not in ("reduced", "complete", "r"):
        raise NotLoweredError
    *batch, rows, columns = a.shape
    inner = rows if mode == "complete" else min(rows, columns)
    shapes = [(0,) if mode == "r" else (*batch, rows, inner), (*batch, inner, columns)]
    return tuple(call_kernel(aten.linalg_qr.default, [a, mode], shapes))


@rules.lowers("_linalg_eigh.", by_columns=True)
def eigh(a: Array, triangle: str = "L", with_vectors: bool = True) -> tuple[Array, ...]:
    require_square(a)
    _require_native(a)
    if triangle not in ("L", "U"):
        raise NotLoweredError
    row, column = iota(a.shape[-2:], 0), iota(a.shape[-2:], 1)
    read = _checked_finite("linalg.eigh", where(row >= column if triangle == "L" else row <= column, a, 0))
    shapes = [a.shape[:-1], a.shape if with_vectors else None]
    results = call_kernel(aten._linalg_eigh.default, [read, triangle, with_vectors], shapes)
    return results[0], results[1] if with_vectors else zeros((0,), a.dtype)


@rules.lowers("_linalg_svd.", by_columns=True)
def svd(a: Array, is_full: bool = False, with_vectors: bool = True) -> tuple[Array, ...]:
    _require_native(a)
    *batch, rows, columns = a.shape
    inner = min(rows, columns)
    arguments = [_checked_finite("linalg.svd", a), is_full, with_vectors, None]
    if not with_vectors:
        (values,) = call_kernel(aten._linalg_svd.default, arguments, [None, (*batch, inner), None])
        return zeros((0,), a.dtype), values, zeros((0,), a.dtype)
    left, right = (rows, columns) if is_full else (inner, inner)
    shapes = [(*batch, rows, left), (*batch, inner), (*batch, right, columns)]
    return tuple(call_kernel(aten._linalg_svd.default, arguments, shapes))


@rules.lowers("linalg_matrix_exp.")
def matrix_exp(a: Array) -> Array:
    require_square(a)
    _require_native(a)
    return call_kernel(aten.linalg_matrix_exp.default, [a], [a.shape])[0]


@rules.lowers("linalg_pinv.atol_rtol_tensor")
def pinv(a: Array, *, atol: Array | None = None, rtol: Array | None = None, hermitian: bool = False) -> Array:
    _require_native(a)
    *batch, rows, columns = a.shape
    if a.size == 0:
        return zeros((*batch, columns, rows), a.dtype)
    if hermitian:
        values, left = eigh(a)
        right = transposed(left)
    else:
        left, values, right = svd(a)
    atol = constant(0, torch.float64) if atol is None else atol.to(torch.float64)
    default = constant(torch.finfo(a.dtype).eps * max(rows, columns), torch.float64)
    rtol = where(atol > 0, 0, default) if rtol is None else rtol.to(torch.float64)
    largest = abs(values).reduce("max", [len(batch)]).to(torch.float64)
    tolerance = atol.max(rtol * largest).expand(largest.shape).broadcast(values.shape, range(len(batch)))
    inverted = where(abs(values).to(torch.float64) > tolerance, 1 / values, 0)
    return emit("dot", [transposed(right) * inverted.reshape((*batch, 1, values.shape[-1])), transposed(left)])


@rules.lowers("geqrf.", by_columns=True)
def geqrf(a: Array) -> tuple[Array, ...]:
    _require_native(a)
    return tuple(call_kernel(aten.geqrf.default, [a], [a.shape, (*a.shape[:-2], min(a.shape[-2:]))]))


def _require_reflectors(vectors: Array, scales: Array) -> None:
    _require_native(vectors)
    is_like = (scales.dtype, scales.ndim + 1, scales.shape[:-1]) == (vectors.dtype, vectors.ndim, vectors.shape[:-2])
    if not is_like or scales.shape[-1] > min(vectors.shape[-2:]):
        raise NotLoweredError


@rules.lowers("linalg_householder_product.", by_columns=True)
def householder_product(vectors: Array, scales: Array) -> Array:
    _require_reflectors(vectors, scales)
    if vectors.shape[-2] < vectors.shape[-1]:
        raise NotLoweredError
    return call_kernel(aten.linalg_householder_product.default, [vectors, scales], [vectors.shape])[0]


@rules.lowers("ormqr.", by_columns=True)
def ormqr(vectors: Array, scales: Array, other: Array, left: bool = True, transpose: bool = False) -> Array:
    _require_reflectors(vectors, scales)
    require_matrices(vectors, other)
    fits = (*other.shape[:-2], other.shape[-2 if left else -1]) == vectors.shape[:-1]
    if not fits or scales.shape[-1] != min(vectors.shape[-2:]):
        raise NotLoweredError
    return call_kernel(aten.ormqr.default, [vectors, scales, other, left, transpose], [other.shape])[0]
