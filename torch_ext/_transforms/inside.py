"""Sends the four functions on which `torch.func` is built to ours, while code is recorded."""

import functools
from collections.abc import Callable
from typing import Any

from torch_ext._torch_private import functorch
from torch_ext._tracing.recording import active, current
from torch_ext._transforms import derivatives
from torch_ext._transforms.vmap import vmap

Function = Callable[..., Any]


def _is_ours() -> bool:
    recording = active.recording
    return recording is not None and recording.is_user_code and not recording.specialisation.why_torch_transforms


def _converted(function: Function, **kwargs: Any) -> Function:
    session, bound = current().session, functools.partial(function, **kwargs)
    return session.converted(bound) if session else bound


def _vmap(
    func: Function, _: Any, in_dims: Any, leaves: Any, structure: Any, out_dims: Any, randomness: str, /, **kwargs: Any
) -> Any:
    name = getattr(func, "__name__", type(func).__name__)
    return vmap(_converted(func, **kwargs), name, in_dims, leaves, structure, out_dims, randomness)


def _grad_and_value(func: Function, argnums: Any, has_aux: bool, args: Any, kwargs: dict[str, Any]) -> Any:
    return derivatives.grad_and_value(_converted(func, **kwargs), args, argnums, has_aux)


def _vjp(func: Function, *primals: Any, argnums: Any = None, has_aux: bool = False) -> Any:
    return derivatives.vjp(_converted(func), primals, argnums, has_aux)


def _jvp(func: Function, primals: Any, tangents: Any, argnums: Any, *, strict: bool = False, has_aux: bool) -> Any:
    return derivatives.jvp(_converted(func), primals, tangents, argnums, strict, has_aux)


PATCHES = functorch.patches(_is_ours, vmap=_vmap, grad_and_value=_grad_and_value, vjp=_vjp, jvp=_jvp)
