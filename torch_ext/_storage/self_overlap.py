"""An elementwise op that writes in place to memory which it also reads at other indices.

Eager torch refuses some of these, and gives the others a result that depends on the order of its elements.
"""

from torch_ext._base.errors import AliasError
from torch_ext._ir.array import Array, check
from torch_ext._ir.strides import as_run, have_crossing_elements, walk_of
from torch_ext._storage.cells import View

MESSAGE = ("An op writes in place to memory that it also reads at other positions", "Clone the operand first.")


def _start_of(view: View) -> Array:
    return view.shifted(view.geometry.offset)


def _check_runs(read: View, written: View) -> None:
    """Checks at run time that two rows, columns or elements at recorded positions do not cross."""
    source, target = as_run(read.geometry), as_run(written.geometry)
    if source is None or target is None or target[0] == 1 or (source[0] > 1 and source[1] != target[1]):
        return
    distance, stride = _start_of(read) - _start_of(written), target[1]
    is_apart = (distance <= -source[0] * stride) | (distance >= target[0] * stride)
    if stride > 1:
        is_apart = is_apart | distance.rem(stride).ne(0)
    is_aligned = walk_of(read.geometry) == walk_of(written.geometry)
    check(is_apart | distance.eq(0) if is_aligned else is_apart, AliasError, *MESSAGE)


def refuse_crossing(read: View, written: View) -> None:
    if read.cell is not written.cell or read.recast or written.recast or read.is_same(written):
        return
    if read.picks or written.picks:
        _check_runs(read, written)
    elif have_crossing_elements(read.geometry, written.geometry):
        raise AliasError.at(*MESSAGE)
