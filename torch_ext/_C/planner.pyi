import enum
from collections.abc import Callable, Sequence

from torch_ext._C import Program

class Status(enum.Enum):
    optimal = ...
    fits = ...
    infeasible = ...
    timeout = ...

class Request:
    def __init__(
        self,
        lower: int,
        upper: int,
        size: int,
        alignment: int,
        pin: int | None,
        hint: int | None,
        gaps: Sequence[Sequence[int]],
    ) -> None: ...

class Packing:
    @property
    def offsets(self) -> list[int]: ...
    @property
    def height(self) -> int: ...
    @property
    def lower_bound(self) -> int: ...
    @property
    def status(self) -> Status: ...

def pack(
    requests: Sequence[Request],
    capacity: int | None,
    steps: int | None,
    seconds: float | None,
    progress: Callable[[int | None, int], None] | None,
) -> Packing: ...
def find_collision(requests: Sequence[Request], offsets: Sequence[int]) -> tuple[int, int] | None: ...

# Each row is: id, lower, upper, size, alignment, offset.
def temporaries(program: Program) -> list[list[int]]: ...
