"""Marks results that depend on tensors which require grad, so that their gradient is an error, not zero."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from torch_ext._errors import UnsupportedError


def gradient_error(what: str) -> Exception:
    return UnsupportedError.at(
        f"{what} is not supported",
        "Run it under torch_ext.options(eager=True), or detach the results if they need no gradient.",
    )


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, written: torch.Tensor | None, made: list[torch.Tensor], *inputs: torch.Tensor
    ) -> torch.Tensor:
        # A new tensor arrives in a list, or autograd would take it for an input and return a view of it.
        if written is None:
            return made[0]
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise gradient_error("backward through a compiled loop or function")


def _anchored(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return inputs or [torch.empty((), device="cpu", requires_grad=True)]


def mark_result(tensor: torch.Tensor, inputs: Sequence[torch.Tensor] = ()) -> torch.Tensor:
    """The new tensor, as if computed from `inputs`.

    Autograd skips a node that leads to no tensor that it was asked about, so a real result must name them all.
    """
    with torch.enable_grad():
        marked: torch.Tensor = _NoGradient.apply(None, [tensor], *_anchored(inputs))
    return marked


def mark_written(tensor: torch.Tensor, inputs: Sequence[torch.Tensor] = ()) -> None:
    """The same for a tensor that was written in place."""
    with torch.enable_grad():
        _NoGradient.apply(tensor, [], *_anchored(inputs))
