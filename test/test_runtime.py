"""A running loop: no Python, no GIL, no allocation, and it can be interrupted."""

import gc
import sys
import tracemalloc
import weakref

import pytest
import torch
from processes import run_script

import torch_ext as tx


def test_python_work_and_memory_do_not_grow_with_the_steps():
    function, xs = (
        tx.compile(lambda n, x: tx.fori_loop(0, n, lambda i, c: (c @ xs[i % 4]).softmax(0), x)),
        torch.randn(4, 99, 99),
    )

    def measure(steps):
        arguments, calls = (torch.tensor(steps), xs[0, 0]), []
        tracemalloc.start()
        sys.setprofile(lambda *event: calls.append(None))
        function(*arguments)
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return len(calls), peak

    measure(1)
    few, many = measure(1), measure(20000)
    assert many[0] == few[0]
    assert many[1] < few[1] + 10000


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("carry", ["torch.zeros(())", "torch.zeros(300000)"])
def test_ctrl_c_stops_an_endless_loop(carry, backend):
    output = run_script(f"""
        import os, signal, threading, time, torch, torch_ext as tx

        def interrupt():
            # This thread gets to run only if the loop has released the GIL.
            while tx.metrics.counter("executions") == 0:
                time.sleep(0.01)
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        with tx.options(backend="{backend}"):
            try:
                tx.fori_loop(0, 2, lambda i, x: tx.while_loop(lambda c: c.sum() > -1, torch.cos, x), {carry})
            except KeyboardInterrupt:
                print("interrupted")
            print(tx.fori_loop(0, 4, lambda i, c: c + i, 0).item())
    """)
    assert output == ["interrupted", "6"]


def test_a_daemon_thread_may_be_in_a_loop_at_exit():
    output = run_script("""
        import threading, time, torch, torch_ext as tx

        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        endless = lambda: tx.while_loop(lambda c: c.sum() > -1, torch.cos, torch.zeros(9))
        threading.Thread(target=endless, daemon=True).start()
        while tx.metrics.counter("executions") == 0:
            time.sleep(0.01)
        time.slow = Slow()
        print("done")
    """)
    assert output == ["done"]


def test_import_changes_nothing_in_torch_and_loads_no_compiler():
    output = run_script("""
        import sys, torch

        before = set(dir(torch)), dict(vars(torch.Tensor)), torch.get_rng_state().tolist()
        import torch_ext

        print(before == (set(dir(torch)), dict(vars(torch.Tensor)), torch.get_rng_state().tolist()))
        print(torch._C._get_privateuse1_backend_name(), "llvmlite" in sys.modules)
        torch_ext.fori_loop(0, 2, lambda i, c: c + 1, torch.zeros(2))
        print("torch._dynamo" in sys.modules)
    """)
    assert output == ["True", "privateuseone", "False", "False"]


def test_a_call_keeps_no_tensor_alive():
    gc.disable()
    try:
        captured, argument = torch.ones(5), torch.ones(5)
        references = [weakref.ref(captured), weakref.ref(argument)]
        tx.fori_loop(0, 2, lambda i, c, w=captured: c + w[i], argument)
        function = tx.compile(torch.neg)
        function(torch.ones(5)), function(argument)
        del captured, argument
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
