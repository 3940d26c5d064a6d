"""Results of a loop or a `cond` on the device that share storage only by the choice or the count of steps."""

import copy
import gc
import random

import pytest
import torch
import ways
from oracle import Python, assert_same

import torch_ext as tx
from torch_ext._base.errors import AliasError
from torch_ext._device import links
from torch_ext._device import storage as storages


def writes_the_result(cf, flag, a, b):
    chosen = cf.cond(flag, lambda: a, lambda: b * 2)
    chosen.add_(10)
    return a, b, chosen


def writes_the_operand(cf, flag, a, b):
    chosen = cf.cond(flag, lambda: a, lambda: b)
    a[1].mul_(3)
    b.copy_(a + 1)
    return a, b, chosen


def overlapping_views_of_a_freed_tensor(cf, flag, a, b):
    base = a + b
    first = cf.cond(flag, lambda x: x[:2], lambda x: x[1:], base)
    second = cf.cond(flag, lambda x: x.t()[1:], lambda x: x[:2] + 1, base)
    del base
    first.neg_()
    second[0].fill_(7)
    return first, second


def row_by_a_tensor(cf, flag, a, b):
    row = cf.cond(flag, lambda: a[b.argmax() % 3], lambda: b[0])
    row.zero_()
    return a, b, row


def through_a_freed_result(cf, flag, a, b):
    x = a
    for _ in range(3):
        x = cf.cond(flag, lambda x: x, lambda x: x + 1, x)
    x.sub_(5)
    return a, x


def results_of_one_loop(cf, flag, a, b):
    x, y = cf.fori_loop(0, flag.long(), lambda i, pair: (pair[1], pair[1]), (a + 0, b + 0))
    x.zero_()
    return x, y


def written_by_a_loop(cf, flag, a, b):
    chosen = cf.cond(flag, lambda: a, lambda: a * 2)

    def step(i, carry):
        chosen[i] = i

    cf.fori_loop(0, 3, step, None)
    return a, chosen


def written_together(cf, flag, a, b):
    chosen = cf.cond(flag, lambda: a, lambda: b)
    torch._foreach_add_([a, chosen], 1)
    chosen.add_(a)
    return a, b, chosen


def copied_deeply(cf, flag, a, b):
    chosen = cf.cond(flag, lambda: a, lambda: b)
    other = copy.deepcopy(chosen)
    chosen.view(torch.int32).bitwise_and_(0x7F800000)
    return a, b, chosen, other


PROGRAMS = [
    writes_the_result,
    writes_the_operand,
    overlapping_views_of_a_freed_tensor,
    row_by_a_tensor,
    through_a_freed_result,
    results_of_one_loop,
    written_by_a_loop,
    written_together,
    copied_deeply,
]


def operands(flag):
    return torch.tensor(flag), torch.arange(9.0).view(3, 3), torch.arange(9.0).view(3, 3) * 2 % 7


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("way", [ways.on_device, ways.device_on_xla])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_later_write_reaches_what_python_shares(program, way, flag):
    assert_same(way(program, *operands(flag)), program(Python, *operands(flag)), tolerance=0)


def test_neither_the_choice_nor_the_write_syncs():
    arguments = [x.to(tx.device()) for x in operands(True)]
    tx.sync()
    tx.metrics.reset()
    a, _, _ = writes_the_result(tx, *arguments)
    assert tx.metrics.counter("executions") == 0
    assert a[0, 0].item() == 10


VIEWS = [lambda x: x, lambda x: x, torch.t, lambda x: x + 1, lambda x: x.as_strided(x.shape, x.stride())]


def random_history(cf, seed, device):
    rng = random.Random(seed)
    held = [(torch.arange(4.0).view(2, 2) + 10 * k).to(device) for k in range(3)]
    for step in range(14):
        x, y, kind = rng.choice(held), rng.choice(held), rng.random()
        if kind < 0.4:
            flag, first, second = torch.tensor(rng.random() < 0.5).to(device), *rng.choices(VIEWS, k=2)
            held.append(cf.cond(flag, lambda x, y, f=first: f(x), lambda x, y, f=second: f(y), x, y))
        elif kind < 0.7:
            x[rng.randrange(2)].add_(step)
        elif kind < 0.85 and len(held) > 2:
            del held[rng.randrange(len(held))]
        else:
            tx.sync()
    return [x.cpu() for x in held]


@pytest.mark.parametrize("seed", range(20))
def test_random_choices_writes_and_syncs(seed):
    assert_same(random_history(tx, seed, tx.device()), random_history(Python, seed, "cpu"), tolerance=0)


@pytest.mark.parametrize("keeps", [False, True])
def test_a_chain_of_choices_stays_short(keeps):
    flag, first = torch.tensor(keeps).to(tx.device()), torch.zeros(3).to(tx.device())
    x = first
    for _ in range(30):
        x = tx.cond(flag, lambda x: x, lambda x: x + 1, x)
        tx.sync()
    gc.collect()
    assert sum(type(found) is links.Memory for found in gc.get_objects()) < 6
    x.fill_(-1)
    assert first[0].item() == (-1 if keeps else 0)


def test_a_storage_whose_links_are_gone_is_written_the_quick_way():
    flag, a, b = (x.to(tx.device()) for x in operands(True))
    tx.cond(flag, lambda: a, lambda: b).sum()
    a.add_(1)
    assert storages.storage_of(a).memory is None


def hidden_written_through_a_choice(flag, device):
    weight = torch.ones(3, device=device, requires_grad=True)
    hidden = weight * 2
    chosen = tx.cond(torch.tensor(flag).to(device), lambda: hidden, lambda: hidden + 1)
    chosen.mul_(5)
    return weight, hidden, chosen


@pytest.mark.parametrize(("flag", "uses_both", "gradient"), [(True, False, 10), (False, False, 10), (False, True, 12)])
def test_a_write_with_a_gradient(flag, uses_both, gradient):
    weight, hidden, chosen = hidden_written_through_a_choice(flag, tx.device())
    (chosen + hidden if uses_both else chosen).sum().backward()
    assert weight.grad.tolist() == [gradient] * 3


def test_a_tensor_whose_history_missed_a_write_is_refused():
    _, hidden, chosen = hidden_written_through_a_choice(True, tx.device())
    with pytest.raises(AliasError, match="used after a write"):
        hidden.sum().item()
    assert chosen.tolist() == [10] * 3


@pytest.mark.parametrize("flag", [False, True])
def test_a_loop_that_writes_one_name_and_reads_the_other_is_refused_only_if_they_are_one(flag):
    flag_there, a, b = (x.to(tx.device()) for x in operands(flag))
    chosen = tx.cond(flag_there, lambda: a, lambda: b)
    total = tx.fori_loop(0, 2, lambda i, total: total + chosen.add_(a).sum(), a.new_zeros(()))
    if flag:
        with pytest.raises(AliasError, match="also uses"):
            total.item()
        assert_same(a.cpu(), operands(flag)[1])
    else:
        assert total.item() == 2 * operands(flag)[2].sum() + 3 * 36
