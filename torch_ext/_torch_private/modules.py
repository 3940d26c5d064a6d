"""What calling a module does, besides its `forward`."""

from typing import Any

import torch
from torch.nn.modules import module as _module

GLOBAL_HOOKS = (
    _module._global_forward_hooks,
    _module._global_forward_pre_hooks,
    _module._global_backward_hooks,
    _module._global_backward_pre_hooks,
)


def calls_only_forward(module: torch.nn.Module) -> bool:
    cls: Any = type(module)
    if cls.__call__ is not torch.nn.Module.__call__ or cls._call_impl is not torch.nn.Module._call_impl:
        return False
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return module._compiled_call_impl is None and not any(hooks) and not any(GLOBAL_HOOKS)


def has_children(module: torch.nn.Module) -> bool:
    return bool(module._modules)
