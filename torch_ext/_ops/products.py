"""Products of matrices and vectors."""

import math

import torch

from torch_ext._base.errors import OperandError
from torch_ext._ir.array import Array, NotLoweredError, emit, where
from torch_ext._ir.dtypes import COMPLEX
from torch_ext._ops.promotion import Operand, cast_exactly, promote, require_same_dtype
from torch_ext._ops.table import Rules

rules = Rules()


def _require_shapes(name: str, a: Array, b: Array, ranks: tuple[int, int]) -> None:
    require_same_dtype(name, a, b)
    if (a.ndim, b.ndim) != ranks or a.shape[-1] != b.shape[max(b.ndim - 2, 0)] or a.shape[:-2] != b.shape[:-2]:
        raise OperandError.at(f"{name} cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    if a.dtype is torch.bool and not (a.size and b.size):
        raise NotLoweredError  # ATen takes some of these


@rules.lowers("mm.", "mm.out")
def mm(a: Array, b: Array) -> Array:
    _require_shapes("mm", a, b, (2, 2))
    return emit("dot", [a, b])


@rules.lowers("bmm.", "bmm.out")
def bmm(a: Array, b: Array) -> Array:
    _require_shapes("bmm", a, b, (3, 3))
    return emit("dot", [a, b])


@rules.lowers("mv")
def mv(a: Array, b: Array) -> Array:
    _require_shapes("mv", a, b, (2, 1))
    return emit("dot", [a, b.reshape([b.size, 1])]).reshape(a.shape[:1])


@rules.lowers("dot", "vdot")
def dot(a: Array, b: Array) -> Array:
    _require_shapes("dot", a, b, (1, 1))
    return (a * b).reduce("add")


def _is_by_blas(product: object, a: Array, b: Array) -> bool:
    # ATen has a loop of its own for small batched products, and for half precision.
    is_small_batch = product is bmm and math.prod(a.shape[1:]) * b.shape[-1] < 400
    return a.dtype in (torch.float32, torch.float64, *COMPLEX) and not is_small_batch


def _plus(x: Array, product: Array, beta: Operand | None, alpha: Operand | None, skips_zero: bool) -> Array:
    """Adds a scaled product. With `skips_zero`, BLAS does not compute one whose alpha is 0."""
    require_same_dtype("A product with an addend", x, product)
    x = x.expand(product.shape)
    if beta is not None:
        # With a beta of 0, torch does not read the addend, so its NaNs do not spread.
        factor = cast_exactly(beta, x.dtype)
        x = where(factor.eq(0), 0, x * factor)
    if alpha is not None:
        factor = cast_exactly(alpha, x.dtype)
        product = where(factor.eq(0), 0, product * factor) if skips_zero else product * factor
    return x + product


for _name, _product in (("addmm", mm), ("addmv", mv), ("baddbmm", bmm)):
    rules.lowers(f"{_name}.", f"{_name}.out")(
        lambda x, a, b, *, beta=None, alpha=None, product=_product: _plus(
            x, product(a, b), beta, alpha, _is_by_blas(product, a, b)
        )
    )


@rules.lowers("addbmm.", "addbmm.out")
def addbmm(x: Array, a: Array, b: Array, *, beta: Operand | None = None, alpha: Operand | None = None) -> Array:
    return _plus(x, bmm(a, b).reduce("add", [0]), beta, alpha, _is_by_blas(mm, a, b))


@rules.elementwise("prims::fma")
def multiply_add(a: Operand, b: Operand, c: Operand) -> Array:
    """Lowers the fused multiply-add with which Dynamo writes an optimizer's updates."""
    a, b, c = promote(a, b, c)
    return a * b + c
