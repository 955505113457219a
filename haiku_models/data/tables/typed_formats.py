"""Reading Parquet and .npz, whose columns have types, into a `Table`."""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from haiku_models.data.tables.table import Table, check_size, check_width, unique_names
from haiku_models.errors import UsageError, listing

_CELLS_A_PART = 500_000


def read_parquet(source: str, content: bytes) -> Table:
    """Reads a Parquet file's bytes."""
    with _parquet(source, io.BytesIO(content)) as file:
        check_size(source, 8 * file.metadata.num_rows * file.metadata.num_columns)
        return _from_parquet(source, file.read())


def read_parquet_in_parts(source: str, stream: BinaryIO) -> Iterator[Table]:
    """Reads an open Parquet file some rows at a time."""
    with _parquet(source, stream) as file:
        if not file.metadata.num_rows:
            raise UsageError(f"{source}: has no rows of data.")
        for batch in file.iter_batches(_CELLS_A_PART // max(file.metadata.num_columns, 1)):
            yield _from_parquet(source, pa.Table.from_batches([batch]))


@contextlib.contextmanager
def _parquet(source: str, stream: BinaryIO) -> Iterator[pq.ParquetFile]:
    try:
        file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
        check_width(source, file.metadata.num_columns)
        yield file
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{source}: is a damaged Parquet file ({error}).") from error


def _from_parquet(source: str, arrow: pa.Table) -> Table:
    names = unique_names(source, arrow.column_names)
    columns = {
        name: _from_arrow(column)
        for name, column in zip(names, arrow.columns, strict=True)
        if not name.startswith("__index_level_")  # pandas' row labels
    }
    return from_columns(source, columns)


def read_npz(source: str, content: bytes) -> Table:
    """Reads a .npz file's bytes: an array [N] is a column, and [N, D] is NAME_0 to NAME_(D-1)."""
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        advice = (
            "It holds Python objects, which are never unpickled: save text with dtype=str."
            if "allow_pickle" in str(error)
            else f"It is damaged ({error})."
        )
        raise UsageError(f"{source}: cannot be read. {advice}") from error
    if len({a.shape[:1] for a in arrays.values()}) != 1 or any(
        array.ndim not in (1, 2) for array in arrays.values()
    ):
        shapes = listing([f"{name} {list(array.shape)}" for name, array in arrays.items()])
        raise UsageError(
            f"{source}: expected arrays of shape [rows] or [rows, columns], all with the same "
            f"rows; got {shapes or 'no arrays'}. Save other parts as files of their own."
        )
    check_width(source, sum(int(np.prod(array.shape[1:])) for array in arrays.values()))
    columns: list[tuple[str, np.ndarray]] = []
    for name, array in arrays.items():
        if array.dtype.names and array.ndim == 1:
            columns += [(field, array[field]) for field in array.dtype.names]
        elif array.shape[1:] in ((), (1,)):
            columns.append((name, array.reshape(-1)))
        else:
            columns += [(f"{name}_{index}", column) for index, column in enumerate(array.T)]
    names = unique_names(source, [name for name, _ in columns])
    series = [_from_numpy(source, name, column) for name, column in columns]
    return from_columns(source, dict(zip(names, series, strict=True)))


def from_columns(source: str, columns: Mapping[str, pd.Series]) -> Table:
    """Makes a table of typed columns. What is neither a number nor a time becomes text."""
    frame = pd.DataFrame({name: _plain(column) for name, column in columns.items()})
    if frame.empty:
        raise UsageError(f"{source}: has no rows of data.")
    return Table(source, frame.reset_index(drop=True))


def _from_arrow(column: pa.ChunkedArray) -> pd.Series:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if "binary" in str(column.type) and not pa.types.is_nested(column.type):
        texts = [(cell or b"").decode(errors="backslashreplace") for cell in column.to_pylist()]
        return pd.Series(texts, dtype="str")
    if isinstance(column.type, pa.BaseExtensionType) or pa.types.is_nested(column.type):
        return pd.Series(["" if cell is None else str(cell) for cell in column.to_pylist()])
    if pa.types.is_integer(column.type) and column.null_count:
        column = column.cast(pa.string())  # As floats, long ids would lose their last digits.
    return column.to_pandas(date_as_object=False)


def _from_numpy(source: str, name: str, array: np.ndarray) -> pd.Series:
    if array.dtype.kind in "cV" or array.ndim != 1:
        raise UsageError(
            f"{source}: expected real numbers, text or dates in {name!r}, got {array.dtype}."
        )
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "replace")
    return pd.Series(array.astype(array.dtype.newbyteorder("=")))


def _plain(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        return column.dt.tz_convert(None)
    if column.dtype.kind == "m":
        return column.dt.total_seconds()
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iufM":
        return column
    return column.astype("str").fillna("")
