"""Finding the table in a text file: its delimiter, its header, and the lines that are neither."""

import collections
import csv
import itertools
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
    names: list[str]
    width: int  # the fewest fields that a row may have; later ones are empty throughout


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
    sample = _Sample(records)
    found = None if header is False else sample.find_header(expected, insist=bool(header))
    if found is None:
        names = [str(column) for column in range(sample.width)]
        return Layout(None, sample.first_row_without_header(), names, sample.width)
    names = sample.names(found)
    has_units = found + 1 < len(records) and sample.is_units(found + 1)
    return Layout(found, found + 1 + has_units, names, max(sample.width, _filled_width(names)))


class _Sample:
    """A file's first rows. The later half shows how wide the data is, and where it has numbers."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self._rows = [[cells.clean_text(field) for field in record.fields] for record in records]
        body = self._rows[len(records) // 2 :]
        self._length = _commonest(len(row) for row in body)
        body = [row for row in body if len(row) == self._length]
        self.width = max(max(_filled_width(row) for row in body), 1)
        self._numeric = [c for c in range(self.width) if _mostly_values([row[c] for row in body])]
        self._top = range(min(len(records), _MAX_PREAMBLE))
        # The first row that is surely data: a header can only be above it.
        self._start = next(filter(self._is_data, self._top), None)

    def find_header(self, expected: Sequence[str], *, insist: bool) -> int | None:
        known = _row_with_names(self._rows[: len(self._top)], expected)
        if known is not None:
            return known
        first = self.first_row_without_header()
        above = self._top[: first + 1 if self._start is None else self._start]
        # A title or a row of group names has fewer distinct words than the header under it.
        found = max(
            filter(self._names_columns, above),
            key=lambda i: (not self._records[i].is_comment(), len(set(self._rows[i]) - {""})),
            default=None,
        )
        # pandas names columns 0, 1, 2, ... when it is given no names.
        counts_up = self.width > 2 and self._rows[first] == list(map(str, range(self.width)))
        return first if found is None and (insist or counts_up) else found

    def first_row_without_header(self) -> int:
        """The first row that is not plainly a title: short, a comment, or one cell with padding."""

        def is_title(index: int) -> bool:
            row = self._rows[index]
            is_padded = self.width > 2 and not any(row[1:]) and not _is_value(row[0])
            return len(row) < self.width or is_padded or self._records[index].is_comment()

        return next(itertools.filterfalse(is_title, self._top), 0)

    def names(self, index: int) -> list[str]:
        """Reads a row as a header."""
        first, *rest = row = self._rows[index]
        if first == "#" and len(rest) == self._length:  # numpy.savetxt's mark, as a field
            return rest
        if self.width == len(row) + 1 > 2 and self._has_labels_first():
            return ["", *row]  # R's write.table gives its row labels no name.
        return [first.removeprefix("# "), *rest]

    def is_units(self, index: int) -> bool:
        filled = [text for text in self._rows[index] if text]
        only_rules = all(re.fullmatch(r"[-=:_\u2013\u2014]+", text) for text in filled)
        has_digits = any(re.match(r"\W*[0-9]", text) and "/" not in text for text in filled)
        return only_rules or (self._kinds(self._rows[index]) == {False} and not has_digits)

    def _has_labels_first(self) -> bool:
        """Whether the first column counts the rows from 1."""
        labels = [row[0] for row in self._rows if len(row) == self._length]
        return labels == [str(number + 1) for number in range(len(labels))]

    def _kinds(self, row: Sequence[str]) -> set[bool]:
        """For the row's cells in columns of numbers: True if any is one, False if any is a word."""
        present = (row[column] for column in self._numeric if column < len(row))
        return {_is_value(text) for text in present if not cells.is_missing_text(text)}

    def _is_dense(self, row: Sequence[str]) -> bool:
        return len(row) >= self.width and 2 * sum(map(bool, row)) >= self.width

    def _is_data(self, index: int) -> bool:
        row = self._rows[index]
        is_remark = self._records[index].is_comment() or (self.width > 2 and not any(row[2:]))
        return self._is_dense(row) and not is_remark and self._kinds(row) == {True}

    def _names_columns(self, index: int) -> bool:
        row = self.names(index)
        if not self._is_dense(row):
            return False
        if self._numeric:
            return False in self._kinds(row)
        below = [other for other in self._rows[index + 1 :] if len(other) >= self.width]
        return not any(row[c] and row[c] == other[c] for other in below for c in range(self.width))


def _row_with_names(rows: Sequence[list[str]], expected: Sequence[str]) -> int | None:
    wanted = {loose_name(name) for name in expected if not numbers.looks_like_number(name)}
    matches = [len(wanted.intersection(map(loose_name, row))) for row in rows]
    return matches.index(max(matches)) if 2 * max(matches) > len(wanted) else None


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
