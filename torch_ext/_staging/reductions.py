"""Comprehensions, and the built-ins that go over an iterable, as loops."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_ext._base.errors import user_line
from torch_ext._conversion.analysis import BREAK, FALLS_THROUGH
from torch_ext._conversion.expressions import Site
from torch_ext._conversion.statements import JUMP
from torch_ext._ir.array import where
from torch_ext._staging import calls, iterables
from torch_ext._staging.branches import branch, fork, not_, truth
from torch_ext._staging.carrying import as_number
from torch_ext._staging.forms import number_dtype
from torch_ext._staging.loops import for_, iterator_of
from torch_ext._staging.operators import binary
from torch_ext._staging.session import current_session
from torch_ext._staging.slots import Frame
from torch_ext._staging.values import Choice, require_read
from torch_ext._state.places import MISSING
from torch_ext._state.snapshot import PLAIN_TYPES, Holder
from torch_ext._tracing.number import Number, ResultNumber
from torch_ext._tracing.number_rules import Span

Function = Callable[..., Any]
Loop = Callable[[Any, "_Out"], Any]  # gives each value that it makes of an iterable to `add`
_NOTHING_YET = types.SimpleNamespace  # a value that no iterable gives


class _Out(Holder):
    """Takes a comprehension's values. `add` makes a new `total` of the old one and each."""

    def __init__(self, total: Any, combine: Function, *others: Any) -> None:
        self.total, self._combine, self._others = types.CellType(total), combine, others
        self.jump: types.CellType | None = None

    def held(self) -> Iterable[Any]:
        return self.total, self.jump, *self._others

    def add(self, *values: Any) -> None:
        self.total.cell_contents = self._combine(self.total.cell_contents, *values)


class _Search(_Out):
    """Ends the loops around it at the first value whose truth is `wanted`."""

    def __init__(self, wanted: bool) -> None:
        super().__init__(None, truth)
        self.jump, self._wanted = types.CellType(FALLS_THROUGH), wanted

    def add(self, *values: Any) -> None:
        assert self.jump is not None
        is_true = truth(values[0])
        is_found = is_true if self._wanted else not_(is_true)
        self.jump.cell_contents = is_found * BREAK


@functools.lru_cache(maxsize=4096)
def _site_at(file: str, line: int, model: Site | None, may_jump: bool) -> Site:
    return Site(file, line, may_jump=may_jump)


def each(items: Any, step: Callable[[Any], Any], out: _Out, site: Site | None, *roots: Any) -> None:
    frame, line = Frame(), site or user_line()
    if out.jump is not None:
        frame.cells[JUMP] = out.jump
    for_(items, step, _site_at(line.file, line.line, site, out.jump is not None), frame, [step, out, *roots])


def _over_items(items: Any, out: _Out) -> None:
    each(items, out.add, out, None)


def _appended(items: list[Any], value: Any) -> list[Any]:
    items.append(value)
    return items


def _with_item(items: dict[Any, Any], key: Any, value: Any) -> dict[Any, Any]:
    calls.RUNTIME.Items(items)[key] = value
    return items


def _folded(iterable: Any, loop: Loop, total: Any, combine: Function, *roots: Any) -> Any:
    out = _Out(total, combine, *roots)
    loop(iterable, out)
    return out.total.cell_contents


def collect(kind: str, iterable: Any, loop: Loop) -> Any:
    return _folded(iterable, loop, [], _appended) if kind == "list" else _folded(iterable, loop, {}, _with_item)


def _search(iterable: Any, loop: Loop, wanted: bool) -> Any:
    out = _Search(wanted)
    loop(iterable, out)
    is_found = out.jump.cell_contents != FALLS_THROUGH  # type: ignore[union-attr]
    return is_found if wanted else not_(is_found)


def any_of(iterable: Any, test: Callable[[Any], Any]) -> Any:
    return _search(iterable, lambda items, out: each(items, lambda item: out.add(test(item)), out, None), True)


