"""Making a `Table` of columns that have types. What is neither a number nor a time becomes text."""

import collections
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from haiku_models.data.tables import cells
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.table import Table, check_rows, check_size, check_width, unique_names
from haiku_models.errors import UsageError

RECORDS = {b"records": b""}
"""The metadata of a block whose rows each named their cells."""
INT96 = {b"int96": b""}
"""The metadata of a field of Parquet's old times, read as microseconds."""
PACKED = {b"packed": b""}
"""The metadata of a field of plain texts, which is a dictionary only to save memory."""
_MIXED = {b"mixed": b""}
_PLAIN_LAYOUTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def block_of(columns: Mapping[str, Sequence[Any]]) -> pa.Table:
    """Makes a block of Python's values. A column of several types becomes text, and is marked."""
    fields, arrays = [], []
    for name, values in columns.items():
        try:
            array, marks = pa.array(values, from_pandas=True), None
        except (pa.ArrowException, OverflowError):
            texts = pd.Series(values, dtype=object).map(str, na_action="ignore")
            array, marks = pa.array(texts, pa.string()), _MIXED
        fields.append(pa.field(name, array.type, metadata=marks))
        arrays.append(array)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def from_columns(source: str, columns: Mapping[str, pd.Series]) -> Table:
    """Makes a table of pandas' columns."""
    frame = pd.DataFrame({name: _plain(column) for name, column in columns.items()}, copy=False)
    if frame.empty:
        raise UsageError(f"{source}: has no rows of data.")
    return Table(source, frame.reset_index(drop=True))


def _from_arrow(source: str, arrow: pa.Table) -> Table:
    """Makes a table of Arrow's columns, without pandas' row labels."""
    columns, shown, nested, categories = {}, {}, {}, set()
    names = unique_names(source, arrow.column_names)
    for name, field, column in zip(names, arrow.schema, arrow.columns, strict=True):
        if is_row_label(name):
            continue
        columns[name] = _in_nanoseconds(column) if field.metadata == INT96 else column
        if pa.types.is_dictionary(field.type) and field.metadata != PACKED:
            categories.add(name)
        if frequency := _period_frequency(field):
            shown[name] = _period_texts(column, frequency)
        if pa.types.is_struct(field.type):
            inner = {key: values for key, values in _fields(name, column) if key not in names}
            nested[name] = list(inner)
            columns |= inner
    check_width(source, len(columns))
    table = from_columns(source, {name: _to_pandas(column) for name, column in columns.items()})
    table.strings.update(name for name, column in columns.items() if _is_string(column.type))
    table.categories.update(categories)
    are_records = arrow.schema.metadata == RECORDS
    return dataclasses.replace(table, are_records=are_records, shown=shown, nested=nested)


def is_row_label(name: str) -> bool:
    """Whether a column of Arrow's is the nameless index of a pandas DataFrame."""
    return name.startswith("__index_level_")


