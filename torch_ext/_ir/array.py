"""Values of the graph, with the primitives as their methods.

Operators broadcast but never promote. A Python number beside an Array is a constant of the program; a number
that comes from the user must go through `literal`.

float16 and bfloat16 are computed as float32. Such a result remembers what it was rounded from, and the next
primitive goes on from that. `rounded` forgets it, so an op rounds once however many primitives it takes.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from torch_ext import _C
from torch_ext._base.errors import OperandError, UserError, user_line
from torch_ext._ir import symbolic
from torch_ext._ir.dtypes import COMPLEX, COMPUTED, DTYPES, HALF, NATIVE, code_of
from torch_ext._ir.symbolic import are_same

Shape = tuple[int, ...]
_OPS = {name: code for code, name in enumerate(_C.OP_NAMES)}
_COMPARISONS = frozenset(("eq", "ne", "lt", "le"))
_COMBINING = frozenset(("reduce", "cumulative", "dot", "order"))
_VIEWS = frozenset(("broadcast", "reshape", "transpose", "reverse", "slice", "window", "pad", "gather"))
# The primitives on complex numbers, which `complex_arithmetic` writes in terms of this module.
ON_COMPLEX: dict[str, Callable[..., "Array"]] = {}


class _Graph(threading.local):
    def __init__(self) -> None:
        self.builder = _C.Builder()
        # Turns an error that the running program raises here into another, where the user's code would handle it.
        self.on_error: Callable[[Exception], BaseException] | None = None
        self.padding: tuple[Shape, Sequence[Array | None]] | None = None


graph = _Graph()  # where this thread's new nodes go


@contextlib.contextmanager
def building(builder: _C.Builder) -> Iterator[None]:
    outer, graph.builder = graph.builder, builder
    try:
        yield
    finally:
        graph.builder = outer


@contextlib.contextmanager
def ignoring_padding(shape: Shape, lengths: Sequence["Array | None"]) -> Iterator[None]:
    """Makes each reduction, which must be of this shape, stop at these lengths."""
    graph.padding = (shape, lengths) if any(length is not None for length in lengths) else None
    try:
        yield
    finally:
        graph.padding = None


def ignores_padding() -> bool:
    return graph.padding is not None


class NotLoweredError(Exception):
    """The primitives cannot express this use of an op, so it must run in ATen."""


def _is_shape(shape: Sequence[int], own: Shape) -> bool:
    return are_same(tuple(map(symbolic.as_symbolic, shape)), own) if symbolic.state.symbols else tuple(shape) == own


def _operator(name: str, *, swapped: bool = False) -> Callable[["Array", "Array | float"], "Array"]:
    if swapped:
        return lambda self, other: apply(name, other, self)
    return lambda self, other: apply(name, self, other)


class Array:
    __slots__ = ("dtype", "shape", "value")

    def __init__(self, value: _C.Value, dtype: torch.dtype, shape: Shape) -> None:
        self.value = value
        self.dtype = dtype
        self.shape = shape

    @staticmethod
    def of(value: _C.Value) -> "Array":
        return Array(value, DTYPES[value.dtype], tuple(value.shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> tuple[int, Shape]:
        return code_of(self.dtype), self.shape

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    eq, ne, rem = _operator("eq"), _operator("ne"), _operator("rem")
    max, min = _operator("max"), _operator("min")

    def __neg__(self) -> "Array":
        return apply("neg", self)

    def __invert__(self) -> "Array":
        return apply("not", self)

    def __abs__(self) -> "Array":
        return apply("abs", self)

    def __bool__(self) -> NoReturn:
        raise _C.InternalError("bug in torch_ext: a lowering branches on a recorded value")

    def to(self, dtype: torch.dtype) -> "Array":
        if dtype is self.dtype:
            return self
        if dtype in COMPLEX:
            parts = parts_of(self) if self.dtype in COMPLEX else (self, zeros((), dtype.to_real()))
            return complex_of(*(part.to(dtype.to_real()) for part in parts))
        if self.dtype in COMPLEX:
            return self.ne(0) if dtype is torch.bool else parts_of(self)[0].to(dtype)
        if dtype not in COMPUTED or self.dtype not in COMPUTED:
            raise NotLoweredError
        if self.dtype in HALF:
            return self.widened().to(dtype)
        if dtype in HALF:
            return _Unrounded(self.to(torch.float32), dtype)
        return emit("convert", [self], dtype=dtype)

    def widened(self) -> "Array":
        """Returns the value in the dtype in which it is computed."""
        return emit("convert", [self], dtype=torch.float32) if self.dtype in HALF else self

    def rounded(self) -> "Array":
        """Returns the value with no more precision than its dtype holds."""
        return self

    def bitcast(self, dtype: torch.dtype) -> "Array":
        return emit("bitcast", [self], dtype=dtype)

    def reshape(self, shape: Sequence[int]) -> "Array":
        return self if _is_shape(shape, self.shape) else emit("reshape", [self], shape=shape)

    def transpose(self, dims: Sequence[int]) -> "Array":
        return self if list(dims) == sorted(dims) else emit("transpose", [self], dims=dims)

    def broadcast(self, shape: Sequence[int], dims: Sequence[int]) -> "Array":
        """Broadcasts so that dimension k becomes dimension dims[k] of `shape`."""
        return self if len(dims) == len(shape) else emit("broadcast", [self], shape=shape, dims=dims)

    def expand(self, shape: Shape) -> "Array":
        """Broadcasts as torch does."""
        if _is_shape(shape, self.shape):
            return self
        shape = tuple(map(symbolic.as_symbolic, shape))
        added = len(shape) - self.ndim
        if added < 0 or any(n not in (1, shape[added + k]) for k, n in enumerate(self.shape)):
            raise OperandError.at(f"Shape {list(self.shape)} cannot be broadcast to {list(shape)}")
        kept = [added + k for k, n in enumerate(self.shape) if are_same(n, shape[added + k])]
        return self.reshape([shape[k] for k in kept]).broadcast(shape, kept)

    def slice(self, starts: Sequence[int], shape: Sequence[int], steps: Sequence[int] | None = None) -> "Array":
        if _is_shape(shape, self.shape):
            return self
        return emit("slice", [self], shape=shape, starts=starts, steps=steps or [1] * self.ndim)

    def narrow(self, dim: int, start: int, length: int) -> "Array":
        return self.slice(replaced((0,) * self.ndim, dim, start), replaced(self.shape, dim, length))

    def reduce(
        self, combiner: str, dims: Sequence[int] | None = None, *, keepdim: bool = False, may_drop_nan: bool = False
    ) -> "Array":
        """Reduces along `dims`.

        `may_drop_nan` is for a maximum that only shifts its terms, whose NaN then spreads by itself.
        """
        dims = range(self.ndim) if dims is None else sorted(dims)
        terms = self._up_to_padding(combiner, dims) if graph.padding and dims else self
        result = emit("reduce", [terms], dims=dims, combiner=combiner, may_drop_nan=may_drop_nan) if dims else self
        return result.reshape([1 if k in dims else n for k, n in enumerate(self.shape)]) if keepdim else result

    def _up_to_padding(self, combiner: str, dims: Sequence[int]) -> "Array":
        assert graph.padding is not None and graph.padding[0] == self.shape
        start, lengths = constant(0, torch.int64), graph.padding[1]
        stretches = [Stretch(k, start, length, self.shape[k]) for k in dims if (length := lengths[k]) is not None]
        return window(self, stretches, constant(identity_of(combiner, self.dtype), self.dtype)) if stretches else self

    def count(self, dims: Sequence[int], dtype: torch.dtype) -> "Array":
        """Returns the number of terms of a reduction."""
        lengths = [length for k in dims if graph.padding and (length := graph.padding[1][k]) is not None]
        fixed = math.prod(self.shape[k] for k in dims if not graph.padding or graph.padding[1][k] is None)
        return math.prod((length.to(dtype) for length in lengths), start=constant(fixed, dtype))


class _Unrounded(Array):
    """A float16 or bfloat16 value, with the float32 one that it is the rounding of."""

    __slots__ = ("_wide",)

    def __init__(self, wide: Array, dtype: torch.dtype) -> None:
        super().__init__(emit("convert", [wide], dtype=dtype).value, dtype, wide.shape)
        self._wide = wide

    def widened(self) -> Array:
        return self._wide

    def rounded(self) -> Array:
        return Array(self.value, self.dtype, self.shape)


def identity_of(combiner: str, dtype: torch.dtype) -> float:
    if combiner in ("add", "mul") or dtype is torch.bool:
        return combiner in ("mul", "min")
    if dtype.is_floating_point:
        return math.inf if combiner == "min" else -math.inf
    return torch.iinfo(dtype).max if combiner == "min" else torch.iinfo(dtype).min


class Stretch(NamedTuple):
    """`length` elements along one dimension, and never more than `bound`."""

    dim: int
    start: Array
    length: Array
    bound: int
    step: int = 1


class WeakScalar(Array):
    """A recorded Python number. It promotes as a Python scalar does, not as a tensor."""

    __slots__ = ()


def replaced(items: Sequence[int], position: int, item: int) -> Shape:
    return (*items[:position], item, *items[position + 1 :])


def emit(
    name: str,
    operands: Sequence[Array],
    *,
    shape: Sequence[int] = (),
    dims: Sequence[int] = (),
    starts: Sequence[int] = (),
    steps: Sequence[int] = (),
    dtype: torch.dtype = torch.bool,
    combiner: str = "copy",
    may_drop_nan: bool = False,
    is_descending: bool = False,
) -> Array:
    half = None
    if operands and operands[0].dtype in COMPLEX and (name in _COMBINING or combiner != "copy"):
        return _on_complex(name)(operands, dims=dims, combiner=combiner)
    if (operands and operands[0].dtype in HALF) and (
        name in _COMBINING or combiner != "copy" or (name in _VIEWS and isinstance(operands[0], _Unrounded))
    ):
        half, operands = operands[0].dtype, [operand.widened() for operand in operands]
    values, steps = [operand.value for operand in operands], list(map(int, steps))
    try:
        result = Array.of(
            graph.builder.emit(
                _OPS[name],
                values,
                shape,
                dims,
                starts,
                steps,
                code_of(dtype),
                _OPS[combiner],
                may_drop_nan,
                is_descending,
            )
        )
    except _C.RuleError:
        equate_sizes([*(operand.shape for operand in operands), shape])
        raise
    return result.to(half) if half and result.dtype is torch.float32 else result


def equate_sizes(shapes: Sequence[Sequence[int]]) -> None:
    """Records again if two of the sizes are other formulas for one value, which a type rule may need to be one."""
    symbols = symbolic.state.symbols
    by_value: dict[int, Any] = {}
    for size in (symbolic.as_symbolic(size) for shape in shapes for size in shape) if symbols else ():
        symbols.is_zero(size - by_value.setdefault(symbols.value_of(size), size))


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes:
        if not shape or are_same(shape, result):
            continue
        rank = max(len(shape), len(result))
        pairs = list(zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape, strict=True))
        if any(1 not in (a, b) and a != b for a, b in pairs):
            raise OperandError.at(f"Shapes {list(result)} and {list(shape)} cannot be broadcast together")
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def apply(name: str, *operands: Array | float) -> Array:
    """Emits an elementwise primitive. Its operands have one dtype, a select's mask aside."""
    dtype = next(x.dtype for x in operands[name == "select" :] if isinstance(x, Array))
    if dtype in HALF:
        result = apply(name, *(x.widened() if isinstance(x, Array) else x for x in operands))
        return result if name in _COMPARISONS else result.to(dtype)
    arrays = [x if isinstance(x, Array) else constant(x, dtype) for x in operands]
    if dtype in COMPLEX and name != "select":
        return _on_complex(name)(*arrays)
    shape = broadcast_shape([x.shape for x in arrays])
    value = graph.builder.apply(_OPS[name], [x.expand(shape).value for x in arrays])
    return Array(value, torch.bool if name in _COMPARISONS else dtype, shape)


