"""Threads, forks and the memory of a process that runs for long."""

import concurrent.futures
import gc
import threading
import weakref

import torch
from oracle import Python, assert_same
from processes import needs_plain_malloc, run_script

import torch_ext as tx
from torch_ext._backend import cache


def test_eight_threads_compile_and_run_at_once():
    start, weight = threading.Barrier(8), torch.randn(300, 300) / 20
    shared = tx.compile(lambda x: tx.fori_loop(0, 3, lambda i, c: (c @ weight).sin() + i, x))

    def program(cf, x):
        x = x.detach().requires_grad_()
        y = cf.fori_loop(0, 3, lambda i, c: c.sin() * i + c[i], x)
        return y, torch.autograd.grad(y.sum(), x)

    def work(number):
        generator = torch.Generator().manual_seed(number)
        start.wait()
        for rows in (100, 7 + number, 100):
            x = torch.randn(rows, 300, generator=generator)
            assert_same(shared(x), Python.fori_loop(0, 3, lambda i, c: (c @ weight).sin() + i, x), 1e-4)
            with tx.options(backend="xla" if number == 0 else "native"):
                assert_same(program(tx, x), program(Python, x), 1e-4)
            assert_same(tx.fori_loop(0, 2, lambda i, c: c * 2, x.to(tx.device())) + number, x * 4 + number)
        return number

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == list(range(8))


def test_forked_child_runs_parallel_kernels():
    output = run_script("""
        import os, torch, torch_ext as tx

        x = torch.zeros(20000)
        function = tx.compile(lambda x: tx.fori_loop(0, 50, lambda i, c: c.sin().tanh().cos() * 0 + 1, x)[-1])
        function(x)
        if os.fork() == 0:
            os._exit(int(function(x)))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert output == ["1"]


def test_child_forked_while_another_thread_compiles_and_syncs():
    output = run_script("""
        import itertools, os, signal, threading, time, torch, torch_ext as tx

        def total(size, device):
            return int(tx.fori_loop(0, 4, lambda i, c: c.abs() + i, torch.zeros(size, device=device))[0])

        def work():
            for size in itertools.takewhile(lambda _: not done, itertools.count(3)):
                total(size, "ext")

        done = total(1, tx.device()) != 6
        (thread := threading.Thread(target=work)).start()
        for _ in range(5):
            time.sleep(0.03)
            if os.fork() == 0:
                signal.alarm(60)
                os._exit(total(2, "cpu") + total(2, "ext"))
            print(os.waitstatus_to_exitcode(os.wait()[1]))
        done = True
    """)
    assert output == ["12"] * 5


def test_a_program_that_leaves_the_cache_frees_its_machine_code(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAMS", 2)
    libraries = []
    for rank in range(1, 6):
        tx.fori_loop(0, 2, lambda i, c: c + i, torch.zeros([2] * rank))
        libraries.append(weakref.ref(next(reversed(cache._programs.values())).library))
    gc.collect()
    assert [library() is None for library in libraries] == [True, True, True, False, False]


@needs_plain_malloc
def test_memory_stays_flat():
    output = run_script("""
        import gc, resource, torch, torch_ext as tx

        def growth(call, first, rest):
            sizes = []
            for numbers in (range(1, first), range(first, first + rest)):
                for number in numbers:
                    call(number)
                    # Python 3.13 collects so seldom that its heap would grow, and it does not shrink again.
                    if number % (rest // 5) == 0:
                        gc.collect()
                gc.collect()
                sizes.append(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
            print((sizes[1] - sizes[0]) >> 10)

        function, x = tx.compile(lambda x, rate: tx.fori_loop(0, 2, lambda i, c: c * rate + i, x)), torch.ones(9)
        growth(lambda number: function(x, number / 7), 1000, 100_000)
        each_size = tx.compile(lambda x: tx.fori_loop(0, 2, lambda i, c: c + i, x), dynamic=False)
        growth(lambda number: each_size(torch.zeros(number)), 700, 1300)
        print(tx.metrics.counter("compiles"))
    """)
    calls, programs, compiles = map(int, output)
    assert calls < 1024 and programs < 8192 and compiles >= 2000, output
