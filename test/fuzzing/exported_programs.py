"""The other fuzzers' programs, exported to C for a random target, linked and run."""

import copy
import itertools
import random
import re
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from c_programs import TARGETS, WITH_THREADS, Exported, RunError, as_python_gives_them, passed_to_c
from oracle import Python, assert_same
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import torch_ext as tx
from fuzzing import differential, loop_nests, sized_programs
from fuzzing.exact_programs import NAMES, NoLayouts, exact_program
from fuzzing.smooth_programs import random_program
from torch_ext._base.errors import AliasError, UnsupportedError


class _Linked(NamedTuple):
    program: Exported
    setup: str

    def __call__(self, arguments, sizes=()):
        return self.program(*passed_to_c(arguments), setup=self.setup, sizes=sizes)


def _exact(seed, export):
    (source, (example, bases)), names = exact_program(seed), dict(NAMES)
    exec(compile(source, f"<program {seed}>", "exec"), names)
    bases[-3:-1] = example[-3:-1]  # an int is a constant, and so may a float be
    program = export(lambda *given: names["program"](tx, tx.layout, *given), names["inputs"](*example))
    ours, theirs = (names["inputs"](*copy.deepcopy(bases)) for _ in range(2))
    assert_same((program(ours), ours), (names["program"](Python, NoLayouts, *theirs), theirs), tolerance=0)


def _smooth(seed, export):
    function, ours = random_program(seed)

    def shifted(cf, *xs):
        return [x + 1 for x in function(cf, *xs)]

    if not differential.is_stable(shifted, ours):
        return "unstable"
    theirs, run = copy.deepcopy(ours), export(lambda *given: shifted(tx, *given), ours)
    assert_same((run(ours), ours), (shifted(Python, *theirs), theirs), tolerance=1e-8)


def _nest(seed, export):
    source, ours = loop_nests.nest_of(seed)
    function, theirs = loop_nests.function_of(source, seed), copy.deepcopy(ours)
    expected = [x for x in tree_leaves(function(*theirs)) if x is not None]
    if not loop_nests.is_exact(theirs):
        return "skipped"
    results = export(function, ours)(ours)
    assert_same((results[:3], ours), (expected[:3], theirs), tolerance=0)


def _sizes_for(program, n, m):
    """The size arguments that give the inputs these shapes. None if the code has ruled them out."""
    names = re.findall(r"/\* (.*): at least 2", program.header)
    for values in itertools.product({size // k for size in (n, m) for k in range(1, 7)}, repeat=len(names)):
        sizes = dict(zip(names, values, strict=True))
        if [shape for _, shape in program.types_of("in", sizes)][:2] == [[n, m], [m]]:
            return sizes
    return None


def _sized(seed, export):
    rng, function = random.Random(seed), sized_programs.function_of(sized_programs.source_of(seed), seed)
    example = [*sized_programs.inputs_of(seed, 6, 10), 6]
    run = export(function, example, dynamic_shapes=[[Dim.AUTO] * 2, [Dim.AUTO], None, None])
    for n, m in [(6, 10), *((rng.choice(sized_programs.SIZES[2:]), rng.choice([10, 3, 17])) for _ in range(2))]:
        x, y, _ = sized_programs.inputs_of(seed, n, m)
        if (sizes := _sizes_for(run.program, n, m)) is None:
            continue
        try:
            with tx.options(eager=True):
                expected = list(function(x, y, *example[2:]))
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        try:
            results = run([x, y, *example[2:]], sizes=sizes)
        except RunError as error:
            if (n, m) == (6, 10) or not str(error).startswith("A size is"):
                raise
        else:
            results = as_python_gives_them(run.program.header, results)
            torch.testing.assert_close(results, expected, rtol=1e-7, atol=1e-7, equal_nan=True)


_KINDS = (_exact, _exact, _smooth, _nest, _sized)


def source_of(seed):
    sources = {
        _exact: lambda: exact_program(seed).source,
        _nest: lambda: loop_nests.nest_of(seed)[0],
        _sized: lambda: sized_programs.source_of(seed),
    }
    return sources.get(_KINDS[seed % 5], str)()


def check(seed):
    """Raises if the exported program gives or leaves other values than Python does."""
    rng = random.Random(f"export {seed}")
    target, setup = rng.choice(TARGETS), rng.choice(["", WITH_THREADS])

    def export(function, example, **options):
        return _Linked(Exported(tx.lower(function, *example, **options), Path(folder), target), setup)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            return _KINDS[seed % 5](seed, export) or "agreed"
        except AliasError:
            return "refused"
        except Exception as error:
            if isinstance(error, UnsupportedError) and "runs in Python or in ATen" in str(error):
                return "refused"
            error.add_note(f"for {target}{' with threads' * bool(setup)}")
            raise
