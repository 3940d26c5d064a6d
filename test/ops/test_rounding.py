"""Places where a plausible shortcut changes eager's value."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import torch_ext as tx

EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}
BACKENDS = pytest.mark.parametrize("backend", ["native", "xla"])


@BACKENDS
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * a - b * b,
        lambda a, b: a * 0.3 + -(b * 0.3),
        lambda a, b: (a * a)[:, None] - b * b,
        lambda a, b: a / b[3],
    ],
)
def test_products_cancel_and_quotients_are_exact(backend, function):
    a = torch.linspace(0.1, 3.3, 40)
    with tx.options(backend=backend):
        assert_close(tx.compile(function)(a, a.clone()), function(a, a), **EXACT)


@BACKENDS
def test_exact(backend):
    def function(a, b, c):
        return (
            a * b + c,
            a / b / c,
            a + 1e3 - 1e3,
            a * 0.3 * 0.7,
            a / (b / c),
            (torch.stack([a, c]) * torch.stack([b, -b])).sum(0),
        )

    arguments = torch.rand(3, 100).unbind()
    with tx.options(backend=backend, exact=True):
        assert_close(tx.compile(function)(*arguments), function(*arguments), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("mode", ["trunc", "floor"])
def test_rounded_division(dtype, mode):
    x = torch.linspace(-20, 20, 400).to(dtype)
    for divisor in (0.1, torch.tensor(0.3), torch.tensor(0.7, dtype=dtype), torch.full_like(x, 0.1)):
        assert_close(tx.compile(torch.div)(x, divisor, rounding_mode=mode), x.div(divisor, rounding_mode=mode), **EXACT)


def test_powers_of_special_values():
    x = torch.tensor([0.0, -0.0, 1.0, -1.0, torch.inf, -torch.inf, torch.nan])
    for exponent in (0.5, -0.5, 0.0, 1.0, -1.0, 2.0, -2.0, 3.0):
        assert repr(tx.compile(torch.pow)(x, exponent)) == repr(x**exponent)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_alpha_zero(dtype):
    for size, (name, shapes) in itertools.product(
        (4, 32), {"addmm": "mm mm mm", "addmv": "m mm m", "baddbmm": "bmm bmm bmm"}.items()
    ):
        bias, a, b = (torch.ones([size if x == "m" else 2 for x in shape], dtype=dtype) for shape in shapes.split())
        function = getattr(torch, name)
        assert_close(
            tx.compile(function)(bias, a * torch.nan, b, alpha=0), function(bias, a * torch.nan, b, alpha=0), **EXACT
        )


@pytest.mark.parametrize(
    "put", [lambda x, n: x.__setitem__(0, n), lambda x, n: x.copy_(torch.tensor(n, dtype=x.dtype))]
)
def test_a_number_too_large_for_an_element(put):
    x = torch.zeros(2, dtype=torch.int8)
    with pytest.raises(RuntimeError, match="without overflow"):
        tx.fori_loop(126, 129, lambda i, _: (put(x, i), None)[1], None)


@pytest.mark.parametrize(("start", "dtype"), [(1e5, torch.float16), (100, torch.int8), (0.1, torch.float32)])
def test_the_first_step_sees_the_number(agrees, start, dtype):
    def program(cf, x):
        return cf.fori_loop(0, 1, lambda i, c: x * ((c + c) // 1000 + (c * 10 == 1)), start)

    agrees(program, torch.ones(2, dtype=dtype))
