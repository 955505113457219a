"""Lines of text as rows, one at a time, for the parts of a file that are not just plain rows."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from haiku_models.data.tables import cells, numbers
from haiku_models.errors import counted

WHITESPACE = "whitespace"
MAX_CELL_CHARACTERS = 2**26
_NO_ROW = ("```", "\x1a")  # a Markdown fence, and DOS's end of a file
_MOST_LINES_OF_TEXT = 5


class Record(NamedTuple):
    """One row of a text file or a sheet."""

    line: int
    fields: list[str]
    text: list[str]  # its lines: several, if a quoted cell holds line breaks

    def size(self) -> int:
        """Roughly the row's length in characters."""
        return len(self.fields) + sum(map(len, self.fields))

    def is_empty(self) -> bool:
        """Whether no field holds anything."""
        return not "".join(self.fields).strip()

    def is_comment(self) -> bool:
        """Whether the row starts with "#", and is not a spreadsheet's error value."""
        first = self.fields[0].strip()
        return first.startswith("#") and not cells.is_missing_text(first)

    def is_remark(self, width: int, *, surely: bool) -> bool:
        """Whether the row reads like "Source: a survey, 2024", perhaps with empty cells."""
        first, *rest = self.fields
        if len(self.fields) < width:
            return re.search(r"^[^\W\d]+: " if rest else r"[^\W\d]", first) is not None
        form = r"[^\W\d]: " if surely else r"[^\W\d]:? "
        return width > 2 and not any(rest) and re.search(form, first) is not None


def split(lines: Iterable[str], delimiter: str, first_line: int = 1) -> Iterator[Record]:
    """Splits lines into fields, leaving out blank lines. It never reads beyond a row's end."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    if delimiter == WHITESPACE:
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    parsed, raw_lines = itertools.tee(lines)
    reader = _reader(parsed, delimiter)
    done = 0
    for fields in reader:
        text = list(itertools.islice(raw_lines, reader.line_num - done))
        if len(fields) > 1 or (text[0].strip() and not text[0].startswith(_NO_ROW)):
            yield Record(first_line + done, fields, text)
        done = reader.line_num


def width_problem(record: Record, least: int, most: int) -> str | None:
    """Says why a row does not have from `least` to `most` cells, if it does not."""
    fields = record.fields
    if record.is_empty():
        return "the row is empty"
    if len(fields) < least:
        return f"expected {counted(least, 'cell')}, found {len(fields)}; is the line cut short?"
    if len(fields) > most and "".join(fields[most:]).strip():
        return (
            f"expected {counted(most, 'cell')}, found {len(fields)}; "
            "a cell that holds the delimiter needs quotation marks"
        )
    return None


def has_open_quote(record: Record, delimiter: str, least: int, most: int) -> bool:
    """Whether a row of several lines breaks RFC 4180, and seems to have taken in other rows."""
    try:
        list(_reader(record.text, delimiter, strict=True))
    except csv.Error as error:
        return "end of data" in str(error) or holds_rows(record, delimiter, least, most)
    return False


def holds_rows(record: Record, delimiter: str, least: int, most: int) -> bool:
    """Whether nearly every later line of a multi-line row would be a valid row alone."""
    separator = None if delimiter == WHITESPACE else delimiter
    rows = [line.split(separator) for line in record.text[1:] if line.strip()]
    fitting = [row for row in rows if least <= len(row) <= most]
    if most < 2 or not rows or len(fitting) < 0.9 * len(rows):
        return False
    has_numbers = all(any(numbers.looks_like_number(f.strip()) for f in row) for row in fitting)
    return has_numbers or len(rows) > _MOST_LINES_OF_TEXT


def _reader(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Any:
    character = " " if delimiter == WHITESPACE else delimiter
    return csv.reader(lines, delimiter=character, skipinitialspace=True, strict=strict)
