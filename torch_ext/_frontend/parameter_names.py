"""Names for the parameters of an exported program."""

import collections
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base.errors import line_text
from torch_ext._ir.sources import Captured, NumberArgument, RandomState, TensorArgument
from torch_ext._state.snapshot import Snapshot

_MODULE_TABLE = re.compile(r"""\._(?:modules|parameters|buffers)\[['"](.*?)['"]\]""")


def argument_names(function: Callable[..., Any], args: Sequence[Any]) -> list[str]:
    """Returns the path of each leaf of the arguments."""
    target = inspect.unwrap(function)
    try:
        declared = inspect.signature(target.forward if isinstance(target, torch.nn.Module) else function).parameters
    except ValueError:  # a function that is written in C
        declared = {}  # type: ignore[assignment]
    own = [name for name, x in declared.items() if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    rest = next((name for name, x in declared.items() if x.kind is x.VAR_POSITIONAL), "args")
    own += [f"{rest}[{k}]" for k in range(len(args) - len(own))]
    return [name + path for name, value in zip(own, args, strict=False) for path in private.leaf_paths(value)]


def captured_names(snapshot: Snapshot) -> dict[int, str]:
    """Returns the path of each tensor that the function can reach, by its id. A module's are those of `state_dict`."""
    tensors = (node for node in snapshot.nodes.values() if isinstance(node.value, torch.Tensor))
    return {id(node.value): _MODULE_TABLE.sub(r".\1", node.name).removeprefix("self.") for node in tensors}


def parameter_names(parameters: Sequence[_C.Value], arguments: Sequence[str], captured: Mapping[int, str]) -> list[str]:
    """Returns a different name for each."""
    counts: collections.Counter[str] = collections.Counter()
    names = []
    for leaf in parameters:
        source = leaf.source
        if isinstance(source, TensorArgument | NumberArgument) and source.position < len(arguments):
            name = arguments[source.position]
        elif isinstance(source, Captured) and id(source.tensor) in captured:
            name = captured[id(source.tensor)]
        elif isinstance(source, RandomState):
            name = "random state"
        else:
            name = f"{'tensor' if leaf.shape else 'scalar'} at {line_text(leaf.line)}"
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name} #{counts[name]}")
    return names
