"""torch's dtypes as the IR numbers them."""

from collections.abc import Sequence

import torch

from torch_ext import _C
from torch_ext._base.errors import UnsupportedError

DTYPES: list[torch.dtype] = [getattr(torch, name) for name in _C.DTYPE_NAMES]
_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
# The primitives compute on these, and a scalar leaf can hold one.
NATIVE = frozenset(DTYPES[: _CODES[torch.float64] + 1])
# These are computed as float32, and rounded.
HALF = frozenset((torch.float16, torch.bfloat16))
COMPUTED = NATIVE | HALF
# These are computed by their parts. Generated code only moves the others.
COMPLEX = frozenset((torch.complex64, torch.complex128))
INDEX_DTYPES = (torch.int64, torch.int32)
MASK_DTYPES = (torch.bool, torch.uint8)  # as an index
# The dtypes in which Python's numbers compute.
NUMBER_DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}


def code_of(dtype: torch.dtype) -> int:
    if dtype not in _CODES:
        raise UnsupportedError.at(f"{dtype} cannot be used in compiled code", "Convert the tensor first.")
    return _CODES[dtype]


def computed_as(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype


def python_type(dtype: torch.dtype) -> type:
    return float if dtype.is_floating_point else bool if dtype is torch.bool else int


def kind_rank(dtype: torch.dtype) -> int:
    """Returns 0 to 3 for bool, integer, float and complex: the order in which they promote."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else 0 if dtype is torch.bool else 1


def type_text(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"
