"""tqdm's progress bars. The loop is rolled, and the program updates the bar."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch_ext._staging import calls, effects, iterables
from torch_ext._staging.branches import branch
from torch_ext._staging.iterables import Steps
from torch_ext._staging.session import session_now
from torch_ext._state.snapshot import module_name_of

_UPDATES = 100  # for a loop of known length
_STEPS_PER_UPDATE = 64  # for another


class Progress(iterables.Wrapper):
    """Stands for a bar, which each run makes anew."""

    def __init__(self, cls: type, iterable: Any = None, /, *args: Any, **kwargs: Any) -> None:
        self._iterable = iterable = kwargs.pop("iterable", iterable)
        self._is_shown = not kwargs.get("disable")
        self._steps = iterables.steps_of(iterable)
        if len(args) < 2 and kwargs.get("total") is None:
            kwargs["total"] = (
                self._steps.count if self._steps else len(iterable) if hasattr(iterable, "__len__") else None
            )
        bar: dict[str, Any] = {}

        def on_host(name: str, /, *own: Any, **named: Any) -> None:
            if name == "open":
                bar["bar"] = cls(None, *own, **named)
            elif name == "reach":
                bar["bar"].update(own[0] - bar["bar"].n)
                if own[0] == bar["bar"].total:
                    bar["bar"].close()
            else:
                getattr(bar["bar"], name)(*own, **named)

        self._on_host = on_host
        self._send("open", *args, **kwargs)

    def _send(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        if self._is_shown or name == "open":
            recording = session_now().recording
            count = recording.op_count
            effects.repeat(session_now(), self._on_host, name, *args, **kwargs)
            recording.op_count = count

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("set_", "update", "close", "refresh", "reset", "clear", "write")):
            return functools.partial(Progress._send, self, name)
        raise AttributeError(name)

    def held(self) -> Iterable[Any]:
        return [self._iterable]

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: Any) -> None:
        self._send("close")

    def __len__(self) -> int:
        return len(self._iterable)

    def __iter__(self) -> Iterator[Any]:
        for position, item in enumerate(calls.RUNTIME.unpacked(self._iterable)):
            yield item
            self._send("reach", position + 1)

    def steps(self) -> Steps | None:
        inner = self._steps
        if inner is None or not self._is_shown:
            return inner
        stride = (
            max(inner.count // _UPDATES, 1)
            if type(inner.count) is int and inner.count < iterables.ENDLESS
            else _STEPS_PER_UPDATE
        )

        def item(position: Any) -> Any:
            is_due = (position % stride == 0) | (position + 1 == inner.count)
            branch(is_due, lambda: self._send("reach", position + 1), lambda: None, None, [])
            return inner.item(position)

        return inner._replace(item=item)


@calls.replaces(Progress._send)
def _send(function: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    function(*args, **kwargs)


def _recognise(function: Any) -> Callable[..., Any] | None:
    owner = getattr(function, "__self__", function)
    module = module_name_of(function)
    if not module.startswith("tqdm."):
        return None
    if isinstance(function, type):
        return functools.partial(Progress, function) if issubclass(function, sys.modules["tqdm.std"].tqdm) else None
    if function.__name__ == "trange":
        return lambda *bounds, **kwargs: Progress(sys.modules[module].tqdm, calls.callee(range)(*bounds), **kwargs)
    # A bar from outside, or `tqdm.write`.
    return functools.partial(effects.repeat, session_now(), function) if owner is not function else None


calls.recognisers.append(_recognise)