def where(mask: Array, on_true: Array | float, on_false: Array | float) -> Array:
    return apply("select", mask, on_true, on_false)


def _on_complex(name: str) -> Callable[..., Array]:
    if name not in ON_COMPLEX:
        raise NotLoweredError
    return ON_COMPLEX[name]


def complex_of(real: Array, imaginary: Array) -> Array:
    shape = broadcast_shape([real.shape, imaginary.shape])
    return emit("complex", [real.expand(shape), imaginary.expand(shape)])


def parts_of(z: Array) -> tuple[Array, Array]:
    real, imaginary = (
        map(Array.of, z.value.operands) if z.value.op == "complex" else (emit("real", [z]), emit("imag", [z]))
    )
    return real, imaginary


def _fitted(number: Any, dtype: torch.dtype) -> float:
    """Returns the number as the dtype holds it. Integers wrap."""
    if dtype not in NATIVE or isinstance(number, complex):
        raise NotLoweredError
    if dtype.is_floating_point:
        return float(number)
    if dtype is torch.bool:
        return int(bool(number))
    lowest = torch.iinfo(dtype).min
    return (int(number) - lowest) % (1 << 8 * dtype.itemsize) + lowest


def constant(number: float, dtype: torch.dtype) -> Array:
    if isinstance(number, torch.SymInt):
        return Array(graph.builder.size_value(number), torch.int64, ()).to(dtype)
    if dtype in COMPLEX:
        return complex_of(*(constant(part, dtype.to_real()) for part in (number.real, number.imag)))
    if dtype in HALF:
        # Zero is the one constant that the IR has in these dtypes. Kernels skip padding that they know to be zero.
        is_zero = number == 0 and math.copysign(1, number) > 0
        return zeros((), dtype) if is_zero else constant(number, torch.float32).to(dtype)
    return Array(graph.builder.constant(_fitted(number, dtype), code_of(dtype)), dtype, ())


