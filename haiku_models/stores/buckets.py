"""Files in a bucket, through fsspec. A scheme's package finds the credentials, in its usual way."""

import contextlib
import functools
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any

from haiku_models.errors import UsageError
from haiku_models.stores.retries import OutageError, Requester, StoreError

PACKAGES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs"}
_SIGNS_OF_CHANGE = "ETag", "etag", "generation", "mtime"
_BATCH_SIZES = 1024, 64, 8

Versions = dict[str, tuple[int | None, str | None]]
"""Each file's size, and what changes with its content, by its name below a URL."""


class Bucket:
    """A file or a folder in a bucket. Each method tries again for a while if the store fails."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._request = Requester(url)
        # Opening sends nothing, so `_request` must not take it for the server's first answer.
        self._files, self._root = Requester(url)("opened", self._open)

    def list(self) -> Versions:
        """Returns the files that are at the URL now. A single file has the name "."."""
        try:
            found = self._request("read", self._find)
        except OutageError:
            raise
        except StoreError:  # A user may be allowed to get a file, but not to list its folder.
            found = {self._root: self._request("read", lambda: self._files.info(self._root))}
            if found[self._root]["type"] != "file":
                raise
        names = {
            str(PurePosixPath(path).relative_to(self._root)): _version(about)
            for path, about in found.items()
            if about["type"] == "file" and not path.endswith("/")
        }
        return {name: version for name, version in names.items() if ".." not in name.split("/")}

    def fetch(self, targets: Mapping[str, Path]) -> None:
        """Copies each named file to its target, in batches that shrink after a failure."""
        left = [*targets]

        def fetch_some(sizes: Iterator[int]) -> None:
            names = left[: next(sizes, 1)]
            # A failed batch may still be writing to its files.
            partials = [f"{targets[name]}-{secrets.token_hex(4)}" for name in names]
            self._files.get([*map(self._path, names)], partials)
            for name, file in zip(names, partials, strict=True):
                Path(file).replace(targets[name])
            del left[: len(names)]

        while left:
            self._request("copied", functools.partial(fetch_some, iter(_BATCH_SIZES)))

    def read(self, name: str) -> bytes | None:
        """Returns a small file's content, or None if there is no such file."""
        with contextlib.suppress(FileNotFoundError):
            return self._request("read", lambda: self._files.cat_file(self._path(name)))
        return None

    def write(self, name: str, content: IO[bytes]) -> None:
        """Writes a file, which appears whole or not at all."""

        def send() -> None:
            content.seek(0)
            remote = self._files.open(self._path(name), "wb")
            try:
                shutil.copyfileobj(content, remote)
                remote.close()
            except BaseException:  # Closing the file now would publish the part that was sent.
                with contextlib.suppress(Exception):
                    remote.discard()
                remote.closed = True
                raise

        try:
            self._request("written", send)
        except FileNotFoundError as error:
            raise StoreError(self._url, "written", str(error), "Check the bucket's name.") from None

    def remove(self, name: str) -> None:
        """Removes a file, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            self._request("written", lambda: self._files.rm_file(self._path(name)))

    def _open(self) -> tuple[Any, str]:
        import fsspec

        scheme = self._url.partition("://")[0]
        options = {}
        # s3fs tries a silent store five times, and botocore would multiply that by five.
        if scheme == "s3" and "AWS_MAX_ATTEMPTS" not in os.environ:
            given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"retries": {"total_max_attempts": 2}, **given}
        try:
            return fsspec.core.url_to_fs(self._url, **options)
        except ImportError as error:
            advice = f"Run: pip install {PACKAGES[scheme]}"
            raise UsageError(f"{self._url}: {scheme}:// needs another package. {advice}") from error

    def _find(self) -> dict[str, dict[str, Any]]:
        self._files.invalidate_cache()
        return self._files.find(self._root, detail=True)

    def _path(self, name: str) -> str:
        return self._root if name == "." else f"{self._root}/{name}"


def _version(about: dict[str, Any]) -> tuple[int | None, str | None]:
    signs = [str(about[key]) for key in _SIGNS_OF_CHANGE if about.get(key)]
    return about.get("size"), " ".join(signs) or None
