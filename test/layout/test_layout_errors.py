"""Each rule of the verifier has a case that fails, and the message names both sides."""

import pytest
import torch

import torch_ext as tx
from torch_ext import _C
from torch_ext._ir.layout import full_type
from torch_ext.layout import Layout, empty, raw, stream_layout, to_layout, view_layout

TILED = Layout(tile=(32, 32))


def streamed(x, shape=(32, 32), dtype=torch.float32, options=(), **fields):
    storage = empty(shape, dtype, Layout(**{"tile": (32, 32), "memory": "l1"} | fields))
    return stream_layout(to_layout(x, TILED), storage, **dict(options))


CASES = {
    "view's memory": (lambda x: view_layout(x, Layout(memory="l1")), r"change the memory.*<dram.*<l1"),
    "stream's memory": (
        lambda x: streamed(x, options={"layout": Layout(tile=(32, 32), memory="system")}),
        r"change the memory.*<dram.*<system",
    ),
    "storage's dtype": (lambda x: streamed(x, dtype=torch.int32), r"another dtype.*int32.*float32"),
    "storage's rank": (lambda x: streamed(x, (2, 32, 32)), r"another rank.*\[2, 32, 32\].*\[64, 96\]"),
    "storage's tile": (lambda x: streamed(x, tile=(16, 16)), r"another tile.*16x16.*32x32"),
    "storage without tiles": (lambda x: streamed(x, tile=None), r"another tile.*32x32"),
    "storage's faces": (lambda x: streamed(x, faces=(16, 16)), r"another tile.*faces=16x16"),
    "small storage": (lambda x: streamed(x, (16, 32)), r"too small for one tile.*\[16, 32\].*\[32, 32\]"),
    "large storage": (lambda x: streamed(x, (64, 96)), r"storage.*24576 bytes of l1.*capacity is 20000"),
    "large shard": (lambda x: to_layout(x, Layout(memory="l1")), r"result.*24576 bytes of l1.*capacity is 20000"),
    "grid's rank": (lambda x: to_layout(x, Layout(grid=(1, 2, 2))), r"\[1, 2, 2\] has rank 3.*\[64, 96\].*rank 2"),
    "tile's rank": (lambda x: to_layout(x, Layout((1,), (8, 8), collapse=((0, 2),))), r"tile.*rank 2.*\[6144\]"),
    "range outside": (lambda x: view_layout(x, Layout(collapse=((0, 3),))), r"\(0, 3\).*\[64, 96\]"),
    "empty range": (lambda x: view_layout(x, Layout(collapse=((1, -1),))), r"\(1, -1\) is empty"),
    "overlap": (lambda x: view_layout(x, Layout(collapse=((0, 2), (1, 2)))), r"0:2, 1:2.*overlap"),
    "permute's rank": (lambda x: to_layout(x, Layout(permute=(2, 0, 1))), r"rank 3.*rank 2"),
    "no elements": (lambda x: to_layout(x[:0], TILED), r"must be positive.*\[0, 96\]"),
    "negative size": (lambda x: empty((-1, 4), torch.float32, TILED), r"must be positive.*\[-1, 4\]"),
    "huge shape": (lambda x: empty((2**40, 2**40), torch.float32, TILED), "overflows"),
    "huge padding": (lambda x: to_layout(x, Layout((2**20, 2**20), (2**20, 2**20))), "overflows"),
    "huge tile": (lambda x: to_layout(x, Layout(tile=(2**20, 2**20))), "overflows.*256 GiB"),
    "huge storage": (lambda x: streamed(x, (2**14, 2**14)), "1073741824 bytes of l1"),
    "multicast axis": (lambda x: streamed(x, options={"multicast": 2}), r"\[1, 1\] has no axis 2"),
    "reduced axis": (lambda x: streamed(x, options={"reduce": ("sum", -3)}), "has no axis -3"),
    "combiner": (lambda x: streamed(x, options={"reduce": ("mean", 0)}), "'mean'"),
    "written total": (lambda x: streamed(x, options={"reduce": ("sum", 0)}).add_(1), "reduces cannot be written"),
    "no layout": (lambda x: to_layout(x, (32, 32)), "takes a Layout, but received a tuple"),
    "no dtype": (lambda x: to_layout(x, TILED, "float64"), "takes a torch.dtype"),
    "no storage": (lambda x: stream_layout(x, TILED), "takes a tensor, but received a Layout"),
    "no tensor": (lambda x: raw([1.0]), "takes a tensor, but received a list"),
    "varying size": (lambda x: tx.fori_loop(1, 3, lambda i, _: to_layout(x[:i], TILED).sum(), 0.0), "fixed shape"),
}


@pytest.mark.parametrize("wrap", [lambda f: f, tx.compile], ids=["device", "compiled"])
@pytest.mark.parametrize(("program", "message"), CASES.values(), ids=CASES)
def test_an_op_is_refused(program, message, wrap):
    with tx.options(l1_bytes=20000), pytest.raises(tx.Error, match=message + r".*test_layout_errors\.py"):
        wrap(program)(torch.ones(64, 96))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"grid": (0, 1)}, r"grid must be positive, but are \[0, 1\]"),
        ({"grid": ()}, "at least one axis"),
        ({"grid": 2}, "must be a sequence"),
        ({"grid": (1.0, 2)}, "takes ints"),
        ({"grid": (2**70, 1)}, "overflows"),
        ({"tile": (2**40, 2**40)}, "overflow"),
        ({"tile": (32, -32)}, "tile must be positive"),
        ({"tile": (32,)}, "rows and columns"),
        ({"tile": ()}, "cannot be empty"),
        ({"faces": (16, 16)}, "the tile is None"),
        ({"tile": (32, 32), "faces": (16, 12)}, r"\[16, 12\].*\[32, 32\]"),
        ({"collapse": ((2, 1),)}, "runs backward"),
        ({"collapse": (0, -1)}, "ranges"),
        ({"permute": (0, 0)}, "each dimension once"),
        ({"memory": "l2"}, "'system', 'dram', 'l1'"),
        ({"pad": 0}, "'undef', 'zero', 'one', 'inf', 'neginf'"),
    ],
)
def test_a_layout_is_refused(fields, message):
    with pytest.raises(tx.Error, match=message):
        Layout(**fields)


@pytest.mark.parametrize(
    ("op", "dtype", "shape", "message"),
    [
        ("to_layout", torch.float32, (8, 2), r"change the shape.*\[4, 4\].*\[8, 2\]"),
        ("view_layout", torch.float32, (8, 2), r"change the shape.*\[4, 4\].*\[8, 2\]"),
        ("view_layout", torch.int32, (4, 4), r"change the dtype.*float32.*int32"),
    ],
)
def test_rules_that_the_public_functions_cannot_break(op, dtype, shape, message):
    source, result = full_type(torch.float32, (4, 4), Layout()), full_type(dtype, shape, TILED)
    with pytest.raises(_C.RuleError, match=message):
        _C.layout.Change(_C.OP_NAMES.index(op), source, result).verify(1 << 20)
