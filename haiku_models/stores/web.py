"""One file on a web server, fetched as curl would: proxies, .netrc and redirects included."""

import functools
import os
import ssl
from collections.abc import Mapping
from http import HTTPStatus, client
from pathlib import Path
from typing import IO, Any

from haiku_models.stores import retries
from haiku_models.stores.buckets import Versions

SCHEMES = ("http", "https")
_CHUNK_BYTES = 2**14  # A chunk that breaks off is lost.


class WebFile:
    """A download may take any time while bytes arrive, and goes on from where it broke off."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._request = retries.Requester(url)
        self._resumable: str | None = None  # names the version of which a part has been written

    def list(self) -> Versions:
        """Returns the file's version, under the name "."."""
        headers = self._request("read", self._headers)
        return {".": (_size(headers), _validator(headers))}

    def fetch(self, targets: Mapping[str, Path]) -> None:
        """Copies the file to its target."""
        self._resumable = None
        with targets["."].open("wb") as file:
            self._request("copied", functools.partial(self._append_rest, file), file.tell)

    def _headers(self) -> Mapping[str, str]:
        with self._ask("HEAD") as response:
            if response.ok or response.status_code in retries.BUSY_STATUSES:
                response.raise_for_status()
                return response.headers
        with self._ask("GET") as response:  # A signed URL, like many a server, refuses HEAD.
            response.raise_for_status()
            return response.headers

    def _append_rest(self, file: IO[bytes]) -> None:
        rest = {"Range": f"bytes={file.tell()}-", "If-Range": self._resumable}
        with self._ask("GET", rest if self._resumable and file.tell() else {}) as response:
            response.raise_for_status()
            headers = response.headers
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                file.seek(0)
                file.truncate()
                validator = _validator(headers)
                is_exact = validator and not validator.startswith("W/") and _size(headers)
                self._resumable = validator if is_exact else None
            elif not headers.get("Content-Range", "").startswith(f"bytes {file.tell()}-"):
                self._resumable = None
                raise client.IncompleteRead(b"")
            for chunk in response.iter_content(_CHUNK_BYTES):
                file.write(chunk)
            if response.raw.length_remaining:  # urllib3 1 lets a body end early.
                raise client.IncompleteRead(b"")

    def _ask(self, method: str, headers: Mapping[str, Any] | None = None) -> Any:
        import requests

        # By itself, requests would pass over the machine's certificates for its own.
        machine = ssl.get_default_verify_paths().cafile
        chosen = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
        return requests.request(
            method,
            self._url,
            headers={"Accept-Encoding": "identity", **(headers or {})},
            stream=True,
            timeout=retries.SILENT_SECONDS,
            verify=chosen or machine or True,
        )


def _size(headers: Mapping[str, str]) -> int | None:
    """The file's size, unless the server compresses it on the way."""
    length = headers.get("Content-Length", "")
    is_plain = headers.get("Content-Encoding", "identity") == "identity"
    return int(length) if is_plain and length.isdecimal() else None


def _validator(headers: Mapping[str, str]) -> str | None:
    """What changes with the content. A file of this very second may change under the same time."""
    modified = headers.get("Last-Modified")
    return headers.get("ETag") or (modified if modified != headers.get("Date") else None)
