"""Random programs about what is easy to lose: absent gradients, shared results, scalars and the random state.

Each is Python source in float64 that defines `program(cf, x, y, unused, scale)`. Draws match eager's in distribution
only, so a program uses just the difference of two draws that must be equal, or draws from the global `generator`.
"""

import random

import torch
import torch.nn.functional as F

# Roots and logarithms meet zeros on purpose: their gradients are infinite, so a zero sent through one gives NaN.
_VALUES = [
    "{a} * {b}", "{a} + {b}", "{a}.sin()", "({a} - {b}).tanh()", "({a} * 0).sqrt()", "({a} - {a}).log()", "{a}.flip(0)",
    "{a} * {s}", "torch.add({a}, {b}, alpha={s})", "torch.lerp({a}, {b}, {s} / 4)", "{a}.clamp(max={s})",
    "{a}.detach()", "torch.xlogy({s}, {a}.abs() + 1)", "{a} + {b}[{i} % 3]", "{a} * {b}[: {i}].sum()",
    "{a}.masked_fill({b} > 0.3, {s})", "torch.full_like({a}, {s})", "F.softplus({a}) / ({s} + 5)",
    "{a} + repeated_draw({a}, {k})", "{a} + forked_draw({a})", "{a} + seeded_draw({a}, {k})",
    "{a} + torch.rand(3, generator=generator, dtype=torch.float64)",
]  # fmt: skip


def repeated_draw(like, kind):
    state = torch.get_rng_state()
    state = state.clone() if kind == 2 else state
    first = torch.rand_like(like)
    torch.set_rng_state(state)
    return first - torch.rand_like(like)


def forked_draw(like):
    with torch.random.fork_rng(devices=[]):
        first = torch.randn_like(like)
    return first - torch.randn_like(like)


def seeded_draw(like, seed):
    torch.manual_seed(seed)
    first = torch.rand_like(like)
    torch.manual_seed(seed)
    return first - torch.rand_like(like)


NAMES = {"torch": torch, "F": F, **{f.__name__: f for f in (repeated_draw, forked_draw, seeded_draw)}}


class _Writer:
    def __init__(self, rng):
        self.rng, self.lines, self.count = rng, [], 0

    def fresh(self, prefix="v"):
        self.count += 1
        return f"{prefix}{self.count}"

    def add(self, depth, line):
        self.lines.append("    " * depth + line)

    def block(self, pool, indices, depth):
        rng = self.rng
        for _ in range(rng.randint(1, 4)):
            if depth < 3 and rng.random() < 0.25:
                self.control(pool, indices, depth)
                continue
            fields = {"a": rng.choice(pool), "b": rng.choice(pool), "i": rng.choice(indices), "k": rng.randrange(3)}
            value = rng.choice(_VALUES).format(
                **fields, s=rng.choice(["scale", "scale", "0.5", f"({fields['i']} * 0.5)"])
            )
            pool.append(self.fresh())
            self.add(depth, f"{pool[-1]} = {value}")

    def function(self, heading, pool, indices, depth):
        carry = [self.fresh(), self.fresh()]
        self.add(depth, heading)
        self.add(depth + 1, f"{carry[0]}, {carry[1]} = carry")
        inner = [*pool, *carry]
        self.block(inner, indices, depth + 1)
        self.add(depth + 1, f"return {self.rng.choice(inner[-4:])}, {self.rng.choice(inner[-4:])}")

    def control(self, pool, indices, depth):
        rng, name, index = self.rng, self.fresh("body"), self.fresh("i")
        init, results = f"({rng.choice(pool)}, {rng.choice(pool)})", [self.fresh(), self.fresh()]
        if rng.random() < 0.5:
            for side in "ab":
                self.function(f"def {name}{side}(carry):", pool, indices, depth)
            test = rng.choice(["x[0] > 0", "y[1] > 0", f"{rng.choice(indices)} % 2 == 0"])
            call = f"cf.cond({test}, {name}a, {name}b, {init})"
        else:
            self.function(f"def {name}({index}, carry):", pool, [*indices, index], depth)
            call = f"cf.fori_loop(0, {rng.choice(['0', '1', '3', '(x > 0).sum()'])}, {name}, {init})"
        self.add(depth, f"{results[0]}, {results[1]} = {call}")
        pool += results


def meaning_program(seed):
    """Returns the source and the arguments. The program gives two tensors, which may be one."""
    rng = random.Random(seed)
    writer, pool = _Writer(rng), ["x", "y"]
    writer.block(pool, ["1"], 1)
    writer.control(pool, ["2"], 1)
    first = f"{pool[-1]} * 1"
    second = rng.choice(["result", "result[1:]", "result.detach()", f"{pool[-2]} * 1", f"{rng.choice(pool)} * 1"])
    lines = [
        "def program(cf, x, y, unused, scale):",
        *writer.lines,
        f"    result = {first}",
        f"    return result, {second}",
    ]
    generator = torch.Generator().manual_seed(seed)
    tensors = [torch.randn(3, dtype=torch.float64, generator=generator) for _ in range(3)]
    return "\n".join(lines), [*tensors, rng.choice([0.0, 1.0, 1.5])]
