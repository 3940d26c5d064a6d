"""Tensors on the lazy device behave as those on the CPU do."""

import copy
import io
import pickle
import re
import threading

import pytest
import torch
from oracle import assert_same
from processes import run_script
from torch import nn
from torch._higher_order_ops import scan

import torch_ext as tx


@pytest.fixture(scope="module")
def device():
    return tx.device()


def same_on_both(program, tolerance=1e-5):
    """`program(device)` gives the same with the CPU and with ours."""
    torch.manual_seed(0)
    expected = program(torch.device("cpu"))
    torch.manual_seed(0)
    assert_same(program(tx.device()), expected, tolerance)


def test_ops_wait_until_a_value_is_needed(device):
    x = torch.arange(3.0, device="ext")
    y = (x + 1) * torch.ones(3).to(device)
    assert (y.device, y.shape, tx.metrics.counter("executions")) == (device, (3,), 0)
    assert y.tolist() == [1, 2, 3]
    assert x.tolist() == [0, 1, 2]
    assert tx.metrics.counter("executions") == 1


def test_equal_steps_compile_once(device):
    w = torch.ones(3).to(device)
    for step in range(5):
        w = w * 0.9 + (step + 2.0)
        tx.sync()
    assert (tx.metrics.counter("compiles"), tx.metrics.counter("executions")) == (1, 5)


def _write_after_read(device):
    a, b = torch.ones(2, device=device), torch.randn(2).to(device)
    c = a + b
    b += 1
    return b.cpu(), c.cpu()


def _view_across_a_sync(device):
    x = torch.randn(3, 4).to(device) * 2
    row, column = x[1], x[:, 2]
    tx.sync()
    row.add_(1)
    first = column.cpu().clone()
    column.zero_()
    return first, x, row


def _transposed_write(device):
    x = torch.randn(2, 3).to(device)
    x.t().mul_(2)
    return x


def _pending_carry(device):
    x = torch.randn(3).to(device)
    return tx.fori_loop(0, 3, lambda i, c: c * x, -x), x


def _upload_is_a_copy(device):
    source, scale = torch.ones(3), torch.tensor(2.0)
    x = source.to(device, copy=True)
    y = x * scale
    z = tx.fori_loop(0, 2, lambda i, c: c * scale, x)
    source.zero_(), scale.zero_()
    x.to("cpu", copy=True).zero_()
    return x, y, z


def _clone_is_a_copy(device):
    x = torch.randn(3).to(device)
    y, z = x.clone(), torch.empty_like(x).copy_(x)
    x.add_(1)
    tx.sync()
    z.mul_(2)
    return x, y, z


def _strides(device):
    x = torch.randn(2, 3, 4, 5).to(device, memory_format=torch.channels_last)
    results = [x, x + 1, x.mT.clone(), x[:, ::2].sin(), torch.randn(4, 3).T.to(device), x.contiguous()]
    tx.sync()
    return (
        results,
        [str(result.stride()) for result in results],
        x.cpu().is_contiguous(memory_format=torch.channels_last),
    )


def _strided_storage(device):
    x = torch.empty_strided((2, 3), (7, 2), device=device).fill_(1)
    windows = torch.arange(8.0, device=device).unfold(0, 3, 2)
    base = torch.arange(6.0, device=device)
    base.as_strided((2, 2), (3, 1), 1).neg_()
    return x, windows * 2, base, base[:, None].expand(6, 2) + 1


def _set_and_data(device):
    x, y = torch.zeros(2, device=device), torch.randn(2, 2).to(device)
    p = nn.Parameter(torch.ones(3, device=device))
    x.set_(y[1]).add_(1)
    p.data = y[0]
    p.data.mul_(2)
    return x, y, p


def _resize_and_out(device):
    x, out = torch.arange(4.0, device=device), torch.empty(0, device=device)
    torch.add(x, 1, out=out)
    values, positions = torch.sort(-x, out=(x.new_empty(0), x.new_empty(0, dtype=torch.long)))
    return x.clone().resize_(2, 3)[0], x.clone().resize_(1, 2), out, values, positions


def _other_dtypes(device):
    z = torch.randn(3, dtype=torch.complex64).to(device)
    z.real.mul_(2)
    x = torch.randn(4).to(device) + 1
    x.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    return z.conj() * z, z.conj().cpu(), z.conj().imag.clone(), x, x.view(torch.uint8) // 2, x.half() * 2


