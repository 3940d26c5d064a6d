"""One program for graphs of constant sizes that differ only in those.

This serves what is recorded again at each call: our loop functions, the lazy device, and code that needs the value of
a size. A graph is compared in full with the family's, so no guess about sizes can give a wrong result.
"""

import collections
import hashlib
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch_ext import _C
from torch_ext._backend.native import NativeProgram
from torch_ext._base.locks import fork_safe

_MAX_FAMILIES = 256
# Members that fit no formula each widen the family. After this many, each gets a program of its own.
_MAX_WIDENINGS = 6


class _Family(NamedTuple):
    formulas: _C.sizes.Family
    key: bytes  # tells it from all others
    program: NativeProgram | None = None  # None while it has one member
    widenings: int = 0


_lock = fork_safe(threading.Lock())
_families: collections.OrderedDict[Hashable, _Family] = collections.OrderedDict()


def shared_program(
    owner: Hashable,
    computation: _C.Computation,
    key: bytes,
    compile_program: Callable[[_C.Computation, bytes], NativeProgram],
) -> NativeProgram | None:
    """Returns a program with symbolic sizes that serves the computation, or None if it needs its own."""
    member = computation.without_composites()
    skeleton = _C.sizes.Skeleton(member)
    name = owner, hashlib.sha256(skeleton.structure()).digest()
    with _lock:
        family = _families.setdefault(name, _Family(_C.sizes.Family(skeleton), key))
        _families.move_to_end(name)
        if len(_families) > _MAX_FAMILIES:
            _families.popitem(last=False)
    if family.key is key:
        return None
    if family.program is None or family.formulas.match(skeleton) is None:
        wider = family.formulas.with_member(member, skeleton) if family.widenings < _MAX_WIDENINGS else None
        if wider is None:
            return None
        wider_key = hashlib.sha256(family.key).digest() + key
        try:
            family = _Family(wider[0], wider_key, compile_program(wider[1], wider_key), family.widenings + 1)
        except _C.sizes.NeedsFixedSizeError:
            family = family._replace(widenings=_MAX_WIDENINGS)
            return None
        finally:
            with _lock:
                _families[name] = family
    assert family.program is not None
    return family.program._replace(symbols=family.formulas.match(skeleton))


def forget() -> None:
    with _lock:
        _families.clear()
