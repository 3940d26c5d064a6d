"""The checking mode finds faults that are planted in the generated code."""

import re

import pytest
import torch
from processes import run_script

import torch_ext as tx
from torch_ext import _C
from torch_ext._backend import jit
from torch_ext._options import overridden


@pytest.fixture(autouse=True)
def _checking():
    with overridden(checks_memory=True):
        yield


def plant(monkeypatch, pattern, replacement):
    compile_ir = jit.Jit.compile

    def compile_with_fault(self, text):
        changed, count = re.subn(pattern, replacement, text, count=1)
        assert count == 1
        return compile_ir(self, changed)

    monkeypatch.setattr(jit.Jit, "compile", compile_with_fault)


def with_a_temporary(x):
    return x.cumsum(0).flip(0).cumsum(0)


ARENA_POINTER = r"(getelementptr i8, ptr %arena, i64 )(\d+)"


@pytest.mark.parametrize(("shift", "side"), [(1, "after"), (-1, "before")])
def test_a_write_beside_a_temporary(monkeypatch, shift, side):
    plant(monkeypatch, ARENA_POINTER, lambda found: f"{found[1]}{int(found[2]) + shift}")
    with pytest.raises(_C.InternalError, match=rf"a write {side} b\d+"):
        tx.compile(with_a_temporary)(torch.ones(999))


def test_a_write_beside_an_output(monkeypatch):
    plant(monkeypatch, r"(store float \S+, ptr )(%\w+)", r"%beside = getelementptr i8, ptr \2, i64 4\n\1%beside")
    with pytest.raises(_C.InternalError, match="beside output 0"):
        tx.compile(torch.neg)(torch.ones(()))


def test_what_was_never_written_is_poison(monkeypatch):
    plant(monkeypatch, r"call void @kernel0\(.*", "")
    assert tx.compile(with_a_temporary)(torch.ones(999)).isnan().all()


def test_the_environment_turns_it_on(monkeypatch):
    monkeypatch.setenv("TORCH_EXT_CHECK", "1")
    output = run_script("""
        import torch, torch_ext as tx

        print("inspect" in tx.lower(torch.neg, torch.ones(3)).kernel_text())
    """)
    assert output == ["True"]


@pytest.mark.parametrize("source", [torch.int64, torch.int32, torch.int16], ids=str)
@pytest.mark.parametrize("size", [1, 9, 17, 33, 65])
def test_a_narrowed_tail_of_one_element_stays_in_its_buffer(source, size):
    def narrowed(x):
        return [x < 0, *(x.to(dtype) for dtype in (torch.int8, torch.int16, torch.int32))]

    x = torch.arange(-3, size - 3, dtype=source)
    torch.testing.assert_close(tx.compile(narrowed)(x), narrowed(x))
