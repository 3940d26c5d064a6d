"""torch's own tracers, modes and odd inputs, around and inside our calls."""

import signal

import pytest
import torch
from processes import run_script
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as tx


def power(x):
    return tx.fori_loop(0, 3, lambda i, c: c @ x, x)


def test_export_sees_the_plain_python():
    class Model(torch.nn.Module):
        def forward(self, x):
            return tx.compile(power)(x)

    x = torch.rand(2, 2)
    assert_close(torch.export.export(Model(), (torch.eye(2),)).module()(x), x.matrix_power(4))


def test_a_mode_sees_each_op():
    with FlopCounterMode(display=False) as counter:
        power(torch.eye(2))
    assert counter.get_total_flops() == 3 * 16 and "under a dispatch mode" in tx.metrics.report()


def test_a_transform_sees_each_op():
    xs = torch.rand(3, 2, 2)
    assert_close(torch.vmap(tx.compile(power))(xs), xs.matrix_power(4))


def test_a_captured_subclass_keeps_its_meaning():
    class Halving(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result / 2 if func is torch.Tensor.add else result

    step = torch.ones(2).as_subclass(Halving)
    assert tx.fori_loop(0, 2, lambda i, c: c.add(step), torch.zeros(2)).tolist() == [0.75, 0.75]


def test_torch_compile_still_compiles_what_a_recording_has_called():
    graphs = []
    inner = torch.compile(lambda x: x.sin() + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    tx.compile(inner)(torch.ones(2))
    assert_close(inner(torch.zeros(2)), torch.ones(2))
    assert len(graphs) == 1


def test_a_container_that_holds_itself():
    cycle = [torch.ones(1)]
    cycle.append(cycle)
    with pytest.raises(tx.Error, match="holds itself"):
        tx.fori_loop(0, 2, lambda i, c: c, cycle)
    with pytest.raises(tx.Error, match="holds itself"):
        tx.compile(lambda x: x[0])(cycle)


@pytest.mark.parametrize("body", [lambda i, c: c + 1, lambda i, c: c])
def test_a_carry_that_no_memory_holds(body):
    with pytest.raises(tx.Error, match=r"memory|limit"):
        tx.fori_loop(0, 2, body, torch.zeros(1).expand(2**55))


@pytest.mark.parametrize("body", ["c", "c * 1"])
def test_a_loop_whose_carry_never_changes_never_ends(body):
    printed = run_script(f"""
        import signal, torch, torch_ext as tx
        tx.while_loop(lambda c: c < 1, lambda c: c + 1, torch.zeros(()))
        signal.signal({int(signal.SIGALRM)}, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
        try:
            tx.while_loop(lambda c: c < 1, lambda c: {body}, torch.zeros(()))
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert printed == ["interrupted"]


def test_the_device_warns_beside_cuda():
    printed = run_script("""
        import warnings, torch, torch_ext as tx
        torch.cuda.is_available = lambda: True
        with warnings.catch_warnings(record=True) as caught:
            tx.device()
        print(*(warning.message for warning in caught))
    """)
    assert "CUDA" in printed
