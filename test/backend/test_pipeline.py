"""The IR of a few programs, and that each optimisation happens."""

import re

import pytest
import torch
from expecttest import assert_expected_inline

import torch_ext as tx


def statements(function, *args):
    """The lines of the planned program, without its kernels and buffers."""
    text = tx.lower(function, *args).kernel_text().partition("program, ")[2]
    return [line for line in text.splitlines()[1:] if "allocate" not in line]


def launches(function, *args, in_loop=False):
    lines = [line for line in statements(function, *args) if line.lstrip().startswith(("launch", "aten_product"))]
    return [line for line in lines if line.startswith("    ")] if in_loop else lines


def arena_bytes(function, *args):
    return int(re.search(r"arena of (\d+)", tx.lower(function, *args).kernel_text())[1])


def test_ir_of_special_scalars():
    assert_expected_inline(
        tx.lower(lambda x: x * 1 + 0.5, torch.ones(2)).ir_text(),
        """\
computation "main" {
  %0: float32[2] = parameter 0
  %1: float32[] = parameter 1 device_data=true
  %2: float32[] = constant 1 device_data=false
  %3: float32[2] = broadcast(%2)
  %4: float32[2] = mul(%0, %3)
  %5: float32[2] = broadcast(%1)
  %6: float32[2] = add(%4, %5)
  return %6
}
""",
    )


def test_ir_of_a_while_loop():
    def halve(n, x, w):
        return tx.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, c[1] * w), (n, x))

    assert_expected_inline(
        tx.lower(halve, torch.tensor(1), torch.ones(2), torch.ones(2)).ir_text(),
        """\
computation "main" {
  %0: int64[] = parameter 0 device_data=true
  %1: float32[2] = parameter 1
  %2: float32[2] = parameter 2
  %3: int64[] = constant 0 device_data=false
  %4: int64[] = constant 1 device_data=false
  %5: int64[], %6: float32[2] = while(%0, %1) captures(%3, %4, %2)
      carries(%7: int64[], %8: float32[2]) cond {
    %9: bool[] = lt(%3, %7)
    yield %9
  } body {
    %10: int64[] = sub(%7, %4)
    %11: float32[2] = mul(%8, %2)
    yield %10, %11
  }
  return %5, %6
}
""",
    )


def test_ir_of_a_write_in_a_branch():
    def clear(flag, x):
        return tx.cond(flag, lambda: x[1:].zero_().sum(), lambda: x[0])

    assert_expected_inline(
        tx.lower(clear, torch.tensor(True), torch.ones(3)).ir_text(),
        """\
computation "main" {
  %0: bool[] = parameter 0 device_data=true
  %1: float32[3] = parameter 1
  %2: bool[] = constant true
  %3: bool[] = constant false
  %4: float32[], %5: float32[3], %6: bool[] = cond(%0) captures(%1, %3, %2) then {
    %7: float32[] = constant 0
    %8: float32[2] = broadcast(%7)
    %9: int64[] = constant 1
    %10: float32[3] = update_slice(%1, %8, %9)
    %11: float32[2] = slice(%10) starts=[1]
    %12: float32[] = reduce(%11) dims=[0] combiner=add
    yield %12, %10, %3
  } else {
    %13: float32[1] = slice(%1) starts=[0]
    %14: float32[] = reshape(%13)
    yield %14, %1, %2
  }
  return %4, %5
  result 1 overwrites %1
}
""",
    )


def test_elementwise_ops_views_and_a_reduction_are_one_kernel():
    assert len(launches(lambda x, y: (x.T[1:] * y).exp().sum(0) + 1, torch.ones(64, 65), torch.ones(64))) == 1


def test_a_product_takes_its_epilogue():
    assert len(launches(lambda x, w, b: (x @ w + b).tanh(), torch.ones(8, 64), torch.ones(64, 64), torch.ones(64))) == 1


