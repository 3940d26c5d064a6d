"""Exported C beside the compiled function in Python, on one thread."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch

import torch_ext as tx
from benchmarks import contenders
from benchmarks.loops import WORKLOADS, Workload
from benchmarks.timing import Run, geometric_mean, median_seconds, print_table


def _exported(name: str, workload: Workload, folder: str) -> Run:
    carry, data = contenders.tensors(workload)
    tx.lower(functools.partial(contenders.loop, workload), carry, data).export_c(folder, name)
    subprocess.run(["cc", "-shared", f"{name}.o", "-lm", "-o", f"{name}.so"], cwd=folder, check=True)
    library = ctypes.CDLL(f"{folder}/{name}.so")
    # torch aligns its memory to 64 bytes.
    workspace = torch.empty(library[f"{name}_workspace_bytes"](), dtype=torch.uint8)
    results = tuple(map(torch.empty_like, carry))
    tensors = workspace, *carry, *data, *results
    call = functools.partial(library[f"{name}_run"], None, *(ctypes.c_void_p(x.data_ptr()) for x in tensors))

    def run() -> object:
        assert call() == 0
        return tensors[-len(results) :]

    return run


def run(names: list[str], rounds: int) -> None:
    threads, rows = torch.get_num_threads(), []
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            runs = {"python": contenders.ours(WORKLOADS[name]), "c": _exported(name, WORKLOADS[name], folder)}
            torch.testing.assert_close(runs["c"](), runs["python"](), rtol=1e-3, atol=1e-3)
            times = median_seconds(runs, rounds)
            rows.append([name, Path(folder, f"{name}.o").stat().st_size / 1024, times["c"] / times["python"]])
    torch.set_num_threads(threads)
    rows.append(["geometric mean", None, geometric_mean(row[2] for row in rows)])
    print_table("Exported to C, on one thread.", ["loop", "object, KiB", "time over Python's"], rows)
