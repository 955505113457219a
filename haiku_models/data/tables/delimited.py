"""Reading CSV, TSV and whitespace-separated text, a block of lines at a time.

pyarrow splits a block in which every line is a row. A small block around anything else, such as a
comment, a broken row or a cell of several lines, goes through Python's `csv`, which counts lines.
"""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from haiku_models.data.tables import layout, records
from haiku_models.data.tables.assembly import Assembler
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.records import WHITESPACE, Record
from haiku_models.data.tables.table import Table
from haiku_models.errors import UsageError

MAX_LINE_CHARACTERS = 2**22
BLOCK_CHARACTERS = 2**21
_CHARACTERS_A_COLUMN = 2**11  # Each column of a block has a fixed cost, so wide blocks are larger.
_SMALL_BLOCKS = 128  # A block with an irregular line is read again as this many blocks.
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", " ": WHITESPACE, "space": WHITESPACE}
_THREADS = 3

_Columns = list[pa.Array]


def read(source: str, text: TextIO, options: ReadOptions, *, in_parts: bool) -> Iterator[Table]:
    """Yields the whole table, or else some rows at a time."""
    lines = _Lines(source, text)
    for _ in itertools.islice(lines, options.skip_rows):
        pass
    delimiter = _delimiter(lines, options)
    if options.prose and delimiter == "\t":
        lines.put_back(_with_quotes_as_meant(list(lines)))
    try:
        rows = _start_assembler(source, lines, delimiter, options)
        size = max(BLOCK_CHARACTERS, _CHARACTERS_A_COLUMN * rows.width)
        small = max(BLOCK_CHARACTERS // _SMALL_BLOCKS, _CHARACTERS_A_COLUMN * rows.width // 8)
        for block, columns in _split_ahead(lines, rows, delimiter, size):
            if in_parts and len(rows) and len(block.text) >= size:  # So totals are never alone.
                yield rows.part()
            if columns is not None:
                rows.add_columns(columns, block.first_line)
            else:
                _add_in_small_blocks(rows, block, lines, delimiter, small + 1)
    except csv.Error as error:
        raise UsageError(
            f"{source}: a cell is longer than {records.MAX_CELL_CHARACTERS:,} characters. "
            'Look for a quotation mark (") that is never closed.'
        ) from error
    yield rows.last_part()


class _Block(NamedTuple):
    text: str
    first_line: int
    num_lines: int


class _Lines:
    """A text's lines, counted, singly or in blocks. Lines that were read can be put back."""

    def __init__(self, source: str, text: TextIO) -> None:
        self.count = 0
        self._source = source
        self._text = text
        self._put_back = io.StringIO()

    def __iter__(self) -> Iterator[str]:
        return iter(self._line, "")

    def put_back(self, text: str) -> None:
        self._put_back = io.StringIO(text + self._put_back.read())
        self.count -= _count_lines(text)

    def block(self, size: int) -> _Block | None:
        """Whole lines of about `size` characters."""
        start = self._put_back.read(size)
        start += self._text.read(size - len(start))
        text = start + self._rest_of_line(start)
        block = _Block(text, self.count + 1, _count_lines(text))
        self.count += block.num_lines
        return block if text else None

    def _line(self) -> str:
        line = self._rest_of_line("")
        self.count += bool(line)
        return line

    def _rest_of_line(self, before: str) -> str:
        rest = self._put_back.readline() or self._text.readline(MAX_LINE_CHARACTERS)
        if len(rest) >= MAX_LINE_CHARACTERS:
            number = self.count + before.count("\n") + 1
            raise UsageError(
                f"{self._source}, line {number}: longer than the limit of "
                f"{MAX_LINE_CHARACTERS:,} characters. Expected one example a line."
            )
        return rest


def _count_lines(text: str) -> int:
    return text.count("\n") + (bool(text) and not text.endswith("\n"))


def _delimiter(lines: _Lines, options: ReadOptions) -> str:
    sample = list(layout.sample(lines, len))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0]) if sample else None  # Excel's way
    lines.put_back("".join(sample[1:] if declared else sample))
    if options.delimiter:
        return _given_delimiter(options.delimiter)
    return declared[1] if declared else layout.find_delimiter(sample, options)


def _given_delimiter(given: str) -> str:
    delimiter = _DELIMITER_NAMES.get(given, given)
    if delimiter != WHITESPACE and (len(delimiter) > 1 or delimiter in '"\r\n'):
        raise UsageError(f"data.delimiter: expected one character, tab or space, got {given!r}.")
    return delimiter


