"""What one recording knows of autograd beyond torch's graph."""

import contextlib
from collections.abc import Iterator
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
        # Under torch 2.11 the node of a Function lasts only as long as some tensor has it in its history.
        self.function_results: dict[Edge, torch.Tensor] = {}
        self.grad_states: dict[int, Any] = {}  # by the tensor's id
        self.optimizer_states: dict[object, Any] = {}
        self.is_stepping = False
        self.has_accumulated = False  # into a real .grad
        self.forks_history = False  # some memory has tensors of two histories, as after detach
        self.forward_levels = 0  # the calls of `jvp` around the code that is being recorded

    @contextlib.contextmanager
    def outside_forward_mode(self) -> Iterator[None]:
        levels, self.forward_levels = self.forward_levels, 0
        try:
            yield
        finally:
            self.forward_levels = levels

    def stand_in_for(self, value: Any) -> Any:
        """Returns a real tensor that is written with a gradient, or a view of one, as the recording knows it."""
        if not (self.stand_ins and isinstance(value, torch.Tensor)):
            return value
        if id(value) in self.stand_ins:
            return self.stand_ins[id(value)]
        with private.plain_torch():
            base = autograd.base_of(value)
            if id(base) not in self.stand_ins:
                return value
            geometry = value.shape, value.stride(), value.storage_offset()
        stand_in = self.stand_ins[id(base)]
        with torch.enable_grad():
            return stand_in.as_strided(*geometry)

    def forget_reals(self) -> None:
        for table in (self.reals, self.stand_ins, self.grad_states, self.optimizer_states):
            table.clear()
