"""Code on which a converter can go wrong in silence. Each case runs as it is, and with its function compiled."""

import contextlib
import copy
import dataclasses
import functools
import math
import os
import types

import numpy as np
import pytest
import torch
from plain_oracle import assert_alike
from torch import nn

import torch_ext as tx

CASES = []


def case(function):
    CASES.append(function)
    return function


def calls(function, *args, n=3):
    return [copy.deepcopy(function(*args)) for _ in range(n)]


def ramp():
    return torch.linspace(-1, 2, 40, dtype=torch.float64)


@case
def two_attributes_for_one_tensor(wrap):
    s = types.SimpleNamespace(a=torch.ones(2))
    s.b = s.a

    def f(x):
        s.a += x
        s.b = s.b * 2
        return s.a + s.b

    return (calls(wrap(f), torch.ones(2)), s.a, s.b)


@case
def swapped_buffers(wrap):
    s = types.SimpleNamespace(a=torch.ones(2), b=torch.zeros(2))
    keep = s.a

    def f(x):
        s.b.copy_(s.a + x)
        s.a, s.b = (s.b, s.a)
        return s.a * 1

    return (calls(wrap(f), torch.ones(2), n=5), s.a, s.b, keep, (keep is s.a, keep is s.b))


@case
def stored_argument(wrap):
    s = {"prev": None}

    def f(x):
        d = x - s["prev"] if s["prev"] is not None else x * 0
        s["prev"] = x
        return d

    g = wrap(f)
    x = torch.ones(2)
    o = [g(x)]
    x += 1
    o.append(g(x))
    o.append(g(x * 3))
    o.append(g(x * 5))
    return o


@case
def class_attribute(wrap):

    class A:
        n = 0

        def f(self, x):
            A.n += 1
            type(self).m = A.n * 2
            return x * A.n

    return (calls(wrap(A().f), torch.ones(2)), A.n, A.m)


@case
def property_with_a_setter(wrap):

    class A:
        _t = 0.0

        @property
        def t(s):
            return s._t

        @t.setter
        def t(s, v):
            s._t = v if v < 3 else 0.0

        def f(s, x):
            for _ in range(20):
                s.t += 0.5
                x = x + s.t
            return x

    a = A()
    return (calls(wrap(a.f), torch.ones(2)), a._t)


@case
def set_that_grows(wrap):
    s = set()

    def f(x):
        s.add(len(s))
        return x * len(s)

    return (calls(wrap(f), torch.ones(2)), sorted(s))


@case
def own_numpy_array(wrap):

    def f(x):
        a = np.zeros(3)
        for _i in range(20):
            a += 1
            x = x + a[1]
        return (x, float(a[0]))

    return calls(wrap(f), torch.ones(2))


@case
def closures_over_the_index(wrap):

    def f(x):
        fs = []
        for i in range(20):
            fs.append(lambda: i)
            x = x + 1
        return x + sum(g() for g in fs)

    return calls(wrap(f), torch.ones(2))


@case
def closures_with_defaults(wrap):

    def f(x):
        fs = []
        for i in range(20):
            fs.append(lambda i=i: i)
            x = x + 1
        return x + sum(g() for g in fs)

    return calls(wrap(f), torch.ones(2))


@case
def dict_changed_after_append(wrap):

    def f(x):
        o = []
        d = {"v": 0}
        for i in range(20):
            d["v"] = i
            o.append(d)
            x = x + 1
        return (x, [e["v"] for e in o])

    return calls(wrap(f), torch.ones(2))


@case
def tensor_written_after_append(wrap):

    def f(x):
        o = []
        x = x.clone()
        for _i in range(20):
            x += 1
            o.append(x)
        return torch.stack(o)

    return calls(wrap(f), torch.ones(2))


@case
def views_appended(wrap):

    def f(x):
        o = []
        x = x.clone()
        for i in range(20):
            o.append(x[i])
        x *= 2
        return torch.stack(o)

    return calls(wrap(f), ramp())


@case
def cumulative_batch_norm(wrap):
    torch.manual_seed(0)
    m = nn.BatchNorm1d(2, momentum=None).double()

    def f(x):
        for i in range(20):
            y = m(x.view(20, 2) * i)
        return y.detach()

    return (calls(wrap(f), ramp()), m.running_var, m.num_batches_tracked)


