"""Stages `for` and `while`: takes steps in Python until the state's types repeat, and records one step for the rest."""

import contextlib
import functools
import itertools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_ext._base.errors import DataDependenceError, Error, LimitError, StateError
from torch_ext._control.hints import LoopHints
from torch_ext._control.loop import LoopSpec, record_loop
from torch_ext._conversion.analysis import BREAK, CONTINUE, FALLS_THROUGH
from torch_ext._conversion.expressions import Site
from torch_ext._conversion.statements import RESULT
from torch_ext._ir.array import Array, constant, where
from torch_ext._ir.symbolic import larger, surely_at_most
from torch_ext._staging import effects, iterables
from torch_ext._staging.branches import branch, fork
from torch_ext._staging.carrying import as_number
from torch_ext._staging.iterables import ENDLESS, LONG, SHORT, Steps, span_of
from torch_ext._staging.loop_state import FirstStepDiffers, LoopState
from torch_ext._staging.session import LoopReport, Session, current_session
from torch_ext._staging.slots import Frame
from torch_ext._staging.values import Choice, bounded, number_of
from torch_ext._state.places import read_cell, write_cell
from torch_ext._state.snapshot import Snapshot
from torch_ext._tracing.concrete import is_knowable
from torch_ext._tracing.number import Number
from torch_ext._tracing.number_rules import Span
from torch_ext._tracing.retrace import Retrace, record_until_stable
from torch_ext._tracing.size_number import formula_in

# Python itself runs this many steps of a loop that touches no tensor, so that its results stay plain values.
_MAX_PYTHON_STEPS = 10_000
_MAX_NESTED_SHORT_STEPS = 32
_MAX_GUARDED_STEPS = 10_000


class _OnlyPython(BaseException):
    """A step has recorded no op."""


def _nothing() -> None:
    pass


def _without(jump: Any, ended: int) -> Any:
    if type(is_ended := jump == ended) is bool:
        return FALLS_THROUGH if is_ended else jump
    return Number.holding(where(jump.array().eq(ended), FALLS_THROUGH, jump.array()))


def _take_step(frame: Frame, site: Site, body: Callable[..., Any], *item: Any) -> None:
    if type(frame.jump) is not int:
        frame.jump = FALLS_THROUGH
    body(*item)
    if (jump := frame.jump) is not FALLS_THROUGH:
        frame.jump = _without(jump, CONTINUE) if site.may_jump else FALLS_THROUGH


def end_loop(block: Callable[..., Any], site: Site) -> None:
    frame = Frame(block)
    frame.jump = _without(frame.jump, BREAK) if site.may_return else FALLS_THROUGH


def unless_jumped(block: Callable[[], Any], site: Site, otherwise: Callable[[], Any] = _nothing) -> None:
    frame = Frame(block)

    def go_on() -> None:
        frame.jump = FALLS_THROUGH
        block()

    branch(frame.jump == FALLS_THROUGH, go_on, otherwise, site, [block])


def loop_else(block: Callable[[], Any], site: Site) -> None:
    unless_jumped(block, site, lambda: end_loop(block, site))


