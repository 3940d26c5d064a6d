"""Programs that are called at 100 sizes: the whole run with its compiles, and a call at a symbolic size."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as tx
from benchmarks.timing import geometric_mean, median_seconds, print_table

# A peer that compiles for each size is stopped after this long, and its time is then a lower bound.
_PATIENCE_SECONDS = 20


def recurrent_net(xs: Tensor, w: Tensor, u: Tensor) -> Tensor:
    h, states = torch.zeros(xs.shape[1], len(u)), []
    for x in xs:
        h = torch.tanh(x @ w + h @ u)
        states.append(h)
    return torch.stack(states)


def _recurrent_net_in_jax(jax: Any, xs: Any, w: Any, u: Any) -> Any:
    step = lambda h, x: (jax.numpy.tanh(x @ w + h @ u),) * 2  # noqa: E731
    return jax.lax.scan(step, jax.numpy.zeros((xs.shape[1], len(u))), xs)[1]


def _filter_step(mean: Any, variance: Any, seen: Any) -> tuple[Any, Any]:
    gain = (variance + 0.01) / (variance + 0.26)
    return mean + gain * (seen - mean), (1 - gain) * (variance + 0.01)


def kalman_filter(observations: Tensor) -> Tensor:
    mean, variance = torch.zeros_like(observations[0]), torch.ones_like(observations[0])
    for seen in observations:
        mean, variance = _filter_step(mean, variance, seen)
    return mean


def _kalman_filter_in_jax(jax: Any, observations: Any) -> Any:
    start = jax.numpy.zeros_like(observations[0]), jax.numpy.ones_like(observations[0])
    return jax.lax.scan(lambda state, seen: (_filter_step(*state, seen), None), start, observations)[0][0]


def jacobi_solver(a: Tensor, b: Tensor) -> Tensor:
    x = torch.zeros_like(b)
    for _ in range(300):
        x = x + (b - a @ x) / len(b)
    return x


def _jacobi_solver_in_jax(jax: Any, a: Any, b: Any) -> Any:
    return jax.lax.fori_loop(0, 300, lambda _, x: x + (b - a @ x) / len(b), jax.numpy.zeros_like(b))


def transformer(x: Tensor, attention: Tensor, up: Tensor, down: Tensor) -> Tensor:
    for layer in range(len(attention)):
        q, k, v = (F.layer_norm(x, [64]) @ attention[layer]).view(len(x), 3, 4, 16).permute(1, 2, 0, 3)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).reshape(x.shape)
        x = x + (F.layer_norm(x, [64]) @ up[layer]).relu() @ down[layer]
    return x


def _transformer_in_jax(jax: Any, x: Any, attention: Any, up: Any, down: Any) -> Any:
    for layer in range(len(attention)):
        q, k, v = (jax.nn.standardize(x) @ attention[layer]).reshape(len(x), 3, 4, 16).transpose(1, 0, 2, 3)
        x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x = x + jax.nn.relu(jax.nn.standardize(x) @ up[layer]) @ down[layer]
    return x


class Case(NamedTuple):
    function: Callable[..., Tensor]
    in_jax: Callable[..., Any]
    inputs: Callable[[int], Sequence[Tensor]]
    sizes: range


def _weights(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape) / shape[-2] ** 0.5 / 2 for shape in shapes]


CASES = [
    Case(
        recurrent_net,
        _recurrent_net_in_jax,
        lambda n: [torch.randn(n, 4, 16), *_weights((16, 32), (32, 32))],
        range(100, 600, 5),
    ),
    Case(kalman_filter, _kalman_filter_in_jax, lambda n: [torch.randn(200, n)], range(10, 1010, 10)),
    Case(
        jacobi_solver,
        _jacobi_solver_in_jax,
        lambda n: [torch.randn(n, n) / 4 + n * torch.eye(n), torch.randn(n)],
        range(20, 120),
    ),
    Case(
        transformer,
        _transformer_in_jax,
        lambda n: [torch.randn(n, 64), *_weights((2, 64, 192), (2, 64, 256), (2, 256, 64))],
        range(20, 220, 2),
    ),
]


def _whole_run(function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> str:
    start = time.perf_counter()
    for done, inputs in enumerate(calls, 1):
        function(*inputs)
        if (spent := time.perf_counter() - start) > _PATIENCE_SECONDS and done < len(calls):
            return f"{spent:.0f} for {done}"
    return f"{spent:.2f}"


def _row(case: Case, skipped: Sequence[str], rounds: int) -> list[Any]:
    calls, ours = list(map(case.inputs, case.sizes)), tx.compile(case.function)
    tx.metrics.reset()
    row: list[Any] = [case.function.__name__, _whole_run(ours, calls), str(tx.metrics.counter("compiles"))]
    row += [_whole_run(case.function, calls), None, None]
    if "jax" not in skipped:
        import jax

        jitted = jax.jit(lambda *inputs: case.in_jax(jax, *inputs))
        row[-2] = _whole_run(lambda *x: jitted(*x).block_until_ready(), [[x.numpy() for x in xs] for xs in calls])
    if "inductor" not in skipped:
        row[-1] = _whole_run(torch.compile(case.function), calls)
    fixed, ratios = tx.compile(case.function, dynamic=False), []
    for inputs in calls[10::40]:
        torch.testing.assert_close(ours(*inputs), case.function(*inputs), rtol=1e-3, atol=1e-3)
        fixed(*inputs)
        times = median_seconds({"symbolic": lambda x=inputs: ours(*x), "fixed": lambda x=inputs: fixed(*x)}, rounds)  # type: ignore[misc]
        ratios.append(times["symbolic"] / times["fixed"])
    return [*row, geometric_mean(ratios)]


def run(skipped: Sequence[str], rounds: int) -> None:
    tx.compile(kalman_filter)(torch.ones(20, 2))  # loads LLVM
    rows = [_row(case, skipped, rounds) for case in CASES]
    print_table(
        "Seconds for 100 sizes, compiles included. Last: a call at a symbolic size over one at a constant size.",
        ["program", "torch_ext", "compiles", "eager", "JAX", "torch.compile", "symbolic over constant"],
        [*rows, ["geometric mean", *[None] * 5, geometric_mean(row[-1] for row in rows)]],
    )


def generate_on_device() -> None:
    import transformers

    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=500, bos_token_id=0, eos_token_id=0)
    model, rows = transformers.GPT2LMHeadModel(config).eval(), []
    for device in ("cpu", tx.device(), tx.device()):
        model.to(device)
        prompt = torch.arange(1, 9, device=device)[None]
        tx.metrics.reset()
        start = time.perf_counter()
        model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24, min_new_tokens=24, pad_token_id=0
        ).cpu()
        rows.append([str(device), time.perf_counter() - start, str(tx.metrics.counter("compiles"))])
    print_table("Hugging Face's generate, for 24 tokens of a small GPT-2.", ["device", "seconds", "compiles"], rows)
