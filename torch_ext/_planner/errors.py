"""What can be wrong with an allocation problem."""

from torch_ext._errors import Mistake


class PlanError(Mistake, ValueError):
    """Buffers that cannot be planned as they are given."""


class CsvError(Mistake, ValueError):
    """A file is not a table of buffers."""


class FileAccessError(Mistake, OSError):
    pass


class FieldError(Exception):
    """One field of a buffer is wrong. Whoever catches it knows where the field came from."""

    def __init__(self, field: str, complaint: str) -> None:
        self.field, self.complaint = field, complaint