class _Loop:
    """A `for` over `steps`, or a `while` with `test`."""

    def __init__(
        self,
        session: Session,
        site: Site,
        body: Callable[..., Any],
        steps: Steps | None,
        test: Callable[[], Any] | None,
        frame: Frame,
        roots: list[Any],
    ) -> None:
        self._session, self._recording, self._site, self._frame, self._roots = (
            session,
            session.recording,
            site,
            frame,
            roots,
        )
        self._body, self._steps, self._test = body, steps, test
        self._hints = LoopHints.for_next_loop(session.recording)
        self._peeled = 0
        self._tail = 0  # the last steps, which are taken outside the loop as their slices are shorter
        self._python_steps = 0  # how many more Python may take itself
        self._has_tried_python = False
        self._can_unroll = True
        self._failure: Exception | None = None
        self._why_unrolled = session.plan.unrolled.get(site) or (
            "the call has failed with its loops rolled" if session.plan.is_minimal else ""
        )

    def _step(self, position: Any) -> None:
        _take_step(self._frame, self._site, self._body, *([self._steps.item(position)] if self._steps else []))

    def _goes_on(self, position: Any) -> Any:
        """Returns whether there is another step, as a bool or a recorded one."""
        is_running = self._frame.jump == FALLS_THROUGH
        if self._steps is None:
            assert self._test is not None
            return branch(is_running, self._test, lambda: False, None, self._roots)
        is_inside = True if position is None else position < self._steps.count
        if type(is_running) is bool or type(is_inside) is bool:
            return (
                False if is_running is False or is_inside is False else is_inside if is_running is True else is_running
            )
        return is_running & is_inside

    def run(self, position: int = 0) -> None:
        session, start = self._session, self._recording.builder.size
        while (goes_on := self._goes_on(position)) is not False:
            if self._python_steps and goes_on is True and self._recording.builder.size == start:
                self._python_steps -= 1
            elif (
                not (self._why_unrolled and self._is_unrollable(goes_on))
                and (end := self._try_rolling(position, goes_on)) is not None
            ):
                if end < 0:
                    return
                position, self._why_unrolled = end, "its last slice is shorter"
                start = -1
                continue
            elif self._python_steps:
                start = self._recording.builder.size
            if self._why_unrolled and self._steps and type(position) is int and iterables.is_fixed(self._steps.count):
                int(self._steps.count)  # it is unrolled, so a symbolic count must be a constant
            is_decided_now = self._why_unrolled and type(goes_on) is not bool and is_knowable(goes_on.array())
            if is_decided_now and not (goes_on := goes_on.python_value()):
                break
            if goes_on is True:
                self._step(position)
            elif self._why_unrolled and self._is_unrollable(goes_on):
                self._guarded(goes_on, functools.partial(self._step, position))
            elif self._why_unrolled and self._failure is not None:
                raise self._failure
            else:
                self._can_unroll &= self._is_unrollable(goes_on)
                return self._guarded(goes_on, functools.partial(self._run_after_step, position))
            position += 1
        if start >= 0 and self._recording.builder.size > start:
            report_unrolled(session, self._site, position, self._why_unrolled or "it ends before its types repeat")

    def _run_after_step(self, position: int) -> None:
        self._step(position)
        self.run(position + 1)

    def _guarded(self, goes_on: Number, function: Callable[[], None]) -> None:
        branch(goes_on, function, _nothing, self._site, self._roots)

    def _is_unrollable(self, goes_on: Any) -> bool:
        if self._steps is not None and type(self._steps.count) is int and self._steps.count <= _MAX_GUARDED_STEPS:
            return True
        return type(goes_on) is bool or is_knowable(goes_on.array())

    def _try_rolling(self, position: int, goes_on: Any) -> int | None:
        """Returns -1 if it has recorded all further steps, the next position if some are left, and None if none."""
        session, saved = self._session, {name: read_cell(cell) for name, cell in self._frame.cells.items()}
        self._python_steps = 0
        try:
            with session.tentatively():
                end = record_until_stable(self, lambda: self._roll(position, goes_on, saved))
        except _OnlyPython:
            self._has_tried_python, self._python_steps = True, _MAX_PYTHON_STEPS
        except FirstStepDiffers:
            self._peeled += 1
        except Exception as error:
            self._note_failure(error, goes_on)
        else:
            session.loops[self._site] = LoopReport(self._site.file, self._site.line, True, "")
            if self._can_unroll and self._is_unrollable(goes_on) and not session.plan.is_minimal:
                session.rolled.append(self._site)
                session.has_options = True
            return end
        for name, value in saved.items():
            write_cell(self._frame.cells[name], value)
        return None

    def _note_failure(self, error: Exception, goes_on: Any) -> None:
        if isinstance(error, LimitError) or (self._why_unrolled and not self._is_unrollable(goes_on)):
            raise error
        # A first step may do what later ones do not. If it fails in Python too, that error is the user's.
        if self._failure is not None:
            self._why_unrolled = self._session.plan.unrolled[self._site] = describe(error)
        self._failure = error

    def _roll(self, position: int, goes_on: Any, saved: dict[str, Any]) -> int:
        session, recording, site, frame = self._session, self._recording, self._site, self._frame
        count = (
            ENDLESS if self._steps is None else self._steps.count if not self._tail else self._steps.count - self._tail
        )
        counts = span_of(count)
        most = math.inf if counts.highest >= ENDLESS else counts.highest - position
        if surely_at_most(most, 0):
            raise FirstStepDiffers(self, "", 1)
        is_counted = self._steps is not None and not site.may_jump and type(frame.jump) is int
        runs = goes_on is True
        for name, value in saved.items():
            write_cell(frame.cells[name], value)
        frame.kill(
            site.assigned - (site.live_in_body if runs else frozenset().union(site.live_in_body, *site.live.values()))
        )
        steps = Span(larger(counts.lowest - position, int(runs)) if is_counted else int(runs), most)
        state = LoopState(session, Snapshot(("the loop", root) for root in self._roots), site, steps, is_plain=True)
        state.may_peel = lambda worth: self._peeled < worth
        needs_flag = self._steps is None or site.may_jump
        lengths = [list(items) for items in self._steps.held] if self._steps else []

        def step(counters: list[Array], _: Any) -> Any:
            index = number_of(bounded(counters[0], position, counts.highest - 1)) if counters else None
            ops = recording.op_count
            flag = recording.call(self._staged_step, index, needs_flag)
            for items, before in zip(self._steps.held, lengths, strict=True) if self._steps else ():
                if len(items) != len(before) or any(a is not b for a, b in zip(items, before, strict=True)):
                    raise StateError.at("A loop changes the list that it goes over")
            if flag is False:
                raise FirstStepDiffers(self, "", 1)  # it is the last
            if (
                recording.op_count == ops
                and runs
                and not self._has_tried_python
                and (surely_at_most(most, _MAX_PYTHON_STEPS) or most == math.inf)
            ):
                raise _OnlyPython
            return flag

        def holds(counters: list[Array], flag: Any) -> Array:
            if flag is None:
                return counters[0] < counters[1]
            return flag.array() & (counters[0] < counters[1]) if counters else flag.array()  # type: ignore[no-any-return]

        def advance(counters: list[Array], flag: Any, _: Any) -> tuple[list[Array], Any]:
            if flag is True and not (
                counters or session.raised is not None or session.has_prints or session.may_overflow
            ):
                raise StateError.at("This loop never ends")
            return [counters[0] + 1, counters[1]] if counters else [], flag

        counters: list[Array] = (
            [] if self._steps is None else [constant(position, torch.int64), as_number(count).array()]
        )
        spec = LoopSpec("the loop", state, counters, holds, step, advance, runs=runs, shares_with_inputs=True)
        if is_counted := is_counted and iterables.is_fixed(count):
            spec = spec._replace(steps=formula_in(count) - position)
        with recording.running(user_code=False), self._noticing_ragged_slices(is_counted):
            record_loop(recording, spec, goes_on if needs_flag else None, self._hints)
        return count if self._tail else -1

    def _staged_step(self, index: Any, needs_flag: bool) -> Any:
        frame, site = self._frame, self._site
        if site.may_jump:
            frame.jump = FALLS_THROUGH
            frame.kill([RESULT] * site.may_return)
        self._step(index)
        flag = self._goes_on(None) if needs_flag else None
        frame.kill_unused(site)
        return flag

    @contextlib.contextmanager
    def _noticing_ragged_slices(self, applies: bool) -> Iterator[None]:
        def peel_last_step() -> None:
            if not self._tail:
                self._tail = 1
                raise Retrace(self)

        outer = self._session.on_ragged_slice
        self._session.on_ragged_slice = peel_last_step if applies else outer
        try:
            yield
        finally:
            self._session.on_ragged_slice = outer


