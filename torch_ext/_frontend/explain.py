"""`explain`: what `compile` makes of a function's loops."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch_ext._frontend.lowering_context import record_without_running
from torch_ext._staging.program import Call
from torch_ext._staging.session import LoopReport, Notice, Plan


@dataclasses.dataclass(frozen=True)
class Report:
    loops: tuple[LoopReport, ...]
    fallbacks: tuple[str, ...]  # the ops for which the program calls torch
    warnings: tuple[Notice, ...]

    def __str__(self) -> str:
        sections = {
            "Loops": [
                f"{x.file}:{x.line}: " + ("rolled" if x.is_rolled else f"unrolled, because {x.reason}")
                for x in self.loops
            ],
            "Fallbacks": list(self.fallbacks),
            "Warnings": [f"{x.file}:{x.line}: {x.message}" for x in self.warnings],
        }
        return "\n".join(
            f"{title}:" + ("".join(f"\n  {line}" for line in lines) or " none") for title, lines in sections.items()
        )


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Records `fn(*args, **kwargs)` as `compile` would, without running it or changing anything.

    The report has `loops` (each with `file`, `line`, `is_rolled` and `reason`), `fallbacks` and `warnings`. Print it.
    """
    staged = record_without_running("explain", Call(fn, args, kwargs, has_inputs=True), Plan())
    fallbacks = (handler.reason for handler in staged.trace.host_calls() if handler.is_fallback)
    return Report(
        tuple(sorted(set(staged.session.loops.values()))),
        tuple(dict.fromkeys(fallbacks)),
        tuple(staged.session.notices),
    )
