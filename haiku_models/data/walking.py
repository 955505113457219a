"""Listing the files and folders below a user's folder, in the same order on every system."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from haiku_models.errors import UsageError

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without hidden files and the folders that systems add."""
    try:
        with os.scandir(folder) as found:
            shown = [e for e in found if e.name[0] != "." and e.name not in _SYSTEM_FOLDERS]
    except OSError as error:
        raise UsageError(f"{folder}: cannot be listed: {error.strerror}.") from error
    return sorted(shown, key=lambda entry: unicodedata.normalize("NFC", entry.name))


def subfolders(folder: Path) -> list[Path]:
    """The `entries` that are folders."""
    return [Path(entry) for entry in entries(folder) if entry.is_dir()]


def files_below(
    root: Path, is_wanted: Callable[[os.DirEntry[str]], bool], *, follow_links: bool
) -> Iterator[str]:
    """Yields the wanted files at any depth, relative to `root`. Cycles of links are cut."""

    def walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
        real = folder.resolve()
        if real in above:
            return
        for entry in entries(folder):
            if entry.is_dir(follow_symlinks=follow_links):
                yield from walk(Path(entry), f"{prefix}{entry.name}/", above | {real})
            elif is_wanted(entry):
                yield prefix + entry.name

    return walk(root, "", frozenset())


def display_name(name: str) -> str:
    """Escapes the bytes of a file's name that are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")