def describe(error: BaseException) -> str:
    text = str(error).partition("\n")[0].removesuffix(".") if not effects.holds_recorded(error.args) else ""
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text} ({effects.line_of(error)})"


def report_unrolled(session: Session, site: Site, steps: int, reason: str, *, warns: bool = True) -> None:
    session.loops.setdefault(site, LoopReport(site.file, site.line, False, reason))
    if warns and steps > LONG:
        session.warn(f"This loop is unrolled for {steps:,} steps, which is slow to compile. The reason: {reason}", site)


def _in_python(
    session: Session | None,
    iterator: Iterator[Any],
    body: Callable[[Any], Any],
    site: Site,
    frame: Frame,
    roots: list[Any],
) -> int:
    """Takes each step in Python, under a branch once an earlier one may have jumped. Returns their number."""

    step = functools.partial(_take_step, frame, site, body)
    count = guarded = 0
    for item in iterator:
        count += 1
        if type(jump := frame.jump) is int:
            step(item)
        elif (guarded := guarded + 1) > _MAX_GUARDED_STEPS:
            raise DataDependenceError.at("A loop over an iterator ends only by a test that Python cannot decide")
        else:
            branch(jump == FALLS_THROUGH, lambda item=item: step(item), _nothing, site, [*roots, item])  # type: ignore[misc]
        if (frame.jump != FALLS_THROUGH) is True:
            break
    return count