def literal(number: float | torch.SymInt, dtype: torch.dtype, origin: _C.Origin = _C.Origin.LITERAL) -> Array:
    """Returns a number from the user's code. The special-scalar policy decides whether it is a parameter."""
    if isinstance(number, torch.SymInt):
        is_inlined = symbolic.state.symbols.shapes_tensors or origin is _C.Origin.INLINED
        return Array(graph.builder.size_leaf(number, is_inlined), torch.int64, ()).to(dtype)
    if dtype in COMPLEX:
        real, imaginary = (literal(part, dtype.to_real(), origin) for part in (number.real, number.imag))
        return complex_of(real, imaginary)
    if dtype in HALF:
        return literal(number, torch.float32, origin).to(dtype)
    return Array(graph.builder.data((code_of(dtype), ()), origin, _fitted(number, dtype), (), None), dtype, ())


def zeros(shape: Shape, dtype: torch.dtype) -> Array:
    return Array(graph.builder.constant(0, code_of(dtype)), dtype, ()).expand(shape)


def iota(shape: Sequence[int], dim: int) -> Array:
    return emit("iota", [], shape=shape, dims=[dim])


def window(x: Array, stretches: Sequence[Stretch], fill: Array) -> Array:
    """Returns each stretch, followed by `fill` up to its bound."""
    dims, starts, lengths, bounds, steps = zip(*stretches, strict=True)
    shape = [bounds[dims.index(dim)] if dim in dims else extent for dim, extent in enumerate(x.shape)]
    return emit("window", [x, fill, *starts, *lengths], shape=shape, dims=dims, steps=steps)


def concat(parts: Sequence[Array], dim: int) -> Array:
    return parts[0] if len(parts) == 1 else emit("concat", parts, dims=[dim])


def check(holds: Array, error: type[UserError], cause: str, *advice: str, detail: Array | None = None) -> None:
    """Makes the program raise unless `holds` is true everywhere. The detail replaces `{}` in the cause."""
    line = user_line()
    require(holds, lambda number: error.at(cause.replace("{}", str(number)), *advice, line=line), detail)


def require(holds: Array, make_error: Callable[[int], Exception], detail: Array | None = None) -> None:
    """Makes the program raise `make_error(detail)` unless `holds` is true everywhere."""
    translate = graph.on_error

    def fail(number: int) -> NoReturn:
        error = make_error(number)
        raise translate(error) if translate else error

    reported = constant(0, torch.int64) if detail is None else detail
    graph.builder.check(holds.reduce("min").value, reported.value, fail)
