"""Draws by rejection or by search. Each element has a sequence of random words of its own, and stops by itself."""

import math
from collections.abc import Callable, Sequence

import torch

from torch_ext._base.errors import OperandError
from torch_ext._ir.array import Array, NotLoweredError, apply, check, constant, where
from torch_ext._ops.chosen_kernels import call_kernel, require_native
from torch_ext._ops.gamma_functions import lgamma_of_positive
from torch_ext._ops.promotion import require_float
from torch_ext._ops.random import Stream
from torch_ext._ops.special import cos, exp, log, log1p, sqrt
from torch_ext._ops.table import Rules
from torch_ext._tracing.array_loop import iterate

rules = Rules()

aten = torch.ops.aten
_REJECTS_FROM = 10  # the mean from which Hörmann's methods hold
_LONGEST_SEARCH = 100  # with a smaller mean, no uniform draw reaches this far


def _by_rejection(applies: Array, propose: Callable[[Stream], tuple[Array, Array]]) -> Array:
    """Returns the first proposal that is not rejected. A NaN must not be, so that the loop ends."""

    def attempt(state: Array, _: Array) -> Sequence[Array]:
        stream = Stream(state)
        is_rejected, value = propose(stream)
        return is_rejected, stream.state, value

    return iterate(applies, [Stream.for_each(applies.shape).state, constant(0, torch.float64)], attempt)[1]


def _by_search(applies: Array, of_zero: Array, ratio: Callable[[Array], Array]) -> Array:
    """Inverts a distribution on the integers, where `ratio(k)` is the probability of k over that of k - 1."""

    def step(k: Array, probability: Array, left: Array) -> Sequence[Array]:
        probability = probability * ratio(k + 1)
        return (left > probability) & (probability > 0) & (k < _LONGEST_SEARCH), k + 1, probability, left - probability

    left = Stream.for_each(applies.shape).uniform() - of_zero
    return iterate(applies & (left > 0), [constant(0, torch.float64), of_zero, left], step)[0]


def _log_gamma_variate(concentration: Array) -> Array:
    """Draws by Marsaglia and Tsang's method. As a logarithm, which does not underflow at a small concentration."""
    alpha = concentration.to(torch.float64)
    d = where(alpha < 1, alpha + 1, alpha) - 1 / 3
    c = 1 / sqrt(9 * d)

    def propose(stream: Stream) -> tuple[Array, Array]:
        x = sqrt(-2 * log(stream.uniform())) * cos(2 * math.pi * stream.uniform())
        root, log_cube = 1 + c * x, 3 * log1p(c * x)
        return (root <= 0) | (log(stream.uniform()) >= 0.5 * x * x + d * (1 - root * root * root + log_cube)), log_cube

    boost = where(alpha < 1, log(Stream.for_each(alpha.shape).uniform()) / alpha, 0)
    return log(d) + _by_rejection(constant(1, torch.bool).expand(alpha.shape), propose) + boost


@rules.lowers("_standard_gamma.", keeps_strides=True)
def standard_gamma(concentration: Array) -> Array:
    require_float("A gamma draw", concentration)
    return exp(_log_gamma_variate(concentration)).to(concentration.dtype).max(torch.finfo(concentration.dtype).tiny)


@rules.lowers("_sample_dirichlet.")
def dirichlet(concentration: Array) -> Array:
    require_float("A Dirichlet draw", concentration)
    if not (concentration.shape and concentration.size):
        raise NotLoweredError
    logs, last, limits = _log_gamma_variate(concentration), [concentration.ndim - 1], torch.finfo(concentration.dtype)
    weights = exp(logs - logs.reduce("max", last, keepdim=True))
    shares = weights / weights.reduce("add", last, keepdim=True)
    return shares.to(concentration.dtype).max(limits.tiny).min(1 - limits.eps / 2)


def _hat_proposal(stream: Stream, a: Array, b: Array, centre: Array) -> tuple[Array, Array]:
    """Returns an integer from the hat of Hörmann's transformed rejection, and a uniform height under the hat."""
    u = stream.uniform() - 0.5
    margin = 0.5 - abs(u)
    return apply("floor", (2 * a / margin + b) * u + centre), stream.uniform() / (a / (margin * margin) + b)


@rules.lowers("poisson.", keeps_strides=True, needs_valid_padding=True)
def poisson(given: Array) -> Array:
    require_float("poisson", given)
    check(given >= 0, OperandError, "poisson needs rates that are not negative")
    rate = given.to(torch.float64)
    b = 0.931 + 2.53 * sqrt(rate)
    height, log_rate = 1.1239 + 1.1328 / (b - 3.4), log(rate)

    def propose(stream: Stream) -> tuple[Array, Array]:
        k, under = _hat_proposal(stream, 0.02483 * b - 0.059, b, rate + 0.43)
        return (k < 0) | (log(under * height) > k * log_rate - rate - lgamma_of_positive(k + 1)), k

    is_large = rate >= _REJECTS_FROM
    small = _by_search(~is_large, exp(-rate), lambda k: rate / k)
    return where(is_large, _by_rejection(is_large, propose), small).to(given.dtype)


@rules.lowers("binomial.", keeps_strides=True)
def binomial(count: Array, probability: Array) -> Array:
    require_float("binomial", count, probability)
    n, chance = count.to(torch.float64), probability.to(torch.float64)
    p = chance.min(1 - chance).max(0)
    odds, spread, mode = p / (1 - p), sqrt(n * p * (1 - p)), apply("floor", (n + 1) * p)
    b = 1.15 + 2.53 * spread

    def log_weight(k: Array) -> Array:
        return k * log(odds) - lgamma_of_positive(k + 1) - lgamma_of_positive(n - k + 1)

    height, at_mode = (2.83 + 5.1 / b) * spread, log_weight(mode)

    def propose(stream: Stream) -> tuple[Array, Array]:
        k, under = _hat_proposal(stream, 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5)
        return (k < 0) | (k > n) | (log(under * height) > log_weight(k) - at_mode), k

    is_large = n * p >= _REJECTS_FROM
    small = _by_search(~is_large, exp(n * log1p(-p)), lambda k: odds * (n - k + 1) / k).min(apply("floor", n))
    rarer = where(is_large, _by_rejection(is_large, propose), small)
    result = where(n <= 0, 0, where(chance > 0.5, n - rarer, rarer))
    return where(chance.ne(chance), chance, result).to(count.dtype)


def _declare_gradient(name: str) -> None:
    """The gradients of `rsample` are torch's own approximations, so they are torch's kernels."""

    def gradient(*operands: Array) -> Array:
        require_native()
        if any(x.type != operands[0].type for x in operands):
            raise NotLoweredError
        return call_kernel(getattr(aten, name).default, operands, [operands[0].shape])[0]

    rules.lowers(f"{name}.")(gradient)


_declare_gradient("_standard_gamma_grad")
_declare_gradient("_dirichlet_grad")
