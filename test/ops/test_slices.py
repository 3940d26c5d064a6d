"""Slices whose bounds depend on the loop."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from oracle import Python, assert_agrees, assert_same
from torch.utils._pytree import tree_leaves
from ways import directly, on_xla

import torch_ext as tx

N = 37


def causal_attention(tx, queries, keys, values):
    out = torch.zeros_like(queries)

    def step(i, _):
        out[i] = torch.softmax(keys[: i + 1] @ queries[i] / math.sqrt(keys.shape[1]), 0) @ values[: i + 1]

    tx.fori_loop(0, len(queries), step, None)
    return out


def forward_substitution(tx, lower, b):
    def step(i, x):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
        return x

    return tx.fori_loop(0, len(b), step, torch.zeros_like(b))


def back_substitution(tx, upper, b):
    def step(k, x):
        i = len(b) - 1 - k
        x[i] = (b[i] - torch.dot(upper[i, i + 1 :], x[i + 1 :])) / upper[i, i]
        return x

    return tx.fori_loop(0, len(b), step, torch.zeros_like(b))


def cholesky(tx, a):
    def step(j, lower):
        lower[j, j] = (a[j, j] - (lower[j, :j] ** 2).sum()).sqrt()
        lower[j + 1 :, j] = (a[j + 1 :, j] - lower[j + 1 :, :j] @ lower[j, :j]) / lower[j, j]
        return lower

    return tx.fori_loop(0, len(a), step, torch.zeros_like(a))


def elimination(tx, a):
    def step(k, a):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= torch.outer(a[k + 1 :, k], a[k, k + 1 :])
        return a

    return tx.fori_loop(0, len(a), step, a.clone())


def decoding(tx, tokens, cache):
    def step(carry):
        position, token = carry
        cache[0, :, :, position : position + 1] = token
        seen = cache[0, :, :, : position + 1]
        return position + 1, F.scaled_dot_product_attention(token, seen, seen).tanh() + tokens[position]

    start = torch.zeros((), dtype=torch.int64, device=tokens.device)
    return tx.while_loop(lambda carry: carry[0] < len(tokens), step, (start, tokens[0]))


def positive_definite(n):
    a = torch.randn(n, n, dtype=torch.float64)
    return a @ a.T + n * torch.eye(n)


ALGORITHMS = {
    causal_attention: lambda n: torch.randn(3, n, 20).unbind(),
    forward_substitution: lambda n: (positive_definite(n).tril(), torch.randn(n, dtype=torch.float64)),
    back_substitution: lambda n: (positive_definite(n).triu(), torch.randn(n, dtype=torch.float64)),
    cholesky: lambda n: (positive_definite(n),),
    elimination: lambda n: (positive_definite(n),),
    decoding: lambda n: (torch.randn(n, 2, 3, 1, 8), torch.zeros(2, 2, 3, n, 8)),
}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_algorithms_match_the_python_loop(agrees, algorithm):
    agrees(algorithm, *(x.clone() for x in ALGORITHMS[algorithm](N)))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("n", [1, 2, 300])
def test_algorithms_at_other_sizes(algorithm, n):
    assert_agrees(directly, algorithm, *(x.clone() for x in ALGORITHMS[algorithm](n)))


@pytest.mark.parametrize("way", [directly, on_xla])
@pytest.mark.parametrize("algorithm", [causal_attention, forward_substitution, cholesky])
def test_one_compile(way, algorithm):
    for _ in range(2):
        assert_agrees(way, algorithm, *(x.clone() for x in ALGORITHMS[algorithm](9)))
    assert tx.metrics.counter("compiles") == 1


def collected(function, first, last):
    """The program that stacks `function(i, *tensors)`."""

    def program(tx, *tensors):
        return tx.scan(lambda i, _: (i + 1, function(i, *tensors)), first, torch.zeros(last - first))[1]

    return program


def weighted(y):
    """A fixed-size result in which each element of `y` counts, at its own place."""
    flat = y.reshape(-1)
    return (flat * torch.arange(flat.shape[0]).to(y.dtype).add(1).sqrt()).sum()


# Each takes i, a vector and a square matrix. Some slices are empty at first.
READS = {
    "sum": lambda i, x, m: x[:i].sum() + x[i:].sum(dtype=torch.float64),
    "prod": lambda i, x, m: x[:i].tanh().add(1).prod(),
    "mean": lambda i, x, m: m[:i, i:].mean(),
    "mean of rows": lambda i, x, m: m[:i].mean(0, keepdim=True),
    "var": lambda i, x, m: torch.stack([x[: i + 2].var(), m[: i + 1].std(), m[:, : i + 1].var(1, correction=0)[3]]),
    "extremes": lambda i, x, m: (x[: i + 1].max(), (-x[: i + 1].abs()).amax(), m[: i + 1].min(0), m[i:].amin()),
    "aminmax": lambda i, x, m: m[i:].aminmax(),
    "argmax": lambda i, x, m: (x[i:].argmax(), m[: i + 1, : i + 1].argmin(), m[:, i:].argmax(1)),
    "any and all": lambda i, x, m: ((x[:i] > 1).any(), (x[i:] > -1).all(), (m[:i] > 2).any(0)),
    "counts": lambda i, x, m: (x[:i] > 0).sum(),
    "norms": lambda i, x, m: (x[:i].norm(), x[i:].norm(1), m[:i].norm(3, dim=0), x[i:].norm(math.inf)),
    "logsumexp": lambda i, x, m: m[:, :i].logsumexp(1),
    "softmax": lambda i, x, m: weighted(m[i:, :i].softmax(1)) + weighted(x[:i].log_softmax(0)),
    "normalize": lambda i, x, m: weighted(F.normalize(m[:i, i:], dim=1)),
    "cumsum": lambda i, x, m: weighted(m[i:, :3].cumsum(0)),
    "elementwise": lambda i, x, m: weighted(torch.where(x[:i] > 0, F.gelu(x[:i]), m[0, :i].exp()).clamp(max=2) / 3),
    "broadcast": lambda i, x, m: weighted(x[:i, None] * m[0, i:] + x[i : i + 1]),
    "log of negative padding": lambda i, x, m: (x.sort(descending=True)[0][: i // 4].log()).sum(),
    "integer division": lambda i, x, m: (100 // (N - 1 - torch.arange(N))[:i]).sum(),
    "matrix product": lambda i, x, m: weighted(m[i:, :i] @ m[:i, : i + 2]),
    "product of fixed size": lambda i, x, m: m[:5, :i] @ m[:i, 3:9] + m[i:, :5].T @ m[i:, :6],
    "addmm": lambda i, x, m: weighted(torch.addmm(x[i:], m[:i], m[:, i:], beta=2)),
    "linear": lambda i, x, m: weighted(F.linear(m[:, :36].view(N, 4, 9).transpose(0, 1)[:, :i], m[:5, :9], x[:5])),
    "einsum": lambda i, x, m: weighted(torch.einsum("bsd,de->bse", m[:36].view(6, 6, N)[:, : i % 7], m[:, :2])),
    "infinite padding": lambda i, x, m: x[:i] @ torch.where(torch.arange(N) < i, x, math.inf)[:i],
    "attention": lambda i, x, m: F.scaled_dot_product_attention(m[None, :2], m[None, :i], m[None, :i, :5]),
    "causal attention": lambda i, x, m: weighted(F.scaled_dot_product_attention(*[m[:i]] * 3, is_causal=True)),
    "layer norm": lambda i, x, m: weighted(F.layer_norm(m[:i], (N,), x, x) + F.rms_norm(m[:i], (N,))),
    "views": lambda i, x, m: weighted(m[:i].T[2:9, None].squeeze(1).permute(1, 0)[:, ::2]),
    "slice of a slice": lambda i, x, m: weighted(x[i:][1:-1][::2]) + weighted(x[:i][-3:]) + weighted(x[i:][:i]),
    "element of a slice": lambda i, x, m: x[: i + 1][-1] + m[i:][0, 2] + x[: i + 1].exp()[i // 2],
    "steps": lambda i, x, m: weighted(m[i::3, :i:2]),
    "diagonal": lambda i, x, m: weighted(m[i:, i:].diagonal()),
    "unbind": lambda i, x, m: sum(weighted(column) for column in m[:i, :3].unbind(1)),
    "chunks": lambda i, x, m: weighted(torch.sub(*m[i:, :6].chunk(2, -1))),
    "split rows": lambda i, x, m: weighted(x[:36][: 3 * i].view(-1, 3).sum(1)),
    "cat": lambda i, x, m: torch.cat([x[i:], x[:i]]),
    "cat that varies": lambda i, x, m: weighted(torch.cat([m[:i, i:], m[:2, i:], m[i::2, i:]])),
    "stack": lambda i, x, m: weighted(torch.stack([x[:i], m[1, :i]], 1)),
    "flip": lambda i, x, m: weighted(m[:i, :4].flip(0, 1)) + x[:i] @ x[:i].flip(0),
    "tril": lambda i, x, m: weighted(m[i:, :i].tril(1)),
    "sort": lambda i, x, m: (weighted(x[:i].sort()[0]), weighted(x[i:].argsort(descending=True).float())),
    "topk": lambda i, x, m: (x[: i + 3].topk(3), x[: i + 3].topk(2, largest=False)),
    "embedding": lambda i, x, m: weighted(F.embedding(x.argsort()[:i], m) + m[x.argsort()[:i]]),
    "index": lambda i, x, m: x[: i + 1][torch.tensor([0, -1])] + m[i:].index_select(0, torch.tensor([0]))[0, :2],
    "gather": lambda i, x, m: weighted(m[:i].gather(1, m[:i, :3].argsort(1))),
    "new tensors": lambda i, x, m: weighted(
        torch.ones_like(x[:i]) + x.new_full(x[:i].shape, 2) + torch.eye(len(x))[0, :i]
    ),
    "sizes": lambda i, x, m: (x[i:].shape[0], m[:i].numel(), m[:, i : i + 4].size(1), x[i::2].size()[0] ** 0.5),
    "sum over size": lambda i, x, m: x[i:].sum() / x[i:].shape[0],
    "narrow": lambda i, x, m: weighted(x.narrow(0, i // 2, i // 3)) + m.narrow(1, -1 - i, 1).sum(),
    "tensor bounds": lambda i, x, m: weighted(x[x.argsort()[i] : x.argsort()[i] + 5]),
    "mask assignment": lambda i, x, m: weighted((y := x[:i].clone(), y.__setitem__(y > 0, 3.0))[0]),
    "in place": lambda i, x, m: weighted((m[:i, i:] * 2).add_(1).sigmoid_()),
}


@pytest.mark.parametrize("name", READS)
def test_reads(name):
    assert_agrees(directly, collected(READS[name], 0, N - 1), torch.randn(N), torch.randn(N, N), tolerance=1e-4)
    assert tx.metrics.counter("fallbacks") == 0


@pytest.mark.parametrize("name", list(READS)[::3])
def test_reads_on_xla(name):
    assert_agrees(on_xla, collected(READS[name], 0, N - 1), torch.randn(N), torch.randn(N, N), tolerance=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "extremes",
        "var",
        "softmax",
        "matrix product",
        "layer norm",
        "sort",
        "topk",
        "embedding",
        "index",
        "gather",
        "steps",
        "cat that varies",
    ],
)
def test_gradients_of_reads(name):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ([N], [N, N])]

    def gradients(cf):
        results = [y for y in tree_leaves(collected(READS[name], 0, 4)(cf, *inputs)) if y.requires_grad]
        return torch.autograd.grad(sum(y.sin().sum() for y in results), inputs, materialize_grads=True)

    assert_same(gradients(tx), gradients(Python), 1e-6)


WRITES = {
    "fill": "x[:i] = i",
    "tail": "x[i:] += m[i % 5, i:]",
    "window": "x[i : i + 3] = x[i : i + 3] * 0.5 + 1",
    "fixed value": "x[i % 30 : i % 30 + 3] = m[i % 7, :3]",
    "into a fixed part": "m[0, :4] = x[i % 30 : i % 30 + 4]",
    "one element": "x[i : i + 1] = m[0, :1] + i",
    "block": "m[i:, :i] -= x[i:, None] * x[:i]",
    "column": "m[:i, i % 9] = x[:i]",
    "steps": "m[i::2, 1:i:3] *= 1.5",
    "transposed": "m.T[i:, 2:5].add_(x[i:, None])",
    "flattened": "m.view(-1)[i * i :][::5] += 1",
    "through two slices": "x[i:][1:4].neg_()",
    "element of a slice": "x[: abs(i) + 1][-1] += 2",
    "shift": "x[1:][:i] = x[:-1][:i].clone()",
    "other half": "m[0, :i] = m[1, :i]",
    "leading one": "x[:i] = m[:1, :i]",
    "out": "torch.add(x[:i], m[2, :i], out=m[3, :i])",
    "diagonal": "m.diagonal()[i:] += 1",
    "scatter": "x[: abs(i) + 1].scatter_add_(0, x[: abs(i) + 1].argsort() // 2, m[0, : abs(i) + 1])",
    "index": "m[m[0].argsort(stable=True)[:i], :2] = x[:i, None]",
    "index_add": "x.index_add_(0, m[0].argsort()[i:] // 3, m[1, i:])",
    "seen by a view": "part = x[:i]; x.mul_(1.1); m[0, :i] = part",
}


@pytest.mark.parametrize("way", [directly, on_xla])
@pytest.mark.parametrize("name", WRITES)
def test_writes(way, name):
    def program(tx, x, m):
        tx.fori_loop(-3, N + 3, lambda i, _: exec(WRITES[name], {"torch": torch, "i": i, "x": x, "m": m}), None)

    assert_agrees(way, program, torch.randn(N), torch.randn(N, N))


@pytest.mark.parametrize("seed", range(24))
def test_bounds_clamp_as_in_python(seed):
    chance = random.Random(seed)
    n, step = chance.choice([1, 2, 5, 17, 40]), chance.choice([1, 1, 2, 3])

    def bound():
        scale, offset = chance.randint(-2, 2), chance.randint(-n - 2, n + 2)
        return chance.choice([lambda i: None, lambda i: offset, *[lambda i: scale * i + offset] * 4])

    start, width = bound(), chance.randint(-2, 6)
    stop = (lambda i: start(i) + width) if seed % 2 and start(0) is not None else bound()

    def function(i, x, y):
        part = slice(start(i), stop(i), step)
        y[part] += x[part] * i
        return weighted(x[part]), x[part].shape[0] + 0 * i

    way = on_xla if seed % 3 == 0 else directly
    assert_agrees(way, collected(function, -n - 3, n + 3), torch.randn(n), torch.randn(n))


def test_long_sums_are_exact_and_shared_among_threads():
    x, m = torch.rand(70_000), torch.rand(3000, 300)
    program = collected(
        lambda i, x, m: (x[: i * 7001].sum(), weighted(m[: i * 299] @ m[0]), m[: i * 299].sum(0)), 0, 11
    )
    assert_agrees(directly, program, x, m)


def test_slices_in_nested_loops_and_branches(agrees):
    def program(tx, x):
        def outer(i, total):
            head = x[:i].exp()
            inner = tx.fori_loop(0, i, lambda j, s: s + head[j:].sum() * head[j], total)
            return tx.cond(i % 2 == 0, lambda: inner + head.sum(), lambda: inner - x[i:].sum())

        return tx.fori_loop(0, len(x), outer, x.new_zeros(()))

    agrees(program, torch.randn(9))


def test_a_full_window_works_in_any_op():
    def function(i, x, weight):
        batch = x[i * 4 : (i + 1) * 4]
        return F.conv1d(batch, weight) * len(batch), torch.stack(list(batch)).roll(1, 0)

    assert_agrees(directly, collected(function, 0, 3), torch.randn(12, 2, 5), torch.randn(3, 2, 2))


def test_the_length_of_a_slice_is_a_number():
    assert_agrees(directly, collected(lambda i, x: x * len(x[:i]) + int(x[i:].shape[0]), 0, 5), torch.randn(9))


def test_a_changed_bound_does_not_compile_again():
    x = torch.randn(N)
    for n in (5, 9, 20):
        assert_agrees(directly, lambda tx: tx.fori_loop(0, n, lambda i, s: s + x[i:n].sum() + x[: n - i].sum(), 0.0))
    assert tx.metrics.counter("compiles") == 1


def test_bounds_from_an_argument_of_a_compiled_function():
    x, prefix_mean = torch.randn(N), tx.compile(lambda x, n: x[:n].mean())
    for n in (1, 20, 99, -4):
        assert_same(prefix_mean(x, torch.tensor(n)), x[:n].mean())
    assert tx.metrics.counter("compiles") == 1


def test_random_draws_have_the_true_size():
    counts = collected(lambda i, x: (torch.rand_like(x[:i]) < 2).sum() + F.dropout(x[i:], 0.5).shape[0], 0, 9)
    assert counts(tx, torch.ones(9)).tolist() == [9] * 9


def test_the_work_stops_at_the_true_size():
    """A sum over the bound would take a million times as many steps, and this would not end."""
    x = torch.ones(1).expand(1 << 40)
    assert tx.fori_loop(0, 100, lambda i, s: s + x[:i].exp().sum(), 0.0) == pytest.approx(4950 * math.e)


def test_a_written_slice_is_updated_in_place():
    def fill(cache, row):
        def step(i, _):
            cache[1, :, i : i + 1] = row

        tx.fori_loop(0, 9, step, None)

    assert tx.lower(fill, torch.zeros(2, 4, 1000, 16), torch.ones(4, 1, 16)).memory_plan().arena_bytes == 0


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda i, x: x[:i], "needs the size of a slice"),
        (lambda i, x: x[:i].median(), "aten.median.default needs the size"),
        (lambda i, x: x[:i].tolist(), "known only when"),
        (lambda i, x: x[:i].squeeze().sum(), "squeeze needs the size"),
        (lambda i, x: (x[:i] + x).sum(), "needs equal sizes"),
        (lambda i, x: x[:i] @ x[i:], "needs equal sizes"),
        (lambda i, x: x[i + 4 : i + 8].roll(1), "full length 4, but the tensor ends after 3"),
        (lambda i, x: x[:i].max(), "no max of an empty slice"),
        (lambda i, x: x[:i][i], "Index 0 is out of range"),
        (lambda i, x: x[: i + 1].topk(2)[0], "cannot take 2 of 1"),
        (lambda i, x: x[:: i + 1].sum(), "step cannot depend"),
        (lambda i, x: x[: i / 2].sum(), "must be one integer"),
        (lambda i, x: x.narrow(0, i + 5, 3).sum(), "narrow from 7"),
        (lambda i, x: x[1 : i + 1].add_(x[:i]).sum(), "also reads"),
        (lambda i, x: x.view(3, 3)[:, :i].T.view(-1).zero_().sum(), "through a reshape"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(function, words):
    with pytest.raises(tx.Error, match=words) as raised:
        collected(function, 0, 5)(tx, torch.randn(9))
    assert "test_slices.py" in str(raised.value)


def test_relaxed_storage_is_the_bound():
    tensors = ALGORITHMS[causal_attention](512)
    plan = tx.lower(lambda *inputs: causal_attention(tx, *inputs), *tensors).memory_plan()
    assert 512 * 4 <= plan.arena_bytes <= 3 * 512 * 4


@pytest.mark.parametrize("algorithm", [causal_attention, elimination, decoding])
def test_kept_buffers_are_allocated_in_the_loop_with_a_warning(algorithm):
    with tx.options(loop_allocations="keep"), pytest.warns(UserWarning, match="allocated at every step"):
        assert_agrees(directly, algorithm, *(x.clone() for x in ALGORITHMS[algorithm](N)))


def test_kept_buffers_need_no_room_for_the_bound():
    x = torch.ones(1).expand(1 << 40)
    with tx.options(loop_allocations="keep"), pytest.warns(UserWarning, match="loop variable i"):
        total = tx.fori_loop(0, 50, lambda i, s: s + (x[:i] * i).softmax(0).square().sum(), 0.0)
    assert total == pytest.approx(sum(1 / i for i in range(1, 50)))


def test_the_error_policy_names_the_buffer_and_the_variable():
    x = torch.randn(9)

    def body(row, total):
        return total + x[:row].softmax(0).square().sum()

    assert_same(tx.fori_loop(0, 9, body, 0.0), Python.fori_loop(0, 9, body, 0.0))
    with tx.options(loop_allocations="error"):
        with pytest.raises(tx.Error, match=r"buffer for exp of up to float32\[9\].*loop variable row"):
            tx.fori_loop(0, 9, body, 0.0)
        # This needs no buffer.
        assert_agrees(directly, forward_substitution, *ALGORITHMS[forward_substitution](9))


@pytest.mark.parametrize(
    "part",
    [
        lambda x, i: x[i - 1 : 2**63 - 2],
        lambda x, i: x[-(2**63) + 1 : i + 1][2 : 2**63 - 1],
        lambda x, i: x[: i + 3][-(2**62) : 2**62],
        lambda x, i: x[i + 2 :: 2**62],
        lambda x, i: x[: torch.as_tensor(i % 2) * 2**40 * 2**40 + 5],
    ],
)
def test_bounds_near_the_ends_of_int64(part):
    def program(tx, x):
        return tx.fori_loop(0, 5, lambda i, total: total + part(x, i).sum(), torch.zeros(()))

    assert_agrees(directly, program, torch.randn(9))
