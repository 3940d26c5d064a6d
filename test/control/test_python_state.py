"""Python state that a body changes is an error that names it, never a different answer."""

import dataclasses
import types

import pytest
import torch

import torch_ext as tx

steps_taken = 0


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(2, 2)
        self.h = torch.ones(2)
        self.register_buffer("total", torch.zeros(2))

    def rebind_attribute(self, i, c):
        self.h = self.cell(self.h)
        return c

    def rebind_buffer(self, i, c):
        self.total = self.total + c
        return c

    def write_buffer(self, i, c):
        self.total += c
        return c


@pytest.mark.parametrize(("method", "name"), [("rebind_attribute", "h"), ("rebind_buffer", "total")])
def test_module_attribute(method, name):
    module = Recurrent()
    before = getattr(module, name)
    with pytest.raises(tx.Error, match=rf"self\.{name}"):
        tx.fori_loop(0, 3, getattr(module, method), torch.ones(2))
    assert getattr(module, name) is before


def test_augmented_assignment_to_a_tensor_is_a_write():
    module = Recurrent()
    tx.fori_loop(0, 3, module.write_buffer, torch.ones(2))
    assert module.total.tolist() == [3, 3]


def test_closure_variable():
    t = 0.0

    def advance():
        nonlocal t
        t += 0.1
        return t

    with pytest.raises(tx.Error, match="rebinds t,"):
        tx.fori_loop(0, 3, lambda i, c: c + advance(), 0.0)
    assert t == 0


def test_global():
    def body(c):
        global steps_taken
        steps_taken += 1
        return c + 1

    with pytest.raises(tx.Error, match="steps_taken"):
        tx.while_loop(lambda c: c < 3, body, 0)
    assert steps_taken == 0


@dataclasses.dataclass(slots=True)
class Slotted:
    t: float = 0.0


class Plain:
    t = 0.0

    def __init__(self):
        self.t = 0.0


def tensor_with_attribute():
    tensor = torch.ones(1)
    tensor.t = 0.0
    return tensor


@pytest.mark.parametrize(
    "make", [Slotted, Plain, tensor_with_attribute, lambda: Plain, lambda: types.SimpleNamespace(t=0.0)]
)
def test_object_attribute(make):
    holders = [{"clock": make()}]

    def body(i, c):
        holders[0]["clock"].t += 1
        return c

    with pytest.raises(tx.Error, match=r"\.t,"):
        tx.fori_loop(0, 3, body, 0)


def test_optimizer_setting():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)

    def body(i, c):
        optimizer.param_groups[0]["lr"] *= 0.5
        return c

    with pytest.raises(tx.Error, match=r"optimizer.param_groups\[0\]\['lr'\]"):
        tx.fori_loop(0, 3, body, 0)
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.filterwarnings("ignore:Detected call")
def test_scheduler_that_changes_the_rate_only_much_later():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1), 50)
    with pytest.raises(tx.Error, match="last_epoch"):
        tx.fori_loop(0, 100, lambda i, c: scheduler.step(), None)
    assert scheduler.last_epoch == 0


@pytest.mark.parametrize("start", [1.5, torch.ones(2)])
def test_dict_item_that_feeds_the_next_step(start):
    state = {"h": start}

    def body(i, c):
        state["h"] = state["h"] * 2
        return c + state["h"]

    with pytest.raises(tx.Error, match=r"state\['h'\]"):
        tx.fori_loop(0, 3, body, torch.zeros(2))


def test_list_that_feeds_the_next_step():
    history = [torch.ones(2)]

    def body(i, c):
        history.append(history[-1] * 2)
        return history[-1]

    with pytest.raises(tx.Error, match=r"history\[1\]"):
        tx.fori_loop(0, 3, body, torch.zeros(2))


def test_rebinding_in_a_branch():
    hits = 0

    def hit():
        nonlocal hits
        hits += 1

    with pytest.raises(tx.Error, match="hits"):
        tx.cond(torch.tensor(False), hit, lambda: None)


def test_a_log_is_filled_only_while_recording(capsys):
    log = []

    def body(i, c):
        log.append("called")
        return c + torch.tensor([1.0])

    assert tx.fori_loop(0, 100, body, torch.zeros(1)).item() == 100
    assert log == ["called"]


def test_print_shows_types(capsys):
    tx.fori_loop(0, 100, lambda i, c: print(i, f"{c.sum():.2f}", c) or c, torch.zeros(3))
    assert capsys.readouterr().out == "<recorded int64[]> <recorded float32[]> <recorded float32[3]>\n"


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + 1,
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.sum().item(),
        lambda x: bool(x.sum()),
        lambda x: torch.ones(2).add_(x),
        lambda x: tx.fori_loop(0, 1, lambda i, c: c + x, torch.ones(2)),
    ],
)
def test_recorded_value_after_its_loop(use):
    kept = []
    tx.fori_loop(0, 3, lambda i, c: kept.extend((i, c * 2)) or c, torch.ones(2))
    for value in kept:
        with pytest.raises(tx.Error, match="after the loop"):
            use(value)


def test_changed_python_variable_is_never_stale():
    results = []
    for scale, function in ((2.0, torch.neg), (3.0, torch.neg), (3.0, torch.abs)):
        results.append(tx.fori_loop(0, 1, lambda i, c: function(c) * scale, torch.ones(())).item())
    assert results == [-2, -3, 3]
