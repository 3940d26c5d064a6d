"""Plain loops and branches give what Python gives, rolled."""

import collections
import dataclasses
import functools
import itertools
import math

import numpy as np
import pytest
import torch
from plain_oracle import assert_alike, assert_compiles
from torch import nn
from tqdm import tqdm, trange

import torch_ext as tx

PROGRAMS = []


def program(function):
    """Each takes a float64 matrix of 150 rows and 4 columns."""
    PROGRAMS.append(function)
    return function


@program
def the_readme(xs, steps=400, dt=0.01):
    x, t, path = xs[0], 0.0, []
    for i in range(steps):
        x = x + dt * (math.sin(t) - x**3)
        t += dt
        if i % 10 == 0:
            path.append(x)
        if x.abs().max() < 1e-6:
            break
    return torch.stack(path), t, i


@program
def int_then_float_then_tensor(xs):
    total = 0
    for i, x in enumerate(xs):
        total = total + (0.5 if i < 1 else x)
    return total


@program
def two_names(xs):
    old, new = xs[0].clone(), xs[1].clone()
    same = old
    for x in xs:
        new.copy_(0.5 * old + x)
        old, new = new, old
    same += 1
    return old + 0, new + 0


@program
def a_choice_before_the_loop(xs):
    a, b, total = xs[0] * 1, xs[1] * 1, 0
    for x in xs:
        a[x > 0] = 0.5
        total = total + b
        a, b = a * 0.9, b + 0.1 * a
        total = total + (a if x[0] > 0 else b)
    return total


