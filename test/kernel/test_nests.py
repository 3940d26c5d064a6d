"""Nests that are written by hand: their values, and where their buffers go."""

import platform
import warnings

import pytest
import torch
from processes import run_script
from torch.testing import assert_close

import torch_ext as tx
from torch_ext import _C, kernel
from torch_ext._backend import jit
from torch_ext._base.errors import LoopAllocationWarning

N, M = kernel.size("N"), kernel.size("M")


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def classic(n, memory="l1", **settings):
    a = kernel.input("A", (2 * n, n))
    c = kernel.compute("C", (n, n), lambda i, j: a[2 * i, j] + a[i + 1, j])
    nest = kernel.Nest(a, c, **settings)
    nest.cache_read(a, c.loop("i"), memory=memory)
    return nest, c


def assert_classic_is_right(nest, n):
    a = torch.randn(2 * n, n)
    assert torch.equal(nest(a), a[::2] + a[1 : n + 1])


@pytest.mark.parametrize(("n", "elements"), [(1, 2), (2, 4), (8, 56), (64, 4032)])
def test_relaxed_classic_case(n, elements):
    nest, _ = classic(n)
    buffer = nest.plan().buffers["A_l1"]
    assert (buffer.elements, buffer.scope, buffer.memory, buffer.offset) == (elements, None, "l1", 0)
    assert_classic_is_right(nest, n)


def test_symbolic_classic_case_compiles_once():
    nest, _ = classic(N)
    assert str(nest) == (
        "nest(A: float32[2*N, N]) -> (C: float32[N, N]):\n"
        "  for i in range(N):\n"
        "    allocate A_l1: float32[abs(i-1) + 1, N] in l1\n"
        "    A_l1 holds [abs(i-1)+1, N] from [min(i+1, 2*i), 0]\n"
        "    for A_l1.i0 in range(min(i+1, 2*i), max(i+1, 2*i)+1):\n"
        "      for A_l1.i1 in range(N):\n"
        "        A_l1[A_l1.i0, A_l1.i1] = A[A_l1.i0, A_l1.i1]\n"
        "    for j in range(N):\n"
        "      C[i, j] = A_l1[2*i, j] + A_l1[i+1, j]"
    )
    plan = nest.plan()
    assert plan.buffers["A_l1"].elements == "N * max(2, N-1)"
    assert plan.text.splitlines()[1] == "  allocate A_l1: float32[N * max(2, N-1)] in l1"
    for n in (0, 1, 2, 3, 8, 37, 64):
        assert nest.plan(N=n).buffers["A_l1"].elements == n * max(2, n - 1)
        assert_classic_is_right(nest, n)
    assert tx.metrics.counter("compiles") == 1


@pytest.mark.parametrize("n", [8, N], ids=["constant", "symbolic"])
def test_keep_and_error_policies(n):
    with tx.options(loop_allocations="keep"):
        nest, _ = classic(n, "dram")
        with pytest.warns(LoopAllocationWarning, match="A_dram.*loop variable i") as caught:
            buffer = nest.plan().buffers["A_dram"]
            assert_classic_is_right(nest, 8)
        assert {warning.filename for warning in caught} == {__file__}
        assert (buffer.scope, buffer.offset) == ("i", None)
        assert "abs(i-1)" in buffer.elements
        with pytest.raises(tx.Error, match=r"A_l1.*loop variable i, but l1 cannot be allocated"):
            classic(n)[0].plan()
    with tx.options(loop_allocations="error"), pytest.raises(tx.Error, match=r"A_dram.*loop variable i \(test_nests"):
        nest(torch.zeros(16, 8))


def blur():
    x = kernel.input("x", (M + 2, N + 2))
    rows = kernel.compute("rows", (M + 2, N), lambda y, j: x[y, j] + x[y, j + 1] + x[y, j + 2])
    out = kernel.compute("out", (M, N), lambda i, j: (rows[i, j] + rows[i + 1, j] + rows[i + 2, j]) / 9)
    return kernel.Nest(x, out), rows, out


def assert_blurs(nest):
    x = torch.randn(23, 41)
    assert_close(nest(x), torch.nn.functional.avg_pool2d(x[None], 3, 1)[0])


@pytest.mark.parametrize("policy", ["relax", "keep", "error"])
def test_a_fixed_size_goes_to_the_outermost_scope(policy):
    nest, rows, out = blur()
    nest.compute_at(rows, out.loop("j"), memory="l1")
    with tx.options(loop_allocations=policy), warnings.catch_warnings(action="error"):
        buffer = nest.plan().buffers["rows"]
        assert (buffer.elements, buffer.scope) == (3, None)
        assert_blurs(nest)


