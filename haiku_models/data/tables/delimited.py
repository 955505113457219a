"""Reading CSV, TSV and whitespace-separated text into a `Table` of raw cells."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from haiku_models.data import decoding
from haiku_models.data.tables import layout, numbers, totals
from haiku_models.data.tables.layout import Record
from haiku_models.data.tables.table import ReadOptions, Table, check_width, unique_names
from haiku_models.errors import UsageError, counted, listing

logger = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 2**22
_CELLS_A_CHUNK = 500_000
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", " ": layout.WHITESPACE, "space": layout.WHITESPACE}
_MOST_LINES_OF_TEXT = 5
_LONGEST_FILE_IN_A_CELL = 2**26


def read(source: str, content: bytes, options: ReadOptions) -> Table:
    """Reads a text file's unpacked bytes."""
    (table,) = _tables(source, io.BytesIO(content), content, options, in_parts=False)
    return table


def read_in_parts(source: str, stream: Any, start: bytes, options: ReadOptions) -> Iterator[Table]:
    """As `read`, some rows at a time. The encoding is told from the `start` of the stream."""
    return _tables(source, stream, start, options, in_parts=True)


def _tables(
    source: str, stream: Any, start: bytes, options: ReadOptions, *, in_parts: bool
) -> Iterator[Table]:
    encoding = decoding.find_encoding(source, start, options.encoding, whole=not in_parts)
    if encoding is None:
        raise UsageError(
            f"{source}: holds binary data, not a table. Save it as CSV, TSV, Parquet or .npz."
        )
    lines = _lines(source, stream, encoding, options.skip_rows)
    sample = list(itertools.islice(lines, layout.SAMPLE_LINES))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0]) if sample else None
    if declared:  # Excel's way of saying the delimiter.
        sample[0] = "\n"
    usual_limit = csv.field_size_limit()
    try:
        is_long = options.holds_files or options.prose
        csv.field_size_limit(_LONGEST_FILE_IN_A_CELL if is_long else usual_limit)
        # The lines inside a quoted file say nothing of the table around it.
        quotes_file = options.holds_files and any(line.count('"') % 2 for line in sample[1:2])
        delimiter = _given_delimiter(options.delimiter) or (
            declared[1] if declared else layout.find_delimiter(sample[: 1 if quotes_file else None])
        )
        rows: Iterable[str] = itertools.chain(sample, lines)
        if options.prose and delimiter == "\t":
            rows = list(rows)
            rows = rows if _quotes_are_whole(rows) else map(_quoted_cells, rows)
        records = layout.split_records(rows, delimiter)
        yield from _assemble(source, records, delimiter, options, in_parts)
    except csv.Error as error:
        raise UsageError(
            f"{source}: a cell is longer than {csv.field_size_limit():,} characters. "
            'Look for a quotation mark (") that is never closed.'
        ) from error
    finally:
        csv.field_size_limit(usual_limit)


def _quotes_are_whole(lines: list[str]) -> bool:
    """Whether quotation marks enclose whole cells, as in CSV. Much TSV has them as mere text."""
    try:
        widths = {len(row) for row in csv.reader(lines, delimiter="\t", strict=True) if row}
    except csv.Error:
        return False
    return len(widths) == 1 or len({line.count("\t") for line in lines if line.strip()}) > 1


def _quoted_cells(line: str) -> str:
    if '"' not in line:
        return line
    cells = line.removesuffix("\n").replace('"', '""').split("\t")
    return "\t".join(f'"{cell}"' for cell in cells) + "\n"


def _given_delimiter(given: str | None) -> str | None:
    delimiter = _DELIMITER_NAMES.get(given or "", given)
    if delimiter and delimiter != layout.WHITESPACE and (len(delimiter) > 1 or delimiter in '"\n'):
        raise UsageError(f"data.delimiter: expected one character, tab or space, got {given!r}.")
    return delimiter


def _lines(source: str, content: Any, encoding: str, skip_rows: int) -> Iterator[str]:
    """Yields each line. Those to skip, and Markdown fences, come blank: the numbering holds."""
    with decoding.decoded_as(source, encoding):
        stream = io.TextIOWrapper(content, encoding=encoding)
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) >= MAX_LINE_CHARACTERS:
                raise UsageError(
                    f"{source}, line {number}: longer than the limit of "
                    f"{MAX_LINE_CHARACTERS:,} characters. Expected one example a line."
                )
            yield "\n" if number <= skip_rows or line.startswith(("```", "\x1a")) else line


