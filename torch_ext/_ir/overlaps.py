"""Real tensors that share memory."""

from collections.abc import Iterator, Sequence

import torch

from torch_ext._base.errors import AliasError
from torch_ext._ir.sources import geometry_of
from torch_ext._ir.strides import Geometry, share_elements


def _bytes_of(tensor: torch.Tensor) -> Geometry:
    size = tensor.element_size()
    return Geometry((*tensor.shape, size), (*(stride * size for stride in tensor.stride()), 1), tensor.data_ptr())


def clashes(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Returns the positions of each written tensor and of another that shares a byte with it."""
    storages = [(start := (storage := x.untyped_storage()).data_ptr(), start + storage.nbytes()) for x in tensors]
    for first in written:
        start, end = storages[first]
        for second, (other_start, other_end) in enumerate(storages):
            is_near = second != first and start < other_end and other_start < end
            if is_near and share_elements(_bytes_of(tensors[first]), _bytes_of(tensors[second])):
                yield first, second


def refuse_clashes(tensors: Sequence[torch.Tensor], written: Sequence[int], names: Sequence[str]) -> None:
    for first, second in clashes(tensors, written):
        raise AliasError.at(
            f"Compiled code writes to {names[first]} that shares memory with {names[second]}",
            "Use one tensor, and make its views inside the body. Or clone one of the two.",
        )


def _read_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Returns whether an offset in their storages names the same element."""
    plain = not any(tensor.is_conj() or tensor.is_neg() for tensor in (first, second))
    return (
        plain
        and first.dtype is second.dtype
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    )


def lies_inside(tensor: torch.Tensor, cover: torch.Tensor) -> bool:
    """Returns whether the tensor lies within `cover`, which has no gaps."""
    inner, outer = geometry_of(tensor), geometry_of(cover)
    return _read_alike(tensor, cover) and outer.offset <= inner.offset <= outer.offset + outer.span - inner.span


def cover_of(member: torch.Tensor, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns a tensor without gaps that holds all those of `tensors` which share their storage with `member`."""
    family = [member, *(tensor for tensor in tensors if _read_alike(tensor, member))]
    geometries = [geometry_of(tensor) for tensor in family]
    start, end = min(g.offset for g in geometries), max(g.offset + g.span for g in geometries)
    whole = next((x for x in family if x.is_contiguous() and x.numel() == end - start), None)
    return member.detach().as_strided((end - start,), (1,), start) if whole is None else whole.detach()
