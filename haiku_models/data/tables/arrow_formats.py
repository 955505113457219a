"""Reading Parquet, a folder of Parquet, and Feather (Arrow's own format), through pyarrow."""

import contextlib
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from haiku_models import findings
from haiku_models.data.tables import lakes, typed
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.table import Table, check_size, check_width
from haiku_models.errors import UsageError, listing

logger = findings.logger(__name__)

_PARQUET = b"PAR1"
_FEATHER = b"ARROW1"
MAGIC = (_PARQUET, _FEATHER, b"\xff\xff\xff\xff")  # The last begins an Arrow stream.
CELLS_A_PART = 500_000
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def read(source: str, stream: BinaryIO, options: ReadOptions, *, in_parts: bool) -> Iterator[Table]:
    """Yields an open file's whole table, or else some rows at a time."""
    is_parquet = stream.read(len(_PARQUET)) == _PARQUET
    stream.seek(0)
    blocks = (_parquet if is_parquet else _feather)(source, stream, in_parts)
    return _tables(source, blocks, options, in_parts)


def read_folder(
    source: str, folder: Path, options: ReadOptions, *, in_parts: bool
) -> Iterator[Table]:
    """As `read`, for the Parquet files at any depth. A folder named `KEY=VALUE` adds a column."""
    return _tables(source, _folder(source, folder, in_parts), options, in_parts)


def read_arrow(
    source: str, arrow: pa.Table, options: ReadOptions, *, in_parts: bool
) -> Iterator[Table]:
    """As `read`, for a table in memory."""
    rows = max(CELLS_A_PART // max(arrow.num_columns, 1), 1)
    blocks = (arrow.slice(start, rows) for start in range(0, len(arrow), rows))
    return _tables(source, blocks, options, in_parts)


def _tables(
    source: str, blocks: Iterator[pa.Table], options: ReadOptions, in_parts: bool
) -> Iterator[Table]:
    if not in_parts:
        yield typed.joined(source, blocks, options)
        return
    is_empty = True
    for block in filter(len, blocks):
        is_empty = False
        yield typed.joined(source, [block], options)
    if is_empty:
        raise UsageError(f"{source}: has no rows of data.")


def _parquet(source: str, stream: BinaryIO, in_parts: bool) -> Iterator[pa.Table]:
    with _explained(source, "Parquet"):
        file = pq.ParquetFile(stream)
        metadata = file.metadata
        check_width(source, metadata.num_columns)
        if not in_parts:
            check_size(source, _stated_bytes(metadata))
        # Texts stay dictionary-encoded until their full size has been checked.
        texts = [field.name for field in file.schema_arrow if "string" in str(field.type)[:12]]
        marks = dict.fromkeys(texts, typed.PACKED)
        marks |= {c.path: typed.INT96 for c in file.schema if c.physical_type == "INT96"}
        file = pq.ParquetFile(
            stream,
            read_dictionary=texts,
            pre_buffer=False,
            buffer_size=2**20,
            coerce_int96_timestamp_unit="us",  # In nanoseconds, 9999 would wrap around to 1816.
        )
        fields = (
            f.with_metadata(marks[f.name]) if f.name in marks else f for f in file.schema_arrow
        )
        schema = pa.schema(fields)
        for batch in file.iter_batches(CELLS_A_PART // max(metadata.num_columns, 1)):
            yield pa.Table.from_arrays(batch.columns, schema=schema)


def _stated_bytes(metadata: pq.FileMetaData) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    stated = sum(group.total_byte_size for group in groups)
    return max(stated, 8 * metadata.num_rows * metadata.num_columns)


def _feather(source: str, stream: BinaryIO, in_parts: bool) -> Iterator[pa.Table]:
    with _explained(source, "Feather"):
        is_file = stream.read(len(_FEATHER)) == _FEATHER
        stream.seek(0)
        reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
        check_width(source, len(reader.schema))
        if is_file and not in_parts:
            check_size(source, 8 * _count_rows(stream) * len(reader.schema))
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        for batch in batches:
            yield pa.Table.from_batches([batch])


def _count_rows(stream: BinaryIO) -> int:
    """Counts from the batches' headers, and unpacks nothing."""
    import pyarrow.dataset

    return pyarrow.dataset.IpcFileFormat().make_fragment(stream).count_rows()


def _folder(source: str, folder: Path, in_parts: bool) -> Iterator[pa.Table]:
    first: tuple[Path, set[str]] | None = None
    delta = lakes.delta_table(source, folder)
    files = delta.files if delta else _parquet_files(source, folder)
    if not in_parts:
        check_size(source, sum(map(_stated_bytes_of, files)))
    for file in sorted(files, key=_in_natural_order):
        with file.open("rb") as stream:
            for block in _parquet(str(file), stream, in_parts):
                for name, value in files[file].items():  # Text, to be typed as in a CSV.
                    block = _with_constant(block, name, pa.scalar(value or ""))
                for name in delta.columns if delta else ():  # Older files lack a later column.
                    block = _with_constant(block, name, pa.scalar(None))
                names = {name for name in block.column_names if not typed.is_row_label(name)}
                first = first or (file, names)
                if names != first[1]:
                    raise UsageError(
                        f"{source}: {file} and {first[0]} differ in the columns "
                        f"{listing(sorted(names ^ first[1]))}. Keep one table's files in a folder."
                    )
                yield block


def _stated_bytes_of(file: Path) -> int:
    with file.open("rb") as stream, _explained(str(file), "Parquet"):
        return _stated_bytes(pq.read_metadata(stream))


def _with_constant(block: pa.Table, name: str, value: pa.Scalar) -> pa.Table:
    if name in block.schema.names:
        return block
    return block.append_column(name, pa.repeat(value, len(block)))


def _in_natural_order(path: Path) -> str:
    """Sorts 2 before 10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), str(path))


def _partition(relative: Path) -> dict[str, str | None]:
    """The columns that a file's folders stand for, which Hive names `KEY=VALUE`."""
    pairs = (map(urllib.parse.unquote, p.split("=", 1)) for p in relative.parts[:-1] if "=" in p)
    return {key: None if value == _NO_VALUE else value for key, value in pairs}


def _parquet_files(source: str, folder: Path) -> dict[Path, Mapping[str, str | None]]:
    """Returns each file's `_partition`. Spark's and Dask's metadata files start with _."""
    found: list[Path] = []
    others: list[Path] = []
    for path in folder.rglob("*"):
        parts = path.relative_to(folder).parts
        if path.is_file() and not any(p.startswith((".", "_")) and "=" not in p for p in parts):
            with path.open("rb") as file:
                is_parquet = file.read(len(_PARQUET)) == _PARQUET
            (found if is_parquet or path.suffix == ".parquet" else others).append(path)
    names = listing(sorted(path.name for path in others))
    if not found:
        raise UsageError(
            f"{source}: is a folder with no Parquet file. Give the path of one table file"
            + (f", such as {names}." if others else ".")
        )
    if others:
        logger.warning("%s: leaving out what is not Parquet: %s.", source, names)
    return {path: _partition(path.relative_to(folder)) for path in found}


@contextlib.contextmanager
def _explained(source: str, kind: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, TypeError) as error:
        raise UsageError(f"{source}: is a damaged {kind} file ({error}).") from error
