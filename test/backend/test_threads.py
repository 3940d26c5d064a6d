"""Worker threads under the limits of OpenMP and of a container."""

import os

import pytest
from processes import run_script

from torch_ext._backend.cpu_quota import UNLIMITED, cpu_quota


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, UNLIMITED),
        ("2:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, UNLIMITED),
    ],
)
def test_the_quota(tmp_path, membership, files, cores):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path / "membership", tmp_path) == cores


@pytest.mark.skipif(min(len(os.sched_getaffinity(0)), cpu_quota()) < 2, reason="needs two cores")
def test_workers_do_not_inherit_the_core_of_a_bound_thread(monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    own, worker = run_script("""
        import os, time, torch, torch_ext as tx
        torch.set_num_threads(2)
        x = torch.ones(1 << 22).sin()
        tx.compile(torch.cos)(x[:4])
        before = set(os.listdir("/proc/self/task"))
        tx.compile(torch.sin)(x)
        time.sleep(0.2)
        (worker,) = set(os.listdir("/proc/self/task")) - before
        print(len(os.sched_getaffinity(0)), len(os.sched_getaffinity(int(worker))))
    """)
    assert int(own) < int(worker)
