"""Random nests of loops over elements and slices, and loops over a batch, to try the passes that reorder steps.

Values are small integers in float64, so that every order of a sum gives the same bits.
"""

import random
import warnings

import torch

import torch_ext as tx
from fuzzing.generated import program_in
from torch_ext._base.options import overridden

_BATCHED = [
    "x = (x + y * w[:, None]) % 7", "y = torch.where(x > 2, y, x.flip(-1)) + 1", "s = (s + x.sum(-1)) % 11",
    "x = torch.stack([x[:, 1], s, y[:, 0] - x[:, 2]], -1) % 5", "out[t] = s + x[:, 0]", "s = (s + rows[t]) % 9",
    "y = (y @ m) % 7", "x = (x + t) % 6", "s = (s + w[x[:, 0].long()]) % 8", "y = y.cumsum(-1) % 4",
    "s = (s + s.roll(1)) % 7", "x = (x + x.amax(0)) % 5", "s = (s + out[t - 1]) % 5", "s = s + torch.arange(len(s))",
    "x[:, 1] = s % 3", "s = s + 1 if t % 3 else s * 2 % 7", "y = y.clone(); y[1:-1] = (y[:-2] + y[2:]) % 5",
]  # fmt: skip


class _NestWriter:
    def __init__(self, rng):
        self.rng, self.lines = rng, []

    def index(self, names):
        rng, name = self.rng, self.rng.choice([*names, *names[-2:]])
        forms = [name] * 12 + [f"{name} - 1", f"{name} + 1"] * 2
        return rng.choice([*forms, f"{name} - 2", f"n - 1 - {name}", "1", f"p[{name}]", f"{name} // 2", f"{name} - 3"])

    def element(self, names, tensors="aabbcuv"):
        tensor = self.rng.choice(tensors)
        if tensor in "uv":
            return f"{tensor}[{self.index(names)}]"
        usual = len(names) > 1 and self.rng.random() < 0.6
        first, second = (names[-2:-1], names[-1:])[:: self.rng.choice([1, 1, 1, -1])] if usual else (names, names)
        return f"{tensor}[{self.index(first)}, {self.index(second)}]"

    def value(self, names, scalars):
        rng = self.rng
        i, j = rng.choice(names), rng.choice(names)
        terms = [rng.choice([self.element(names)] * 4 + [*scalars, i]) for _ in range(rng.randint(0, 2))]
        special = [f"c[{i}, :{j}] @ a[:{j}, {i}]", f"b[:, {i}].sum()", f"max({self.element(names)}, u[{j}])"]
        terms.append(rng.choice([self.element(names)] * 9 + special))
        return f"({' + '.join(terms)}) % 13"

    def statement(self, names, scalars, depth):
        rng, kind, i = self.rng, self.rng.random(), names[-1]
        if kind < 0.12:
            tests = [f"{self.element(names)} > 5", f"{i} > 3", f"{i} != {names[0]}", f"{i} % 2 == 0"]
            self.add(depth, f"if {rng.choice(tests)}:")
            self.add(depth + 1, f"{self.element(names, 'aabu')} = {self.value(names, scalars)}")
        elif kind < 0.17:
            self.add(depth, f"rest = {self.element(names)}")
            self.add(depth, "while rest > 2:")
            self.add(depth + 1, "rest = rest - 3")
            self.add(depth, f"{self.element(names, 'abu')} = rest * 1")
        elif kind < 0.25:
            part = rng.choice([f"a[{i}]", f"b[:, {i}]"])
            self.add(depth, f"{part} = ({part} + c[{self.index(names)}]) % 13")
        elif kind < 0.4 and scalars:
            self.add(depth, f"{scalars[-1]} = {scalars[-1]} + {self.value(names, [])}")
        elif kind < 0.6:
            self.add(depth, f"{self.element(names, 'aabu')} += {self.value(names, scalars).replace('a[', 'c[')}")
        else:
            self.add(depth, f"{self.element(names, 'aabu')} = {self.value(names, scalars)}")

    def add(self, depth, line):
        self.lines.append("    " * depth + line)

    def loop(self, names, scalars, depth, deepest):
        rng, name = self.rng, "ijk"[len(names)]
        ranges = ["n - 1", "1, n - 1", "1, n - 1", "3, n - 1", "n - 2, 0, -1", "1, n - 1, 2"]
        ranges += [x.format(rng.choice(names)) for x in ("{}", "{} + 1, n - 1", "p[{}]")] if names else []
        self.add(depth, f"for {name} in range({rng.choice(ranges)}):")
        names = [*names, name]
        if len(names) == deepest:
            for _ in range(rng.choice([1, 1, 2])):
                self.statement(names, scalars, depth + 1)
            return
        total = [f"total{depth}"] * (rng.random() < 0.4)
        if total:
            self.add(depth + 1, f"{total[0]} = {self.element(names)} * 1")
        elif rng.random() < 0.2:
            self.statement(names, scalars, depth + 1)
        self.loop(names, scalars + total, depth + 1, deepest)
        if total:
            self.add(depth + 1, f"{self.element(names, 'abu')} = {total[0]} % 13")


