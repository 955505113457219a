"""Finding the table in a text file: its delimiter, its header, and the lines that are neither."""

import collections
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from haiku_models.data.tables import cells, dates, numbers
from haiku_models.data.tables.table import loose_name

WHITESPACE = "whitespace"
SAMPLE_LINES = 200
_MAX_PREAMBLE = 50
_DELIMITERS = ("\t", ";", ",", "|")  # Ties go to the first: "1,5;2,5" splits evenly at both.


class Record(NamedTuple):
    """One row of a text file."""

    line: int
    fields: list[str]

    def is_comment(self) -> bool:
        """Whether the row starts with "#", and that is no spreadsheet's error value."""
        first = self.fields[0].strip()
        return first.startswith("#") and not cells.is_missing_text(first)


class Layout(NamedTuple):
    """Where a table starts, as indices into the file's records."""

    header: int | None
    first_data: int
    width: int


def split_records(lines: Iterable[str], delimiter: str, first_line: int = 1) -> Iterator[Record]:
    """Splits lines into fields, leaving out rows that hold nothing."""
    if delimiter == WHITESPACE:
        lines, delimiter = (line.replace("\t", " ").strip() + "\n" for line in lines), " "
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = first_line
    for fields in reader:
        if "".join(fields).strip():
            yield Record(line, fields)
        line = first_line + reader.line_num


def find_delimiter(lines: Sequence[str]) -> str:
    """Returns the delimiter that splits the sample's lines most evenly."""
    lines = [line for line in lines if not line.startswith("#")] or lines
    splits = {d: list(split_records(lines, d)) for d in (*_DELIMITERS, WHITESPACE)}
    evenness = {delimiter: _evenness(records) for delimiter, records in splits.items()}
    best = max(_DELIMITERS, key=lambda delimiter: evenness[delimiter])
    if evenness[best] < 0.5:
        return WHITESPACE if evenness[WHITESPACE] > max(evenness[best], 0.5) else best
    # Numbers parted by a mix of tabs and spaces also split evenly at the tabs alone.
    by_space = splits[WHITESPACE]
    only_numbers = all(numbers.looks_like_number(f) for r in by_space[1:] for f in r.fields)
    if only_numbers and evenness[WHITESPACE] == 1:
        filled = max(sum(bool(field.strip()) for field in r.fields) for r in splits[best])
        if evenness[best] < 1 or len(by_space[0].fields) > filled:
            return WHITESPACE
    return best


def find_layout(records: Sequence[Record], header: bool | None, expected: Sequence[str]) -> Layout:
    """Tells a sample's header and data from the titles, notes and units around the header.

    Args:
      records: the file's first rows; at least one.
      header: whether there is a header, if the user has said so.
      expected: column names to look for, if any are known.
    """
    rows = [[cells.clean_text(field) for field in record.fields] for record in records]
    body = rows[len(rows) // 2 :]
    length = _commonest(len(row) for row in body)
    body = [row for row in body if len(row) == length]
    width = max(_filled_width(row) for row in body)
    numeric = [column for column in range(width) if _mostly_values([row[column] for row in body])]

    def kinds(row: list[str]) -> set[bool]:
        present = (row[c] for c in numeric if c < len(row) and not cells.is_missing_text(row[c]))
        return {_is_value(text) for text in present}

    def is_data(index: int) -> bool:
        row = rows[index]
        dense = len(row) >= width and 2 * sum(map(bool, row)) > width
        return dense and not records[index].is_comment() and kinds(row) == {True}

    def names_columns(index: int) -> bool:
        row = _without_hash(rows[index])
        if len(row) < width or 2 * sum(map(bool, row)) < width:
            return False
        if numeric:
            return False in kinds(row)
        below = [other for other in rows[index + 1 :] if len(other) >= width]
        return not any(row[c] and row[c] == other[c] for other in below for c in range(width))

    preamble = range(min(len(rows), _MAX_PREAMBLE))
    start = next((index for index in preamble if is_data(index)), None)
    if header is False:
        found = None
    elif (known := _row_with_names(rows[: len(preamble)], expected)) is not None:
        found = known
    else:
        full = next((i for i in preamble if len(rows[i]) >= width and all(rows[i][1:width])), 0)
        above = range(start if start is not None else full + 1)
        # A title or a row of group names has fewer distinct words than the header under it.
        found = max(
            filter(names_columns, above),
            key=lambda i: (not records[i].is_comment(), len(set(rows[i]) - {""})),
            default=None,
        )
        first = start if start is not None else full
        # pandas names columns 0, 1, 2, ... when it is given no names.
        counts_up = width > 2 and rows[first] == [str(column) for column in range(width)]
        if found is None and (header or counts_up):
            found = first

    if found is None:
        first_data = next(
            (i for i in preamble if len(rows[i]) >= width and not records[i].is_comment()), 0
        )
        if header is None and start is not None:  # Titles that a spreadsheet padded with commas.
            while first_data < start and sum(map(bool, rows[first_data])) == 1:
                first_data += 1
        return Layout(None, first_data, length if header is False else width)
    units = found + 1 < len(rows) and _is_units_row(rows[found + 1], kinds(rows[found + 1]))
    return Layout(found, found + 1 + units, max(width, _filled_width(_without_hash(rows[found]))))


def header_names(record: Record) -> list[str]:
    """The cleaned cells of a header row."""
    return _without_hash([cells.clean_text(field) for field in record.fields])


def _without_hash(row: list[str]) -> list[str]:
    """Drops the "# " that numpy.savetxt puts before a header."""
    if row[0] == "#" and len(row) > 1 and not any(" " in text for text in row):
        return row[1:]
    return [row[0].removeprefix("# "), *row[1:]]


def _row_with_names(rows: Sequence[list[str]], expected: Sequence[str]) -> int | None:
    wanted = {loose_name(name) for name in expected if not numbers.looks_like_number(name)}
    matches = [len(wanted.intersection(map(loose_name, row))) for row in rows]
    return matches.index(max(matches)) if 2 * max(matches) > len(wanted) else None


def _is_units_row(row: list[str], kinds: set[bool]) -> bool:
    filled = [text for text in row if text]
    only_rules = all(re.fullmatch(r"[-=:_\u2013\u2014]+", text) for text in filled)
    has_digits = any(re.match(r"\W*[0-9]", text) and "/" not in text for text in filled)
    return only_rules or (kinds == {False} and not has_digits)


def _is_value(text: str) -> bool:
    return numbers.looks_like_number(text) or dates.looks_like_date(text)


def _mostly_values(column: Sequence[str]) -> bool:
    present = [text for text in column if not cells.is_missing_text(text)]
    return bool(present) and 2 * sum(map(_is_value, present)) > len(present)


def _filled_width(row: Sequence[str]) -> int:
    return max((index + 1 for index, text in enumerate(row) if text), default=0)


def _commonest(values: Iterable[int]) -> int:
    return collections.Counter(values).most_common(1)[0][0]


def _evenness(records: Sequence[Record]) -> float:
    """The share of rows that have as many fields as is usual further down; 0 if that is one."""
    lengths = [len(record.fields) for record in records]
    if not lengths or (usual := _commonest(lengths[len(lengths) // 2 :])) == 1:
        return 0.0
    return lengths.count(usual) / len(lengths)
