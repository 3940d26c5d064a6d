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

    measure(1), measure(1)  # the second call prepares the path of repeated ones
    few, many = measure(1), measure(20000)
    assert many[0] == few[0]
    assert many[1] < few[1] + 10000


ENDLESS = """
    def in_a_counted_loop():
        tx.fori_loop(0, 2, lambda i, x: tx.while_loop(lambda c: c.sum() > -1, torch.cos, x), torch.zeros(()))

    def with_large_steps():
        tx.while_loop(lambda c: c.sum() > -1, torch.cos, torch.zeros(300000))

    def counted():
        tx.fori_loop(0, 10**15, lambda i, c: c.cos(), torch.zeros(3))

    def counted_to_a_tensor():
        tx.compile(lambda n: tx.fori_loop(0, n * 2, lambda i, c: c.sin(), torch.ones(3)))(torch.tensor(10**15))

    def counted_twice():
        tx.fori_loop(0, 10**6, lambda i, x: tx.fori_loop(0, i, lambda j, c: c.cos(), x), torch.zeros(3))

    def around_a_counted_loop_in_a_branch():
        inner = lambda x: tx.fori_loop(0, 10**6, lambda j, c: c.cos(), x)
        tx.while_loop(lambda c: c > -1, lambda c: tx.cond(c < 9, inner, torch.neg, c), torch.zeros(()))

    def with_a_fallback_in_the_cond():
        tx.while_loop(lambda c: c.lgamma().sum() > -9, torch.cos, torch.ones(3))

    def with_a_print_that_never_runs():
        holds = lambda c: tx.cond(c > 9, lambda: tx.debug.print("{}", c), lambda: None) or c > -1
        tx.while_loop(holds, torch.cos, torch.zeros(()))

    loops = [in_a_counted_loop, with_large_steps, counted, counted_to_a_tensor, counted_twice,
             around_a_counted_loop_in_a_branch, with_a_fallback_in_the_cond, with_a_print_that_never_runs]
"""


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_ctrl_c_stops_an_endless_loop(backend):
    output = run_script(f"""{ENDLESS}
    import os, signal, threading, time, torch, torch_ext as tx
    from torch_ext._backend import xla

    def interrupt(has_started):
        # This thread gets to run only if the loop has released the GIL.
        while not has_started():
            time.sleep(0.01)
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)

    runs, run = [], xla.Executable.run
    xla.Executable.run = lambda *arguments: runs.append(None) or run(*arguments)
    count = (lambda: len(runs)) if "{backend}" == "xla" else (lambda: tx.metrics.counter("executions"))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tx.options(backend="{backend}"):
        for loop in loops:
            threading.Thread(target=interrupt, args=[lambda before=count(): count() > before]).start()
            try:
                loop()
            except KeyboardInterrupt:
                print("interrupted", tx.fori_loop(0, 4, lambda i, c: c + i, 0).item())
    """)
    assert output == ["interrupted", "6"] * 8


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
