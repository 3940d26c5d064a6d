"""The inputs of each function, and which of its versions torch_ext is given."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.kernels import by_elements, by_slices

Arguments = tuple[Any, ...]


class Case(NamedTuple):
    name: str
    module: ModuleType
    size: int

    @property
    def title(self) -> str:
        return f"{self.name}, {self.module.__name__.rpartition('_')[2]}"

    @property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(self.module, self.name)
        return function

    def arrays(self, size: int) -> Arguments:
        return _INPUTS[self.name](np.random.default_rng(0), size)

    def tensors(self, size: int) -> Arguments:
        return tuple(torch.tensor(x) if isinstance(x, np.ndarray) else x for x in self.arrays(size))


def _definite(rng: Any, n: int) -> Arguments:
    root = rng.random((n, n))
    return (root @ root.T / n + np.eye(n),)


def _grids(count: int, rank: int, steps: int, dtype: type = np.float64) -> Callable[[Any, int], Arguments]:
    return lambda rng, n: (*rng.random((count, *[n] * rank), dtype), steps)


def _words(rng: Any, n: int) -> Arguments:
    table = np.zeros((n + 1, n + 1), np.int64)
    table[0] = table[:, 0] = np.arange(n + 1)
    return table, *rng.integers(4, size=(2, n))


def _sparse(rng: Any, n: int) -> Arguments:
    starts = np.concatenate([[0], rng.integers(10, 50, n).cumsum()])
    return np.zeros(n), starts, rng.integers(n, size=starts[-1]), rng.random(starts[-1]), rng.random(n)


def _links(rng: Any, n: int) -> Arguments:
    sources, targets = rng.integers(n, size=(2, 10 * n))
    return np.full(n, 1 / n), sources, targets, 1 / np.bincount(sources, minlength=n).clip(1), 20


def _plane(rng: Any, n: int) -> Arguments:
    real, imaginary = np.meshgrid(np.linspace(-2, 0.6, n), np.linspace(-1.2, 1.2, n))
    return np.zeros(n * n, np.int64), real.ravel(), imaginary.ravel(), 100


def _single(rng: Any, *shape: int) -> Any:
    return rng.standard_normal(shape, np.float32)


def _recurrent(rng: Any, n: int) -> Arguments:
    return _single(rng, 64), _single(rng, n, 512), _single(rng, 512, 64) / 24, _single(rng, 64, 64) / 16


_INPUTS: dict[str, Callable[[Any, int], Arguments]] = {
    "gemm": lambda rng, n: tuple(rng.random((3, n, n))),
    "covariance": lambda rng, n: (np.zeros((n, n)), rng.random((n + 20, n))),
    "lu": _definite,
    "cholesky": _definite,
    "cholesky_by_columns": _definite,
    "forward_substitution": lambda rng, n: (np.zeros(n), np.tril(rng.random((n, n))) + n * np.eye(n), rng.random(n)),
    "gram_schmidt": lambda rng, n: (np.zeros((n + 20, n)), np.zeros((n, n)), rng.standard_normal((n + 20, n))),
    "durbin": lambda rng, n: (np.zeros(n), 0.5 / np.arange(1, n + 1)),
    "floyd_warshall": lambda rng, n: (rng.random((n, n)) * (1 - np.eye(n)),),
    "nussinov": lambda rng, n: (np.zeros((n, n)), rng.integers(4, size=n)),
    "knapsack": lambda rng, n: (np.zeros((n + 1, 4 * n)), rng.integers(1, n, n), rng.random(n)),
    "edit_distance": _words,
    "gauss_seidel": _grids(1, 2, 10),
    "adi": _grids(4, 2, 10),
    "jacobi_1d": _grids(2, 1, 500),
    "jacobi_2d": _grids(2, 2, 40),
    "heat_3d": _grids(2, 3, 40),
    "fdtd": lambda rng, n: (*rng.random((3, n, n)), rng.random(60)),
    "cavity_flow": lambda rng, n: (np.zeros((n, n)), np.zeros((n, n)), 50),
    "sparse_rows": _sparse,
    "lorenz_ensemble": lambda rng, n: (rng.random((n, 3)), 10 * rng.random(n), 1000),
    "recursive_filter": lambda rng, n: (np.zeros((8 * n, n), np.float32), _single(rng, 8 * n, n)),
    "wave_3d": _grids(2, 3, 20, np.float32),
    "page_rank": _links,
    "kalman": lambda rng, n: (np.zeros(6), np.eye(6), rng.random((6, 6)) / 4, rng.random((3, 6)), rng.random((n, 3))),
    "escape_times": _plane,
    "elman": _recurrent,
    "gravity": lambda rng, n: (*rng.standard_normal((2, n, 3)), 10),
}

ARRAY_LOOPS = [
    Case("lorenz_ensemble", by_slices, 4096),
    Case("edit_distance", by_elements, 1000),
    Case("recursive_filter", by_slices, 512),
    Case("cholesky_by_columns", by_slices, 400),
    Case("wave_3d", by_slices, 128),
    Case("page_rank", by_slices, 50_000),
    Case("kalman", by_slices, 2000),
    Case("escape_times", by_slices, 300),
    Case("elman", by_slices, 2000),
    Case("gravity", by_slices, 512),
]
KERNELS = [
    Case("gemm", by_elements, 300),
    Case("covariance", by_elements, 260),
    Case("lu", by_elements, 300),
    Case("lu", by_slices, 300),
    Case("cholesky", by_elements, 400),
    Case("cholesky", by_slices, 400),
    Case("forward_substitution", by_elements, 1000),
    Case("forward_substitution", by_slices, 1000),
    Case("gram_schmidt", by_elements, 200),
    Case("gram_schmidt", by_slices, 200),
    Case("durbin", by_slices, 2000),
    Case("floyd_warshall", by_elements, 250),
    Case("floyd_warshall", by_slices, 250),
    Case("nussinov", by_elements, 300),
    Case("knapsack", by_elements, 400),
    Case("gauss_seidel", by_elements, 300),
    Case("adi", by_elements, 200),
    Case("adi", by_slices, 200),
    Case("jacobi_1d", by_slices, 4000),
    Case("jacobi_2d", by_elements, 350),
    Case("heat_3d", by_elements, 50),
    Case("fdtd", by_slices, 300),
    Case("cavity_flow", by_slices, 101),
    Case("sparse_rows", by_elements, 20_000),
    Case("sparse_rows", by_slices, 20_000),
]
