"""torch.linalg's ops in terms of a few factorisations, with torch's errors."""

import torch

from torch_ext._base.errors import OperandError
from torch_ext._ir.array import Array, NotLoweredError, broadcast_shape, check, constant, iota, where, zeros
from torch_ext._library import factorisations
from torch_ext._ops.factorisations import (
    LinearAlgebraError,
    require_matrices,
    require_square,
    solve_triangular,
    transposed,
)
from torch_ext._ops.special import log
from torch_ext._ops.table import Rules

rules = Rules()


def _above_diagonal(a: Array) -> Array:
    """Returns how far above the diagonal each element is."""
    return iota(a.shape[-2:], 1) - iota(a.shape[-2:], 0)


def _diagonal(a: Array) -> Array:
    size = a.shape[-1]
    flat = a.reshape((*a.shape[:-2], size * size))
    return flat.slice([0] * flat.ndim, a.shape[:-1], [1] * (flat.ndim - 1) + [size + 1])


def _identity_like(a: Array) -> Array:
    return _above_diagonal(a).eq(0).to(a.dtype).expand(a.shape)


def _aligned(a: Array, b: Array, left: bool = True) -> tuple[Array, Array]:
    """Returns the two sides of a system of equations, with the same batch dimensions."""
    require_square(a, b)
    if a.shape[-1] != b.shape[-2 if left else -1]:
        raise NotLoweredError
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    return a.expand(batch + a.shape[-2:]), b.expand(batch + b.shape[-2:])


@rules.lowers("_linalg_check_errors")
def check_status(status: Array, name: str, *, is_matrix: bool = False) -> tuple[()]:
    if "cholesky" in name and "inverse" not in name:
        cause = "the matrix is not positive-definite: its leading minor of order {} is not"
    elif any(word in name for word in ("inv", "solve", "lu_factor")):
        cause = "the matrix is singular: diagonal element {} of its factor is zero"
    else:
        cause = "LAPACK gave the status {}"
    if status.size:
        check(
            status.eq(0), LinearAlgebraError, f"{name} failed, as {cause}", detail=status.to(torch.int64).reduce("max")
        )
    return ()


@rules.lowers("linalg_cholesky_ex.", by_columns=True)
def cholesky_ex(a: Array, *, upper: bool = False, check_errors: bool = False) -> tuple[Array, Array]:
    require_square(a)
    if a.size == 0:
        return a, zeros(a.shape[:-2], torch.int32)
    factor, status = factorisations.record(factorisations.cholesky, a, upper=upper)
    if check_errors:
        check_status(status, "linalg.cholesky")
    return factor, status


@rules.lowers("cholesky.", by_columns=True)
def cholesky(a: Array, upper: bool = False) -> Array:
    return cholesky_ex(a, upper=upper, check_errors=True)[0]


