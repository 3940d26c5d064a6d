"""What the back end of torch.compile needs of Dynamo, and the flag that tells libraries that they are traced."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Announcements:
    """torch's flag is one for all threads, so it is restored when the last of ours has finished."""

    lock = threading.Lock()
    count = 0
    flag_before = False


@contextlib.contextmanager
def announcing_compilation() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true."""
    with _Announcements.lock:
        if not _Announcements.count:
            _Announcements.flag_before = torch.compiler._is_compiling_flag
        _Announcements.count += 1
        torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        with _Announcements.lock:
            _Announcements.count -= 1
            if not _Announcements.count:
                torch.compiler._is_compiling_flag = _Announcements.flag_before


def is_wrapped_float(placeholder: Any) -> bool:
    """Whether this input of Dynamo's graph is a Python float, which Dynamo passes as a tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)) and (
        placeholder.meta["example_value"].dtype is torch.float64
    )


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd knows it as a view of, or itself."""
    return tensor if tensor._base is None else tensor._base
