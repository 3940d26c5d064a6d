"""Composite ops: their decompositions, lowerings, side effects and exported form."""

import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same
from processes import run_script
from ways import WAYS, run_stablehlo

import torch_ext as tx
from torch_ext import _cli

_numbers = itertools.count()


@pytest.fixture
def name():
    """One that no other test has defined."""
    return f"test.op{next(_numbers)}"


@pytest.fixture(params=["native", "xla"])
def backend(request):
    with tx.options(backend=request.param):
        yield request.param


@tx.composite("acme.scaled", version=2)
def scaled(x, *, by=2.0):
    """x times by."""
    return x * by


@tx.composite("acme.stats")
def stats(x, shift):
    """The parts of x + shift, its doubled sum and its argmax."""
    moved = x + shift + torch.tensor([1.0, 2.0, 3.0], device=x.device)
    return {"sum": scaled(moved.sum()), "parts": [moved[0], None, moved[1:]], "argmax": moved.argmax()}


@tx.composite("acme.power")
def power(x, *, n):
    """x to the power n, by a loop."""
    return tx.fori_loop(0, n, lambda i, c: c * x, torch.ones_like(x))


@tx.composite("acme.mark", side_effect=True)
def mark(*xs, label):
    """Tells a profiler that the program is here."""


def uses(context):
    return re.findall(r'stablehlo\.composite "([\w.]+)"', context.stablehlo_text())


def test_plain_function_outside_a_recording():
    assert (scaled(torch.ones(1), by=3).item(), scaled(2), scaled.__doc__) == (3, 4, "x times by.")
    assert tx.metrics.counter("traces") == 0


def test_nested_with_several_results_in_a_loop(agrees):
    def body(i, c):
        result = stats(scaled(c, by=0.5), i)
        return power(c.tanh(), n=3) + result["sum"].sin() + result["argmax"] + result["parts"][2].sum()

    agrees(lambda cf, x: (cf.fori_loop(0, 3, body, x), stats(x, 0.5), stats(x, shift=x)), torch.randn(3))


def test_decomposed_once_for_each_signature(name):
    seen = []

    @tx.composite(name)
    def op(x, *, n=1):
        seen.append((x.dtype, x.ndim, n))
        return x + n

    def program(x):
        return op(op(x)), op(x[0]), op(x.double()), op(x, n=1), op(x, n=1.0), op(x, n=True), op(x, n=2)

    text = tx.lower(program, torch.ones(2)).stablehlo_text()
    assert tx.lower(program, torch.ones(2)).stablehlo_text() == text
    assert len(seen) == len(set(re.findall(r"func.func private @(\S+)\(", text))) == 6
    assert text.count("stablehlo.composite") == 8


def test_a_decomposition_may_count_its_recordings_inside_a_loop(name):
    calls = 0

    @tx.composite(name)
    def op(x):
        nonlocal calls
        calls += 1
        return x + 1

    assert tx.fori_loop(0, 3, lambda i, c: op(op(c)), torch.zeros(())) == 6
    assert calls == 1


def test_function_names_are_stable_across_processes():
    (there,) = run_script("""
        import re, torch, torch_ext as tx
        print(re.search(r"private (@\\S+)\\(", tx.lower(torch.nn.GELU(), torch.ones(2, 3)).stablehlo_text())[1])
    """)
    assert there.startswith('@"torch_ext.gelu.v0_float32x2x3_')
    assert there in tx.lower(F.gelu, torch.ones(2, 3)).stablehlo_text()


def test_export_keeps_or_inlines():
    context = tx.lower(lambda x: stats(x, x)["sum"], torch.ones(3))
    assert uses(context) == ["acme.stats", "acme.scaled"]
    assert re.search(r"composite_attributes = {by = 2.0 : f64}.* version = 2 : i32", context.stablehlo_text())
    inlined = context.stablehlo_text(inline_composites=True)
    assert "composite" not in re.sub(r"loc\(.*", "", inlined)
    assert run_stablehlo(inlined, [torch.ones(3)])[0].item() == 24


