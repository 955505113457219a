"""A user's path or URL, as a path on this machine."""

import os
import re
import time
from pathlib import Path
from urllib import parse

from haiku_models import findings
from haiku_models.errors import UsageError
from haiku_models.stores.buckets import Versions
from haiku_models.stores.retries import RefusedError
from haiku_models.stores.store import CACHE_VARIABLE, Store, cache_folder

__all__ = [
    "CACHE_VARIABLE",
    "Store",
    "Versions",
    "beside",
    "cache_folder",
    "is_url",
    "local",
    "parent",
    "require_local",
    "unwrapped",
]

logger = findings.logger(__name__)

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+)://")
_SLOW_SECONDS = 1.0
_FRESH_SECONDS = 60.0
_fresh_until: dict[str, float] = {}


def is_url(path: object) -> bool:
    """Whether a user's path has a scheme, as gs://bucket/run has."""
    return _URL.match(str(path)) is not None


def unwrapped(path: str | os.PathLike[str]) -> str:
    """Returns the path that a file:// URL stands for, and anything else as it is."""
    text = os.fspath(path)
    is_file = text.startswith(("file:///", "file://localhost/"))
    return parse.unquote(parse.urlsplit(text).path) if is_file else text


def require_local(what: str, path: object) -> None:
    """Refuses a URL, which would otherwise be taken for a local folder called "gs:"."""
    if is_url(path):
        raise UsageError(f"{what}: expected a path on this machine, got the URL {path}.")


def local(path: str | os.PathLike[str]) -> Path:
    """Returns a user's file or folder. For a URL that is a copy, which has been brought up to date.

    If nothing is at the URL, nothing is at the path.
    """
    path = unwrapped(path)
    if not is_url(path):
        return Path(path).expanduser()
    store = Store(path)
    copy = store.place("copies")
    began = time.monotonic()
    if began >= _fresh_until.get(store.url, 0):
        store.download(copy)
        if time.monotonic() - began > _SLOW_SECONDS:  # A reader asks several times.
            _fresh_until[store.url] = time.monotonic() + _FRESH_SECONDS
    return copy


def parent(path: str) -> Path:
    """Returns the folder that a user's file is in. For a URL, all of that folder is copied."""
    return local(path.rpartition("/")[0]) if is_url(path) else local(path).parent


def beside(path: str, name: str) -> Path:
    """Returns the optional file `name` in the folder that a user's file is in."""
    if not is_url(path):
        return parent(path) / name
    url = f"{path.rpartition('/')[0]}/{name}"
    try:
        return local(url)
    except RefusedError as error:  # S3's answer for a missing file, if listing is forbidden
        logger.warning("%s is refused (%s), so it is taken to be absent.", url, error.cause)
        return Store(url).place("absent")
