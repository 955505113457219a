"""From a file's bytes to its text: compression and encoding, both told from the content."""

import bz2
import codecs
import contextlib
import gzip
import io
import logging
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from haiku_models.errors import UsageError, nearest

logger = logging.getLogger(__name__)

NOT_TEXT = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x93NUMPY": "a .npy array",
    b"\x89HDF": "an HDF5 file",
    b"ARROW1": "an Arrow or Feather file",
    b"SQLite format": "an SQLite database",
    b"%PDF": "a PDF file",
    b"\x28\xb5\x2f\xfd": "packed with Zstandard",
    **{bytes([0x80, protocol]): "a pickle, which is never opened" for protocol in range(2, 6)},
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the data)",
}
"""What a file is, by its first bytes."""

_PACKED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_BYTE_ORDER_MARKS = (  # UTF-32's begins with UTF-16's, so it is tried first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_DAMAGE = (gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError)


def unpacked(raw: io.BufferedReader) -> Any:
    """Returns a stream of the content, through gzip, bzip2 or xz if it needs one."""
    start = raw.peek(16)
    opener = next((o for magic, o in _PACKED.items() if start.startswith(magic)), None)
    return opener(raw) if opener else raw


@contextlib.contextmanager
def explained(path: str) -> Iterator[None]:
    """Turns what can go wrong in reading `path` into a message."""
    try:
        yield
    except FileNotFoundError as error:
        file = Path(path).expanduser()
        close = nearest(file.name, [other.name for other in file.parent.glob("*")])
        advice = f"Did you mean {file.parent / close}?" if close else f"Looked in {Path.cwd()}."
        raise UsageError(f"{path}: no such file. {advice}") from error
    except (*_DAMAGE, tarfile.TarError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path}: is damaged or cut short ({error}). Copy it again.") from error
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror or error}.") from error


def find_encoding(source: str, content: bytes, given: str | None, *, whole: bool) -> str | None:
    """Returns the encoding of a file that is, or starts with, `content`; None if it is binary."""
    marked = next((name for mark, name in _BYTE_ORDER_MARKS if content.startswith(mark)), None)
    if marked or given:
        return marked or given
    start = content[:4096]
    if start.count(0) > len(start) // 4:  # UTF-16 with no mark: every other byte is zero.
        even, odd = start[::2].count(0), start[1::2].count(0)
        if min(even, odd) < max(even, odd) // 10:
            return "utf-16-be" if even > odd else "utf-16-le"
    if sum(byte < 9 or 13 < byte < 27 for byte in start) > max(len(start) // 20, 4):
        return None
    try:
        codecs.getincrementaldecoder("utf-8")().decode(content, final=whole)
    except UnicodeDecodeError:
        logger.warning(
            "%s is not UTF-8, so it is read as Windows-1252. "
            "If its text looks wrong, set data.encoding.",
            source,
        )
        return "cp1252"
    return "utf-8"


@contextlib.contextmanager
def decoded_as(source: str, encoding: str) -> Iterator[None]:
    """Turns a wrong encoding into a message."""
    try:
        "".encode(encoding)
    except LookupError as error:
        raise UsageError(f"data.encoding: {encoding!r} is not a known text encoding.") from error
    try:
        yield
    except UnicodeError as error:
        raise UsageError(
            f"{source}: cannot be read as {encoding}. Save it as UTF-8, or set data.encoding."
        ) from error
