"""What the staging of one function decides, and what one attempt at recording it has found."""

import collections
import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torch_ext._base import errors
from torch_ext._conversion.expressions import Site
from torch_ext._state.objects import parts_of
from torch_ext._state.places import Place
from torch_ext._state.snapshot import Snapshot
from torch_ext._storage.cells import Cell, Scope
from torch_ext._tracing.recording import Recording, active
from torch_ext._tracing.retrace import Retrace, Specialisation

# What we raise where eager torch would not. The user's handlers never see these.
REFUSALS = (
    *(errors.DataDependenceError, errors.UnsupportedError, errors.StateError, errors.AliasError),
    *(errors.CarryMismatchError, errors.LimitError, errors.CaptureError),
)


class Notice(NamedTuple):
    file: str
    line: int
    message: str


class LoopReport(NamedTuple):
    file: str
    line: int
    is_rolled: bool
    reason: str  # why not


@dataclasses.dataclass(eq=False)
class Plan(Specialisation):
    """The assumptions about the Python of a whole program."""

    is_exported: bool = False
    # Stages only what cannot be recorded otherwise: every loop that can be is unrolled.
    is_minimal: bool = False
    # A test on a small captured tensor is decided while recording, unless that tensor has been seen to change.
    stages_captured: bool = False
    capacity_scale: int = 1  # for what grows without a known bound
    unrolled: dict[Site, str] = dataclasses.field(default_factory=dict)
    # The loops and branches that keep mutable objects from before them apart, as copies would miss later changes.
    by_identity: set[object] = dataclasses.field(default_factory=set)
    # The variables and attributes that the function rebinds, which are inputs as its arguments are.
    inputs: list[tuple[Place, Any]] = dataclasses.field(default_factory=list)
    appended: dict[Place, bool] = dataclasses.field(default_factory=dict)  # lists that grow: whether they are unread
    # The results of calls with an effect, so that another attempt does not repeat it.
    effect_results: dict[object, Any] = dataclasses.field(default_factory=dict)


class Prints:
    """Makes each of a program's prints happen once, although a call may be started again."""

    def __init__(self) -> None:
        self.start(0, holds=False)

    def start(self, skipped: int, *, holds: bool) -> None:
        self.count = 0
        self.skipped = skipped  # that an earlier start of this call has made
        # Kept back while it is not known whether Python will have to make the whole call again.
        self.held: list[Callable[[], Any]] | None = [] if holds else None

    def run(self, action: Callable[[], Any]) -> None:
        self.count += 1
        if self.count > self.skipped:
            action() if self.held is None else self.held.append(action)

    def flush(self) -> None:
        while self.held:
            self.held.pop(0)()


class Region(NamedTuple):
    """A loop's step or a branch that is being recorded."""

    snapshot: Snapshot
    scope: Scope
    is_loop: bool
    is_plain: bool  # of plain Python, rather than of our loop functions


class Session:
    def __init__(self, recording: Recording, plan: Plan) -> None:
        self.recording, self.plan = recording, plan
        self.snapshot = Snapshot(())  # of the state before the call
        self.regions: list[Region] = []
        self.names: set[str] = set()  # of attributes and globals that converted code may have read
        self.codes: set[object] = set()
        self.arrays: dict[int, tuple[Any, Any]] = {}  # the NumPy arrays that it has read, each with a copy
        self.seeded: list[Any] = []  # Python's random generators that it has made from a seed
        self.carried: dict[int, Any] = {}  # the tensors that stand for a variable of a loop or a branch
        self.unread: list[Any] = []
        self.notices: list[Notice] = []
        self.loops: dict[object, LoopReport] = {}
        self.rolled: list[Site] = []  # the loops that could have been unrolled, in the order in which they ended
        self.has_options = False  # whether a minimal plan would record anything else
        self.has_staged_values = False
        self.has_unconverted = False
        self.has_prints = False
        self.reads_gradient_flags = False  # such as `requires_grad`, inside a loop
        self.may_overflow = False
        self.may_raise_wrongly = False  # the program raises an error on some path, which staging may have caused
        self.may_be_handled = False
        self.effect_counts: collections.Counter[object] = collections.Counter()
        self.short_steps = 1  # the product of the lengths of the short loops around
        self.on_ragged_slice: Callable[[], None] | None = None
        self.raised: BaseException | None = None  # by the latest `raise`
        self.prints = Prints()
        self.listed: list[Cell] = []  # those that have been made read-only, as a list holds a copy
        self._copies: list[tuple[object, Any, list[Any]]] = []

    def outlives_call(self, value: Any) -> bool:
        return value in self.snapshot

    def note_unconverted(self) -> None:
        """Says that code runs whose reads are not seen."""
        self.has_unconverted = True
        for items in self.unread:
            items.on_read()

    def warn(self, message: str, site: Site | None = None) -> None:
        where = site or errors.user_line()
        if (notice := Notice(where.file, where.line, message)) not in self.notices:
            self.notices.append(notice)

    @contextlib.contextmanager
    def region(self, snapshot: Snapshot, *, is_loop: bool, is_plain: bool) -> Iterator[None]:
        self.regions.append(Region(snapshot, self.recording.scope, is_loop, is_plain))
        grad_mode = torch.is_grad_enabled()
        try:
            yield
            if is_plain and torch.is_grad_enabled() != grad_mode:
                raise errors.StateError.at("A loop's step or a branch turns gradients on or off for the code after it")
        finally:
            self.regions.pop()
            if is_plain:
                torch.set_grad_enabled(grad_mode)

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """Forgets what is found inside, if that ends with an exception."""
        logs: list[list[Any]] = [self.notices, self.rolled, self.listed, self._copies]
        lengths, counts = list(map(len, logs)), self.effect_counts.copy()
        try:
            yield
        except BaseException:
            for cell in self.listed[lengths[2] :]:
                cell.why_read_only = ()
            for log, length in zip(logs, lengths, strict=True):
                del log[length:]
            self.effect_counts = counts
            raise

    def watch(self, site: object, value: Any) -> None:
        """Notes an object that is a copy, or has one, and so must not change."""
        self._copies.append((site, value, parts_of(value)[1]))

    def check_copies(self) -> None:
        for site, value, before in self._copies:
            after = parts_of(value)[1]
            if len(before) == len(after) and all(map(operator.is_, before, after)):
                continue
            if site in self.plan.by_identity:
                raise errors.StateError.at(
                    f"A {type(value).__name__} is changed that a loop or a branch has left under two names",
                    "Copy it where it is stored.",
                )
            self.plan.by_identity.add(site)
            raise Retrace(self.plan)


def current_session() -> Session | None:
    recording = active.recording
    return None if recording is None else recording.session


def session_now() -> Session:
    session = current_session()
    if session is None:
        raise errors.DataDependenceError.at("A recorded value decides what Python does, in code that is not staged")
    return session