def _data_dependent_shapes(device):
    x = torch.randn(9).to(device)
    x[x < -1] = 0
    x[x > 0] *= 2
    return (
        x[x > 0],
        x.nonzero(),
        x.sign().unique(),
        x[x.argmax()],
        bool(x.sum() > 0),
        torch.equal(x, x),
        x[torch.tensor([1, 3])],
    )


def _empty(device):
    x = torch.zeros(0, 3, device=device)
    return x + 1, x.sum(0), torch.cat([x, torch.ones(1, 3, device=device)]), torch.tensor([], device=device)


def _loop_with_tensors_from_both(device):
    log, x = torch.zeros(3), torch.randn(2).to(device)

    def body(i, c):
        log[i] = c[0].sum().cpu()
        return c[0] + c[1].to(device), c[1] + 1

    result = tx.fori_loop(0, 3, body, (x, torch.ones(2)))
    return result, log, result[1].device.type


@pytest.mark.parametrize(
    "program",
    [
        *(
            _write_after_read,
            _view_across_a_sync,
            _transposed_write,
            _pending_carry,
            _upload_is_a_copy,
            _clone_is_a_copy,
        ),
        *(_strides, _strided_storage, _set_and_data, _resize_and_out, _other_dtypes, _data_dependent_shapes, _empty),
        _loop_with_tensors_from_both,
    ],
)
def test_same_as_the_cpu(program):
    same_on_both(program)


def test_decompositions_that_lead_back_to_their_op():
    same_on_both(lambda device: torch.special.log_ndtr(torch.randn(5).to(device)))


def test_printing(device):
    x = torch.tensor([1.5, 2.0]).to(device) * 2
    assert repr(x) == "tensor([3., 4.], device='ext:0')"
    assert f"{x.sum():.1f}" == "7.0"
    assert tx.metrics.counter("compiles") == 2


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model


def _saved_and_loaded(thing, **kwargs):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), **kwargs)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: _saved_and_loaded(x, weights_only=False)])
def test_copies_keep_values_ties_and_views(device, duplicate):
    model, tokens = tied_model(), torch.tensor([1, 4])
    expected = model(tokens)
    model.to(device)
    assert model[2].weight is model[0].weight
    base = torch.arange(6.0, device=device).view(2, 3).T * 2
    twin, twin_base, twin_row = duplicate((model, base, base[1]))
    model[0].weight.data.zero_()
    twin_row.zero_()
    assert twin[2].weight is twin[0].weight
    assert twin_base.device == device
    assert_same(twin(tokens.to(device)), expected)
    assert (twin_base.tolist(), base[1].tolist()) == ([[0, 6], [0, 0], [4, 10]], [2, 8])
    assert twin.cpu()[2].weight is twin[0].weight


def test_state_dict_moves_both_ways(device):
    ours, theirs = tied_model().to(device), tied_model()
    theirs.load_state_dict(_saved_and_loaded(ours.state_dict(), map_location="cpu"))
    assert_same(theirs.state_dict(), ours.cpu().state_dict(), tolerance=0)
    ours.to(device).load_state_dict(_saved_and_loaded(tied_model().state_dict(), map_location=device))
    assert_same(pickle.loads(pickle.dumps(ours[1].bias + 1)), torch.ones(4))


MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 4)), (3, 4)),
    "conv": (
        lambda: nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Flatten()),
        (3, 2, 6, 6),
    ),
    "lstm": (lambda: nn.LSTM(4, 4), (3, 4)),
    "gru": (lambda: nn.GRU(4, 4), (3, 4)),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), (3, 4)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "optimiser",
    [lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3)],
    ids=["sgd", "adamw"],
)
def test_training(name, optimiser):
    def train(device):
        make, shape = MODELS[name]
        model = make().to(device)
        steps, x, labels = (
            optimiser(model.parameters()),
            torch.randn(shape).to(device),
            torch.tensor([0, 3, 1], device=device),
        )
        for _ in range(4):
            steps.zero_grad()
            output = model(x)
            nn.functional.cross_entropy(output[0] if isinstance(output, tuple) else output, labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            steps.step()
            tx.sync()
        return model.state_dict()

    same_on_both(train, tolerance=1e-3)
    assert tx.metrics.counter("compiles") <= 3, tx.metrics.report()


def test_exception_in_a_backward_hook(device):
    def hook(gradient):
        raise KeyError("mine")

    w = torch.ones(2, device=device, requires_grad=True)
    y = w * 2
    y.register_hook(hook)
    with pytest.raises(KeyError, match="mine"):
        y.sum().backward()
    (w * 3).sum().backward()
    assert w.grad.tolist() == [3, 3]


def test_backward_in_other_threads(device):
    gradients = {}

    def work(k):
        w = torch.ones(2, device=device, requires_grad=True)
        for _ in range(10):
            (w * k).sum().backward()
            gradients[k] = w.grad.tolist()

    threads = [threading.Thread(target=work, args=(k,)) for k in (2, 3, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert gradients == {k: [10 * k] * 2 for k in (2, 3, 4)}


def test_checkpoint_replays_dropout(device):
    w = torch.ones(50, device=device, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(lambda x: nn.functional.dropout(x, 0.5) * x, w, use_reentrant=False)
    y.sum().backward()
    assert_same(w.grad, 2 * y.cpu())


@pytest.mark.parametrize("draw", [torch.rand_like, torch.poisson])
def test_seed_counts_when_the_draw_is_recorded(device, draw):
    x, draws = torch.full((20,), 5.0, device=device), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        draws.append(draw(x))
    assert draws[0].tolist() == draws[2].tolist() != draws[1].tolist()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: x + torch.ones(2), "one device"),
        (lambda x: torch.cat([torch.ones(2), x]), "one device"),
        (lambda x: torch.zeros(()).add_(x.sum()), "one device"),
        (lambda x: tx.fori_loop(0, 2, lambda i, c: c + torch.ones(2), x), "one device"),
        (lambda x: x.to("ext:1"), "no device ext:1"),
        (lambda x: torch.ones(2, device="ext:1"), "no device ext:1"),
        (lambda x: x + x.new_ones(3), "[2] and [3]"),
        (lambda x: tx.scalar("1"), "Python number"),
        (lambda x: tx.scalar(1, []), "cannot have the dtype"),
        (lambda x: tx.scalar(300, torch.int8), "overflow"),
    ],
)
def test_mistakes(device, mistake, words):
    with pytest.raises(tx.Error, match=re.escape(words)):
        mistake(torch.ones(2, device=device))


def test_failure_loses_only_what_depends_on_it(device):
    table, bad = torch.arange(3.0, device=device), torch.tensor([7], device=device)
    wrong = table[bad] + 1
    table.index_fill_(0, bad, 9)
    unrelated = torch.ones(2, device=device) * 2
    for _ in range(2):
        with pytest.raises(IndexError, match=r"Index 7 .*test_device\.py"):
            tx.sync()
    assert (unrelated.tolist(), table.tolist()) == ([2, 2], [0, 1, 2])
    for use in (wrong.cpu, wrong.neg):
        with pytest.raises(tx.Error, match="IndexRangeError"):
            use()
    assert wrong.copy_(torch.ones(1)).tolist() == [1]


def test_a_program_that_never_syncs(device):
    x = torch.zeros(4, device=device)
    for _ in range(1_000_000):
        x = x + 1.0
    assert x.tolist() == [1_000_000] * 4
    assert tx.metrics.counter("executions") >= 2 * tx.metrics.counter("compiles") > 2


def test_uploads_do_not_pile_up(device):
    total, batch = torch.zeros((), device=device), torch.ones(8 << 20)
    for _ in range(20):
        total += batch.to(device)[0]
    assert tx.metrics.counter("executions") >= 2
    assert total.item() == 20


def test_report_names_the_line_that_forced_a_sync_and_why_it_compiled(device, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_EXT_DEBUG", "1")
    for dtype in (torch.float32, torch.float64):
        torch.ones(2, dtype=dtype).to(device).sum().item()
    for text in (tx.metrics.report(), capsys.readouterr().err):
        assert re.search(r"sync for a Python number at test_device\.py:\d+", text)
        assert re.search(
            r"it has `parameter float64\[2]` from test_device\.py:\d+ where the last had `parameter float32\[2]`", text
        )


def test_compile_on_the_device(device):
    linear, x = nn.Linear(2, 2), torch.randn(2)
    expected, function = linear(x), tx.compile(linear)
    assert_same(function(x), expected)
    linear.to(device)
    assert_same(function(x.to(device)), expected)
    assert_same(tx.compile(lambda x: linear(x.to(device)))(x), expected)


def _torch_while(x, w):
    return torch.while_loop(lambda n, h: n > 0, lambda n, h: (n - 1, (h @ w).tanh()), (x.new_full((), 3).long(), x))


def _torch_cond(x, w):
    return torch.cond(x.sum() > 0, lambda h: h @ w, lambda h: -h, (x,))


def _torch_scan(x, w):
    return scan(lambda h, row: (h * row + 1, h.sum()), x, w)


@pytest.mark.parametrize(
    ("program", "region"), [(_torch_while, "while"), (_torch_cond, "cond"), (_torch_scan, "while")]
)
def test_torchs_own_control_flow_is_one_region(device, program, region):
    x, w = torch.randn(3), torch.randn(3, 3)
    expected = program(x, w)
    result = program(x.to(device), w.to(device))
    context = tx.LoweringContext()
    context.build(result if isinstance(result, tuple) else [result])
    assert (context.ir_text().count(f"= {region}("), tx.metrics.counter("executions")) == (1, 0)
    assert_same(result, expected)
    assert_same(tx.compile(program)(x, w), expected)


def test_gradient_through_torchs_loop(device):
    w = torch.randn(3, 3, requires_grad=True)
    expected = torch.autograd.grad((((torch.ones(3) @ w).tanh() @ w).tanh() @ w).tanh().sum(), w)
    assert_same(torch.autograd.grad(_torch_while(torch.ones(3, device=device), w.to(device))[1].sum(), w), expected)


def test_ctrl_c_drops_the_endless_loop_and_keeps_the_rest():
    output = run_script("""
        import signal, torch, torch_ext as tx

        x = torch.ones(2, device=tx.device()) * 2
        endless = tx.while_loop(lambda c: c.sum() > -9, torch.cos, x)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(2)
        try:
            tx.sync()
        except KeyboardInterrupt:
            print(x.sum().item())
    """)
    assert output == ["4.0"]


@pytest.mark.parametrize("backward_first", [False, True])
def test_cpu_code_still_works(backward_first):
    output = run_script(f"""
        import os, torch, torch_ext as tx
        from torch.utils.checkpoint import checkpoint
        from torch.utils.data import DataLoader

        w = torch.ones(2, requires_grad=True)
        if {backward_first}:
            w.sum().backward()
        torch.ones(2, device=tx.device(), requires_grad=True).sum().backward()
        w.grad = None
        for batch in DataLoader(torch.ones(4, 2), batch_size=2, num_workers=1, pin_memory=True):
            for reentrant in (False, True):
                checkpoint(lambda x: (x * batch).sum(), w, use_reentrant=reentrant).backward()
        with torch.random.fork_rng():
            torch.rand(1)
        torch.optim.Adam([w]).step()
        if os.fork() == 0:
            w.sum().backward()
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), w.grad[0].item(), len(torch.UntypedStorage(3)))
        backend = "inductor" if {backward_first} else "aot_eager"
        print(torch.compile(lambda x: x.cos() + 1, backend=backend)(torch.zeros(1)).item())
    """)
    assert output == ["7", "8.0", "3", "2.0"]


def test_a_generator_on_the_device(device):
    generator = torch.Generator(device=device).manual_seed(3)
    assert isinstance(generator, torch.Generator) and generator.device == device
    assert torch.Generator().device.type == "cpu"
    state = generator.get_state()
    first = torch.randn(4, device=device, generator=generator), torch.ones(4).to(device).uniform_(generator=generator)
    generator.set_state(state)
    assert_same(first, (torch.randn(4, generator=generator), torch.ones(4).uniform_(generator=generator)), 0)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_embedding_has_a_dense_gradient(kind):
    def program(device):
        table = kind(5, 3, sparse=True).to(device)
        table(torch.tensor([[1, 1, 4]]).to(device)).square().sum().backward()
        assert table.weight.grad.is_sparse == (device.type == "cpu")
        return table.weight.grad.to_dense()

    same_on_both(program)
