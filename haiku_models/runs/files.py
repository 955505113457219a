"""Writing files atomically, and as JSON that any parser reads."""

import contextlib
import enum
import json
import math
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np

from haiku_models import stores
from haiku_models.errors import UsageError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Opens a text file that takes the place of `path` only once it is complete."""
    with _replacing(path, "w", encoding="utf-8", newline="") as file:
        yield file


@contextlib.contextmanager
def replacing_bytes(path: Path) -> Iterator[BinaryIO]:
    """As `replacing`, for a binary file."""
    with _replacing(path, "wb") as file:
        yield file


def output_path(flag: str, path: str, suffix: str) -> Path:
    """Refuses, before any work, a place that cannot be written or is for another kind of file."""
    stores.require_local(flag, path)
    file = Path(path).expanduser()
    if file.is_dir() and file.suffix.lower() == suffix:
        raise UsageError(f"{flag}: {path} is a folder. Name another file, or remove that folder.")
    if file.suffix.lower() != suffix:
        raise UsageError(f"{flag}: expected a file name that ends in {suffix}, got {path!r}.")
    if not file.parent.is_dir():
        raise UsageError(f"{flag}: there is no folder {file.parent}. Make it first.")
    if not os.access(file.parent, os.W_OK):
        raise UsageError(f"{flag}: the folder {file.parent} cannot be written to. Choose another.")
    return file


@contextlib.contextmanager
def _replacing(path: Path, mode: str, **options: Any) -> Iterator[Any]:
    partial = path.with_name(f".{path.name}.partial-{os.getpid()}")
    try:
        with partial.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Writes the `plain` form of `value`."""
    with replacing(path) as file:
        file.write(json.dumps(plain(value), indent=2) + "\n")


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes an .npz file."""
    with replacing_bytes(path) as file:
        np.savez(file, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Reads one of a run's .npz files."""
    try:
        with path.open("rb") as file:
            return dict(np.load(file, allow_pickle=False))
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path}: is missing or damaged ({error}). Restore it.") from error


def read_json(path: Path) -> Any:
    """Reads one of a run's JSON files."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: is missing or damaged ({error}). Restore it.") from error


def plain(value: Any) -> Any:
    """Returns `value` in JSON's own types. NaN and infinity, which JSON lacks, become null."""
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "to_dict"):
        return plain(value.to_dict())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=str)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if hasattr(value, "__array__") and not isinstance(value, type):
        return plain(np.asarray(value).tolist())
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))  # An address differs in every process.