def test_attributes_of_every_kind_survive_serialisation(name):
    op = tx.composite(name)(lambda x, **attributes: -x)
    attributes = {
        "b": True,
        "n": -(2**63),
        "f": math.inf,
        "s": 'a"\n}é',
        "none": None,
        "dtype": torch.int8,
        "list": [1, (2.5, None)],
        "odd key": {"k": []},
    }
    context = tx.lower(lambda x: op(x, **attributes), torch.ones(1))
    assert run_stablehlo(context.stablehlo_bytecode(), [torch.ones(1)])[0].item() == -1


def test_random_draws_in_a_decomposition_are_fresh(run, name):
    noise = tx.composite(name)(lambda x: x + torch.rand_like(x))
    draws = run(
        lambda cf, xs: cf.scan(lambda c, x: (c, torch.cat([noise(x), noise(x)])), None, xs)[1],
        torch.zeros(4, 3).double(),
    )
    assert draws.unique().numel() == 24


@pytest.mark.parametrize("device", ["cpu", "ext"])
def test_gradient_is_the_decompositions(device, name):
    tx.device()
    op = tx.composite(name)(lambda a, b, c: (a * b * b * c, a.argmax()))
    x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(op(x, x, 2.0)[0].sum(), x, create_graph=True)
    gradient.sum().backward()
    assert (gradient.tolist(), x.grad.tolist()) == ([6, 24], [12, 24])


def test_gradient_of_a_random_composite_on_the_device_is_refused(name):
    op = tx.composite(name)(lambda x: x * torch.rand_like(x))
    with pytest.raises(tx.Error, match="draws random numbers"):
        op(torch.ones(2, device=tx.device(), requires_grad=True)).sum().backward()


def test_gradient_through_a_loop_of_composites():
    w = torch.ones(2, requires_grad=True)
    tx.fori_loop(0, 2, lambda i, c: c + scaled(w), torch.ones(2)).sum().backward()
    assert torch.equal(w.grad, 2 * torch.autograd.grad(scaled(w).sum(), w)[0])


def test_highest_priority_that_accepts_wins(name, backend):
    op = tx.composite(name)(lambda x, *, n: x * 0)
    function = tx.compile(lambda x, n: op(x, n=n))

    def choices():
        return [function(torch.ones(()), n).item() for n in range(3)]

    def for_two(x, *, n):
        return x + 20 if n == 2 else NotImplemented

    assert choices() == [0, 0, 0]
    tx.register_lowering(name, lambda x, *, n: x + 99, backend="native" if backend == "xla" else "xla", priority=9)
    tx.register_lowering(name, for_two, backend=backend, priority=5)
    tx.register_lowering(name, lambda x, *, n: op(x, n=n) + 10 if n else NotImplemented, backend=backend)
    assert choices() == [0, 10, 21]
    assert re.search(rf"{name} on {backend}: \S*for_two \(priority 5\)", tx.metrics.report())
    assert f"{name} on {backend}: its decomposition" in tx.metrics.report()
    assert run_stablehlo(tx.lower(lambda x: op(x, n=2), torch.ones(())).stablehlo_text(), [torch.ones(())])[0] == 0


def test_a_tie_is_an_error(name):
    op = tx.composite(name)(lambda x: x)
    tx.register_lowering(name, lambda x: x + 1)
    tx.register_lowering(name, lambda x: x + 2 if x.ndim else NotImplemented)
    assert tx.compile(op)(torch.ones(())) == 2
    with pytest.raises(tx.Error, match="tie"):
        tx.compile(op)(torch.ones(2))


@pytest.mark.parametrize("lowering", [lambda x: x.double(), lambda x: x[0], lambda x: (x, x), lambda x: None])
def test_lowering_with_other_types(name, lowering):
    op = tx.composite(name)(lambda x: x)
    tx.register_lowering(name, lowering)
    with pytest.raises(tx.Error, match=r"(?s)other types.*decomposition returns float32\[2]"):
        tx.compile(op)(torch.ones(2))


