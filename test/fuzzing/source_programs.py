"""Random Python source with loops, branches and state, and the check that `compile` gives what Python does.

All values are multiples of 1/64 of bounded size, so that float64 arithmetic is exact and every test has one outcome.
"""

import contextlib
import io
import random
import warnings

import torch

import torch_ext as tx
from fuzzing.generated import program_in

PRELUDE = """
import dataclasses, math, torch

def fit(v):
    return (v * 64).floor() / 64 % 16 - 6

def fit_number(v):
    return math.floor(v * 64) / 64 % 16 - 6

@dataclasses.dataclass
class Box:
    t: torch.Tensor
    n: int = 0
    f: float = 0.5

    def step(self, v):
        self.t = fit(self.t + v)
        self.n += 1
        return self.t.sum().item()

box = Box(torch.ones(3, dtype=torch.float64))
table = {"t": torch.zeros(3, dtype=torch.float64), "f": 1.5}
log = []
calls = 0

def first_above(values, limit):
    global calls
    calls += 1
    for position, value in enumerate(values):
        if value > limit:
            return position
    return -1
"""
TENSORS, INTS, FLOATS = ["a", "b", "box.t", 'table["t"]'], ["n", "m", "box.n"], ["f", "g", "box.f", 'table["f"]']


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.indices, self.rows = [], []  # of the loops around
        self.loops = self.names = 0

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def integer(self, depth=2):
        if depth == 0 or self.random.random() < 0.4:
            return self.pick(*INTS, *self.indices, *self.indices, str(self.random.randint(-3, 9)))
        a, b = self.integer(depth - 1), self.integer(depth - 1)
        return self.pick(
            *(f"({a} + {b})", f"({a} - {b})", f"({a} * {b} % 7)", f"({a} // 3)", f"({a} % -4)", f"abs({a})"),
            *(f"min({a}, {b})", f"max({a}, {b})", "len(items)", "len(grown)"),
            lambda: f"{self.pick('int', 'round', 'math.ceil')}({self.number(depth - 1)})",
            lambda: f"({a} if {self.test(depth - 1)} else {b})",
            lambda: f"first_above({self.pick('xs[:, 0]', 'a')}, {self.number(0)})",
            lambda: f"int({self.tensor(depth - 1)}.argmax())",
        )

    def number(self, depth=2):
        if depth == 0 or self.random.random() < 0.4:
            return self.pick(*FLOATS, str(self.random.randint(-8, 8) / 4))
        a, b = self.number(depth - 1), self.number(depth - 1)
        return self.pick(
            *(f"({a} + {b})", f"({a} - {b} / 2)", f"max({a}, {b})", f"abs({a})", f"({a} % 1.5)"),
            lambda: f"({a} * {self.integer(0)})",
            lambda: f"min({a}, {self.integer(0)})",
            lambda: f"{self.tensor(depth - 1)}.sum().item()",
            lambda: f"float({self.tensor(depth - 1)}[{self.integer(0)} % 3])",
            lambda: f"({a} or {b})",
            lambda: f"sum(float(xs[q, 1]) for q in range({self.integer(0)} % 12))",
        )

    def tensor(self, depth=2):
        if depth == 0 or self.random.random() < 0.35:
            return self.pick(*TENSORS, *self.rows, *self.rows)
        a, b = self.tensor(depth - 1), self.tensor(depth - 1)
        return self.pick(
            *(f"({a} + {b})", f"({a} - {b} / 2)", f"({a} * {b})", f"{a}.flip(0)", f"({a} if h is None else h)"),
            *(f"(items[-1] if items else {a})", f"({a} + grown.sum())"),
            lambda: f"({a} * {self.number(0)})",
            lambda: f"({a} + {self.integer(depth - 1)})",
            lambda: f"xs[{self.integer(depth - 1)} % 12].clone()",
            lambda: f"xs[: {self.integer(0)} % 12].sum(0)",
            lambda: f"({a} if {self.test(depth - 1)} else {b})",
            lambda: f"({a} + {b}[{a} > 0].sum())",
        )

    def test(self, depth=2):
        if depth > 0 and self.random.random() < 0.35:
            a, b = self.test(depth - 1), self.test(depth - 1)
            return self.pick(f"({a} and {b})", f"({a} or {b})", f"(not {a})")
        return self.pick(
            lambda: f"{self.tensor(min(depth, 1))}.sum() > {self.number(0)}",
            lambda: f"{self.tensor(0)}[{self.random.randrange(3)}] < {self.number(0)}",
            lambda: f"{self.integer(min(depth, 1))} % {self.random.randint(2, 4)} == 0",
            lambda: f"{self.number(0)} < {self.number(min(depth, 1))}",
            lambda: f"-2 <= {self.integer(0)} < {self.integer(0)}",
            lambda: self.pick("flag", "h is None", "isinstance(total, int)", "n in (1, 2, 5)", "any(v > 8 for v in a)"),
        )

    def simple(self):
        tensor, own = self.pick(*TENSORS), self.pick("a", "b")
        return self.pick(
            *[lambda: f"{tensor} = fit({self.tensor()})"] * 4,
            *[lambda: f"{self.pick(*INTS)} = {self.integer()} % 23 - 5"] * 2,
            *[lambda: f"{self.pick(*FLOATS)} = fit_number({self.number()})"] * 2,
            lambda: f"{self.pick(*INTS)} += 1",
            lambda: f"{self.pick(*FLOATS)} -= 0.25",
            lambda: f"{own} {self.pick('+=', '-=')} {self.pick('1', '0.5', 'xs[0]')}",
            lambda: f"{own}[{self.integer(1)} % 3] = fit_number({self.number(1)})",
            lambda: f"{own}[{self.tensor(0)} > {self.number(0)}] {self.pick('=', '+=')} 0.5",
            lambda: f"out[{self.integer(1)} % 12] = {self.tensor(1)}",
            lambda: self.pick("a, b = b, a", "a = b", "f, g = g, f", "h = None", "bump()"),
            lambda: f"flag = bool({self.test(1)})",
            lambda: f"h = fit({self.tensor(1)})",
            lambda: f"total = total + {self.pick(lambda: self.integer(0), lambda: self.number(0), 'a.sum()')}",
            *[lambda: f"items.append(fit({self.tensor(1)}))"] * 2,
            lambda: f"log.append({self.pick(lambda: self.number(1), lambda: f'({self.integer(1)}, a.clone())')})",
            lambda: f"grown = torch.cat([grown, {self.tensor(0)}[:1]])",
            lambda: f"g = box.step({self.tensor(0)})",
            lambda: f"print('at', {self.integer(0)}, f'{{{self.pick('f', 'g', 'a.sum()')}:.3f}}')",
            lambda: f"assert {self.test(1)} or n < 14, 'too large'",
            lambda: f"b = fit(torch.stack([r * {self.number(0)} for r in xs if r[0] > -9]).sum(0))",
        )

    def block(self, depth, most=3):
        return [f"    {line}" for _ in range(self.random.randint(1, most)) for line in self.statement(depth)]

    def jump(self):
        returns = [lambda: f"return {self.tensor(0)}.clone(), n", lambda: "raise ValueError(f'stopped at {n}')"]
        choices = ["break", "continue"] * 5 * bool(self.loops) + returns[:1] * 2 + returns[1:]
        return [f"if {self.test(1)}:", f"    {self.pick(*choices)}"]

    def loop(self, depth):
        self.names += 1
        index, row, indices, rows = f"i{self.names}", f"r{self.names}", self.indices, self.rows
        count = self.pick(0, 3, 10, 12) if self.loops else self.pick(3, 10, 12, 17)
        head, has_row = self.pick(
            *[([f"for {index} in range({count}):"], False)] * 2,
            ([f"for {index} in reversed(range(1, {count}, 2)):"], False),
            ([f"for {index} in range({self.integer(1)} % 11):"], False),
            ([f"for {index}, {row} in enumerate(xs):"], True),
            ([f"for {index}, {row} in zip(range(2, 30), xs.flip(0)):"], True),
            ([f"{index} = 0", f"while {index} < {count} and {self.test(1)}:", f"    {index} += 1"], False),
            (
                [f"{index} = 0", "while True:", f"    {index} += 1", f"    if {index} > {count}:", "        break"],
                False,
            ),
        )
        self.indices, self.rows, self.loops = [*indices, index], rows + [row] * has_row, self.loops + 1
        body = self.block(depth - 1, 4)
        self.indices, self.rows, self.loops = indices, rows, self.loops - 1
        return head + body + (["else:", *self.block(0)] if self.random.random() < 0.15 else [])

    def statement(self, depth):
        roll = self.random.random()
        if depth == 0 or roll < 0.55:
            return [self.simple()]
        if roll < 0.65:
            return self.jump()
        if roll < 0.8 and self.loops < 2:
            return self.loop(depth)
        if roll > 0.97:
            return ["with torch.no_grad():", *self.block(depth - 1)]
        lines = [f"if {self.test()}:", *self.block(depth - 1)]
        if self.random.random() < 0.2:
            lines += [f"elif {self.test(1)}:", *self.block(depth - 1)]
        return lines + (["else:", *self.block(depth - 1)] if self.random.random() < 0.5 else [])

    def function(self):
        lines = [
            "b, n, m, g, flag, h, total, items = a * 2, 0, 3, -1.25, False, None, 0, []",
            "out, grown = torch.zeros_like(xs), a[:1].clone()",
            "def bump():",
            "    nonlocal m",
            "    m = (m + 5) % 9",
            *(self.statement(1) if self.random.random() < 0.3 else []),
            *self.loop(3),
            *(self.statement(2) if self.random.random() < 0.5 else []),
            "return a.clone(), b.clone(), n, m, f, g, flag, h, total, items, out, grown",
        ]
        return "def program(a, xs, f):\n" + "".join(f"    {line}\n" for line in lines)


