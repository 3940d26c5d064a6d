"""Every use of jax and jaxlib, whose interfaces for this are not stable.

Left alone, XLA gives wrong numbers in four ways: it checks only the byte sizes of arguments, narrows 64-bit values
unless told not to, scrambles a transposed tensor that comes through DLPack, and reads its arguments after the call
has returned. `to_numpy`, `Executable.place` and `Executable.run` close all four.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_ext import _C
from torch_ext._base.errors import ArgumentError, MissingExtraError

Array = Any  # jax's


@functools.cache
def _jax() -> Any:
    try:
        import jax
        import jax.extend.backend
    except ImportError as error:
        raise MissingExtraError.at(
            "This needs XLA, which is an optional extra", 'Install it from a clone of torch_ext: pip install ".[xla]"'
        ) from error
    return jax


def hlo_text(stablehlo: str) -> str:
    _jax()
    from jaxlib import _jax as jaxlib

    text: str = jaxlib.mlir.mlir_module_to_xla_computation(
        stablehlo, use_tuple_args=False, return_tuple=True
    ).as_hlo_text()
    return text


def portable_artifact(text: str, target: str | None) -> bytes:
    _jax()
    from jaxlib import _jax as jaxlib
    from jaxlib.mlir.dialects import stablehlo

    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")]

    if target is None:
        target = stablehlo.get_version_from_compatibility_requirement(
            stablehlo.StablehloCompatibilityRequirement.WEEK_12
        )
    oldest, newest = stablehlo.get_minimum_version(), stablehlo.get_current_version()
    if not (
        isinstance(target, str)
        and re.fullmatch(r"\d+\.\d+\.\d+", target, re.ASCII)
        and numbers(oldest) <= numbers(target) <= numbers(newest)
    ):
        raise ArgumentError.at(f"The target must be a StableHLO version from {oldest} to {newest}, but is {target!r}")
    if numbers(target) < [0, 19, 0] and "stablehlo.composite " in text:
        raise ArgumentError.at(f"Composites need a target of 0.19.0 or later, but it is {target}")
    try:
        artifact: bytes = jaxlib.mlir.serialize_portable_artifact(text, target, "sdy.mesh" in text)
    except RuntimeError as error:
        raise ArgumentError.at(f"The program cannot be written for StableHLO {target}", str(error)) from error
    return artifact


def is_on_cpu() -> bool:
    return bool(_jax().default_backend() == "cpu")


def callback_target() -> str:
    return "xla_ffi_python_cpu_callback" if is_on_cpu() else "xla_ffi_python_gpu_callback"


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    kind: np.dtype[Any] = _jax().numpy.dtype(str(dtype).removeprefix("torch."))
    return kind


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Returns a row-major array, which shares memory with a row-major tensor.

    It goes through bytes, as NumPy lacks some dtypes.
    """
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)


def to_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """Copies the array into a new tensor."""
    tensor = torch.empty(array.shape, dtype=dtype, device="cpu")
    to_numpy(tensor)[...] = np.asarray(array)
    return tensor


@functools.lru_cache(maxsize=4096)
def _abstract(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    with _jax().enable_x64(True):
        return _jax().core.ShapedArray(shape, dtype)


class Executable:
    def __init__(self, module: _C.XlaModule, callbacks: Sequence[Callable[..., Any]]) -> None:
        jax = _jax()
        from jax.interpreters import mlir
        from jaxlib import _jax as jaxlib

        axes = {name: int(size) for name, size in re.findall(r'"(\w+)"=(\d+)', module.mesh)}
        count = math.prod(axes.values())
        devices = jax.devices()[:count] if axes else jax.local_devices()[:1]
        if len(devices) < count:
            raise ArgumentError.at(
                f"The mesh needs {count} devices, but XLA has {len(devices)}",
                "Start more processes with jax.distributed.initialize, or set JAX_NUM_CPU_DEVICES.",
            )
        options = jax.extend.backend.get_compile_options(1, count, np.array([[device.id for device in devices]]))
        options.executable_build_options.use_spmd_partitioning = (
            options.executable_build_options.use_shardy_partitioner
        ) = bool(axes)
        self._is_sharded = bool(axes)
        self._devices = devices
        self._put = jaxlib.batched_device_put
        self._placement = jax.sharding.SingleDeviceSharding(devices[0])
        self._placements: dict[int, Any] = {}  # of a sharded program's parameters
        if axes:
            mesh = jax.sharding.Mesh(np.array(devices).reshape(tuple(axes.values())), tuple(axes))
            specs = ([name or None for name in re.findall(r'{"?(\w*)"?}', text)] for text in module.parameter_shardings)
            self._placements = {
                k: jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec)) for k, spec in enumerate(specs)
            }
        with mlir.make_ir_context():
            parsed = mlir.ir.Module.parse(module.text)
            self._loaded = devices[0].client.compile_and_load(
                parsed, jaxlib.DeviceList(tuple(devices)), options, host_callbacks=list(callbacks)
            )

    def is_in_place(self, position: int, array: Array) -> bool:
        return bool(array.sharding == self._placements.get(position, self._placement))

    def can_place(self, position: int, array: Array) -> bool:
        """Returns whether `place` can do without the host: the array is there already, or is whole on one device."""
        return self.is_in_place(position, array) or len(array.sharding.device_set) == 1

    def place(self, position: int, value: np.ndarray | Array) -> Array:
        """Puts the value on the devices of parameter `position`. Every process holds all of it."""
        jax, placement = _jax(), self._placements.get(position, self._placement)
        is_on_host = isinstance(value, np.ndarray)
        if is_on_host and not self._is_sharded:
            # What device_put ends in, at a fraction of its cost.
            return self._put(_abstract(value.shape, value.dtype), placement, [value], self._devices, enable_x64=True)
        if not is_on_host and self.is_in_place(position, value):
            return value
        with jax.enable_x64(True):
            if self._is_sharded:
                return jax.make_array_from_callback(value.shape, placement, value.__getitem__)
            return jax.device_put(value, placement)

    def run(self, arguments: Sequence[Array], types: Sequence[tuple[np.dtype[Any], tuple[int, ...]]]) -> list[Array]:
        """Returns when all is done, so the arguments' memory may then change. Each result is whole, on one device."""
        if [(argument.dtype, argument.shape) for argument in arguments] != list(types):
            raise _C.InternalError("bug in torch_ext: XLA's arguments have other types than its parameters")
        with _jax().enable_x64(True):
            results = [
                shards[0] for shards in self._loaded.execute_sharded(arguments).disassemble_into_single_device_arrays()
            ]
        for result in results:
            result.block_until_ready()
        return results
