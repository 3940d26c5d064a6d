"""Layouts and their three ops: meaning, aliasing, loops and gradients."""

import gc
from pathlib import Path

import pytest
import torch
from oracle import assert_same

import torch_ext as tx
from torch_ext.layout import Layout, empty, layout_of, raw, stream_layout, to_layout, transfers, view_layout

TILED = Layout(tile=(32, 32))
SHARDED = Layout(grid=(2, 2), tile=(16, 16))


def small_storage(tile=None, dtype=torch.float32):
    return empty((32, 32), dtype, Layout(tile=tile, memory="l1"))


ALIASES = {
    "view": lambda x: view_layout(x, SHARDED),
    "stream": lambda x: stream_layout(x, small_storage((16, 16)), layout=SHARDED),
}
OPS = {"to_layout": lambda x: to_layout(x, SHARDED), **ALIASES}
each_alias = pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
each_place = pytest.mark.parametrize("place", [lambda x: x, lambda x: x.to(tx.device())], ids=["cpu", "device"])


@pytest.mark.parametrize(
    ("shape", "layout", "tiles", "scalars"),
    [
        ((2, 3, 64, 128), Layout(grid=(2, 4)), (192, 32), (192, 32)),
        ((8, 300), Layout(grid=(1, 2)), (8, 150), (8, 150)),
        ((3, 64, 128), Layout(grid=(3, 2), tile=(32, 32)), (2, 2), (64, 64)),
        ((53, 63), Layout(grid=(3, 2), tile=(32, 32)), (1, 1), (18, 32)),
        ((10,), TILED, (1, 1), (1, 10)),
        ((4, 6, 8), Layout(grid=(2, 3), collapse=((1, 3),), permute=(2, 0, 1)), (4, 8), (4, 8)),
    ],
)
def test_shard_shapes(shape, layout, tiles, scalars):
    assert (layout.shard_shape(shape), layout.shard_shape(shape, tiles=False)) == (tiles, scalars)


def test_faces():
    x = torch.arange(1024).reshape(32, 32)
    stored = raw(to_layout(x, Layout(tile=(32, 32), faces=(16, 16))))
    assert stored[[16, 256, 512]].tolist() == [x[1, 0], x[0, 16], x[16, 0]]


def test_a_plain_tensor_is_row_major_in_dram():
    x = torch.randn(3, 5).t()
    assert layout_of(x) == layout_of(to_layout(x, TILED) + 1) == Layout(grid=[1, 1])
    assert torch.equal(raw(x), x.flatten())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128, torch.float8_e5m2, torch.uint16])
def test_dtypes_that_are_only_moved(dtype):
    stored = raw(to_layout(torch.full((1, 3), 2).to(dtype), Layout(tile=(1, 4), pad="one")))
    assert (stored.dtype, stored.tolist()) == (dtype, [2, 2, 2, 1])


@each_op
@each_place
def test_the_result_is_on_the_device(op, place):
    x = torch.randn(40, 50)
    t = op(place(x))
    assert (t.device, t.shape, layout_of(t)) == (tx.device(), x.shape, SHARDED)
    assert_same([t, t.t()[3:].exp(), t @ t.t(), t.sort().values], [x, x.t()[3:].exp(), x @ x.t(), x.sort().values])
    assert layout_of(t) == SHARDED


@pytest.mark.parametrize("size", [40, 600])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.int32])
def test_to_layout_takes_the_values_as_they_are(size, dtype):
    x = 100 * torch.randn(size, size)
    expected = x.to(dtype or x.dtype, copy=True)
    t = to_layout(x, SHARDED, dtype)
    x.zero_()
    assert_same(t, expected, 0)
    t.cpu().zero_()
    raw(t).zero_()
    t[3] = 7
    expected[3] = 7
    assert layout_of(t) == SHARDED
    assert_same(raw(t), raw(to_layout(expected, SHARDED)), 0)


@pytest.mark.parametrize("pad", ["undef", "zero", "one", "inf", "neginf"])
def test_padding_never_leaks(agrees, pad):
    layout = Layout(tile=(32, 32), pad=pad)

    def program(flow, zeros, negatives, square):
        if flow is tx:
            zeros, negatives, square = (to_layout(x, layout) for x in (zeros, negatives, square))
        return zeros.exp().sum(), negatives.max(), square.reshape(2, 8).clone(), square @ square, negatives.softmax(1)

    results = agrees(program, torch.zeros(1, 10), -1 - torch.rand(5, 7), torch.arange(16.0).reshape(4, 4))
    assert results[0] == 10


@each_alias
@each_place
@pytest.mark.parametrize("size", [40, 1100])
def test_views_and_streams_alias_their_source(alias, place, size):
    x = place(torch.ones(size, size))
    t = alias(x)
    before = t[0] * 2
    x.add_(1)
    after = t[0] * 2
    t[1] = 5
    t.mul_(2)
    assert (before[0].item(), after[0].item(), x[0, 0].item(), x[1, 0].item(), t[1, 0].item()) == (2, 4, 4, 10, 10)