@case
def mode_of_a_module(wrap):
    torch.manual_seed(0)
    m = nn.BatchNorm1d(2).double()

    def f(x):
        o = 0
        for i in range(20):
            m.train()
            m(x.view(20, 2) + i)
            if i % 5 == 0:
                m.eval()
                o = o + m(x.view(20, 2)).sum().item()
        return o

    return (calls(wrap(f), ramp()), m.training)


@case
def mode_changed_at_a_step(wrap):
    torch.manual_seed(0)
    m = nn.BatchNorm1d(2).double()

    def f(x):
        o = 0
        for i in range(20):
            if i == 7:
                m.eval()
            o = o + m(x.view(20, 2) + i).abs().sum().item()
        return o

    return (calls(wrap(f), ramp()), m.training)


@case
def grad_mode_by_step(wrap):
    w = torch.ones(2, requires_grad=True)

    def f(x):
        for i in range(20):
            with torch.set_grad_enabled(i % 2 == 0):
                x = x * w
        return x.requires_grad

    return calls(wrap(f), torch.ones(2))


@case
def grad_mode_left_off(wrap):
    w = torch.ones(2, requires_grad=True)

    def f(x):
        t = 0
        for _i in range(20):
            t = t + (x * w).sum()
            torch.set_grad_enabled(False)
        torch.set_grad_enabled(True)
        return t

    return (
        calls(lambda x: wrap(f)(x).detach(), torch.ones(2)),
        torch.autograd.grad(wrap(f)(torch.ones(2)) + w.sum(), w),
    )


@case
def parameter_frozen_at_a_step(wrap):
    w = torch.ones(2, requires_grad=True)
    v = torch.ones(2, requires_grad=True)

    def f(x):
        for i in range(20):
            if i == 10:
                w.requires_grad_(False)
            (x * w * v).sum().backward()
        return w.grad * 1

    return (wrap(f)(torch.ones(2)), w.requires_grad)


@case
def requires_grad_of_a_carry(wrap):
    w = torch.ones(2, requires_grad=True)

    def f(x):
        n = 0
        for _i in range(20):
            n += x.requires_grad
            x = x * w
        return n

    return calls(wrap(f), torch.ones(2))


@case
def tensor_hook(wrap):
    w = torch.ones(2, requires_grad=True)
    log = []

    def f(x):
        for i in range(20):
            y = x * w
            y.register_hook(lambda g: log.append(g.sum().item()))
            (y * i).sum().backward()

    g = wrap(f)
    g(torch.ones(2))
    g(torch.ones(2))
    return log


@case
def forward_hook(wrap):
    torch.manual_seed(0)
    m = nn.Linear(2, 2).double()
    log = []
    m.register_forward_hook(lambda m, i, o: log.append(o.detach()))

    def f(x):
        for r in x.view(20, 2):
            m(r)

    g = wrap(f)
    g(ramp())
    g(ramp() + 1)
    return log


@case
def handled_division(wrap):

    def f(x):
        t = 0
        for i in range(-10, 10):
            try:
                t += 1 / i
            except ZeroDivisionError:
                t += 100
            x = x + t
        return x

    return calls(wrap(f), ramp())


@case
def suppressed_error(wrap):

    def f(x):
        t = 0
        for i in range(50):
            with contextlib.suppress(IndexError):
                t = t + x[i]
        return t

    return calls(wrap(f), ramp())


@case
def generator_as_manager(wrap):
    log = []

    @contextlib.contextmanager
    def timer(n):
        log.append(n)
        yield
        log.append(-n)
        print(n)

    def f(x):
        for i in range(20):
            with timer(i):
                x = x + 1
        return x

    return (calls(wrap(f), ramp()), log)


@case
def post_init(wrap):

    @dataclasses.dataclass
    class D:
        x: torch.Tensor

        def __post_init__(s):
            print("made")
            if s.x.sum() > 0:
                s.x = s.x / 2

    def f(x):
        for _i in range(20):
            x = D(x + 1).x
        return x

    return calls(wrap(f), ramp())


