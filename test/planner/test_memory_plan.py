"""ctx.memory_plan(), and how compiled programs share memory."""

import itertools
import re
from xml.etree import ElementTree

import pytest
import torch
from naive_packing import assert_valid, most_live
from oracle import assert_same

import torch_ext as tx
from benchmarks.loops import WORKLOADS
from benchmarks.memory_suite import lowered
from torch_ext._cli import main

N = 256
MATRIX = N * N * 4  # bytes
SMALL = MATRIX // 8  # room for vectors and scalars


def checked(context):
    plan = context.memory_plan()
    assert_valid(plan.buffers, {buffer.id: buffer.offset for buffer in plan.buffers}, plan.arena_bytes)
    assert plan.lower_bound_bytes == most_live(plan.buffers)
    return plan


def planned(function, *arguments):
    """Also checks that the program computes the right values in that memory."""
    with tx.options(eager=True):
        expected = function(*arguments)
    assert_same(tx.compile(function)(*arguments), expected, 1e-3)
    assert tx.metrics.counter("fallbacks") == 0
    return checked(tx.lower(function, *arguments))


def large(plan):
    return [buffer for buffer in plan.buffers if buffer.size >= MATRIX]


def share_bytes(a, b):
    return a.offset < b.offset + b.size and b.offset < a.offset + a.size


def matrix():
    return torch.rand(N, N)


def through_memory(x):
    """A running sum is always stored, so this needs one temporary of x's size."""
    return x.cumsum(0, dtype=x.dtype).amax(1)


def test_disjoint_lifetimes_share_whatever_their_dtypes():
    def stages(x):
        floats = through_memory(x)
        ints = through_memory((x + floats).to(torch.int32))
        return through_memory((x + ints).double())

    plan = planned(stages, matrix())
    floats, ints, doubles = large(plan)
    assert (floats.size, ints.size, doubles.size) == (MATRIX, MATRIX, 2 * MATRIX)
    assert share_bytes(floats, doubles) and share_bytes(ints, doubles)
    assert plan.arena_bytes < 2 * MATRIX + SMALL


def test_an_elementwise_chain_runs_in_place():
    def chain(x):
        y = x.cumsum(0)
        for _ in range(4):
            # The reduction reads all of y before the next link can start, so each link is stored.
            y = (y - y.mean()).tanh().exp()
        return y.amax(0) + y.sum(1)

    context = tx.lower(chain, matrix())
    (buffer,) = large(planned(chain, matrix()))
    assert len(re.findall(rf"launch kernel\d+\({buffer.id},", context.kernel_text())) > 2


def test_a_view_keeps_its_base_alive():
    def program(x, reads_view_last):
        view = x.cumsum(0).T[3:]
        early = view.sum(0)
        later = through_memory(x + early)
        return (view * later).sum(1) if reads_view_last else later

    base, other = large(planned(program, matrix(), True))
    assert base.upper > other.upper and not share_bytes(base, other)
    assert share_bytes(*large(planned(program, matrix(), False)))


@pytest.mark.parametrize("flag", [True, False])
def test_the_branches_of_a_cond_overlap(flag):
    def program(flag, x):
        return tx.cond(flag, through_memory, lambda x: through_memory(x.T.sin()), x)

    plan = planned(program, torch.tensor(flag), matrix())
    assert share_bytes(*large(plan))
    assert plan.arena_bytes < MATRIX + SMALL


@pytest.mark.parametrize(
    ("step", "computed", "most_buffers"),
    [(lambda a, b: (b, a), 0, 2), (lambda a, b: (b, a + b), 1, 3), (lambda a, b: (b.T @ b[0] + a.T, b), 1, 3)],
    ids=["swap", "fibonacci", "double buffer"],
)
def test_carries_swap_without_a_copy(step, computed, most_buffers):
    def program(a, b):
        # The total keeps the loop from being split into lanes.
        a, b, total = tx.fori_loop(0, 5, lambda i, c: (*step(*c[:2]), c[2] + c[0][0, 0]), (a, b, 0.0))
        return (a * b * b).sum(0) + total

    plan = planned(program, matrix(), matrix())
    assert plan.arena_bytes < most_buffers * MATRIX + SMALL
    lines = tx.lower(program, matrix(), matrix()).kernel_text().splitlines()
    loop = next(k for k, line in enumerate(lines) if line.startswith("  loop"))
    body = "\n".join(itertools.takewhile(lambda line: line.startswith("    "), lines[loop + 1 :]))
    written = re.findall(r"kernel\d+\((b\d+)", body)
    assert "rotate" in body or computed
    assert sum(name in (buffer.id for buffer in large(plan)) for name in written) == computed


def test_what_every_step_reads_outlives_the_loop():
    def program(x):
        outer = x.cumsum(0) / N
        return tx.fori_loop(0, 3, lambda i, v: through_memory(x * (outer * v).mean(1)) / N, x[0])

    assert not share_bytes(*large(planned(program, matrix())))


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_within_five_percent_of_its_bound(name):
    plan = checked(lowered(WORKLOADS[name]))
    assert plan.lower_bound_bytes <= plan.arena_bytes <= 1.05 * plan.lower_bound_bytes


def test_the_plan_is_the_program_s_and_is_repeatable():
    context = lowered(WORKLOADS["decode"])
    plan, text = context.memory_plan(), context.kernel_text()
    assert plan.buffers == context.memory_plan().buffers
    assert f"an arena of {plan.arena_bytes} bytes" in text
    for buffer in plan.buffers:
        assert isinstance(buffer, tx.planner.Buffer)
        assert re.search(rf"\b{buffer.id}\b.* arena at {buffer.offset}\b", text)


@pytest.mark.parametrize("name", ["oscillator", "sgd"])
def test_csv_and_svg(name, tmp_path):
    plan = lowered(WORKLOADS[name]).memory_plan()
    given, written = tmp_path / "plan.csv", tmp_path / "again.csv"
    given.write_text(plan.to_csv())
    assert tx.planner.read_csv(given) == list(plan.buffers)
    assert main(["plan", str(given), "--capacity", str(plan.arena_bytes), "--output", str(written)]) == 0
    assert written.read_text() == plan.to_csv()
    assert len(ElementTree.fromstring(plan.to_svg()).findall("{*}rect")) == len(plan.buffers)


def test_a_context_without_a_graph_has_no_plan():
    with pytest.raises(tx.Error, match="holds no graph"):
        tx.LoweringContext().memory_plan()
