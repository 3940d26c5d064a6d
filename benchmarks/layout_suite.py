"""Tiling beside torch's own permute, and the products that the compiler lays out, beside torch.mm."""

import contextlib
import functools
from collections.abc import Iterator

import torch

import torch_ext as tx
from benchmarks.timing import Run, median_seconds, print_table
from torch_ext.layout import Layout, raw, to_layout

_SIDE, _TILE = 4096, 32
_STEPS = 200
_PRODUCT_HEADER = ["m x k x n", "ours, µs", "torch.mm, µs", "speed-up"]


@contextlib.contextmanager
def _on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _row(name: str, ours: Run, theirs: Run, rounds: int, steps: int = 1) -> list[str | float | None]:
    times = median_seconds({"ours": ours, "torch": theirs}, rounds)
    return [name, 1e6 * times["ours"] / steps, 1e6 * times["torch"] / steps, times["torch"] / times["ours"]]


def _tiling(rounds: int) -> None:
    x, layout, count = torch.randn(_SIDE, _SIDE), Layout(tile=(_TILE, _TILE)), _SIDE // _TILE

    def permute() -> torch.Tensor:
        return x.view(count, _TILE, count, _TILE).permute(0, 2, 1, 3).contiguous()

    tiled, permuted = to_layout(x, layout), permute()
    assert torch.equal(raw(tiled), permuted.flatten()) and torch.equal(tiled.cpu(), x)
    rows = [
        _row("tile", lambda: to_layout(x, layout), permute, rounds),
        _row("untile", tiled.cpu, lambda: permuted.permute(0, 2, 1, 3).contiguous(), rounds),
    ]
    print_table(
        f"64 MiB of float32 and tiles of {_TILE} x {_TILE}, into new memory.",
        ["move", "ours, µs", "permute().contiguous(), µs", "speed-up"],
        rows,
    )


def _in_a_loop(name: str, weights: torch.Tensor, rounds: int) -> list[str | float | None]:
    xs, out = torch.randn(_STEPS, 8, len(weights)), torch.zeros(8, weights.shape[1])
    ours = tx.compile(lambda xs, weights: tx.fori_loop(0, _STEPS, lambda i, _: xs[i] @ weights, out))
    steps = xs.unbind()

    def theirs() -> None:
        for x in steps:
            torch.mm(x, weights, out=out)

    torch.testing.assert_close(ours(xs, weights), xs[-1] @ weights, rtol=1e-4, atol=1e-3)
    return _row(name, functools.partial(ours, xs, weights), theirs, rounds, _STEPS)


def _products_in_a_loop(rounds: int) -> None:
    with _on_threads(1):
        rows = [
            _in_a_loop("8 x 256 x 768", torch.randn(256, 768), rounds),
            _in_a_loop("8 x 256 x 768, transposed", torch.randn(768, 256).t(), rounds),
            _in_a_loop("8 x 256 x 770", torch.randn(256, 770), rounds),
        ]
    print_table(f"A product in a loop of {_STEPS} steps, on one thread, its packing included.", _PRODUCT_HEADER, rows)


def _large_products(rounds: int) -> None:
    rows = []
    for m, k, n, is_transposed in [
        (256, 256, 256, False),
        (1024, 1024, 1024, False),
        (1000, 1000, 1000, True),
        (64, 1024, 1024, False),
        (64, 2048, 2048, True),
        (4096, 256, 64, False),
    ]:
        a, b = torch.randn(m, k), torch.randn(n, k).t() if is_transposed else torch.randn(k, n)
        ours, theirs = functools.partial(tx.compile(torch.mm), a, b), functools.partial(torch.mm, a, b)
        torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=1e-3)
        rows.append(_row(f"{m} x {k} x {n}" + ", transposed" * is_transposed, ours, theirs, rounds))
    print_table(f"One large product, its panels streamed. Threads: {torch.get_num_threads()}.", _PRODUCT_HEADER, rows)


def run(rounds: int) -> None:
    _products_in_a_loop(rounds)
    for count in sorted({1, torch.get_num_threads()}):
        with _on_threads(count):
            _large_products(rounds)
    _tiling(rounds)
