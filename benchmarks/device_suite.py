"""The lazy device: the cost of recording one op, and training steps with a sync after each."""

import copy
import ctypes
import functools
import gc
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import torch_ext as tx
from benchmarks.timing import median_seconds, print_table

_REPEATS = 2000
_STEPS = 20
_MEMORY_STEPS = 1000

_OPS: dict[str, Callable[..., object]] = {
    "x + y": lambda x, y: x + y,
    "x * 2.5": lambda x, y: x * 2.5,
    "x.sin()": lambda x, y: x.sin(),
    "x.sum(0)": lambda x, y: x.sum(0),
    "x @ y": lambda x, y: x @ y,
    "x.softmax(1)": lambda x, y: x.softmax(1),
    "x.add_(y)": lambda x, y: x.add_(y),
    "x.t()": lambda x, y: x.t(),
    "x.view(16)": lambda x, y: x.view(16),
}


def _repeat(op: Callable[..., object], *operands: torch.Tensor) -> None:
    for _ in range(_REPEATS):
        op(*operands)


def _record(op: Callable[..., object]) -> None:
    """The tensors die with the call, so nothing is left to run."""
    _repeat(op, *(torch.ones(4, 4).to(tx.device()) for _ in range(2)))


def recording(rounds: int) -> None:
    add = functools.partial(_repeat, _OPS["x + y"], torch.ones(4, 4), torch.ones(4, 4))
    rows = []
    for name, op in _OPS.items():
        times = median_seconds({"eager": add, "ours": functools.partial(_record, op)}, rounds)
        rows.append([name, 1e6 * times["ours"] / _REPEATS, times["ours"] / times["eager"]])
    print_table(
        "Recording an op on the device, beside adding 16 floats on the CPU.", ["op", "ours, µs", "eager adds"], rows
    )


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(100, 64), nn.Linear(64, 10)
        layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embedding(tokens)).mean(1))


def _mlp() -> tuple[nn.Module, torch.Tensor]:
    layers = nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers), torch.randn(64, 128)


def _cnn() -> tuple[nn.Module, torch.Tensor]:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(3, 16), *block(16, 32), nn.Flatten(), nn.Linear(2048, 10)), torch.randn(16, 3, 32, 32)


MODELS: dict[str, Callable[[], tuple[nn.Module, torch.Tensor]]] = {
    "mlp": _mlp,
    "cnn": _cnn,
    "transformer": lambda: (_Transformer(), torch.randint(100, (8, 32))),
}


def trainer(model: nn.Module, batch: torch.Tensor, device: torch.device) -> Callable[[int], torch.Tensor]:
    """Returns a function that takes so many AdamW steps, each on a batch that is sent to the device."""
    model = copy.deepcopy(model).to(device)
    optimizer, labels = torch.optim.AdamW(model.parameters(), 1e-4), torch.arange(len(batch)) % 10

    def train(steps: int) -> torch.Tensor:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(batch.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            if device.type != "cpu":
                tx.sync()
        return loss.detach().cpu()

    return train


def training(rounds: int) -> None:
    rows = []
    for name, make in MODELS.items():
        case = make()
        runs = {"eager": trainer(*case, torch.device("cpu")), "ours": trainer(*case, tx.device())}
        torch.testing.assert_close(runs["ours"](5), runs["eager"](5), rtol=1e-3, atol=1e-3)
        times = median_seconds({way: functools.partial(run, _STEPS) for way, run in runs.items()}, rounds)
        peaks = [_peak_growth(name, way) for way in ("cpu", "ext")]
        rows.append([name, 1e3 * times["ours"] / _STEPS, times["eager"] / times["ours"], *peaks])
    print_table(
        f"An AdamW step on the device, and the peak MiB that 100 and {_MEMORY_STEPS:,} steps add to a process.",
        ["model", "ours, ms", "speed over eager", "eager's memory", "our memory"],
        rows,
    )


def _peak_growth(name: str, way: str) -> str:
    command = [sys.executable, "-m", "benchmarks.device_suite", name, way]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def _print_peak_growth(name: str, way: str) -> None:
    """Counts from after a first model has been trained and freed, so that code and libraries are left out."""
    device = torch.device("cpu") if way == "cpu" else tx.device()
    # On a thread of its own, whose arena ends with it.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: trainer(*MODELS[name](), device)(3)).result()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, train, peaks = _peak_mebibytes(), trainer(*MODELS[name](), device), []
    for steps in (100, _MEMORY_STEPS - 100):
        train(steps)
        peaks.append(f"{_peak_mebibytes() - before:.1f}")
    print(", ".join(peaks))


def _peak_mebibytes() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


if __name__ == "__main__":
    _print_peak_growth(*sys.argv[1:])
