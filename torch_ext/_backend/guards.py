"""Guard zones around a program's outputs, for the checking mode. Those of the arena are in csrc/runtime/guards.h."""

from collections.abc import Callable, Sequence

import torch

from torch_ext import _C

_GUARD_BYTES = 64
_GUARD, _POISON = 0xA5, 0xFF


def run_guarded(run: Callable[[list[int]], None], outputs: Sequence[torch.Tensor]) -> None:
    """Fills the dense `outputs` by `run`, which takes their addresses. What it leaves unwritten is NaN or -1."""
    blocks = [torch.full((x.nbytes + 2 * _GUARD_BYTES,), _GUARD, dtype=torch.uint8, device="cpu") for x in outputs]
    contents = [block[_GUARD_BYTES:-_GUARD_BYTES].fill_(_POISON) for block in blocks]
    run([block.data_ptr() + _GUARD_BYTES for block in blocks])
    for k, (output, block, content) in enumerate(zip(outputs, blocks, contents, strict=True)):
        if (torch.cat([block[:_GUARD_BYTES], block[-_GUARD_BYTES:]]) != _GUARD).any():
            raise _C.InternalError(f"bug in torch_ext: a write beside output {k} was found")
        output.untyped_storage().copy_(content.clone().untyped_storage())
