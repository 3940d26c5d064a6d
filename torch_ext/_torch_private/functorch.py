"""The insides of `torch.func`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.eager_transforms as transforms
from torch.utils._pytree import TreeSpec, _broadcast_to_and_flatten

from torch_ext._torch_private.patches import Patch

Function = Callable[..., Any]

_PLACES = {
    "vmap": ("torch._functorch.vmap", "_flat_vmap"),
    "grad_and_value": (transforms.__name__, "grad_and_value_impl"),
    "vjp": (transforms.__name__, "_vjp_with_argnums"),
    "jvp": (transforms.__name__, "_jvp_with_argnums"),
}


class NeedsTorchError(BaseException):
    """Abandons a recording, so that torch's own transforms pass through the next. They cannot pass through a loop."""


def patches(applies: Callable[[], bool], **replacements: Function) -> list[Patch]:
    def choosing(ours: Function, theirs: Function) -> Function:
        return lambda *args, **kwargs: (ours if applies() else theirs)(*args, **kwargs)

    return [Patch(*_PLACES[name], functools.partial(choosing, ours)) for name, ours in replacements.items()]


def broadcast_to_leaves(prefix: Any, structure: TreeSpec) -> list[Any] | None:
    return _broadcast_to_and_flatten(prefix, structure)


def chosen_arguments(args: tuple[Any, ...], argnums: Any) -> Any:
    """Returns one argument for an int, and otherwise a tuple."""
    return args if argnums is None else transforms._slice_argnums(args, argnums, as_tuple=False)


def with_arguments(args: tuple[Any, ...], argnums: Any, chosen: Any) -> tuple[Any, ...]:
    if argnums is None:
        return tuple(chosen)
    new = {argnums: chosen} if isinstance(argnums, int) else dict(zip(argnums, chosen, strict=True))
    return tuple(new.get(k, new.get(k - len(args), x)) for k, x in enumerate(args))


def is_forward_mode_enabled() -> bool:
    """Returns False inside a Function's forward, as grad mode is too."""
    return torch._C._is_fwd_grad_enabled()


def are_active() -> bool:
    return torch._C._are_functorch_transforms_active()


def active_levels() -> list[str]:
    """Returns "Vmap", "Grad", "Jvp" or "Functionalize" for each transform around the caller."""
    return [level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()]


def needs_gradient(tensor: torch.Tensor) -> bool:
    """Also looks inside the wrappers of `vmap`."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad
