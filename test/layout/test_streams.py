"""Streams, their transfer lists, local memory, and the compiler's own use of them."""

import itertools

import pytest
import torch
from oracle import assert_same
from processes import run_script

import torch_ext as tx
from torch_ext import _C
from torch_ext.layout import Layout, empty, layout_of, stream_layout, to_layout, transfers

L1 = Layout(memory="l1")
TILE_BYTES = 32 * 32 * 4


def tiled(grid=(1, 1), **fields):
    return Layout(grid=grid, tile=(32, 32), **fields)


def moved_bytes(run):
    before = _C.layout.transfer_totals()[3]
    return run(), _C.layout.transfer_totals()[3] - before


def test_pieces_take_two_slots_in_turn():
    stream = stream_layout(torch.ones(10, 100), empty((4, 100), torch.float32, L1))
    assert [t[:3] for t in transfers(stream)] == [(800 * k, 800 * (k % 2), 800) for k in range(5)]
    assert tx.metrics.counter("executions") == 0


def test_one_slot_where_two_do_not_fit_or_are_not_needed():
    x = to_layout(torch.ones(64, 64), tiled())
    one_tile = transfers(stream_layout(x, empty((32, 32), torch.float32, tiled(memory="l1"))))
    assert one_tile == [(k * TILE_BYTES, 0, TILE_BYTES, ((0, 0),)) for k in range(4)]
    assert transfers(stream_layout(x, empty((64, 64), torch.float32, tiled(memory="l1")))) == [
        (0, 0, 4 * TILE_BYTES, ((0, 0),))
    ]


