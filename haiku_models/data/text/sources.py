"""Which files a path stands for: itself, a folder's, or an archive's, each maybe compressed."""

import io
import os
import re
import tarfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from haiku_models import findings, stores
from haiku_models.data import cache, decoding, in_memory
from haiku_models.data.dataset import KEYS
from haiku_models.data.in_memory import InMemory
from haiku_models.data.splits import PART_NAMES
from haiku_models.errors import UsageError, listing

logger = findings.logger(__name__)

SAMPLE_BYTES = 2**22
_LITTER = re.compile(r"\.[^.].*|__MACOSX|Thumbs\.db|desktop\.ini|~\$.*|.*~", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|sources|citation)\b", re.IGNORECASE)


class Member(NamedTuple):
    """One file's unpacked bytes. Read it before asking for the next."""

    name: str
    stream: io.BufferedReader  # which can `peek` at SAMPLE_BYTES
    is_alone: bool  # whether the user named this file, and not its folder


def by_part(path: str, validation_path: str | None, test_path: str | None) -> dict[str, list[str]]:
    """Returns each part's paths. A folder may name them, as with x.train.txt and x.valid.txt."""
    named = _named_parts(stores.local(path)) if in_memory.is_folder(path) else {}
    parts = named or {"train": [path]}
    given = {"validation": validation_path, "test": test_path}
    parts |= {part: [given_path] for part, given_path in given.items() if given_path}
    return {part: parts[part] for part in KEYS if part in parts}


def fingerprints(digests: Mapping[str, str], spec: Any) -> dict[str, str]:
    """Returns each part's hash, by the config key that names it, or else by the part's name."""
    return {
        KEYS[part] if part == "train" or getattr(spec, f"{part}_path") else f"{part} data": digest
        for part, digest in digests.items()
    }


def files(paths: Sequence[str]) -> Iterator[Path]:
    """Yields the files on disk, a folder's in the order of their names, skipping hidden files."""
    for path in paths:
        if isinstance(path, InMemory):
            raise path.refusal("text")
        yield from _walk(stores.local(path), frozenset())


def members(paths: Sequence[str]) -> Iterator[Member]:
    """Yields what `files` hold. An archive reads as the folder that it unpacks to."""
    named = {stores.local(path) for path in paths if not isinstance(path, InMemory)}
    for file in files(paths):
        with decoding.explained(str(file)), file.open("rb") as raw:
            stream = _buffered(decoding.unpacked(raw))
            start = stream.peek(512)
            if start[257:262] == b"ustar":
                yield from _in_tar(file, stream)
            elif start.startswith(b"PK\x03\x04") and not _is_document(
                archive := zipfile.ZipFile(stream)
            ):
                yield from _in_zip(file, archive)
            else:
                yield Member(str(file), stream, file in named)


def _named_parts(folder: Path) -> dict[str, list[str]]:
    parts: dict[str, list[str]] = {}
    for entry in _entries(folder):
        words = {PART_NAMES.get(word) for word in re.findall("[a-z]+", entry.name.lower())}
        found = [part for part in words if part]
        if len(found) == 1:
            parts.setdefault(found[0], []).append(str(entry))
        elif not _ABOUT_THE_DATA.match(entry.name):
            return {}
    if "train" not in parts or len(parts) < 2:
        return {}
    said = (f"{part} is {listing([Path(p).name for p in parts[part]])}" for part in parts)
    logger.info("%s: by their names, %s.", folder, "; ".join(said))
    return parts


def _walk(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    if not path.is_dir():
        if not above or path.is_file():
            yield path
    elif (real := path.resolve()) not in above:  # A link may lead back up.
        for entry in _entries(path):
            yield from _walk(entry, above | {real})


def _entries(folder: Path) -> list[Path]:
    with decoding.explained(str(folder)):
        found = [entry for entry in folder.iterdir() if not _LITTER.fullmatch(entry.name)]
    return sorted(found, key=lambda entry: os.fsencode(entry.name))


def _in_tar(file: Path, stream: io.BufferedReader) -> Iterator[Member]:
    with cache.scratch() as plain:  # A compressed stream could not be read in the names' order.
        while block := _read(file, stream):
            plain.write(block)
        plain.seek(0)
        with tarfile.open(fileobj=plain, mode="r:") as archive:
            for info in sorted(archive, key=lambda info: info.name.split("/")):
                if info.isfile() and _is_wanted(info.name):
                    yield _inside(file, info.name, archive.extractfile(info))


def _read(file: Path, stream: io.BufferedReader) -> bytes:
    """Blames the archive for a read error, which `cache.scratch` would take for a full disk."""
    with decoding.explained(str(file)):
        return stream.read(SAMPLE_BYTES)


def _in_zip(file: Path, archive: zipfile.ZipFile) -> Iterator[Member]:
    for info in sorted(archive.infolist(), key=lambda info: info.filename.split("/")):
        if not info.is_dir() and _is_wanted(info.filename):
            try:
                opened = archive.open(info)
            except RuntimeError as error:  # Encrypted, or packed in a way that Python lacks.
                raise UsageError(f"{file}: cannot be unpacked ({error}). Unpack it.") from error
            yield _inside(file, info.filename, opened)


def _inside(file: Path, name: str, opened: Any) -> Member:
    return Member(f"{file}/{name}", _buffered(decoding.unpacked(_buffered(opened))), False)


def _is_document(archive: zipfile.ZipFile) -> bool:
    """Word's and other office files are zip archives too."""
    return bool({"[Content_Types].xml", "mimetype"} & set(archive.namelist()))


def _is_wanted(name: str) -> bool:
    return not any(map(_LITTER.fullmatch, PurePosixPath(name).parts))


def _buffered(stream: Any) -> io.BufferedReader:
    return io.BufferedReader(stream, SAMPLE_BYTES)
