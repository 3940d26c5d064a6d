"""Replayed ops, repeated steps, updates in place and runs in the background."""

import copy
import os
import random
import sys
import threading
import warnings

import pytest
import torch
from oracle import assert_same
from processes import needs_plain_malloc, run_script
from torch import nn
from torch.nn import functional

import torch_ext as tx
from benchmarks.device_suite import MODELS, trainer
from torch_ext._device import overlap, steps
from torch_ext._device import storage as storages
from torch_ext._frontend import compile as compiling


@pytest.fixture
def device():
    return tx.device()


@pytest.fixture(params=[False, True], ids=["foreground", "background"])
def either_thread(request, monkeypatch):
    monkeypatch.setattr(overlap.Overlap, "start_step", lambda self: request.param)


def own_functions_called(action):
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(os.path.dirname(tx.__file__)):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return names


def address_of(tensor):
    return storages.buffer_of(storages.storage_of(tensor).value).data_ptr()


@pytest.mark.parametrize(
    "op",
    [
        lambda x, k: x.sin(),
        lambda x, k: (x * (k + 0.5) - k - 1).clamp(max=k + 2.0),
        lambda x, k: x.t() @ x[:, 1:],
        lambda x, k: functional.layer_norm(x, (4,)).softmax(0).view(-1),
        lambda x, k: x.addcdiv_(x, x, value=-0.1 * k),
        lambda x, k: torch._foreach_addcmul_([x], [x], [x], [0.25 * k]),
        lambda x, k: torch.cat([x[:0], functional.logsigmoid(x)]),
        lambda x, k: x / torch.tensor(k + 2.0),
        lambda x, k: torch.full((2,), k + 0.5, device=x.device).double(),
    ],
)
def test_an_op_that_has_been_seen_does_not_enter_python(device, op):
    x = torch.rand(4, 4).to(device)
    op(x, 1)
    assert own_functions_called(lambda: op(x, 7)) == []


NUMBERS = [2.5, 0.0, -0.0, 1.0, -1.0, 1e-50, 1 + 1e-12, 3, 0, 1, -7, 300, 7e4, 1e39, 2**40, float("inf"), True, 30011]
WITH_A_NUMBER = {
    "add": lambda x, n: x + n,
    "alpha": lambda x, n: x.add(x, alpha=n),
    "rsub": lambda x, n: n - x,
    "mul_": lambda x, n: x.clone().mul_(n),
    "div": lambda x, n: x / n,
    "floor": lambda x, n: x.div(n, rounding_mode="floor"),
    "addcmul": lambda x, n: x.addcmul(x, x, value=n),
    "lerp": lambda x, n: x.lerp(x * 2, n),
    "clamp": lambda x, n: x.clamp(-2, n),
    "compare": lambda x, n: torch.stack([x < n, x == n, x >= n]),
    "masked_fill": lambda x, n: x.masked_fill(x > 1, n),
    "fill_": lambda x, n: x.clone().fill_(n),
    "full_like": lambda x, n: torch.full_like(x, n),
    "pow": lambda x, n: x**n,
    "foreach": lambda x, n: torch._foreach_mul([x, x], [n, 5 if type(n) is int else 5.0]),
}


def outcome(function, *arguments):
    try:
        return torch.utils._pytree.tree_map(torch.Tensor.cpu, function(*arguments))
    except (RuntimeError, OverflowError):
        return None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.int8])
@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_replay_with_another_number_is_what_recording_it_would_give(device, name, dtype):
    x, op = torch.tensor([-3, 0, 1, 3]).to(dtype), WITH_A_NUMBER[name]
    on_device = x.to(device)
    with tx.options(special_scalars="device_data"):
        for number in NUMBERS:
            recorded = outcome(tx.compile(lambda x: op(x, number), dynamic=False), x)
            replayed = outcome(op, on_device, number)
            assert (replayed is None) == (recorded is None), number
            assert_same(replayed, recorded, 1e-3 if dtype is torch.float16 else 1e-6)


def test_special_numbers_are_told_apart_between_steps(device):
    x = torch.tensor([2.0, -3.0]).to(device)
    for number in (1.0, 0.0, -0.0, -1.0, 4.0, 1.0, 0.5, 1e-50):
        assert_same((1 / (x * number)).cpu(), 1 / (torch.tensor([2.0, -3.0]) * number), 0)