def _selected(test: Any, first: Any, second: Any, name: str) -> Any:
    """Returns `first if test else second`, which is their maximum or their minimum."""
    dtype = number_dtype(first)
    if (
        type(test) is bool
        or dtype is None
        or dtype is not number_dtype(second)
        or any(isinstance(x, ResultNumber) for x in (first, second))
    ):
        return branch(test, lambda: first, lambda: second, None, [first, second])
    spans = [x.span if isinstance(x, Number) else Span(x, x, True) for x in (first, second)]
    value, ends = where(test.array(), as_number(first).array(), as_number(second).array()), max if name == "Gt" else min
    if dtype is not torch.int64:
        return Number.holding(value)
    lowest, highest, proofs = zip(*spans, strict=True)
    return Number.holding(value, Span(ends(lowest), ends(highest), all(proofs)))


def _extreme(function: Function, iterable: Any, loop: Loop, key: Function | None = None, default: Any = MISSING) -> Any:
    name = "Gt" if function is max else "Lt"

    def combine(best: Any, item: Any) -> Any:
        if type(best) is Choice and any(x is _NOTHING_YET for x in best.options):
            return fork(best, lambda option: combine(option, item), item, key)
        new = (calls.callee(key)(item), item) if key else item
        if best is _NOTHING_YET:
            return new
        return _selected(truth(binary(name, new[0], best[0]) if key else binary(name, new, best)), new, best, name)

    def finish(best: Any) -> Any:
        if type(best) is Choice and any(x is _NOTHING_YET for x in best.options):
            return fork(best, finish)
        if best is not _NOTHING_YET:
            return best[1] if key else best
        return function(()) if default is MISSING else default

    return finish(_folded(iterable, loop, _NOTHING_YET, combine, key))


def _reduce(function: Function, iterable: Any, loop: Loop, /, *rest: Any, **named: Any) -> Any:
    if function is sum:
        return _folded(iterable, loop, named.get("start", rest[0] if rest else 0), functools.partial(binary, "Add"))
    if function in (any, all):
        return _search(iterable, loop, function is any)
    if function in (min, max):
        return _extreme(function, iterable, loop, **named)
    items = collect("list", iterable, loop)
    return items if function is list else calls.call_as_is(tuple, items)


def reduce(function: Any, generator: Function, iterable: Any, loop: Loop, *rest: Any) -> Any:
    """Returns `function(generator(iterable), *rest)`. `loop` does what the generator does."""
    if (
        current_session()
        and any(function is x for x in (sum, any, all, min, max, list, tuple))
        and (not rest or function is sum)
    ):
        return _reduce(function, iterable, loop, *rest)
    return calls.callee(function)(generator(unpacked(iterable)), *rest)


@calls.replaces(sum, any, all, min, max)
def _builtin(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if function in (min, max) and len(args) > 1:
        args = (args,)
    if not args or (
        type(args[0]) in (list, tuple, torch.Size)
        and not kwargs
        and PLAIN_TYPES.issuperset(map(type, (*args[0], *args[1:])))
    ):
        return function(*args, **kwargs)
    return _reduce(function, args[0], _over_items, *args[1:], **kwargs)


def unpacked(iterable: Any) -> Any:
    """Returns what Python itself can go over in its place."""
    session = current_session()
    if session is None or type(iterable) is tuple:
        return iterable
    if type(iterable) is Choice:
        return fork(iterable, lambda option: tuple(unpacked(option)))
    calls.note_reads(session, [iterable])
    if method := calls.special_method(iterable, "__iter__"):
        return method(iterable)
    is_iterator = hasattr(type(iterable), "__next__") or isinstance(iterable, torch.utils.data.DataLoader)
    return iterator_of(session, iterable) if is_iterator else iterables.in_python(iterable)


def spliced(iterable: Any) -> list[Any]:
    """Returns `list(iterable)`."""
    if type(iterable) is Choice:
        return fork(iterable, spliced)  # type: ignore[no-any-return]
    if isinstance(iterable, list):
        require_read(iterable)
        return list(iterable)
    steps = iterables.steps_of(iterable) if current_session() and not isinstance(iterable, tuple | range) else None
    if steps and (type(steps.count) is not int or steps.count > iterables.LONG):
        return collect("list", iterable, _over_items)  # type: ignore[no-any-return]
    return list(unpacked(iterable))
