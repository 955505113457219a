"""Reading JSON and JSON Lines, through Python's `json`."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa

from haiku_models.data.tables import sheets, typed
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.table import Table, check_width, unique_names
from haiku_models.errors import UsageError, listing

MAX_DOCUMENT_BYTES = 2**28  # Parsed, JSON takes about ten times its size.
_CHARACTERS_A_BLOCK = 2**22
# A fence or a comment above JSON still counts as JSON, so that JSON's error is shown.
_JSON = re.compile(r'(\s*(```|//|#)[^\n]*\n)*+\s*(\{\s*["}]|\[\s*([{\]]|\[\s*[-0-9"tfn\[\]{]))')
_ARRAYS = re.compile(r"\s*\[[^\n]*\]\s*\n\s*\[[^\n]*\]\s*(\n|$)")
_ABOVE_A_HEADER = re.compile(r"\s*\{[^\n]*\}\s*\n\s*[^\s{}\[\],`/]")
_RECORDS = re.compile(r'\s*(\[\s*\{|\{"[^\n]*\}\s*\n\s*\{)')
_WRAPPERS = ("result", "results", "data", "response")


def starts(source: str, text: str) -> bool:
    """Whether a text begins as JSON, and not as a CSV with JSON in a line or a column."""
    if re.search(r"(?i)\.[ct]sv(\.\w+)?$", source):
        return _RECORDS.match(text) is not None
    return bool(_ARRAYS.match(text) or (_JSON.match(text) and not _ABOVE_A_HEADER.match(text)))


def read(source: str, text: TextIO, size: int, options: ReadOptions) -> Table:
    """Reads a text of `size` bytes."""
    return dataclasses.replace(_table(source, text, size, options), is_json=True)


def _table(source: str, text: TextIO, size: int, options: ReadOptions) -> Table:
    opening = _opening_of_each_line(text)
    if opening == "{":
        blocks = (_block(source, rows) for rows in _lines(source, text))
        return typed.joined(source, blocks, options)
    if opening == "[":
        return sheets.of_rows(source, itertools.chain.from_iterable(_lines(source, text)), options)
    if size > MAX_DOCUMENT_BYTES:
        raise UsageError(
            f"{source}: is over {MAX_DOCUMENT_BYTES // 2**20} MiB, the limit for one JSON "
            "document. Save it as JSON Lines, CSV or Parquet."
        )
    document = _parsed(source, text.read(), 1)
    rows = _records_in(source, document, options.expected)
    if rows is None:
        by_column = _block(source, _rows_of_columns(source, document))
        return typed.joined(source, [by_column.replace_schema_metadata()], options)
    if rows and all(isinstance(row, list) for row in rows):
        return sheets.of_rows(source, rows, options)
    return typed.joined(source, [_block(source, rows)], options)


def _opening_of_each_line(text: TextIO) -> str | None:
    """For JSON Lines, "{" or "[": the first line is a whole object or array, and more follow."""
    lines = filter(str.strip, iter(lambda: text.readline(_CHARACTERS_A_BLOCK), ""))
    first = next(lines, "").strip()
    has_more = next(lines, None) is not None
    text.seek(0)
    try:
        return first[0] if has_more and isinstance(json.loads(first), dict | list) else None
    except (ValueError, RecursionError):
        return None


def _lines(source: str, text: TextIO) -> Iterator[list[Any]]:
    """Yields the values of some lines at a time."""
    done = 0
    while lines := text.readlines(_CHARACTERS_A_BLOCK):
        numbered = enumerate(lines, done + 1)
        yield [_parsed(source, line, number) for number, line in numbered if line.strip()]
        done += len(lines)


def _parsed(source: str, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + min(error.lineno, text.rstrip().count("\n") + 1) - 1
        raise UsageError(f"{source}, line {line}: is no valid JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{source}: is no JSON that can be read: {error}.") from error


def _records_in(source: str, document: Any, expected: Sequence[str]) -> list[Any] | None:
    """Finds the rows, which may be under an API's one key. None if the layout is by column."""
    if isinstance(document, list):
        return document
    if _is_split(document):
        return None
    values = list(document.values())
    are_columns = bool(values) and all(isinstance(value, list) for value in values)
    lists = dict(_lists_of_records(document))
    if are_columns and len(lists) < len(values) and len(set(map(len, values))) == 1:
        lists = {}  # One of the columns holds objects.
    if len(lists) > 1:
        raise UsageError(f"{source}: holds several tables: {listing([*lists])}. Give each a file.")
    if lists:
        return next(iter(lists.values()))
    if are_columns:
        return None
    if not values or not all(isinstance(value, dict) for value in values):
        return [document]
    if any(
        name.startswith(f"{key}.") for key in itertools.islice(document, 1) for name in expected
    ):
        return [document]  # One record, all of whose values are objects.
    return values if _has_rows_outside(document, expected) else None


def _is_split(document: Mapping[str, Any]) -> bool:
    return isinstance(document.get("columns"), list) and isinstance(document.get("data"), list)


def _rows_of_columns(source: str, document: Mapping[str, Any]) -> list[Any]:
    """Reads pandas' layouts "split" and "columns", and a list for each column."""
    if _is_split(document):
        names = unique_names(source, list(map(str, document["columns"])))
        if any(not isinstance(row, list) or len(row) != len(names) for row in document["data"]):
            raise UsageError(f'{source}: expected {len(names)} values in each row of "data".')
        return [dict(zip(names, row, strict=True)) for row in document["data"]]
    values = list(document.values())
    if isinstance(values[0], list):
        if len({len(value) for value in values}) > 1:
            lengths = listing([f"{key} {len(value):,}" for key, value in document.items()])
            raise UsageError(f"{source}: expected columns of one length, got {lengths}.")
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    labels = dict.fromkeys(label for column in values for label in column)
    return [{name: column.get(label) for name, column in document.items()} for label in labels]


def _lists_of_records(document: Mapping[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    for key, value in document.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            yield key, value
        elif key in _WRAPPERS and isinstance(value, dict):
            yield from _lists_of_records(value)


def _has_rows_outside(document: Mapping[str, Any], expected: Sequence[str]) -> bool:
    """Tells {row: {column: value}} from {column: {row: value}}, by which keys are names."""

    def like_columns(keys: Iterable[str]) -> tuple[int, bool]:
        keys = set(keys)
        return len(keys.intersection(expected)), not all(key.isdecimal() for key in keys)

    return like_columns(next(iter(document.values()))) > like_columns(document)


def _block(source: str, rows: Sequence[Any]) -> pa.Table:
    if not all(isinstance(row, dict) for row in rows):
        raise UsageError(f'{source}: expected an object for each row, as in {{"size": 90}}.')
    check_width(source, len({key for row in rows for key in row}))
    columns = dict(flattened(pd.DataFrame(rows, dtype=object)))
    return typed.block_of(columns).replace_schema_metadata(typed.RECORDS)


def flattened(frame: pd.DataFrame) -> Iterator[tuple[Any, pd.Series]]:
    """Yields a frame's columns. A column of objects gives columns named like `address.town`."""
    for key, column in frame.items():
        present = column.dropna() if column.dtype == object else ()
        if not len(present) or not all(isinstance(value, dict) for value in present):
            yield key, column
            continue
        records = [value if isinstance(value, dict) else {} for value in column]
        inner = pd.DataFrame(records, frame.index, dtype=object)
        yield from flattened(inner.add_prefix(f"{key}."))