@program
def negative_numbers(xs):
    found = []
    for i in range(-70, 70, 3):
        found.append((i // 4, i % -5, -i % 7, round(i / 2), int(i / 3), abs(i), isinstance(i, int), divmod(i, 6)))
        xs = xs + i // 9
    return found, xs


@program
def short_circuit(xs):
    i, column = 0, xs[:, 0].abs()
    while i < len(column) and column[i] >= 0:
        assert i < 1000 or column[i + 5000] > 0
        i += 1
    return i


@program
def exits_through_with_and_finally(xs):
    w, cleanups = xs[0].clone().requires_grad_(), 0
    for x in xs:
        try:
            with torch.no_grad():
                if x[0] > 1.5:
                    break
                if x[1] > 0:
                    continue
                w += x
        finally:
            cleanups += 1
    return (w * 2).requires_grad, w.detach() + 0, cleanups


@program
def levinson(xs):
    r = torch.stack([(xs[: 150 - k, 0] * xs[k:, 0]).sum() for k in range(24)])
    a, error = torch.zeros(23, dtype=xs.dtype), r[0]
    for k in range(23):
        reflection = (r[k + 1] - a[:k] @ r[1 : k + 1].flip(0)) / error
        a[:k] = a[:k] - reflection * a[:k].flip(0)
        a[k] = reflection
        error = error * (1 - reflection**2)
    return a, error


@program
def cholesky(xs):
    a = xs[:20] @ xs[:20].T + torch.eye(20)
    lower = torch.zeros_like(a)
    for i in range(20):
        for j in range(i + 1):
            rest = a[i, j] - lower[i, :j] @ lower[j, :j]
            lower[i, j] = math.sqrt(rest) if i == j else rest / lower[j, j]
    return lower


@program
def insertion_sort(xs):
    values, moves = xs[:, 0].clone(), 0
    for i in range(1, len(values)):
        key, j = values[i].item(), i - 1
        while j >= 0 and values[j] > key:
            values[j + 1] = values[j]
            j -= 1
            moves += 1
        values[j + 1] = key
    return values, moves


@program
def edit_distance_in_lists(xs):
    a, b = (xs[:30, 0] > 0).long(), (xs[:40, 1] > 0).long()
    previous = list(range(len(b) + 1))
    for i, p in enumerate(a, 1):
        row = [i]
        for j, q in enumerate(b, 1):
            row.append(min(previous[j] + 1, row[-1] + 1, previous[j - 1] + int(p != q)))
        previous = row
    return previous[-1]


@program
def k_means(xs):
    centres = xs[:3].clone()
    for iteration in range(200):
        labels = torch.cdist(xs, centres).argmin(1)
        moved = torch.stack([xs[labels == k].mean(0) for k in range(3)])
        if torch.allclose(moved, centres):
            return centres, labels, iteration
        centres = moved
    raise RuntimeError("no convergence")


@program
def early_stopping(xs):
    best, best_state, patience, history = float("inf"), None, 0, collections.defaultdict(list)
    for epoch, x in enumerate(xs):
        loss = x.square().sum().item() + 1 / (epoch + 1)
        history["loss"].append(loss)
        history["epoch"].append(epoch)
        if loss < best:
            best, best_state, patience = loss, {"x": x.clone(), "epoch": epoch}, 0
        elif (patience := patience + 1) > 30:
            break
    return best, best_state, dict(history), sum(history["loss"]) / len(history["loss"]), max(history["loss"])


@program
def delay_line(xs):
    line, out = collections.deque(maxlen=4), []
    for x in xs:
        line.append(x)
        out.append(sum(line) / len(line))
    return torch.stack(out, 1)


@program
def reads_its_own_list(xs):
    ys = [xs[0], xs[1]]
    for x in xs[2:]:
        ys.append(0.5 * ys[-1] - 0.2 * ys[-2] + x)
    returns = []
    for y in reversed(ys):
        returns.append(y + (0.9 * returns[-1] if returns else 0))
    return torch.vstack(ys), torch.cat(returns[::-1]), len(ys)


@program
def uneven_blocks(xs):
    signal = xs.flatten()[:-7]
    return torch.cat([signal[k : k + 16] - signal[k : k + 16].mean() for k in range(0, len(signal), 16)])


@program
def progress_bars(xs):
    total = 0
    for i, x in enumerate(tqdm(xs, desc="rows")):
        total = total + i * x
    bar = trange(200)
    for i in bar:
        total = total * 0.99
        if i % 50 == 0:
            bar.set_postfix(value=total[0].item())
    return total


@program
def counts_without_end(xs):
    x = xs[0].abs() + 9
    for n in itertools.count(1):
        x = x * 0.97
        if x.max() < 1:
            return n, x


@program
def numpy_numbers(xs):
    rates, x = np.linspace(0.1, 0.2, 150), xs[0]
    for i in range(150):
        x = x * rates[i] + np.cos(0.1 * i) + math.log(i + 1, 2) + math.atan2(i, 3) + math.floor(i / 7)
    return x


@program
def strings_as_state(xs):
    mode, level = "idle", xs[0, 0]
    for x in xs[:, 0]:
        if mode == "idle" and x > 0.5:
            mode = "rising"
        elif mode != "idle" and x < -0.5:
            mode = "falling" if mode == "rising" else "idle"
        level = level + {"idle": 0.0, "rising": 1.0, "falling": -0.5}[mode]
    return mode, level


@dataclasses.dataclass(frozen=True)
class Dual:
    value: torch.Tensor
    slope: torch.Tensor

    def __mul__(self, other):
        return Dual(self.value * other.value, self.value * other.slope + self.slope * other.value)

    @property
    def size(self):
        return self.value.abs().max() if self.value[0] > 0 else self.value.abs().min()


Particle = collections.namedtuple("Particle", "x v")


@program
def objects_made_at_each_step(xs):
    dual, particle, sizes = Dual(xs[0], xs[1]), Particle(xs[2], xs[3]), 0.0
    for x in xs:
        dual = dual * Dual(1 + 0.01 * x, x)
        particle = particle._replace(x=particle.x + 0.1 * particle.v)
        sizes += dual.size
    return dual.slope, particle, sizes


@program
def callbacks(xs):
    def scaled(factor, x):
        return x * factor if x.sum() > 0 else x

    half, x = functools.partial(scaled, 0.5), xs[0]
    for row in xs:
        x = functools.reduce(torch.add, map(half, (x, row)))
    return x, any(row[0] > 2 for row in xs), all(row.norm() > 0 for row in xs), min(row[1] for row in xs) + 0


@program
def binary_search(xs):
    edges, counts = xs[:, 0].sort().values, [0] * 151
    for x in xs[:, 1]:
        low, high = 0, len(edges)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if edges[middle] < x else (low, middle)
        counts[low] += 1
    return counts


@program
def a_stack(xs):
    hull = []
    for i in range(len(xs)):
        while hull and xs[hull[-1], 0] < xs[i, 0]:
            hull.pop()
        hull.append(i)
    return hull


@program
def masked_rows(xs):
    x, active = xs.clone(), torch.ones(150, dtype=torch.bool)
    while active.any():
        x[active] = x[active] * 0.8 + 0.01
        x[x < 0] *= 0.5
        active &= x.abs().max(1).values > 0.1
    return x


@pytest.mark.parametrize("function", PROGRAMS)
def test_program(function):
    assert_compiles(function, torch.randn(150, 4, dtype=torch.float64), tolerance=1e-9)


@pytest.mark.parametrize(
    "function", [the_readme, int_then_float_then_tensor, delay_line, reads_its_own_list, uneven_blocks, callbacks]
)
def test_gradient(function):
    def gradient(run):
        result = run(xs)
        return torch.autograd.grad((result[0] if isinstance(result, tuple) else result).sin().sum(), xs)

    xs = torch.randn(150, 4, dtype=torch.float64, requires_grad=True)
    assert_alike(gradient(tx.compile(function, strict=True)), gradient(function), 1e-9)


def test_training_with_a_schedule_and_clipping():
    def train(xs):
        torch.manual_seed(0)
        model = nn.Linear(3, 1).double()
        with torch.no_grad():
            model.weight.fill_(0.1)
            model.bias.zero_()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
        losses = []
        for _ in range(12):
            for batch in range(0, 150, 30):
                rows = xs[batch : batch + 30]
                loss = (model(rows[:, :3])[:, 0] - rows[:, 3]).square().mean()
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
            losses.append(loss.item())
        return losses, model.weight.detach(), schedule.get_last_lr(), optimizer.state[model.weight]["exp_avg"]

    assert_compiles(train, torch.randn(150, 4, dtype=torch.float64), tolerance=1e-6)


def test_a_list_grows_past_what_was_reserved(capsys):
    def count_down(x):
        seen = []
        while x > 0:
            seen.append(x)
            if x == 90_000:
                print("once")
            x = x - 1
        return torch.stack(seen)

    assert torch.equal(tx.compile(count_down)(torch.tensor(100_000)), torch.arange(100_000, 0, -1))
    assert capsys.readouterr().out == "once\n"


def test_a_name_that_no_step_has_set():
    def last(xs, count):
        for i in range(count):
            x = xs[i]
        return x * i

    compiled, xs = tx.compile(last), torch.arange(9.0)
    assert compiled(xs, torch.tensor(4)) == 9
    with pytest.raises(UnboundLocalError):
        compiled(xs, torch.tensor(0))


def test_an_int_beyond_64_bits():
    def function(x):
        code = 1
        for i in range(40):
            code, x = code * 31 + i, x + 1
        return x * (code % 1000), code

    compiled = tx.compile(function, strict=True)
    for _ in range(3):
        assert_alike(compiled(torch.ones(2)), function(torch.ones(2)))


def test_a_loop_whose_result_is_a_shape_is_unrolled():
    def function(x):
        count = 0
        for i in range(30):
            count, x = count + i % 2, x * 1.01
        return x.repeat(count)

    assert_alike(tx.compile(function, strict=True)(torch.ones(2)), function(torch.ones(2)))
    ((_, line, is_rolled, reason),) = tx.explain(function, torch.ones(2)).loops
    assert (line, is_rolled) == (function.__code__.co_firstlineno + 2, False)
    assert "later code needs" in reason


def test_a_long_unrolled_loop_warns():
    def function(x):
        table = {}
        for i in range(101):
            table[i] = x = x + 1
        return table[7]

    with pytest.warns(tx.CaptureWarning, match=r"unrolled for 101 steps") as caught:
        assert tx.compile(function)(torch.zeros(())) == 8
    assert (caught[0].filename, caught[0].lineno) == (__file__, function.__code__.co_firstlineno + 2)
    with pytest.raises(tx.Error, match="unrolled"):
        tx.compile(strict=True)(function)(torch.zeros(()))


def test_explain_lists_loops_and_fallbacks_and_changes_nothing():
    def function(x, log):
        for _ in range(50):
            x += torch.special.airy_ai(x)
            log.append(x.sum())

    x, log = torch.full([2], 2.0), []
    text = str(tx.explain(function, x, log))
    assert f"{__file__}:{function.__code__.co_firstlineno + 1}: rolled" in text
    assert "airy_ai" in text.partition("Fallbacks")[2]
    assert (x.tolist(), log) == ([2, 2], [])


def test_a_function_whose_code_was_renamed_is_converted():
    def halve(x):
        while x.max() > 1:
            x = x / 2
        return x

    halve.__code__ = halve.__code__.replace(co_name="another")
    assert tx.compile(halve, strict=True)(torch.tensor([8.0])).item() == 1
