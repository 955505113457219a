"""A file's text, the same however it was saved, a block or a line at a time."""

import io
import re
import unicodedata
from collections.abc import Iterator, Sequence

from haiku_models import findings
from haiku_models.data import decoding
from haiku_models.data.in_memory import InMemory
from haiku_models.data.text import sources
from haiku_models.data.text.sources import Member
from haiku_models.errors import UsageError

logger = findings.logger(__name__)

MAX_LINE_CHARACTERS = 2**22
_BLOCK_CHARACTERS = 2**18
_NOT_TEXT = decoding.NOT_TEXT | {
    b"\xd0\xcf\x11\xe0": "a Word or Excel file",
    b"PK\x03\x04": "an office document, or an archive inside another",
    b"PAR1": "a Parquet file",
    b"{\\rtf": "an RTF document",
}
_LAST_WORD = re.compile(r"\S*\s*")  # on reversed text


def normalised(text: str) -> str:
    """Composes accents (NFC), and drops byte order marks and differences between line ends."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").replace("\x1a", "")
    return unicodedata.normalize("NFC", text)


def documents(paths: Sequence[str], encoding: str | None) -> Iterator[tuple[str, Iterator[str]]]:
    """Yields each text file's name and blocks. Other files in a folder get a warning."""
    for path in paths:
        if isinstance(path, InMemory) and isinstance(path.value, str):
            yield path, iter([normalised(path.value)])
            continue
        for member in sources.members([path]):
            if found := _encoding(member, encoding):
                yield member.name, _blocks(member, found)


def lines(name: str, blocks: Iterator[str]) -> Iterator[str]:
    """Yields the lines of a document, without their ends."""
    rest, number = "", 1
    for block in blocks:
        *whole, rest = (rest + block).split("\n")
        if max(len(rest), len(whole[0]) if whole else 0) > MAX_LINE_CHARACTERS:
            raise UsageError(
                f"{name}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} "
                "characters. Expected one example a line."
            )
        number += len(whole)
        yield from whole


def _encoding(member: Member, given: str | None) -> str | None:
    with decoding.explained(member.name):
        start = member.stream.peek(sources.SAMPLE_BYTES)
    what = next((what for magic, what in _NOT_TEXT.items() if start.startswith(magic)), None)
    whole = len(start) < sources.SAMPLE_BYTES
    if not what and (found := decoding.find_encoding(member.name, start, given, whole=whole)):
        return found
    if member.is_alone:
        raise UsageError(f"{member.name}: is {what or 'binary data'}. Save it as plain text.")
    logger.warning("Leaving out %s, which is %s.", member.name, what or "binary data")
    return None


def _blocks(member: Member, encoding: str) -> Iterator[str]:
    """Cuts before a space, so that no word is split. The last block ends with a line break."""
    with decoding.explained(member.name), decoding.decoded_as(member.name, encoding):
        stream, rest = io.TextIOWrapper(member.stream, encoding), ""
        try:
            while more := stream.read(_BLOCK_CHARACTERS):
                rest = normalised(rest + more)
                while len(rest) > _BLOCK_CHARACTERS:
                    last = _LAST_WORD.match(rest[_BLOCK_CHARACTERS - 1 :: -1])
                    cut = _BLOCK_CHARACTERS - (last.end() if last else 0) or _BLOCK_CHARACTERS
                    yield rest[:cut]
                    rest = rest[cut:]
        finally:
            if not stream.closed:
                stream.detach()  # `sources.members` closes the file.
        if rest:
            yield rest if rest.endswith("\n") else rest + "\n"
