"""Random smooth programs with loops and branches that depend on data, under one to three of torch.func's transforms.

The oracle is eager torch, with a Python loop in place of `vmap` and reverse mode in place of forward mode.
Every function takes two vectors and gives one.
"""

import random

import torch

import torch_ext as tx
from fuzzing.generated import program_in

PRELUDE = """
import torch
import torch_ext as tx
from torch.func import grad, jacrev, vjp

def spread(v):
    return torch.stack([v, 0.5 - v, v.flip(0) * 1.5])
"""
TRANSFORMS = [
    "vmap({f}, (0, None))(spread(x), w).sin().sum(0)",
    "vmap({f}, (None, 1))(x, spread(w).T).cumsum(0)[1]",
    "vmap({f}, (0, 0))(spread(x), spread(w)).mean(1)",
    "vmap({f}, (0, None))(spread(x), w)[2] * w",
    "grad(lambda x, w: {f}(x, w).sin().sum())(x, w)",
    "grad(lambda x, w: {f}(x, w).prod(), 1)(x, w)",
    "sum(vjp({f}, x, w)[1](w.cos()))",
    "jvp({f}, (x, w), (w, x.cos()))[1]",
    "jvp(lambda w: {f}(x, w), (w,), (x,))[1]",
    "jacrev({f}, 1)(x, w) @ x",
    "jacfwd({f})(x, w).diagonal()",
    "hessian(lambda x, w: {f}(x, w).sum(), 1)(x, w)[0]",
]


class Writer:
    def __init__(self, seed):
        self.random, self.names = random.Random(seed), 0

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def vector(self, depth=2):
        if depth == 0:
            return self.pick("a", "a", "b", "x", "w")
        p, q = self.vector(depth - 1), self.vector(self.random.randrange(depth))
        return self.pick(
            *(f"({p} + {q})", f"({p} * {q})", f"({p} - 0.3 * {q})", f"({p} / (2 + {q}.sin()))", f"{p}.roll(1)"),
            *(f"{p}.softmax(0)", f"({p} * {q}.detach())", f"torch.where({p} > 0.1, {p}, {q}.exp())", f"{p}.cumsum(0)"),
            *(f"({p} * {q}[n % 3])", f"({p} + {q}[: n % 3 + 1].sum())", f"(torch.outer({p}, w) @ {q})"),
            *(f"({p} * 0.1 * n)", f"{p}.sort().values", f"({p} - {q}[{p}.argmax()])", f"({p} + {q}[{q} > 0.1].sum())"),
            f"torch.linalg.solve(torch.outer({p}, {p}) + torch.eye(3), {q})",
            f"torch.fft.irfft(torch.fft.rfft({p}) * 1j, 3)",
        )

    def test(self):
        return self.pick(
            f"{self.vector(0)}[{self.random.randrange(3)}] > 0.123", f"{self.vector(1)}.sum() < 0.217", "n % 2 == 0"
        )

    def block(self, depth):
        return [f"    {line}" for _ in range(self.random.randint(1, 2)) for line in self.statement(depth)]

    def statement(self, depth, *, is_loop=False):
        own, self.names = self.pick("a", "a", "b"), self.names + 1
        name = f"k{self.names}"
        simple = [
            *[lambda: [f"{own} = torch.tanh({self.vector()})"]] * 4,
            lambda: ["n += 1"],
            lambda: [f"{name}, {own} = {self.vector(1)}.mean().sin(), {own}.clone()", f"{own}[n % 3] = {name}"],
            lambda: ["items.append(a * b)"],
            lambda: [f"if {own}[0] > 0.05:", f"    {own} = {own} * {own}[0].sqrt() + 0.1 * {own}[0].log()"],
        ]
        loops = [
            lambda: [f"for {name} in range({self.pick(3, 10)}):", *self.block(depth - 1)],
            lambda: [f"for {name} in range(10):", *self.block(depth - 1), f"    if {self.test()}:", "        break"],
            lambda: [f"{name} = 0", f"while {name} < 4 and {self.test()}:", f"    {name} += 1", *self.block(depth - 1)],
            lambda: [
                f"{name} = a[1].abs()",
                f"while {name} < 1.234:",
                f"    {name} = {name} * 1.5 + 0.2",
                *self.block(depth - 1),
            ],
            lambda: [
                f"b, {name} = tx.scan(lambda c, r: ((c * r + w).sin(), c * a), b, spread(x))",
                f"a = {name}.mean(0)",
            ],
        ]
        branch = [lambda: [f"if {self.test()}:", *self.block(depth - 1), "else:", *self.block(depth - 1)]]
        return self.pick(*loops if is_loop else simple + (loops[:4] + branch * 3 if depth > 0 else []))

    def source(self):
        lines = ["a, b, n, items = x, w.cos(), 0, [x]", *self.statement(2, is_loop=True), *self.statement(1)]
        text = "def f0(x, w):\n" + "".join(f"    {line}\n" for line in lines)
        text += "    return a * b + 0.1 * torch.stack(items).sum(0)\n"
        count = self.pick(1, 1, 2, 2, 3)
        for k in range(count):
            choices = TRANSFORMS[: -1 if count == 3 else None]
            text += f"def f{k + 1}(x, w):\n    return {self.pick(*choices).format(f=f'f{k}')}\n"
        return f"{text}program = f{count}\n"


