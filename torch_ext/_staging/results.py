"""Takes the tensors out of what recorded code returns or stores, and makes such a value anew from real ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_ext import _torch_private as private
from torch_ext._staging.carrying import Carrier, as_number, real_value
from torch_ext._staging.forms import Forms
from torch_ext._staging.session import Session
from torch_ext._staging.values import Choice, Text, has_rows
from torch_ext._state.objects import empty_like, fill, is_composite, parts_of, rebuilt
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.number import Number, ResultNumber
from torch_ext._tracing.size_number import number_for

# From the program's results, and a table of the objects made so far in this call, to one value.
Maker = Callable[[Sequence[Any], dict[Any, Any]], Any]
_CONTAINERS = (list, tuple, dict)


def _names_of_parts(path: str, value: Any, count: int) -> list[str]:
    if isinstance(value, DynamicTensor):
        names = [path, *(f"{path}.shape[{dim}]" for dim, size in enumerate(value.sizes) if size.known is None)]
        if len(names) == count:
            return names
    return [path] if count == 1 else [f"{path}, part {k}" for k in range(count)]


class Splitter:
    def __init__(self, session: Session, known: dict[int, Any] | None = None, *, copies_older: bool = False) -> None:
        """Starts with no tensors.

        Args:
            known: by the id of a value, the key under which each call's table has what it stands for.
            copies_older: whether dataclasses from before the call are copied too, as they are now.
        """
        self._copies_older = copies_older
        self.tensors: list[Any] = []
        self._session, self._known = session, known or {}
        self._made: dict[tuple[int, bool], tuple[Any, Maker]] = {}

    def _add(self, tensor: Any) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def split(self, value: Any, *, copies_inputs: bool, changed: frozenset[int] = frozenset()) -> Maker:
        """Returns what makes the value. With `copies_inputs`, older tensors and unchanged containers are copied."""
        if isinstance(value, torch.SymInt):
            value = number_for(value)
        elif type(value) is torch.Size and any(isinstance(x, torch.SymInt) for x in value):
            make_sizes = self.split(tuple(value), copies_inputs=True)
            return lambda results, table: torch.Size(make_sizes(results, table))
        is_older = id(value) in self._known or self._session.outlives_call(value)
        is_copied = (
            copies_inputs
            and id(value) not in changed
            and (type(value) in _CONTAINERS or isinstance(value, torch.Tensor | tuple))
        )
        is_copied |= self._copies_older and hasattr(type(value), "__dataclass_fields__")
        if id(value) in self._known and not (is_copied or isinstance(value, torch.SymInt)):
            key = self._known[id(value)]
            return lambda _, table: table[key]
        if isinstance(value, torch.Tensor) and (is_copied or isinstance(value, RecordedTensor)):
            return self._tensor(value)
        if type(value) in (Choice, Text) or (has_rows(value) and (is_copied or not is_older)):
            return self._staged(value)
        if not is_composite(type(value)) or (is_older and not is_copied):
            return lambda _, __: value
        key = id(value), copies_inputs and is_older
        if key not in self._made:
            self._made[key] = (
                value,
                self._composite(
                    value, key, lambda part: self.split(part, copies_inputs=copies_inputs, changed=changed)
                ),
            )
        return self._made[key][1]

    def split_for_export(self, result: Any) -> list[str]:
        """Takes the tensors in pytree order, and returns what each is."""
        names: list[str] = []
        paths = private.leaf_paths(result, is_leaf=has_rows)
        for path, leaf in zip(paths, private.tree_leaves(result, is_leaf=has_rows), strict=True):
            self.split(leaf, copies_inputs=True)
            names += _names_of_parts(f"result{path}", leaf, len(self.tensors) - len(names))
        return names

    def _composite(self, value: Any, key: tuple[int, bool], split: Callable[[Any], Maker]) -> Maker:
        keys, parts = parts_of(value)
        makers: list[Maker] = []
        if isinstance(value, tuple):
            makers += map(split, parts)
            if type(value) is tuple:
                return lambda results, table: tuple([make(results, table) for make in makers])
            return lambda results, table: rebuilt(value, keys, [make(results, table) for make in makers])
        blank = empty_like(value)

        def make(results: Sequence[Any], table: dict[Any, Any]) -> Any:
            if key not in table:
                table[key] = empty_like(blank)
                fill(table[key], keys, [make(results, table) for make in makers])
            return table[key]

        self._made[key] = value, make  # before its parts, which may lead back to it
        makers += map(split, parts)
        return make

    def _tensor(self, tensor: torch.Tensor) -> Maker:
        if isinstance(tensor, DynamicTensor) and any(size.known is None for size in tensor.sizes):
            return self._staged(tensor)
        is_new_leaf = isinstance(tensor, RecordedTensor) and tensor.requires_grad and tensor.is_leaf
        position = self._add(self._session.recording.call(tensor.detach) if is_new_leaf else tensor)
        if isinstance(tensor, Number) and not isinstance(tensor, ResultNumber):
            return lambda results, _: results[position].item()
        if is_new_leaf:
            wrap = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor.requires_grad_
            key = id(tensor)
            return lambda results, table: table[key] if key in table else table.setdefault(key, wrap(results[position]))
        return lambda results, _: results[position]

    def _staged(self, value: Any) -> Maker:
        session, start = self._session, len(self.tensors)
        forms = Forms(session.recording, session.snapshot, (), by_identity=True)
        carrier, (form,) = Carrier(session, forms, None), forms.describe_all([value])
        carrier.pads_with_zeros = session.plan.is_exported  # a call drops the padding
        carrier.measure(form, value, ())
        for leaf in carrier.leaves(form, value, ()):
            self._add(as_number(leaf) if not isinstance(leaf, torch.Tensor) else leaf)
        end, key = len(self.tensors), id(value)
        self._made[key, False] = value, lambda *_: None  # keeps its id from being used again

        def make(results: Sequence[Any], table: dict[Any, Any]) -> Any:
            if key not in table:
                table[key] = real_value(form, iter(results[start:end]))
            return table[key]

        return make
