"""Random functions whose results overlap by a choice, a count of steps or an index, and have several histories."""

import random

import torch
from oracle import assert_same

import torch_ext as tx
from fuzzing.generated import program_in


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Uncopied:
    """Python's own loop. Each `init` here is new, so no result can be an input."""

    @staticmethod
    def cond(pred, on_true, on_false):
        return on_true() if pred else on_false()

    @staticmethod
    def fori_loop(lower, upper, body, carry):
        for i in range(lower, upper):
            carry = body(i, carry)
        return carry


SQUARES = ["{}", "{}", "{}", "{}.t()", "({} + 1)"]
HISTORIES = ["{}.detach()", "Reversed.apply({})"]
PARTS = ["{}", "{}", "{}[1]", "{}[:, 1]", "{}[1:]", "{}[:2]", "{}[:, 1:]", "{}.diagonal()", "{}[k]", "{}.t()"]


def source_of(seed):
    rng = random.Random(seed)
    names, lines = ["a", "b"], ["a, b = w * 2, w * w"]

    def square(name=None):
        forms = SQUARES + HISTORIES * (seed % 3 == 0)
        return rng.choice(forms).format(name or rng.choice(names))

    for n in range(rng.randint(1, 3)):
        x, y, flag, kind = f"x{n}", f"y{n}", f"flags[{n}]", rng.randrange(5)
        if kind == 0:
            lines += [f"{x} = {square()} if {flag} else {square()}", f"{y} = {square()}"]
        elif kind == 1:
            lines += [f"{x}, {y} = cf.cond({flag}, lambda: ({square()}, {square()}), lambda: ({square()}, {square()}))"]
        elif kind == 2:
            lines += [f"{x} = {y} = {rng.choice(names)}", f"for _ in range(2 * {flag}.long()):"]
            # A view of a carry is documented to come back as a copy.
            lines += [f"    {y} = {square(x)}".replace(".t()", ""), f"    {x} = {square()}"]
        else:
            windows = [f"z[{rng.randrange(3)} :][:3]" for _ in range(2)]
            made = f"({square(windows[0])}, {square(windows[1])})"
            lines += [f"def make{n}(*_):", f"    z = torch.cat([{rng.choice(names)}, w]) * 3", f"    return {made}"]
            if kind == 3:
                lines += [f"{x}, {y} = cf.cond({flag}, make{n}, lambda: (w + 5, w + 6))"]
            else:
                lines += [f"{x}, {y} = cf.fori_loop(0, {flag}.long(), make{n}, (w + 5, w + 6))"]
        names += [x, y]
    results = [rng.choice(PARTS).format(name) for name in (*names[-2:], *rng.choices(names, k=2))]
    return "\n    ".join(["def program(cf, w, flags, k):", *lines, f"return {', '.join(results)}"])


def outcome(function, flags, requires_grad, device="cpu"):
    """Returns the results, their gradient, and the results after a write to each."""
    w = torch.arange(9.0).view(3, 3).to(device).requires_grad_(requires_grad)
    results = function(w, flags.to(device), flags.sum().clamp(max=2).to(device))
    seen = [[x.detach().clone() for x in results]]
    total = sum((k + 1) * x.sum() for k, x in enumerate(results)) + w.sum()
    seen += torch.autograd.grad(total, w) if requires_grad else []
    for k, x in enumerate(results):
        x.detach().add_(10**k)
    return torch.utils._pytree.tree_map(torch.Tensor.cpu, [*seen, [x.detach() for x in results]])


def check(seed):
    program = program_in(source_of(seed), f"<shared results {seed}>", {"torch": torch, "Reversed": Reversed})
    requires_grad, rng = seed % 2 == 0, random.Random(seed)
    ways = {
        "compiled": tx.compile(lambda *given: program(tx, *given)),
        "direct": lambda *given: program(tx, *given),
        "eager": tx.options(eager=True)(lambda *given: program(tx, *given)),
    }
    for _ in range(3):
        flags = torch.tensor([rng.random() < 0.7 for _ in range(3)])
        expected = outcome(lambda *given: program(Uncopied, *given), flags, requires_grad)
        for name, way in [*ways.items(), ("device", ways["direct"])]:
            try:
                actual = outcome(way, flags, requires_grad, tx.device() if name == "device" else "cpu")
                assert_same(actual, expected, tolerance=1e-6)
            except Exception as error:
                error.add_note(f"{name} with {flags.tolist()}")
                raise
    return "agreed"
