"""Declared inputs, the parameter mappings, and the forms in which a program is shown and exported."""

import re
import shutil
import subprocess

import pytest
import torch
from expecttest import assert_expected_inline
from oracle import assert_same
from processes import run_script
from ways import run_stablehlo

import torch_ext as tx


def on_device(*shapes):
    return [torch.randn(shape).to(tx.device()) for shape in shapes]


def build(outputs, inputs=(), name="main"):
    context = tx.LoweringContext(name)
    context.build(outputs, inputs)
    return context


def run_with(context, *inputs):
    parameters = context.parameter_id_tensor_mapping() | dict(enumerate(inputs))
    return run_stablehlo(context.stablehlo_text(), parameters.values())


def test_inputs_come_first_used_or_not():
    a, b, unused, stranger = on_device(2, 2, 3, 2)
    result = a - b
    context = build([result], [unused, b])
    assert [context.tensor_parameter_id(x) for x in (unused, b, a, stranger, result, torch.ones(2))] == [
        0,
        1,
        2,
        -1,
        -1,
        -1,
    ]
    assert tx.metrics.counter("executions") == 0
    assert_same(context.parameter_id_tensor_mapping(), {0: unused.cpu(), 1: b.cpu(), 2: a.cpu()}, tolerance=0)
    on_ext = context.device_parameter_id_tensor_mapping()
    assert [(x.device.type, context.tensor_parameter_id(x)) for x in on_ext.values()] == [("ext", k) for k in range(3)]


def test_a_context_keeps_the_values_that_it_was_built_with():
    (x,) = on_device(2)
    before, context = x.cpu(), build([x * x])
    x.zero_()
    tx.sync()
    context.parameter_id_tensor_mapping()[0].zero_()
    assert_same(run_with(context), [before * before])


def test_pending_inputs_and_views_cut_the_graph():
    x, w, table = on_device(3, (2, 3), (4, 2))
    hidden = x.exp()
    later, twin, transposed, row = hidden * 2, hidden.clone(), w.T, table[1]
    context = build([(later - twin + hidden) @ transposed + row], [twin, later, transposed, hidden, row])
    assert "exp" not in context.ir_text()
    assert_same(context.parameter_id_tensor_mapping()[1], 2 * x.cpu().exp())
    assert [context.tensor_parameter_id(t) for t in (twin, later, transposed, hidden, row)] == list(range(5))
    a, b, c, d, e = torch.randn(3), torch.randn(3), torch.randn(3, 2), torch.randn(3), torch.randn(2)
    assert_same(run_with(context, a, b, c, d, e), [(b - a + d) @ c + e])


def test_an_input_can_be_an_output_twice():
    (x,) = on_device(2)
    assert_same(run_with(build([x, x], [x]), torch.ones(2)), [torch.ones(2)] * 2)


def test_lower_numbers_arguments_then_captures_and_returns_writes_last():
    captured, x, y = torch.ones(2), torch.zeros(2), torch.zeros(3)
    context = tx.lower(lambda tree, rate: {"b": captured.add_(tree["x"]) * rate, "a": tree["y"]}, {"x": x, "y": y}, 0.5)
    assert [context.tensor_parameter_id(t) for t in (x, y, captured)] == [0, 1, 3]
    assert [result.tolist() for result in run_with(context, torch.ones(2))] == [[1, 1], [0, 0, 0], [2, 2]]
    assert context.device_parameter_id_tensor_mapping()[2].item() == 0.5


def test_random_state_is_the_last_parameter():
    w = torch.ones(4)
    context = tx.lower(lambda x: x + torch.rand(4) * w.mul_(1), torch.zeros(4))
    *others, state = context.parameter_id_tensor_mapping().values()
    first, _, advanced = run_stablehlo(context.stablehlo_text(), [*others, state])
    assert (state.dtype, len(others)) == (torch.int64, 2)
    assert not torch.equal(first, run_stablehlo(context.stablehlo_text(), [*others, advanced])[0])

    noise = torch.rand(4, device=tx.device()) * on_device(4)[0]
    context = build([noise])
    assert list(context.parameter_id_tensor_mapping().values())[-1].dtype == torch.int64
    assert_same(run_with(context), [noise.cpu()])


def test_exported_index_is_clamped():
    context = tx.lower(
        lambda x, i, rows: (x[i], x[rows], x.index_add(0, rows, x[:2])),
        torch.arange(3.0),
        torch.tensor(0),
        torch.tensor([0, 1]),
    )
    results = run_with(context, torch.arange(3.0), torch.tensor(9), torch.tensor([0, 9]))
    assert [result.tolist() for result in results] == [2, [0, 2], [0, 1, 3]]


