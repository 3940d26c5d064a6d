"""The `_foreach_*` functions of optimizers, recorded as one op for each tensor. Fusion does what they are for."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ext import _torch_private as private
from torch_ext._base.errors import OperandError
from torch_ext._ops.table import Rules
from torch_ext._tracing.recording import Recording

rules = Rules()

_AS_NAMED = (
    *("add", "sub", "mul", "div", "pow", "lerp", "addcmul", "addcdiv", "clamp_min", "clamp_max", "copy", "zero"),
    *("abs", "neg", "sign", "reciprocal", "sqrt", "rsqrt", "ceil", "floor", "round", "trunc", "frac", "max", "clone"),
    *("exp", "expm1", "log", "log1p", "log2", "log10", "erf", "erfc", "lgamma", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)
_METHODS = {name: name for name in _AS_NAMED} | {"maximum": "clamp_min", "minimum": "clamp_max"}
# The other parameters are passed on by name.
_POSITIONAL = (
    *("self", "other", "src", "exponent", "tensors1", "tensor1", "tensor2"),
    *("weight", "weights", "scalar", "scalars", "value"),
)


def _for_each(
    single: Callable[..., Any], name: str, recording: Recording, func: Any, /, *args: Any, **kwargs: Any
) -> Any:
    operands = [*args, *(kwargs.pop(key) for key in _POSITIONAL if key in kwargs)]
    counts = {len(operand) for operand in operands if isinstance(operand, list | tuple)}
    if len(counts) != 1 or 0 in counts:
        raise OperandError.at(
            f"_foreach_{name} needs lists of one length, not 0, but received lengths {sorted(counts)}"
        )
    (count,) = counts
    has_factor = name.startswith("addc") and len(operands) == 4
    if has_factor and isinstance(operands[3], Tensor) and operands[3].ndim:
        operands[3] = operands[3].unbind()
    results = []
    for row in zip(*(x if isinstance(x, list | tuple) else [x] * count for x in operands), strict=True):
        results.append(single(*row[:3], value=row[3]) if has_factor else single(*row, **kwargs))
    is_op = isinstance(func, private.OP_TYPES)
    if name.endswith("_"):
        return None if is_op else operands[0]
    return results if is_op else tuple(results)


def _register(name: str, single: Callable[..., Any] | None) -> None:
    if single is not None:
        rules.handles(*private.foreach_functions(name))(functools.partial(_for_each, single, name))


for _name, _method in _METHODS.items():
    _register(_name, getattr(torch, _method, None))
    _register(f"{_name}_", getattr(Tensor, f"{_method}_", None))
_register("norm", lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype))
_register("powsum", lambda x, ord=2, dtype=None: x.to(dtype).abs().pow(ord).sum())
