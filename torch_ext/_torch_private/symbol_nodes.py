"""Takes the symbolic sizes of a recording through torch's C++, as the nodes of SymInts and SymBools."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import torch

_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}


class _Node:
    def _false(self) -> bool:
        return False

    is_int = is_bool = is_float = is_nested_int = is_constant = _false

    def has_hint(self) -> bool:
        return True

    def nested_int(self) -> None:
        return None

    def clone(self) -> "_Node":
        return self

    def wrap_int(self, number: int) -> "SymbolNode":
        return SymbolNode(number)

    def wrap_bool(self, truth: bool) -> "ComparisonNode":
        return ComparisonNode(truth, lambda: truth)


class ComparisonNode(_Node):
    """A test of sizes. Deciding it may add a guard, so that waits until torch asks."""

    def __init__(self, known: bool | None, decide: Callable[[], bool]) -> None:
        self._known, self._decide = known, decide

    def is_bool(self) -> bool:
        return True

    @property
    def held(self) -> Any:
        return SymbolNode.as_extent(0).compare("eq", int(not self.guard_bool()))

    def guard_bool(self, *_where: object) -> bool:
        return self._decide() if self._known is None else self._known

    bool_ = expect_true = guard_or_false = guard_or_true = guard_size_oblivious = guard_bool

    def statically_known_true(self, *_where: object) -> bool:
        return self._known is True

    def sym_not(self) -> "ComparisonNode":
        return ComparisonNode(None if self._known is None else not self._known, lambda: not self.guard_bool())

    def sym_and(self, other: Any) -> Any:
        if not isinstance(other, ComparisonNode):
            return other.sym_and(self)
        if self._known is False or other._known is True:
            return self
        if self._known is True or other._known is False:
            return other
        return ComparisonNode(None, lambda: self.guard_bool() and other.guard_bool())

    def sym_or(self, other: Any) -> Any:
        return self.sym_not().sym_and(other.sym_not()).sym_not()

    and_, or_ = sym_and, sym_or

    def str(self) -> Any:
        return "<a test of sizes>"

    _graph_repr = str


class SymbolNode(_Node):
    """Holds a SymbolicSize, or an int that torch computes with beside one."""

    # Set by the layer that knows sizes which depend on a loop, and recorded numbers.
    as_extent: ClassVar[Callable[[Any], Any]]
    extent_node: ClassVar[Callable[[Any], Any]]

    def __init__(self, size: Any, handle: int | None = None) -> None:
        self.size, self._handle = size, handle

    @staticmethod
    def of(size: Any) -> "SymbolNode":
        return SymbolNode(size) if type(size) is int else size.node

    def is_int(self) -> bool:
        return True

    @property
    def held(self) -> Any:
        return SymbolNode.as_extent(self.size)

    @property
    def number(self) -> Any:
        """Returns the size as a recorded number, where it stands for a Scalar."""
        return self.held.as_number()

    def maybe_as_int(self) -> int | None:
        return self.size if type(self.size) is int else None

    def guard_int(self, *_where: object) -> int:
        return int(self.size)

    int_ = guard_int

    def sym_float(self) -> Any:
        return SymbolNode.extent_node(self.held).sym_float()

    def wrap_float(self, number: float) -> Any:
        return self.sym_float().wrap_float(number)

    def int_truediv(self, other: Any) -> Any:
        return self.sym_float().truediv(other.sym_float())

    def neg(self) -> "SymbolNode":
        return SymbolNode.of(-self.size)

    def str(self) -> Any:
        return repr(self.size)

    _graph_repr = __repr__ = str

    def _in_own_terms(self, name: Any, combine: Callable[[Any, Any], Any], other: Any) -> Any:
        if isinstance(other, SymbolNode):
            return combine(self.size, other.size)
        return getattr(SymbolNode.extent_node(self.held), name)(other)

    def __getattr__(self, name: Any) -> Any:
        """What torch can only do with the size's value needs that."""
        if name.startswith("_") or name in ("shape_env", "constant", "hint", "expr"):
            raise AttributeError(name)
        self.guard_int()
        raise AttributeError(name)


def _compared(name: str, left: Any, right: Any) -> ComparisonNode:
    decide = functools.partial(getattr(operator, name), left, right)
    if type(left) is int:
        swapped = name.translate(str.maketrans("lg", "gl"))
        return ComparisonNode(decide(), decide) if type(right) is int else _compared(swapped, right, left)
    return ComparisonNode(
        True if left.is_surely(name, right) else False if left.is_surely(_OPPOSITES[name], right) else None, decide
    )


def _extreme(name: str, plain: Callable[[int, int], int]) -> Callable[[Any, Any], Any]:
    return lambda a, b: (
        getattr(a, name)(b) if type(a) is not int else plain(a, b) if type(b) is int else getattr(b, name)(a)
    )


def _define(name: str, combine: Callable[[Any, Any], Any]) -> None:
    setattr(SymbolNode, name, lambda self, other: self._in_own_terms(name, combine, other))


for _name, _function in {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    "int_floordiv": operator.floordiv,
    "sym_min": _extreme("__sym_min__", min),
    "sym_max": _extreme("__sym_max__", max),
}.items():
    _define(_name, lambda a, b, function=_function: SymbolNode.of(function(a, b)))  # type: ignore[misc]
for _name in _OPPOSITES:
    _define(_name, functools.partial(_compared, _name))


def size_in(value: object) -> Any:
    """Returns the size that a SymInt stands for, or None if it is no such SymInt."""
    return value.node.size if isinstance(value, torch.SymInt) and type(value.node) is SymbolNode else None
