"""Pickles that an earlier release wrote must still open. Never write these again: add new ones."""

import pickle

import pytest

import torch_ext as tx

BUFFER = tx.planner.Buffer("a", 0, 4, 8, alignment=2, gaps=[(1, 2)])
PICKLES = [
    (
        tx.layout.Layout(grid=(2, 1), tile=(4, 4), memory="l1"),
        b"\x80\x04\x95t\x00\x00\x00\x00\x00\x00\x00\x8c\x10torch_ext.layout\x8c\x06Layout\x93)\x81}(\x8c\x04gridK"
        b"\x02K\x01\x86\x8c\x04tileK\x04K\x04\x86\x8c\x06memory\x8c\x02l1\x8c\x08collapseK\x00J\xff\xff\xff\xff\x86"
        b"\x85\x8c\x03pad\x8c\x04zero\x8c\x05facesN\x8c\x07permuteNub.",
    ),
    (
        tx.sharding.Mesh((2,), ("x",)),
        b"\x80\x04\x95<\x00\x00\x00\x00\x00\x00\x00\x8c\x12torch_ext.sharding\x8c\x04Mesh\x93)\x81}(\x8c\x05shapeK"
        b"\x02\x85\x8c\naxis_names\x8c\x01x\x85ub.",
    ),
    (
        BUFFER,
        b"\x80\x04\x956\x00\x00\x00\x00\x00\x00\x00\x8c\x11torch_ext.planner\x8c\x06Buffer\x93)\x81](\x8c\x01aK\x00"
        b"K\x04K\x08K\x02NK\x01K\x02\x86\x85Neb.",
    ),
    (
        tx.planner.plan([BUFFER]),
        b"\x80\x04\x95d\x00\x00\x00\x00\x00\x00\x00\x8c\x1atorch_ext._planner.packing\x8c\x04Plan\x93)\x81}(\x8c"
        b"\x07offsets}\x8c\x01aK\x00s\x8c\x06heightK\x08\x8c\x0blower_boundK\x08\x8c\x06status\x8c\x07optimalub.",
    ),
]


@pytest.mark.parametrize(("value", "stored"), PICKLES, ids=[type(value).__name__ for value, _ in PICKLES])
def test_an_old_pickle_opens(value, stored):
    assert pickle.loads(stored) == value
    assert pickle.loads(pickle.dumps(value)) == value
