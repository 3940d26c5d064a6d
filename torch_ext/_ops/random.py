"""Random draws. Each element is a hash of the draw's key and its position, so a draw is ordinary arithmetic.

A draw from the user's own `torch.Generator` runs in ATen.
"""

import math
from collections.abc import Callable, Sequence

import torch

from torch_ext._base.errors import OperandError
from torch_ext._ir.array import (
    Array,
    NotLoweredError,
    apply,
    broadcast_shape,
    check,
    complex_of,
    constant,
    emit,
    iota,
    where,
)
from torch_ext._ir.dtypes import INDEX_DTYPES, computed_as
from torch_ext._ops.ordering import first_in_order, searchsorted
from torch_ext._ops.promotion import Operand, cast, require_float
from torch_ext._ops.reductions import position_of_extreme
from torch_ext._ops.special import cos, exp, log, log1p, sin, sqrt
from torch_ext._ops.table import Rules
from torch_ext._tracing.recording import current

rules = Rules()

# SplitMix64 (Steele, Lea and Flood, 2014): the step between counters, and the rounds of its finaliser.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def _top_bits(word: Array, count: int) -> Array:
    return (word >> (64 - count)) & ((1 << count) - 1)


def _mixed(word: Array) -> Array:
    for shift, factor in _ROUNDS:
        word = (word ^ _top_bits(word, 64 - shift)) * factor
    return word


def fresh_key() -> Array:
    """Returns an int64 that is unrelated to any other, and so can also seed a sequence of its own."""
    key = _mixed(current().next_random_state() * _STEP)
    for randomness, lane in current().randomness:
        if randomness == "error":
            raise OperandError.at(
                "vmap: called random operation while in randomness error mode",
                'Pass randomness="different" or randomness="same".',
            )
        key = _mixed(key ^ _mixed((lane + 1) * _STEP)) if randomness == "different" else key
    return key


def _words(size: Sequence[int]) -> Array:
    return _mixed(iota([math.prod(size)], 0).reshape(size) * _STEP + fresh_key())


class Stream:
    """A sequence of random words for each element, for a loop that draws until it is content."""

    def __init__(self, state: Array) -> None:
        self.state = state

    @staticmethod
    def for_each(size: Sequence[int]) -> "Stream":
        return Stream(_words(size))

    def uniform(self) -> Array:
        """Draws a float64 that is above 0 and below 1."""
        self.state = self.state + _STEP
        return (_top_bits(_mixed(self.state), 53) | 1).to(torch.float64) * 2.0**-53


def _precision(dtype: torch.dtype) -> int:
    """Returns the bits of the dtype's significand."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _uniform(size: Sequence[int], dtype: torch.dtype) -> Array:
    """Draws from [0, 1), with as many bits as the dtype holds."""
    if not dtype.is_floating_point:
        raise OperandError.at(f"This random draw needs a floating-point dtype, but received {dtype}")
    bits = _precision(dtype)
    return _top_bits(_words(size), bits).to(dtype) * 2.0**-bits


def _both_ways(size: Sequence[int], dtype: torch.dtype) -> tuple[Array, Array]:
    """Draws a uniform value above 0 and below 1. Returns it and its distance from 1, each as exact as the dtype is."""
    odd = _top_bits(_words(size), 53) | 1
    return odd.to(dtype) * 2.0**-53, (2**53 - odd).to(dtype) * 2.0**-53


def _exponential(size: Sequence[int], dtype: torch.dtype) -> Array:
    """Draws exponential variates, never zero or infinite. The tail reaches as far as 52 bits allow."""
    uniform, rest = _both_ways(size, computed_as(dtype))
    return (-log(uniform) if dtype is torch.float64 else -where(uniform < 0.5, log(uniform), log1p(-rest))).to(dtype)


def _normal(size: Sequence[int], dtype: torch.dtype) -> Array:
    """Draws normal variates by Box and Muller's transform."""
    angle = _uniform(size, computed_as(dtype)).to(dtype) * (2 * math.pi)
    above_zero = (_top_bits(_words(size), 53) + 1).to(dtype) * 2.0**-53
    return sqrt(-2 * log(above_zero)) * cos(angle)


