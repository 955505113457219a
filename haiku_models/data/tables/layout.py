"""Finding the table in a text file: its delimiter, its header, and the lines that are neither."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from haiku_models.data.tables import cells, dates, numbers, records
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.records import WHITESPACE, Record
from haiku_models.data.tables.table import loose_name

_MAX_PREAMBLE = 50
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 2**18
_SAMPLE_COLUMNS = 50
_LONG_ROW = 2**10
_DELIMITERS = ("\t", ";", ",", "|")  # Ties go to the first: "1,5;2,5" splits evenly at both.

T = TypeVar("T")


class Layout(NamedTuple):
    """Where a table starts, as indices into the file's records."""

    header: int | None
    first_data: int
    names: list[str]
    width: int  # the fewest fields that a row may have; later columns are empty throughout
    doubt: str = ""  # what to tell the user, if the header was a guess


def sample(rows: Iterable[T], size: Callable[[T], int]) -> Iterator[T]:
    """Yields a file's first rows: fewer if they are long, but enough that most are data."""
    characters = long_rows = 0
    for count, row in enumerate(itertools.islice(rows, _SAMPLE_ROWS), 1):
        yield row
        characters += size(row)
        long_rows += size(row) >= _LONG_ROW
        if characters >= _SAMPLE_CHARACTERS and 2 * long_rows >= count + 6:
            return


def find_delimiter(lines: Sequence[str], options: ReadOptions) -> str:
    """Returns the delimiter that splits the sample's lines most evenly."""
    lines = [line for line in lines if not line.startswith("#")] or lines
    splits = {
        delimiter: [record for record in records.split(lines, delimiter) if not record.is_empty()]
        for delimiter in (*_DELIMITERS, WHITESPACE)
    }
    usual = options.usual_delimiter
    if usual in splits and _has_names(splits[usual], options.expected):
        return usual
    # The lines inside a quoted cell say nothing of the table around it.
    if len(lines) > 1 and lines[1].count('"') % 2 and options.holds_files:
        return find_delimiter(lines[:1], options)
    evenness = {delimiter: _evenness(rows) for delimiter, rows in splits.items()}
    best = max(_DELIMITERS, key=lambda delimiter: evenness[delimiter])
    if evenness[best] < 0.5:
        return WHITESPACE if evenness[WHITESPACE] > max(evenness[best], 0.5) else best
    # Numbers parted by a mix of tabs and spaces also split evenly at the tabs alone.
    by_space = splits[WHITESPACE]
    only_numbers = all(numbers.looks_like_number(f) for r in by_space[1:] for f in r.fields)
    if only_numbers and evenness[WHITESPACE] == 1 and (len(by_space) > 1 or not options.expected):
        filled = max(sum(bool(field.strip()) for field in r.fields) for r in splits[best])
        if evenness[best] < 1 or len(by_space[0].fields) > filled:
            return WHITESPACE
    return best


def _has_names(rows: Sequence[Record], expected: Sequence[str]) -> bool:
    wanted = set(map(loose_name, expected))
    return bool(rows and wanted) and wanted <= set(map(loose_name, rows[0].fields))


def find_layout(rows: Sequence[Record], options: ReadOptions) -> Layout:
    """Tells the header and the data in a file's first rows from titles, notes and units."""
    first = _Sample(rows)
    named = None if options.header is False else first.find_names(options)
    found = named
    if named is None and options.header is not False:
        found = first.guess_header(insist=bool(options.header))
    if found is None:
        count = first.length if options.keep_rows else first.width
        names = [str(column) for column in range(count)]
        return Layout(None, first.first_row_without_header(), names, first.width)

    names, doubt = first.names(found), ""
    if first.lacks_a_name_for_labels(found):
        names, doubt = ["", *names], "has one name too few: the first column is read as row labels"
    elif named is None and not options.header and True in first.kinds(names):
        doubt = (
            "is read as the header, though it holds numbers. If it is data, set data.header=False"
        )
    has_units = not options.keep_rows and found + 1 < len(rows) and first.is_units(found + 1)
    width = min(max(first.width, _filled_width(names)), len(names))
    return Layout(found, found + 1 + has_units, names, width, doubt)


