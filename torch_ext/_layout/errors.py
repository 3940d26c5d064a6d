"""The error of a program that does not fit local memory."""

from torch_ext._errors import AllocationError


class CapacityError(AllocationError):
    """More is live in l1 at once than it holds."""
