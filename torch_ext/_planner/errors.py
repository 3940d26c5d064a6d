"""What can be wrong with an allocation problem."""

from torch_ext._base.errors import UserError


class PlanError(UserError, ValueError):
    """Buffers that cannot be planned as they are given."""


class CsvError(UserError, ValueError):
    """A file is not a table of buffers."""


class FileAccessError(UserError, OSError):
    pass


class FieldError(Exception):
    """One field of a buffer is wrong. Whoever catches it knows where the field came from."""

    def __init__(self, field: str, complaint: str) -> None:
        self.field, self.complaint = field, complaint
