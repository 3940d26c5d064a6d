"""What accelerators need of StableHLO, and of the XLA back end."""

import json
import math
import re

import pytest
import torch
from oracle import assert_same
from processes import run_script
from torch import nn
from torch.nn import functional
from ways import exported, on_xla

import torch_ext as tx
from torch_ext._backend import xla

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def names_in(context):
    return [name.replace("\\22", '"') for name in re.findall(r'torch_ext.name = "(.*?)"', context.stablehlo_text())]


def lines_with(op, function, *arguments):
    return [line for line in tx.lower(function, *arguments).stablehlo_text().splitlines() if f"stablehlo.{op}" in line]


def test_every_parameter_has_a_name():
    model, scale = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.ones(4)

    def run(state, *rows):
        return tx.scan(lambda h, x: (model(h) * scale + x, None), state["h"], rows[0])[0]

    context = tx.lower(run, {"h": torch.ones(2, 4)}, torch.ones(3, 4), 0.5)
    names = names_in(context)
    assert len(set(names)) == len(names) == len(context.parameter_id_tensor_mapping())
    assert names[:3] == ['state["h"]', "rows[0]", "rows[1]"] and names[-1] == "random state"
    for name, tensor in [*model.state_dict(prefix="model.", keep_vars=True).items(), ("scale", scale)]:
        assert names[context.tensor_parameter_id(tensor)] == name
    assert f"scalar at test_accelerators.py:{run.__code__.co_firstlineno + 1}" in names


def test_a_name_stays_text():
    context = tx.lower(lambda table: sum(table.values()), {'a") {\n\u00e9': torch.ones(1)})
    assert context.hlo_text().startswith("HloModule")


def test_a_model_on_the_device_is_lowered_as_on_the_cpu():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(3, 4)
    contexts = [tx.lower(model.to(device), x.to(device)) for device in ("cpu", tx.device())]
    assert contexts[0].stablehlo_text() == contexts[1].stablehlo_text()
    assert contexts[1].tensor_parameter_id(model[0].weight) == 1
    assert_same(contexts[1].parameter_id_tensor_mapping()[0], x)
    assert model[1].num_batches_tracked.item() == 0


def test_lowering_can_read_a_value_from_the_device():
    sizes = torch.tensor([1, 2]).to(tx.device()) + 1
    context = tx.lower(lambda x: x[: sizes.tolist()[0]].repeat(int(sizes.sum())), torch.ones(4).to(tx.device()))
    assert "tensor<10xf32>" in context.stablehlo_text()


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "f16")])
@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("dot_general", lambda a, b: functional.linear(a[0], b[0], b[0, 0])),
        ("dot_general", lambda a, b: tx.fori_loop(0, 3, lambda i, c: (c @ b).tanh(), a)),
        ("convolution", functional.conv1d),
    ],
)
def test_half_products_keep_their_operands(op, function, dtype, name):
    operands = torch.randn(2, 8, 8, 8).to(dtype) / 4
    (line,) = lines_with(op, function, *operands)
    assert re.search(rf"DEFAULT.*x{name}>, tensor<\w+x{name}>\) -> \(tensor<\w+xf32>", line)
    with tx.options(eager=True):
        expected = function(*operands)
    assert_same(on_xla(lambda _, *x: tx.compile(function)(*x), *operands), expected, 2e-2)


@pytest.mark.parametrize(("setting", "level"), [("highest", "HIGHEST"), ("high", "HIGH"), ("medium", "DEFAULT")])
def test_precision_follows_torch(setting, level):
    x, product = torch.ones(2, 2), tx.compile(torch.mm)
    on_xla(lambda _: product(x, x))
    torch.set_float32_matmul_precision(setting)
    try:
        assert f"precision {level}>" in lines_with("dot_general", torch.mm, x, x)[0]
        assert "precision HIGHEST>" in lines_with("dot_general", torch.mm, x.double(), x.double())[0]
        on_xla(lambda _: product(x, x))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert tx.metrics.counter("compiles") == 1 + (setting != "highest")


def _trained(loss):
    return lambda x: torch.func.grad(loss)(x)


@pytest.mark.parametrize(
    "function",
    [
        functional.dropout,
        nn.BatchNorm1d(4),
        nn.InstanceNorm1d(4),
        nn.TransformerEncoderLayer(4, 2, 8),
        lambda x: (x.var(), x.std(0), *torch.var_mean(x, 1)),
        lambda x: (x.log2(), x.log10(), torch.fft.fft(x, norm="ortho").abs()),
        lambda x: (x.bernoulli(), x.exponential_(), x.cauchy_(), x.geometric_(0.3), x.normal_(), x.multinomial(2)),
        lambda x: (torch.arange(4.0), torch.arange(0, 1, 0.1), torch.arange(3, dtype=torch.float32)),
        _trained(lambda x: functional.mse_loss(x, x.flip(0)) + x.std()),
    ],
)
def test_no_float64_without_float64_tensors(function):
    assert "f64>" not in tx.lower(function, torch.rand(4, 4)).stablehlo_text()


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("shift", [0, 1e4])
def test_moments_in_float32_are_as_exact_as_torchs(scale, shift):
    x = (torch.randn(3, 20_000) + shift) * scale
    for ours, theirs in zip(tx.compile(torch.std_mean)(x, 1), torch.std_mean(x, 1), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=3e-6, atol=1e-7 * scale)