def source_of(seed):
    return PRELUDE + "\n" + Writer(seed).function()


def plain(value):
    """Returns it as data that == compares, types included."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, list | tuple):
        return type(value).__name__, *map(plain, value)
    return type(value).__name__, value


def outcomes(seed, wrap):
    """Returns all that two calls of a fresh copy of the program give and leave."""
    names = {"__name__": "generated"}
    program = program_in(source_of(seed), f"<program {seed}>", names)
    function, generator, found = wrap(program), torch.Generator().manual_seed(seed), []
    for f in (0.75, -2.0):
        a, xs = (torch.randint(-16, 16, shape, generator=generator).double() / 4 for shape in ([3], [12, 3]))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                result = plain(function(a, xs, f))
            except (AssertionError, ValueError) as error:
                if isinstance(error, tx.Error):
                    raise
                # After an error, the writes and the state of a program that has printed are not Python's.
                return [*found, (type(error), error.args, printed.getvalue())]
        state = [*vars(names["box"]).values(), *names["table"].values(), names["log"], names["calls"]]
        found.append((result, plain([a, xs]), plain(state), printed.getvalue()))
    return found


def check(seed):
    """Returns "agreed", "interpreted" if it agreed with a fallback, or "refused". Fails on any difference."""
    expected, before = outcomes(seed, lambda function: function), tx.metrics.counter("fallbacks")
    try:
        with warnings.catch_warnings(action="ignore", category=tx.CaptureWarning):
            actual = outcomes(seed, tx.compile)
    except tx.Error as error:
        if "bug in torch_ext" in str(error):
            raise
        return f"refused: {error}"
    assert actual == expected, f"seed {seed}:\n{Writer(seed).function()}\n{actual}\n{expected}"
    has_raised = len(expected[-1]) == 3
    return "agreed" if has_raised or tx.metrics.counter("fallbacks") == before else "interpreted"
