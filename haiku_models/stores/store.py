"""A file or a folder at a URL, and keeping a local copy of it up to date."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from urllib import parse

import filelock

from haiku_models.errors import UsageError, counted, require_secret
from haiku_models.stores import buckets, web
from haiku_models.stores.buckets import Versions

logger = logging.getLogger(__name__)

CACHE_VARIABLE = "HAIKU_MODELS_CACHE"
_TRIES = 4


def cache_folder() -> Path:
    """The folder for local copies and other caches. It is safe to delete."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get(CACHE_VARIABLE) or Path(home, "haiku-models")).expanduser()


class Store:
    """A file or a folder at a URL.

    Attributes:
      url: with no slash at its end.
      files: makes the requests.
    """

    def __init__(self, url: str) -> None:
        require_secret("data.path", url)
        self.url = url.rstrip("/")
        scheme = url.partition("://")[0]
        if scheme not in (schemes := (*buckets.PACKAGES, *web.SCHEMES)):
            known = ", ".join(f"{name}://" for name in schemes)
            raise UsageError(f"{url}: expected a path or one of {known}; got a {scheme}:// URL.")
        self.files = web.WebFile(self.url) if scheme in web.SCHEMES else buckets.Bucket(self.url)

    def place(self, purpose: str) -> Path:
        """The local copy's path. It keeps the file's name, from which readers tell the format."""
        digest = hashlib.sha256(self.url.encode()).hexdigest()[:16]
        is_on_the_web = isinstance(self.files, web.WebFile)
        path = parse.unquote(parse.urlsplit(self.url).path) if is_on_the_web else self.url
        name = PurePosixPath(path).name.lstrip(".") or "files"
        return cache_folder().absolute() / purpose / digest / name

    def list(self) -> Versions:
        """Returns the files that are at the URL now. A single file has the name "."."""
        try:
            return self.files.list()
        except FileNotFoundError:
            return {}

    def download(
        self, copy: Path, choose: Callable[[Versions], Versions] = lambda found: found
    ) -> Versions:
        """Makes `copy` hold just the files that are chosen, and returns all that were there."""
        for _ in range(_TRIES):
            found = self.list()
            try:
                self._update(choose(found), copy)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise UsageError(
                    f"{self.url}: could not be copied to {copy.parent} ({error.strerror}). Make "
                    f"room there, or set {CACHE_VARIABLE} to another folder."
                ) from error
            return found
        raise UsageError(
            f"{self.url}: its files keep changing as they are copied. Try again later."
        )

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
        self.files.fetch(targets)
        for name, target in targets.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            target.replace(copy / name)


def _replace(file: Path, text: str) -> None:
    partial = file.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(file)
