"""Offsets for buffers with known lifetimes."""

from torch_ext._planner.buffer import Buffer
from torch_ext._planner.csv_reader import read_csv
from torch_ext._planner.packing import plan

__all__ = ["Buffer", "plan", "read_csv"]
