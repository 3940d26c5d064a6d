"""Runs the entries of torch's own database of ops through torch_ext, against the CPU."""

import contextlib
import enum
import random
import re
import warnings
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

import torch_ext as tx

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Status(enum.IntEnum):
    """An entry has the last status that any of its samples has."""

    COMPILED = enum.auto()
    FALLS_BACK = enum.auto()
    REFUSED = enum.auto()  # with a tx.Error
    CRASHED = enum.auto()  # with any other exception
    WRONG = enum.auto()


class Outcome(NamedTuple):
    status: Status
    reason: str = ""
    has_values: bool = True  # false for draws and `empty`, of which only shapes and dtypes are compared


def entries(dtype):
    """Those that run on the CPU. The jiterator's claim to, but need CUDA."""
    return [op for op in op_db if dtype in op.supported_dtypes("cpu") and not op.name.startswith("jiterator")]


def _is_size(value):
    return isinstance(value, torch.Size)


def copied(tree, device):
    """With the same strides and offsets, and sharing storage in the same way."""
    storages = {}

    def copy(value):
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout is not torch.strided or value.is_conj() or value.is_neg():
            return value.to(device, copy=True)
        storage = value.untyped_storage()
        key = storage.data_ptr(), value.dtype
        if key not in storages or not storage.nbytes():
            storages[key] = value.new_empty(0).set_(storage).to(device, copy=True)
        return storages[key].as_strided(value.shape, value.stride(), value.storage_offset())

    return tree_map(copy, tree, is_leaf=_is_size)


def _eagerly(function, args, kwargs):
    args, kwargs = copied((args, kwargs), "cpu")
    return function(*args, **kwargs), args


def on_device(function, args, kwargs):
    args, kwargs = copied((args, kwargs), tx.device())
    kwargs |= {"device": tx.device()} if "device" in kwargs else {}
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, (function(*args, **kwargs), args), is_leaf=_is_size)


def on_xla(function, args, kwargs):
    with tx.options(backend="xla"):
        return on_device(function, args, kwargs)


def _of_tensors(function, args, kwargs):
    """Returns a function of the call's tensors, and those."""
    leaves, structure = tree_flatten((args, kwargs), is_leaf=_is_size)

    def call(*tensors):
        given = iter(tensors)
        args, kwargs = structure.unflatten([next(given) if isinstance(x, torch.Tensor) else x for x in leaves])
        return function(*args, **kwargs)

    return call, [x for x in leaves if isinstance(x, torch.Tensor)]


def compiled(function, args, kwargs):
    args, kwargs = copied((args, kwargs), "cpu")
    call, tensors = _of_tensors(function, args, kwargs)
    return tx.compile(call)(*tensors), args


def _enlarged(x):
    for dim, size in enumerate(x.shape if x.layout is torch.strided else ()):
        x = x.index_select(dim, torch.arange(2 * size + 7) % size) if size > 1 else x
    return x.clone()


def after_larger_sizes(function, args, kwargs):
    """The program is recorded with symbolic sizes, for other ones than it then runs at."""
    args, kwargs = copied((args, kwargs), "cpu")
    call, tensors = _of_tensors(function, args, kwargs)
    program = tx.compile(call, dynamic=True)
    with contextlib.suppress(Exception):  # the other arguments may not fit them
        program(*map(_enlarged, tensors))
    return program(*tensors), args


class _NoticingDraws(TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        result = op(*args, **(kwargs or {}))
        self.has_drawn |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


def _assert_matches(actual, expected, tolerance, has_values):
    wanted, structure = tree_flatten(expected)
    for got, want in zip(structure.flatten_up_to(actual), wanted, strict=True):
        if isinstance(want, int | float) and isinstance(got, torch.Tensor):
            got = got.item()  # compiled code returns a computed number as a 0-dim tensor
        if not isinstance(want, torch.Tensor | float):
            assert got == want, f"{got} is not {want}"
        elif has_values:
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
        elif isinstance(want, torch.Tensor):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), "another dtype or shape"


def compare(way, function, args, kwargs, *, tolerance=1e-4, has_values=True):
    """One call's results, and what it leaves in its arguments."""
    expected = _eagerly(function, args, kwargs)
    # In a run of its own, as some of torch's code takes another path under a mode.
    with _NoticingDraws() as draws:
        _eagerly(function, args, kwargs)
    has_values &= not draws.has_drawn
    tx.metrics.reset()
    try:
        actual = way(function, args, kwargs)
    except Exception as error:
        with contextlib.suppress(tx.Error):
            tx.sync()  # what is left pending must not reach the next sample
        status = Status.REFUSED if isinstance(error, tx.Error) else Status.CRASHED
        return Outcome(status, f"{type(error).__name__}: {str(error).strip().splitlines()[0]}", has_values)
    try:
        _assert_matches(actual, expected, tolerance, has_values)
    except (AssertionError, ValueError) as error:
        return Outcome(Status.WRONG, " ".join(str(error).split()), has_values)
    if tx.metrics.counter("fallbacks"):
        return Outcome(
            Status.FALLS_BACK, " ".join(sorted(set(re.findall(r"aten\.(\w+)", tx.metrics.report())))), has_values
        )
    return Outcome(Status.COMPILED, "", has_values)


def gradients_of(function):
    """The gradients of an uneven sum of the results, for each floating-point argument."""

    def gradients(*args, **kwargs):
        args = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), args)
        results = [y for y in tree_leaves(function(*args, **kwargs)) if getattr(y, "requires_grad", False)]
        inputs = [x for x in tree_leaves(args) if getattr(x, "requires_grad", False)]
        seeds = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in results]
        return torch.autograd.grad(results, inputs, seeds, allow_unused=True) if results else ()

    return gradients


def run_entry(way, op, dtype, *, most_samples=None, seed=0, transform=lambda function: function):
    with warnings.catch_warnings(action="ignore"):
        samples = list(op.sample_inputs("cpu", dtype))
        if most_samples is not None and len(samples) > most_samples:
            samples = random.Random(seed).sample(samples, most_samples)
        outcomes = []
        for sample in samples:
            if op.name == "topk" and sample.input.unique().numel() < sample.input.numel():
                # torch does not say which of equal elements it takes, so the input is made to have none.
                sample.input = torch.randperm(sample.input.numel()).view(sample.input.shape).to(dtype)
            arguments = (sample.input, *sample.args), sample.kwargs
            is_defined = not getattr(op, "has_nondeterministic_output", "empty" in op.name)  # torch 2.11 lacks it
            outcome = compare(
                way, transform(op.op), *arguments, tolerance=TOLERANCES.get(dtype, 1e-4), has_values=is_defined
            )
            if outcome.status > Status.REFUSED:
                outcome = outcome._replace(reason=f"{outcome.reason} for {sample.summary()}")
            outcomes.append(outcome)
    worst = max(outcomes, key=lambda outcome: outcome.status)
    return worst._replace(has_values=all(outcome.has_values for outcome in outcomes))
