"""Every use of jax and jaxlib, whose interfaces for this are not stable.

Left alone, XLA gives wrong numbers in four ways: it checks only the byte sizes of arguments, narrows 64-bit values
unless told not to, scrambles a transposed tensor that comes through DLPack, and reads its arguments after the call
has returned. `to_numpy`, `Executable.place` and `Executable.run` close all four.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_ext import _C
from torch_ext._base.errors import ArgumentError, MissingExtraError
from torch_ext._ir import shardy
from torch_ext._ir.dtypes import NATIVE

Array = Any  # jax's


@functools.cache
def _jax() -> Any:
    try:
        import jax
        import jax.dlpack
        import jax.extend.backend
    except ImportError as error:
        raise MissingExtraError.at(
            "This needs XLA, which is an optional extra", 'Install it from a clone of torch_ext: pip install ".[xla]"'
        ) from error
    return jax


def _as_hlo(stablehlo: str) -> Any:
    _jax()
    from jaxlib import _jax as jaxlib

    return jaxlib.mlir.mlir_module_to_xla_computation(stablehlo, use_tuple_args=False, return_tuple=True)


def hlo_text(stablehlo: str) -> str:
    return str(_as_hlo(stablehlo).as_hlo_text())


def hlo_proto(stablehlo: str) -> bytes:
    return bytes(_as_hlo(stablehlo).as_serialized_hlo_module_proto())


def library_path() -> Path:
    """Returns the shared library that holds XLA."""
    _jax()
    import jaxlib

    return next(Path(jaxlib.__file__).parent.glob("libjax_common.*"))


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


def default_device() -> Any:
    """Returns the device that `jax.default_device` has chosen, or else this process's first."""
    chosen = _jax().config.jax_default_device
    return _first_device(chosen) if chosen is None or isinstance(chosen, str) else chosen


@functools.cache
def _first_device(platform: str | None) -> Any:
    return _jax().local_devices(backend=platform)[0]


def cuda_device(index: int) -> Any:
    try:
        return _jax().local_devices(backend="cuda")[index]
    except (RuntimeError, IndexError) as error:
        advice = 'Install the CUDA plugin of jax, as in: pip install "jax[cuda13]"'
        raise MissingExtraError.at(f"XLA has no device for cuda:{index}", advice) from error


def is_one_process() -> bool:
    return bool(_jax().process_count() == 1)


def callback_target(device: Any) -> str:
    return "xla_ffi_python_cpu_callback" if device.platform == "cpu" else "xla_ffi_python_gpu_callback"


def through_dlpack(tensor: torch.Tensor) -> Array:
    """Returns an array over the tensor's own memory. The protocol makes XLA's stream wait for torch's."""
    with _jax().enable_x64(True):
        return _jax().dlpack.from_dlpack(tensor.detach().resolve_conj().resolve_neg().contiguous())


def sharding_of(array: Array) -> tuple[str, str] | None:
    """Returns the mesh and the axes of each dimension in Shardy's syntax, unless every device has all of it."""
    if array.sharding.is_fully_replicated:
        return None
    spec = [*array.sharding.spec, *[None] * (array.ndim - len(array.sharding.spec))]
    return shardy.mesh_text(array.sharding.mesh.shape), shardy.dimensions_text(spec)


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    kind: np.dtype[Any] = _jax().numpy.dtype(str(dtype).removeprefix("torch."))
    return kind


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Returns a row-major array, which shares memory with a row-major tensor.

    A dtype that NumPy lacks goes through bytes.
    """
    if tensor.dtype in NATIVE:
        return tensor.contiguous().numpy(force=True)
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


def _joined(shards: Sequence[Array], placement: Any) -> Array:
    counts = [math.prod(placement.mesh.shape[name] for name in shardy.names_in(axes)) for axes in placement.spec]
    shape = [size * count for size, count in zip(shards[0].shape, [*counts, *[1] * shards[0].ndim], strict=False)]
    return _jax().make_array_from_single_device_arrays(tuple(shape), placement, list(shards))


class Executable:
    def __init__(
        self, module: _C.XlaModule, callbacks: Sequence[Callable[..., Any]], device: Any, keeps_shardings: bool
    ) -> None:
        jax = _jax()
        from jax.interpreters import mlir
        from jaxlib import _jax as jaxlib

        axes = shardy.axes_in(module.mesh)
        count = math.prod(axes.values())
        devices = jax.devices(device.client.platform)[:count] if axes else [device]
        if len(devices) < count:
            raise ArgumentError.at(
                f"The mesh needs {count} devices, but XLA has {len(devices)}",
                "Start more processes with jax.distributed.initialize, or set JAX_NUM_CPU_DEVICES.",
            )
        options = jax.extend.backend.get_compile_options(1, count, np.array([[device.id for device in devices]]))
        options.executable_build_options.use_spmd_partitioning = (
            options.executable_build_options.use_shardy_partitioner
        ) = bool(axes)
        # Otherwise XLA may skip a rounding to float16 or bfloat16.
        options.env_option_overrides = [*options.env_option_overrides, ("xla_allow_excess_precision", False)]
        options.executable_build_options.allow_spmd_sharding_propagation_to_output = [keeps_shardings]
        self._is_sharded = bool(axes)
        self._devices = devices
        self._put = jaxlib.batched_device_put
        # Newer releases of jax deprecate the second.
        on_one = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
        self._placement = on_one(devices[0])
        self._placements: dict[int, Any] = {}  # of a sharded program's parameters
        if axes:
            mesh = jax.sharding.Mesh(np.array(devices).reshape(tuple(axes.values())), tuple(axes))
            self._placement = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
            specs = map(shardy.spec_in, module.parameter_shardings)
            self._placements = {
                k: jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec)) for k, spec in enumerate(specs)
            }
        with mlir.make_ir_context():
            parsed = mlir.ir.Module.parse(module.text)
            self._loaded = devices[0].client.compile_and_load(
                parsed, jaxlib.DeviceList(tuple(devices)), options, host_callbacks=list(callbacks)
            )
        self._result_placements: list[Any] | None = None
        if axes and keeps_shardings:
            from jax._src.sharding_impls import parse_flatten_op_sharding

            chosen = self._loaded.get_output_shardings()
            self._result_placements = [
                jax.sharding.NamedSharding(mesh, parse_flatten_op_sharding(sharding, mesh)[0]) for sharding in chosen
            ]

    def is_in_place(self, position: int, array: Array) -> bool:
        return bool(array.sharding == self._placements.get(position, self._placement))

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
            if not placement.is_fully_addressable:
                return jax.make_array_from_callback(value.shape, placement, value.__getitem__)
            return jax.device_put(value, placement)

    def run(self, arguments: Sequence[Array], types: Sequence[tuple[np.dtype[Any], tuple[int, ...]]]) -> list[Array]:
        """Returns when all is done, so the arguments' memory may then change.

        Each result is whole and on one device, unless shardings are kept.
        """
        if [(argument.dtype, argument.shape) for argument in arguments] != list(types):
            raise _C.InternalError("bug in torch_ext: XLA's arguments have other types than its parameters")
        with _jax().enable_x64(True):
            parts = self._loaded.execute_sharded(arguments).disassemble_into_single_device_arrays()
            results = (
                [shards[0] for shards in parts]
                if self._result_placements is None
                else list(map(_joined, parts, self._result_placements))
            )
        for result in results:
            result.block_until_ready()
        return results