def with_plain_layout(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replaces string views and unsigned indices, which Polars writes and pyarrow cannot decode."""
    kind = column.type
    if not pa.types.is_dictionary(kind):
        return column.cast(_PLAIN_LAYOUTS[kind]) if kind in list(_PLAIN_LAYOUTS) else column
    values = _PLAIN_LAYOUTS.get(kind.value_type, kind.value_type)
    chunks = [
        pa.DictionaryArray.from_arrays(
            chunk.indices.cast(pa.int32()), chunk.dictionary.cast(values)
        )
        for chunk in column.chunks
    ]
    return pa.chunked_array(chunks, pa.dictionary(pa.int32(), values))


def joined(source: str, blocks: Iterable[pa.Table], options: ReadOptions) -> Table:
    """Makes one table of blocks of rows, and refuses it as soon as it exceeds a limit.

    A block may lack columns. Where blocks have types that do not mix, the column becomes text.
    """
    kept: list[pa.Table] = []
    types = collections.defaultdict(set)
    marked = set()
    rows = size = 0
    for block in blocks:
        unique_names(source, block.column_names)
        block = _with_plain_layouts(block)
        for field in block.schema:
            types[field.name].add(field.type)
            if field.metadata == _MIXED:
                marked.add(field.name)
        rows += len(block)
        size += sum(map(_unpacked_bytes, block.columns))
        check_width(source, len(types))
        check_rows(source, rows, options)
        check_size(source, max(size, 8 * rows * len(types)))
        kept.append(block)
    if not rows:
        raise UsageError(f"{source}: has no rows of data.")
    mixed = [name for name, kinds in types.items() if not _can_mix(kinds)]
    same = [_with_text(block, mixed) for block in kept]
    table = _from_arrow(source, pa.concat_tables(same, promote_options="permissive"))
    table.mixed.update(map(cells.clean_text, marked.union(mixed)))
    table.strings.difference_update(table.mixed)
    return table


def _with_plain_layouts(block: pa.Table) -> pa.Table:
    for index, field in enumerate(block.schema):
        if pa.types.is_dictionary(field.type) or field.type in list(_PLAIN_LAYOUTS):
            column = with_plain_layout(block.column(index))
            block = block.set_column(index, field.with_type(column.type), column)
    return block


def _in_nanoseconds(times: pa.ChunkedArray) -> pa.ChunkedArray:
    """As pandas reads INT96, if all times fit. A frame and its file must have one fingerprint."""
    try:
        return times.cast(pa.timestamp("ns", times.type.tz))
    except pa.ArrowInvalid:
        return times


def _period_frequency(field: pa.Field) -> str | None:
    """pandas saves periods as counts. Their type is an extension only once pandas has named it."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return field.type.freq
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") != b"pandas.period":
        return None
    return json.loads(metadata[b"ARROW:extension:metadata"])["freq"]


def _period_texts(column: pa.ChunkedArray, frequency: str) -> pd.Series:
    counts = column.cast(pa.int64()).fill_null(pd.NaT.value).to_numpy()
    return cells.as_text(pd.Series(pd.PeriodIndex.from_ordinals(counts, freq=frequency)))


def _fields(name: str, column: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    if not pa.types.is_struct(column.type):
        yield name, with_plain_layout(column)
        return
    for field, inner in zip(column.type, column.flatten(), strict=True):
        yield from _fields(f"{name}.{cells.clean_text(field.name)}", inner)


def _can_mix(types: set[pa.DataType]) -> bool:
    try:
        pa.unify_schemas([pa.schema([("", kind)]) for kind in types], promote_options="permissive")
    except pa.ArrowException:
        return False
    return True


def _with_text(block: pa.Table, names: Sequence[str]) -> pa.Table:
    for name in set(names).intersection(block.column_names):
        text = cells.as_text(_to_pandas(block[name]))
        block = block.set_column(block.column_names.index(name), name, pa.array(text))
    return block


def _unpacked_bytes(column: pa.ChunkedArray) -> int:
    """A dictionary keeps a long text once, however many rows have it."""
    if pa.types.is_nested(column.type):  # pyarrow 18 has no `nbytes` for string views inside.
        return column.get_total_buffer_size()
    if not pa.types.is_dictionary(column.type) or not _is_string(column.type):
        return column.nbytes
    lengths = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
    return sum(pc.sum(chunk_lengths).as_py() or 0 for chunk_lengths in lengths)


def _is_string(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _to_pandas(column: pa.ChunkedArray) -> pd.Series:
    if pa.types.is_dictionary(column.type):
        chunks = [chunk.dictionary_decode() for chunk in column.chunks]
        column = pa.chunked_array(chunks, column.type.value_type)
    if column.type == pa.time64("ns"):
        column = column.cast(pa.time64("us"), safe=False)  # Python's times go no finer.
    if "binary" in str(column.type) and not pa.types.is_nested(column.type):
        texts = [(cell or b"").decode(errors="backslashreplace") for cell in column.to_pylist()]
        return pd.Series(texts, dtype="str")
    if isinstance(column.type, pa.BaseExtensionType) or pa.types.is_nested(column.type):
        return pd.Series(["" if cell is None else str(cell) for cell in column.to_pylist()])
    if pa.types.is_integer(column.type) and column.null_count:
        column = column.cast(pa.string())  # As floats, long ids would lose their last digits.
    return column.to_pandas(date_as_object=False)


def _plain(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "m":
        return column.dt.total_seconds()
    is_number = isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf"
    return column if is_number or column.dtype.kind == "M" else cells.as_text(column)