@rules.lowers("linalg_solve_triangular.", by_columns=True)
def linalg_solve_triangular(
    a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    return solve_triangular(*_aligned(a, b, left), upper, left, unitriangular)


@rules.lowers("triangular_solve.", by_columns=True)
def triangular_solve(
    b: Array, a: Array, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Array, Array]:
    a, b = _aligned(a, b)
    return solve_triangular(transposed(a) if transpose else a, b, upper != transpose, True, unitriangular), a


@rules.lowers("cholesky_solve.", by_columns=True)
def cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    factor, b = _aligned(factor, b)
    lower = transposed(factor) if upper else factor
    return solve_triangular(transposed(lower), solve_triangular(lower, b, upper=False), upper=True)


@rules.lowers("cholesky_inverse.", by_columns=True)
def cholesky_inverse(factor: Array, upper: bool = False) -> Array:
    require_square(factor)
    size = factor.shape[-1]
    first_zero = where(_diagonal(factor).eq(0), iota((size,), 0), size).reduce("min")
    check_status(where(first_zero < size, first_zero + 1, 0), "cholesky_inverse")
    return cholesky_solve(_identity_like(factor), factor, upper)


@rules.lowers("linalg_lu_factor_ex.", by_columns=True)
def lu_factor_ex(a: Array, *, pivot: bool = True, check_errors: bool = False) -> tuple[Array, Array, Array]:
    require_matrices(a)
    if not pivot:
        raise NotLoweredError
    if a.size == 0:
        return a, zeros((*a.shape[:-2], min(a.shape[-2:])), torch.int32), zeros(a.shape[:-2], torch.int32)
    factors, pivots, status = factorisations.record(factorisations.lu_factor, a)
    if check_errors:
        check_status(status, "linalg.lu_factor")
    return factors, pivots, status


def _solve(factors: Array, pivots: Array, b: Array, left: bool = True, adjoint: bool = False) -> Array:
    factors, b = _aligned(factors, b, left)
    if b.size == 0:
        return b
    operands = factors, pivots.expand(factors.shape[:-1]), b if left else transposed(b)
    (result,) = factorisations.record(factorisations.lu_solve, *operands, adjoint=adjoint == left)
    return result if left else transposed(result)


def _check_pivots(factors: Array, pivots: Array) -> None:
    if (pivots.dtype, pivots.shape) != (torch.int32, (*factors.shape[:-2], min(factors.shape[-2:]))):
        raise NotLoweredError
    rows = factors.shape[-2]
    check((pivots >= 1) & (pivots <= rows), OperandError, f"The pivots of an LU factorisation must be from 1 to {rows}")


@rules.lowers("linalg_lu_solve.", by_columns=True)
def lu_solve(factors: Array, pivots: Array, b: Array, *, left: bool = True, adjoint: bool = False) -> Array:
    _aligned(factors, b, left)
    _check_pivots(factors, pivots)
    return _solve(factors, pivots, b, left, adjoint)


@rules.lowers("_linalg_solve_ex.", by_columns=True)
def solve_ex(a: Array, b: Array, *, left: bool = True, check_errors: bool = False) -> tuple[Array, ...]:
    is_vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    if is_vectors and not left:
        raise NotLoweredError
    columns = b.reshape((*b.shape, 1)) if is_vectors else b
    _aligned(a, columns, left)
    factors, pivots, status = lu_factor_ex(a)
    if check_errors:
        check_status(status, "linalg.solve")
    result = _solve(factors, pivots, columns, left)
    return result.reshape(result.shape[:-1]) if is_vectors else result, factors, pivots, status


@rules.lowers("linalg_inv_ex.", by_columns=True)
def inv_ex(a: Array, *, check_errors: bool = False) -> tuple[Array, Array]:
    require_square(a)
    factors, pivots, status = lu_factor_ex(a)
    if check_errors:
        check_status(status, "linalg.inv")
    return _solve(factors, pivots, _identity_like(a)), status


@rules.lowers("lu_unpack.")
def lu_unpack(factors: Array, pivots: Array, with_factors: bool = True, with_order: bool = True) -> tuple[Array, ...]:
    require_matrices(factors)
    order = lower = upper = zeros((0,), factors.dtype)
    rows, inner = factors.shape[-2], min(factors.shape[-2:])
    if with_order:
        _check_pivots(factors, pivots)
        unmoved = iota(factors.shape[:-1], factors.ndim - 2)
        sources = factorisations.record(factorisations.row_order, pivots, rows=rows)[0] if pivots.size else unmoved
        order = sources.reshape((*sources.shape[:-1], 1, rows)).eq(iota((rows, 1), 0)).to(factors.dtype)
    if with_factors:
        lower, upper = factors.narrow(factors.ndim - 1, 0, inner), factors.narrow(factors.ndim - 2, 0, inner)
        lower = where(_above_diagonal(lower) < 0, lower, _identity_like(lower))
        upper = where(_above_diagonal(upper) >= 0, upper, 0)
    return order, lower, upper


@rules.lowers("linalg_lu.")
def lu(a: Array, *, pivot: bool = True) -> tuple[Array, ...]:
    return lu_unpack(*lu_factor_ex(a, pivot=pivot)[:2])


def _factored_for_determinant(a: Array, is_contiguous: bool) -> tuple[Array, Array, Array]:
    """Returns the sign of the row swaps, the factors and the pivots.

    torch's gradient expects the factors of the transpose if the matrix is contiguous.
    """
    require_square(a)
    factors, pivots, _ = lu_factor_ex(transposed(a) if is_contiguous else a)
    stays = pivots.to(torch.int64).eq(iota(pivots.shape[-1:], 0) + 1)
    return where(stays, constant(1, a.dtype), -1).reduce("mul", [pivots.ndim - 1]), factors, pivots


@rules.lowers("_linalg_det.", by_columns=True)
def det(a: Array, *, is_contiguous: bool) -> tuple[Array, ...]:
    sign, factors, pivots = _factored_for_determinant(a, is_contiguous)
    return sign * _diagonal(factors).reduce("mul", [a.ndim - 2]), factors, pivots


@rules.lowers("_linalg_slogdet.", by_columns=True)
def slogdet(a: Array, *, is_contiguous: bool) -> tuple[Array, ...]:
    sign, factors, pivots = _factored_for_determinant(a, is_contiguous)
    diagonal, last = _diagonal(factors), [a.ndim - 2]
    signs = (diagonal > 0).to(a.dtype) - (diagonal < 0).to(a.dtype)
    return sign * signs.reduce("mul", last), log(abs(diagonal)).reduce("add", last), factors, pivots
