"""Bounds against brute force, and plans against a naive validator, on seeded random cases."""

import itertools
import os
import random
import re
import warnings

import pytest
import torch

import torch_ext as tx
from torch_ext import kernel
from torch_ext._C import nest as native

CASES = int(os.environ.get("TORCH_EXT_TEST_PROGRAMS", "20"))
N = native.size("N")


def random_source(rng, names, depth, kinds):
    """A Python expression, which is evaluated both on ints and on symbols."""
    if depth == 0 or rng.random() < 0.2:
        terms = [f"{name} * c({rng.choice([-2, -1, 1, 1, 2, 3])})" for name in names if rng.random() < 0.6]
        return "(" + " + ".join([*terms, f"c({rng.randint(-4, 6)})"]) + ")"
    parts = [random_source(rng, names, depth - 1, kinds) for _ in range(3)]
    return rng.choice(kinds).format(*parts, divisor=rng.randint(2, 4))


LINEAR = ["min({0}, {1})", "max({0}, {1})", "abs({0})", "({0} + {1})", "({0} - {1})"]
PERIODIC = [*LINEAR, "({0} // {divisor})", "({0} % {divisor})", "select({0}, {1}, {2})"]
NONLINEAR = [*PERIODIC, "({0} * {1})", "({0} * {1})"]
ON_INTS = {"c": int, "select": lambda test, one, other: one if test >= 0 else other}
ON_SYMBOLS = {
    "c": native.Expr,
    "min": lambda *options: native.min_of(options),
    "max": lambda *options: native.max_of(options),
    "abs": lambda value: native.max_of([value, native.Expr(0) - value]),
    "select": native.select,
}


def random_loops(rng, count):
    """Triangular, banded and sometimes empty."""
    loops = []
    for name in "ijk"[:count]:
        outer = rng.choice([loop[0] for loop in loops] or ["c(1)"])
        begin = rng.choice(["c(0)", "c(0)", "c(-2)", outer, f"max(c(0), {outer} - c(2))", f"{outer} // 2"])
        end = rng.choice(["N", "N", f"{outer} + c(3)", f"N - {outer}", f"min(N, {outer} * c(2))", "N // 2"])
        loops.append((name, begin, end))
    return loops


def steps_of(loops, known):
    if not loops:
        yield known
        return
    name, begin, end = loops[0]
    for value in range(eval(begin, ON_INTS | known), eval(end, ON_INTS | known)):
        yield from steps_of(loops[1:], known | {name: value})


def symbolic(source, loops):
    symbols = ON_SYMBOLS | {"N": N} | {name: native.variable(name) for name, _, _ in loops}
    return eval(source, symbols), [tuple(eval(part, symbols) for part in loop) for loop in loops], symbols


@pytest.mark.parametrize("kinds", [LINEAR, PERIODIC, NONLINEAR], ids=["linear", "periodic", "nonlinear"])
@pytest.mark.parametrize("loop_count", [1, 2, 3])
def test_maximum_against_brute_force(kinds, loop_count):
    exact = 0
    for seed in range(CASES):
        rng = random.Random(seed)
        loops = random_loops(rng, loop_count)
        source = random_source(rng, ["N", *(loop[0] for loop in loops)], 2 if loop_count == 1 else 1, kinds)
        expr, symbolic_loops, _ = symbolic(source, loops)
        maximum, is_exact = expr.maximum_over(symbolic_loops)
        exact += is_exact
        if maximum is None and kinds is NONLINEAR:
            continue
        code = compile(source, "", "eval")
        for n in range(12):
            values = [eval(code, ON_INTS | step) for step in steps_of(loops, {"N": n})]
            bound = maximum.substitute({N: native.Expr(n)}).value
            assert not values or (bound == max(values) if is_exact else bound >= max(values)), (source, loops, n)
    if kinds is LINEAR and loop_count == 1:
        assert exact == CASES
    elif kinds is not NONLINEAR:
        assert exact >= 0.8 * CASES


def test_simplifying_and_printing_keep_the_value():
    for seed in range(5 * CASES):
        rng = random.Random(seed)
        loops = random_loops(rng, 2)
        source = random_source(rng, "Nij", 2, NONLINEAR)
        expr, symbolic_loops, _ = symbolic(source, loops)
        original, simplified = (compile(text, "", "eval") for text in (source, str(expr.simplify(symbolic_loops))))
        for step in itertools.chain(steps_of(loops, {"N": 3}), steps_of(loops, {"N": 8})):
            assert eval(simplified, dict(step)) == eval(original, ON_INTS | step), (source, loops, step)


ON_VALUES = {
    "c": lambda number: kernel.size("N") * 0 + number,
    "min": lambda one, other: one.minimum(other),
    "max": lambda one, other: one.maximum(other),
    "select": lambda test, one, other: kernel.where(test >= 0, one, other),
    "N": kernel.size("N"),
}


