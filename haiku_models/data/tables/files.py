"""Opening a table by its path. The format is told from the content, not from the name."""

import contextlib
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from haiku_models import stores
from haiku_models.data import decoding
from haiku_models.data.in_memory import InMemory
from haiku_models.data.tables import (
    arrow_formats,
    builtin,
    delimited,
    json_files,
    npz,
    sheets,
    weka,
)
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.table import Table, check_rows, check_size
from haiku_models.errors import UsageError, listing

_START_BYTES = 2**16
_BLOCK_BYTES = 2**20
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_REFUSED = {
    **decoding.NOT_TEXT,
    b"\xd0\xcf\x11\xe0": "an old (.xls) or encrypted Excel workbook",
    **dict.fromkeys((b"<!DOCTYPE", b"<!doctype", b"<html", b"<?xml"), "HTML or XML"),
}
_TABLE_NAME = re.compile(
    r"(?i).*\.(csv|tsv|tab|xlsx|jsonl?|ndjson|arff|parquet|feather|arrow|npz)(\.(gz|bz2|xz))?"
)
_NO_TABLE = re.compile(r"(?i)\..*|__MACOSX|~\$.*|thumbs\.db|(readme|licen[cs]e)(\.\w+)?")


def read_table(path: str, options: ReadOptions | None = None) -> Table:
    """Reads a file, a folder of Parquet files, `builtin:NAME`, or data in memory."""
    options = options or ReadOptions()
    (table,) = _read(path, options, in_parts=False)
    check_rows(path, len(table), options)  # Most formats check this while reading.
    return table


def read_in_parts(path: str, options: ReadOptions) -> Iterator[Table]:
    """As `read_table`, but text, Parquet and Feather come some rows at a time, at any size."""
    return _read(path, options, in_parts=True)


def is_table_name(name: str) -> bool:
    """Whether a file's name has a table's ending."""
    return _TABLE_NAME.fullmatch(name) is not None


def _read(path: str, options: ReadOptions, *, in_parts: bool) -> Iterator[Table]:
    if isinstance(path, InMemory):
        yield from _from_memory(path, options, in_parts=in_parts)
        return
    if path.startswith(builtin.PREFIX):
        yield builtin.read(path)
        return
    place = stores.local(path)
    with decoding.explained(path):
        if place.is_dir():
            yield from arrow_formats.read_folder(path, place, options, in_parts=in_parts)
            return
        if not in_parts:
            check_size(path, place.stat().st_size)
        with place.open("rb") as raw:
            stream = raw if raw.seekable() else io.BufferedReader(_in_buffer(path, raw))
            yield from _from_stream(path, stream, options, in_parts=in_parts)


def _from_memory(data: InMemory, options: ReadOptions, *, in_parts: bool) -> Iterator[Table]:
    if isinstance(data.value, pa.Table):
        yield from arrow_formats.read_arrow(data, data.value, options, in_parts=in_parts)
    elif isinstance(data.value, dict):
        yield npz.of_arrays(data, data.value)
    elif isinstance(data.value, str):
        stream = io.BytesIO(data.value.encode("utf-8-sig"))  # The mark outranks data.encoding.
        yield from _from_text(data, stream, options, in_parts=in_parts)
    else:
        raise data.refusal("a table with named columns")


def _from_stream(
    source: str, raw: Any, options: ReadOptions, *, in_parts: bool, in_archive: bool = False
) -> Iterator[Table]:
    stream = decoding.unpacked(raw)
    start = stream.read(_START_BYTES)
    stream.seek(0)
    if start.startswith((*arrow_formats.MAGIC, *_ZIP)):
        if in_archive or stream is not raw:  # These formats are read from their end.
            _scan(source, stream, is_limited=True)
            stream = _in_buffer(source, stream)
        if start.startswith(_ZIP):
            yield from _from_zip(source, stream, options, in_parts=in_parts, is_inner=in_archive)
        else:
            yield from arrow_formats.read(source, stream, options, in_parts=in_parts)
        return
    if start[257:262] == b"ustar":
        raise _unsupported(source, "a tar archive")
    for magic, what in _REFUSED.items():
        if start.startswith(magic):
            raise _unsupported(source, what)
    yield from _from_text(source, stream, options, in_parts=in_parts)