@case
def cached_function(wrap):

    @functools.lru_cache
    def c(n):
        return math.factorial(n)

    def f(x):
        for i in range(12):
            x = x + 1 / c(i)
        return x

    return calls(wrap(f), ramp())


@case
def key_with_an_effect(wrap):

    def f(x):
        return x * sorted([3, 1, 2], key=lambda v: (print(v), v)[1])[0]

    return calls(wrap(f), ramp())


@case
def large_int_beside_a_float(wrap):

    def f(x):
        n = 0
        for i in range(20):
            n += 2**53 + i == float(2**53)
            x = x + 1
        return (n, x)

    return calls(wrap(f), ramp())


@case
def types_of_powers(wrap):

    def f(x):
        o = []
        for i in range(20):
            o.append((2 ** (i - 5), i**2, True + i, i / 4, i > 3, -i // 3))
            x = x + 1
        return o

    return calls(wrap(f), ramp())


@case
def attribute_of_a_python_module(wrap):
    m = types.ModuleType("cfg")
    m.k = 2

    def f(x):
        return x * m.k * math.pi

    g = wrap(f)
    a = g(ramp())
    m.k = 3
    return (a, g(ramp()))


@case
def dict_as_a_keyword(wrap):

    def f(x, *, log):
        log["n"] = log.get("n", 0) + 1
        log.setdefault("h", []).append(x.sum())
        return x * log["n"]

    g = wrap(f)
    d = {}
    return ([g(ramp(), log=d) for _ in range(4)], d)


@case
def gradient_through_calls(wrap):
    w = torch.tensor(0.9, requires_grad=True)
    s = types.SimpleNamespace(h=torch.ones(2))

    def f(x):
        s.h = s.h * w + x
        return s.h.sum()

    g = wrap(f)
    loss = sum(g(torch.ones(2)) for _ in range(4))
    return torch.autograd.grad(loss, w)


@case
def second_derivative_inside(wrap):

    def f(x):
        x = x.clone().requires_grad_()
        y = x
        for _i in range(20):
            y = y.sin()
        (g,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(g.sum(), x)[0]

    return wrap(f)(ramp())


@case
def identity_of_a_carry(wrap):

    def f(x):
        best = x
        for i in range(20):
            y = x + 1
            if i == 100:
                best = y
        return best is x

    return wrap(f)(ramp())


@pytest.mark.parametrize("run", CASES)
def test_case(run, capsys):
    expected = run(lambda function: function), capsys.readouterr().out
    assert_alike((run(functools.partial(tx.compile, strict=True)), capsys.readouterr().out), expected)


def test_the_environment_is_guarded(monkeypatch):
    compiled = tx.compile(lambda x: x * float(os.environ.get("A_FACTOR", "1")))
    assert compiled(torch.ones(())) == 1
    monkeypatch.setenv("A_FACTOR", "3")
    assert compiled(torch.ones(())) == 3


def test_a_hook_with_an_effect_is_refused_outside():
    log, w = [], torch.ones(2, requires_grad=True)

    def function(x):
        (y := x * w).register_hook(log.append)
        return y.sum()

    with pytest.raises(tx.Error, match="changes Python state"):
        tx.compile(function)(torch.ones(2)).backward()


def test_no_step_follows_one_that_breaks_or_returns_on_every_path():
    def function(x, count):
        a = x * 2
        for i in range(count):
            if x.sum() > 0:
                if a.sum() > 1:
                    a = a + 1
                if i % 4 == 0:
                    return x * 3
            else:
                break
        a = x + 1
        return a

    for count, sign in [(5, 1), (17, 1), (17, -1)]:
        x = sign * torch.ones(3)
        assert torch.equal(tx.compile(function)(x, count), function(x, count))


def test_a_reversed_tensor_is_a_copy():
    def function(x):
        total = 0
        for a, b in zip(x, reversed(x), strict=True):
            b += 1
            total = total * 0.5 + a * b
        return total, x * 1

    for n in (3, 30):
        torch.testing.assert_close(
            tx.compile(function)(torch.arange(2.0 * n).view(n, 2)), function(torch.arange(2.0 * n).view(n, 2))
        )