def source_of(seed):
    return PRELUDE + Writer(seed).source()


def python_vmap(function, in_dims):
    def batched(*args):
        rows = [[x] * 3 if dim is None else x.unbind(dim) for x, dim in zip(args, in_dims, strict=True)]
        return torch.stack([function(*lane) for lane in zip(*rows, strict=True)])

    return batched


def reverse_jvp(function, primals, tangents):
    result, pull_back = torch.func.vjp(function, *primals)
    return result, torch.func.vjp(pull_back, torch.zeros_like(result))[1](tangents)[0]


def reverse_hessian(function, argnums):
    return torch.func.jacrev(torch.func.jacrev(function, argnums), argnums)


# torch's forward mode is wrong for `solve` when it is nested.
ORACLES = {"vmap": python_vmap, "jvp": reverse_jvp, "jacfwd": torch.func.jacrev, "hessian": reverse_hessian}
OWN_TRANSFORMS = {name: getattr(torch.func, name) for name in ORACLES}


def program_of(seed, transforms):
    return program_in(source_of(seed), f"<transformed program {seed}>", {"__name__": "generated", **transforms})


def _tolerances(expected):
    return {"rtol": 1e-6, "atol": 1e-7 * (1 + expected.nan_to_num(0, 0, 0).abs().max().item())}


def check(seed):
    """Returns "agreed", "interpreted" if that took a fallback, "refused" or "unstable". Fails on a difference."""
    compiled, plain = tx.compile(program_of(seed, OWN_TRANSFORMS)), program_of(seed, ORACLES)
    before, generator = tx.metrics.counter("fallbacks"), torch.Generator().manual_seed(seed)
    for _ in range(2):
        x, w = torch.randn(2, 3, dtype=torch.float64, generator=generator).unbind()
        with tx.options(eager=True):
            expected = plain(x, w)
        try:
            actual = compiled(x, w)
        except tx.Error as error:
            if "bug in torch_ext" in str(error):
                raise
            return f"refused: {error}"
        tolerances = _tolerances(expected)
        if expected.isnan().any() and not torch.allclose(actual, expected, equal_nan=True, **tolerances):
            # Reverse mode multiplies an ignored infinity by 0, where forward mode drops it.
            with tx.options(eager=True):
                expected = program_of(seed, OWN_TRANSFORMS | {"vmap": python_vmap})(x, w)
            tolerances = _tolerances(expected)
        if not torch.allclose(actual, expected, equal_nan=True, **tolerances):
            with tx.options(eager=True):
                nearby = [plain(x.nextafter(x + step), w.nextafter(w + step)) for step in (1, -1)]
            if not all(torch.allclose(other, expected, equal_nan=True, **tolerances) for other in nearby):
                return "unstable: one unit in the last place of the inputs changes the oracle's result as much"
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    return "agreed" if tx.metrics.counter("fallbacks") == before else "interpreted"