@pytest.mark.parametrize("is_symbolic", [False, True], ids=["constant", "symbolic"])
def test_a_cache_is_as_large_as_its_largest_step(is_symbolic):
    for seed in range(CASES):
        rng = random.Random(seed)
        n = rng.randint(0, 12)
        sources = [f"c(5000) + {random_source(rng, 'Nij', 1, PERIODIC)}" for _ in range(2)]
        width = rng.choice(["c(3)", "i + c(1)", "N - i"])
        names = ON_VALUES if is_symbolic else ON_VALUES | {"N": ON_VALUES["c"](n)}
        x = kernel.input("x", 10000, torch.int64)

        def element(i):
            def term(j):
                return sum(x[eval(source, names | {"i": i, "j": j})] for source in sources)

            return kernel.sum(eval(width, names | {"i": i}), term)

        y = kernel.compute("y", names["N"], element)
        nest = kernel.Nest(x, y)
        nest.cache_read(x, y.loop("i"))
        steps = [steps_of([("j", "0", width)], {"N": n, "i": i}) for i in range(n)]
        reads = [[eval(source, ON_INTS | step) for step in inner for source in sources] for inner in steps]
        largest = max((max(read) - min(read) + 1 for read in reads), default=0)
        assert nest.plan(N=n).buffers["x_l1"].elements == largest, (sources, width, n)
        assert nest(torch.arange(10000), N=n).tolist() == [sum(read) for read in reads]


def random_pipeline(rng):
    """A nest with a random schedule, and the same stages in Python."""
    size = kernel.size("N")
    x = kernel.input("x", size, torch.int64)
    tensors, rules = [x], []
    for number in range(rng.randint(2, 6)):
        picks = [len(tensors) - 1, rng.randrange(len(tensors))]
        sources = [rng.choice(["i", "i", "N - c(1) - i", "i // 2", "min(i + c(1), N - c(1))"]) for _ in picks]
        is_prefix_sum, dtype = rng.random() < 0.3, rng.choice([torch.int32, torch.int64, torch.float64])

        def element(i):
            def term(k):
                return sum(tensors[p][eval(s, ON_VALUES | {"i": k})] for p, s in zip(picks, sources, strict=True))

            return ((kernel.sum(i, term) if is_prefix_sum else term(i)).to(torch.int64) % 1009).to(dtype)

        tensors.append(kernel.compute(f"s{number}", size, element))
        rules.append((picks, sources, is_prefix_sum))

    def reference(values):
        results, n = [values], len(values)
        for picks, sources, is_prefix_sum in rules:
            reads = list(zip(picks, sources, strict=True))
            terms = [sum(results[p][eval(s, ON_INTS | {"i": i, "N": n})] for p, s in reads) for i in range(n)]
            results.append([(sum(terms[:i]) if is_prefix_sum else terms[i]) % 1009 for i in range(n)])
        return results[-1]

    nest, levels = kernel.Nest(x, tensors[-1]), [None]
    if rng.random() < 0.6:
        levels.append(nest.split(tensors[-1].loop("i"), rng.randint(2, 9)))
    levels.append(tensors[-1].loop("i"))
    if rng.random() < 0.5:
        nest.parallel(rng.choice(levels[1:]))
    # Each stage is at most as far in as its readers.
    depths = sorted(rng.randrange(len(levels)) for _ in tensors[:-1])
    nest.cache_read(x, levels[depths[0]], memory=rng.choice(["dram", "l1"]))
    for stage, depth in zip(tensors[1:-1], [depths[0], *depths[2:]], strict=True):
        nest.compute_at(stage, levels[depth], memory=rng.choice(["dram", "l1"]))
    return nest, reference


def assert_valid(plan):
    """From the printed nest alone: buffers that share bytes are never needed on the same line."""
    lines = plan.text.splitlines()
    indents = [len(line) - len(line.lstrip()) for line in lines]

    def lifetime(name):
        (window,) = [k for k, line in enumerate(lines) if line.lstrip().startswith(f"{name} holds")]
        last = max(k for k, line in enumerate(lines) if re.search(rf"\b{name}\[", line))
        while last + 1 < len(lines) and indents[last + 1] > indents[window]:
            last += 1
        return window, last

    def is_overwritten_in_place(first, second):
        start = lifetime(second.name)[0]
        store = next(k for k in range(start, len(lines)) if lines[k].lstrip().startswith(second.name + "["))
        written = re.search(r"\[.*?\]", lines[store])[0]
        return (first.offset, first.dtype.itemsize) == (second.offset, second.dtype.itemsize) and all(
            k <= store and indents[k] == indents[store] and read == written
            for k in range(start, len(lines))
            for read in re.findall(rf"\b{first.name}(\[.*?\])", lines[k])
        )

    def end(buffer):
        return buffer.offset + buffer.elements * buffer.dtype.itemsize

    buffers = sorted((b for b in plan.buffers.values() if b.elements), key=lambda buffer: lifetime(buffer.name))
    for buffer in buffers:
        assert buffer.offset % 64 == 0
        assert end(buffer) <= (plan.l1_bytes if buffer.memory == "l1" else plan.dram_bytes)
    for first, second in itertools.combinations(buffers, 2):
        is_same_memory = first.memory == second.memory and (
            first.memory == "l1" or first.per_thread == second.per_thread
        )
        if is_same_memory and first.offset < end(second) and second.offset < end(first):
            assert lifetime(first.name)[1] < lifetime(second.name)[0] or is_overwritten_in_place(first, second)


@pytest.mark.parametrize("seed", range(CASES))
def test_random_schedules_keep_the_values_and_have_valid_plans(seed):
    nest, reference = random_pipeline(random.Random(seed))
    for n in (0, 1, 7, 40):
        values = torch.randint(1000, (n,))
        assert_valid(nest.plan(N=n))
        assert nest(values).tolist() == reference(values.tolist()), str(nest)
    with tx.options(loop_allocations="keep"), warnings.catch_warnings(action="ignore"):
        try:
            nest.plan()
        except tx.Error as error:
            assert "l1 cannot be allocated" in str(error)
        else:
            assert nest(values).tolist() == reference(values.tolist())
