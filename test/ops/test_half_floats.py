"""float16 and bfloat16 in generated code and on XLA, and autocast."""

import copy
import math

import pytest
import torch
from oracle import assert_agrees, assert_same
from torch.nn import functional
from ways import compiled, on_device, on_xla

import torch_ext as tx
from torch_ext._backend import jit

both_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
three_ways = pytest.mark.parametrize("way", [compiled, on_device, on_xla])


@pytest.fixture(autouse=True)
def _no_fallback():
    yield
    assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@both_dtypes
@pytest.mark.parametrize("cpu", [None, "x86-64-v2"])
def test_converts_each_value_and_each_tie(dtype, cpu, monkeypatch):
    if cpu:
        if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            pytest.skip("needs an x86 CPU")
        jit.host_jit()
        older = jit.portable_jit(cpu)
        monkeypatch.setattr(jit, "host_jit", lambda: older)
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    ties = (every[:-1].double() + every[1:].double()).div(2).float()
    beside = [ties.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf)]
    floats = torch.cat([every.float(), ties, *beside, torch.tensor([65519.99, 65520.0, -1e10, 3.4e38, 1e-45])])
    widened, rounded = tx.compile(lambda a, b: (a.float(), b.to(dtype)))(every, floats)
    assert_same_bits(widened, every.float())
    assert_same_bits(rounded, floats.to(dtype))


@both_dtypes
@three_ways
def test_each_op_rounds_once(way, dtype):
    def program(cf, x, y, counts):
        def body(i, _):
            third = torch.tensor(0.3337, device=x.device)
            return torch.stack(
                [
                    *((x + y) * y - x, x + 0.3337, x * 0.3337, x / third, third * x, x * (i + 0.3337), x**3),
                    *(x.addcmul(y, y, value=0.5), x.add(y, alpha=0.25), x + counts, x.clamp(max=0.3337), x % 0.3337),
                    *((x > 0.3337).to(dtype), (x * 0 + 0.3337 == 0.3337).to(dtype), x.sort().values, x.abs().sqrt()),
                ]
            )

        return cf.fori_loop(0, 2, body, x.expand(16, -1))

    assert_agrees(way, program, *torch.randn(2, 512).to(dtype), torch.randint(5000, [512]), tolerance=0)


@both_dtypes
@three_ways
def test_sums_accumulate_in_float32(way, dtype):
    def program(cf, x):
        def body(i, _):
            return torch.stack([x.sum(), x.mean(), x @ x, (x[None] @ x[:, None]).sum(), x.cumsum(0)[-1], x[:i].mean()])

        return cf.fori_loop(4095, 4096, body, x[:6])

    result = assert_agrees(way, program, torch.ones(4096, dtype=dtype), tolerance=0)
    assert result.tolist() == [4096, 1, 4096, 4096, 4096, 1]


@both_dtypes
@three_ways
def test_attention_over_a_growing_cache(way, dtype):
    def program(cf, xs, cache, weight):
        def body(i, x):
            cache[i] = functional.gelu(functional.layer_norm(x + xs[i], [16]) @ weight)
            seen = cache[: i + 1]
            by_hand = (seen @ x).softmax(0) @ seen
            return by_hand + functional.scaled_dot_product_attention(x[None], seen, seen)[0]

        return cf.fori_loop(0, 5, body, xs[0])

    xs, weight = torch.randn(5, 16).to(dtype), (torch.randn(16, 16) / 8).to(dtype)
    assert_agrees(way, program, xs, torch.zeros_like(xs), weight, tolerance=4 * torch.finfo(dtype).eps)


@both_dtypes
@three_ways
def test_numbers_in_carries_and_from_items(way, dtype):
    def program(cf, xs, out):
        def body(i, c):
            x, t = c
            out[i] = x * t + xs[i] + i
            return torch.cat([out[i, 1:], x[:1]]) / 2, t + xs[i, 0].item()

        return cf.fori_loop(0, 4, body, (xs[0], 0.5)), cf.fori_loop(0, 4, lambda i, c: c + xs[i], 0.1)

    assert_agrees(way, program, torch.randn(4, 40, dtype=dtype), torch.zeros(4, 40, dtype=dtype), tolerance=0)


@both_dtypes
def test_draws_stay_in_range(dtype):
    uniform, normal = tx.compile(lambda: (torch.rand(50_000, dtype=dtype), torch.randn(50_000, dtype=dtype)))()
    assert uniform.min() >= 0 and uniform.max() < 1
    assert abs(uniform.float().mean() - 0.5) < 0.01 and abs(normal.float().std() - 1) < 0.02


@pytest.mark.parametrize("parameters", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("way", [compiled, on_device])
def test_moments_have_the_dtype_of_the_parameters(way, parameters):
    def program(cf, x, weight, mean, variance):
        by_batch = torch.native_batch_norm(x, weight, weight, mean, variance, True, 0.1, 1e-5)
        return by_batch, torch.native_layer_norm(x, [4], weight, weight, 1e-5)

    assert_agrees(way, program, torch.randn(8, 4).bfloat16(), *torch.rand(3, 4).to(parameters).clone(), tolerance=1e-2)


def test_mixed_dtypes_are_refused_where_torch_refuses_them():
    with pytest.raises(tx.Error, match="one dtype"):
        tx.compile(torch.mm)(torch.ones(2, 2).bfloat16(), torch.ones(2, 2))


def new_model():
    return torch.nn.Sequential(torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0), torch.nn.Linear(16, 16))


@both_dtypes
def test_autocast_in_compile_and_in_a_loop(dtype):
    model, x = new_model(), torch.randn(3, 2, 16)
    function, tolerance = tx.compile(model), 4 * torch.finfo(dtype).eps
    with torch.no_grad():
        assert function(x).dtype == torch.float32
        for _ in range(2):
            model[1].weight.data.mul_(2)
            with torch.autocast("cpu", dtype):
                assert_same(function(x), model(x), tolerance)
                assert_same(tx.fori_loop(0, 1, lambda i, c: model(c).float(), x), model(x).float(), tolerance)


@both_dtypes
def test_autocast_on_the_device_is_the_cpus(dtype):
    def step(model, x):
        with torch.autocast(x.device.type, dtype):
            y = model(x)
            looped = tx.fori_loop(0, 2, lambda i, c: c @ x[0].T @ x[0] / 16, y.detach())
            return (
                y,
                looped,
                torch.cat([y, y]),
                torch.cat([x, y]),
                functional.mse_loss(y, x),
                x.double() @ x.double().mT,
            )

    model, x = new_model(), torch.randn(3, 2, 16)
    moved = copy.deepcopy(model).to(tx.device())
    actual = step(moved, x.to("ext"))
    with tx.options(eager=True):
        assert_same(actual, step(model, x), 4 * torch.finfo(dtype).eps)
    assert moved(x.to("ext")).dtype == torch.float32


@pytest.mark.parametrize("device", ["cpu", "ext"])
def test_gradients_under_autocast(device):
    def gradients(layer, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = tx.fori_loop(0, 3, lambda i, c: functional.silu(layer(c)).float() + c, x).square().mean()
        return torch.autograd.grad(loss, list(layer.parameters()))

    tx.device()
    layer, x = torch.nn.Linear(16, 16), torch.randn(4, 16)
    actual = gradients(copy.deepcopy(layer).to(device), x.to(device))
    with tx.options(eager=True):
        assert_same(actual, gradients(layer, x), 2e-2)
