"""Making a `Table` of the rows of a text file or a sheet, without the lines that are not rows."""

import functools
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from haiku_models import findings
from haiku_models.data import parallel
from haiku_models.data.tables import cells, layout, numbers, records, totals
from haiku_models.data.tables.options import ReadOptions, items
from haiku_models.data.tables.records import Record
from haiku_models.data.tables.table import Table, check_rows, check_width, unique_names
from haiku_models.errors import RunError, UsageError, counted, listing

logger = findings.logger(__name__)

_MOST_THREADS = 2  # Each holds a few columns' text in memory.
_FEWEST_ROWS_FOR_THREADS = 10_000
_OPEN_QUOTE = 'a quotation mark (") is not closed, so the lines after it became part of a cell'

_MAX_SPOOL_BYTES_IN_MEMORY = 2**22
_SPOOL_SCHEMA = pa.schema([("cells", pa.string())])


class Assembler:
    """Finds the header among a file's `first` rows, and then takes all rows from `first_line` on.

    Args:
      source: the path, as the user gave it.
      first: the file's first rows that are not empty.
      options: what the user has said about the file.
      delimiter: a text file's delimiter; None for a sheet.
    """

    def __init__(
        self, source: str, first: Sequence[Record], options: ReadOptions, delimiter: str | None
    ) -> None:
        if not first:
            raise UsageError(f"{source}: is empty. Expected a header and rows of data.")
        check_width(source, max(len(record.fields) for record in first))
        where = layout.find_layout(first, options)
        header = None if where.header is None else first[where.header]
        if header is not None and where.doubt:
            logger.warning("%s: line %d %s.", source, header.line, where.doubt)
        above = first[: where.first_data]
        self.width = len(where.names)
        self.first_line = above[-1].line + len(above[-1].text) if above else 1
        self._source = source
        self._options = options
        self._delimiter = delimiter
        self._names = unique_names(source, where.names)
        self._least_width = where.width
        self._header = None if header is None else _stripped_line(header)
        self._skipped = [record.line for record in above if record is not header]
        self._pending: list[Record] = []  # Remarks and empty rows: kept only if data follows.
        self._suspect_lines: list[int] = []
        self._start_part()

    def __len__(self) -> int:
        return self._count

    def has_header_in(self, block: str) -> bool:
        """Whether some lines may repeat the header, as in concatenated files."""
        return self._header is not None and self._header in block

    def add_columns(self, columns: Sequence[pa.Array], first_line: int) -> None:
        """Takes plain rows, which are on one line each."""
        self._add_rows(self._pending)
        self._pending = []
        self._append(columns, first_line + np.arange(len(columns[0])))

    def add_records(self, found: Iterable[Record]) -> None:
        """Takes rows of any kind."""
        self._add_rows(list(self._data_rows(found)))

    def part(self) -> Table:
        """Returns the rows that were added since the last part."""
        return self._table(len(self))

    def last_part(self) -> Table:
        """As `part`, without rows of totals. Also logs which lines of the file were skipped."""
        if not len(self):
            raise UsageError(f"{self._source}: has a header but no rows of data.")
        count = len(self)
        if not self._options.prose:
            count -= totals.count_at_end(self._spool.column, self._last_rows, self._options.values)
        self._skipped += np.concatenate(self._lines)[count:].tolist()
        self._skipped += [record.line for record in self._pending if not record.is_empty()]
        if self._skipped:
            logger.warning(
                "%s: skipped %s with a title, comment, units, totals or a repeated header: %s.",
                self._source,
                counted(len(self._skipped), "line"),
                listing(sorted(self._skipped)),
            )
        if self._suspect_lines:
            logger.warning(
                "%s: a quoted cell takes in lines that look like rows, from line %s on. If they "
                'are rows, mend the quotation marks (").',
                self._source,
                listing(self._suspect_lines),
            )
        return self._table(count)

    def _start_part(self) -> None:
        self._spool = _Spool(self.width)
        self._lines: list[np.ndarray] = []
        self._count = 0
        self._broken: dict[int, str] = {}
        self._last_rows: list[list[str]] = []

    def _data_rows(self, found: Iterable[Record]) -> Iterator[Record]:
        keeps_rows = self._options.keep_rows
        for record in found:
            is_comment = len(record.fields) != self.width and record.is_comment()
            if is_comment or _stripped_line(record) == self._header:
                self._skipped.append(record.line)
            elif record.is_empty():
                self._pending += [record] if keeps_rows else []
            elif record.is_remark(self.width, surely=keeps_rows):
                self._pending.append(record)
            else:
                yield from self._pending
                self._pending = []
                yield record

    def _add_rows(self, rows: Sequence[Record]) -> None:
        if not rows:
            return
        fields = []
        for index, record in enumerate(rows, len(self)):
            problem = self._problem(record)
            if problem:
                self._broken[index] = problem
            kept = [] if problem else record.fields[: self.width]
            fields.append(kept + [""] * (self.width - len(kept)))
        columns = [pa.array(column, pa.string()) for column in zip(*fields, strict=True)]
        self._append(columns, np.array([record.line for record in rows]))

    def _problem(self, record: Record) -> str | None:
        widths = self._least_width, self.width
        if len(record.text) > 1 and self._delimiter and not self._options.holds_files:
            if records.has_open_quote(record, self._delimiter, *widths):
                return _OPEN_QUOTE
            if records.holds_rows(record, self._delimiter, *widths):
                self._suspect_lines.append(record.line)
        return records.width_problem(record, *widths)

    def _append(self, columns: Sequence[pa.Array], lines: np.ndarray) -> None:
        check_rows(self._source, len(self) + len(lines), self._options)
        self._spool.append(columns)
        self._lines.append(lines)
        self._count += len(lines)
        ends = (column[-totals.MOST_ROWS :].to_pylist() for column in columns)
        self._last_rows += map(list, zip(*ends, strict=True))
        del self._last_rows[: -totals.MOST_ROWS]

    def _table(self, count: int) -> Table:
        """Columns that are plain numbers throughout become floats, and the others stay text."""
        blanks = cells.standard_missing(items(self._options.not_missing))

        def typed(text: pa.ChunkedArray) -> np.ndarray | pd.Series:
            values = numbers.of_plain_column(text, blanks)
            return text.to_pandas() if values is None else values

        fetchers = [functools.partial(self._spool.column, i, count) for i in range(self.width)]
        texts = (fetch() for fetch in fetchers)
        threads = min(parallel.cores(), _MOST_THREADS)
        is_large = count > _FEWEST_ROWS_FOR_THREADS
        converted = parallel.in_threads(typed, texts, threads, 1) if is_large else map(typed, texts)
        columns = dict(zip(self._names, converted, strict=True))
        written = {
            name: fetch
            for name, fetch in zip(self._names, fetchers, strict=True)
            if isinstance(columns[name], np.ndarray)
        }
        for name in reversed(self._names[1:]):  # A delimiter may end every line.
            if not name.startswith("Unnamed: ") or name in written or (columns[name] != "").any():
                break
            del columns[name]
        table = Table(
            self._source,
            pd.DataFrame(columns, copy=False),
            has_header=self._header is not None,
            lines=np.concatenate(self._lines)[:count],
            delimiter=self._delimiter,
            broken=self._broken,
            written=written,
        )
        self._start_part()
        return table


