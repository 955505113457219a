"""Making a `Table` of columns that have types. What is neither a number nor a time becomes text."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from haiku_models.data.tables import cells
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.table import (
    Table,
    check_rows,
    check_size,
    check_width,
    unique_names,
)
from haiku_models.errors import UsageError

_MIXED = {b"mixed": b""}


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


def from_arrow(source: str, arrow: pa.Table) -> Table:
    """Makes a table of Arrow's columns, without pandas' row labels."""
    names = unique_names(source, arrow.column_names)
    named = zip(names, arrow.columns, strict=True)
    columns = {name: column for name, column in named if not name.startswith("__index_level_")}
    table = from_columns(source, {name: _to_pandas(column) for name, column in columns.items()})
    table.strings.update(name for name, column in columns.items() if _is_string(column.type))
    return table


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
    table = from_arrow(source, pa.concat_tables(same, promote_options="permissive"))
    table.mixed.update(map(cells.clean_text, marked.union(mixed)))
    table.strings.difference_update(table.mixed)
    return table


def _can_mix(types: set[pa.DataType]) -> bool:
    try:
        pa.unify_schemas([pa.schema([("", kind)]) for kind in types], promote_options="permissive")
    except pa.ArrowException:
        return False
    return True


def _with_text(block: pa.Table, names: Sequence[str]) -> pa.Table:
    for name in set(names).intersection(block.column_names):
        text = _to_pandas(block[name]).astype("str").fillna("")
        block = block.set_column(block.column_names.index(name), name, pa.array(text))
    return block


def _unpacked_bytes(column: pa.ChunkedArray) -> int:
    """A dictionary keeps a long text once, however many rows have it."""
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
    return column if is_number or column.dtype.kind == "M" else column.astype("str").fillna("")
