"""Records away from a running backward pass."""

import concurrent.futures
import contextvars
from collections.abc import Callable
from typing import TypeVar

from torch_ext import _C

_T = TypeVar("_T")


def on_own_thread(line: _C.SourceLine, function: Callable[[], _T]) -> _T:
    """Calls the function on a new thread.

    Inside torch's engine a node computes only what that run needs, and the user's modes may be in force.
    """
    # A frame at the line of the forward call, which errors will name.
    frame = compile("function()", line.file, "eval").replace(co_firstlineno=max(line.line, 1))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, eval, frame, {"function": function}).result()  # type: ignore[no-any-return]
