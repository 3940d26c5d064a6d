"""Says why a line of the user's code compiled again, by comparing its graph with its last."""

import collections
import os
import re
import threading

from torch_ext import _C
from torch_ext._base.locks import fork_safe

_MAX_SITES = 64
_lock = fork_safe(threading.Lock())
_last_outlines: dict[str, list[tuple[str, str]]] = {}


def _first_without_match(nodes: list[tuple[str, str]], others: list[tuple[str, str]]) -> str | None:
    left = collections.Counter(text for text, _ in others)
    for text, line in nodes:
        left[text] -= 1
        if left[text] < 0:
            return f"`{text}` from {os.path.basename(line)}" if line else f"`{text}`"
    return None


def explain(site: str, computation: _C.Computation) -> str:
    # A parameter's id moves when another comes or goes, which is no news.
    outline = [(re.sub(r"^(parameter [^]]*]) \d+", r"\1", text), line) for text, line in computation.outline()]
    with _lock:
        last = _last_outlines.pop(site, None)
        _last_outlines[site] = outline
        if len(_last_outlines) > _MAX_SITES:
            del _last_outlines[next(iter(_last_outlines))]
    if last is None:
        return "a new graph"
    gained, lost = _first_without_match(outline, last), _first_without_match(last, outline)
    if gained and lost:
        return f"it has {gained} where the last had {lost}"
    if gained or lost:
        return f"it has {gained}, unlike the last" if gained else f"it lacks the last one's {lost}"
    return "the same ops are wired or laid out differently, or the last has left the cache"


def forget() -> None:
    with _lock:
        _last_outlines.clear()
