"""Losses and their gradients. torch's decompositions serve for the others."""

import torch

from torch_ext._base.errors import OperandError
from torch_ext._ir.array import Array, NotLoweredError, check, constant, iota, where
from torch_ext._ir.dtypes import computed_as
from torch_ext._ops.indexing import checked_index, gather
from torch_ext._ops.promotion import cast, promote, require_float
from torch_ext._ops.reductions import mean
from torch_ext._ops.special import log, log1p
from torch_ext._ops.table import Rules

rules = Rules()

_NONE, _MEAN, _SUM = range(3)  # ATen's numbers for `reduction`


def _reduced(losses: Array, reduction: int) -> Array:
    return losses if reduction == _NONE else mean(losses) if reduction == _MEAN else losses.reduce("add")


@rules.lowers("mse_loss")
def mse_loss(x: Array, target: Array, reduction: int = _MEAN) -> Array:
    x, target = promote(x, target)
    require_float("mse_loss", x)
    error = x - target
    return _reduced(error * error, reduction)


def _error_and_share(grad: Array, x: Array, target: Array, reduction: int) -> tuple[Array, Array]:
    """Returns each element's error, and the gradient of its loss."""
    grad, x, target = promote(grad, x, target)
    return x - target, grad * (1 / constant(max(x.size, 1), computed_as(grad.dtype))).to(
        grad.dtype
    ) if reduction == _MEAN else grad


@rules.lowers("mse_loss_backward")
def mse_loss_backward(grad: Array, x: Array, target: Array, reduction: int) -> Array:
    error, share = _error_and_share(grad, x, target, reduction)
    return 2 * error * share


@rules.lowers("huber_loss_backward")
def huber_loss_backward(grad: Array, x: Array, target: Array, reduction: int, delta: float) -> Array:
    error, share = _error_and_share(grad, x, target, reduction)
    limit = cast(delta, error.dtype)
    return error.max(-limit).min(limit) * share


@rules.lowers("smooth_l1_loss_backward")
def smooth_l1_loss_backward(grad: Array, x: Array, target: Array, reduction: int, beta: float) -> Array:
    error, share = _error_and_share(grad, x, target, reduction)
    limit = cast(beta, error.dtype)
    return where(error <= -limit, -1, where(error >= limit, 1, error / limit)) * share


@rules.lowers("binary_cross_entropy")
def binary_cross_entropy(x: Array, target: Array, weight: Array | None = None, reduction: int = _MEAN) -> Array:
    require_float("binary_cross_entropy", x, target)
    if x.shape != target.shape:
        raise NotLoweredError
    for name, chance in (("input", x), ("target", target)):
        check((chance >= 0) & (chance <= 1), OperandError, f"binary_cross_entropy needs its {name} between 0 and 1")
    losses = (target - 1) * log1p(-x).max(-100) - target * log(x).max(-100)
    return _reduced(losses if weight is None else losses * weight.to(x.dtype).expand(x.shape), reduction)


def _classes(x: Array, target: Array, weight: Array | None, ignore_index: int) -> tuple[int, Array, Array, Array]:
    """Returns the dimension of the classes. Then, for each target, its class, whether it counts, and its weight."""
    dim = min(x.ndim - 1, 1)
    if x.ndim == 1 and target.size == 1:
        target = target.reshape(())
    if (
        not x.shape
        or target.shape != x.shape[:dim] + x.shape[dim + 1 :]
        or target.dtype not in (torch.int64, torch.uint8)
        or (weight is not None and weight.shape != (x.shape[dim],))
    ):
        raise NotLoweredError
    require_float("nll_loss", x, *([] if weight is None else [weight]))
    target = target.to(torch.int64)
    counts = target.ne(ignore_index)
    classes = checked_index(where(counts, target, 0), x.shape[dim], dim, wraps=False)
    return dim, classes, counts, constant(1, x.dtype) if weight is None else gather(weight, [0], [classes])


def nll_loss(x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int) -> tuple[Array, Array]:
    dim, classes, counts, weights = _classes(x, target, weight, ignore_index)
    indices = [iota(classes.shape, k) for k in range(classes.ndim)]
    picked = gather(x, range(x.ndim), [*indices[:dim], classes, *indices[dim:]])
    losses = where(counts, -picked * weights, 0)
    if reduction == _NONE and x.ndim > 1:
        return losses, constant(0, x.dtype)
    total, total_weight = losses.reduce("add"), where(counts, weights, 0).reduce("add")
    return total / total_weight if reduction == _MEAN else total, total_weight


def nll_loss_backward(
    grad: Array, x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int, total_weight: Array
) -> Array:
    dim, classes, counts, weights = _classes(x, target, weight, ignore_index)
    if reduction != _NONE or x.ndim == 1:
        grad = grad.reshape(())
    slopes = where(counts, -weights * (grad / total_weight if reduction == _MEAN else grad), 0)
    others = [k for k in range(x.ndim) if k != dim]
    return where(iota(x.shape, dim).eq(classes.broadcast(x.shape, others)), slopes.broadcast(x.shape, others), 0)


def _register_nll_loss(name: str, ranks: tuple[int, ...]) -> None:
    @rules.lowers(f"{name}_forward")
    def forward(x: Array, target: Array, weight: Array | None, reduction: int, ignored: int) -> tuple[Array, Array]:
        if x.ndim not in ranks:
            raise NotLoweredError
        return nll_loss(x, target, weight, reduction, ignored)

    rules.lowers(f"{name}_backward")(nll_loss_backward)


_register_nll_loss("nll_loss", (1, 2))
_register_nll_loss("nll_loss2d", (4,))
