"""The XLA back end, portable artifacts and sharding. The tests of control flow also run on it."""

import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import assert_agrees, assert_same
from processes import run_script
from ways import on_xla

import torch_ext as tx
from torch_ext import _C
from torch_ext._backend import cache, xla, xla_backend


@pytest.fixture(autouse=True)
def _on_xla():
    with tx.options(backend="xla"):
        yield


def test_each_back_end_has_its_own_program():
    function = tx.compile(torch.neg)
    function(torch.ones(2))
    with tx.options(backend="native"):
        function(torch.ones(2))
    assert sorted(type(program).__name__ for program in cache._programs.values()) == ["NativeProgram", "XlaProgram"]


def test_arguments_of_the_same_size_and_another_type_are_not_confused():
    function = tx.compile(lambda x: x + x)
    for x in (torch.ones(2, 3), torch.ones(3, 2), torch.ones(2, 3, dtype=torch.int32), torch.ones(3).double()):
        assert_same(function(x), x + x)
    executable = next(iter(cache._programs.values())).usual.executable
    with pytest.raises(_C.InternalError, match="other types"):
        executable.run([executable.place(0, np.ones((2, 3), np.int32))], [(np.dtype(np.float32), (2, 3))])


def test_64_bits_are_kept():
    x, n = torch.tensor([1 + 2.0**-40], dtype=torch.float64), torch.tensor([2**60 + 1])
    assert_same(
        tx.fori_loop(0, 1, lambda i, c: (c[0] + 2.0**-41, c[1] + 2**40), (x, n)), (x + 2.0**-41, n + 2**40), tolerance=0
    )


def test_strided_tensors_keep_their_order():
    x = torch.randn(4, 4, 6)
    z = torch.randn(3, dtype=torch.complex64).conj()
    for view in (x.mT, x.permute(2, 0, 1)[1::2], x[0, 0].expand(2, 6), x[0, 0].unfold(0, 3, 1), z, x.bfloat16().mT):
        assert_same(tx.compile(lambda x: x.flip(0))(view), view.flip(0), tolerance=0)


def test_an_input_may_change_as_soon_as_the_call_returns():
    x = torch.ones(200_000)
    on_device = x.to(tx.device()) * 1.5
    result, same = tx.fori_loop(0, 300, lambda i, c: (c[0].sin() * 0 + c[0] + x, c[1]), (x, x))
    tx.sync()
    x.zero_()
    assert (result.unique().tolist(), same.unique().tolist(), on_device.cpu().unique().tolist()) == ([301], [1], [1.5])


def test_data_stays_on_xla_between_steps(monkeypatch):
    crossings = []
    to_numpy = xla.to_numpy
    monkeypatch.setattr(xla, "to_numpy", lambda tensor: crossings.append(tensor.shape) or to_numpy(tensor))
    w, g = torch.ones(3).to(tx.device()), torch.ones(3).to(tx.device())
    for _ in range(5):
        w -= 0.5 * g
        tx.sync()
    assert (len(crossings), tx.metrics.counter("compiles")) == (2, 1)
    assert w.tolist() == [-1.5] * 3
    with tx.options(backend="native"):
        assert (w + g).tolist() == [-0.5] * 3


@pytest.mark.parametrize(
    "loop",
    [
        lambda xs: tx.fori_loop(0, 9, lambda i, c: c + xs[i], 0.0),
        lambda xs: tx.while_loop(lambda k: xs[k] > 0, lambda k: k + 1, 0),
        lambda xs: tx.fori_loop(0, 2, lambda i, c: tx.cond(i > 0, lambda: xs[4 * i], lambda: c), xs[0]),
        lambda xs: tx.compile(lambda k: tx.while_loop(lambda c: c > 0, lambda c: c, xs[k]))(torch.tensor(4)),
        lambda xs: tx.fori_loop(0, 9, lambda i, c: c + xs.to(c.device)[i], torch.zeros((), device=tx.device())).item(),
    ],
)
def test_index_out_of_range_raises_and_ends_the_loop(loop):
    with pytest.raises(IndexError, match=r"Index 4 is out of range .*test_xla\.py"):
        loop(torch.ones(4))


def test_nothing_prints_after_a_failure(capsys):
    xs = torch.arange(2)
    with pytest.raises(IndexError):
        tx.fori_loop(0, 9, lambda i, c: tx.debug.print("{}", xs[i]), None)
    assert capsys.readouterr().out.split() == ["0", "1"]