def _from_text(
    source: str, stream: Any, options: ReadOptions, *, in_parts: bool
) -> Iterator[Table]:
    size, sample = _scan(source, stream, is_limited=not in_parts)
    encoding = decoding.find_encoding(source, sample, options.encoding, whole=len(sample) == size)
    if encoding is None:
        raise UsageError(
            f"{source}: holds binary data, or text that is neither Unicode nor Windows-1252. Save "
            "it as CSV in UTF-8, or set data.encoding."
        )
    with decoding.decoded_as(source, encoding), io.TextIOWrapper(stream, encoding) as text:
        start = text.read(_START_BYTES)
        text.seek(0)
        if json_files.starts(source, start):
            check_size(source, size)
            yield json_files.read(source, text, size, options)
        elif weka.starts(start):
            check_size(source, size)
            yield weka.read(source, text, options)
        else:
            yield from delimited.read(source, text, options, in_parts=in_parts)


def _scan(source: str, stream: Any, *, is_limited: bool) -> tuple[int, bytes]:
    """Returns the unpacked size, and the first block that is not ASCII (else the first block)."""
    size, sample = 0, b""
    while block := stream.read(_BLOCK_BYTES):
        if not sample or (sample.isascii() and not block.isascii()):
            block += stream.read(_START_BYTES)  # The first such character may be cut off.
            sample = block
        size += len(block)
        if is_limited:
            check_size(source, size)
    stream.seek(0)
    return size, sample


def _in_buffer(source: str, stream: Any) -> Any:
    """Copies a pipe or a compressed stream into memory, where seeking is fast."""
    content = io.BytesIO()
    while block := stream.read(_BLOCK_BYTES):
        check_size(source, content.tell() + len(block))
        content.write(block)
    content.seek(0)
    return content


def _from_zip(
    source: str, stream: Any, options: ReadOptions, *, in_parts: bool, is_inner: bool
) -> Iterator[Table]:
    archive = zipfile.ZipFile(stream)
    names = archive.namelist()
    is_npz = all(name.endswith(".npy") for name in names)
    if is_npz or "[Content_Types].xml" in names:
        check_size(source, sum(member.file_size for member in archive.infolist()))
        yield npz.read(source, archive) if is_npz else sheets.read(source, stream, options)
        return
    if "mimetype" in names:
        raise _unsupported(source, "an OpenDocument file")
    if is_inner:
        raise _unsupported(source, "an archive inside another")
    member = archive.getinfo(_only_table(source, names))
    if not in_parts:
        check_size(source, member.file_size)
    with contextlib.ExitStack() as stack:
        try:
            opened = stack.enter_context(archive.open(member))
        except RuntimeError as error:  # It is encrypted, or packed in a way that Python lacks.
            raise UsageError(f"{source}: cannot be unpacked ({error}). Unpack it.") from error
        yield from _from_stream(source, opened, options, in_parts=in_parts, in_archive=True)


def _only_table(source: str, names: list[str]) -> str:
    files = [
        name
        for name in names
        if not name.endswith("/") and not any(map(_NO_TABLE.fullmatch, PurePosixPath(name).parts))
    ]
    named = [name for name in files if is_table_name(name) or name.endswith((".dat", ".data"))]
    tables = [name for name in named if not name.endswith(".json")]  # JSON may be metadata.
    tables = tables or [name for name in files if name.endswith((".json", ".txt"))] or files
    if len(tables) != 1:
        raise UsageError(
            f"{source}: expected a zip archive with one table, found {listing(tables) or 'none'}. "
            "Unpack it, and give the path of one."
        )
    return tables[0]


def _unsupported(path: str, what: str) -> UsageError:
    return UsageError(
        f"{path}: is {what}. Expected CSV, TSV or whitespace-separated text, .xlsx, JSON, JSON "
        "Lines, ARFF, Parquet, Feather or .npz: save the table as one of those."
    )
