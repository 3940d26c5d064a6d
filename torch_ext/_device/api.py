"""The public face of the device, and its registration with torch."""

import contextlib
import functools
import threading
import warnings
from typing import Any

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._backend.jit import connect_aten
from torch_ext._base.errors import ArgumentError, UnsupportedError
from torch_ext._base.locks import fork_safe
from torch_ext._device import autocast, collectives, kernels, pending
from torch_ext._device import storage as storages
from torch_ext._device.lazy import LazyDevice
from torch_ext._ir.array import building
from torch_ext._ir.dtypes import NATIVE
from torch_ext._ops.promotion import cast_exactly, number_dtype
from torch_ext._staging.torch_forms import FORMS
from torch_ext._torch_private import device as private_device
from torch_ext._tracing.device import register_device
from torch_ext._tracing.number import as_python_number

_lock = fork_safe(threading.Lock())


class _DeviceModule:
    """`torch.ext`. It claims to be unavailable, or torch would pin memory and save random state for CPU code."""

    device = staticmethod(contextlib.nullcontext)

    def is_available(self) -> bool:
        return False

    _is_in_bad_fork = is_available

    def is_initialized(self) -> bool:
        return True

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def synchronize(self, device: object = None) -> None:
        sync(wait=True)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    # The device draws its seeds from the CPU's generator, and so has no state of its own.
    def manual_seed_all(self, seed: int) -> None:
        pass

    def get_rng_state(self, device: object = None) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_rng_state(self, state: torch.Tensor, device: object = None) -> None:
        pass


class _Generator(torch.Generator):
    """The CPU's generator under the device's name. Its draws run on the host."""

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return storages.handle()

    def clone_state(self) -> torch.Generator:
        return _Generator().set_state(self.get_state())


def _new_generator(device: Any = None) -> torch.Generator | None:
    is_ours = isinstance(device, str | torch.device) and torch.device(device).type == storages.NAME
    return _Generator() if is_ours else None


def _new_storage(size: int, device: torch.device) -> torch.UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def _restore_storage(storage: Any, location: str) -> Any:
    target = torch.device(location) if location.partition(":")[0] == storages.NAME else None
    return target and _new_storage(storage.nbytes(), target).copy_(storage)


def _saved_location(storage: Any) -> str | None:
    return f"{storages.NAME}:0" if storage.device.type == storages.NAME else None


@functools.cache
def _register() -> list[torch.library.Library]:
    """Returns the libraries, since the kernels last as long as they do."""
    if (taken := private.custom_device_name()) is not None:
        raise UnsupportedError.at(f"torch has room for one extension device, and {taken!r} has taken it")
    if torch.cuda.is_available():
        # pytorch/pytorch#161129
        message = "Registering the ext device may break backward passes on CUDA tensors in this process."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    private_device.register_device(storages.NAME, _DeviceModule(), _C.answer_despite_error)
    private_device.intercept_new_storage(storages.NAME, _new_storage)
    _C.intercept_new(torch.Generator, _new_generator)
    private_device.print_from_cpu(storages.is_on_device)
    private_device.register_control_flow(FORMS)
    register_device(LazyDevice())
    torch.serialization.register_package(5, _saved_location, _restore_storage)

    connect_aten()
    _C.register_view_kernels()
    by_name, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    above_autograd = kernels.kernels_from_table("device_composite")
    for op, kernel in (kernels.backend_kernels() | above_autograd).items():
        by_name.impl(op, kernel, "PrivateUse1")
    for op, kernel in above_autograd.items():
        by_name.impl(op, kernel, "AutogradPrivateUse1")
    fallback.fallback(kernels.any_op, "PrivateUse1")
    for key in ("SparsePrivateUse1", "SparseCsrPrivateUse1"):
        fallback.fallback(kernels.refuse_sparse, key)
    for op, kernel in autocast.kernels().items():
        by_name.impl(op, kernel, "AutocastPrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    groups = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that torch's own kernel is replaced
        for op, kernel in collectives.kernels().items():
            groups.impl(op, kernel, "PrivateUse1", allow_override=True)
    return [by_name, fallback, groups]


def device() -> torch.device:
    """Returns the lazy device, `torch.device("ext", 0)`. The first call registers it with torch.

    Ops on its tensors are recorded. They run, as one program, when a value is needed or at `sync`.
    """
    with _lock, private.plain_torch():
        _register()
    return storages.handle()


def sync(wait: bool = False) -> None:
    """Runs everything that is pending on the device.

    Any error is raised here. Without `wait`, what can no longer fail may go on while the next step is recorded.
    """
    pending.sync("torch_ext.sync()", waits=bool(wait))


def scalar(value: bool | int | float, dtype: torch.dtype | None = None, *, device_data: bool = True) -> torch.Tensor:
    """Returns a 0-dim tensor on the device whose device-data flag is set by hand, whatever the policy and the value.

    With `device_data` it is a parameter of the programs that read it. Without, it is a constant in them.
    """
    number = as_python_number(value)
    if number is None:
        raise ArgumentError.at(f"scalar takes a Python number, but received a {type(value).__name__}")
    dtype = number_dtype(number) if dtype is None else dtype
    if not isinstance(dtype, torch.dtype) or dtype not in NATIVE:
        raise ArgumentError.at(
            f"scalar cannot have the dtype {dtype}", "Use bool, an integer dtype, float32 or float64."
        )
    device()
    with building(_C.Builder()):
        fitted = cast_exactly(number, dtype).value.number
    return storages.new_tensor(
        storages.scalar_leaf(fitted, dtype, _C.Origin.DEVICE_DATA if device_data else _C.Origin.INLINED)
    )
