"""Opening a table by its path. The format is told from the content, not from the name."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from haiku_models.data import decoding
from haiku_models.data.tables import builtin, delimited, typed_formats
from haiku_models.data.tables.table import ReadOptions, Table, check_size
from haiku_models.errors import UsageError

_BLOCK_BYTES = 2**24
_MOST_BYTES_AT_ONCE = 2**22
_REFUSED = {
    **decoding.NOT_TEXT,
    **dict.fromkeys((b'{"', b'[{"', b"[\n  {", b"{\n"), "JSON"),
    **dict.fromkeys((b"<!DOCTYPE", b"<!doctype", b"<html", b"<?xml"), "HTML or XML"),
}


def read_table(path: str, options: ReadOptions | None = None) -> Table:
    """Reads a file or `builtin:NAME`."""
    if path.startswith(builtin.PREFIX):
        return builtin.read(path)
    content = _unpacked_bytes(path)
    if content.startswith(b"PAR1"):
        return typed_formats.read_parquet(path, content)
    if content.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        members = _zip_members(path, content)
        if all(name.endswith(".npy") for name in members):
            return typed_formats.read_npz(path, content)
        is_workbook = "[Content_Types].xml" in members or "mimetype" in members
        raise _unsupported(path, "a spreadsheet workbook" if is_workbook else "a zip archive")
    for magic, what in _REFUSED.items():
        if content.startswith(magic):
            raise _unsupported(path, what)
    return delimited.read(path, content, options or ReadOptions())


def read_in_parts(path: str, options: ReadOptions) -> Iterator[Table]:
    """As `read_table`, but a large text or Parquet file comes some rows at a time, at any size."""
    if (file := Path(path).expanduser()).is_file():
        with decoding.explained(path), file.open("rb") as raw:
            start = decoding.unpacked(raw).read(_MOST_BYTES_AT_ONCE)
            raw.seek(0)
            if start.startswith(b"PAR1") and raw.peek(4).startswith(b"PAR1"):
                yield from typed_formats.read_parquet_in_parts(path, raw)
                return
            is_text = not start.startswith((b"PAR1", b"PK", *_REFUSED))
            if is_text and len(start) == _MOST_BYTES_AT_ONCE:
                yield from delimited.read_in_parts(path, decoding.unpacked(raw), start, options)
                return
    yield read_table(path, options)


def _unpacked_bytes(path: str) -> bytes:
    file = Path(path).expanduser()
    with decoding.explained(path):
        if file.is_dir():
            raise UsageError(f"{path}: is a folder. Give the path of one table file.")
        check_size(path, file.stat().st_size)
        with file.open("rb") as raw:
            stream, content = decoding.unpacked(raw), io.BytesIO()
            while block := stream.read(_BLOCK_BYTES):
                content.write(block)
                check_size(path, content.tell())
            return content.getvalue()


def _zip_members(path: str, content: bytes) -> list[str]:
    with decoding.explained(path):
        members = zipfile.ZipFile(io.BytesIO(content)).infolist()
    check_size(path, sum(member.file_size for member in members))
    return [member.filename for member in members]


def _unsupported(path: str, what: str) -> UsageError:
    return UsageError(
        f"{path}: is {what}. Expected CSV, TSV or whitespace-separated text (also gzipped), "
        "Parquet or .npz: save the table as one of those."
    )