@pytest.mark.usefixtures("four_threads")
@pytest.mark.parametrize("memory", ["dram", "l1"])
def test_nothing_is_hoisted_across_a_parallel_loop(memory):
    nest, rows, out = blur()
    blocks = nest.split(out.loop("i"), 4)
    nest.compute_at(rows, out.loop("i"), memory=memory)
    nest.parallel(blocks)
    plan = nest.plan(M=100, N=16)
    assert (plan.buffers["rows"].scope, plan.buffers["rows"].per_thread) == ("i_block", True)
    assert (plan.dram_bytes, plan.l1_bytes) == ((4 * 192, 0) if memory == "dram" else (0, 192))
    assert "shards" in nest.kernel_text()
    assert_blurs(nest)
    x = torch.randn(1002, 502)
    assert_close(nest(x), torch.nn.functional.avg_pool2d(x[None], 3, 1)[0])


def test_a_short_last_block_is_relaxed():
    nest, rows, out = blur()
    nest.compute_at(rows, nest.split(out.loop("i"), 8))
    assert [nest.plan(M=m, N=10).buffers["rows"].elements for m in (0, 3, 8, 100)] == [0, 50, 100, 100]
    assert_blurs(nest)


@pytest.mark.usefixtures("four_threads")
@pytest.mark.filterwarnings("ignore::torch_ext._base.errors.LoopAllocationWarning")
@pytest.mark.parametrize("policy", ["relax", "keep"])
@pytest.mark.parametrize("parallel", ["i", "d"])
def test_causal_attention(policy, parallel):
    q, k, v = (kernel.input(name, (N, M)) for name in "qkv")
    scores = kernel.compute("scores", (N, N), lambda i, j: kernel.sum(M, lambda d: q[i, d] * k[j, d]) / M**0.5)

    def attend(i, d):
        peak = kernel.amax(i + 1, lambda j: scores[i, j])
        total = kernel.sum(i + 1, lambda j: (scores[i, j] - peak).exp())
        return kernel.sum(i + 1, lambda j: (scores[i, j] - peak).exp() * v[j, d]) / total

    out = kernel.compute("out", (N, M), attend)
    nest = kernel.Nest([q, k, v], out)
    nest.compute_at(scores, out.loop("i"))
    nest.parallel(out.loop(parallel))
    inputs = torch.randn(3, 1, 45, 70)
    with tx.options(loop_allocations=policy):
        assert nest.plan().buffers["scores"].elements == ("N" if policy == "relax" else "i + 1")
        assert_close(nest(*inputs[:, 0]), torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)[0])


def test_matrix_product_with_caches_at_two_levels():
    a, b = kernel.input("a", (M, N)), kernel.input("b", (N, 37))
    c = kernel.compute("c", (M, 37), lambda i, j: kernel.sum(N, lambda k: a[i, k] * b[k, j]))
    nest = kernel.Nest([a, b], c)
    x, y = torch.randn(5, 19), torch.randn(37, 19).T
    assert "float32x" in nest.kernel_text()
    assert_close(nest(x, y), x @ y)
    names = nest.cache_read(a, c.loop("i")), nest.cache_read(a, c.loop("k")), nest.cache_read(b, None, memory="dram")
    assert [nest.plan().buffers[name].elements for name in names] == ["N", 1, "37 * N"]
    assert_close(nest(x, y), x @ y)


def test_a_sum_leaves_the_loops_that_it_does_not_depend_on():
    x = kernel.input("x", N)
    y = kernel.compute("y", N, lambda i: x[i] / kernel.sum(N, lambda k: x[k]))
    nest, values = kernel.Nest(x, y), torch.rand(50)
    nest.parallel(y.loop("i"))
    assert str(nest).splitlines()[2] == "  for k in range(N):"
    assert_close(nest(values), values / values.sum())
    nest.cache_read(x, y.loop("i"))
    assert nest.plan().buffers["x_l1"].elements == "N"
    assert_close(nest(values), values / values.sum())


def test_a_long_sum_keeps_growing():
    total = kernel.compute("total", (), lambda: kernel.sum(N, lambda k: (k * 0 + 0.1).to(torch.float32)))
    assert_close(kernel.Nest([], total)(N=10**7), torch.tensor(1e6))


def test_a_product_of_varying_extents_is_exact_once_sizes_are_known():
    a = kernel.input("A", (N, N))
    c = kernel.compute("C", N, lambda i: kernel.sum(i + 1, lambda r: kernel.sum((i, N), lambda s: a[r, s])))
    nest = kernel.Nest(a, c)
    nest.cache_read(a, c.loop("i"))
    assert nest.plan().buffers["A_l1"].elements == "N * N"
    assert [nest.plan(N=n).buffers["A_l1"].elements for n in (1, 9, 100)] == [1, 25, 2550]
    x = torch.randn(9, 9)
    assert_close(nest(x), torch.stack([x[: i + 1, i:].sum() for i in range(9)]))


