"""Opening a table by its path. The format is told from the content, not from the name."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from haiku_models.data.tables import builtin, delimited, typed_formats
from haiku_models.data.tables.table import ReadOptions, Table, check_size
from haiku_models.errors import UsageError, nearest

_BLOCK_BYTES = 2**24
_PACKED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x93NUMPY": "a .npy array",
    b"\x89HDF": "an HDF5 file",
    b"ARROW1": "an Arrow or Feather file",
    b"SQLite format": "an SQLite database",
    b"%PDF": "a PDF file",
    b"\x28\xb5\x2f\xfd": "packed with Zstandard",
    **{bytes([0x80, protocol]): "a pickle, which is never opened" for protocol in range(2, 6)},
    **dict.fromkeys((b'{"', b'[{"', b"[\n  {", b"{\n"), "JSON"),
    **dict.fromkeys((b"<!DOCTYPE", b"<!doctype", b"<html", b"<?xml"), "HTML or XML"),
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the data)",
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


def _unpacked_bytes(path: str) -> bytes:
    file = Path(path).expanduser()
    try:
        if file.is_dir():
            raise UsageError(f"{path}: is a folder. Give the path of one table file.")
        check_size(path, file.stat().st_size)
        with file.open("rb") as raw:
            start = raw.peek(16)
            opener = next((o for magic, o in _PACKED.items() if start.startswith(magic)), None)
            stream, content = opener(raw) if opener else raw, io.BytesIO()
            while block := stream.read(_BLOCK_BYTES):
                content.write(block)
                check_size(path, content.tell())
            return content.getvalue()
    except FileNotFoundError as error:
        beside = [other.name for other in file.parent.glob("*")]
        close = nearest(file.name, beside)
        advice = f"Did you mean {file.parent / close}?" if close else f"Looked in {Path.cwd()}."
        raise UsageError(f"{path}: no such file. {advice}") from error
    except (gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(f"{path}: is damaged or cut short ({error}). Copy it again.") from error
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror or error}.") from error


def _zip_members(path: str, content: bytes) -> list[str]:
    try:
        members = zipfile.ZipFile(io.BytesIO(content)).infolist()
    except zipfile.BadZipFile as error:
        raise UsageError(f"{path}: is damaged or cut short ({error}). Copy it again.") from error
    check_size(path, sum(member.file_size for member in members))
    return [member.filename for member in members]


def _unsupported(path: str, what: str) -> UsageError:
    return UsageError(
        f"{path}: is {what}. Expected CSV, TSV or whitespace-separated text (also gzipped), "
        "Parquet or .npz: save the table as one of those."
    )
