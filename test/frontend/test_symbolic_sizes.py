"""One program for every length: `dynamic=`, our loop functions, the device and `torch.compile`."""

import math

import op_database
import pytest
import torch
import torch.nn.functional as F
import transformers
from oracle import assert_same
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_ext as tx

SIZES = [12, 13, 5, 16, 17, 31, 64, 100]
W = torch.linspace(-1, 1, 256).view(16, 16).sin() / 4


def counts():
    return tx.metrics.counter("traces"), tx.metrics.counter("compiles")


def recurrent(xs, h):
    states = []
    for x in xs:
        h = torch.tanh(x + h @ W)
        states.append(h)
    return torch.stack(states)


def conjugate_gradient(a, b):
    a = a @ a.T + len(b) * torch.eye(len(b))
    x, r, p = torch.zeros_like(b), b, b
    for _ in range(len(b)):
        step = (r @ r) / (p @ a @ p)
        x, new = x + step * p, r - step * (a @ p)
        if new @ new < 1e-20:
            break
        r, p = new, new + (new @ new) / (r @ r) * p
    return x


def cholesky(a):
    a = a @ a.T + len(a) * torch.eye(len(a))
    factor = torch.zeros_like(a)
    for j in range(a.shape[0]):
        factor[j, j] = (a[j, j] - factor[j, :j] @ factor[j, :j]).sqrt()
        factor[j + 1 :, j] = (a[j + 1 :, j] - factor[j + 1 :, :j] @ factor[j, :j]) / factor[j, j]
    return factor


def smooth(u):
    for _ in range(20):
        u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u[::2] * 2


def attention(x, w=W):
    batch, length, width = x.shape
    q = (x @ w / 4).view(batch, length, 2, 8).transpose(1, 2)
    mask = torch.ones(length, length, dtype=torch.bool).tril()
    weights = (q @ q.mT / math.sqrt(8)).masked_fill(~mask, -math.inf).softmax(-1)
    y = weights @ q + F.scaled_dot_product_attention(q, q, q, is_causal=True)
    return F.layer_norm(y.transpose(1, 2).reshape(x.shape), [width]) + torch.arange(length)[:, None] / length


def losses(a, b):
    divergence = F.kl_div(a.log_softmax(-1), b.softmax(-1), reduction="batchmean")
    return divergence + F.mse_loss(a, b) + F.cross_entropy(a, b.argmax(-1)) + a.std(0).sum()


def by_chunks(x):
    return torch.cat([x[i : i + 4] * i for i in range(0, len(x), 4)])


with torch.random.fork_rng():
    ENCODER, LSTM = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), nn.LSTM(8, 16)
DOUBLE = {"dtype": torch.float64}
WITH_GRADIENTS = {
    "lengths": (recurrent, lambda n: [torch.randn(n, 3, 16), torch.randn(3, 16)]),
    "batches": (recurrent, lambda n: [torch.randn(20, n, 16), torch.randn(n, 16)]),
    "attention": (attention, lambda n: [torch.randn(2, n, 16)]),
    "encoder": (ENCODER, lambda n: [torch.randn(2, n, 16)]),
    "lstm": (LSTM, lambda n: [torch.randn(n, 2, 8)]),
    "losses": (losses, lambda n: [torch.randn(n, 5), torch.randn(n, 5)]),
}
WITHOUT = {
    "solver": (conjugate_gradient, lambda n: [torch.randn(n, n, **DOUBLE), torch.randn(n, **DOUBLE)]),
    "triangular": (cholesky, lambda n: [torch.randn(n, n, **DOUBLE)]),
    "in place": (smooth, lambda n: [torch.randn(n)]),
    "strided": (lambda x: x.T @ x, lambda n: [torch.randn(200, 200)[:n, : n + 1]]),
    "numbers": (
        lambda x: (x.shape, x.numel() + 1, len(x) / 2, x.shape[1:] + x.shape[:1]),
        lambda n: [torch.ones(n, 2)],
    ),
    "an int": (lambda x, n: x.repeat(n, 1) + torch.arange(n)[:, None], lambda n: [torch.randn(3), n]),
}


@pytest.mark.parametrize("name", WITHOUT)
def test_a_second_size_gives_the_last_program(name):
    function, inputs = WITHOUT[name]
    compiled = tx.compile(function, strict=True)
    for n in SIZES:
        ours, theirs = (torch.manual_seed(n) and inputs(n) for _ in range(2))
        actual, expected = compiled(*ours), function(*theirs)
        assert_same((actual, ours), (expected, theirs))
        assert list(map(type, tree_leaves(actual))) == list(map(type, tree_leaves(expected)))
    assert counts() == (2, 2)


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_gradients_at_every_size(name):
    function, inputs = WITH_GRADIENTS[name]
    compiled, seen = tx.compile(function, strict=True), []
    for n in SIZES:
        given = [x.requires_grad_() for x in inputs(n)]
        results = [tree_leaves(f(*given)) for f in (compiled, function)]
        gradients = [torch.autograd.grad(sum(y.sin().sum() for y in ys), given) for ys in results]
        assert_same(*zip(results, gradients, strict=True), 2e-4)
        seen.append(counts())
    assert seen[-1] == seen[1] and seen[1][0] == 2


