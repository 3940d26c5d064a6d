"""Plain Python under `compile`: sixteen programs, three libraries, and code without loops."""

import functools
import linecache
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_ext as tx
from benchmarks.plain import CASES
from benchmarks.plain_ports import PORTS
from benchmarks.timing import geometric_mean, median_seconds, print_table, seconds
from torch_ext._backend import cache

_FEW, _MANY = 50, 5_000


def _assert_close(actual: Any, expected: Any) -> None:
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        ours, theirs = (torch.as_tensor(x).detach().double() for x in (ours, theirs))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * float(theirs.abs().max()))


def _compile_seconds(build: Callable[[], tuple[Callable[..., Any], tuple[Any, ...]]]) -> float:
    """Returns the time of a first call, less that of a later one, with no program kept from before."""
    cache.clear()
    function, args = build()
    run = functools.partial(tx.compile(function, strict=True), *args)
    return seconds(run) - min(seconds(run), seconds(run))


def programs(rounds: int) -> None:
    rows = []
    for name, build in CASES.items():
        (function, args), (reference, same_args) = build(_MANY), build(_MANY)
        runs = {
            "ours": functools.partial(tx.compile(function, strict=True), *args),
            "eager": functools.partial(reference, *same_args),
        }
        if name in PORTS:
            runs["port"] = functools.partial(tx.compile(PORTS[name](_MANY)), *args)
        expected = runs["eager"]()
        for key in runs.keys() - {"eager"}:
            _assert_close(runs[key](), expected)
        times = median_seconds(runs, rounds)
        samples = [
            [_compile_seconds(functools.partial(build, steps)) for steps in (_FEW, _MANY)] for _ in range(rounds)
        ]
        few, many = map(statistics.median, zip(*samples, strict=True))
        port = times["ours"] / times["port"] if name in PORTS else None
        rows.append([name, 1e3 * times["ours"], times["eager"] / times["ours"], port, 1e3 * many, many / few])
    rows.append(["geometric mean", None, geometric_mean(row[2] for row in rows), None, None, None])
    print_table(
        f"Plain Python at {_MANY:,} steps, compiled unchanged.",
        ["program", "ms", "speed-up over eager", "time over a port's", "compiling, ms", f"over that at {_FEW} steps"],
        rows,
    )


def libraries(rounds: int) -> None:
    import snntorch
    import torchcrf
    import torchdiffeq

    torch.manual_seed(0)
    a, start, times = torch.tensor([[-0.1, 2.0], [-2.0, -0.1]]), torch.tensor([1.0, 0.5]), torch.linspace(0, 10, 200)
    crf, emissions, tags = torchcrf.CRF(8), torch.randn(200, 4, 8), torch.randint(8, (200, 4))
    synapses, neurons = torch.nn.Linear(16, 32), snntorch.Leaky(beta=0.9)

    def solve(method: str, start: torch.Tensor, times: torch.Tensor) -> Any:
        return torchdiffeq.odeint(lambda t, y: (y**3) @ a, start, times, method=method, rtol=1e-5, atol=1e-7)

    def spike(currents: torch.Tensor) -> torch.Tensor:
        membrane, record = neurons.init_leaky(), []
        for current in currents:
            spikes, membrane = neurons(synapses(current), membrane)
            record.append(spikes)
        return torch.stack(record).mean(0)

    cases: dict[str, tuple[Any, ...]] = {
        "torchdiffeq, rk4": (solve, "rk4", start, times),
        "torchdiffeq, dopri5": (solve, "dopri5", start, times),
        "pytorch-crf, likelihood": (crf, emissions, tags),
        "pytorch-crf, decoding": (crf.decode, emissions),
        "snntorch, Leaky": (spike, torch.rand(200, 4, 16)),
        "nn.LSTM, two layers": (torch.nn.LSTM(16, 32, 2), torch.rand(200, 4, 16)),
    }
    rows = []
    for name, (function, *args) in cases.items():
        runs = {
            "ours": functools.partial(tx.compile(function, strict=True), *args),
            "eager": functools.partial(function, *args),
        }
        first = seconds(runs["ours"])
        _assert_close(*(run() for run in runs.values()))
        ours, eager = median_seconds(runs, rounds).values()
        rows.append([name, first, 1e3 * ours, eager / ours])
    print_table(
        "Unmodified libraries, 200 steps, with autograd on.",
        ["library", "first call, s", "ms", "speed-up over eager"],
        rows,
    )


class _Passing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops += 1
        return func(*args, **kwargs or {})


# One statement of each kind of code, and how many ops it is.
_STATEMENTS = {
    "chain": ("x = (x * 0.999).sin()", 2),
    "element writes": ("x[{k} % 61] = x[({k} + 7) % 61] * 0.5", 4),
    "stencil": ("x[1:-1] = 0.5 * (x[:-2] + x[2:])", 6),
}


def straight_code() -> None:
    rows = []
    for name, (statement, ops) in _STATEMENTS.items():
        for count in (2_000, 20_000):
            names: dict[str, Any] = {}
            lines = "".join(f"    {statement.format(k=k)}\n" for k in range(count // ops))
            source, file = f"def function(x):\n{lines}    return x\n", f"<{name} of {count}>"
            linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
            exec(compile(source, file, "exec"), names)
            with _Passing() as mode:
                eager = seconds(functools.partial(names["function"], torch.rand(64)))
            ours = _compile_seconds(lambda: (names["function"], (torch.rand(64),)))  # noqa: B023
            rows.append([name, mode.ops, ours, 1e3 * ours / mode.ops, ours / (3 * eager + 2e-4 * mode.ops)])
    print_table(
        "Compiling code without loops. The allowance is three eager runs under a TorchDispatchMode, and 0.2 ms an op.",
        ["code", "ops", "s", "ms an op", "share of the allowance"],
        rows,
    )
