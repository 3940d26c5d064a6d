"""Offsets for buffers with known lifetimes."""

from torch_ext._planner.buffer import Buffer
from torch_ext._planner.csv_reader import read_csv
from torch_ext._planner.packing import Plan as _Plan
from torch_ext._planner.packing import plan

__all__ = ["Buffer", "plan", "read_csv"]


def __getattr__(name: str) -> type[_Plan]:
    # Pickles name the type of `plan`'s result here. It has no public constructor, and so is not exported.
    if name != "Plan":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _Plan
