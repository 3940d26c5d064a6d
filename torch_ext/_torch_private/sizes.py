"""Takes sizes that only the running program knows through torch's C++, as the nodes of SymInts and SymBools.

So torch's own code for `linear` or `einsum` cannot mistake such a size for a number.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_ext._torch_private.symbol_nodes import SymbolNode


class _Node:
    """The node of a SymInt, a SymFloat or a SymBool. `held` is an Extent, a Real or a Condition."""

    def __init__(self, held: Any) -> None:
        self.held = held

    def _false(self) -> bool:
        return False

    is_int = is_bool = is_float = is_nested_int = is_constant = has_hint = _false

    def nested_int(self) -> None:
        return None

    def clone(self) -> "_Node":
        return self

    def str(self) -> Any:
        return repr(self.held)

    _graph_repr = __repr__ = str

    def __getattr__(self, name: Any) -> Any:
        if name.startswith("_") or name == "shape_env":
            raise AttributeError(name)
        raise self.held.unknown_error()


def _forwarded(result: Callable[[Any], _Node], function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *nodes: result(function(*(node.held for node in nodes)))


class ConditionNode(_Node):
    def is_bool(self) -> bool:
        return True

    def wrap_bool(self, truth: bool) -> "ConditionNode":
        return ConditionNode(self.held.constant(truth))

    def guard_bool(self, *_where: object) -> Any:
        return self.held.assume(self.held.guess)

    bool_ = guard_bool

    def expect_true(self, *_where: object) -> Any:
        return self.held.assume(True)

    def guard_or_false(self, *_where: object) -> bool:
        return self.held.known is True

    statically_known_true = guard_or_false

    def guard_or_true(self, *_where: object) -> bool:
        return self.held.known is not False

    def guard_size_oblivious(self, *_where: object) -> Any:
        return self.held.guess

    sym_and = and_ = _forwarded(lambda held: ConditionNode(held), operator.and_)
    sym_or = or_ = _forwarded(lambda held: ConditionNode(held), operator.or_)
    sym_not = _forwarded(lambda held: ConditionNode(held), operator.invert)


class FloatNode(_Node):
    def is_float(self) -> bool:
        return True

    @property
    def number(self) -> Any:
        return self.held.as_number()

    def wrap_float(self, number: float) -> "FloatNode":
        return FloatNode(self.held.constant(number))


class SizeNode(_Node):
    def is_int(self) -> bool:
        return True

    @property
    def number(self) -> Any:
        """Returns the size as a recorded number, where it stands for a Scalar."""
        return self.held.as_number()

    def maybe_as_int(self) -> Any:
        return self.held.known if self.held.source is None and type(self.held.known) is int else None

    def guard_int(self, *_where: object) -> Any:
        return self.held.assume_usual()

    int_ = guard_int

    def wrap_int(self, number: int) -> "SizeNode":
        return SizeNode(self.held.constant(number))

    def sym_float(self) -> FloatNode:
        return FloatNode(self.held.as_real())

    def wrap_bool(self, truth: bool) -> ConditionNode:
        return ConditionNode(self.held.compare("eq", self.held).constant(truth))

    def _is_dense(self, sizes: Sequence["SizeNode"], strides: Sequence["SizeNode"]) -> ConditionNode:
        expected = self.held.constant(1)
        for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
            if size.held.known != 1 and stride.held != expected:
                return self.wrap_bool(False)
            expected *= size.held
        return self.wrap_bool(True)

    def _no(self, *_geometry: object) -> ConditionNode:
        return self.wrap_bool(False)

    is_contiguous = is_non_overlapping_and_dense = _is_dense
    is_channels_last_contiguous_2d = is_channels_last_contiguous_3d = _no
    is_channels_last_strides_2d = is_channels_last_strides_3d = _no


for _name, _function in {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    "int_floordiv": operator.floordiv,
    "sym_min": lambda a, b: a.min(b),
    "sym_max": lambda a, b: a.max(b),
}.items():
    setattr(SizeNode, _name, _forwarded(SizeNode, _function))
for _name in ("add", "sub", "mul", "truediv", "float_truediv"):
    _function = getattr(operator, _name.removeprefix("float_"))
    setattr(FloatNode, _name, _forwarded(FloatNode, lambda a, b, function=_function: a.combine(function, b)))
for _node, _name in itertools.product((SizeNode, FloatNode), ("eq", "ne", "lt", "le", "gt", "ge")):
    setattr(_node, _name, _forwarded(ConditionNode, lambda a, b, name=_name: a.compare(name, b)))


def _of_varying(name: str) -> Callable[..., Any]:
    """torch asks the first symbolic size of a tensor about the whole. Without hints, another size varies."""
    return lambda node, *geometry: getattr(SizeNode(node.held), name)(*geometry)


SymbolNode.extent_node = SizeNode
for _name in vars(SizeNode):
    if _name.startswith(("is_contiguous", "is_non_overlapping", "is_channels_last")):
        setattr(SymbolNode, _name, _of_varying(_name))


def as_size(extent: Any) -> Any:
    """Returns what torch takes for an Extent."""
    return torch.SymInt(SizeNode(extent)) if extent.known is None or extent.source is not None else extent.known


def extent_in(value: object) -> Any:
    """Returns the Extent that `as_size` was given, or None."""
    return value.node.held if isinstance(value, torch.SymInt) and isinstance(value.node, SizeNode) else None
