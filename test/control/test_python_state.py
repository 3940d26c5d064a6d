"""Python state that the body of one of our loop functions changes is carried."""

import copy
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


@pytest.mark.parametrize(
    ("method", "name"), [("rebind_attribute", "h"), ("rebind_buffer", "total"), ("write_buffer", "total")]
)
def test_module_attribute(method, name):
    module = Recurrent()
    twin = copy.deepcopy(module)
    tx.fori_loop(0, 3, getattr(module, method), torch.ones(2))
    for i in range(3):
        getattr(twin, method)(i, torch.ones(2))
    torch.testing.assert_close(getattr(module, name), getattr(twin, name))


def test_closure_variable():
    t = 0.0

    def advance():
        nonlocal t
        t += 0.5
        return t

    assert tx.fori_loop(0, 3, lambda i, c: c + advance(), 0.0) == 3
    assert (t, type(t)) == (1.5, float)


def test_global():
    def body(c):
        global steps_taken
        steps_taken += 1
        return c + 1

    before = steps_taken
    tx.while_loop(lambda c: c < 3, body, 0)
    assert steps_taken == before + 3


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

    before = holders[0]["clock"].t
    tx.fori_loop(0, 3, body, 0)
    assert holders[0]["clock"].t == before + 3


def test_optimizer_setting():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1.0)

    def body(i, c):
        optimizer.param_groups[0]["lr"] *= 0.5
        return c

    tx.fori_loop(0, 3, body, 0)
    assert optimizer.param_groups[0]["lr"] == 0.125


@pytest.mark.filterwarnings("ignore:Detected call")
def test_scheduler_that_changes_the_rate_only_much_later():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 50, gamma=0.5)
    tx.fori_loop(0, 120, lambda i, c: scheduler.step(), None)
    assert (scheduler.last_epoch, scheduler.get_last_lr(), optimizer.param_groups[0]["lr"]) == (120, [0.25], 0.25)


@pytest.mark.parametrize("start", [1.5, torch.tensor(1.5)])
def test_dict_item_that_feeds_the_next_step(start):
    state = {"h": start}

    def body(i, c):
        state["h"] = state["h"] * 2
        return c + state["h"]

    assert tx.fori_loop(0, 3, body, torch.zeros(2)).tolist() == [21, 21]
    assert (state["h"], type(state["h"])) == (12, type(start))


def test_list_that_feeds_the_next_step():
    history = [torch.ones(2)]

    def body(i, c):
        history.append(history[-1] * 2)
        return history[-1]

    assert tx.fori_loop(0, 3, body, torch.zeros(2)).tolist() == [8, 8]
    assert [x.tolist() for x in history] == [[1, 1], [2, 2], [4, 4], [8, 8]]


@pytest.mark.parametrize("taken", [False, True])
def test_rebinding_in_a_branch(taken):
    hits = 0

    def hit():
        nonlocal hits
        hits += 1

    tx.cond(torch.tensor(taken), hit, lambda: None)
    assert hits == taken


def test_a_log_has_an_entry_for_each_step():
    log = []
    tx.fori_loop(0, 100, lambda i, c: log.append("called") or c + 1, torch.zeros(1))
    assert log == ["called"] * 100


def test_print_runs_at_each_step(capsys):
    tx.fori_loop(0, 2, lambda i, c: print(i, f"{c.sum():.2f}", c) or c + 1, torch.zeros(2))
    assert capsys.readouterr().out == "0 0.00 tensor([0., 0.])\n1 2.00 tensor([1., 1.])\n"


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
def test_recorded_value_after_its_recording(use):
    kept = []
    tx.lower(lambda x: tx.fori_loop(0, 1, lambda i, c: c, kept.append(x * 2) or x), torch.ones(2))
    assert len(kept) == 1
    for value in kept:
        with pytest.raises(tx.Error, match="after the loop"):
            use(value)


def test_changed_python_variable_is_never_stale():
    results = []
    for scale, function in ((2.0, torch.neg), (3.0, torch.neg), (3.0, torch.abs)):
        results.append(tx.fori_loop(0, 1, lambda i, c: function(c) * scale, torch.ones(())).item())
    assert results == [-2, -3, 3]


@pytest.mark.parametrize("eager", [False, True])
def test_a_write_through_the_result_of_cond_in_a_loop(eager):
    x = torch.ones(2)

    def body(i, c):
        chosen = tx.cond(x.sum() > 0, lambda: x, lambda: c + 1)
        chosen[0] *= 2
        return chosen

    with tx.options(eager=eager):
        assert tx.fori_loop(0, 3, body, torch.zeros(2)).tolist() == x.tolist() == [8, 1]
