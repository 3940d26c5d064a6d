"""Array loops and numerical kernels under `compile`, beside hand-written Numba and JAX."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import torch_ext as tx
from benchmarks.kernels import by_elements
from benchmarks.kernels.cases import Arguments, Case
from benchmarks.timing import Run, geometric_mean, median_seconds, print_table, seconds


def _aligned(array: Any) -> Any:
    """Copies to memory that is aligned as a tensor's is, so that no contender gains from its allocator."""
    return torch.tensor(array).numpy() if isinstance(array, np.ndarray) else array


class _OnCopies:
    """Calls a function that writes to its arguments. `reset` restores them, and is not timed."""

    def __init__(self, function: Callable[..., Any], originals: Arguments, wrap: Callable[[Any], Any]) -> None:
        self._function, self._pairs = function, [(_aligned(x), x) for x in originals]
        self._arguments = [wrap(x) if isinstance(x, np.ndarray) else x for x, _ in self._pairs]

    def reset(self) -> None:
        for copy, original in self._pairs:
            if isinstance(copy, np.ndarray):
                np.copyto(copy, original)

    def __call__(self) -> Any:
        return self._function(*self._arguments)


def _numba_runs(case: Case, arrays: Arguments) -> dict[str, Run]:
    import numba

    numba.set_num_threads(torch.get_num_threads())
    serial = getattr(by_elements, case.name)
    runs: dict[str, Run] = {"serial": _OnCopies(numba.njit(serial), arrays, np.asarray)}
    if "prange" in serial.__code__.co_names:
        shared = types.FunctionType(serial.__code__, vars(by_elements) | {"prange": numba.prange})
        runs["prange"] = _OnCopies(numba.njit(shared, parallel=True), arrays, np.asarray)
    return runs


def _jax_run(case: Case, arrays: Arguments) -> Run:
    import jax

    from benchmarks.kernels import in_jax

    jax.clear_caches()  # two cases may have one function, and each has a first call
    with jax.enable_x64(True):
        function = jax.jit(
            getattr(in_jax, case.name), static_argnums=[k for k, x in enumerate(arrays) if type(x) is int]
        )
        arguments = [jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x for x in arrays]

    def run() -> Any:
        with jax.enable_x64(True):
            return function(*arguments).block_until_ready()

    return run


def _row(case: Case, skip: Sequence[str], rounds: int) -> list[Any]:
    arrays = case.arrays(case.size)
    runs: dict[str, Run] = {"ours": _OnCopies(tx.compile(case.function, strict=True), arrays, torch.from_numpy)}
    runs |= _numba_runs(case, arrays) | ({} if "jax" in skip else {"jax": _jax_run(case, arrays)})
    results: dict[str, Any] = {}

    def call(name: str) -> None:
        results[name] = runs[name]()

    first = {name: seconds(functools.partial(call, name)) for name in runs}
    expected = np.asarray(results["serial"])
    tolerance = (1e-4 if expected.dtype == np.float32 else 1e-9) * np.abs(expected).max()
    for name, result in results.items():
        np.testing.assert_allclose(
            np.asarray(result), expected, rtol=0, atol=tolerance, err_msg=f"{case.title}: {name}"
        )
    times = median_seconds(runs, rounds)
    over = {name: time / times["ours"] for name, time in times.items() if name != "ours"}
    first_over = [first[name] / first["ours"] if name in first else None for name in ("serial", "jax")]
    return [1e3 * times["ours"], *map(over.get, ("serial", "prange", "jax")), min(over.values()), *first_over]


def run(title: str, cases: Sequence[Case], skip: Sequence[str], rounds: int) -> None:
    _row(Case("jacobi_1d", by_elements, 20), skip, 1)  # so that no first call loads a compiler
    rows = [[case.title, *_row(case, skip, rounds)] for case in cases]
    means = [geometric_mean(row[column] for row in rows) for column in range(5, 8)]
    header = ["function", "ours, ms", "over Numba", "over its prange", "over JAX", "over the fastest"]
    print_table(
        f"{title}. Each ratio is the other's time over ours.",
        [*header, "first call, over Numba", "first call, over JAX"],
        [*rows, ["geometric mean", None, None, None, None, *means]],
    )
