"""Reading JSON and JSON Lines, through Python's `json`, and Weka's ARFF, through liac-arff."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa

from haiku_models.data.tables import sheets, typed
from haiku_models.data.tables.table import ReadOptions, Table, check_width
from haiku_models.errors import UsageError, listing

MAX_DOCUMENT_BYTES = 2**28  # Parsed, JSON takes about ten times its size.
_CHARACTERS_A_BLOCK = 2**22
_CELLS_A_BLOCK = 500_000
# A fence or a comment above JSON is an error, which is then told as JSON's.
_JSON = re.compile(r'(\s*(```|//|#)[^\n]*\n)*+\s*(\{\s*["}]|\[\s*[\[{\]])')
_ARFF = re.compile(r"(?i)(\s*%[^\n]*\n)*+\s*@relation\s")
# CSV has neither type. liac-arff knows no dates, and would cut the fraction off an "integer".
_ARFF_TYPES = {
    re.compile(r"""(?i)^(\s*@attribute\s+(?:'.*?'|".*?"|\S+)\s+)date\b.*"""): r"\1STRING",
    re.compile(r"""(?i)^(\s*@attribute\s+(?:'.*?'|".*?"|\S+)\s+)(integer|real|numeric)\b.*"""): (
        r"\1NUMERIC"
    ),
}

Reader = Callable[[str, TextIO, int, ReadOptions], Table]
"""Reads a source's text, of so many bytes."""


def reader_for(start: str) -> Reader | None:
    """The reader of a text that starts so; None for delimited text."""
    if _JSON.match(start):
        return _read_json
    return _read_arff if _ARFF.match(start) else None


def _read_json(source: str, text: TextIO, size: int, options: ReadOptions) -> Table:
    if _has_a_row_a_line(text):
        return typed.joined(source, _blocks_of_lines(source, text), options)
    if size > MAX_DOCUMENT_BYTES:
        raise UsageError(
            f"{source}: is over {MAX_DOCUMENT_BYTES // 2**20} MiB, the limit for one JSON "
            "document. Save it as JSON Lines, CSV or Parquet."
        )
    rows = _rows_in(source, _parsed(source, text.read(), 1), options)
    if rows and all(isinstance(row, list) for row in rows):
        return sheets.of_rows(source, rows, options)
    return typed.joined(source, [_block(source, rows)], options)


def _has_a_row_a_line(text: TextIO) -> bool:
    """Whether the first line is a whole object, and more follow."""
    lines = filter(str.strip, iter(lambda: text.readline(_CHARACTERS_A_BLOCK), ""))
    first, second = next(lines, "").strip(), next(lines, "")
    text.seek(0)
    return bool(second) and first.startswith("{") and first.endswith("}") and "{" in second


def _blocks_of_lines(source: str, text: TextIO) -> Iterator[pa.Table]:
    done = 0
    while lines := text.readlines(_CHARACTERS_A_BLOCK):
        numbered = enumerate(lines, done + 1)
        yield _block(source, [_parsed(source, line, n) for n, line in numbered if line.strip()])
        done += len(lines)


def _parsed(source: str, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + min(error.lineno, text.rstrip().count("\n") + 1) - 1
        raise UsageError(f"{source}, line {line}: is no valid JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{source}: is no JSON that can be read: {error}.") from error


def _rows_in(source: str, document: Any, options: ReadOptions) -> list[Any]:
    """Finds the rows in each layout that pandas writes, and under an API's one key of records."""
    if isinstance(document, list):
        return document
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names = list(map(str, document["columns"]))
        if any(not isinstance(row, list) or len(row) != len(names) for row in document["data"]):
            raise UsageError(f'{source}: expected {len(names)} values in each row of "data".')
        return [dict(zip(names, row, strict=True)) for row in document["data"]]
    values = list(document.values())
    lists = [key for key, value in document.items() if _are_records(value)]
    if len(lists) > 1:
        raise UsageError(f"{source}: holds several tables: {listing(lists)}. Give each a file.")
    if lists:
        return document[lists[0]]
    if values and all(isinstance(value, list) for value in values):
        if len({len(value) for value in values}) > 1:
            lengths = listing([f"{key} {len(value):,}" for key, value in document.items()])
            raise UsageError(f"{source}: expected columns of one length, got {lengths}.")
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if not values or not all(isinstance(value, dict) for value in values):
        return [document]
    if _has_rows_outside(document, options.expected):
        return values
    labels = dict.fromkeys(label for column in values for label in column)
    return [{name: column.get(label) for name, column in document.items()} for label in labels]


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def _has_rows_outside(document: Mapping[str, Any], expected: Sequence[str]) -> bool:
    """Tells {row: {column: value}} from {column: {row: value}}, by which keys are names."""

    def like_columns(keys: Iterable[str]) -> tuple[int, bool]:
        keys = set(keys)
        return len(keys.intersection(expected)), not all(key.isdecimal() for key in keys)

    return like_columns(next(iter(document.values()))) > like_columns(document)


def _block(source: str, rows: Sequence[Any]) -> pa.Table:
    """An object inside a row gives columns of its own, named as `address.town`."""
    if not all(isinstance(row, dict) for row in rows):
        raise UsageError(f'{source}: expected an object for each row, as in {{"size": 90}}.')
    check_width(source, len({key for row in rows for key in row}))
    frame = pd.DataFrame(rows, dtype=object)
    block = pa.table({name: _array(column) for name, column in frame.items()})
    while any(pa.types.is_struct(kind) for kind in block.schema.types):
        block = block.flatten()
    return block


def _array(values: Any) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Its values are of several types.
        return pa.array(pd.Series(values, dtype=object).map(str, na_action="ignore"), pa.string())


def _read_arff(source: str, text: TextIO, size: int, options: ReadOptions) -> Table:
    import arff

    numbers = itertools.count(1)
    lines = (line for line, _ in zip(text, numbers, strict=False))
    try:
        found = arff.load(_with_plain_types(lines), return_type=arff.DENSE_GEN)
        names = [name for name, _ in found["attributes"]]
        check_width(source, len(names))
        return typed.joined(source, _blocks_of_rows(found["data"], names), options)
    except arff.ArffException as error:
        error.line = next(numbers) - 1  # It counts only the header's lines.
        raise UsageError(f"{source}: is no valid ARFF: {error}") from error


def _with_plain_types(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        if line.lstrip().startswith("@"):
            line = line.replace("\t", " ")  # liac-arff splits a declaration only at a space.
            for form, plain in _ARFF_TYPES.items():
                line = form.sub(plain, line)
        yield line


def _blocks_of_rows(rows: Iterator[list[Any]], names: Sequence[str]) -> Iterator[pa.Table]:
    while block := list(itertools.islice(rows, _CELLS_A_BLOCK // len(names) + 1)):
        yield pa.table([_array(column) for column in zip(*block, strict=True)], names=names)