def test_fallbacks_reach_the_host():
    def body(i, c):
        return (torch.linalg.inv(c @ c.T + torch.eye(3)).half() * i).float().T + torch.special.airy_ai(c) * c.cummax(0)[
            1
        ]

    assert_agrees(on_xla, lambda cf, x: cf.fori_loop(0, 3, body, x), torch.rand(3, 3) + 1, tolerance=1e-3)
    assert tx.metrics.counter("fallbacks") > 0
    with pytest.raises(torch.linalg.LinAlgError):
        tx.compile(torch.linalg.cholesky)(-torch.eye(2))


def test_without_the_extra_the_error_gives_the_command():
    output = run_script("""
        import sys
        sys.modules["jax"] = sys.modules["jaxlib"] = None
        import torch, torch_ext as tx

        try:
            with tx.options(backend="xla"):
                tx.compile(torch.sin)(torch.ones(2))
        except tx.Error as error:
            print('pip install ".[xla]"' in str(error), tx.compile(torch.neg)(torch.ones(())).item())
    """)
    assert output == ["True", "-1.0"]


@pytest.mark.parametrize("target", [None, "1.0.0"])
def test_portable_artifact_runs_without_torch(target, tmp_path):
    def program(n, x):
        return tx.fori_loop(0, n, lambda i, c: torch.nn.functional.gelu(c).softmax(0) * 2, x).topk(2)

    x = torch.randn(4)
    context = tx.lower(program, torch.tensor(3), x)
    (tmp_path / "program.mlirbc").write_bytes(context.stablehlo_bytecode(target))
    np.savez(tmp_path / "parameters.npz", *context.parameter_id_tensor_mapping().values())
    output = run_script(f"""
        import os, sys, jax, jax.extend.backend, numpy as np

        os.chdir({str(tmp_path)!r})
        jax.config.update("jax_enable_x64", True)
        client, options = jax.extend.backend.get_backend(), jax.extend.backend.get_compile_options(1, 1)
        program = client.compile_and_load(open("program.mlirbc", "rb").read(), client.local_devices()[:1], options)
        values, positions = program.execute([jax.device_put(x) for x in np.load("parameters.npz").values()])
        print("torch" in sys.modules or "torch_ext" in sys.modules, *values.tolist(), *positions.tolist())
    """)
    with tx.options(eager=True):
        expected = program(3, x)
    assert output[0] == "False"
    assert [float(word) for word in output[1:]] == pytest.approx(
        [*expected[0].tolist(), *expected[1].tolist()], rel=1e-5
    )


@pytest.mark.parametrize(
    ("target", "words"), [("99.0.0", "from 0.9.0 to"), ("latest", "from 0.9.0 to"), ("0.18.0", "0.19.0")]
)
def test_bad_target(target, words):
    with pytest.raises(tx.Error, match=words):
        tx.lower(torch.nn.GELU(), torch.ones(2)).stablehlo_bytecode(target)


MESH = tx.sharding.Mesh((2, 2), ("x", "y"))


def test_marks_become_shardy_and_change_no_value():
    w = tx.sharding.mark_sharding(torch.randn(4, 6), MESH, ("x", None))

    def program(v):
        return tx.sharding.mark_sharding(v @ w, MESH, (None, "y")) + 1

    context, v = tx.lower(program, torch.ones(3, 4)), torch.randn(3, 4)
    text = context.stablehlo_text()
    assert 'sdy.mesh @mesh = <["x"=2, "y"=2]>' in text
    assert re.search(r'tensor<4x6xf32> {sdy.sharding = #sdy.sharding<@mesh, \[{"x"}, {}]>, ', text)
    assert re.search(r'sdy.sharding_constraint.*\[{}, {"y"}]', text)
    assert context.stablehlo_bytecode()
    with tx.options(backend="native"):
        assert_same(tx.compile(program)(v), v @ w + 1)
    with pytest.raises(tx.Error, match="needs 4 devices"):
        tx.compile(program)(v)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: tx.sharding.Mesh((2, 0), ("x", "y")), "positive"),
        (lambda: tx.sharding.Mesh(None, ("x",)), "positive"),
        (lambda: tx.sharding.Mesh((2,), None), "different identifiers"),
        (lambda: tx.sharding.Mesh((2, 2), ("x", "x")), "different identifiers"),
        (lambda: tx.sharding.Mesh((2,), ('x"',)), "different identifiers"),
        (lambda: tx.sharding.mark_sharding(torch.ones(2, 2), MESH, ("x",)), "each dimension"),
        (lambda: tx.sharding.mark_sharding(torch.ones(2, 2), MESH, ("x", "x")), "at most once"),
        (lambda: tx.sharding.mark_sharding(torch.ones(2), MESH, ("z",)), "those of the mesh"),
        (lambda: tx.sharding.mark_sharding(torch.ones(3), MESH, ("x",)), "size 3"),
    ],
)
def test_bad_sharding(mistake, words):
    with pytest.raises(tx.Error, match=words):
        mistake()