def _with_quotes_as_meant(lines: list[str]) -> str:
    """Many TSV files use quotation marks as plain text. If so, quotes each cell as CSV does."""
    if _quotes_are_whole(lines):
        return "".join(lines)
    return "".join(_quoted_cells(line) if '"' in line else line for line in lines)


def _quotes_are_whole(lines: list[str]) -> bool:
    try:
        widths = {len(row) for row in csv.reader(lines, delimiter="\t", strict=True) if row}
    except csv.Error:
        return False
    return len(widths) == 1 or len({line.count("\t") for line in lines if line.strip()}) > 1


def _quoted_cells(line: str) -> str:
    cells = line.removesuffix("\n").replace('"', '""').split("\t")
    return "\t".join(f'"{cell}"' for cell in cells) + "\n"


def _start_assembler(source: str, lines: _Lines, delimiter: str, options: ReadOptions) -> Assembler:
    """Finds the header, and leaves the `lines` at the first row of data."""
    first_line = lines.count + 1
    consumed: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            consumed.append(line)
            yield line

    filled = itertools.filterfalse(
        Record.is_empty, records.split(remembered(), delimiter, first_line)
    )
    rows = Assembler(source, list(layout.sample(filled, Record.size)), options, delimiter)
    lines.put_back("".join(consumed[max(rows.first_line - first_line, 0) :]))
    return rows


def _split_ahead(
    lines: _Lines, rows: Assembler, delimiter: str, size: int
) -> Iterator[tuple[_Block, _Columns | None]]:
    """Yields blocks, split in threads. After an irregular block, `lines` is at that block's end."""
    threads = _THREADS if size == BLOCK_CHARACTERS else 1  # Wide blocks take much memory.
    pending: collections.deque[tuple[_Block, Future[_Columns | None]]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        while True:
            while len(pending) < threads and (block := lines.block(size)):
                pending.append((block, pool.submit(_plain_columns, block, rows, delimiter)))
            if not pending:
                return
            block, future = pending.popleft()
            while future.result() is None and pending:
                lines.put_back(pending.pop()[0].text)
            yield block, future.result()


def _add_in_small_blocks(
    rows: Assembler, whole: _Block, lines: _Lines, delimiter: str, size: int
) -> None:
    end = lines.count
    lines.put_back(whole.text)
    while lines.count < end and (block := lines.block(size)):
        columns = _plain_columns(block, rows, delimiter)
        if columns is not None:
            rows.add_columns(columns, block.first_line)
            continue
        # The last row may go on beyond the block, inside a quoted cell.
        onwards = itertools.chain(io.StringIO(block.text), lines)
        found = records.split(onwards, delimiter, block.first_line)
        rows.add_records(_records_before(found, block.first_line + block.num_lines))


def _records_before(found: Iterator[Record], end_line: int) -> Iterator[Record]:
    for record in found:
        yield record
        if record.line + len(record.text) >= end_line:
            return


def _plain_columns(block: _Block, rows: Assembler, delimiter: str) -> _Columns | None:
    """Splits lines into columns of text, if each is a full row with nothing irregular."""
    text = block.text
    if rows.has_header_in(text):
        return None
    has_quotes = '"' in text
    if delimiter == WHITESPACE:
        if has_quotes or not text.isascii():
            return None
        text = _single_spaced(text)
        delimiter = " "
    content = text.encode()
    names = [str(index) for index in range(rows.width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(content) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )
    except ValueError:  # A row of another width, or a delimiter that is not ASCII.
        return None
    if len(table) != block.num_lines or text.startswith("\ufeff"):  # pyarrow would drop that mark.
        return None
    (batch,) = table.combine_chunks().to_batches()
    columns = batch.columns
    if columns[-1][-1].as_py().endswith("\n"):  # The quoted cell ends in the next block.
        return None
    if " " in text and any(pc.starts_with(cells, " ").true_count for cells in columns):
        if has_quotes:  # The spaces may be inside the quotes, or before them.
            return None
        columns = [pc.utf8_ltrim(cells, " ") for cells in columns]
    return None if _has_padded_row(columns) else columns


def _single_spaced(block: str) -> str:
    text = pc.replace_substring_regex(pa.scalar(block), r"[ \t]{2,}|\t", " ").as_py()
    return text.replace("\n ", "\n").replace(" \n", "\n").strip(" ")


def _has_padded_row(columns: _Columns) -> bool:
    """Whether a row has nothing after its first cell, like an empty row or a footnote."""
    is_padded = pa.repeat(True, len(columns[0]))
    for cells in reversed(columns[1:]):
        is_padded = pc.and_(is_padded, pc.equal(cells, ""))
        if not is_padded.true_count:
            return False
    return True