def iterator_of(session: Session | None, iterable: Any) -> Iterator[Any]:
    """Returns `iter(iterable)`. Advancing an iterator from before the call, or the region, is an effect."""
    iterator = iter(iterable)
    if session is None or not (is_older(session, iterator) or is_external(iterable)):
        return iterator  # type: ignore[no-any-return]
    end = object()
    what = f"Taking an item from a {type(iterable).__name__}"
    return itertools.takewhile(
        lambda item: item is not end,
        (effects.once(session, what, lambda: next(iterator, end)) for _ in itertools.count()),
    )


def is_older(session: Session, value: Any) -> bool:
    return session.outlives_call(value) or (bool(session.regions) and value in session.regions[-1].snapshot)


def is_external(iterable: Any) -> bool:
    """Returns whether its items come from code that is not converted, and may differ the next time."""
    return isinstance(iterable, torch.utils.data.DataLoader)


def for_(
    iterable: Any, body: Callable[[Any], Any], site: Site, frame: Frame | None = None, roots: list[Any] | None = None
) -> None:
    session, frame, roots = current_session(), frame or Frame(body), roots or [body]
    if type(iterable) is Choice:
        return fork(iterable, lambda option: for_(option, body, site, frame, roots), *roots)  # type: ignore[no-any-return]
    steps = iterables.steps_of(iterable) if session else None
    if session is None:
        _in_python(None, iter(iterable), body, site, frame, roots)
        return None
    start, outer = session.recording.builder.size, session.short_steps
    if steps and not (
        iterables.is_short(steps) and (steps.count * outer <= _MAX_NESTED_SHORT_STEPS or steps.count < 3)
    ):
        iterables.take(iterable)
        return _Loop(session, site, body, steps, None, frame, [*roots, *steps.held]).run()
    session.short_steps *= max(steps.count, 1) if steps else 1
    try:
        items = iterables.in_python(iterable)
        count = _in_python(session, iterator_of(session, items), body, site, frame, roots)
    finally:
        session.short_steps = outer
    if session.recording.builder.size > start:
        is_generator = isinstance(iterable, types.GeneratorType)
        reason = "it is short" if count <= SHORT else f"it goes over a {type(iterable).__name__} of Python objects"
        report_unrolled(
            session, site, count, "it goes over a generator" if is_generator else reason, warns=is_generator
        )
    return None


def while_(test: Callable[[], Any], body: Callable[[], Any], site: Site) -> None:
    session, frame = current_session(), Frame(body, test)
    if session is not None:
        return _Loop(session, site, body, None, test, frame, [body, test]).run()
    _in_python(None, iter(test, False), lambda _: body(), site, frame, [])
    return None