def ragged(limit=None, memory="dram"):
    counts = kernel.input("counts", N, torch.int32)
    squares = kernel.compute("squares", None, lambda k: k * k)
    out = kernel.compute("out", N, lambda i: kernel.sum(counts[i].clamp(max=limit), lambda k: squares[k]))
    nest = kernel.Nest(counts, out)
    nest.compute_at(squares, out.loop("i"), memory=memory)
    return nest, out


@pytest.mark.usefixtures("four_threads")
def test_a_size_from_data():
    counts = torch.tensor([3, 0, -2, 1000, 40], dtype=torch.int32)
    nest, out = ragged()
    nest.parallel(out.loop("i"))
    with pytest.warns(LoopAllocationWarning, match="squares.*has no bound"):
        assert nest(counts).tolist() == [sum(k * k for k in range(count)) for count in counts.tolist()]
    with pytest.raises(tx.Error, match=r"squares.*has no bound, but l1"):
        ragged(memory="l1")[0].plan()
    nest, _ = ragged(limit=16, memory="l1")
    assert nest.plan().buffers["squares"].elements == 16
    assert nest(counts).tolist() == [5, 0, 0, 1240, 1240]


@pytest.mark.filterwarnings("ignore::torch_ext._base.errors.LoopAllocationWarning")
@pytest.mark.usefixtures("four_threads")
@pytest.mark.parametrize("parallel", ["i", "j"])
def test_a_failed_allocation_is_a_memory_error(parallel):
    counts = kernel.input("counts", N, torch.int64)
    table = kernel.compute("table", (None, None), lambda r, s: r + s)
    out = kernel.compute("out", (N, 2), lambda i, j: table[0, 0] + table[counts[i], counts[i]])
    nest = kernel.Nest(counts, out)
    nest.compute_at(table, out.loop("i"))
    nest.parallel(out.loop(parallel))
    with pytest.raises(MemoryError):
        nest(torch.tensor([1, 2, 3, 2**30]))
    assert nest(torch.tensor([1, 2])).tolist() == [[2, 2], [4, 4]]


@pytest.mark.usefixtures("four_threads")
def test_sparse_rows_are_checked_as_they_run():
    starts, columns = kernel.input("starts", N + 1, torch.int64), kernel.input("columns", M, torch.int64)
    x = kernel.input("x", 6)
    y = kernel.compute("y", N, lambda i: kernel.sum((starts[i], starts[i + 1]), lambda k: x[columns[k]]))
    nest = kernel.Nest([starts, columns, x], y)
    nest.cache_read(x, y.loop("i"))
    nest.parallel(y.loop("i"))

    def run(starts, columns):
        return nest(torch.tensor(starts), torch.tensor(columns), torch.arange(6.0)).tolist()

    assert run([0, 2, 2, 3], [1, 5, 4]) == [6, 0, 4]
    with pytest.raises(IndexError, match=r"x: float32\[6\] is read out of range: columns\[k\] is 6"):
        run([0, 2, 2, 3], [1, 5, 6])
    with pytest.raises(IndexError, match=r"columns: int64\[M\] is read out of range: k is 3"):
        run([0, 2, 2, 4], [1, 5, 4])
    with pytest.raises(IndexError, match=r"beyond 2\*\*31"):
        run([0, 2**63 - 1], [1])


def chain(step, dtypes):
    x = stage = kernel.input("x", N)
    for number, dtype in enumerate(dtypes):
        stage = kernel.compute(f"s{number}", N, lambda i: step(stage, i).to(dtype))
    return kernel.Nest(x, stage)


def test_disjoint_lifetimes_share_bytes_whatever_their_dtypes():
    nest = chain(lambda before, i: before[N - 1 - i] + 1, [torch.float64, torch.int32, torch.int64, torch.float32])
    plan = nest.plan(N=64)
    assert plan.buffers["s0"].offset == plan.buffers["s2"].offset
    assert plan.dram_bytes == 64 * (8 + 4)
    assert torch.equal(nest(torch.arange(64.0)), torch.arange(64.0) + 4)


def test_an_elementwise_chain_runs_in_place():
    nest = chain(lambda before, i: before[i] * 2, [torch.float32, torch.int32, torch.float32, torch.float32])
    assert nest.plan(N=100).dram_bytes == 400
    assert torch.equal(nest(torch.arange(100.0)), torch.arange(100.0) * 16)


