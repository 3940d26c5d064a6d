"""Stages a choice between two pieces of Python: both run, and what they leave is merged."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_ext._base.errors import OperandError, user_line
from torch_ext._control.branch import CondResults, merge_branches
from torch_ext._conversion.analysis import BREAK, RETURN
from torch_ext._conversion.expressions import Site
from torch_ext._ir.array import Array
from torch_ext._ir.sources import Captured, Lifted, NumberArgument
from torch_ext._staging import effects
from torch_ext._staging.carrying import Carrier, count_of
from torch_ext._staging.forms import NOTHING, Const, Form, Forms
from torch_ext._staging.session import REFUSALS, Session, current_session, session_now
from torch_ext._staging.slots import Frame, Slot, slots_in
from torch_ext._staging.values import DEAD, Choice, has_rows, narrowed, number_of
from torch_ext._state.places import MISSING
from torch_ext._state.snapshot import PLAIN_TYPES, Changes, Snapshot
from torch_ext._storage.cells import Scope
from torch_ext._tracing.concrete import is_knowable, symbolic_size_behind
from torch_ext._tracing.number import Number
from torch_ext._tracing.number_rules import Span
from torch_ext._tracing.size_number import SizeNumber

Thunk = Callable[[], Any]
_SMALL_TENSOR = 64  # elements


def is_cheaply_known(session: Session, value: Array) -> bool:
    """Returns whether to compute a value now, for Python, rather than leave it to the program."""
    plan = session.plan
    if plan.is_minimal:
        return is_knowable(value)

    def is_settled(source: Any) -> bool:
        if isinstance(source, Captured):
            is_small = source.tensor.numel() <= _SMALL_TENSOR and not source.tensor.requires_grad
            return is_small and not plan.stages_captured
        return source is None or isinstance(source, Lifted) or (isinstance(source, NumberArgument) and plan.is_exported)

    leaves = value.value.leaves()
    with session.recording.running(user_code=False):
        is_known = leaves is not None and all(is_settled(leaf.source) for leaf in leaves)
        is_known = is_known and symbolic_size_behind(value) is None
    session.has_options |= not is_known and leaves is not None and is_knowable(value)
    return is_known


def as_python_number(tensor: torch.Tensor, *, dtype: torch.dtype | None = None) -> Any:
    """Returns the one element of a tensor: as a Python number if that is cheap, and otherwise as a recorded one."""
    session = current_session()
    if session is None or tensor.dtype.is_complex:
        return bool(tensor) if dtype is torch.bool else tensor.item()
    if type(tensor) is SizeNumber:
        return bool(tensor) if dtype is torch.bool else tensor
    if not isinstance(tensor, Number) and tensor.numel() != 1:
        raise OperandError.at(f"A tensor with {tensor.numel()} elements has no single truth value or number")
    number: Number = tensor.item()  # type: ignore[assignment]
    if type(number) is not Number or (dtype is not None and number.dtype is not dtype):
        number = Number.holding(number.array().to(dtype or number.dtype), *[number.span] * (dtype is None))
    return number.python_value() if is_cheaply_known(session, number.array()) else number


def truth(value: Any, site: Site | None = None) -> Any:
    """Returns `bool(value)`, or a recorded bool."""
    cls = type(value)
    if cls is bool:
        return value
    if isinstance(value, torch.Tensor):
        return as_python_number(value, dtype=torch.bool)
    if cls is Choice:
        answers = [bool(x) if x is None or type(x) in (bool, int, float, str) else None for x in value.options]
        if None not in answers:
            return value.has_option([k for k, answer in enumerate(answers) if answer])
        return fork(value, truth)
    return number_of(count_of(value)) > 0 if has_rows(value) else bool(value)


def not_(test: Any) -> Any:
    if type(test) is bool:
        return not test
    negated = Number.holding(~test.array())
    if test.narrows:
        choice, inside = test.narrows
        negated.narrows = choice, [k for k in range(len(choice.options)) if k not in inside]
    return negated


@dataclasses.dataclass
class _Side:
    scope: Scope
    truth: bool
    value: Any = DEAD
    changes: Changes = dataclasses.field(default_factory=dict)
    is_reached: bool = True  # false if it ends by raising
    error: Exception | None = None
    leaves_loop: bool = False  # by `break` or `return`, on every path


class _Branch:
    def __init__(
        self, test: Number, roots: Sequence[Any], site: Site | None, *, is_explicit: bool, stages_all_errors: bool
    ) -> None:
        self._session = session_now()
        self._recording = self._session.recording
        self._test, self._site, self._is_explicit, self._stages_all_errors = test, site, is_explicit, stages_all_errors
        self._snapshot, self._frame = Snapshot(("a branch", root) for root in roots), Frame(*roots)
        self._line = user_line()

    def _run(self, function: Thunk, truth: bool) -> _Side:
        session, side = self._session, _Side(Scope(), truth)
        with self._inside(side), session.region(self._snapshot, is_loop=False, is_plain=not self._is_explicit):
            try:
                side.value = self._recording.call(function)
                if self._site:
                    self._frame.kill_unused(self._site)
                session.check_copies()
                side.leaves_loop = (self._frame.jump >= BREAK) is True
            except Exception as error:
                if not (
                    effects.is_users_error(session, error)
                    or (self._stages_all_errors and not isinstance(error, REFUSALS))
                ):
                    raise
                session.may_raise_wrongly |= error is not session.raised
                side.is_reached, side.error = False, error
            finally:
                side.changes = self._snapshot.take_changes()
        return side

    @contextlib.contextmanager
    def _inside(self, side: _Side) -> Iterator[None]:
        with self._recording.inside(side.scope), narrowed(self._test, side.truth):
            yield

    def _raise_inside(self, side: _Side) -> None:
        if side.error is not None:
            with self._inside(side):
                effects.raise_unless(self._session, None, side.error)

    def record(self, on_true: Thunk, on_false: Thunk) -> Any:
        first = self._run(on_true, True)
        if first.is_reached:
            second = self._run(on_false, False)
            self._raise_inside(second)
            return self._merge([first, second])
        # What raises needs only a check, after which the other side is ordinary code.
        self._recording.builder.set_line(self._line)
        if first.error and not first.scope.effects and effects.has_fixed_message(self._session, first.error):
            effects.raise_unless(self._session, ~self._test.array(), first.error)
        else:
            self._raise_inside(first)
            with self._recording.inside(other := Scope()):
                pass
            merge_branches(self._recording, self._test.array(), [first.scope, other], [], [[], []])
        with narrowed(self._test, False):
            return self._recording.call(on_false)

    def _merge(self, sides: list[_Side]) -> Any:
        session, recording, snapshot = self._session, self._recording, self._snapshot
        reached = [side for side in sides if side.is_reached]
        slots = list(dict.fromkeys(slot for side in reached for slot in slots_in(snapshot, side.changes)))
        key = self._site or (self._line.file, self._line.line)
        forms = Forms(recording, snapshot, set(recording.scopes), by_identity=key in session.plan.by_identity)
        forms.changed = changed_objects(snapshot, slots)
        carrier = Carrier(session, forms, key)
        states = {
            side.truth: [
                DEAD if self._is_explicit else side.value,
                *(slot.value_in(snapshot, side.changes) for slot in slots),
            ]
            for side in reached
        }
        merged: list[Form] = [NOTHING] * (1 + len(slots))
        for side in reached:
            with self._inside(side):
                merged = list(map(forms.merge, merged, forms.describe_all(states[side.truth])))
        merged[1:] = map(without_absent_cache, slots, merged[1:])
        for side in reached:
            with self._inside(side):
                for k, form in enumerate(merged):
                    carrier.measure(form, states[side.truth][k], (k,))
        results = (
            CondResults(recording, [x.scope for x in reached], [x.value for x in reached])
            if self._is_explicit
            else None
        )
        kinds = [kind for k, form in enumerate(merged) for kind in carrier.kinds(form, (k,))] + (
            results.kinds if results else []
        )
        flats = []
        for position, side in enumerate(sides):
            with self._inside(side):
                if not side.is_reached:
                    flats.append(list(map(carrier.filler, kinds)))
                    continue
                flats.append(
                    [x for k, form in enumerate(merged) for x in carrier.leaves(form, states[side.truth][k], (k,))]
                )
                flats[-1] += results.leaves[position] if results else []
        recording.builder.set_line(self._line)
        made = iter(merge_branches(recording, self._test.array(), [side.scope for side in sides], kinds, flats))
        value, *stored = [carrier.build(form, made, (k,)) for k, form in enumerate(merged)]
        for slot, new in zip(slots, stored, strict=True):
            slot.store(new)
        if all(side.leaves_loop for side in reached) and isinstance(jump := self._frame.jump, Number):
            # The code that follows must not be recorded, as it reads variables that both sides have dropped.
            self._frame.jump = Number.holding(jump.array(), Span(BREAK, RETURN, True))
        return results.result(made) if results else value


def changed_objects(snapshot: Snapshot, slots: Sequence[Slot]) -> set[int]:
    places = {slot.place for slot in slots}
    return {key for key, node in snapshot.nodes.items() if not places.isdisjoint(node.places)} if places else set()


def without_absent_cache(slot: Slot, form: Form) -> Form:
    """Takes a constant that a library's object gains on some paths, as a cache does, to be gained on all."""
    options = getattr(form, "options", ())
    others = [option for option in options if option not in (Const(MISSING), Const(None))]
    if not (slot.place.is_library and len(options) == 2 and len(others) == 1 and isinstance(others[0], Const)):
        return form
    is_state = Const(None) in options and type(others[0].value) in PLAIN_TYPES
    return form if is_state or effects.holds_recorded(others[0].value) else others[0]


