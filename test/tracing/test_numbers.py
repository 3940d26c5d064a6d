"""`i` and the numbers in a carry compute as Python's do."""

import math

import pytest
import torch

import torch_ext as tx


def test_time_steps(agrees):
    assert agrees(lambda cf: cf.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 0.1, c[1] + 1), (0.0, 0)))[1] == 11


def test_augmented_assignment_rebinds(agrees):
    def body(i, t):
        before = t
        t += 0.1
        i += 1
        return t + before * i

    agrees(lambda cf: cf.fori_loop(0, 4, body, 0), tolerance=0)


EXPRESSIONS = [
    "2 ** -i", "2 ** (i + 3)", "2 ** i", "i ** 2", "0.5 ** i", "i / 2", "i // 2", "i % 3", "-i % 3", "i % -3",
    "i // -2", "(i + 0.5) // 0.1", "(i + 0.5) % -0.3", "abs(i) - +i", "i << 2", "i >> 1", "~i", "i & 5", "6 | i",
    "i ^ 3", "(i > 0) + (i > 1)", "(i > 0) & (i < 2)", "(i == 1) * 2.5", "divmod(i, 2)[0]", "math.floor(i / 2)",
    "math.ceil(i / 2)", "round(i / 2)", "math.trunc(i / 2)", "0.1 * i + 0.7", "7 - i", "1 / (i + 0.5)",
]  # fmt: skip


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_arithmetic_is_pythons(agrees, expression):
    function = eval(f"lambda i: {expression}", {"math": math})
    agrees(lambda cf: cf.fori_loop(-3, 4, lambda i, c: c * 3 + function(i), 0), tolerance=1e-15)


def test_negative_powers_from_zero(agrees):
    agrees(lambda cf, x: cf.fori_loop(0, 6, lambda i, c: c + 2**-i, x), torch.zeros(2), tolerance=0)


def test_bounds_do_not_change_the_type_of_a_negative_power():
    totals = [tx.fori_loop(0, upper, lambda i, c: c + 2**-i, torch.zeros(())).item() for upper in (0, 1, 2, 3)]
    assert (totals, tx.metrics.counter("compiles")) == ([0, 1, 1.5, 1.75], 1)


def test_powers_stay_integers(agrees):
    agrees(lambda cf, x: cf.fori_loop(0, 39, lambda i, c: c + 3**i + x[2 ** (i % 2)], x), torch.arange(3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.uint8, torch.bool])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_numbers_promote_as_python_scalars(agrees, dtype, shape):
    def program(cf, x):
        def step(c, _):
            n, t = c
            return (n + 1, t + 0.25), (
                x + n,
                x * t,
                t - x.int(),
                x / (n + 1),
                x >= n,
                torch.where(x > 0, t, 1),
                torch.where(x > 0, n, x),
            )

        return cf.scan(step, (0, 0.5), x.new_zeros(3))

    agrees(program, torch.ones(shape, dtype=dtype))


def test_numbers_as_scalar_arguments(agrees):
    def body(i, c):
        x, t = c
        x = torch.add(x, x.flip(0), alpha=t).clamp(min=-i, max=t * 9) + torch.full((3,), t, device=x.device)
        x = torch.nn.functional.leaky_relu(x - 2, t).masked_fill(x > 3, i) + torch.tensor([t, i, 2.0], device=x.device)
        return x.addcmul(x, x, value=-t / 9), t + 0.1

    agrees(lambda cf, x: cf.fori_loop(0, 4, body, (x, 0.2)), torch.randn(3))


def test_torch_functions_take_numbers(run):
    result = run(lambda cf, x: cf.fori_loop(0, 4, lambda i, c: c + torch.sin(i) + i.float().sqrt(), x), torch.zeros(1))
    assert result.item() == pytest.approx(sum(math.sin(i) + math.sqrt(i) for i in range(4)))


def test_item_gives_a_number(agrees):
    def body(i, c):
        x, total = c
        return x / x.max().item() + x[x.argmin().item()], total + x.sum().item()

    agrees(lambda cf, x: cf.fori_loop(0, 3, body, (x, 0.0)), torch.rand(4) + 1)


def test_indices(agrees):
    def program(cf, xs):
        def body(i, c):
            return (
                c + xs[i, 0] + xs[-i - 1, i] + xs[1, ..., i % 2].sum() + xs[[0, 2], i, None].sum() + xs.select(2, i)[0]
            )

        return cf.fori_loop(0, 3, body, xs[0, 0] * 0)

    agrees(program, torch.randn(4, 3, 3))


def test_bool_carry(agrees):
    def program(cf, x):
        return cf.while_loop(lambda c: ~c[1], lambda c: (c[0] * 2, c[0].sum() > 20), (x, False))

    agrees(program, torch.ones(2))


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (lambda i, n: n * 1000 + 1, OverflowError),
        (lambda i, n: n + 2**62, OverflowError),
        (lambda i, n: 1 << (9 * i), OverflowError),
        (lambda i, n: 10 ** (3 * i), OverflowError),
        (lambda i, n: n // (3 - i), ZeroDivisionError),
        (lambda i, n: n / (3.0 - i), ZeroDivisionError),
        (lambda i, n: n % (3 - i), ZeroDivisionError),
    ],
)
def test_what_int64_cannot_do_is_an_error(body, error):
    with pytest.raises(error) as caught:
        tx.fori_loop(0, 10, body, 1)
    assert isinstance(caught.value, tx.Error)