def test_sharded_over_four_devices():
    output = run_script("""
        import os
        os.environ["JAX_NUM_CPU_DEVICES"] = "4"
        import torch, torch_ext as tx
        from torch_ext._backend import cache

        mesh, w, xs = tx.sharding.Mesh((2, 2), ("x", "y")), torch.randn(8, 8) / 3, torch.randn(3, 4, 8)
        loop = lambda w, xs, n=3: tx.fori_loop(0, n, lambda i, c: (c @ w).tanh() + xs[i], xs[0])
        expected = loop(w, xs)
        with tx.options(backend="xla"):
            function = tx.compile(loop)
            function(w, xs)
            tx.sharding.mark_sharding(w, mesh, ("x", "y"))
            torch.testing.assert_close(function(w, xs), expected)
            text = [*cache._programs.values()][-1].usual.executable._loaded.get_hlo_text()
            print("all-reduce" in text, "f32[8,8]" in text)
            try:
                function(w, xs, 4)
            except IndexError:
                print("IndexError")

            w, xs = tx.sharding.mark_sharding(w.to(tx.device()), mesh, (None, "x")), xs.to(tx.device())
            for _ in range(2):
                w *= 2.0
                tx.sync()
            torch.testing.assert_close(loop(w / 4, xs).cpu(), expected)
            torch.testing.assert_close((xs + 1).cpu() - 1, xs.cpu())
    """)
    assert output == ["True", "False", "IndexError"]


def test_sharded_over_two_processes():
    example = Path(__file__).parent.parent.parent / "examples" / "sharded_loop.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert sorted(re.findall(r"process (\d) of 2", done.stdout)) == ["0", "1"]


def test_complex32_is_refused():
    with tx.options(backend="xla"), pytest.raises(tx.Error, match="no complex32"):
        tx.compile(torch.clone)(torch.ones(2, dtype=torch.complex64).view(torch.complex32))


@pytest.fixture
def long_runs(monkeypatch):
    """Whether each run had the form in which counted loops hear Ctrl-C."""
    found, form_for = [], xla_backend.XlaProgram.form_for

    def noting(program, bounds):
        form = form_for(program, bounds)
        found.append(form is not program.usual)
        return form

    monkeypatch.setattr(xla_backend.XlaProgram, "form_for", noting)
    return found


def test_only_a_long_counted_loop_pays_for_hearing_ctrl_c(long_runs):
    def count(n):
        return tx.fori_loop(0, n, lambda i, c: c + 1, 0)

    with tx.options(backend="xla"):
        for function, kind in [(count, int), (tx.compile(count), torch.tensor)]:
            assert [function(kind(n)).item() for n in (1000, 10**8, 7)] == [1000, 10**8, 7]
    assert long_runs == [False, True, False] * 2


@pytest.mark.parametrize("long_work", [0, math.inf])
def test_polls_for_ctrl_c_change_no_value(long_work, long_runs, monkeypatch):
    def program(cf, x):
        def collatz(i, total):
            def step(c):
                n, steps = c
                steps = cf.cond(n > 50, lambda: cf.fori_loop(0, 3, lambda j, s: s + j, steps), lambda: steps + 1)
                return torch.where(n % 2 == 0, n // 2, 3 * n + 1), steps

            return cf.while_loop(lambda c: c[0] > 1, step, (x[i], total))[1].roll(1)

        return cf.fori_loop(0, len(x), collatz, torch.arange(1 << 17))

    polls, poll = [], xla_backend._poll
    monkeypatch.setattr(xla_backend, "_poll", lambda *arguments: polls.append(None) or poll(*arguments))
    monkeypatch.setattr(xla_backend, "_LONG_WORK", long_work)
    monkeypatch.setattr(cache, "_programs", type(cache._programs)())
    assert_agrees(on_xla, program, torch.tensor([7, 1, 27, 6]))
    assert polls
    assert set(long_runs) == {long_work == 0}
