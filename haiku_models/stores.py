"""Files at a URL, through fsspec, and their local copies."""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib import parse

import filelock

from haiku_models.errors import HaikuModelsError, UsageError, counted, require_secret

logger = logging.getLogger(__name__)

CACHE_VARIABLE = "HAIKU_MODELS_CACHE"
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+)://")
_WEB = ("http", "https")
_PACKAGES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs", **dict.fromkeys(_WEB, "aiohttp")}
_SIGNS_OF_CHANGE = "ETag", "etag", "generation", "mtime"
_TRIES = 4
_SLOW_SECONDS = 1.0
_FRESH_SECONDS = 60.0
_fresh_until: dict[str, float] = {}

Versions = dict[str, tuple[int | None, str | None]]
"""Each file's size, and what changes with its content, by its name below a URL."""


def cache_folder() -> Path:
    """The folder for local copies and other caches. It is safe to delete."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get(CACHE_VARIABLE) or Path(home, "haiku-models")).expanduser()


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
    """Returns the file `name` in the folder that a user's file is in."""
    return local(f"{path.rpartition('/')[0]}/{name}") if is_url(path) else parent(path) / name


class Store:
    """A file or a folder at a URL. Its scheme's package finds the credentials, in its usual way."""

    def __init__(self, url: str) -> None:
        import fsspec

        require_secret("data.path", url)
        self.url = url.rstrip("/")
        scheme = url.partition("://")[0]
        if scheme not in _PACKAGES:
            known = ", ".join(f"{name}://" for name in _PACKAGES)
            raise UsageError(f"{url}: expected a path or one of {known}; got a {scheme}:// URL.")
        self.is_on_the_web = scheme in _WEB
        with self.explained("opened"):
            try:
                self.files, self.root = fsspec.core.url_to_fs(self.url)
            except ImportError as error:
                advice = f"Run: pip install {_PACKAGES[scheme]}"
                raise UsageError(f"{url}: {scheme}:// needs another package. {advice}") from error

    def place(self, purpose: str) -> Path:
        """The local copy's path. It keeps the file's name, from which readers tell the format."""
        digest = hashlib.sha256(self.url.encode()).hexdigest()[:16]
        path = parse.unquote(parse.urlsplit(self.url).path) if self.is_on_the_web else self.url
        name = PurePosixPath(path).name.lstrip(".") or "files"
        return cache_folder().absolute() / purpose / digest / name

    def list(self) -> Versions:
        """Returns the files that are at the URL now. A single file has the name "."."""
        self.files.invalidate_cache()
        with self.explained("read"), contextlib.suppress(FileNotFoundError):
            if self.is_on_the_web:  # A web server cannot list its files.
                return {".": _version(self.files.info(self.root))}
            found = self.files.find(self.root, detail=True)
            names = {
                str(PurePosixPath(path).relative_to(self.root)): _version(about)
                for path, about in found.items()
                if about["type"] == "file" and not path.endswith("/")
            }
            return {name: version for name, version in names.items() if ".." not in name.split("/")}
        return {}

    def download(
        self, copy: Path, choose: Callable[[Versions], Versions] = lambda found: found
    ) -> Versions:
        """Makes `copy` hold just the files that are chosen, and returns all that were there."""
        for _ in range(_TRIES):
            found = self.list()
            with self.explained("copied"), contextlib.suppress(FileNotFoundError):
                self._update(choose(found), copy)
                return found
        raise UsageError(
            f"{self.url}: its files keep changing as they are copied. Try again later."
        )

    def path_of(self, name: str) -> str:
        """fsspec's path of one of the store's files."""
        return self.root if name == "." else f"{self.root}/{name}"

    @contextlib.contextmanager
    def explained(self, verb: str, kind: type[HaikuModelsError] = UsageError) -> Iterator[None]:
        """Turns the errors of a store's client, which are of many kinds, into a message."""
        try:
            yield
        except HaikuModelsError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0][:300] or type(error).__name__
            raise kind(
                f"{self.url}: could not be {verb} ({cause}). Check the name, the credentials and "
                "the network."
            ) from None  # The client's error may quote a signed URL.

    def _update(self, versions: Versions, copy: Path) -> None:
        record = copy.parent / ".versions.json"
        with filelock.FileLock(copy.parent / ".lock"):
            recorded = json.loads(record.read_bytes()) if record.exists() else {}
            kept = {
                name: version
                for name, version in versions.items()
                if version[1] and recorded.get(name) == list(version) and (copy / name).exists()
            }
            if kept.keys() == versions.keys() == recorded.keys():
                return
            _replace(record, json.dumps(kept))
            for name in recorded.keys() - versions.keys():
                (copy / name).unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # A folder that still holds something stays.
                    os.removedirs((copy / name).parent)
            self._fetch({name: versions[name] for name in versions.keys() - kept.keys()}, copy)
            _replace(record, json.dumps(versions))

    def _fetch(self, versions: Versions, copy: Path) -> None:
        """Each file appears whole, so that another process can go on reading the old one."""
        if not versions:
            return
        needed = sum(size or 0 for size, _ in versions.values())
        free = shutil.disk_usage(copy.parent).free
        if needed > free:
            raise UsageError(
                f"{self.url}: takes {needed / 1e9:,.1f} GB, and {copy.parent} has room for "
                f"{free / 1e9:,.1f}. Set {CACHE_VARIABLE} to a larger disk, or mount the store."
            )
        logger.info(
            "Fetching %s of %s, %.1f MB.", counted(len(versions), "file"), self.url, needed / 1e6
        )
        partial = copy.parent / ".partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        targets = {name: partial / str(number) for number, name in enumerate(versions)}
        self.files.get(list(map(self.path_of, targets)), list(map(str, targets.values())))
        for name, target in targets.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            target.replace(copy / name)


def _version(about: dict[str, Any]) -> tuple[int | None, str | None]:
    signs = [str(about[key]) for key in _SIGNS_OF_CHANGE if about.get(key)]
    return about.get("size"), " ".join(signs) or None


def _replace(file: Path, text: str) -> None:
    partial = file.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(file)
