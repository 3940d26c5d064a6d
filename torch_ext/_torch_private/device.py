"""What the lazy device needs of torch's private API."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_ext._torch_private import (
    OpOverload,
    aten_op,
    has_own_dispatch,
    hidden_from_dynamo,
    is_composite,
    schema_of,
    tree_leaves,
)

_kept_alive: list[object] = []
_DEVICE_KEY = torch._C.DispatchKey.PrivateUse1
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
increment_versions = torch._C._increment_version


def with_lazy_flags_of(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    torch._C._set_conj(tensor, model.is_conj())
    torch._C._set_neg(tensor, model.is_neg())
    return tensor


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Hides a kernel's own ops from autograd and autocast."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        yield


def on_cpu_kernel(op: OpOverload) -> Callable[..., Any]:
    return functools.partial(op._handle.redispatch_boxed, _CPU_KEYS)


def has_memory_alone(tensor: Any) -> bool:
    """Returns whether no other tensor, and no C++ code, holds this one or its storage."""
    # The storage's Python object holds it too.
    return bool(tensor._use_count() == 1 and torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) == 2)


def without_device_autocast() -> contextlib.AbstractContextManager[Any]:
    keys: Any = torch._C.DispatchKey
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(keys.AutocastPrivateUse1))


def _ops_registered_for(*keys: str) -> Iterator[OpOverload]:
    names = {name for key in keys for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)}
    for name in sorted(name.removeprefix("aten::") for name in names if name.startswith("aten::")):
        yield aten_op(name)


def ops_with_cpu_autocast() -> list[OpOverload]:
    return list(_ops_registered_for("AutocastCPU"))


def ops_with_default_kernels() -> list[OpOverload]:
    """Returns the ATen ops, views aside, that have a kernel for every device that registers none."""
    ops = _ops_registered_for("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return [op for op in ops if not (op.is_view or torch.Tag.inplace_view in op.tags or is_composite(op))]


def ops_with_only_backend_kernels() -> list[OpOverload]:
    """Returns the ATen ops that have a kernel for the CPU, and none for a device that registers none."""
    keys = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd"
    served = set(_ops_registered_for(*keys))
    return [op for op in _ops_registered_for("CPU") if op not in served]


def foreach_ops() -> list[OpOverload]:
    ops = _ops_registered_for("CompositeExplicitAutograd")
    return [op for op in ops if op.name().startswith("aten::_foreach_") and not schema_of(op).outs]


def is_primitive_on_cpu(op: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CPU")


class _Engine:
    """Autograd's engine, for a process with the device."""

    def __init__(self, engine: Any, errors: list[BaseException]) -> None:
        self._engine = engine
        self._errors = errors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        # The engine started its threads before the device existed, so it has none for it.
        with torch.autograd.set_multithreading_enabled(
            torch.cuda.is_available() and torch.autograd.is_multithreading_enabled()
        ):
            try:
                return self._engine.run_backward(*args, **kwargs)
            except SystemError:
                if not self._errors:
                    raise
        # An exception from a hook, which the guard had to put aside.
        error = self._errors.pop()
        self._errors.clear()
        raise error


def register_device(
    name: str, module: object, answer_despite_error: Callable[[object, list[BaseException]], Any]
) -> None:
    # Otherwise the first backward would start a thread for the device, and a process with that cannot fork.
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).sum().backward()

    errors: list[BaseException] = []

    class Guard(torch._C._acc.DeviceGuard):
        # pybind11 takes a bare C function for "not overridden". A partial runs no Python code either.
        type_ = staticmethod(functools.partial(answer_despite_error(torch._C._autograd.DeviceType.PrivateUse1, errors)))

    # torch keeps only the C++ halves of these alive.
    _kept_alive.extend((torch.utils.backend_registration._DummyPrivateUse1Hook(), Guard()))
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, module, *_kept_alive)
    variable: Any = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine, errors)


def intercept_new_storage(name: str, make: Callable[[int, torch.device], Any]) -> None:
    """Routes new storages on the device to `make`.

    A device that is written in Python has no allocator, so torch would crash in making a storage on it.
    """
    allocate = torch.UntypedStorage.__new__

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or isinstance(device, int) or torch.device(device).type != name:
            return allocate(cls, *args, **kwargs)
        if args and not isinstance(args[0], int):
            return make(len(args[0]), torch.device(device)).copy_(allocate(cls, *args))
        return make(args[0] if args else 0, torch.device(device))

    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[method-assign]


def print_from_cpu(applies: Callable[[torch.Tensor], bool]) -> None:
    """Makes torch print a CPU copy. It formats with a dozen ops, each of which the device would compile."""
    module: Any = torch._tensor_str
    format_values = module._tensor_str
    module._tensor_str = lambda tensor, indent: format_values(tensor.cpu() if applies(tensor) else tensor, indent)


def register_control_flow(forms: dict[str, Callable[..., Any]]) -> None:
    """Registers our forms of torch's control flow, at autograd's key too, so that we give or refuse the gradient."""
    for name, form in forms.items():
        _register_form(getattr(torch.ops.higher_order, name), form)


def _register_form(operator: Any, form: Callable[..., Any]) -> None:
    @hidden_from_dynamo
    def at_autograd(*args: Any, **kwargs: Any) -> Any:
        is_tracing = any(isinstance(x, torch.Tensor) and has_own_dispatch(x) for x in tree_leaves(args))
        return (operator.py_kernels[torch._C.DispatchKey.Autograd] if is_tracing else form)(*args, **kwargs)

    operator.py_impl(_DEVICE_KEY)(hidden_from_dynamo(form))
    operator.py_impl(torch._C.DispatchKey.AutogradPrivateUse1)(at_autograd)