def test_exceeding_a_capacity_lists_the_largest_live_buffers():
    nest, rows, out = blur()
    nest.compute_at(rows, out.loop("i"), memory="l1")
    nest.cache_read(nest._signature.inputs[0], out.loop("i"))
    with tx.options(l1_bytes=1000):
        assert_blurs(nest)
        with pytest.raises(tx.Error, match=r"of l1, which has 1000, at M = 1, N = 98") as caught:
            nest(torch.zeros(3, 100))
    assert str(caught.value).splitlines()[2:4] == ["  x_l1: 1200 bytes", "  rows: 1176 bytes"]

    with tx.options(l1_bytes=224):
        assert classic(8)[0].plan().l1_bytes == 224
    with tx.options(l1_bytes=223), pytest.raises(tx.Error, match="A_l1: 224 bytes"):
        classic(8)[0].plan()
    with pytest.raises(tx.Error, match=r"(?s)224 bytes of dram, which has 200.*A_dram: 224 bytes"):
        classic(8, "dram", dram_bytes=200)[0].plan()


def test_the_verifier_rejects_an_allocation_lifted_above_its_variable():
    verified = classic(N)[0]._build().nest
    (loop,) = verified.body
    allocation, *rest = loop.body
    assert allocation.is_allocation
    assert str(verified.with_body([loop])) == str(verified)
    loop.body = rest
    with pytest.raises(_C.InternalError, match="the allocation of A_l1 uses i outside its scope"):
        verified.with_body([allocation, loop])
    with pytest.raises(_C.InternalError, match="A_l1 has no memory"):
        verified.with_body([loop])


def test_the_verifier_rejects_an_allocation_lifted_across_a_parallel_loop():
    nest, rows, out = blur()
    nest.compute_at(rows, out.loop("i"))
    nest.parallel(out.loop("i"))
    verified = nest._build().nest
    (loop,) = verified.body
    allocation, *loop.body = loop.body
    with pytest.raises(_C.InternalError, match="rows has no memory that is its thread's own"):
        verified.with_body([allocation, loop])


FORMULAS = [
    lambda x, n, i: (x.exp() + x.sin() * x.cos() - x.tanh()) / (abs(x) + 1).log().sqrt() + x.erf(),
    lambda x, n, i: x**2 + 2**x + abs(x) ** 0.3 - x.clamp(-0.5, 0.25),
    lambda x, n, i: n // 3 + n % 5 * 2 - n**3,
    lambda x, n, i: n * 0.5 + n / 300,
    lambda x, n, i: (n < 3) & ~(x >= 0) | (n == i),
    lambda x, n, i: (i - 20) // 7 + (i - 20) % 7 + n.maximum(i),
    lambda x, n, i: x.to(torch.float64) * i + (-x).minimum(x),
]


@pytest.mark.parametrize("cpu", [None, "x86-64-v2"] if platform.machine() == "x86_64" else [None])
def test_values_follow_torch(cpu, monkeypatch):
    if cpu:
        jit.host_jit()
        narrow = jit.portable_jit(cpu)
        monkeypatch.setattr(jit, "host_jit", lambda: narrow)
    x, n = kernel.input("x", N), kernel.input("n", N, torch.int8)
    outputs = [kernel.compute(f"f{k}", N, lambda i: formula(x[i], n[i], i)) for k, formula in enumerate(FORMULAS)]
    given = torch.randn(51), torch.randint(-128, 128, (51,), dtype=torch.int8)
    for formula, result in zip(FORMULAS, kernel.Nest([x, n], outputs)(*given), strict=True):
        expected = formula(*given, torch.arange(51))
        # A loop variable promotes as a Python int does, and an arange does not.
        assert_close(result, expected.to(result.dtype) if expected.dtype == torch.int64 else expected)


def test_where_makes_an_index():
    x = kernel.input("x", N)
    rolled = kernel.compute("rolled", N, lambda i: x[kernel.where(i + 1 < N, i + 1, 0)])
    assert torch.equal(kernel.Nest(x, rolled)(torch.arange(37.0)), torch.arange(37.0).roll(-1))


def test_names_stay_out_of_machine_code():
    name = 'a" ; \\ %s @run {é}'
    x = kernel.input(name, kernel.size(name))
    y = kernel.compute(name + "!", x.shape, lambda i: x[i] + 1)
    assert kernel.Nest(x, y)(torch.zeros(2)).tolist() == [1, 1]


def test_ctrl_c_stops_a_nest():
    output = run_script("""
        import os, signal, threading, time, torch_ext as tx
        from torch_ext import kernel

        def interrupt():
            while tx.metrics.counter("executions") == 0:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        N = kernel.size("N")
        total = kernel.compute("total", 4, lambda i: kernel.sum(N, lambda j: kernel.sum(99, lambda k: i + j + k)))
        nest = kernel.Nest([], total)
        nest.parallel(total.loop("i"))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        try:
            nest(N=10**15)
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert output == ["interrupted"]
