"""Gradients through loops, branches and compiled functions equal the Python loop's."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from oracle import Python, assert_same
from processes import run_script
from torch.utils._pytree import tree_leaves

import torch_ext as tx
from torch_ext._autograd import tape


def score(result):
    """A number to which every element of every result contributes in its own way."""
    parts = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    weights = [
        torch.arange(x.numel(), dtype=x.dtype, device=x.device).add(k).cos().view(x.shape) for k, x in enumerate(parts)
    ]
    return sum((x * weight).sum() for x, weight in zip(parts, weights, strict=True))


def gradients_of(function, *inputs):
    return torch.autograd.grad(score(function(*inputs)), inputs, allow_unused=True, materialize_grads=True)


def plainly(program, *inputs):
    return gradients_of(lambda *x: program(tx, *x), *inputs)


def compiled(program, *inputs):
    function = tx.compile(lambda *x: program(tx, *x))
    first = gradients_of(function, *inputs)
    compiles = tx.metrics.counter("compiles")
    # This call saves for its backward pass, where the first had to run again.
    assert_same(gradients_of(function, *inputs), first, 0)
    assert tx.metrics.counter("compiles") == compiles
    return first


def in_one_program(program, *inputs):
    return tx.compile(lambda *x: plainly(program, *x))(*inputs)


def on_device(program, *inputs):
    return plainly(program, *(x.detach().to(tx.device()).requires_grad_() for x in inputs))


def on_xla(program, *inputs):
    with tx.options(backend="xla"):
        return plainly(program, *inputs)


WAYS = [plainly, compiled, in_one_program, on_device, on_xla]
PROGRAMS = []
LAYER = torch.nn.Linear(4, 4)


def program(*shapes):
    def register(function):
        PROGRAMS.append(pytest.param(function, shapes, id=function.__name__))
        return function

    return register


@program([3], [3])
def recurrence(tx, c, w):
    return tx.fori_loop(0, 5, lambda i, c: (c * w).sin() + 0.1 * i * c, c)


@program([3], [3])
def no_steps(tx, c, w):
    return tx.fori_loop(3, 1, lambda i, c: c * w, c)


@program([3])
def only_captured(tx, w):
    return tx.fori_loop(0, 3, lambda i, c: (c[1], c[2], c[2] * w), (torch.ones_like(w),) * 3)


@program([4], [6, 3], [3, 4], [4, 4])
def rnn(tx, h, xs, w, u):
    return tx.scan(lambda h, x: ((x @ w + h @ u).tanh(), {"y": h * 2, "n": h.argmax()}), h, xs)


@program([2], [5, 2])
def chained_scans(tx, c, xs):
    c, ys = tx.scan(lambda c, x: (c * x + 1, c.cos()), c, xs)
    return tx.scan(lambda c, y: (c.tanh() + y, c * y), c, ys, reverse=True)


@program([7, 3], [3])
def integer_inputs(tx, table, c):
    tokens = torch.tensor([1, 5, 1, 0], device=c.device)
    return tx.scan(lambda c, x: (c * table[x] + F.embedding(x, table), None), c, tokens)[0]


@program([3], [])
def newton(tx, a, start):
    a = a.abs() + 1
    return tx.while_loop(lambda x: (x * x - a).abs().max() > 1e-9, lambda x: (x + a / x) / 2, a + start.abs())


@program([3], [3])
def branches(tx, c, w):
    def body(i, c):
        return tx.cond(i % 3 == 0, lambda x: x * w, lambda x: x.sin() + 1, c)

    return tx.cond(c.sum() > -99, lambda: tx.fori_loop(0, 5, body, c), lambda: w * 2)


@program([3], [3])
def untaken_branch_is_not_a_nan(tx, c, w):
    return tx.fori_loop(0, 2, lambda i, c: tx.cond(i < 0, lambda: (c - 99).sqrt() * w, lambda: c * 2), c)


@program([3])
def unused_carry_is_not_a_nan(tx, c):
    return tx.fori_loop(0, 2, lambda i, c: (c[0] * 2, (c[0] - 99).sqrt()), (c, c))[0]


@program([2], [4, 2])
def nested(tx, c, xs):
    def outer(i, c):
        scale = xs[i].exp()
        return tx.fori_loop(0, i + 1, lambda j, c: (c * scale).tanh() + xs[j], c)

    return tx.fori_loop(0, 4, outer, c)


@program([3])
def tensor_and_what_is_made_from_it(tx, w):
    doubled = w * 2
    return tx.fori_loop(0, 3, lambda i, c: c * doubled + w, torch.ones_like(w))


@program([5, 3], [3])
def writes_rows(tx, xs, w):
    out = xs.new_zeros(6, 3)

    def body(i, _):
        out[i + 1] = (out[i].clone() * w + xs[i]).tanh()

    tx.fori_loop(0, 5, body, None)
    return out


@program([5, 3], [3])
def writes_a_tensor_with_a_history(tx, xs, w):
    out = xs * 2
    last = out[-1]

    def body(i, _):
        tx.cond(i != 2, lambda: (out[i].add_(w * i), None)[1], lambda: None)

    tx.fori_loop(1, 5, body, None)
    return out, last * 3


@program([4], [4])
def writes_its_carry(tx, c, w):
    def body(i, c):
        c[i] = c[i - 1].clone() * w[i]
        return c

    return tx.fori_loop(0, 4, body, c.clone())


@program([6, 4], [6, 4], [6, 4])
def causal_attention(tx, q, k, v):
    return tx.scan(lambda i, x: (i + 1, torch.softmax(k[: i + 1] @ x, 0) @ v[: i + 1]), 0, q)[1]


@program([5, 5], [5])
def substitution(tx, lower, b):
    def body(i, x):
        x[i] = (b[i] - lower[i, :i] @ x[:i].clone()) / (lower[i, i].abs() + 1)
        return x

    return tx.fori_loop(0, 5, body, torch.zeros_like(b))


@program([7], [7, 7])
def slices(tx, x, m):
    def body(i, y):
        y[i:] += x[: 7 - i].exp() * m[i, i:].mean()
        y[i : i + 2] = m[:i, i : i + 2].sum(0) + y[i : i + 2].clone().sin()
        y[0] += x[: i + 1].max() + m[:i, :i].logsumexp(1).sum() + torch.cat([x[i:], x[:i] * 2])[1] + x[i:].norm()
        y[1] += x[: i + 2].var() + m[i:].std(0).sum() + (x[i : i + 1] * x[: i + 1]).log_softmax(0)[0]
        return y

    return tx.fori_loop(0, 6, body, torch.zeros_like(x))


@program([3], [3])
def detached(tx, c, w):
    def body(i, c):
        with torch.no_grad():
            scale = c * w
        return c * scale.cos() + w.detach() * c.detach() + w

    return tx.fori_loop(0, 3, body, c)


@program([3])
def subgradients(tx, c):
    zero = c - c.detach()
    return tx.fori_loop(
        0, 2, lambda i, s: s + zero.relu() + zero.abs() + zero.clamp(min=0) + zero.norm() + zero.amax(), c
    )


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit, w):
        ctx.save_for_backward(x, w)
        ctx.limit = limit
        return x * w

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return (gradient * w).clamp(-ctx.limit, ctx.limit), None, gradient * x


@program([3], [3])
def custom_function_and_hook(tx, c, w):
    def body(i, c):
        y = Clipped.apply(c, 0.3, w) + 1
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient * 2)
        return y.sin()

    return tx.fori_loop(0, 3, body, c)


@tx.composite("test.scaled_product")
def scaled_product(x, y, *, scale):
    return (x * y).tanh() * scale, x.argmax()


@program([2, 4], [4])
def composites(tx, c, w):
    def body(i, c):
        c = F.layer_norm(F.gelu(c), (4,), w, w) + F.rms_norm(c, (4,), w) + scaled_product(c, c, scale=2.0)[0]
        return F.scaled_dot_product_attention(c, c, c, is_causal=True)

    return tx.fori_loop(0, 2, body, c)


@program([3, 4, 4], [3, 4], [2, 4])
def stack_of_layers(tx, weights, biases, x):

    step = lambda x, own: (torch.func.functional_call(LAYER, own, x).tanh(), None)  # noqa: E731
    return tx.scan(step, x, {"weight": weights, "bias": biases})[0]


@program([3], [3])
def gradient_in_the_body(tx, c, w):
    def body(i, c):
        (force,) = torch.autograd.grad((c * c * w).sin().sum(), c, create_graph=True)
        return c - 0.1 * force

    return tx.fori_loop(0, 3, body, c)


def inputs_for(shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("function", "shapes"), PROGRAMS)
def test_gradients_match_the_python_loop(way, function, shapes):
    inputs = inputs_for(shapes)
    assert_same(way(function, *inputs), gradients_of(lambda *x: function(Python, *x), *inputs), 1e-9)
    assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()


@pytest.mark.parametrize("function", [recurrence, no_steps, rnn, chained_scans, newton, nested, writes_rows, slices])
def test_gradcheck(function):
    (shapes,) = (entry.values[1] for entry in PROGRAMS if entry.values[0] is function)
    flat = tx.compile(lambda *x: tuple(y for y in tree_leaves(function(tx, *x)) if y.is_floating_point()))
    assert torch.autograd.gradcheck(flat, inputs_for(shapes))


def test_gradcheck_of_a_plain_call():
    assert torch.autograd.gradcheck(lambda *x: recurrence(tx, *x), inputs_for([[2], [2]]))


def test_three_trips():
    w = torch.tensor(2.0, requires_grad=True)
    tx.fori_loop(0, 3, lambda i, c: c * w, torch.tensor(1.0)).backward()
    assert w.grad == 12


def test_sixty_scalars():
    def function(tx, *c):
        return tx.fori_loop(0, 4, lambda i, c: tuple(c[k - 1].sin() + c[k] * c[k - 7] for k in range(60)), c)

    inputs = inputs_for([[]] * 60)
    assert_same(plainly(function, *inputs), gradients_of(lambda *x: function(Python, *x), *inputs), 1e-9)


@pytest.mark.parametrize("way", [plainly, compiled, in_one_program])
@pytest.mark.parametrize("steps", [0, 1, 4, 5, 37, 700])
def test_checkpoints(monkeypatch, way, steps):
    """With 4 steps in the ring and 12 checkpoints, 700 steps take several levels."""
    monkeypatch.setattr(tape, "RING_BYTES", 0)
    monkeypatch.setattr(tape, "CHECKPOINT_BYTES", 0)

    def function(tx, c, w, xs):
        def body(i, c):
            return c[0] + 0.01 * (c[1] * w).sin() * xs[i % 5], c[1] - 0.01 * c[0], c[2] + c[0].sum()

        return tx.fori_loop(0, steps, body, (c, c * 2, w.sum()))

    inputs = inputs_for([[80], [80], [5]])
    assert_same(way(function, *inputs), gradients_of(lambda *x: function(Python, *x), *inputs), 1e-9)


def test_the_number_of_steps_does_not_compile_again():
    inputs = inputs_for([[3], [3]])
    for steps in (2, 5, 70_000):
        result = tx.fori_loop(0, steps, lambda i, c: c + 1e-5 * inputs[1] * inputs[1], inputs[0])
        assert_same(torch.autograd.grad(result.sum(), inputs[1])[0], 2e-5 * steps * inputs[1], 1e-9)
    assert tx.metrics.counter("compiles") == 3


def test_memory_is_bounded():
    script = """
        import resource, torch, torch_ext as tx
        def gradient(steps):
            x, w = torch.ones(16384, requires_grad=True), torch.full((), 1 - 1e-5, requires_grad=True)
            tx.fori_loop(0, steps, lambda i, c: c * w, x).mean().backward()
            return w.grad.item() / (steps * w.item() ** (steps - 1))
        gradient(2)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(abs(gradient(100_000) - 1) < 0.01)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 256 << 10)
    """
    assert run_script(script) == ["True", "True"]


def test_rows_are_saved_and_added_as_rows():
    """Whole tensors at each step would be 400 GB to save, and as many additions."""
    xs = torch.ones(300_000, requires_grad=True)
    out = torch.ones(300_001)

    def body(i, _):
        out[i + 1] = out[i].clone() * xs[i]

    tx.fori_loop(0, len(xs), body, None)
    out[-1].backward()
    assert xs.grad.eq(1).all()


@pytest.mark.parametrize("steps", [3, 40])
def test_random_draws_replay(monkeypatch, steps):
    monkeypatch.setattr(tape, "RING_BYTES", 0)
    x = torch.ones(200, dtype=torch.float64, requires_grad=True)
    function = tx.compile(lambda x: tx.fori_loop(0, steps, lambda i, c: F.dropout(c, 0.01) * torch.rand(200), x))
    for _ in range(2):
        y = function(x)
        assert_same(torch.autograd.grad(y.sum(), x)[0], y, 1e-12)


@pytest.mark.parametrize("wrap", [lambda f: f, tx.compile])
@pytest.mark.parametrize("with_history", [False, True])
def test_a_real_tensor_that_is_written_gets_its_history(wrap, with_history):
    def run(tx, wrap, xs, w):
        out = xs * 3 if with_history else torch.zeros(4, 2, dtype=torch.float64)
        tail = out[1:]

        def body(i, _):
            tail[i] += out[i].clone() * w

        wrap(lambda: tx.fori_loop(0, 2, body, None))()
        return out

    inputs = inputs_for([[4, 2], [2]])
    expected = gradients_of(lambda *x: run(Python, lambda f: f, *x), *inputs)
    assert_same(gradients_of(lambda *x: run(tx, wrap, *x), *inputs), expected, 1e-9)


def test_a_written_argument_gets_its_history_at_every_call():
    function, (w,) = tx.compile(lambda out, w: out.mul_(w).sum()), inputs_for([[2]])
    for _ in range(2):
        whole = w.repeat(2)
        total = function(whole[1:3], w)
        assert_same(torch.autograd.grad(total + whole.sum(), w)[0], 1 + 4 * w.flip(0), 1e-9)


def test_modules_train_through_compile():
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU(), torch.nn.Linear(8, 2))
    twin, x = copy.deepcopy(model.double()), torch.randn(5, 3, dtype=torch.float64)
    for module, call in ((model, tx.compile(model)), (twin, twin)):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            call(x).square().sum().backward()
            optimizer.step()
    assert_same(dict(model.state_dict()), dict(twin.state_dict()), 1e-9)


def test_only_what_depends_on_a_parameter_requires_grad():
    w = torch.full((2,), 2.0, requires_grad=True)
    a, b, n = tx.fori_loop(
        0, 3, lambda i, c: (c[0] * w, c[1] + w.detach(), c[2] + 1), (torch.ones(2), torch.ones(2), 0)
    )
    assert (a.tolist(), a.requires_grad, b.requires_grad, n.requires_grad) == ([8, 8], True, False, False)
    with torch.no_grad():
        assert not tx.fori_loop(0, 3, lambda i, c: c * w, w).requires_grad
    assert tx.metrics.counter("compiles") == 2, "nothing is compiled for a gradient that nobody asks for"


def test_backward_twice():
    c, w = inputs_for([[3], [3]])
    result = tx.compile(lambda *x: recurrence(tx, *x))(c, w).sum()
    first = torch.autograd.grad(result, w, retain_graph=True)
    assert_same(torch.autograd.grad(result, w), first, 0)
    with pytest.raises(RuntimeError, match="a second time"):
        result.backward()


def test_a_print_is_not_repeated(capsys):
    def function(tx, w):
        return tx.fori_loop(0, 2, lambda i, c: (tx.debug.print("step {}", i), c * w)[1], w)

    for way in (plainly, in_one_program):
        way(function, *inputs_for([[2]]))
        assert capsys.readouterr().out == "step 0\nstep 1\n"


def test_an_input_that_changes_before_backward_is_an_error():
    w, x = torch.ones(2, requires_grad=True), torch.ones(2)
    result = tx.fori_loop(0, 3, lambda i, c: c * w * x, w)
    x.add_(1)
    with pytest.raises(tx.Error, match="modified in place"):
        result.sum().backward()


def test_a_history_does_not_keep_its_own_tensor_alive():
    w, out = torch.ones(2, requires_grad=True), torch.zeros(2)
    tx.fori_loop(0, 3, lambda i, c: (out.add_(w), None)[1], None)
    reference = weakref.ref(out)
    out = None
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("wrap", [lambda f: f, tx.compile])
def test_a_second_derivative_through_a_loop(wrap):
    def second(c, w, cf=tx):
        (first,) = torch.autograd.grad(recurrence(cf, c, w).sum() + (w**3).sum(), w, create_graph=True)
        return torch.autograd.grad(first.sum(), w)

    inputs = inputs_for([[3], [3]])
    torch.testing.assert_close(wrap(second)(*inputs), second(*inputs, Python))


def test_a_gradient_through_an_overwritten_start_is_refused():
    w, start = torch.ones(2, requires_grad=True), torch.ones(2)
    tx.fori_loop(0, 3, lambda i, c: c.add_(w) * 2, start)
    with pytest.raises(tx.Error, match="overwrites and then replaces"):
        start.sum().backward()


def test_forward_mode_is_refused():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(tx.Error, match="Forward-mode"):
        tx.compile(lambda x: x * 2)(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))
