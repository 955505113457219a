"""Arrays that were slow to make from a user's files, kept on disk under a hash of their source.

The cache only saves time: an entry that is missing, damaged or cannot be written is made again.
"""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from haiku_models import findings
from haiku_models.errors import RunError
from haiku_models.stores import CACHE_VARIABLE as VARIABLE
from haiku_models.stores import cache_folder as folder

logger = findings.logger(__name__)

_COUNT = "number of arrays"
Arrays = Mapping[str, np.ndarray]


def get(kind: str, key: str) -> Arrays | None:
    """Returns what was `put` under this `key`, which must cover everything the entry depends on."""
    # A damaged archive raises errors of many kinds.
    with contextlib.suppress(Exception), _file(kind, key).open("rb") as opened:
        arrays = dict(np.load(opened, allow_pickle=False))  # Zip has a CRC for each member,
        if arrays.pop(_COUNT) == len(arrays):  # but none for the list of members.
            return arrays
    return None


def put(kind: str, key: str, arrays: Arrays) -> None:
    """Stores an entry whole, or not at all."""
    file = _file(kind, key)
    partial = file.with_name(f".{os.getpid()}-{file.name}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(partial, **arrays, **{_COUNT: len(arrays)})  # type: ignore[arg-type]
        partial.replace(file)
    except OSError as error:
        _warn_once(file.parent, error.strerror)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def locked(kind: str, key: str) -> Iterator[None]:
    """Locks an entry, so that the first process makes it and the others read it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Without a lock, every process makes the entry.
            stack.enter_context(filelock.FileLock(_file(kind, key).with_suffix(".lock")))
        yield


def get_mapped(kind: str, key: str) -> tuple[np.ndarray, Any] | None:
    """Returns what `put_mapped` was given, once the array's file has matched its checksum."""
    if (entry := get(kind, key)) is not None:
        stored = json.loads(entry["json"].tobytes())
        with contextlib.suppress(OSError), _file(kind, key).with_suffix(".bin").open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == stored["sha256"]:
                return np.memmap(file, stored["dtype"], "r"), stored["facts"]
    return None


def put_mapped(kind: str, key: str, blocks: Iterable[np.ndarray], facts: Any) -> np.ndarray:
    """Stores an array too large for memory, with some JSON, and returns it mapped from the disk."""
    digest = hashlib.sha256()
    with scratch(named=True) as file:
        for block in blocks:
            file.write(block.data)
            digest.update(block.data)
        file.flush()
        with contextlib.suppress(OSError):
            Path(file.name).replace(_file(kind, key).with_suffix(".bin"))
        stored = {"sha256": digest.hexdigest(), "dtype": block.dtype.str, "facts": facts}
        put(kind, key, {"json": np.frombuffer(json.dumps(stored).encode(), np.uint8)})
        return np.memmap(file, block.dtype, "r")


@contextlib.contextmanager
def scratch(*, named: bool = False) -> Iterator[IO[bytes]]:
    """Opens a temporary file in the cache folder, or else in the system's temporary folder."""
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
    place = folder() if folder().is_dir() and os.access(folder(), os.W_OK) else None
    name = None
    try:
        handle, name = tempfile.mkstemp(".partial", ".", place)
        os.close(handle)
        with Path(name).open("w+b") as file:
            if not named:
                Path(name).unlink()  # Then a killed process leaves no file.
            yield file
    except OSError as error:
        raise RunError(
            f"{place or tempfile.gettempdir()}: cannot be written to: {error.strerror}. Make room "
            f"there, or set {VARIABLE} to another folder."
        ) from error
    finally:
        if name:
            Path(name).unlink(missing_ok=True)


def _file(kind: str, key: str) -> Path:
    return folder() / f"{kind}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"


@functools.cache
def _warn_once(place: Path, cause: str | None) -> None:
    logger.warning("Cannot cache in %s: %s. Set %s to another folder.", place, cause, VARIABLE)