@pytest.mark.parametrize("start", [10, 1, 0])
def test_loop_signatures_agree_on_the_device(start):
    linear = torch.nn.Linear(4, 4).to(tx.device())
    counter, x = torch.tensor(start, device="ext"), *on_device((2, 4))
    context = build(tx.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, linear(c[1])), (counter, x)), [counter, x])
    (signature,) = context.loop_signatures()
    carries_then_captures = (torch.int64, ()), (torch.float32, (2, 4)), (torch.float32, (4, 4)), (torch.float32, (4,))
    assert signature.cond_inputs == signature.body_inputs == signature.body_outputs == carries_then_captures
    assert re.search(r"\(s64\[], f32\[2,4]\S*, f32\[4,4]\S*, f32\[4]\S*\) while", context.hlo_text())


def test_stablehlo_of_a_loop():
    context = tx.lower(lambda x, w: tx.while_loop(lambda c: c < w, lambda c: c * w, x), torch.ones(()), torch.ones(()))
    assert re.search(r'"stablehlo.multiply".* loc\(".*test_lowering_context.py":\d+:0\)', context.stablehlo_text())
    assert_expected_inline(
        re.sub(r" loc\(.*?\)", "", context.stablehlo_text()),
        """\
module @"main" {
  func.func public @main(%0: tensor<f32> {torch_ext.name = "x"}, %1: tensor<f32> {torch_ext.name = "w"}) -> (tensor<f32>) {
    %2, %3 = "stablehlo.while"(%0, %1) ({
    ^entry(%4: tensor<f32>, %5: tensor<f32>):
      %6 = "stablehlo.compare"(%4, %5) {comparison_direction = #stablehlo<comparison_direction LT>} : (tensor<f32>, tensor<f32>) -> (tensor<i1>)
      "stablehlo.return"(%6) : (tensor<i1>) -> ()
    }, {
    ^entry(%7: tensor<f32>, %8: tensor<f32>):
      %9 = "stablehlo.multiply"(%7, %8) : (tensor<f32>, tensor<f32>) -> (tensor<f32>)
      "stablehlo.return"(%9, %8) : (tensor<f32>, tensor<f32>) -> ()
    }) : (tensor<f32>, tensor<f32>) -> (tensor<f32>, tensor<f32>)
    "func.return"(%2) : (tensor<f32>) -> ()
  }
}
""",
    )


def test_an_op_that_cannot_be_exported_is_named():
    (x,) = on_device(2)
    for context in (tx.lower(torch.special.airy_ai, torch.ones(2)), build([torch.special.airy_ai(x)], [x])):
        with pytest.raises(tx.Error, match=r"aten\.special_airy_ai"):
            context.stablehlo_text()


@pytest.mark.parametrize("name", ["bodyctx", 'a" {\n}\\', "naïve &lt; \udc80"])
def test_a_name_is_only_a_label(name):
    (x,) = on_device(2)
    context = build([tx.cond(x[0] > 9, lambda: x, lambda: tx.fori_loop(0, 2, lambda i, c: -c, x))])
    context.set_name_string(name)
    assert context.get_name_string() == name
    assert_same(run_with(context), [x.cpu()])
    drawing = context.dot()
    assert re.match(r'digraph "([^"\\\n]|\\.)*" {\n', drawing)
    assert drawing.count("subgraph") == 6
    if shutil.which("dot"):
        subprocess.run(["dot", "-Tsvg"], input=drawing, text=True, capture_output=True, check=True)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: tx.LoweringContext().ir_text(), "Call build"),
        (lambda x: tx.LoweringContext(special_scalars="none"), "'inline'"),
        (lambda x: tx.LoweringContext(3), "string"),
        (lambda x: build([x.cpu()]), "outputs[0] must be a tensor on the ext device"),
        (lambda x: build([x], [x, 3]), "inputs[1]"),
        (lambda x: build([x], [x, x]), "shares memory"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(tx.Error, match=re.escape(words)):
        mistake(*on_device(2))


def test_a_graph_that_has_partly_run_is_refused():
    x = y = on_device(2)[0]
    for _ in range(30000):
        y = y + 1.0
    with pytest.raises(tx.Error, match="already run"):
        build([y], [x])


def test_stablehlo_needs_no_other_package():
    output = run_script("""
        import sys
        sys.modules["jax"] = sys.modules["jaxlib"] = sys.modules["llvmlite"] = None
        import torch, torch_ext as tx

        context = tx.lower(torch.sin, torch.ones(2))
        print("stablehlo.sine" in context.stablehlo_text())
        try:
            context.hlo_text()
        except tx.Error as error:
            print('pip install ".[xla]"' in str(error))
    """)
    assert output == ["True", "True"]


def test_a_sparse_tensor_is_no_parameter():
    assert tx.lower(torch.neg, torch.eye(2)).tensor_parameter_id(torch.eye(2).to_sparse()) == -1