class _Sample:
    """A file's first rows. The later half shows how wide the data is, and where it has numbers."""

    def __init__(self, rows: Sequence[Record]) -> None:
        self._records = rows
        self._rows = [list(map(cells.clean_text, record.fields)) for record in rows]
        body = self._rows[len(rows) // 2 :]
        self.length = _commonest(len(row) for row in body)
        body = [row for row in body if len(row) == self.length]
        self.width = max(max(_filled_width(row) for row in body), 1)
        stride = self.width // _SAMPLE_COLUMNS + 1
        sampled = sorted({*range(0, self.width, stride), self.width - 1})
        self._numeric = [c for c in sampled if _mostly_values([row[c] for row in body])]
        self._top = range(min(len(rows), _MAX_PREAMBLE))
        # The first row that is surely data: a header can only be above it.
        self._start = next(filter(self._is_data, self._top), None)

    def find_names(self, options: ReadOptions) -> int | None:
        """The row with most of the expected names. On a tie, a full row beats a title."""

        def is_index(name: str) -> bool:
            return re.fullmatch(r"-?[0-9]+", name) is not None and int(name) < self.width

        wanted = {loose_name(n) for n in options.expected if options.header or not is_index(n)}

        def fit(index: int) -> tuple[int, bool, int]:
            row = self.names(index)
            matches = len(wanted.intersection(map(loose_name, row)))
            return matches, self._is_dense(row), len(set(row) - {""})

        # Only the first row of numbers can be a header of numbers.
        best = max(self._top[: None if self._start is None else self._start + 1], key=fit)
        return best if 2 * fit(best)[0] > len(wanted) else None

    def guess_header(self, *, insist: bool) -> int | None:
        """The row above the data that is most like a header. With `insist`, never None."""
        first = self.first_row_without_header()
        filled = next((i for i in self._top[first:] if any(self._rows[i][1:])), first)
        above = self._top[: filled + 1 if self._start is None else self._start]
        # A title or a row of group names has fewer distinct words than the header under it.
        found = max(
            filter(self._names_columns, above),
            key=lambda i: (not self._records[i].is_comment(), len(set(self._rows[i]) - {""})),
            default=None,
        )
        # pandas names columns 0, 1, 2, ... when it is given no names, and its index not at all.
        names = self._rows[first][self._rows[first][0] == "" :]
        counts_up = len(names) > 1 and names == [str(column) for column in range(len(names))]
        return first if found is None and (insist or counts_up) else found

    def first_row_without_header(self) -> int:
        """The first row that is not plainly a title: short, a comment, or one cell with padding."""

        def is_title(index: int) -> bool:
            row = self._rows[index]
            is_padded = self.width > 2 and not any(row[1:]) and not is_value(row[0])
            return len(row) < self.width or is_padded or self._records[index].is_comment()

        return next(itertools.filterfalse(is_title, self._top), 0)

    def names(self, index: int) -> list[str]:
        """Reads a row as a header, without the "#" that numpy.savetxt puts first."""
        first, *rest = self._rows[index]
        if first == "#" and len(rest) == self.length:
            return rest
        return [first.removeprefix("# "), *rest]

    def lacks_a_name_for_labels(self, index: int) -> bool:
        """Whether rows start with a label that the header leaves out, as R's write.table does."""
        below = self._rows[index + 1 :]
        if not 2 < self.width == len(self.names(index)) + 1 or len(below) < 2:
            return False
        labels = [row[0] for row in below]
        if len(set(labels)) < len(labels) or any(len(row) != self.length for row in below):
            return False
        # Between commas, one field too many is more likely an unquoted decimal comma.
        header, first = (self._records[i].text[0] for i in (index, index + 1))
        if "," in header or ";" in header:
            return first.startswith('"')
        return 0 not in self._numeric or all(label.isdecimal() for label in labels)

    def is_units(self, index: int) -> bool:
        """Whether a row is dashes, or has words above the numbers and is like no row below."""
        row = self._rows[index]
        filled = {column: text for column, text in enumerate(row) if text}
        if all(re.fullmatch(r"[-=:_\u2013\u2014]+", text) for text in filled.values()):
            return True
        has_digits = any(
            re.match(r"\W*[0-9]", text) and "/" not in text for text in filled.values()
        )
        if has_digits or self.kinds(row) != {False}:
            return False
        words = {c: text for c, text in filled.items() if not cells.is_missing_text(text)}
        below = self._rows[index + 1 :]
        if any(other[c : c + 1] == [text] for other in below for c, text in words.items()):
            return False
        above_text = [text for column, text in words.items() if column not in self._numeric]
        return len(words) - len(above_text) > 1 or all(text[0] in "([" for text in above_text)

    def kinds(self, row: Sequence[str]) -> set[bool]:
        """For the row's cells in numeric columns: holds True for a number, False for a word."""
        present = (row[column] for column in self._numeric if column < len(row))
        return {is_value(text) for text in present if not cells.is_missing_text(text)}

    def _is_dense(self, row: Sequence[str]) -> bool:
        return len(row) >= self.width and 2 * sum(map(bool, row)) >= self.width

    def _is_data(self, index: int) -> bool:
        row = self._rows[index]
        is_remark = self._records[index].is_comment() or (self.width > 2 and not any(row[2:]))
        return self._is_dense(row) and not is_remark and self.kinds(row) == {True}

    def _names_columns(self, index: int) -> bool:
        row = [""] * self.lacks_a_name_for_labels(index) + self.names(index)
        if not self._is_dense(row):
            return False
        if self._numeric:
            return False in self.kinds(row)
        below = [other for other in self._rows[index + 1 :] if len(other) >= self.width]
        return not any(row[c] and row[c] == other[c] for other in below for c in range(self.width))


def is_value(text: str) -> bool:
    """Whether a cleaned cell is a number or a date."""
    return numbers.looks_like_number(text) or dates.looks_like_date(text)


def _mostly_values(column: Sequence[str]) -> bool:
    present = [text for text in column if not cells.is_missing_text(text)]
    return bool(present) and 2 * sum(map(is_value, present)) > len(present)


def _filled_width(row: Sequence[str]) -> int:
    return max((index + 1 for index, text in enumerate(row) if text), default=0)


def _commonest(values: Iterable[int]) -> int:
    return collections.Counter(values).most_common(1)[0][0]


def _evenness(rows: Sequence[Record]) -> float:
    """The share of rows that have as many fields as is usual further down; 0 for a single field."""
    lengths = [len(record.fields) for record in rows]
    if not lengths or (usual := _commonest(lengths[len(lengths) // 2 :])) == 1:
        return 0.0
    return lengths.count(usual) / len(lengths)
