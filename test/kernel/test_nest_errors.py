"""Mistakes in a nest that is written by hand."""

import pytest
import torch

import torch_ext as tx
from torch_ext import kernel

N, M = kernel.size("N"), kernel.size("M")
A = kernel.input("A", (2 * N, N))
P = kernel.compute("P", (2 * N, N), lambda r, c: A[r, c] * 2)
Q = kernel.compute("Q", N, lambda i: kernel.sum(N, lambda k: P[i, k]))
C = kernel.compute("C", (N, N), lambda i, j: P[2 * i, j] + Q[i])


def scheduled(*steps):
    nest = kernel.Nest(A, C)
    for method, *arguments in steps:
        getattr(nest, method)(*arguments)
    return nest.plan()


def run(*tensors, **sizes):
    return kernel.Nest(A, C)(*tensors, **sizes)


def reader(element, extent=N):
    x = kernel.input("x", extent)
    return kernel.Nest(x, kernel.compute("y", extent, lambda i: element(x, i)))


def leak_a_variable():
    leaked = []
    kernel.compute("first", N, lambda i: leaked.append(i) or 0)
    kernel.compute("second", N, lambda j: leaked[0] + j)


def nest_deeply():
    value = A[0, 0]
    for _ in range(2000):
        value = value + 1


def read_without_a_bound():
    counts = kernel.input("counts", N, torch.int64)
    endless = kernel.compute("endless", None, lambda k: k)
    kernel.Nest(counts, kernel.compute("out", N, lambda i: endless[counts[i]])).plan()


MISTAKES = {
    r"A: float32\[2\*N, N\] needs 2 indices, but got 1": lambda: A[0],
    "cannot be an index of A": lambda: A[0, :],
    r"float32> cannot be an index": lambda: A[0, A[0, 0]],
    "cannot iterate over A": lambda: list(A),
    "no truth value": lambda: kernel.compute("X", N, lambda i: min(i, 3)),
    "not a Python number": lambda: range(N),
    "got a Tensor": lambda: A[0, 0] + torch.ones(()),
    "got a NoneType": lambda: kernel.compute("X", N, lambda i: None),
    "a positive int, but got N and M": lambda: N % M,
    "a positive int, but got N and 0": lambda: N // 0,
    "300 does not fit in torch.uint8": lambda: kernel.input("X", (), torch.uint8)[()] + 300,
    "cannot compute on torch.float16": lambda: kernel.input("X", 3, torch.float16),
    "needs a bool condition": lambda: kernel.where(N, 1, 2),
    "a function of 2 loop variables": lambda: kernel.compute("X", (N, N), lambda i: 0),
    "cannot have the extent -1": lambda: kernel.input("X", -1),
    "cannot have the extent i": lambda: kernel.compute("X", N, lambda i: kernel.input("Y", i)[0]),
    "cannot be a name": lambda: kernel.size(""),
    "second uses the loop variable i outside its loop": leak_a_variable,
    "operations deep": nest_deeply,
    "reads A, which its inputs do not list": lambda: kernel.Nest([], C),
    "P is computed, so it cannot be an input": lambda: kernel.Nest(P, C),
    "cannot be an output": lambda: kernel.Nest(A, A),
    "2 tensors named A": lambda: kernel.Nest([A, kernel.input("A", 3)], C),
    "C has no loops named 'k'": lambda: C.loop("k"),
    "'i' is not a loop": lambda: scheduled(("cache_read", A, "i")),
    "memory cannot be 'l2'": lambda: kernel.Nest(A, C).cache_read(A, None, memory="l2"),
    "A cannot be cached at loop i of C: nothing there reads it": lambda: scheduled(("cache_read", A, C.loop("i"))),
    "P is computed at loop i of C, but is read outside it": lambda: scheduled(("compute_at", P, C.loop("i"))),
    "Q cannot be computed at loop r of P": lambda: scheduled(("compute_at", Q, P.loop("r"))),
    "Q is computed at loop i of Q": lambda: scheduled(("compute_at", Q, Q.loop("i"))),
    "C is an input or an output": lambda: scheduled(("compute_at", C, None)),
    "inside the parallel loop i of C": lambda: scheduled(("parallel", C.loop("i")), ("parallel", C.loop("j"))),
    "loop k of Q is a reduction": lambda: scheduled(("parallel", Q.loop("k"))),
    "cannot have the length 0": lambda: scheduled(("split", C.loop("i"), 0)),
    r"endless has no end, and its index counts\[i\] has no bound": read_without_a_bound,
    "but got 0 arguments": lambda: run(),
    "A must be a tensor": lambda: run([1.0]),
    r"but got float64\[4, 2\]": lambda: run(torch.zeros(4, 2, dtype=torch.float64)),
    r"must have the shape \[6, 3\] at N = 3, but has \[5, 3\]": lambda: run(torch.zeros(5, 3)),
    r"must have the shape \[8, 4\] at N = 4": lambda: run(torch.zeros(6, 3), N=4),
    "has no size K": lambda: run(torch.zeros(6, 3), K=4),
    "N cannot be -1": lambda: kernel.Nest(A, C).plan(N=-1),
    "on meta": lambda: run(torch.zeros(6, 3, device="meta")),
    "has no gradient": lambda: run(torch.zeros(6, 3, requires_grad=True)),
    "compiled function": lambda: tx.compile(run)(torch.zeros(6, 3)),
    "The value of M is not known": lambda: reader(lambda x, i: x[i] * M)(torch.zeros(3)),
    r"would have the shape \[-1\]": lambda: kernel.Nest([], kernel.compute("y", N - 1, lambda i: i))(N=0),
    "overflows int64": lambda: reader(lambda x, i: (i * M * M).maximum(1))(torch.zeros(3), M=2**40),
    r"P needs \d+ bytes, which no memory has": lambda: kernel.Nest(A, C).plan(N=2**28),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises(tx.Error, match=message) as caught:
        MISTAKES[message]()
    assert "test_nest_errors.py:" in str(caught.value)


def test_a_read_out_of_range_is_found_before_the_run():
    with pytest.raises(IndexError, match=r"y reads x\[i-1\] out of range: index -1 in dimension 0.*at i = 0"):
        reader(lambda x, i: x[i - 1], 8).plan()
    nest = reader(lambda x, i: x[i * i])
    assert nest(torch.tensor([5.0, 7.0])).tolist() == [5, 7]
    with pytest.raises(IndexError, match="index 4 in dimension 0, which has size 3, at N = 3, i = 2"):
        nest(torch.zeros(3))
    assert tx.metrics.counter("executions") == 1


def test_a_read_in_an_empty_loop_is_no_mistake():
    nest = reader(lambda x, i: kernel.sum(i, lambda k: x[i - 1]))
    assert nest(torch.tensor([1.0, 2.0, 3.0])).tolist() == [0, 1, 4]
