"""How large a program may be. docs/limits.md gives the reasons."""

import functools
import os

from torch_ext._base.errors import LimitError

MAX_NODES = 1_000_000
MAX_NESTING = 48
MAX_RANK = 64


@functools.cache
def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def size_error() -> Exception:
    return LimitError.at(
        f"The recording has grown past the limit of {MAX_NODES:,} nodes",
        "A Python loop is recorded step by step. Write it as fori_loop or scan, or compile it in parts.",
    )


def nesting_error() -> Exception:
    return LimitError.at(
        f"Loops and branches are nested deeper than the limit of {MAX_NESTING}",
        "Both sides of a cond are recorded, so it cannot end a recursion. Use while_loop for that.",
    )


def rank_error(rank: int) -> Exception:
    return LimitError.at(f"A tensor has {rank} dimensions, but the limit is {MAX_RANK}", "Merge some with reshape.")
