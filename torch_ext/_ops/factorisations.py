"""The factorisations of matrices, and the solves with their factors, as calls of ATen's kernels.

Operands have equal batch dimensions here.
"""

import torch

from torch_ext._base.errors import UserError
from torch_ext._ir.array import Array, NotLoweredError, Shape
from torch_ext._ops.chosen_kernels import call_kernel, require_native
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


def qr(a: Array, complete: bool) -> tuple[Array, ...]:
    *batch, rows, columns = a.shape
    inner = rows if complete else min(rows, columns)
    shapes = [(*batch, rows, inner), (*batch, inner, columns)]
    return tuple(call_kernel(aten.linalg_qr.default, [a, "complete" if complete else "reduced"], shapes))


def eigh(a: Array, upper: bool, with_vectors: bool) -> tuple[Array, ...]:
    shapes = [a.shape[:-1], a.shape if with_vectors else None]
    return tuple(call_kernel(aten._linalg_eigh.default, [a, "U" if upper else "L", with_vectors], shapes))


def eig(a: Array) -> tuple[Array, ...]:
    return tuple(call_kernel(aten.linalg_eig.default, [a], [a.shape[:-1], a.shape], a.dtype.to_complex()))


def svd(a: Array, full: bool, with_vectors: bool) -> tuple[Array, ...]:
    *batch, rows, columns = a.shape
    inner = min(rows, columns)
    left, right = (rows, columns) if full else (inner, inner)
    shapes: list[Shape | None] = [(*batch, rows, left), (*batch, inner), (*batch, right, columns)]
    kept = shapes if with_vectors else [None, shapes[1], None]
    return tuple(call_kernel(aten._linalg_svd.default, [a, full, with_vectors, None], kept))


def matrix_exp(a: Array) -> Array:
    return call_kernel(aten.linalg_matrix_exp.default, [a], [a.shape])[0]


def _require_native(*operands: Array) -> None:
    require_matrices(*operands)
    require_native()


@rules.lowers("linalg_ldl_factor_ex.", by_columns=True)
def ldl_factor(a: Array, *, hermitian: bool = False, check_errors: bool = False) -> tuple[Array, ...]:
    require_square(a)
    require_native()
    if check_errors:
        raise NotLoweredError
    shapes = [a.shape, a.shape[:-1], a.shape[:-2]]
    factors, pivots, status = call_kernel(aten.linalg_ldl_factor_ex.default, [a, hermitian, False], shapes)
    return factors, pivots.to(torch.int32), status.to(torch.int32)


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
