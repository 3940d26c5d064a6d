"""torch's type promotion, and the checks that many lowerings share."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

from torch_ext._base.errors import IndexRangeError, NumberRangeError, OperandError
from torch_ext._ir.array import Array, NotLoweredError, WeakScalar, check, literal
from torch_ext._ir.dtypes import kind_rank, python_type
from torch_ext._ir.symbolic import SymbolicSize

Operand: TypeAlias = Array | float


def _complex_like(dtype: torch.dtype) -> torch.dtype:
    if dtype is torch.float16:
        raise NotLoweredError  # complex32
    return torch.complex128 if dtype is torch.float64 else torch.complex64


def number_dtype(number: Operand) -> torch.dtype:
    """Returns the dtype of a Python number when no tensor decides it."""
    if isinstance(number, complex):
        return _complex_like(torch.get_default_dtype())
    kind = python_type(number.dtype) if isinstance(number, Array) else type(number)
    return torch.bool if kind is bool else torch.int64 if kind in (int, SymbolicSize) else torch.get_default_dtype()


def result_type(*operands: Operand) -> torch.dtype:
    """Returns the promoted dtype.

    Tensors with dimensions decide. 0-dim tensors, and then numbers, count only if of a higher kind.
    """
    tiers: list[torch.dtype | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, Array) and not isinstance(operand, WeakScalar):
            tier, dtype = (0 if operand.shape else 1), operand.dtype
        else:
            tier, dtype = 2, number_dtype(operand)
        known = tiers[tier]
        tiers[tier] = dtype if known is None or known is dtype else torch.promote_types(known, dtype)
    found = [dtype for dtype in tiers if dtype is not None]
    highest = max(found, key=kind_rank)
    if highest.is_complex:  # with the precision of the first tier that has one
        highest = next(x if x.is_complex else _complex_like(x) for x in found if kind_rank(x) >= 2)
    return highest


def float_type(*operands: Operand) -> torch.dtype:
    dtype = result_type(*operands)
    return dtype if kind_rank(dtype) >= 2 else torch.get_default_dtype()


def cast(operand: Operand, dtype: torch.dtype) -> Array:
    """Converts an operand of arithmetic, where an integer that does not fit wraps.

    A number keeps float32's precision.
    """
    if not isinstance(operand, Array):
        return literal(operand, dtype)
    return (
        operand.to(dtype) if isinstance(operand, WeakScalar) or operand.dtype is dtype else operand.to(dtype).rounded()
    )


def cast_exactly(value: Operand, dtype: torch.dtype) -> Array:
    """Converts a value to fill with, where a number that does not fit is an error."""
    if (
        dtype is torch.bool
        or dtype.is_complex
        or (isinstance(value, Array) and not isinstance(value, WeakScalar))
        or isinstance(value, complex)
    ):
        return cast(value, dtype)
    cause = f"A number cannot be converted to {dtype} without overflow"
    if dtype.is_floating_point:
        if not isinstance(value, Array) and torch.finfo(dtype).max < abs(value) < float("inf"):
            raise NumberRangeError.at(cause)
        return cast(value, dtype)
    limits = torch.iinfo(dtype)
    # torch lets a negative integer wrap into an unsigned dtype.
    lowest = -limits.max if dtype is torch.uint8 and number_dtype(value) is torch.int64 else limits.min
    if not isinstance(value, Array):
        if not lowest <= value <= limits.max:
            raise NumberRangeError.at(cause)
    elif value.dtype is torch.float64 or (value.dtype is torch.int64 and dtype is not torch.int64):
        check((value >= lowest) & (value <= limits.max), NumberRangeError, cause)
    return cast(value, dtype)


def _in_common(operands: Sequence[Operand], dtype: torch.dtype) -> list[Array]:
    # An operand that has the dtype already may be a part of the same op, which is not to be rounded.
    return [x if isinstance(x, Array) and x.dtype is dtype else cast(x, dtype).rounded() for x in operands]


def promote(*operands: Operand) -> list[Array]:
    return _in_common(operands, result_type(*operands))


def promote_to_float(*operands: Operand) -> list[Array]:
    return _in_common(operands, float_type(*operands))


def with_factor(x: Operand, factor: Operand, dtype: torch.dtype) -> list[Array]:
    """Converts a tensor and its factor.

    torch multiplies and divides by one value without rounding it to float16 or bfloat16 first.
    """
    return [cast(x, dtype), factor.to(dtype) if isinstance(factor, Array) and factor.size == 1 else cast(factor, dtype)]


def require_same_dtype(name: str, *operands: Array) -> None:
    if any(operand.dtype is not operands[0].dtype for operand in operands):
        found = " and ".join(str(operand.dtype) for operand in operands)
        raise OperandError.at(f"{name} needs tensors of one dtype, but received {found}")


def require_float(name: str, *operands: Array) -> None:
    require_same_dtype(name, *operands)
    if not operands[0].dtype.is_floating_point:
        raise OperandError.at(f"{name} needs a floating-point tensor, but received {operands[0].dtype}")


def wrap_dim(dim: int, rank: int) -> int:
    """Returns the dimension counted from the front. A 0-dim tensor accepts 0 and -1."""
    count = max(rank, 1)
    if not -count <= dim < count:
        raise IndexRangeError.at(f"Dimension {dim} is out of range for a tensor of rank {rank}")
    return dim % count


def wrap_dims(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """Returns the dimensions, sorted and counted from the front. None and an empty list mean all."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    wrapped = sorted(wrap_dim(dim, rank) for dim in listed)
    if len(set(wrapped)) != len(wrapped):
        raise OperandError.at(f"A dimension appears twice in {list(listed)}")
    return wrapped if rank else []