def _register_standard(name: str, draw: Callable[[Sequence[int], torch.dtype], Array], scale_of_parts: float) -> None:
    @rules.lowers(name)
    def new(size: Sequence[int], *, dtype: torch.dtype | None = None) -> Array:
        if dtype and dtype.is_complex:
            return complex_of(*(draw(size, dtype.to_real()) * scale_of_parts for _ in range(2)))
        return draw(size, dtype or torch.get_default_dtype())

    @rules.lowers(f"{name}_like", keeps_strides=True)
    def like(x: Array, *, dtype: torch.dtype | None = None) -> Array:
        return new(x.shape, dtype=dtype or x.dtype)


_register_standard("rand", _uniform, 1)
_register_standard("randn", _normal, math.sqrt(0.5))


@rules.lowers("uniform", keeps_strides=True)
def uniform(x: Array, low: float = 0.0, high: float = 1.0) -> Array:
    if not 0 <= high - low <= torch.finfo(torch.float32).max:
        raise NotLoweredError
    first, last = cast(low, x.dtype), cast(high, x.dtype)
    value = (first + (last - first) * _uniform(x.shape, x.dtype)).rounded()
    # Rounding can reach the upper end, which is excluded.
    return where(value < last.rounded(), value, first)


def _shifted_normal(size: Sequence[int], dtype: torch.dtype, mean: Operand, std: Operand) -> Array:
    spread = cast(std, dtype)
    check(spread >= 0, OperandError, "normal needs a standard deviation that is not negative")
    return cast(mean, dtype) + spread * _normal(size, dtype)


@rules.lowers("normal_")
def normal_in_place(x: Array, mean: float = 0.0, std: float = 1.0) -> Array:
    return _shifted_normal(x.shape, x.dtype, mean, std)


@rules.lowers("normal")
def normal(mean: Operand, std: Operand = 1.0, size: Sequence[int] = (), *, dtype: torch.dtype | None = None) -> Array:
    tensors = [x for x in (mean, std) if isinstance(x, Array)]
    shape = broadcast_shape([tuple(size), *(x.shape for x in tensors)])
    return _shifted_normal(shape, dtype or (tensors[0].dtype if tensors else torch.get_default_dtype()), mean, std)


@rules.lowers("exponential", keeps_strides=True)
def exponential(x: Array, rate: float = 1.0) -> Array:
    require_float("exponential", x)
    if not rate > 0:
        raise OperandError.at(f"exponential needs a positive rate, but received {rate}")
    return _exponential(x.shape, x.dtype) / cast(rate, x.dtype)


@rules.lowers("log_normal", keeps_strides=True)
def log_normal(x: Array, mean: float = 1.0, std: float = 2.0) -> Array:
    if not (std > 0 and x.dtype.is_floating_point):
        raise NotLoweredError
    return exp(_shifted_normal(x.shape, x.dtype, mean, std))


@rules.lowers("cauchy", keeps_strides=True)
def cauchy(x: Array, median: float = 0.0, sigma: float = 1.0) -> Array:
    if not (sigma > 0 and x.dtype.is_floating_point):
        raise NotLoweredError
    dtype = computed_as(x.dtype)
    uniform, rest = _both_ways(x.shape, dtype)
    angle = uniform.min(rest) * math.pi
    size = cos(angle) / sin(angle)
    return (cast(median, dtype) + cast(sigma, dtype) * where(uniform < rest, -size, size)).to(x.dtype)


@rules.lowers("geometric", keeps_strides=True)
def geometric(x: Array, p: float) -> Array:
    if not 0 < p < 1 or x.dtype is torch.bool:
        raise NotLoweredError
    # float32 holds every count that such a p can give.
    dtype = torch.float32 if p > 1e-3 else torch.float64
    return apply("ceil", _exponential(x.shape, dtype) / cast(-math.log1p(-p), dtype)).to(x.dtype)


