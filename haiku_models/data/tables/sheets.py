"""Reading a sheet of an .xlsx workbook, through openpyxl, as the CSV that it would export."""

import collections
import contextlib
import datetime
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import pandas as pd

from haiku_models import findings
from haiku_models.data.tables import layout, number_formats
from haiku_models.data.tables.assembly import Assembler
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.records import Record
from haiku_models.data.tables.table import Table, check_size, loose_name
from haiku_models.errors import HaikuModelsError, UsageError, listing, suggestion

logger = findings.logger(__name__)

_CELLS_A_BLOCK = 500_000
_ROWS_ABOVE_THE_DATA = 50

_Shown = dict[int, dict[int, str]]
"""By a column's index and then by line, the texts of `number_formats.shown`."""


def read(source: str, stream: BinaryIO, options: ReadOptions) -> Table:
    """Reads the sheet that `options` names, or else the first with the expected columns."""
    import openpyxl

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles that it drops
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            with contextlib.closing(workbook):
                sheet = _choose_sheet(source, workbook.worksheets, options)
                shown: _Shown = collections.defaultdict(dict)
                return of_rows(source, _rows(sheet, shown), options, shown)
    except (HaikuModelsError, MemoryError):
        raise
    except Exception as error:  # openpyxl raises many kinds of error.
        raise UsageError(
            f"{source}: is not a spreadsheet workbook that can be read ({error}). Save it again "
            "as .xlsx, or as CSV."
        ) from error


def of_rows(
    source: str, rows: Iterable[Sequence[Any]], options: ReadOptions, shown: _Shown | None = None
) -> Table:
    """Makes a table of rows of values, which may lack their last cells.

    `shown` is complete once the `rows` have been read.
    """
    with_numbers: set[int] = set()

    def as_record(line: int, row: Sequence[Any]) -> Record:
        with_numbers.update(i for i, value in enumerate(row) if isinstance(value, int | float))
        return Record(line, _texts(row), [])

    numbered = itertools.islice(enumerate(rows, 1), options.skip_rows, None)
    ragged, ahead = itertools.tee(itertools.starmap(as_record, numbered))
    first = list(layout.sample(itertools.filterfalse(Record.is_empty, ahead), Record.size))
    del ahead  # This iterator would keep every later row alive.
    width = max((len(record.fields) for record in first), default=0)
    margin = min((_indent(record.fields) for record in first), default=0)

    notes: list[int] = []

    def padded(record: Record) -> Record:
        fields = record.fields + [""] * (width - len(record.fields))
        if len(fields) > width:
            notes.append(record.line)
        fields = fields[min(margin, _indent(fields)) : width] or [""]
        return Record(record.line, fields, ["\t".join(fields)])

    found = Assembler(source, list(map(padded, first)), options, delimiter=None)
    below = (padded(record) for record in ragged if record.line >= found.first_line)
    while block := list(itertools.islice(below, _CELLS_A_BLOCK // width + 1)):
        check_size(source, 8 * width * (len(found) + len(block)))
        found.add_records(block)
    if notes:
        logger.warning("%s: left out cells beside the table, on line %s.", source, listing(notes))
    table = found.last_part()
    table.strings.update(n for i, n in enumerate(table.names, margin) if i not in with_numbers)
    table.mixed.update(set(table.names) - table.strings - set(table.written))
    for index, name in enumerate(table.names, margin):
        if shown and index in shown and table.lines is not None:
            stored = zip(table.lines.tolist(), table.text(name).tolist(), strict=True)
            texts = [shown[index].get(line, text) for line, text in stored]
            table.shown[name] = pd.Series(texts, dtype="str")
    return table


def _rows(sheet: Any, shown: _Shown) -> Iterator[Sequence[Any]]:
    """Yields the stored values, and adds to `shown` what their formats make of them."""
    sheet.reset_dimensions()  # Some programs state a wrong size, and rows would be cut to it.
    for line, row in enumerate(sheet.iter_rows(), 1):
        for index, cell in enumerate(row):
            is_number = type(cell.value) in (int, float)
            if is_number and (text := number_formats.shown(cell.value, cell.number_format)):
                shown[index][line] = text
        yield [cell.value for cell in row]


def _choose_sheet(source: str, sheets: Sequence[Any], options: ReadOptions) -> Any:
    by_title = {sheet.title: sheet for sheet in sheets}
    wanted = None if options.sheet is None else str(options.sheet)
    if wanted in by_title:
        return by_title[wanted]
    if wanted is not None and not options.keep_rows:  # New rows may be on any sheet.
        if wanted.isdecimal() and int(wanted) < len(sheets):
            return sheets[int(wanted)]
        advice = suggestion(wanted, by_title)
        raise UsageError(f"data.sheet: {source} has no sheet {wanted!r}. {advice}")
    expected = set(map(loose_name, options.expected))
    shown = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    words = {sheet.title: _first_words(sheet) for sheet in shown}
    filled = [sheet for sheet in shown if words[sheet.title]] or shown[:1]
    best = max(filled, key=lambda sheet: len(expected & words[sheet.title]))
    if len(filled) > 1:
        logger.warning(
            "%s: reading the sheet %r, and not %s. data.sheet chooses another.",
            source,
            best.title,
            listing([repr(sheet.title) for sheet in filled if sheet is not best]),
        )
    return best


def _first_words(sheet: Any) -> set[str]:
    rows = itertools.islice(_rows(sheet, collections.defaultdict(dict)), _ROWS_ABOVE_THE_DATA)
    return {loose_name(text) for row in rows for text in _texts(row) if text}


def _texts(row: Sequence[Any]) -> list[str]:
    texts = [_text(value) for value in row]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _indent(fields: Sequence[str]) -> int:
    return next((index for index, text in enumerate(fields) if text), len(fields))
