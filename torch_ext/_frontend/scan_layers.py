"""`scan_layers`: equal layers as one loop."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from torch_ext._base.errors import ArgumentError
from torch_ext._frontend.control_flow import scan
from torch_ext._ir.dtypes import type_text

_Value = TypeVar("_Value")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def _tensors_of(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(layer.named_parameters()) | dict(layer.named_buffers())


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first is second or (first.dtype is second.dtype and torch.equal(first, second))
    if isinstance(first, dict) and isinstance(second, dict):  # hooks have a new key each
        return _same(list(first.values()), list(second.values()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if hasattr(first, "__self__") and isinstance(first.__self__, torch.nn.Module):
        return bool(first.__name__ == getattr(second, "__name__", None))
    return type(first) is type(second) and bool(first == second)


def _traits(layer: torch.nn.Module) -> dict[str, Any]:
    """Returns all that the first layer's code would take from that layer, and not from the loop."""
    traits: dict[str, Any] = {name: type_text(x.dtype, x.shape) for name, x in _tensors_of(layer).items()}
    for path, module in layer.named_modules():
        traits[f"the class of {path or 'the layer'}"] = type(module)
        own = {name: value for name, value in vars(module).items() if name not in _MODULE_TABLES}
        traits |= {f"{path}.{name}".removeprefix("."): value for name, value in own.items()}
    return traits


def scan_layers(layers: Iterable[torch.nn.Module], x: _Value) -> _Value:
    """Runs this as one loop, whose body is recorded once::

        for layer in layers:
            x = layer(x)
        return x

    The layers may differ only in the values of their parameters and buffers. `x` is a carry, as in `fori_loop`.
    """
    listed = list(layers) if isinstance(layers, Iterable) else [None]
    if not all(isinstance(layer, torch.nn.Module) for layer in listed):
        raise ArgumentError.at("scan_layers takes a sequence of modules")
    if not listed:
        return x
    first, expected = listed[0], _traits(listed[0])
    for k, traits in enumerate(map(_traits, listed[1:]), 1):
        for name in [*expected, *traits]:
            if name not in expected or name not in traits or not _same(expected[name], traits[name]):
                raise ArgumentError.at(
                    f"scan_layers needs equal layers, but layers 0 and {k} differ in {name}",
                    f"  layer 0 has {expected.get(name, 'none')!s:.200}",
                    f"  layer {k} has {traits.get(name, 'none')!s:.200}",
                )
    tensors = list(map(_tensors_of, listed))
    buffers = [name for name, _ in first.named_buffers()] if any(part.training for part in first.modules()) else []

    def step(carry: _Value, row: tuple[Any, dict[str, torch.Tensor]]) -> tuple[_Value, dict[str, torch.Tensor]]:
        state = row[1] | {name: row[1][name].clone() for name in buffers}
        return torch.func.functional_call(first, state, (carry,)), {name: state[name].detach() for name in buffers}

    stacked = {name: torch.stack([own[name] for own in tensors]) for name in tensors[0]}
    x, updated = scan(step, x, (torch.arange(len(listed)), stacked))
    for name in buffers:
        for k, own in enumerate(tensors):
            own[name].detach().copy_(updated[name][k])
    return x
