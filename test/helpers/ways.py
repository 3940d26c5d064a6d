"""The ways in which a test's `program(control_flow, *arguments)` can run."""

import jax
import jax.extend.backend
import numpy as np
import torch
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

import torch_ext as tx


def directly(program, *arguments):
    return program(tx, *arguments)


def compiled(program, *arguments):
    return tx.compile(lambda *inner: program(tx, *inner))(*arguments)


def on_xla(program, *arguments):
    with tx.options(backend="xla"):
        return program(tx, *arguments)


def device_on_xla(program, *arguments):
    with tx.options(backend="xla"):
        return on_device(program, *arguments)


def _write_back(arguments, final):
    tree_map(lambda before, after: before.copy_(after) if isinstance(before, torch.Tensor) else None, arguments, final)


def on_device(program, *arguments):
    moved = tree_map_only(torch.Tensor, lambda x: x.to(tx.device()), arguments)
    result = program(tx, *moved)
    _write_back(arguments, moved)
    return tree_map_only(torch.Tensor, lambda x: x.cpu(), result)


def run_stablehlo(text, parameters):
    """Compiles and runs the text with jaxlib alone."""
    client = jax.extend.backend.get_backend("cpu")
    with jax.enable_x64(True):
        options = jax.extend.backend.get_compile_options(1, 1)
        executable = client.compile_and_load(text, client.local_devices()[:1], options)
        results = executable.execute([jax.device_put(np.array(x.numpy(), order="C")) for x in parameters])
    return [torch.from_numpy(np.array(result)) for result in results]


def refined(text, parameters):
    """Gives a module with dynamic dimensions the parameters' shapes, by StableHLO's own passes."""
    names = {torch.float32: "f32", torch.float64: "f64", torch.int64: "i64", torch.bool: "i1"}
    types = ",".join(f"tensor<{''.join(f'{n}x' for n in x.shape)}{names[x.dtype]}>" for x in parameters)
    passes = f"stablehlo-refine-arguments{{types='{types}'}},stablehlo-refine-shapes"
    with mlir.make_ir_context():
        stablehlo.register_stablehlo_passes()
        module = mlir.ir.Module.parse(text)
        PassManager.parse(f"builtin.module({passes},func.func(stablehlo-canonicalize-dynamism))").run(module.operation)
        return str(module)


def exported(program, *arguments):
    results = []

    def function(*inner):
        results.append(tree_flatten((program(tx, *inner), inner)))
        return results[-1][0]

    context = tx.lower(function, *arguments)
    values = iter(run_stablehlo(context.stablehlo_text(), context.parameter_id_tensor_mapping().values()))
    leaves, structure = results[0]
    result, final = structure.unflatten([next(values) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])
    _write_back(arguments, final)
    return result


WAYS = {
    "cpu": directly,
    "compiled": compiled,
    "device": on_device,
    "exported": exported,
    "xla": on_xla,
    "device-xla": device_on_xla,
}