def test_moments_of_special_values():
    x = torch.tensor([[3e38, 3e38], [math.inf, 1], [math.nan, 1], [0, 0], [0.1, 0.1], [1e-44, 3e-44]])
    torch.testing.assert_close(tx.compile(torch.var)(x, 1), x.var(1), equal_nan=True, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("function", "base", "lowest", "highest"), [(torch.log2, 2, -149, 127), (torch.log10, 10, -37, 38)]
)
def test_logarithms_in_float32(function, base, lowest, highest):
    powers = torch.arange(lowest, highest + 1.0)
    assert torch.equal(tx.compile(function)((base ** powers.double()).float()), powers)
    x = torch.cat([(torch.randn(5000) * 20).exp(), 1 + torch.randn(1000) / 100, torch.tensor([0, -1, math.inf])])
    torch.testing.assert_close(tx.compile(function)(x), function(x.double()).float(), rtol=3e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "bounds", [(-1, 1, 0.1), (0.5, 900.0, 0.25), (1e-9, 1.0, 0.01), (1e-30, 1.0, 0.5), (3, -3.3, -0.7)]
)
def test_ranges_in_float32(bounds):
    ours, theirs = tx.compile(lambda: torch.arange(*bounds))(), torch.arange(*bounds, dtype=torch.float64).float()
    torch.testing.assert_close(ours, theirs, rtol=1.2e-7, atol=1e-15)
    assert ours[0] == theirs[0]


def test_written_parameters_alias_their_results():
    def update(_, read, written):
        written += read
        return read * 2

    (line,) = [x for x in tx.lower(update, None, *torch.ones(2, 3)).stablehlo_text().splitlines() if "@main" in x]
    assert re.findall(r"(%\d): [^%]*aliasing_output = (\d)", line) == [("%1", "1")]
    read, written = torch.ones(3), torch.ones(3)
    assert (exported(update, read, written).tolist(), written.tolist()) == ([2] * 3, [2] * 3)


def test_the_module_as_a_proto_and_as_json():
    context = tx.lower(lambda a, b: (a @ b).sin(), torch.ones(2, 3), torch.ones(3, 4))
    module = json.loads(context.hlo_json())
    assert [shape["dimensions"] for shape in module["hostProgramShape"]["parameters"]] == [["2", "3"], ["3", "4"]]
    by_opcode = {x["opcode"]: x for computation in module["computations"] for x in computation["instructions"]}
    assert by_opcode["dot"]["dotDimensionNumbers"]["lhsContractingDimensions"] == ["1"]
    from jaxlib import xla_client

    assert xla_client.XlaComputation(context.hlo()).as_hlo_text() == context.hlo_text()


def test_several_devices():
    words = run_script("""
        import os, signal, threading
        os.environ["JAX_NUM_CPU_DEVICES"] = "4"
        import jax, torch, torch_ext as tx
        from torch_ext._backend import xla
        from torch_ext._device.storage import storage_of

        def array_of(tensor):
            return storage_of(tensor).value.source.on_xla

        mesh, start = tx.sharding.Mesh((2, 2), ("a", "b")), torch.arange(32.0).view(8, 4)
        with tx.options(backend="xla"):
            with jax.default_device(jax.devices()[3]):
                chosen = start.to(tx.device()) + 1
                tx.sync()
            print(array_of(chosen).device.id)

            x = tx.sharding.mark_sharding(start.to(tx.device()), mesh, (("a", "b"), None))
            turned, total = x.t() + 1, x.sum()
            to_tensor, xla.to_tensor = xla.to_tensor, None  # nothing may come to the host
            for _ in range(2):
                x.mul_(2)
                turned, total = turned * 2, total + x.sum()
                tx.sync()
            print(*(array_of(y).addressable_shards[0].data.size for y in (x, turned)))
            xla.to_tensor = to_tensor
            print(turned.cpu().equal((start.t() + 1) * 4), total.item() == 7 * start.sum().item())
            print(torch.special.airy_ai(turned).cpu().equal(torch.special.airy_ai(turned.cpu())))

            rows = tx.sharding.mark_sharding(torch.ones(8), mesh, ("a",))
            signal.signal(signal.SIGINT, signal.default_int_handler)
            for loop in (
                lambda steps: tx.while_loop(lambda c: c.sum() < steps, lambda c: c + 1, rows),
                lambda steps: tx.fori_loop(0, steps, lambda i, c: c.sin() + c.sum(), rows),
            ):
                loop(10)
                threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
                try:
                    loop(10**15)
                except KeyboardInterrupt:
                    print("stopped")
    """)
    assert words == ["3", "8", "8", "True", "True", "True", "stopped", "stopped"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
def test_dlpack_keeps_values_and_dtypes(dtype):
    x = torch.arange(12).view(3, 4).to(dtype).t()
    assert torch.equal(torch.from_dlpack(xla.through_dlpack(x)), x)


@needs_gpu
def test_cuda_tensors_stay_on_their_gpu():
    weight = torch.randn(64, 64, device="cuda", requires_grad=True)

    def run(x, count):
        for _ in range(10):
            x = (x @ weight / 8).tanh()
        count += 1
        return x

    x, count = torch.randn(8, 64, device="cuda"), torch.zeros(2, device="cuda")
    with tx.options(backend="xla"):
        y = tx.compile(run)(x.sin(), count)
        (gradient,) = torch.autograd.grad(y.sum(), weight)
    assert y.is_cuda and count.tolist() == [1, 1]
    expected = run(x.sin(), count)
    torch.testing.assert_close(
        (y, gradient), (expected, *torch.autograd.grad(expected.sum(), weight)), atol=1e-4, rtol=1e-4
    )


@needs_gpu
def test_cuda_backward_survives_the_device():
    words = run_script("""
        import torch, torch_ext as tx
        tx.device()
        x = torch.ones(2, device="cuda", requires_grad=True)
        (x * 3).sum().backward()
        print(x.grad.sum().item())
    """)
    assert words == ["6.0"]
