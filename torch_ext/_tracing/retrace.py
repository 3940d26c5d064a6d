"""The one way in which user code is recorded again.

Each recorder (of a program, of a loop) starts from assumptions. Code that finds one wrong corrects it and raises
`Retrace` with the object that holds it, and `record_until_stable` for that object starts again.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch

_T = TypeVar("_T")


class Retrace(BaseException):
    """Abandons the recording that `owner` is making. It is no Exception, so that the user's handlers let it pass."""

    def __init__(self, owner: object) -> None:
        self.owner = owner


class RunEagerly(BaseException):
    """Abandons a whole recording, because only plain Python gives the code its meaning. Its argument says why."""


def record_until_stable(
    owner: object, record: Callable[[], _T], *, attempts: int = 10_000, failure: Callable[[], Exception] | None = None
) -> _T:
    """Calls `record` until it ends without a `Retrace` for `owner`, or raises `failure()` after so many attempts."""
    for _ in range(attempts):
        try:
            return record()
        except Retrace as retrace:
            if retrace.owner is not owner:
                raise
    assert failure is not None, "a recording's assumptions never settle"
    raise failure()


@dataclasses.dataclass(eq=False)
class Specialisation:
    """The assumptions of a whole program, as earlier attempts have corrected them."""

    # Programs of one family that differ only in their sizes are compiled as one. None: each has its own.
    family: Hashable = None
    # The positions of the number arguments whose values Python needs.
    fixed_numbers: set[int] = dataclasses.field(default_factory=set)
    # A captured tensor that lies inside one of these is a view of it, rather than an input of its own.
    covers: list[torch.Tensor] = dataclasses.field(default_factory=list)
    # The real tensors that are written with a gradient, and so need a recorded tensor to hold that history.
    rewritten: list[torch.Tensor] = dataclasses.field(default_factory=list)
    # Libraries look at values to take shortcuts, unless they are told that they are being compiled. That is a last
    # resort, because other code, such as torch.optim, then takes paths that only Dynamo can follow.
    reports_compilation: bool = False
    # The random state is used as data, and so `get_rng_state` must compute it in full.
    materialises_random_state: bool = False
    # An optimizer meets a gradient that is None in some runs, and so takes each parameter's step apart.
    steps_each_parameter: bool = False
    # If not empty, the transforms of `torch.func` are torch's own, for this reason.
    why_torch_transforms: str = ""
