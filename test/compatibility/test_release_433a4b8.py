"""What release 433a4b8 wrote must open, and the examples of its docs must run. Never write these files again."""

import pickle
import pickletools
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torch_ext as tx

RELEASE = Path(__file__).parent / "433a4b8"
BUFFERS = [
    tx.planner.Buffer("a", 0, 4, 8, alignment=2, gaps=[(1, 2)]),
    tx.planner.Buffer("b", 2, 6, 16, offset=8),
    tx.planner.Buffer("c", 4, 9, 4),
]
OFFSETS = {"a": 0, "b": 8, "c": 0}
VALUES = {
    "layout": tx.layout.Layout(grid=(2, 1), tile=(4, 4), memory="l1"),
    "mesh": tx.sharding.Mesh((2,), ("x",)),
    "buffers": BUFFERS,
    "plan": tx.planner.plan(BUFFERS),
}


@pytest.mark.parametrize("page", sorted((RELEASE / "docs").glob("*.py")), ids=lambda page: page.stem)
def test_the_examples_of_its_docs_run(page, tmp_path, monkeypatch):
    """They check themselves with `assert`. A composite is defined once in a process, so its page gets its own."""
    monkeypatch.chdir(tmp_path)
    if "composite(" in page.read_text():
        subprocess.run([sys.executable, page], check=True, timeout=240)
    else:
        runpy.run_path(str(page))


@pytest.mark.parametrize("name", VALUES)
def test_its_pickles_open(name):
    assert pickle.loads((RELEASE / "files" / f"{name}.pickle").read_bytes()) == VALUES[name]


@pytest.mark.parametrize("name", VALUES)
def test_new_pickles_name_only_public_paths(name):
    stored = pickle.dumps(VALUES[name])
    modules = [text for _, text, _ in pickletools.genops(stored) if str(text).startswith("torch_ext")]
    assert modules and not any("._" in module for module in modules)
    assert pickle.loads(stored) == VALUES[name]


def test_its_saved_tensors_open():
    device = tx.device()
    saved, x = torch.load(RELEASE / "files" / "tensors.pt"), torch.arange(48.0).view(8, 6)
    assert {tensor.device for tensor in saved.values()} == {device}
    expected = {"device": x * 2, "row": x[1] * 2, "tiled": x, "parameter": (x * 2).bfloat16()}
    assert_close({name: tensor.cpu() for name, tensor in saved.items()}, expected)
    saved["row"].zero_()
    assert not saved["device"][1].any()


def test_its_plan_as_csv_opens():
    read = tx.planner.read_csv(RELEASE / "files" / "plan.csv")
    assert [(x.id, x.lower, x.upper, x.size, x.alignment, x.gaps) for x in read] == [
        (x.id, x.lower, x.upper, x.size, x.alignment, x.gaps) for x in BUFFERS
    ]
    assert {x.id: x.offset for x in read} == OFFSETS == VALUES["plan"].offsets