def _stripped_line(record: Record) -> str:
    return record.text[0].lstrip("\ufeff").strip()


class _Spool:
    """The cells as they were written, kept on disk once they are large.

    A table's numbers take a third of the room of their text. The text is still needed, a column at
    a time: for a run's identity, for codes such as 007, and to copy a cell through or quote it.
    """

    def __init__(self, width: int) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_SPOOL_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: list[list[tuple[int, int]]] = [[] for _ in range(width)]
        self._end = 0
        self._latest: tuple[int, pa.ChunkedArray] | None = None

    def append(self, columns: Sequence[pa.Array]) -> None:
        """Adds a block."""
        self._latest = None
        try:
            self._file.seek(self._end)
            for places, column in zip(self._places, columns, strict=True):
                size = self._file.write(pa.record_batch([column], schema=_SPOOL_SCHEMA).serialize())
                places.append((self._end, size))
                self._end += size
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"{tempfile.gettempdir()}: cannot hold a copy of the table while it is read: "
                f"{error.strerror}. Make room there, or set TMPDIR to another folder."
            ) from error

    def column(self, index: int, rows: int | None = None) -> pa.ChunkedArray:
        """Returns a column, or its first `rows`. The last column read is cached."""
        if self._latest is None or self._latest[0] != index:
            self._latest = index, self._read(index)
        return self._latest[1].slice(0, rows)

    def _read(self, index: int) -> pa.ChunkedArray:
        chunks = []
        for start, size in self._places[index]:
            self._file.seek(start)
            message = pa.py_buffer(self._file.read(size))
            chunks.append(pa.ipc.read_record_batch(message, _SPOOL_SCHEMA).column(0))
        return pa.chunked_array(chunks, pa.string())