def _bernoulli(size: Sequence[int], probability: Operand) -> Array:
    cause = "bernoulli needs probabilities between 0 and 1"
    if isinstance(probability, Array):
        chance = probability.widened() if probability.dtype.is_floating_point else probability.to(torch.float32)
        check((chance >= 0) & (chance <= 1), OperandError, cause)
        limit = apply("ceil", chance * 2.0**53).to(torch.int64)
    else:
        is_valid = 0 <= probability <= 1
        if not is_valid:
            check(constant(False, torch.bool), OperandError, cause)
        limit = cast(math.ceil(probability * 2.0**53) if is_valid else 0, torch.int64)
    return _top_bits(_words(size), 53) < limit.expand(tuple(size))


@rules.lowers("bernoulli", needs_valid_padding=True)
def bernoulli(x: Array, p: Operand | None = None) -> Array:
    return _bernoulli(x.shape, x if p is None else p).to(x.dtype)


@rules.lowers("bernoulli_", needs_valid_padding=True)
def bernoulli_in_place(x: Array, p: Operand = 0.5) -> Array:
    return bernoulli(x, p)


@rules.lowers("native_dropout", keeps_strides=True)
def dropout(x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    require_float("dropout", x)
    if train is False:
        return x, constant(1, torch.bool).expand(x.shape)
    kept = _bernoulli(x.shape, 1 - p)
    return x * kept.to(x.dtype) * cast(0.0 if p == 1 else 1 / (1 - p), x.dtype), kept


def _integers(size: Sequence[int], bounds: Sequence[int | None], dtype: torch.dtype) -> Array:
    low, high = bounds if len(bounds) == 2 else (0, bounds[0] if bounds else None)
    limit = (
        2
        if dtype is torch.bool
        else 2 ** min(_precision(dtype), 24)
        if dtype.is_floating_point
        else torch.iinfo(dtype).max + 1
    )
    # Over a wider range, a remainder of 63 bits would be noticeably uneven.
    if (
        not isinstance(low, int)
        or not isinstance(high, int)
        or not 0 < high - low <= 2**40
        or high > limit
        or low < (-limit if dtype.is_signed else 0)
    ):
        raise NotLoweredError
    return (_top_bits(_words(size), 63).rem(cast(high - low, torch.int64)) + cast(low, torch.int64)).to(dtype)


rules.lowers("randint")(lambda *args, dtype=None: _integers(args[-1], args[:-1], dtype or torch.int64))
rules.lowers("randint_like", "random", keeps_strides=True)(
    lambda x, *bounds, dtype=None: _integers(x.shape, bounds, dtype or x.dtype)
)


@rules.lowers("randperm")
def randperm(count: int, *, dtype: torch.dtype | None = None) -> Array:
    if count < 0 or dtype not in (None, *INDEX_DTYPES):
        raise NotLoweredError
    return first_in_order(_words([count]), 0, count, descending=False)[1].to(dtype or torch.int64)


@rules.lowers("multinomial")
def multinomial(weights: Array, num_samples: int, replacement: bool = False) -> Array:
    if weights.ndim not in (1, 2) or weights.size == 0 or num_samples < 1:
        raise NotLoweredError
    if num_samples > weights.shape[-1] and not replacement:
        raise OperandError.at(f"multinomial cannot draw {num_samples} of {weights.shape[-1]} without replacement")
    require_float("multinomial", weights)
    last = weights.ndim - 1
    check(
        (weights >= 0) & (weights < math.inf),
        OperandError,
        "multinomial needs weights that are finite and not negative",
    )
    check(weights.reduce("max", [last]) > 0, OperandError, "multinomial needs a positive weight in each row")
    if replacement and num_samples > 1:
        ends = emit("cumulative", [weights.to(torch.float64)], dims=[last], combiner="add")
        total = ends.narrow(last, weights.shape[last] - 1, 1)
        return searchsorted(ends / total, _uniform((*weights.shape[:-1], num_samples), torch.float64), right=True)
    # The categories whose exponential clocks, each running at its weight, ring first.
    weights = weights.widened()
    speeds = weights / weights.reduce("max", [last], keepdim=True) / _exponential(weights.shape, weights.dtype)
    if num_samples == 1:
        return position_of_extreme("max", speeds, last, True)
    return first_in_order(speeds, last, num_samples, descending=True)[1]
