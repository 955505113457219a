"""Arrays that were slow to make from a user's files, kept on disk by a hash of what they came from.

The cache only saves time: an entry that is missing, damaged or cannot be written is made again.
"""

import contextlib
import functools
import hashlib
import logging
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

logger = logging.getLogger(__name__)

VARIABLE = "HAIKU_MODELS_CACHE"
Arrays = Mapping[str, np.ndarray]


def folder() -> Path:
    """Where the entries are. It is safe to delete."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get(VARIABLE) or Path(home, "haiku-models")).expanduser()


def get(kind: str, key: str) -> Arrays | None:
    """Returns what was `put` under this `key`, which must cover all that it depends on."""
    with (
        contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
        _file(kind, key).open("rb") as opened,
    ):
        return dict(np.load(opened, allow_pickle=False))  # A zip file checks its content's CRC.
    return None


def put(kind: str, key: str, arrays: Arrays) -> None:
    """Stores an entry whole, or not at all."""
    file = _file(kind, key)
    partial = file.with_name(f".{os.getpid()}-{file.name}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(partial, allow_pickle=False, **arrays)
        partial.replace(file)
    except OSError as error:
        _warn_once(file.parent, error.strerror)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _file(kind: str, key: str) -> Path:
    return folder() / f"{kind}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"


@functools.cache
def _warn_once(place: Path, cause: str | None) -> None:
    logger.warning("Cannot cache in %s: %s. Set %s to another folder.", place, cause, VARIABLE)
