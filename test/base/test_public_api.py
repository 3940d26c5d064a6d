"""Every name here is promised for good. Add one only on purpose, and never remove one."""

import inspect
import pkgutil

import pytest
import torch

import torch_ext as tx

FUNCTIONS = {
    "LoweringContext": "(name='main', special_scalars=None)",
    "compile": "(fn_or_module=Ellipsis, *, dynamic=None, strict=False)",
    "composite": "(name, version=0, side_effect=False)",
    "cond": "(pred, on_true, on_false, *operands)",
    "debug.print": "(format, /, *args, **kwargs)",
    "device": "()",
    "explain": "(fn, /, *args, **kwargs)",
    "fori_loop": "(lower, upper, body, init)",
    "kernel.Nest": "(inputs, outputs, *, dram_bytes=None)",
    "kernel.amax": "(extent, term)",
    "kernel.compute": "(name, shape, element)",
    "kernel.input": "(name, shape, dtype=torch.float32)",
    "kernel.size": "(name)",
    "kernel.sum": "(extent, term)",
    "kernel.where": "(condition, on_true, on_false)",
    "layout.Layout": "(grid=(1, 1), tile=None, memory='dram', collapse=((0, -1),), pad='zero', faces=None, "
    "permute=None)",
    "layout.empty": "(shape, dtype, layout)",
    "layout.layout_of": "(t)",
    "layout.raw": "(t)",
    "layout.stream_layout": "(x, storage, *, layout=None, multicast=None, reduce=None)",
    "layout.to_layout": "(x, layout, dtype=None)",
    "layout.transfers": "(t)",
    "layout.view_layout": "(x, layout)",
    "lower": "(fn, *example_args, dynamic_shapes=None)",
    "metrics.counter": "(name)",
    "metrics.report": "()",
    "metrics.reset": "()",
    "options": "(*, backend=None, special_scalars=None, loop_allocations=None, l1_bytes=Ellipsis, eager=None, "
    "exact=None)",
    "planner.Buffer": "(id, lower, upper, size, alignment=1, offset=None, gaps=())",
    "planner.plan": "(buffers, capacity=None, time_limit=None)",
    "planner.read_csv": "(path)",
    "register_lowering": "(name, fn, *, backend='native', priority=0)",
    "scalar": "(value, dtype=None, *, device_data=True)",
    "scan": "(step, init, xs, *, reverse=False)",
    "scan_layers": "(layers, x)",
    "sharding.Mesh": "(shape, axis_names)",
    "sharding.mark_sharding": "(tensor, mesh, spec)",
    "sync": "(wait=False)",
    "while_loop": "(cond, body, init)",
}
MODULES = ["debug", "kernel", "layout", "metrics", "planner", "sharding"]


def public(holder):
    return [name for name in dir(holder) if not name.startswith("_")]


def signature_text(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def test_names_and_signatures():
    assert [module.name for module in pkgutil.iter_modules(tx.__path__) if module.name[0] != "_"] == MODULES
    found = {}
    for prefix, module in [("", tx), *((f"{name}.", getattr(tx, name)) for name in MODULES)]:
        assert public(module) == sorted(module.__all__)
        names = set(module.__all__) - {"Error", "CaptureWarning", *MODULES}
        found |= {prefix + name: signature_text(getattr(module, name)) for name in names}
    assert found == FUNCTIONS


def context():
    return tx.lower(lambda x: tx.fori_loop(0, 2, lambda i, c: c + i, x), torch.ones(2))


def stage():
    return tx.kernel.compute("out", (2,), lambda i: SOURCE[i])


def nest():
    made = tx.kernel.Nest(SOURCE, out := stage())
    made.cache_read(SOURCE, out.loop("i"))
    return made


def transfer():
    storage = tx.layout.empty((1, 2), torch.float32, tx.layout.Layout(memory="l1"))
    return tx.layout.transfers(tx.layout.stream_layout(torch.ones(2, 2), storage))[0]


SOURCE = tx.kernel.input("source", (2,))
MEMBERS = [
    (
        context,
        "build device_parameter_id_tensor_mapping dot export_c get_name_string hlo hlo_json hlo_text ir_text "
        "kernel_text loop_signatures memory_plan parameter_id_tensor_mapping set_name_string stablehlo_bytecode "
        "stablehlo_text tensor_parameter_id",
    ),
    (lambda: context().loop_signatures()[0], "body_inputs body_outputs cond_inputs count index"),
    (lambda: context().memory_plan(), "arena_bytes buffers lower_bound_bytes to_csv to_svg"),
    (tx.Error, "add_note args with_traceback"),
    (lambda: tx.planner.Buffer("a", 0, 1, 8), "alignment gaps id lower offset size upper"),
    (lambda: tx.planner.plan([]), "height lower_bound offsets status"),
    (tx.layout.Layout, "collapse faces grid memory pad permute shard_shape tile to_svg"),
    (transfer, "cores count destination index nbytes source"),
    (lambda: tx.sharding.Mesh((1,), ("x",)), "axis_names shape"),
    (nest, "cache_read compute_at kernel_text parallel plan split"),
    (lambda: nest().plan(), "buffers dram_bytes l1_bytes text"),
    (lambda: nest().plan().buffers["source_l1"], "dtype elements memory name offset per_thread scope"),
    (stage, "dtype loop name shape"),
    (lambda: stage().loop("i"), ""),
    (lambda: SOURCE[0], "abs clamp cos dtype erf exp log maximum minimum sin sqrt tanh to"),
]


@pytest.mark.parametrize(("make", "members"), MEMBERS)
def test_members(make, members):
    assert public(make()) == members.split()