@each_alias
def test_an_alias_sees_writes_through_numpy_and_keeps_its_base_alive(alias):
    array = torch.zeros(40, 40).numpy()
    t = alias(alias(torch.from_numpy(array)))
    array[:] = 3
    del array
    gc.collect()
    assert tx.metrics.counter("executions") == 0
    assert t.sum().item() == 4800


@each_op
def test_in_a_loop(agrees, op):
    def program(flow, h, w, out):
        through = op if flow is tx else lambda x: x

        def body(i, h):
            out[i] = through(out).sum(0)
            return through((through(h) @ through(w) + through(h)[i]).tanh())

        return flow.fori_loop(0, 3, body, h)

    agrees(program, torch.randn(20, 40), torch.randn(40, 40) / 7, torch.randn(3, 8))


@each_alias
def test_writes_through_an_alias_in_a_loop(agrees, alias):
    def program(flow, x):
        def body(i, total):
            t = alias(x) if flow is tx else x
            t[i] += 1
            x[i + 1] *= 2
            return total + t.sum()

        return flow.fori_loop(0, 3, body, 0.0)

    agrees(program, torch.randn(5, 20))


@each_alias
def test_a_loop_over_an_alias_of_cpu_memory(alias):
    x = torch.zeros(5, 20)
    t = alias(x)
    total = tx.fori_loop(0, 3, lambda i, total: total + t[i].add_(1).sum() + t.sum(), 0.0)
    assert (total.item(), x.sum().item()) == (180, 60)
    with pytest.raises(tx.Error, match="memory"):
        tx.fori_loop(0, 3, lambda i, total: total + x[i].add_(1).sum() + t.sum(), 0.0)


def test_a_carry_keeps_its_layout():
    seen = []

    def body(i, carry):
        seen.append(layout_of(carry[0]))
        return carry[0] * 2, to_layout(carry[1] + 1, TILED)

    x = torch.randn(40, 40)
    results = tx.fori_loop(0, 3, body, (to_layout(x, SHARDED), x.to(tx.device())))
    assert set(seen) == {SHARDED}
    assert list(map(layout_of, results)) == [SHARDED, TILED]
    assert_same(list(map(raw, results)), [raw(to_layout(8 * x, SHARDED)), raw(to_layout(x + 3, TILED))])
    with pytest.raises(tx.Error, match=r"given .*grid=\(2, 2\).*returned .*tile=\(32, 32\)"):
        tx.fori_loop(0, 3, lambda i, h: to_layout(h, TILED), to_layout(x, SHARDED))


def test_branches_and_compiled_functions_keep_layouts():
    x = torch.randn(40, 40).to(tx.device())
    chosen = tx.cond(x.sum() < 1e9, lambda: to_layout(x, TILED), lambda: -x)
    assert layout_of(chosen) == layout_of(tx.compile(lambda x: to_layout(x, TILED))(x)) == TILED
    assert_same(chosen, x.cpu())


def test_the_ops_and_their_types_are_in_the_ir():
    def program(x):
        return stream_layout(view_layout(to_layout(x, TILED, torch.float64), SHARDED), storage).sum()

    storage = small_storage((16, 16), torch.float64)
    text = tx.lower(program, torch.ones(40, 40)).ir_text()
    assert "float64[40, 40]#layout<dram, grid=1x1, tile=32x32> = to_layout(%0)" in text
    assert "#layout<dram, grid=2x2, tile=16x16> = view_layout(" in text
    assert "storage=float64[32, 32]#layout<l1, grid=1x1, tile=16x16>" in text


def test_a_tiled_tensor_of_the_device_is_exported_as_its_values():
    x = torch.randn(600, 600)
    t = to_layout(x, TILED)
    context = tx.LoweringContext()
    context.build([t.exp()], [t])
    assert "tile=32x32> = parameter 0" in context.ir_text()
    assert "@main(%0: tensor<600x600xf32> {" in context.stablehlo_text()
    assert torch.equal(context.parameter_id_tensor_mapping()[0], x)


@each_alias
def test_an_alias_is_no_input(alias):
    x = torch.ones(4, 4).to(tx.device())
    t, context = alias(x), tx.LoweringContext()
    context.build([t.exp()], [x])
    assert "_layout(%0)" in context.ir_text()
    with pytest.raises(tx.Error, match="Declare its source"):
        context.build([t.exp()], [t])


def test_a_view_moves_and_allocates_nothing():
    def plan(function):
        context = tx.lower(function, torch.ones(100, 100))
        return context.kernel_text().count("to_layout"), context.memory_plan().arena_bytes

    assert plan(lambda x: view_layout(view_layout(x, TILED), SHARDED).exp()) == (0, 0)
    assert plan(lambda x: view_layout(to_layout(x, TILED), SHARDED).exp()) == (1, 4 * 128 * 128)


