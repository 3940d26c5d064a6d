"""Runs a staged call. Where the program cannot finish it, undoes its writes so that it can be made again."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_ext._base.errors import Error, NumberRangeError, OperandError
from torch_ext._ir.sources import RandomState
from torch_ext._staging.exceptions import HandledError
from torch_ext._staging.program import StagedCall
from torch_ext._staging.session import REFUSALS
from torch_ext._staging.sizes import CapacityExceededError


class RunAgain(Exception):
    """The program has failed with `error`, and nothing shows that it ran but `printed` lines."""

    def __init__(self, error: Exception, printed: int) -> None:
        self.error, self.printed = error, printed

    @property
    def needs_room(self) -> bool:
        return isinstance(self.error, CapacityExceededError)

    @property
    def is_refusal(self) -> bool:
        """Returns whether Python may well succeed."""
        return isinstance(self.error, (*REFUSALS, NumberRangeError, OperandError))


class Runner:
    def __init__(self, staged: StagedCall, name: str) -> None:
        self._staged, self._name, session = staged, name, staged.session
        self._written = [x for x in staged.trace.written if not isinstance(x, RandomState)]
        self._prints, self._holds_prints = session.prints, session.may_be_handled
        self._is_optional = session.has_options or staged.plan.is_minimal or bool(staged.recording.size_numbers)
        self._always_saves = (
            session.may_overflow or session.may_be_handled or (staged.changes_state and session.raised is not None)
        )
        self._may_run_again = self._always_saves or self._is_optional or staged.changes_state
        self._is_doubtful = session.may_raise_wrongly
        self._may_run_again |= self._is_doubtful
        self._saves = self._may_run_again  # until a run has succeeded

    def run(self, arguments: Sequence[Any], printed: int = 0, symbols: Sequence[int] = ()) -> list[torch.Tensor]:
        if not self._may_run_again:
            return self._staged.trace.run(self._name, arguments, symbols)
        saved: list[tuple[torch.Tensor, torch.Tensor]] | None = None if self._written else []
        if self._saves:
            saved = [(x := source.fetch(arguments).detach(), x.clone()) for source in self._written]
        random_state = torch.default_generator.get_state() if self._saves else None
        self._prints.start(printed, holds=self._holds_prints)
        try:
            results = self._staged.trace.run(self._name, arguments, symbols)
        except Exception as error:
            again = RunAgain(error, 0 if self._holds_prints else self._prints.count)
            # Only Python leaves its state as it is at the moment of an error.
            needs_python = (
                self._is_doubtful
                or isinstance(error, HandledError)
                or self._staged.changes_state
                or (self._is_optional and isinstance(error, Error))
            )
            if saved is None or not (again.needs_room or (needs_python and not again.printed)):
                self._prints.flush()
                raise
            for tensor, before in saved:
                tensor.copy_(before)
            if random_state is not None:
                torch.default_generator.set_state(random_state)
            raise again from None
        self._saves = self._always_saves
        self._prints.flush()
        return results


def in_python_after(again: RunAgain, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the function itself. If that fails in the same way, the program's own error is raised."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if isinstance(again.error, Error) and isinstance(again.error, type(error)):
            raise again.error from None
        raise
