"""Writes a plan in MiniMalloc's CSV format."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from torch_ext._planner.buffer import Buffer, Gap


def _quoted(text: str) -> str:
    # Also for the delimiters that a spreadsheet may guess.
    return '"' + text.replace('"', '""') + '"' if any(mark in text for mark in ',;\t"\r\n') else text


def _gap_text(gap: Gap) -> str:
    return ("{}-{}" if len(gap) == 2 else "{}-{}@{}:{}").format(*gap)


def csv_text(buffers: Sequence[Buffer], offsets: Mapping[Hashable, int]) -> str:
    """Returns the buffers as CSV. An optional column is written only if a buffer uses it."""
    columns: dict[str, Callable[[Buffer], object]] = {
        "id": lambda buffer: _quoted(str(buffer.id)),
        "lower": lambda buffer: buffer.lower,
        "upper": lambda buffer: buffer.upper,
        "size": lambda buffer: buffer.size,
    }
    if any(buffer.alignment != 1 for buffer in buffers):
        columns["alignment"] = lambda buffer: buffer.alignment
    if any(buffer._hint is not None for buffer in buffers):
        columns["hint"] = lambda buffer: -1 if buffer._hint is None else buffer._hint
    if any(buffer.gaps for buffer in buffers):
        columns["gaps"] = lambda buffer: " ".join(map(_gap_text, buffer.gaps))
    columns["offset"] = lambda buffer: offsets[buffer.id]
    rows = (",".join(str(cell(buffer)) for cell in columns.values()) for buffer in buffers)
    return "\n".join([",".join(columns), *rows, ""])