def test_gather_merges_what_is_contiguous():
    x = torch.randn(128, 128)
    storage = empty((128, 128), torch.float32, tiled(memory="l1"))
    stream = stream_layout(to_layout(x, tiled((2, 2))), storage, layout=tiled())
    listed = transfers(stream)
    assert layout_of(stream) == tiled()
    assert {t.cores for t in listed} == {((0, 0),)}
    assert [t.source // TILE_BYTES for t in listed] == [0, 4, 2, 6, 12, 10, 14]
    assert all(a.source + a.nbytes != b.source for a, b in itertools.pairwise(listed))
    assert_same(stream, x, 0)


def test_a_multicast_product_reads_each_tile_once():
    a, b = torch.randn(2, 128, 128)
    storage = empty((64, 128), torch.float32, tiled((2, 2), memory="l1"))
    left, right = (stream_layout(to_layout(x, tiled((2, 2))), storage, multicast=axis) for x, axis in ((a, 1), (b, 0)))
    for stream, lines in (left, [((0, 0), (0, 1)), ((1, 0), (1, 1))]), (right, [((0, 0), (1, 0)), ((0, 1), (1, 1))]):
        listed = transfers(stream)
        starts = [start for t in listed for start in range(t.source, t.source + t.nbytes, TILE_BYTES)]
        assert sorted(starts) == list(range(0, a.nbytes, TILE_BYTES))
        assert sorted({t.cores for t in listed}) == lines
    product, moved = moved_bytes(lambda: (left @ right).cpu())
    assert moved == a.nbytes + b.nbytes
    assert_same(product, a @ b)


def test_reduction_combines_the_shards(agrees):
    def program(flow, x):
        if flow is not tx:
            return x[:3] + torch.cat([x[3:], torch.zeros_like(x[:1])]), x.unflatten(1, (4, 2)).amax(1)
        storage, source = empty((2, 2), x.dtype, L1), to_layout(x, Layout(grid=(2, 4)))
        summed = stream_layout(source, storage, reduce=("sum", 0))
        assert layout_of(summed) == Layout(grid=(1, 4))
        return summed, stream_layout(source, storage, reduce=("max", 1))

    agrees(program, -torch.rand(5, 8))


def test_streams_that_are_cut_alike_keep_in_step():
    def program(a, b):
        storage = empty((16, 256), torch.float32, L1)
        return (stream_layout(a, storage) * stream_layout(b, storage)).sum(0).sqrt()

    a, b = torch.rand(2, 4096, 256)
    assert tx.lower(program, a, b).memory_plan().arena_bytes < 8192
    result, moved = moved_bytes(lambda: tx.compile(program)(a, b))
    assert moved == a.nbytes + b.nbytes
    assert_same(result, (a * b).sum(0).sqrt())


def test_a_long_sum_is_accurate_and_the_same_on_any_threads():
    x = torch.full((8192, 256), 0.1)
    total = tx.compile(lambda x: stream_layout(x, empty((2, 64), x.dtype, L1), layout=Layout(grid=(4, 1))).sum())
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(total(x))
    finally:
        torch.set_num_threads(threads)
    assert results[0] == results[1]
    assert_same(results[0], x.double().sum().float(), 1e-6)


def test_a_large_result_waits_and_is_never_stale():
    x = torch.ones(2100, 2048)
    stream = stream_layout(x, empty((16, 2048), torch.float32, L1))
    assert (stream * 2).sum().item() == 2 * x.numel()
    assert tx.metrics.counter("executions") == 1
    doubled, other = stream * 2, torch.ones(3).to(tx.device()) + 1
    x.add_(1)
    with pytest.raises(tx.Error, match="written in place before a pending op had read it"):
        doubled.cpu()
    assert other.tolist() == [2, 2, 2]


def test_four_gibibytes_through_256_kibibytes(tmp_path):
    words = run_script(f"""
        import numpy as np, torch, torch_ext as tx
        from torch_ext.layout import Layout, empty, stream_layout

        def anonymous():
            status = open("/proc/self/status").read()
            return int(status.split("RssAnon:")[1].split()[0]) >> 10

        def run(x):
            with tx.options(l1_bytes=256 << 10):
                storage = empty((16, 4096), torch.float32, Layout(memory="l1"))
                stream = stream_layout(x, storage, layout=Layout(grid=(2, 1)))
                return stream.sum().item(), (stream @ torch.arange(4096.0).to("ext")).cpu()

        run(torch.ones(64, 4096))
        rows = 1 << 18
        array = np.memmap({str(tmp_path / "sparse")!r}, np.float32, "w+", shape=(rows, 4096))
        marked = [0, 77777, rows // 2, rows - 1]
        array[marked, [5, 4095, 1, 100]] = [1, 2, 3, 4]
        peak = before = anonymous()
        watching = True

        def watch():
            global peak
            while watching:
                peak = max(peak, anonymous())
                time.sleep(0.01)

        import threading, time
        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            total, product = run(torch.from_numpy(array))
        finally:
            watching = False
        print(total, *product[marked].tolist(), product.count_nonzero().item(), peak - before)
    """)
    *values, grown_mebibytes = map(float, words)
    assert values == [10, 5, 8190, 3, 400, 4]
    assert grown_mebibytes < 64


def in_l1(x):
    return to_layout(x, Layout(grid=(2, 1), memory="l1"))


def test_the_planner_holds_l1_to_its_capacity():
    x, y = torch.randn(64, 64), torch.randn(32, 64)
    together = tx.compile(lambda x, y: in_l1(x)[:32] + in_l1(y))
    in_turn = tx.compile(lambda x, y: in_l1(y + in_l1(x).sum()) + 1)
    with tx.options(l1_bytes=12288):
        assert_same(together(x, y), x[:32] + y)
    with tx.options(l1_bytes=12287):
        assert_same(in_turn(x, y), y + x.sum() + 1)
        with pytest.raises(tx.Error, match=r"(?s)12288 bytes.*12287.*8192 bytes: float32\[64, 64\].*4096 bytes: float"):
            together(x, y)


def test_storage_counts_against_the_capacity():
    program = tx.compile(lambda x: stream_layout(x, empty((32, 64), x.dtype, L1)) + in_l1(x))
    with tx.options(l1_bytes=10000), pytest.raises(tx.Error, match=r"8192 bytes: the storage .*test_streams\.py"):
        program(torch.ones(64, 64))


def test_too_much_in_l1_on_the_device_loses_nothing_else():
    with tx.options(l1_bytes=10000):
        x = torch.ones(64, 64).to(tx.device())
        total, other = in_l1(x) + in_l1(-x), x + 1
        with pytest.raises(tx.Error, match="The largest buffers"):
            total.cpu()
        assert other.sum().item() == 8192


@pytest.mark.parametrize("columns", [768, 770])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_invariant_weights_are_packed_once(columns, is_transposed):
    def program(xs, w):
        return tx.scan(lambda _, x: (None, x @ w), None, xs)[1]

    xs, w = torch.randn(3, 8, 256), torch.randn(columns, 256).t() if is_transposed else torch.randn(256, columns)
    before, _, inside = tx.lower(program, xs, w).kernel_text().partition("loop:")
    assert before.count("to_layout") == 1 and "tile=256x" in before
    assert "to_layout" not in inside
    assert_same(tx.compile(program)(xs, w), xs @ w)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(256, 256, 256), (131, 1100, 333), (700, 200, 70)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_product_streams_its_panels(rows, depth, columns, dtype):
    a, b, bias = (torch.randn(shape, dtype=dtype) for shape in ((depth, rows), (depth, columns), (columns,)))

    def program(a, b):
        return torch.addmm(bias, a.t(), b).relu()

    text = tx.lower(program, a, b).kernel_text()
    assert "stream_layout" in text and " in l1 at 0" in text and "aten_product" not in text
    result, moved = moved_bytes(lambda: tx.compile(program)(a, b))
    assert moved >= b.nbytes
    assert_same(result, program(a, b))


def test_a_few_rows_times_transposed_weights_stream_the_rows():
    x, w = torch.randn(64, 512), torch.randn(600, 512)
    result, moved = moved_bytes(lambda: tx.compile(torch.nn.functional.linear)(x, w))
    assert x.nbytes <= moved < w.nbytes
    assert_same(result, x @ w.t())


def test_products_follow_the_capacity():
    a, b = torch.randn(2, 300, 300)
    texts = set()
    # Where the panels get shallower depends on the width of the vectors.
    for capacity in (1 << 20, 128 << 10, 32 << 10, 64):
        with tx.options(l1_bytes=capacity):
            assert_same(tx.compile(torch.mm)(a, b), a @ b)
            texts.add(text := tx.lower(torch.mm, a, b).kernel_text())
    assert len(texts) >= 3 and tx.metrics.counter("compiles") == 4
    assert "aten_product" in text


def test_a_stream_that_is_long_enough_to_be_prefetched():
    x = torch.arange(4100.0 * 1030).remainder(7).view(4100, 1030)
    storage = empty((32, 1030), torch.float32, Layout(memory="l1"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        doubled, sums = tx.compile(lambda x: ((s := stream_layout(x, storage)) * 2, s.sum(0)))(x)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(doubled, x * 2) and torch.equal(sums, x.sum(0))
