"""Random loop bodies. Building one draws from a seeded generator, so it runs the same steps every time."""

import random

import torch

SIZES = (1, 2, 3, 5, 8, 16, 17, 33, 70)

UNARY = [
    torch.tanh, torch.sin, torch.sigmoid, torch.neg, torch.abs, torch.relu, torch.erf, torch.clone,
    lambda x: x * 0.5, lambda x: x + 1, lambda x: 0 - x, lambda x: x * 1, lambda x: x.clamp(-0.5, 0.7),
    lambda x: x.flip(0), lambda x: x.roll(2, -1),
    lambda x: x.roll((1, -1), (0, 1)) - x, lambda x: x.softmax(0), lambda x: x.cumsum(-1) / x.shape[-1],
    lambda x: x - x.mean(0), lambda x: x - x.amax(-1, keepdim=True), lambda x: x.logsumexp(0).expand_as(x) * 0.1,
    lambda x: x.mT.contiguous().mT, lambda x: x.mT.reshape(x.shape), lambda x: x.tril(),
    lambda x: x.float().double() * 0,
    lambda x: torch.nn.functional.pad(x, (1, 0, 0, 2))[2:, :-1], lambda x: torch.cat([x[1:], x[:1]]),
    lambda x: x[:1].expand_as(x) + 0, lambda x: x[torch.arange(len(x), device=x.device) // 2],
    lambda x: torch.stack([x, -x], -1).amax(-1), lambda x: x.view_as(x),
]  # fmt: skip
BINARY = [
    torch.add, torch.sub, torch.maximum, lambda a, b: a * b.tanh(), lambda a, b: a / (1 + b * b),
    lambda a, b: (a @ b.mT).tanh() @ a / a.shape[0], lambda a, b: a * b[0].cos(), lambda a, b: a + b[:, -1:],
    lambda a, b: a + (a.mT @ b[:, 0]).tanh(), lambda a, b: torch.lerp(a, b, 0.3), lambda a, b: a + b.sum().sin(),
]  # fmt: skip
WITH_INDEX = [
    lambda x, i: x + i,
    lambda x, i: x * (i % 3 - 1),
    lambda x, i: x - x[i % len(x)],
    lambda x, i: x + x[:, -1 - i % x.shape[1], None],
    lambda x, i: torch.where(torch.arange(x.shape[1], device=x.device) <= i, x, -1.0),
    lambda x, i: x + x[:i].sum(0).sin(),
    lambda x, i: x * x[:, i % x.shape[1] :].softmax(1).square().sum(1, keepdim=True),
    lambda x, i: x + (x[i:].mT @ x[i:, 0]).tanh(),
    lambda x, i: x - (x[:, : 7 * i] @ x[0, : 7 * i]).cos()[:, None],
    lambda x, i: torch.cat([x[:, i:], x[:, :i].sigmoid()], 1),
    lambda x, i: x + x[i - 2 : i + 1, 1 : 9 * i : 2].tanh().cumsum(1).sum().sin(),
]
WRITES = [
    lambda x, y, i: x.add_(y.tanh()),
    lambda x, y, i: x.__setitem__(i % len(x), y[0] * 0.5),
    lambda x, y, i: x[:, ::2].mul_(-0.5),
    lambda x, y, i: x.mT[i % x.shape[1]].sub_(y[:, 0].sin()),
    lambda x, y, i: x.__setitem__((0, -1), i),
    lambda x, y, i: x[len(x) // 2 :].copy_(y[len(x) // 2 :].flip(1)),
    lambda x, y, i: x.diagonal().zero_(),
    lambda x, y, i: x[i:, : 5 * i].add_(y[i:, : 5 * i].sin()),
    lambda x, y, i: x.__setitem__((slice(i, i + 2), slice(-i, None, 2)), y[0, -i::2].cos()),
    lambda x, y, i: x[i % len(x), i:].mul_(0.5),
]


def _random_block(rng, depth):
    """A function (cf, i, carry, outer) -> carry. It may write to `outer[0]` and to what it makes."""
    steps = []
    for _ in range(rng.randint(1, 7)):
        a, b, kind = rng.randrange(99), rng.randrange(99), rng.random()
        if kind < 0.14 and depth < 2:
            steps.append(
                (
                    "control",
                    rng.choice(["loop", "cond", "scan"]),
                    a,
                    b,
                    [_random_block(rng, depth + 1) for _ in range(2)],
                )
            )
        else:
            name, table = (
                ("unary", UNARY)
                if kind < 0.45
                else ("binary", BINARY)
                if kind < 0.7
                else ("index", WITH_INDEX)
                if kind < 0.8
                else ("write", WRITES)
            )
            steps.append((name, rng.choice(table), a, b, rng.random() < 0.5))
    picks = [rng.randrange(99) for _ in range(3)]

    def block(cf, i, carry, outer):
        pool = [*carry, outer[1], outer[0] * 0.5]
        for name, op, a, b, extra in steps:
            x, y = pool[-1 - a % len(pool)], pool[b % len(pool)]
            if name == "control":
                pool += _control(cf, op, i, a % 4, (x, y, x), outer, extra)
            elif name == "write":
                target = outer[0] if extra else x.clone()
                op(target, y, i)
                pool.append(target.sin() if extra else target)
            else:
                pool.append(op(x) if name == "unary" else op(x, y if name == "binary" else i))
        return tuple(pool[-1 - pick % len(pool)] for pick in picks)

    return block


def _control(cf, kind, i, count, carry, outer, blocks):
    if kind == "loop":
        return cf.fori_loop(0, count + i % 2 if count else 0, lambda j, c: blocks[0](cf, j, c, outer), carry)
    if kind == "cond":
        return cf.cond(
            (i + count) % 3 == 0, lambda c: blocks[0](cf, i, c, outer), lambda c: blocks[1](cf, i, c, outer), carry
        )
    final, rows = cf.scan(
        lambda c, row: (blocks[0](cf, i, c, outer), c[0][0] + row), carry, outer[1][:2], reverse=count > 1
    )
    return (*final[:2], final[2] + rows[0])


def random_program(seed):
    """A program for the `agrees` fixture, and its arguments. float64 keeps rounding far below any real fault."""
    rng = random.Random(seed)
    block, steps = _random_block(rng, 0), rng.choice([0, 1, 2, 3, 3, 4])
    shape, generator = (rng.choice(SIZES), rng.choice(SIZES)), torch.Generator().manual_seed(seed)
    tensors = [torch.randn(shape, dtype=torch.float64, generator=generator) for _ in range(5)]
    tensors = [x.T.contiguous().T if rng.random() < 0.25 else x for x in tensors]

    def program(cf, a, b, c, written, read):
        return cf.fori_loop(0, steps, lambda i, carry: block(cf, i, carry, (written, read)), (a, b, c))

    return program, tensors
