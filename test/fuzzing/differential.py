"""Runs one random program as a Python loop, on the native back end and on XLA, and compares them."""

import copy
import random
import warnings

import torch
import ways
from oracle import Python, assert_agrees, assert_same

import torch_ext as tx
from fuzzing import meaning_programs
from fuzzing.exact_programs import NAMES, NoLayouts, exact_program
from fuzzing.meaning_programs import meaning_program
from fuzzing.smooth_programs import random_program
from torch_ext._base.errors import AliasError
from torch_ext._base.options import overridden


def _settings(seed, with_xla):
    """Pairs of a way to run and its options."""
    rng = random.Random(seed)
    policy = {"special_scalars": rng.choice(["unless_parameter", "inline", "device_data"])}
    # The checking mode keeps nothing in registers, so each program also runs without it.
    native = [
        (
            rng.choice([ways.directly, ways.compiled, ways.compiled, ways.on_device]),
            policy | {"checks_memory": checks_memory, "loop_allocations": rng.choice(["relax", "relax", "keep"])},
        )
        for checks_memory in (True, False)
    ]
    return native + [(ways.compiled, policy | {"backend": "xla"})] * with_xla


def _run_exact(names, way, bases):
    def program(cf, *inputs):
        return names["program"](cf, tx.layout, *inputs)

    if way is ways.on_device:  # a move to the device would close the gaps of a view
        return way(lambda cf, *moved: program(cf, *names["inputs"](*moved)), *bases)
    return way(program, *names["inputs"](*bases))


def compare_source(source, runs, seed, with_xla=True):
    """Gives "agreed", or "refused" where storage that is written has two names."""
    names, outcome = dict(NAMES), "agreed"
    exec(compile(source, f"<program {seed}>", "exec"), names)
    for way, settings in _settings(seed, with_xla):
        # The second run has other values, and meets what the first left in the caches.
        for bases in runs[: None if settings.get("checks_memory") else 1]:
            theirs, ours = copy.deepcopy(bases), copy.deepcopy(bases)
            expected = names["program"](Python, NoLayouts, *names["inputs"](*theirs))
            try:
                with overridden(**settings):
                    actual = _run_exact(names, way, ours)
                assert_same([actual, ours], [expected, theirs], tolerance=0)
            except AliasError:
                outcome = "refused"
                break
            except Exception as error:
                error.add_note(f"{way.__name__} with {settings}")
                raise
    return outcome


def compare_meaning(seed, with_xla=True):
    source, arguments = meaning_program(seed)
    names = dict(meaning_programs.NAMES)
    exec(compile(source, f"<program {seed}>", "exec"), names)

    def outcome(cf, around_forward, around_backward):
        tensors = [x.clone().requires_grad_() for x in arguments[:3]]
        names["generator"] = generator = torch.Generator().manual_seed(seed)

        def both(*given):
            first, second = around_forward(lambda *inner: names["program"](cf, *inner))(*given)
            if first.requires_grad:
                first.sum().backward()
            return first, second

        first, second = around_backward(both)(*tensors, arguments[3])
        seen = first.detach().clone()
        first.detach().zero_()
        return seen, second, [x.grad for x in tensors], generator.get_state()

    def plain(function):
        return function

    expected = outcome(Python, plain, plain)
    for backend in ["native", "xla"][: 1 + with_xla]:
        with overridden(backend=backend):
            arounds = (tx.compile, plain) if random.Random(f"{seed}{backend}").random() < 0.5 else (plain, tx.compile)
            assert_same(outcome(tx, *arounds), expected, tolerance=1e-9)
    return "agreed"


def compare(seed, with_xla=True):
    """Raises if the program of this seed differs anywhere."""
    if seed % 5 == 1:
        return compare_meaning(seed, with_xla)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        if seed % 5:
            return compare_source(*exact_program(seed), seed, with_xla)
        program, arguments = random_program(seed)

        def shifted(cf, *xs):
            return [x + 1 for x in program(cf, *xs)]

        for way, settings in _settings(seed, with_xla):
            try:
                with overridden(**settings):
                    assert_agrees(way, shifted, *arguments, tolerance=1e-8)
            except AssertionError:
                if is_stable(shifted, arguments):
                    raise
                return "unstable: one unit in the last place of the inputs changes the oracle's result as much"
        return "agreed"


def is_stable(program, arguments):
    def from_nearby(_, *xs):
        return program(Python, *(x.nextafter_(x + 1) for x in xs))  # in place, as what it writes is compared too

    try:
        assert_agrees(from_nearby, program, *arguments, tolerance=1e-8)
    except AssertionError:
        return False
    return True


def _failure_of(source, runs, seed):
    try:
        with warnings.catch_warnings(action="ignore"):
            compare_source(source, runs, seed)
    except Exception as error:
        return type(error), str(error)[:12], hasattr(error, "__notes__")
    return None


def shrunk_source(seed):
    """The source of a failing exact program, without the lines that the failure does not need."""
    source, runs = exact_program(seed)
    lines, failure = source.splitlines(), _failure_of(source, runs, seed)
    for k in reversed(range(3, len(lines))):
        if failure and _failure_of("\n".join(lines[:k] + lines[k + 1 :]), runs, seed) == failure:
            del lines[k]
    return "\n".join(lines)
