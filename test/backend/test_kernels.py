"""Generated code against eager torch, over the shapes that choose different loops, and for each vector width."""

import math
import platform

import pytest
import torch
from oracle import assert_same

import torch_ext as tx
from torch_ext._backend import jit


@pytest.fixture(scope="module", params=[None, "x86-64-v3", "x86-64"], ids=["host", "avx2", "sse2"], autouse=True)
def _cpu(request):
    if request.param and (platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() == "DEFAULT"):
        pytest.skip("needs an x86-64 CPU with AVX2")
    host = jit.host_jit()
    held = jit.portable_jit(request.param) if request.param else host
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "host_jit", lambda: held)
        yield


def check(function, *args, tolerance=1e-5):
    assert_same(tx.compile(function)(*args), function(*args), tolerance)
    assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()


SHAPES = [(1, 1), (3, 2), (7, 19), (1000, 3), (3, 1000), (64, 64), (257, 515)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_reductions(shape, transposed):
    def reduce(x):
        return [
            (x.sum(dim), x.amin(dim), x.argmax(dim), (x > 1).any(dim), x.logsumexp(dim), x.cumsum(dim))
            for dim in (0, 1)
        ], x.var(correction=0)

    x = torch.randn(shape)
    check(reduce, x.T if transposed else x)


@pytest.mark.parametrize("shape", SHAPES)
def test_movement(shape):
    def move(x, rows):
        padded = torch.nn.functional.pad(x, (2, 1, 1, 1), value=0.5)
        stencil = padded[:-2, 2:-1] + padded[2:, :-3] * padded[1:-1, 3:]
        return stencil, padded.sum(1), x.T + 1, x.flip(1)[::2] * x[0], x[rows], x.index_add(0, rows, x[rows])

    check(move, torch.randn(shape), torch.randint(shape[0], (37,)))


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1),
        (3, 3, 3),
        (8, 8, 8),
        (1, 300, 256),
        (257, 100, 1),
        (8, 256, 96),
        (13, 1100, 37),
        (500, 3, 3),
        (170, 160, 180),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
def test_products(sizes, dtype):
    rows, depth, columns = sizes

    def multiply(a, b, stored_transposed):
        once = a @ b, (a @ stored_transposed.T).relu(), b.T @ a.T
        repeated = tx.fori_loop(0, 2, lambda i, c: c + (a + i) @ b + (a - i) @ stored_transposed.T, once[0])
        return once, repeated

    a, b = (torch.randint(-4, 5, shape).to(dtype) for shape in ((rows, depth), (depth, columns)))
    with tx.options(eager=True):
        expected = multiply(a, b, b.T.contiguous())
    assert_same(tx.compile(multiply)(a, b, b.T.contiguous()), expected, tolerance=0)


@pytest.mark.parametrize("size", [5, 170])
def test_batched_products(size):
    check(
        lambda a, b: (a @ b.mT, a @ b[0], a[:1] @ b), torch.randn(3, size, size + 1), torch.randn(3, size + 1, size + 1)
    )


def test_long_sums_keep_their_precision():
    check(
        lambda x: (x.sum(), x.sum(0), x[:, 0] @ x[:, 1], x.mean()), torch.full((3_000_000, 3), 0.1, dtype=torch.float64)
    )
    sums = tx.compile(lambda x: (x.sum(), x.sum(0)[0], x.T.contiguous().sum(1)[0]))(torch.full((3_000_000, 3), 0.1))
    assert [float(total) for total in sums] == pytest.approx([9e5, 3e5, 3e5], rel=1e-5)


SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    1e-40,
    -1e-310,
    88.5,
    -100.0,
    709.5,
    -744.0,
    1e6,
    -3e38,
    1e300,
    math.inf,
    -math.inf,
    math.nan,
]
FUNCTIONS = ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_math_is_within_a_few_units_in_the_last_place(name, dtype):
    wide = torch.randn(20000, dtype=torch.float64)
    x = torch.cat(
        [
            wide,
            wide * 30,
            wide * 1e4,
            wide.sign() * (wide * 25).exp(),
            torch.arange(2000) * (math.pi / 2),
            torch.tensor(SPECIAL, dtype=torch.float64),
        ]
    ).to(dtype)
    actual, expected = tx.compile(getattr(torch, name))(x), getattr(torch, name)(x.double()).to(dtype)
    limits = torch.finfo(dtype)
    torch.testing.assert_close(actual, expected, rtol=3 * limits.eps, atol=2 * limits.tiny * limits.eps, equal_nan=True)
    assert torch.equal(actual[expected == 0].signbit(), expected[expected == 0].signbit())
    assert "call" not in tx.lower(getattr(torch, name), x).ir_text()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_powers_remainders_and_logarithms_are_exact_where_they_can_be(dtype):
    x, y = ((torch.randn(5000, dtype=dtype) * 6).exp() * torch.randn(5000).sign() for _ in range(2))
    assert_same(tx.compile(torch.fmod)(x, y), torch.fmod(x.double(), y.double()).to(dtype), tolerance=0)
    exponents, limits = torch.randn(5000, dtype=dtype) * 4, torch.finfo(dtype)
    expected = (x.abs().double() ** exponents.double()).to(dtype)
    torch.testing.assert_close(
        tx.compile(torch.pow)(x.abs(), exponents), expected, rtol=2 * limits.eps, atol=limits.tiny
    )
    whole = torch.arange(11, dtype=dtype)
    assert_same(
        tx.compile(lambda n: ((10**n).log10(), (2**n).log2(), 3**n))(whole),
        (whole, whole, (3 ** whole.long()).to(dtype)),
        tolerance=0,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nan_and_infinity(dtype):
    binary = ["add", "mul", "div", "maximum", "minimum", "fmax", "pow", "fmod", "remainder", "floor_divide", "atan2"]
    binary += ["hypot", "logaddexp", "copysign", "lt", "ne"]
    unary = ["sign", "round", "trunc", "sqrt", "rsqrt", "sigmoid", "relu", "sinh", "cosh", "asinh", "acosh", "atanh"]
    unary += ["asin", "acos", "log2", "log10", "exp2", "nan_to_num", "isinf"]

    def compute(a, b):
        results = {name: getattr(torch, name)(a, b) for name in binary} | {
            name: getattr(torch, name)(b) for name in unary
        }
        both = a + b
        return results | {
            "times 0": b * 0,
            "root": b**0.5,
            "max": both.amax(1),
            "argmin": both.argmin(0),
            "softmax": torch.stack([b, b * 0]).softmax(0),
            "clamp": b.clamp(-1, 1),
        }

    values = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.1, -2.5, 3.0, 1000.0, math.inf, -math.inf, math.nan], dtype=dtype)
    torch.testing.assert_close(
        tx.compile(compute)(values[:, None], values), compute(values[:, None], values), equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers(dtype):
    def compute(a, b):
        divisor = torch.where(b == 0, 1, b)
        quotients = a // divisor, a % divisor, a.fmod(divisor), a.div(divisor, rounding_mode="trunc")
        return (
            quotients,
            a * b - 100,
            -a,
            a.abs(),
            a < b,
            a.maximum(b),
            a << b,
            a >> b,
            a ** (b % 9),
            ~a ^ b,
            a.sum(),
            a.float() / 2,
            a.bool(),
            a.to(torch.int8),
            a < 300,
        )

    limits = torch.iinfo(dtype)
    values = torch.tensor([0, 1, -1, 2, -7, 7, 8, 63, 64, limits.max, limits.min + 1]).to(dtype)
    check(compute, values[:, None], values)


def test_lowest_integer_over_minus_one_does_not_trap():
    lowest = torch.tensor([-(2**63)] * 9)
    assert tx.compile(lambda a, b: (a // b, a % b))(lowest, torch.tensor(-1))[1].tolist() == [0] * 9


def test_same_bits_whatever_the_threads():
    function, x = tx.compile(lambda x: ((x @ x[:20].T).exp().sum(0), x.sum())), torch.randn(2000, 300) / 20
    before = torch.get_num_threads()
    try:
        results = []
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(function(x))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert_same(result, results[0], tolerance=0)
