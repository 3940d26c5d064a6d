"""The checking mode finds faults that are planted in the generated code."""

import re

import pytest
import torch
from processes import run_script

import torch_ext as tx
from torch_ext import _C, kernel
from torch_ext._backend import jit
from torch_ext._base.options import overridden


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


def test_the_plan_counts_the_guard_zones():
    plan = tx.lower(lambda x: with_a_temporary(with_a_temporary(x)), torch.ones(1024)).memory_plan()
    assert {buffer.size for buffer in plan.buffers} == {4096 + 2 * 64}
    assert min(buffer.offset for buffer in plan.buffers) == 0
    assert max(buffer.offset + buffer.size for buffer in plan.buffers) == plan.arena_bytes


def nest_with_a_temporary():
    n = kernel.size("N")
    x = kernel.input("x", (n,))
    doubled = kernel.compute("doubled", (n,), lambda i: 2 * x[i])
    return kernel.Nest(x, kernel.compute("y", (n,), lambda i: doubled[n - 1 - i]))


def test_a_write_beside_the_arena_of_a_nest(monkeypatch):
    plant(monkeypatch, ARENA_POINTER, lambda found: f"{found[1]}{int(found[2]) + 4}")
    with pytest.raises(_C.InternalError, match="a write after the arena"):
        nest_with_a_temporary()(torch.ones(1024))


@pytest.mark.filterwarnings("ignore::torch_ext._base.errors.LoopAllocationWarning")
def test_a_write_beside_a_buffer_on_the_heap(monkeypatch):
    def prefixes(x):
        return tx.fori_loop(1, len(x), lambda i, c: c + x[:i].cumsum(0).sum(), torch.zeros(()))

    with tx.options(loop_allocations="keep"):
        assert prefixes(torch.ones(500)).item() == pytest.approx(sum(i * (i + 1) / 2 for i in range(500)))
        plant(monkeypatch, r"(, ptr %\w+, i64 )%\w+(, i64 4\))", r"\g<1>0\2")
        with pytest.raises(_C.InternalError, match="a write after a buffer on the heap"):
            prefixes(torch.ones(501))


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
