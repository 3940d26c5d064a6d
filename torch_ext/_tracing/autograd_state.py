"""What one recording knows of autograd beyond torch's graph."""

from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._storage.history import Edge
from torch_ext._torch_private import autograd


class AutogradState:
    def __init__(self) -> None:
        self.real_nodes: set[autograd.Node] = set()  # where the graph leaves the recording
        # Both by the id of a real tensor, or of the stand-in for an argument. They last only while recording.
        self.reals: dict[int, torch.Tensor] = {}
        self.stand_ins: dict[int, torch.Tensor] = {}
        self.hooks: dict[Edge, dict[int, Any]] = {}
        self.grad_states: dict[int, Any] = {}  # by the tensor's id
        self.optimizer_states: dict[object, Any] = {}
        self.is_stepping = False
        self.has_accumulated = False  # into a real .grad

    def stand_in_for(self, value: Any) -> Any:
        """Returns a real tensor that is written with a gradient, or a view of one, as the recording knows it."""
        if not (self.stand_ins and isinstance(value, torch.Tensor)):
            return value
        with private.plain_torch():
            base = autograd.base_of(value)
            if id(base) not in self.stand_ins:
                return value
            geometry = value.shape, value.stride(), value.storage_offset()
        stand_in = self.stand_ins[id(base)]
        if value is base:
            return stand_in
        with torch.enable_grad():
            return stand_in.as_strided(*geometry)

    def forget_reals(self) -> None:
        for table in (self.reals, self.stand_ins, self.grad_states, self.optimizer_states):
            table.clear()
