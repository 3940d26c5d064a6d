"""Sums, extremes, moments, norms and running results."""

import math
from collections.abc import Sequence

import torch

from torch_ext._base.errors import IndexRangeError, OperandError
from torch_ext._ir.array import Array, NotLoweredError, apply, constant, emit, ignores_padding, iota, where
from torch_ext._ops.promotion import Operand, cast, float_type, require_float, wrap_dim, wrap_dims
from torch_ext._ops.special import exp, log, sqrt
from torch_ext._ops.table import Rules
from torch_ext._tracing.slices import note_count

rules = Rules()

Dims = int | Sequence[int] | None


def _widened(x: Array, dtype: torch.dtype | None) -> Array:
    if dtype is torch.bool:
        raise NotLoweredError
    return cast(x, dtype or (x.dtype if x.dtype.is_floating_point or x.dtype.is_complex else torch.int64))


def _count(x: Array, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


@rules.lowers("sum")
def sum_(x: Array, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Array:
    total = _widened(x, dtype).reduce("add", wrap_dims(dim, x.ndim), keepdim=keepdim)
    if (x.dtype, total.dtype, total.shape) == (torch.bool, torch.int64, ()) and not ignores_padding():
        note_count(x, total)
    return total


@rules.lowers("prod")
def prod(x: Array, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Array:
    return _widened(x, dtype).reduce("mul", wrap_dims(dim, x.ndim), keepdim=keepdim)


@rules.lowers("mean")
def mean(x: Array, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Array:
    x = x.to(dtype or x.dtype)
    if not x.dtype.is_complex:
        require_float("mean", x)
    dims = wrap_dims(dim, x.ndim)
    return x.reduce("add", dims, keepdim=keepdim) / x.count(dims, x.dtype)


def _extreme(combiner: str, x: Array, dim: Dims, keepdim: bool) -> Array:
    dims = wrap_dims(dim, x.ndim)
    if _count(x, dims) == 0:
        raise IndexRangeError.at(f"There is no {combiner} over an empty dimension of shape {list(x.shape)}")
    return x.reduce(combiner, dims, keepdim=keepdim)


def position_of_extreme(combiner: str, x: Array, dim: int | None, keepdim: bool) -> Array:
    """Returns the position of the first extreme element. A NaN counts as the extreme."""
    if dim is None or not x.shape:
        wrap_dim(dim or 0, x.ndim)
        return position_of_extreme(combiner, x.reshape([x.size]), 0, False).reshape([1] * x.ndim if keepdim else [])
    dim = wrap_dim(dim, x.ndim)
    matches = x.eq(_extreme(combiner, x, dim, True))
    if x.dtype.is_floating_point:
        matches = matches | x.ne(x)
    return where(matches, iota(x.shape, dim), x.shape[dim] - 1).reduce("min", [dim], keepdim=keepdim)


def _register_extreme(combiner: str) -> None:
    @rules.lowers(f"a{combiner}", f"{combiner}.", f"{combiner}.unary_out")
    def values(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
        return _extreme(combiner, x, dim, keepdim)

    @rules.lowers(f"arg{combiner}")
    def positions(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
        if x.dtype is torch.bool:
            raise OperandError.at(f"arg{combiner} does not take a bool tensor", "Convert it to an integer dtype.")
        return position_of_extreme(combiner, x, dim, keepdim)

    @rules.lowers(f"{combiner}.dim", f"{combiner}.dim_{combiner}")
    def both(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
        return _extreme(combiner, x, dim, keepdim), position_of_extreme(combiner, x, dim, keepdim)


_register_extreme("max")
_register_extreme("min")


@rules.lowers("aminmax")
def aminmax(x: Array, *, dim: int | None = None, keepdim: bool = False) -> tuple[Array, Array]:
    return _extreme("min", x, dim, keepdim), _extreme("max", x, dim, keepdim)


def _register_truth(name: str, combiner: str) -> None:
    @rules.lowers(name)
    def truth(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
        # Here an empty list means no dimension.
        result = x.to(torch.bool).reduce(combiner, [] if dim == [] else wrap_dims(dim, x.ndim), keepdim=keepdim)
        return result.to(torch.uint8) if x.dtype is torch.uint8 else result


_register_truth("any", "max")
_register_truth("all", "min")
_register_truth("_is_any_true", "max")
_register_truth("_is_all_true", "min")


def _scale_of(x: Array, dims: Sequence[int]) -> Array:
    """Returns a power of two near the largest of some float32 values, which keeps their squares in range."""
    largest = abs(x).reduce("max", dims, keepdim=True, may_drop_nan=True).bitcast(torch.int32)
    return (largest & (0xFF << 23)).max(1 << 23).min(0xFD << 23).bitcast(torch.float32)


def _moments(x: Array, dim: Dims, correction: Operand | None, keepdim: bool) -> tuple[Array, Array, Array]:
    """Returns the variance and the mean of `x / scale`, and that scale."""
    dims, x = wrap_dims(dim, x.ndim), x.widened()
    scale = _scale_of(x, dims) if x.dtype is torch.float32 else constant(1, x.dtype)
    x, count = x * (1 / scale), x.count(dims, x.dtype)
    # torch accumulates in float64. Here the second pass takes out what the first has left of the mean, so nothing is
    # lost when the spread is small beside it (Chan, Golub and LeVeque, 1983).
    centre = x.reduce("add", dims, keepdim=True) / count
    centred = x - centre
    rest = centred.reduce("add", dims, keepdim=True) / count
    squares = ((centred * centred).reduce("add", dims, keepdim=True) - rest * rest * count).max(0)
    variance = squares / (count - cast(1 if correction is None else correction, x.dtype)).max(0)
    shape = [size for k, size in enumerate(variance.shape) if keepdim or k not in dims]
    parts = variance, where(rest.eq(rest), centre + rest, centre), scale.expand(variance.shape)
    return tuple(part.reshape(shape) for part in parts)  # type: ignore[return-value]


@rules.lowers("var_mean.correction")
def var_mean(
    x: Array, dim: Dims = None, *, correction: Operand | None = None, keepdim: bool = False
) -> tuple[Array, Array]:
    require_float("var", x)
    variance, centre, scale = _moments(x, dim, correction, keepdim)
    return (variance * scale * scale).to(x.dtype), (centre * scale).to(x.dtype)


@rules.lowers("var.correction", "var.correction_out")
def var(x: Array, dim: Dims = None, *, correction: Operand | None = None, keepdim: bool = False) -> Array:
    return var_mean(x, dim, correction=correction, keepdim=keepdim)[0]


@rules.lowers("std_mean.correction")
def std_mean(
    x: Array, dim: Dims = None, *, correction: Operand | None = None, keepdim: bool = False
) -> tuple[Array, Array]:
    require_float("std", x)
    variance, centre, scale = _moments(x, dim, correction, keepdim)
    return (sqrt(variance) * scale).to(x.dtype), (centre * scale).to(x.dtype)


@rules.lowers("std.correction", "std.correction_out")
def std(x: Array, dim: Dims = None, *, correction: Operand | None = None, keepdim: bool = False) -> Array:
    return std_mean(x, dim, correction=correction, keepdim=keepdim)[0]


@rules.lowers("linalg_vector_norm")
def vector_norm(
    x: Array, ord: Operand = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Array:
    require_float("vector_norm", x)
    if (
        isinstance(ord, Array)
        or (x.size == 0 and not 0 <= ord < math.inf)
        or (dtype or x.dtype).itemsize < x.dtype.itemsize
    ):
        raise NotLoweredError
    size, dims = abs(x.to(dtype or x.dtype)), wrap_dims(dim, x.ndim)
    if math.isinf(ord) or (_count(x, dims) == 1 and ord != 0 and not ignores_padding()):
        return size.reduce("max" if ord > 0 else "min", dims, keepdim=keepdim)
    if ord in (0, 1):
        return (size if ord == 1 else size.ne(0).to(size.dtype)).reduce("add", dims, keepdim=keepdim)
    if ord == 2:
        return sqrt((size * size).reduce("add", dims, keepdim=keepdim))
    order = cast(ord, size.dtype)
    return apply("pow", apply("pow", size, order).reduce("add", dims, keepdim=keepdim), 1 / order)


@rules.lowers("logsumexp")
def logsumexp(x: Array, dim: Dims, keepdim: bool = False) -> Array:
    x, dims = x.to(float_type(x)), wrap_dims(dim, x.ndim)
    largest = x.reduce("max", dims, may_drop_nan=True)
    shift = where(abs(largest).eq(math.inf), 0, largest)
    kept = [k for k in range(x.ndim) if k not in dims]
    result = log(exp(x - shift.broadcast(x.shape, kept)).reduce("add", dims)) + shift
    return result.reshape([1 if k in dims else n for k, n in enumerate(x.shape)]) if keepdim else result


def _register_cumulative(name: str, combiner: str) -> None:
    @rules.lowers(name)
    def cumulative(x: Array, dim: int, *, dtype: torch.dtype | None = None) -> Array:
        x, dim = _widened(x, dtype), wrap_dim(dim, x.ndim)
        return emit("cumulative", [x], dims=[dim], combiner=combiner) if x.shape and x.shape[dim] > 1 else x


_register_cumulative("cumsum", "add")
_register_cumulative("cumprod", "mul")