@pytest.mark.parametrize("bad", ["gelu", "1a.b", "a..b", "a.b\n", "a.b c", "é.b", "", None])
def test_bad_name(bad):
    for call in (lambda: tx.composite(bad), lambda: tx.register_lowering(bad, abs)):
        with pytest.raises(tx.Error, match="not a valid name"):
            call()


def test_second_definition():
    with pytest.raises(tx.Error, match=r"Version 2 of the composite acme\.scaled is already defined"):
        tx.composite("acme.scaled", version=2)(lambda x: x)
    assert tx.compile(tx.composite("acme.scaled", version=3)(lambda x: -x))(torch.ones(())) == -1


@pytest.mark.parametrize("value", [object(), torch.ones(1), [print], {1: 2}, 1j])
def test_attribute_that_cannot_be_serialised(value):
    for function in (lambda x: scaled(x, by=value), tx.compile(lambda x: scaled(x, by=value))):
        with pytest.raises(tx.Error, match=r"attribute by of acme\.scaled cannot be serialised"):
            function(torch.ones(1))


def test_decomposition_is_a_function_of_its_operands(name):
    w = torch.ones(2)
    for k, (body, words) in enumerate(
        [(lambda x: x * w, "not one of its operands"), (lambda x: x.add_(1), "writes in place")]
    ):
        with pytest.raises(tx.Error, match=words):
            tx.compile(tx.composite(name, version=k)(body))(torch.ones(2))


def test_index_in_a_decomposition_is_checked(backend, name):
    take = tx.composite(name)(lambda x, i: x[i])
    with pytest.raises(IndexError, match="Index 2"):
        tx.fori_loop(0, 3, lambda i, c: c + take(c, i), torch.ones(2))


@pytest.mark.parametrize("way", [way for way in WAYS if way != "exported"])
def test_print_at_every_step_and_in_order(way, capsys):
    def program(cf, x):
        def body(i, c):
            tx.debug.print("same")
            tx.debug.print("same")
            cf.cond(i == 1, lambda: tx.debug.print("{} {total:.1f} {}", i, "only", total=c.sum()), lambda: None)
            return c + 1

        tx.debug.print("start {}", x)
        cf.fori_loop(0, 0, body, x)
        cf.fori_loop(0, 2, body, x)
        tx.debug.print("end")

    WAYS[way](program, torch.ones(2))
    tx.sync()
    assert capsys.readouterr().out.splitlines() == ["start tensor([1., 1.])", *["same"] * 4, "1 4.0 only", "end"]
    assert tx.metrics.counter("fallbacks") == 0


@pytest.mark.parametrize("inline", [False, True])
def test_side_effects_survive_export(inline):
    def body(i, c):
        mark(label="a"), mark(c, label="b"), mark(label="a")
        return c + 1

    context = tx.lower(lambda x: tx.fori_loop(0, 2, body, x), torch.ones(2))
    text = context.stablehlo_text(inline_composites=inline)
    assert re.findall(r'label = "(\w)"', text) == ([] if inline else ["a", "b", "a"])
    assert text.count("has_side_effect = true") == (3 if inline else 2)
    assert "custom-call" in context.hlo_text()
    assert run_stablehlo(text, context.parameter_id_tensor_mapping().values())[0].tolist() == [3, 3]


def test_side_effect_on_the_device_is_exported():
    x = torch.ones(2, device=tx.device()) * 2
    mark(x, label="here")
    context = tx.LoweringContext()
    context.build([x + 1], [x])
    assert uses(context) == ["acme.mark"]


