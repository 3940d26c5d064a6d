"""Machine code is kept for the next process, and nothing that happens to it gives a wrong result."""

import os
import stat

import pytest
import torch
from processes import run_script

import torch_ext as tx
from torch_ext._backend import cache, disk_cache, jit


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """The LLVM IR that has been compiled."""
    seen, original = [], jit.Jit.compile
    monkeypatch.setattr(jit.Jit, "compile", lambda self, text: (seen.append(text), original(self, text))[1])
    return seen


def entries(folder):
    return sorted(path for path in folder.rglob("*") if not path.is_dir())


def run(size=3, factor=2.0):
    cache.clear()
    result = tx.fori_loop(0, 3, lambda i, c: c * factor, torch.ones(size))
    assert result.tolist() == [factor**3] * size


def test_a_program_is_compiled_once(folder, compiles):
    run()
    run(factor=3.0)
    assert (len(compiles), len(entries(folder)), tx.metrics.counter("compiles")) == (1, 1, 2)
    run(factor=1.0)
    run(size=4)
    assert len(compiles) == 3


def test_another_process_finds_it(folder):
    script = """
        import torch, torch.nn.functional as F, torch_ext as tx
        from torch_ext._backend import jit
        if {is_warm}:
            jit.Jit.compile = None
        torch.manual_seed(0)
        x, w = torch.randn(1, 2, 9), torch.randn(2, 2, 1)
        result = tx.fori_loop(0, 3, lambda i, c: F.conv1d(c, w).sin() + x[0, 0, i], x)
        for i in range(3):
            c = F.conv1d(c if i else x, w).sin() + x[0, 0, i]
        print(torch.allclose(result, c, atol=1e-5))
    """
    assert [run_script(script.format(is_warm=is_warm)) for is_warm in (False, True)] == [["True"]] * 2


def test_code_for_another_cpu_is_not_used(folder, compiles, monkeypatch):
    run()
    other = jit.portable_jit("x86-64" if os.environ.get("TORCH_EXT_CPU") != "x86-64" else "x86-64-v2")
    monkeypatch.setattr(jit, "host_jit", lambda: other)
    run()
    assert len(compiles) == 2


def test_entries_are_private(folder):
    run()
    (entry,) = entries(folder)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (entry, entry.parent, folder)] == [0o600, 0o700, 0o700]


def _flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


def _replace(path, make):
    path.rename(path.with_suffix(".old"))
    make(path)


@pytest.mark.parametrize(
    "damage",
    [
        _flip_a_bit,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.chmod(0o666),
        lambda path: _replace(path, lambda _: path.symlink_to(path.with_suffix(".old"))),
        lambda path: _replace(path, os.mkfifo),
    ],
)
def test_a_damaged_entry_costs_one_compile(folder, compiles, damage):
    run()
    damage(*entries(folder))
    run()
    run()
    assert len(compiles) == 2


def test_an_entry_under_another_name_is_not_used(folder):
    run(size=3)
    (first,) = entries(folder)
    run(size=4)
    (second,) = set(entries(folder)) - {first}
    second.write_bytes(first.read_bytes())
    run(size=4)


def test_a_folder_that_cannot_be_made(folder, compiles):
    folder.write_text("a file")
    run()
    run()
    assert (len(compiles), folder.read_text()) == (2, "a file")


def test_an_empty_setting_turns_it_off(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    run()
    assert not entries(tmp_path)
    monkeypatch.delenv("TORCH_EXT_CACHE_DIR")
    run()
    assert len(entries(tmp_path / "torch_ext")) == 1


def test_the_least_recently_used_leave(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_FOLDER_BYTES", 3 * 132)
    keys = [bytes([k]) * 32 for k in range(4)]
    for age, key in enumerate(keys[:3]):
        disk_cache.write(key, bytes(100))
        os.utime(next(folder.rglob(key.hex())), (age, age))
    disk_cache.read(keys[0])
    disk_cache.write(keys[3], bytes(100))
    assert [disk_cache.read(key) is not None for key in keys] == [True, False, True, True]