@pytest.mark.parametrize(("dynamic", "compiles"), [(True, 1), (None, 2), (False, 4)])
def test_dynamic_chooses_when_sizes_are_symbols(dynamic, compiles):
    compiled = tx.compile(lambda a, b, c: torch.cat([a @ b, c]), dynamic=dynamic)
    for n in (5, 6, 9, 30):
        a, b, c = torch.randn(n, n + 1), torch.randn(n + 1, 3), torch.randn(4, 3)
        assert_same(compiled(a, b, c), torch.cat([a @ b, c]))
    assert counts() == (compiles, compiles)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if len(x) > 10 else x.flip(0),
        lambda x: x if len(x) % 3 else -x,
        lambda x: x + 1 if x.shape == (7, 2) else x,
        lambda x: x[:6] + x[-1],
        lambda x: x[1:].squeeze(),
        lambda x: x[2:] + x[:1],
        lambda x: x.chunk(3)[-1],
        lambda x: [x[i] for i in range(len(x)) if i in (1, 3)],
        lambda x: x.new_tensor([len(str(len(x)))] * len(x)),
        lambda x: x.T.reshape(-1)[: min(len(x), 5)],
        by_chunks,
    ],
)
def test_a_decision_on_a_size_is_guarded(function):
    compiled = tx.compile(function)
    for n in (9, 12, 7, 3, 2, 4, 1, 11, 10, 6, 12):
        x = torch.randn(n, 2)
        assert_same(compiled(x), function(x))


def test_a_test_of_a_size_costs_one_recording_for_each_side():
    compiled = tx.compile(lambda x: x * 2 if len(x) > 512 else x + 1)
    for n in (10, 20, 600, 30, 700, 512, 513):
        assert compiled(torch.zeros(n))[0] == (n <= 512)
    assert counts() == (3, 3)


def test_sizes_that_do_not_fit_are_refused_before_any_write():
    @tx.compile(dynamic=True)
    def add(a, b):
        a += 1
        return a + b

    add(torch.zeros(5), torch.zeros(5))
    a = torch.zeros(6)
    with pytest.raises(RuntimeError, match=r"\[6\] and \[7\]"):
        add(a, torch.zeros(7))
    assert not a.any()
    assert_same(add(a, torch.zeros(1)), torch.ones(6))


def test_an_error_names_the_size_of_its_own_call():
    compiled = tx.compile(lambda x, i: x[i], dynamic=True)
    compiled(torch.zeros(5), torch.tensor([1]))
    with pytest.raises(IndexError, match=r"20.*\b9\b"):
        compiled(torch.zeros(9), torch.tensor([20]))


def test_draws_do_not_depend_on_whether_a_size_is_symbolic():
    def noisy(x):
        return F.dropout(x + torch.randn_like(x), 0.5)

    symbolic = tx.compile(noisy, dynamic=True)
    for n in (5, 40):
        results = [torch.manual_seed(n) and f(torch.ones(n, 3)) for f in (symbolic, tx.compile(noisy))]
        assert_same(*results)


def test_results_share_storage_at_every_size():
    compiled = tx.compile(lambda x: ((y := x * 2)[1:], y[:, 0]), dynamic=True)
    for n in (5, 9):
        rows, column = compiled(torch.ones(n, 3))
        rows.zero_()
        assert column.tolist() == [2] + [0] * (n - 1)
    assert counts() == (1, 1)


def test_a_count_of_steps_needs_no_second_program():
    @tx.compile
    def decay(x, steps):
        for _ in range(steps):
            x = x * 0.99
        return x

    assert_same([decay(torch.ones(2), n) for n in (20, 30, 400)], [torch.full([2], 0.99**n) for n in (20, 30, 400)])
    assert counts() == (2, 1)


def test_an_int_argument_may_outgrow_int64():
    compiled = tx.compile(lambda x, n: x + (n**3 * n) % 7, dynamic=True)
    for n in (3, 5, 100_003, 10**9 + 1):
        assert compiled(torch.zeros(()), n) == n**4 % 7


def test_xla_compiles_for_each_size():
    compiled = tx.compile(recurrent, dynamic=True)
    with tx.options(backend="xla"):
        for n in (12, 20, 12):
            xs, h = torch.randn(n, 3, 16), torch.randn(3, 16)
            assert_same(compiled(xs, h), recurrent(xs, h))
    assert counts() == (1, 2)


def test_a_loop_function_generalises():
    for n in SIZES:
        xs = torch.randn(n, n + 3)
        assert_same(tx.scan(lambda c, x: (c + x, c + x), torch.zeros(n + 3), xs)[1], xs.cumsum(0))
    assert counts()[1] == 2


def test_the_device_generalises():
    for n in SIZES:
        x = torch.randn(1, n, 16)
        with torch.device(tx.device()):
            actual = attention(x.to(tx.device()), W.to(tx.device())).cpu()
        assert_same(actual, attention(x))
    assert counts()[1] == 2


def test_generate_on_the_device_compiles_no_more_for_more_tokens():
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[3, 1, 4, 5, 9]])
    settings = {"max_new_tokens": 24, "min_new_tokens": 24, "pad_token_id": 0}
    expected = model.generate(prompt, **settings)
    assert_same(model.to(tx.device()).generate(prompt.to(tx.device()), **settings), expected)
    assert counts()[1] <= 10


@pytest.mark.parametrize(("dynamic", "compiles"), [(None, 2), (True, 1)])
def test_dynamo_s_symbolic_sizes_are_ours(dynamic, compiles):
    def function(x):
        return ENCODER(x).transpose(0, 1), x.view(-1)[1:], x.shape[1] * 2

    torch.compiler.reset()
    compiled = torch.compile(function, backend="torch_ext", dynamic=dynamic)
    for n in (5, 6, 9, 30):
        x = torch.randn(2, n, 16)
        assert_same(compiled(x), function(x), 1e-4)
    assert counts() == (compiles, compiles) and not tx.metrics.counter("fallbacks")


@pytest.mark.parametrize("op", op_database.entries(torch.float32)[::9], ids=lambda op: op.full_name)
def test_ops_after_other_sizes(op):
    outcome = op_database.run_entry(op_database.after_larger_sizes, op, torch.float32, most_samples=2)
    assert outcome.status <= op_database.Status.REFUSED, outcome.reason