def _assemble(
    source: str, records: Iterator[Record], delimiter: str, options: ReadOptions, in_parts: bool
) -> Iterator[Table]:
    records, ahead = itertools.tee(records)
    first = list(
        itertools.islice(itertools.filterfalse(Record.is_empty, ahead), layout.SAMPLE_LINES)
    )
    del ahead  # It would keep every later record alive.
    if not first:
        raise UsageError(f"{source}: is empty. Expected a header and rows of data.")
    check_width(source, max(len(record.fields) for record in first))
    where = layout.find_layout(first, options)
    header = None if where.header is None else first[where.header]
    if header is not None and where.doubt:
        logger.warning("%s: line %d %s.", source, header.line, where.doubt)
    names = unique_names(source, where.names)
    above = [record.line for record in first[: where.first_data]]
    skipped = [line for line in above if header is None or line != header.line]

    below = (record for record in records if record.line > max(above, default=0))
    rows = _data_rows(below, header, len(names), options.keep_rows, skipped)
    broken: dict[int, str] = {}
    lines: list[int] = []
    chunks: list[pd.DataFrame] = []

    def table_of(frame: pd.DataFrame, its_lines: list[int]) -> Table:
        table = Table(source, frame, bool(header), np.array(its_lines), delimiter, dict(broken))
        if not options.prose and len(inside := totals.labelled_inside(frame)):
            logger.warning(
                "%s, %s: labelled as a total, but read as data. Remove such rows if they are sums.",
                *(source, table.locate(inside)),
            )
        return table

    size = _CELLS_A_CHUNK // len(names) + 1
    while chunk := list(itertools.islice(rows, size)):
        if in_parts and chunks and len(chunk) == size:  # The last part is never just the totals.
            yield table_of(chunks.pop(), lines)
            lines, broken = [], {}
        fields = []
        for record in chunk:
            if _is_plain(record, len(names)):
                lines.append(record.line)
                fields.append(record.fields)
                continue
            if problem := _problem(record, where.width, len(names), delimiter, options):
                broken[len(lines)] = problem
            lines.append(record.line)
            kept = [] if problem else record.fields[: len(names)]
            fields.append(kept + [""] * (len(names) - len(kept)))
        chunks.append(pd.DataFrame(fields, columns=names, dtype="str"))
    if not lines:
        raise UsageError(f"{source}: has a header but no rows of data.")
    frame = pd.concat(chunks, ignore_index=True)
    while frame.columns[-1].startswith("Unnamed: ") and (frame.iloc[:, -1] == "").all():
        frame = frame.iloc[:, :-1]  # A delimiter at the end of every line.

    count = len(lines) - (0 if options.prose else totals.count_at_end(frame))
    skipped += lines[count:]
    if skipped:
        logger.warning(
            "%s: skipped %s with a title, comment, units, totals or a repeated header: %s.",
            *(source, counted(len(skipped), "line"), listing(sorted(skipped))),
        )
    yield table_of(frame[:count], lines[:count])


def _data_rows(
    records: Iterable[Record],
    header: Record | None,
    width: int,
    keep_empty: bool,
    skipped: list[int],
) -> Iterator[Record]:
    """Leaves out comments, repeated headers and closing remarks, adding them to `skipped`."""
    header_text = header.text[0].strip() if header else None
    held: list[Record] = []  # Remarks and empty rows: they are rows only if a row follows.
    for record in records:
        if (
            not held
            and _is_plain(record, width)
            and record.text[0].lstrip("\ufeff").strip() != header_text
        ):
            yield record
            continue
        is_comment = len(record.fields) != width and record.is_comment()
        if is_comment or record.text[0].lstrip("\ufeff").strip() == header_text:
            skipped.append(record.line)
        elif record.is_empty():
            held += [record] * keep_empty
        elif _is_remark(record.fields, width):
            held.append(record)
        else:
            yield from held
            held.clear()
            yield record
    skipped.extend(record.line for record in held if not record.is_empty())


def _is_plain(record: Record, width: int) -> bool:
    """Whether a row is one full line, as nearly all are. Such a row needs no other look."""
    return (
        len(record.fields) == width > 1
        and len(record.text) == 1
        and bool(record.fields[-1].strip())
    )


def _is_remark(fields: list[str], width: int) -> bool:
    """Whether a row reads like "Source: a survey, 2024", which a spreadsheet may have padded."""
    if len(fields) < width:
        return re.search(r"[^\W\d]" if len(fields) == 1 else r"^[^\W\d]+: ", fields[0]) is not None
    return width > 2 and not any(fields[1:]) and re.search(r"[^\W\d]:? ", fields[0]) is not None


def _problem(
    record: Record, least: int, most: int, delimiter: str, options: ReadOptions
) -> str | None:
    """Says why a row does not have from `least` to `most` cells, if it does not."""
    fields = record.fields
    is_suspect = len(record.text) > 1 and not options.holds_files
    if is_suspect and _swallows_rows(record.text, least, most, delimiter):
        return 'a quotation mark (") is not closed, so the lines after it became part of a cell'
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


def _swallows_rows(text: list[str], least: int, most: int, delimiter: str) -> bool:
    """A cell's text may have line breaks, but hardly such that each line looks like a row."""
    separator = None if delimiter == layout.WHITESPACE else delimiter
    rows = [line.split(separator) for line in text[1:] if line.strip()]
    fitting = [row for row in rows if least <= len(row) <= most]
    if most < 2 or not rows or len(fitting) < 0.9 * len(rows):
        return False
    has_numbers = all(any(numbers.looks_like_number(f.strip()) for f in row) for row in fitting)
    return has_numbers or len(rows) > _MOST_LINES_OF_TEXT
