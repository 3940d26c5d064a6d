"""The factorisations for which StableHLO has no op, or one that does not report failure.

Each decomposes into a loop, so that it exports. On the native back end it is a kernel of ATen.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ext._ir.array import Array
from torch_ext._library.api import composite
from torch_ext._library.registry import register_lowering, registry
from torch_ext._library.resolution import record_on_arrays
from torch_ext._ops import factorisations as kernels
from torch_ext._staging.api import cond, fori_loop
from torch_ext._tracing.recording import current


def _call(kernel: Callable[..., Any], *operands: Tensor, **attributes: Any) -> Any:
    recording = current()
    result = kernel(*map(recording.read, operands), **attributes)
    if result is NotImplemented:
        return result
    return tuple(map(recording.new_tensor, result)) if isinstance(result, tuple) else recording.new_tensor(result)


def offer_natively(name: str, kernel: Callable[..., Any]) -> None:
    def aten_kernel(*operands: Tensor, **attributes: Any) -> Any:
        return _call(kernel, *operands, **attributes)

    # Below the default priority, so that a user's lowering wins without a tie.
    register_lowering(f"torch_ext.{name}", aten_kernel, priority=-1)


def record(function: Any, *operands: Array, **attributes: Any) -> list[Array]:
    """Records a use of one of our own composites from a lowering."""
    return record_on_arrays(registry.definitions[f"torch_ext.{function.__name__}", 0], operands, **attributes)


def _first_true(flags: Tensor) -> Tensor:
    """Returns the first true position along the last dimension, counted from 1, or 0 if there is none."""
    return torch.where(flags.any(-1), flags.int().argmax(-1) + 1, 0).int()


def _eliminated(a: Tensor, k: Any) -> Tensor:
    """Takes one step of Gaussian elimination, which leaves the multipliers below the pivot."""
    rows, columns = torch.arange(a.shape[-2])[:, None], torch.arange(a.shape[-1])
    pivot = a[..., k, k][..., None, None]
    multipliers = a[..., k][..., None] / pivot.where(pivot != 0, 1)
    below = torch.where(columns == k, multipliers, a - multipliers * a[..., k, :][..., None, :])
    return torch.where((rows > k) & (columns >= k), below, a)


def _swapped(order: Tensor, first: Any, second: Tensor) -> Tensor:
    """Swaps two positions in each row of `order`, which is [..., n]. `second` has one position for each row."""
    here, second = torch.arange(order.shape[-1]), second[..., None]
    return order.gather(-1, torch.where(here == first, second, torch.where(here == second, first, here)))


@composite("torch_ext.cholesky")
def cholesky(a: Tensor, *, upper: bool) -> tuple[Tensor, Tensor]:
    """The lower triangular L with L @ L.mT == a, or with upper its transpose. Only that triangle of a is read.

    The int32 status is the order of the first leading minor that is not positive-definite, or else 0. Where it is not
    0, the factor is unspecified.
    """

    def first_bad_minor(a: Tensor) -> Tensor:
        lower = (a.mT if upper else a).tril()
        reduced = fori_loop(0, a.shape[-1], lambda k, a: _eliminated(a, k), lower + lower.tril(-1).mT)
        found = _first_true(~(reduced.diagonal(0, -2, -1) > 0))
        # The two methods round differently, so they may disagree on a matrix that is nearly singular.
        return torch.where(has_failed, found.where(found > 0, a.shape[-1]), 0)

    factor = _call(kernels.cholesky_factor, a, upper=upper)
    has_failed = ~(factor.diagonal(0, -2, -1) > 0).all(-1)
    return factor, cond(has_failed.any(), first_bad_minor, lambda _: torch.zeros_like(has_failed).int(), a)


@composite("torch_ext.lu_factor")
def lu_factor(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gaussian elimination with partial pivoting, as LAPACK's getrf gives it.

    The results are L below the diagonal and U from it on; the row that each row was swapped with, counted from 1; and
    the position of the first zero on U's diagonal, counted from 1, or else 0. The last two are int32.
    """
    rows = torch.arange(a.shape[-2]).expand(a.shape[:-1])

    def step(k: Any, carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        a, pivots = carry
        pivot = a[..., k].abs().where(rows >= k, -1).argmax(-1)
        a = a.gather(-2, _swapped(rows, k, pivot)[..., None].expand(a.shape))
        return _eliminated(a, k), torch.where(torch.arange(pivots.shape[-1]) == k, pivot[..., None] + 1, pivots)

    count = min(a.shape[-2:])
    factors, pivots = fori_loop(0, count, step, (a, torch.zeros(*a.shape[:-2], count, dtype=torch.int64)))
    return factors, pivots.int(), _first_true(factors.diagonal(0, -2, -1) == 0)


@composite("torch_ext.row_order")
def row_order(pivots: Tensor, *, rows: int) -> Tensor:
    """Which row of a matrix ends in each place, after the swaps that lu_factor's pivots stand for."""
    unmoved = torch.arange(rows).expand(*pivots.shape[:-1], rows)
    targets = (pivots.long() - 1).clamp(0, rows - 1)
    return fori_loop(0, pivots.shape[-1], lambda k, order: _swapped(order, k, targets[..., k]), unmoved.clone())


@composite("torch_ext.lu_solve")
def lu_solve(factors: Tensor, pivots: Tensor, b: Tensor, *, adjoint: bool) -> Tensor:
    """The x with a @ x == b, or with a.mT @ x == b if adjoint, given lu_factor's results for a."""
    order = row_order(pivots, rows=b.shape[-2])[..., None].expand(b.shape)
    solve = torch.linalg.solve_triangular
    if adjoint:
        permuted = solve(factors.mT, solve(factors.mT, b, upper=False), upper=True, unitriangular=True)
        return torch.zeros_like(b).scatter(-2, order, permuted)
    result: Tensor = solve(factors, solve(factors, b.gather(-2, order), upper=False, unitriangular=True), upper=True)
    return result


offer_natively("cholesky", kernels.cholesky_with_status)
offer_natively("lu_factor", kernels.lu_factor)
offer_natively("lu_solve", kernels.lu_solve)