def test_a_stencil_makes_no_padded_copy():
    def smooth(x):
        padded = torch.nn.functional.pad(x, (1, 1))
        return padded[:-2] + padded[2:]

    assert arena_bytes(smooth, torch.ones(1000)) == 0


def test_equal_and_unused_work_is_dropped():
    text = tx.lower(lambda x: (x.cos(), x.exp() + x.exp())[1], torch.ones(1024)).kernel_text()
    assert (text.count("exp("), text.count("cos(")) == (1, 0)


def test_what_does_not_change_leaves_the_loop():
    def loop(x, w):
        return tx.fori_loop(0, 9, lambda i, c: c.flip(0) * (w @ w.T).exp().sum(0), x)

    assert len(launches(loop, torch.ones(1000), torch.ones(1000, 4), in_loop=True)) == 1


def test_small_state_stays_in_registers():
    def loop(p, a):
        return tx.fori_loop(0, 9, lambda i, c: a @ c @ a.T + c[0], p)

    assert launches(loop, torch.ones(4, 4), torch.ones(4, 4), in_loop=True) == []


def test_carries_are_updated_in_place_or_swapped():
    x = torch.ones(1000)
    assert arena_bytes(lambda x: tx.fori_loop(0, 9, lambda i, c: c.sin(), x), x) == 0
    lines = statements(lambda x: tx.fori_loop(0, 9, lambda i, c: c + c.flip(0), x), x)
    assert [line.split()[0] for line in lines if line.startswith("    ")] == ["launch", "rotate"]


def test_temporaries_share_the_arena():
    def chain(x):
        for op in [torch.cumsum] * 20:
            x = op(x, 0)
        return x

    assert arena_bytes(chain, torch.ones(1024)) == 2 * 4096
    assert tx.lower(chain, torch.ones(1024)).kernel_text().count("\nkernel") == 0, "one kernel serves all twenty"


def test_only_large_batches_of_products_go_to_aten():
    for rows, expected in ((8, False), (512, True)):
        lines = launches(torch.bmm, torch.ones(2, rows, 512), torch.ones(2, 512, 512))
        assert any("aten_product" in line for line in lines) is expected


def test_a_long_graph_does_not_overflow_the_stack():
    def chain(x):
        for _ in range(20000):
            x = x.neg()
        return x

    assert tx.compile(chain)(torch.ones(64)).tolist() == [1] * 64


def test_debug_says_what_compiled(monkeypatch, capsys):
    monkeypatch.setenv("TORCH_EXT_DEBUG", "2")
    tx.fori_loop(0, 2, lambda i, c: c + 1, 0)
    log = capsys.readouterr().err
    assert re.search(r"compiled fori_loop at test_pipeline.py:\d+: a new graph", log)
    assert "after hoist_invariants" in log


def test_a_long_run_of_launches():
    def function(x, y):
        for op in [torch.cumsum, torch.roll] * 300:
            x[1:] = op(x, 0 if op is torch.cumsum else 1)[:-1] % 7 + y[1:]
        return x * 2

    x, y = torch.arange(40.0), torch.ones(40)
    assert torch.equal(tx.compile(function)(x.clone(), y), function(x, y))


def test_a_long_index_that_a_loop_keeps_is_narrowed_once():
    def function(x, sources, targets):
        for _ in range(20):
            x = x.index_add(0, targets, 0.01 * x[sources])
        return x

    x, sources, targets = torch.randn(900).double(), torch.randint(-900, 900, (40_000,)), torch.randint(900, (40_000,))
    assert tx.lower(function, x, sources, targets).kernel_text().count(": int32[40000] in arena") == 2
    compiled = tx.compile(function)
    torch.testing.assert_close(compiled(x, sources, targets), function(x, sources, targets))
    sources[77] = 2**32 + 5
    with pytest.raises(IndexError, match=str(2**32 + 5)):
        compiled(x, sources, targets)
