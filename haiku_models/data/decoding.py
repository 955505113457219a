"""From a file's bytes to its text: compression and encoding, both told from the content."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from haiku_models import findings, stores
from haiku_models.errors import UsageError, nearest

logger = findings.logger(__name__)

NOT_TEXT = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x93NUMPY": "a .npy array",
    b"\x89HDF": "an HDF5 file",
    b"ARROW1": "an Arrow or Feather file",
    b"FEA1\0": "a Feather file of version 1",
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
_MARKS = {
    codecs.BOM_UTF8: "utf_8_sig",
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf_32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf_16"),
}
# The first that decodes is taken. Statistical detectors favour prose, and misread short tables.
_ENCODINGS = ("utf_8", "cp1252", "utf_16_le", "utf_16_be")
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0e-\x1a]")
_DAMAGE = (gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError)


def unpacked(raw: io.BufferedReader) -> Any:
    """Returns a stream of the content, decompressed if it is gzip, bzip2 or xz."""
    start = raw.peek(16)
    opener = next((o for magic, o in _PACKED.items() if start.startswith(magic)), None)
    return opener(raw) if opener else raw


@contextlib.contextmanager
def explained(path: str) -> Iterator[None]:
    """Turns what can go wrong in reading `path` into a message."""
    try:
        yield
    except FileNotFoundError as error:
        if stores.is_url(path):
            raise UsageError(f"{path}: nothing is there, or it cannot be reached.") from error
        file = Path(path).expanduser()
        close = nearest(file.name, [other.name for other in file.parent.glob("*")])
        advice = f"Did you mean {file.parent / close}?" if close else f"Looked in {Path.cwd()}."
        raise UsageError(f"{path}: no such file. {advice}") from error
    except (*_DAMAGE, tarfile.TarError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path}: is damaged or cut short ({error}). Copy it again.") from error
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror or error}.") from error


def find_encoding(source: str, content: bytes, given: str | None, *, whole: bool) -> str | None:
    """Returns the encoding of `content`, a `whole` file or a sample; None if it is not text.

    A byte order mark outranks the `given` encoding, which may have been meant for another file.
    """
    marked = [encoding for mark, encoding in _MARKS.items() if content.startswith(mark)]
    readable = (e for e in (*marked, *_ENCODINGS) if _is_text(content, e, whole=whole))
    found = next(readable, None)
    if found in marked:
        return found
    if found == "cp1252" and not given:
        logger.warning(
            "%s is not UTF-8, so it is read as Windows-1252. "
            "If its text looks wrong, set data.encoding.",
            source,
        )
    return given or found


def _is_text(content: bytes, encoding: str, *, whole: bool) -> bool:
    """Whether `content` decodes, to text with few control codes."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(content, final=whole)
    except UnicodeError:
        return False
    # Most pairs of bytes are some character in UTF-16, so without a mark it needs a line break.
    if encoding.startswith("utf_16_") and not re.search("[\r\n]", text):
        return False
    start = text[:4096]
    return len(_CONTROL_CODE.findall(start)) <= max(len(start) // 20, 2)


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