def test_the_default_dtype_is_a_part_of_the_signature(device):
    x = torch.arange(3).to(device)
    assert (x / 2).dtype is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert (x / 2).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_negated_view_is_not_taken_for_a_plain_one(device):
    x = torch.ones(2).to(device)
    assert (x.clone().tolist(), torch._neg_view(x).clone().tolist()) == ([1, 1], [-1, -1])


def test_each_replay_draws_anew(device):
    x = torch.ones(64).to(device)
    torch.manual_seed(1)
    first = [functional.dropout(x).tolist() for _ in range(3)]
    torch.manual_seed(1)
    assert first == [functional.dropout(x).tolist() for _ in range(3)]
    assert first[1] != first[2]


def test_a_foreach_write_is_seen_by_autograd(device):
    for _ in range(2):
        x = torch.ones(2).to(device).requires_grad_()
        loss = x.square().sum()
        with torch.no_grad():
            torch._foreach_mul_([x], 2.0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("name", MODELS)
def test_a_repeated_training_step_builds_no_graph(device, name, either_thread, monkeypatch):
    model, batch = MODELS[name]()
    ours, eager = trainer(model, batch[:4], device), trainer(model, batch[:4], torch.device("cpu"))
    ours(3)
    compiles = tx.metrics.counter("compiles")
    monkeypatch.setattr(tx._C, "LoweringContext", None)
    assert_same(ours(3), eager(6), 1e-3)
    assert tx.metrics.counter("compiles") == compiles


def test_a_row_is_written_in_place(device, either_thread):
    x, rows = torch.zeros(64, 64).to(device), torch.arange(64).to(device)
    address = address_of(x)
    for k in range(4):
        x[k] = k + 1
        x[rows[k + 8 : k + 9]] = torch.ones(1, 64).to(device)
        x.index_add_(0, rows[k + 16 : k + 17], torch.ones(1, 64).to(device))
        tx.sync()
        assert x[k, 0].item() == k + 1
    assert address_of(x) == address
    assert x[:, 0].sum().item() == 10 + 4 + 4


def _context_over(x):
    context = tx.LoweringContext()
    context.build([x.neg()])
    return lambda: context.parameter_id_tensor_mapping()[0]


def _copy_of_storage(x):
    copied = copy.deepcopy(x)
    return copied.cpu


@pytest.mark.parametrize("keep", [lambda x: x.clone().cpu, _copy_of_storage, _context_over])
@pytest.mark.parametrize("is_result", [False, True])
def test_an_old_value_that_can_be_seen_is_kept(device, keep, is_result):
    x = torch.ones(8).to(device)
    if is_result:
        x = x * 1.0
        tx.sync()
    read_old = keep(x)
    x.add_(1)
    tx.sync()
    assert (x.tolist(), read_old().tolist()) == ([2] * 8, [1] * 8)


def test_a_failed_step_has_written_nothing(device, either_thread):
    x, table = torch.zeros(8).to(device), torch.arange(8.0).to(device)

    def step(first, second):
        x.add_(1)
        return [table[torch.tensor([index]).to(device)] for index in (first, second)]

    for _ in range(2):
        step(1, 2)
        tx.sync()
    good, bad = step(3, 8)
    with pytest.raises(IndexError, match=rf"test_steps.py:{step.__code__.co_firstlineno + 2}"):
        tx.sync()
    assert (x.tolist(), good.tolist()) == ([3] * 8, [3])
    with pytest.raises(tx.Error, match="has no value"):
        bad.cpu()


def test_one_op_on_two_lines_names_the_right_one(device):
    table, good, bad = (torch.tensor(x).to(device) for x in ([1.0, 2.0], [0], [5]))
    kept = [table[good]]
    kept.append(table[bad])
    with pytest.raises(IndexError, match=rf"test_steps.py:{sys._getframe().f_lineno - 1}\b"):
        tx.sync()
    assert kept[0].tolist() == [1]


def test_a_sync_returns_while_its_step_runs(device, monkeypatch):
    monkeypatch.setattr(overlap.Overlap, "start_step", lambda self: True)
    x = torch.eye(64).to(device) * 2
    y = x @ x
    tx.sync()
    assert steps._state.running is not None
    assert y.trace().item() == 4 * 64
    y.add_(1)
    tx.sync(wait=True)
    assert steps._state.running is None


@pytest.mark.parametrize("gain", [0.5, 2])
def test_the_faster_way_is_kept(monkeypatch, gain):
    now, chooser, choices = [1.0], overlap.Overlap(), []
    monkeypatch.setattr(overlap.time, "perf_counter", lambda: now[0])
    for _ in range(100):
        choices.append(chooser.start_step())
        now[0] += 1 / gain if choices[-1] else 1
        chooser.end_step()
    assert not choices[0] and set(choices[20:]) == {gain > 1}


@pytest.mark.parametrize("seed", range(12))
def test_random_steps_repeated(device, seed, either_thread):
    actions = [
        lambda a, b, n: a.add_(b, alpha=n),
        lambda a, b, n: a[1].copy_(b[2] * n),
        lambda a, b, n: a.copy_(b.t() + a),
        lambda a, b, n: a.t().mul_(0.5),
        lambda a, b, n: a[1:].copy_(a[:-1].clone()),
        lambda a, b, n: a.copy_((a @ b).tanh()),
        lambda a, b, n: a.index_add_(0, b.argmax(1), b.sin()),
        lambda a, b, n: a.copy_(b),
        lambda a, b, n: torch._foreach_lerp_([a], [b], 0.25),
        lambda a, b, n: a.sub_(b.sum().item() / 64),
        lambda a, b, n: a.copy_(tx.fori_loop(0, 2, lambda i, c: c.cos(), b)),
    ]

    def program(device):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        tensors = [torch.randn(20, 20, dtype=torch.float64).to(device) for _ in range(3)]
        step, kept = [(draw.choice(actions), *draw.sample(range(3), 2)) for _ in range(5)], []
        for repeat in range(5):
            for action, first, second in step:
                action(tensors[first], tensors[second], repeat / 4)
            kept.append(tensors[repeat % 3].clone())
            tx.sync()
        return [x.cpu() for x in tensors + kept]

    assert_same(program(device), program("cpu"), 1e-9)


def test_threads_that_each_step_their_own_tensor(device, either_thread):
    results = {}

    def count(name):
        x = torch.zeros(256).to(device)
        for _ in range(100):
            x.add_(2)
            x[0] -= 1
            tx.sync()
        results[name] = x[:2].tolist()

    threads = [threading.Thread(target=count, args=(k,)) for k in range(3)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert results == {k: [100, 200] for k in range(3)}


def test_a_fork_and_an_exit_wait_for_the_background():
    words = run_script("""
        import os, torch, torch_ext as tx
        from torch_ext._device.overlap import Overlap
        Overlap.start_step = lambda self: True
        torch.set_num_threads(1)
        x = torch.ones(1 << 22).to(tx.device())
        def step():
            x.add_(1)
            tx.sync()
        step(), step()
        if os.fork() == 0:
            step()
            os._exit(int(x.cpu()[-1]))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        step()
    """)
    assert words == ["4"]


@needs_plain_malloc
def test_memory_is_flat_over_many_steps():
    before, after = run_script("""
        import resource, torch, torch_ext as tx
        model = torch.nn.Linear(256, 256).to(tx.device())
        optimizer = torch.optim.AdamW(model.parameters())
        for steps in (100, 900):
            for _ in range(steps):
                optimizer.zero_grad()
                model(torch.ones(8, 256).to(tx.device())).square().mean().backward()
                optimizer.step()
                tx.sync()
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """)
    assert int(after) - int(before) < 2048


def test_calls_that_pile_up_warn_once(device, monkeypatch):
    monkeypatch.setattr(compiling._Recordings, "_has_warned_of_syncs", False)
    layer, x = tx.compile(nn.Tanh()), torch.ones(2).to(device)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(50):
            x = layer(x)
            tx.sync()
        assert not caught
        for _ in range(50):
            x = layer(x)
    assert ["torch_ext.sync()" in str(warning.message) for warning in caught] == [True]