def test_a_view_is_moved_where_that_is_cheaper():
    def program(x, h):
        view = view_layout(x, TILED)
        return tx.fori_loop(0, 9, lambda i, h: (h + view).tanh(), h)

    x, h = torch.randn(2, 64, 64)
    assert "to_layout" not in tx.lower(program, x, h).kernel_text()
    before, _, inside = tx.lower(program, x.t(), h).kernel_text().partition("loop:")
    assert "to_layout" in before and "to_layout" not in inside
    assert_same(tx.compile(program)(x.t(), h), tx.compile(program)(x.t().contiguous(), h))


GRADIENT_OPS = {
    **{name: (op, lambda x: x) for name, op in OPS.items()},
    "convert": (lambda x: to_layout(x, TILED, torch.float64), lambda x: x.double()),
    **{
        how: (
            lambda x, how=how: stream_layout(x, small_storage(), layout=Layout(grid=(2, 1)), reduce=(how, 0)),
            lambda x, how=how: getattr(torch, {"max": "amax"}.get(how, how))(x.unflatten(0, (2, -1)), 0),
        )
        for how in ("sum", "max")
    },
}


@pytest.mark.parametrize("way", ["cpu", "device", "compiled", "loop"])
@pytest.mark.parametrize(("op", "plain"), GRADIENT_OPS.values(), ids=GRADIENT_OPS)
def test_gradients_pass_through(op, plain, way):
    def loss(op, x):
        return op(x * 2).sin().sum()

    x = torch.randn(20, 24, requires_grad=True)
    ours = {
        "cpu": lambda: loss(op, x),
        "device": lambda: loss(op, x.to(tx.device())),
        "compiled": lambda: tx.compile(lambda x: loss(op, x))(x),
        "loop": lambda: tx.fori_loop(0, 2, lambda i, total: total + loss(op, x) / 2, 0.0),
    }[way]()
    assert_same(torch.autograd.grad(ours, x), torch.autograd.grad(loss(plain, x), x))


def test_the_gradient_of_a_large_cpu_tensor():
    x = torch.randn(600, 600, requires_grad=True)
    to_layout(x, TILED, torch.float64).square().sum().backward()
    assert_same(x.grad, 2 * x)


@each_alias
def test_a_gradient_follows_writes_to_either_name(alias):
    def program(alias, x):
        y = x * 2
        t = alias(y)
        y.mul_(3)
        t.add_(x.to(t.device))
        return (t + y).sum()

    x = torch.randn(20, 24, requires_grad=True)
    for result in program(alias, x.to(tx.device())), tx.compile(lambda x: program(alias, x))(x):
        assert_same(torch.autograd.grad(result, x)[0], torch.full_like(x, 14))
    with pytest.raises(tx.Error, match="has since been written with a gradient"):
        program(alias, x)
    with pytest.raises(tx.Error, match="A write with a gradient through a view or a stream"):
        alias(torch.ones(20, 24)).add_(x.to(tx.device()))


def test_a_stale_source_and_raw_refuse_gradients():
    x, w = torch.ones(4, 4), torch.ones(4, 4, requires_grad=True)
    loss = (view_layout(x, TILED) * w.to(tx.device())).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(tx.Error, match="A gradient through raw"):
        raw(to_layout(w, TILED)).sum().backward()


@each_op
def test_eager_loops_stay_on_the_cpu(op):
    x = torch.randn(20, 20)
    with tx.options(eager=True):
        assert layout_of(op(x)) == SHARDED
        assert_same(tx.fori_loop(0, 2, lambda i, h: h @ op(x), x), x @ x @ x)


@each_op
def test_in_inference_mode(op):
    x = torch.randn(20, 20)
    with torch.inference_mode():
        assert_same([op(x) + 1, op(x + 1), op(x.to(tx.device()))], [x + 1, x + 1, x])


@each_alias
def test_sources_whose_elements_repeat_or_overlap(alias):
    row = torch.randn(50)
    for x in (row.expand(7, 50), row.unfold(0, 20, 3), row[5:].unflatten(0, (5, 9))):
        assert_same([alias(x).t()[2:] + 1, tx.compile(lambda x: alias(x)[1:].sum(0))(x)], [x.t()[2:] + 1, x[1:].sum(0)])


def test_only_a_stream_has_transfers():
    x = torch.ones(64, 32)
    stream = stream_layout(x, small_storage())
    assert transfers(view_layout(stream, TILED)) == transfers(stream)
    for other in (x, view_layout(x, TILED), stream[1:]):
        with pytest.raises(tx.Error, match="transfers takes a stream"):
            transfers(other)


def test_the_picture_in_the_docs_is_current():
    drawn = Layout(grid=(3, 2), tile=(32, 32), faces=(16, 16)).to_svg((53, 100))
    assert (Path(__file__).parent.parent.parent / "docs" / "layout.svg").read_text() == drawn
    assert all(f">{offset}<" in drawn for offset in (0, 256, 512, 1024, 11 * 1024 + 768))