BUILT_IN = {
    "top_k": lambda x: (*x.topk(2), *x.topk(3, dim=1, largest=False)),
    "gelu": lambda x: (F.gelu(x), F.gelu(x[0, 0], approximate="tanh")),
    "softmax": lambda x: (x.softmax(1), F.softmax(x[0, 0, 0], -1)),
    "layer_norm": lambda x: (F.layer_norm(x, [4]), F.layer_norm(x, [5, 4], x[0, 0], x[1, 0], 0.1)),
    "rms_norm": lambda x: (F.rms_norm(x, [4]), torch.rms_norm(x, [5, 4], x[0, 0], 0.1)),
    "attention": lambda x: (
        F.scaled_dot_product_attention(x, x[:, :, :3], -x[:, :, :3], is_causal=True),
        F.scaled_dot_product_attention(x[0], x[1], x[0], x[0, :, :, :1].expand(3, 5, 5) > 0, scale=0.3),
        F.scaled_dot_product_attention(x, x[:, :1], x[:, :1], x[0, 0, None, :, 0], enable_gqa=True),
    ),
}


@pytest.mark.parametrize("op", BUILT_IN)
def test_built_in_values(agrees, op):
    agrees(lambda cf, xs: cf.scan(lambda c, x: (c, BUILT_IN[op](x)), None, xs)[1], torch.randn(2, 2, 3, 5, 4))


@pytest.mark.parametrize("op", BUILT_IN)
def test_torch_calls_reach_the_built_ins(op):
    x = torch.randn(2, 3, 5, 4)
    on_device = tx.LoweringContext()
    on_device.build(BUILT_IN[op](x.to(tx.device())))
    for context in (tx.lower(BUILT_IN[op], x), on_device):
        assert set(uses(context)) == {f"torch_ext.{op}"}


@pytest.mark.parametrize("masking", ["none", "causal", "mask"])
def test_both_results_of_the_attention_kernel(masking):
    mask = torch.randn(3, 5).index_fill(0, torch.tensor(1), -torch.inf) if masking == "mask" else None

    def kernel(*operands):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *operands, is_causal=masking == "causal", attn_mask=mask
        )

    operands = [torch.randn(2, 2, length, 8) for length in (3, 5, 5)]
    torch.testing.assert_close(tx.compile(kernel)(*operands), kernel(*operands))


def test_attention_is_reached_through_a_module():
    module, x = torch.nn.MultiheadAttention(8, 2), torch.randn(3, 2, 8)
    assert uses(tx.lower(lambda x: module(x, x, x, need_weights=False)[0], x)) == ["torch_ext.attention"]


def test_top_k_is_a_sort_when_exported_and_a_selection_natively():
    context = tx.lower(lambda x: x.topk(3), torch.ones(100))
    assert re.search(r"(?s)stablehlo\.iota.*stablehlo\.sort.*stablehlo\.slice", context.stablehlo_text())
    assert ") first 3\n" in context.kernel_text()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int16])
@pytest.mark.parametrize("k", [0, 1, 10, 1000])
def test_top_k_with_ties_and_nan(backend, dtype, k):
    x = (torch.randn(3, 1000) * 20).round().to(dtype)
    x[1] = x[1].sort().values
    if dtype.is_floating_point:
        x[0, ::300], x[0, 7] = math.nan, -math.inf
    for largest in (True, False):
        expected = [part[:, :k] for part in x.sort(descending=largest, stable=True)]
        assert_same(list(tx.compile(lambda x: x.topk(k, largest=largest))(x)), expected, tolerance=0)


def test_the_command_lists_ops(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_ops.py").write_text(
        'import torch_ext as tx\n@tx.composite("mine.op", 4)\ndef op(x, *, n=1):\n    "Mine."'
    )
    assert _cli.main(["ops", "mine", "--import", "my_ops"]) == 0
    assert capsys.readouterr().out == "mine\n  mine.op(x, *, n=1)  version 4\n      Mine.\n"
    assert (_cli.main(["ops", "nobody"]), _cli.main(["ops", "--import", "missing_module"])) == (1, 2)
    listed = run_script('import runpy, sys; sys.argv[1:] = ["ops"]; runpy.run_module("torch_ext", run_name="__main__")')
    assert {word.partition("(")[0] for word in listed} >= {f"torch_ext.{op}" for op in (*BUILT_IN, "print")}
