"""Arrays that were slow to make from a user's files, kept on disk by a hash of what they came from.

The cache only saves time: an entry that is missing, damaged or cannot be written is made again.
"""

import contextlib
import hashlib
import logging
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

logger = logging.getLogger(__name__)

VARIABLE = "HAIKU_MODELS_CACHE"
Arrays = Mapping[str, np.ndarray]


def folder() -> Path:
    """Where the entries are. It is safe to delete."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get(VARIABLE) or Path(home, "haiku-models")).expanduser()


def arrays(kind: str, key: str, make: Callable[[], Arrays]) -> Arrays:
    """Returns what `make` returned for this `key`, which must cover all that it depends on."""
    file = folder() / f"{kind}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"
    with (
        contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
        file.open("rb") as opened,
    ):
        return dict(np.load(opened, allow_pickle=False))  # A zip file checks its content's CRC.
    made = make()
    partial = file.with_name(f".{os.getpid()}-{file.name}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(partial, allow_pickle=False, **made)
        partial.replace(file)
    except OSError as error:
        logger.warning("Cannot cache in %s: %s. Set %s.", file.parent, error.strerror, VARIABLE)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return made
