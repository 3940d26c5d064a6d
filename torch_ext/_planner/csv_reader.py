"""Reads MiniMalloc's CSV format, as programs write it and as spreadsheets save it."""

import csv
import decimal
import io
import itertools
import os
import re
import reprlib
from collections.abc import Iterator
from typing import NamedTuple

from bs4.dammit import UnicodeDammit

from torch_ext._base.errors import ArgumentError
from torch_ext._planner.buffer import Buffer, Gap, set_hint, whole_number
from torch_ext._planner.errors import CsvError, FieldError, FileAccessError, PlanError

MAX_BYTES = 64 * 2**20  # about two million buffers
MAX_HEADER_LINE = 100

_REQUIRED = ("id", "lower", "upper", "size")
_FIELDS = {name: name for name in (*_REQUIRED, "alignment", "hint", "offset", "gaps")}
_FIELDS |= {"buffer": "id", "buffer_id": "id", "begin": "lower", "start": "lower", "end": "upper"}
_DELIMITERS = ",;\t|"

_WHOLE = re.compile(r"([+-]?[0-9]+)(?:[.,](?:0{1,2}|0{4,}))?")  # 1.000 may be a thousand
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([,.'\u2019 \xa0\u202f])[0-9]{3}(\1[0-9]{3})*(?!\1)(?:[.,]00?)?")
_SCIENTIFIC = re.compile(r"[+-]?[0-9]+(?:[.,]([0-9]*))?[eE]([+-]?[0-9]{1,3})")
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_GAP = re.compile(r"(-?[0-9]{1,19})-(-?[0-9]{1,19})(?:@([0-9]{1,19}):([0-9]{1,19}))?")


class Table(NamedTuple):
    buffers: list[Buffer]
    ignored_columns: list[str]


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]

    @property
    def fields(self) -> list[str | None]:
        return [_FIELDS.get(re.sub(r"[\s-]+", "_", name.lstrip("# ").lower())) for name in self.names]

    @property
    def missing(self) -> list[str]:
        fields = self.fields
        return [field for field in _REQUIRED if field not in fields]


def read_csv(path: str | os.PathLike[str]) -> list[Buffer]:
    """Returns the buffers of a file in MiniMalloc's format, of at most 64 MiB.

    The columns `id`, `lower`, `upper` and `size` are required. `alignment`, `offset`, `hint` and `gaps` are optional,
    and others are ignored. An error names the line and the column.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError.at(f"read_csv takes a path, but received a {type(path).__name__}")
    return read_table(path).buffers


def read_table(path: str | os.PathLike[str]) -> Table:
    name = os.fsdecode(path)
    text = _read_text(name)
    header = _find_header(name, text)
    reader = _RowReader(name, header)
    lines = itertools.islice(io.StringIO(text, newline=""), header.line, None)
    buffers = [reader.read(line, cells) for line, cells in _rows(name, lines, header)]
    reader.refuse_total_row(buffers)
    return Table(buffers, [name for name, field in zip(header.names, header.fields, strict=True) if name and not field])


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise FileAccessError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from error
    if len(data) > MAX_BYTES:
        raise CsvError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    # A byte-order mark decides. Windows-1252 is what Excel's plain "CSV" means in the West.
    if not data:
        return ""
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if "\0" in text or decoded.contains_replacement_characters:
        raise CsvError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")
    return text.removesuffix("\x1a")


def _find_header(path: str, text: str) -> _Header:
    """Returns the first line that names the required columns. What is above it is a title."""
    closest: _Header | None = None
    for number, line in enumerate(itertools.islice(io.StringIO(text, newline=""), MAX_HEADER_LINE), 1):
        for delimiter in _DELIMITERS:
            try:
                names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            header = _Header(number, delimiter, [name.strip() for name in names])
            if not header.missing:
                return header
            if len(header.missing) < len(closest.missing if closest else _REQUIRED):
                closest = header
    advice = "The columns id, lower, upper and size are required."
    if closest:
        raise CsvError(
            f"{path}, line {closest.line}: the header has no column {' or '.join(closest.missing)}. {advice}"
        )
    raise CsvError(f"{path} {'has no header' if text.strip() else 'is empty'}. {advice}")


def _rows(path: str, lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Returns the rows that are not blank, each with the line on which it starts."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise CsvError(f"{path}, line {line}: {error}. Is a quotation mark missing?") from None


def _is_units_row(given: dict[str, str]) -> bool:
    texts = [given[field] for field in ("lower", "upper", "size") if field in given]
    return bool(texts) and not any(re.match(r"[-+.\d]*\d", text) for text in texts)


def _within(gap: Gap, lower: int, upper: int) -> Gap | None:
    """Returns the part of a gap that lies in the lifetime, if any. MiniMalloc lets a gap reach past it."""
    if gap[0] > gap[1] or lower <= gap[0] <= gap[1] <= upper:
        return gap
    first, last = max(gap[0], lower), min(gap[1], upper)
    return (first, last, *gap[2:]) if first < last else None


class _RowReader:
    def __init__(self, path: str, header: _Header) -> None:
        self._path, self._header = path, header
        self._columns: dict[str, int] = {}
        self._lines_by_id: dict[str, int] = {}
        for column, field in enumerate(header.fields):
            if field and self._columns.setdefault(field, column) != column:
                raise self._error(header.line, column, f"means the same as column {self._columns[field] + 1}")
        # `end` is the last moment of a lifetime or a gap, where `upper` is the first one after it.
        self._end_shift = int(header.names[self._columns["upper"]].lower().endswith("end"))

    def _error(self, line: int, column: int, complaint: str) -> CsvError:
        name = self._header.names[column] if column < len(self._header.names) else ""
        label = f" ({name})" if name and name.isprintable() else ""
        return CsvError(f"{self._path}, line {line}, column {column + 1}{label}: {complaint}.")

    def read(self, line: int, cells: list[str]) -> Buffer:
        for column in range(len(self._header.names), len(cells)):
            if cells[column]:
                raise self._error(line, column, f"{reprlib.repr(cells[column])} lies beyond the header's columns")
        given = {field: cells[k] for field, k in self._columns.items() if k < len(cells) and cells[k]}
        if not self._lines_by_id and _is_units_row(given):
            advice = "looks like a row of units or a second header. Delete it"
            raise self._error(line, self._columns["size"], f"{reprlib.repr(given.get('size', ''))} {advice}")
        try:
            return self._buffer(line, given)
        except (FieldError, PlanError) as error:
            cause = error.__cause__ if isinstance(error, PlanError) else error
            assert isinstance(cause, FieldError)
            raise self._error(line, self._columns[cause.field], cause.complaint) from None

    def refuse_total_row(self, buffers: list[Buffer]) -> None:
        """Refuses a spreadsheet's row of sums, which looks like one more buffer."""
        if len(buffers) < 2 or not _TOTAL.fullmatch(name := str(buffers[-1].id)):
            return
        if buffers[-1].size == sum(buffer.size for buffer in buffers[:-1]):
            complaint = f"{name!r} looks like a row of sums. Delete it, or give it another id if it is a buffer"
            raise self._error(self._lines_by_id[name], self._columns["id"], complaint)

    def _buffer(self, line: int, given: dict[str, str]) -> Buffer:
        for field in _REQUIRED:
            if field not in given:
                raise FieldError(field, "is empty")
        name, gaps = given.pop("id"), given.pop("gaps", "")
        if self._lines_by_id.setdefault(name, line) != line:
            raise FieldError("id", f"{reprlib.repr(name)} is also the id on line {self._lines_by_id[name]}")
        numbers = {field: self._number(field, text) for field, text in given.items()}
        numbers["upper"] += self._end_shift
        hint = whole_number("hint", numbers.pop("hint", -1))
        within = (_within(gap, numbers["lower"], numbers["upper"]) for gap in map(self._gap, gaps.split()))
        buffer = Buffer(name, **numbers, gaps=tuple(filter(None, within)))
        set_hint(buffer, hint if hint >= 0 else None)
        return buffer

    def _number(self, field: str, text: str) -> int:
        if len(text) > 40:
            raise FieldError(field, f"{reprlib.repr(text)} is not a whole number that fits 64 bits")
        if whole := _WHOLE.fullmatch(text):
            return int(whole[1])
        if grouped := _GROUPED.fullmatch(text):
            separator = grouped[1]
            # Where commas divide the columns, they are not decimal marks.
            may_be_decimal = separator == "." or (separator == "," and self._header.delimiter != ",")
            if may_be_decimal and not grouped[2]:
                raise FieldError(field, f"{text!r} may be a fraction or thousands. Write it without a separator")
            return int(re.split("[.,]", text.replace(separator, ""))[0])
        if scientific := _SCIENTIFIC.fullmatch(text):
            value, decimals = decimal.Decimal(text.replace(",", ".")), len(scientific[1] or "")
            # A spreadsheet that rounds a number keeps at least two decimals.
            if 1 < decimals < int(scientific[2]):
                raise FieldError(field, f"{text!r} may have lost digits. Write the number in full")
            if value == value.to_integral_value():
                return int(value)
        raise FieldError(field, f"{text!r} is not a whole number")

    def _gap(self, text: str) -> Gap:
        if not (match := _GAP.fullmatch(text)):
            raise FieldError("gaps", f"{reprlib.repr(text)} is neither like 3-7 nor like 3-7@0:16")
        lower, upper, *window = (int(number) for number in match.groups() if number is not None)
        return lower, upper + self._end_shift, *window