def _nest(rng, generator):
    deepest = rng.choice([1, 2, 2, 2, 3])
    size = rng.choice({1: [17, 300], 2: [12, 21, 43], 3: [12, 14]}[deepest])
    writer = _NestWriter(rng)
    writer.loop([], [], 1, deepest)
    lines = ["def program(a, b, c, u, v, p):", "    n = len(u)", *writer.lines]
    shapes = [(size, size)] * 3 + [(size,)] * 2
    tensors = [torch.randint(13, shape, generator=generator).double() for shape in shapes]
    return lines, [*tensors, torch.randint(size - 1, (size,), generator=generator)]


def _batch(rng, generator):
    count, steps = rng.choice([32, 45, 200]), rng.choice([9, 20])
    body = rng.sample(_BATCHED, rng.randint(1, 4))
    ends = {
        "while (is_on := s < 30).any():": ["s = torch.where(is_on, s + w + 1, s)", "t += 1", "y = y + is_on[:, None]"],
        "while not (s > 20).all():": [rng.choice(["s = torch.where(s > 20, s, s + 2)", "s = s + w + 1"])],
        f"for t in range({steps}):  # with a break": [
            "s = torch.where(is_on, s + w, s)",
            rng.choice(["is_on = is_on & (s < 15)", "is_on = s < 15", "is_on = s < 3 * t"]),
            "if not is_on.any(): break",
        ],
    }
    heading = rng.choice([f"for t in range({steps}):"] * 6 + list(ends))
    lines = ["def program(x, y, s, w, m, rows, out):", "    t, is_on = 0, s < 5", f"    {heading}"]
    lines += [f"        {line}" for line in ends.get(heading, body)] + ["    return x * 1, y * 1, s * 1, t"]
    shapes = [(count, 3), (count, 3), (count,), (count,), (3, 3), (steps, count), (steps, count)]
    return lines, [torch.randint(7, shape, generator=generator).double() for shape in shapes]


def nest_of(seed):
    rng = random.Random(seed)
    lines, arguments = (_batch if seed % 4 == 0 else _nest)(rng, torch.Generator().manual_seed(seed))
    return "\n".join(lines) + "\n", arguments


def function_of(source, seed):
    return program_in(source, f"<nest {seed}>", {"torch": torch})


def is_exact(tensors):
    """Sums that grow beyond 2**53 round, and then depend on their order."""
    return max(float(x.abs().max()) for x in tensors) <= 2**40


def check(seed):
    """Raises if the compiled nest leaves other values than Python does."""
    source, arguments = nest_of(seed)
    program = function_of(source, seed)
    ours, theirs = ([x.clone() for x in arguments] for _ in range(2))
    expected = program(*theirs)
    if not is_exact(theirs):
        return "skipped"
    with warnings.catch_warnings(action="ignore"), overridden(checks_memory=seed % 7 == 0):
        actual = tx.compile(program)(*ours)
    torch.testing.assert_close((actual, ours), (expected, theirs), rtol=0, atol=0)
    return "agreed"