def branch(
    test: Any,
    on_true: Thunk,
    on_false: Thunk,
    site: Site | None = None,
    roots: Sequence[Any] | None = None,
    **kind: bool,
) -> Any:
    """Returns `on_true() if test else on_false()`, where `test` is a bool or a recorded one.

    `roots` are what the two can reach, if that is not through their own closures.
    """
    if type(test) is bool:
        return on_true() if test else on_false()
    with session_now().recording.running(user_code=False):
        settings = {"is_explicit": False, "stages_all_errors": False} | kind
        return _Branch(test, (on_true, on_false) if roots is None else roots, site, **settings).record(
            on_true, on_false
        )


def _bound(option: Any) -> Any:
    if option is MISSING:
        raise UnboundLocalError("cannot access a variable where it is not associated with a value")
    return option


def fork(choice: Choice, action: Callable[[Any], Any], *roots: Any, takes_missing: bool = False) -> Any:
    """Returns `action` of whichever option the choice has. `roots` are what else the action can change."""

    def act(position: int) -> Any:
        return action(choice.options[position] if takes_missing else _bound(choice.options[position]))

    # The options that usually raise come first, as those then need no more than a check.
    first, *rest = sorted(
        choice.allowed, key=lambda k: choice.options[k] is not None and choice.options[k] is not MISSING
    )
    if not rest:
        return act(first)
    others = functools.partial(fork, choice, action, *roots, takes_missing=takes_missing)
    return branch(
        choice.has_option([first]),
        functools.partial(act, first),
        others,
        None,
        [choice, *roots],
        stages_all_errors=True,
    )
