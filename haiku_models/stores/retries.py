"""Trying a request again after a transient failure, and saying why it failed for good."""

import contextlib
import email.utils
import logging
import re
import time
from collections.abc import Callable, Iterator
from http import client
from typing import Any, TypeVar

from haiku_models.errors import HaikuModelsError, UsageError

logger = logging.getLogger(__name__)

SILENT_SECONDS = 30.0
"""How long a server may send nothing, before the request counts as failed."""
PATIENCE_SECONDS = 60.0
"""How long a request is tried again, while it makes no progress."""
FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 8.0
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)  # as for `curl --retry`
# Five HTTP libraries lie under the clients. Their errors share words, but no base class.
_BROKEN_OFF = re.compile("Timeout|Reset|Aborted|Disconnected|Closed|Incomplete|Payload|BrokenPipe")
_UNREACHABLE = re.compile("Connect|gaierror|Protocol")

T = TypeVar("T")


class StoreError(UsageError):
    """A request that has failed for good. `cause` says why in a few words, without the URL."""

    def __init__(self, url: str, verb: str, cause: str, advice: str) -> None:
        super().__init__(f"{url}: could not be {verb} ({cause}). {advice}")
        self.cause = cause


class RefusedError(StoreError):
    """The server has answered 401 or 403."""


class OutageError(StoreError):
    """The server has been busy, silent or out of reach for `PATIENCE_SECONDS`."""


class Requester:
    """Makes the requests to one URL."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._has_answered = False  # Until then, a server that is out of reach is a wrong name.

    def __call__(
        self, verb: str, request: Callable[[], T], progress: Callable[[], int] = lambda: 0
    ) -> T:
        """Returns what `request` returns, or raises FileNotFoundError or a `StoreError`.

        Args:
          verb: what is done to the URL, such as "read", for messages.
          request: must be safe to repeat.
          progress: how much is done. Each new high restarts `PATIENCE_SECONDS`.
        """
        began = time.monotonic()
        most_done = -1
        while True:
            try:
                answer = request()
            except HaikuModelsError:
                raise
            except Exception as error:
                failure = error
            else:
                self._has_answered = True
                return answer
            if (done := progress()) > most_done:
                most_done = done
                has_only_waited = not done and _is_timeout(failure)
                deadline = (began if has_only_waited else time.monotonic()) + PATIENCE_SECONDS
                pause = FIRST_PAUSE_SECONDS
            self._has_answered |= status(failure) is not None
            if not self._is_transient(failure):
                raise self._final_error(verb, failure) from None  # A client may quote a signed URL.
            wait = max(pause, _asked_pause(failure))
            if time.monotonic() + wait > deadline:
                advice = "The server is busy or out of reach: try again later."
                raise OutageError(self._url, verb, _cause(failure), advice) from None
            logger.info("%s: %s. Trying again in %.2g s.", self._url, _cause(failure), wait)
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _is_transient(self, error: Exception) -> bool:
        if (code := status(error)) is not None:
            return code in BUSY_STATUSES
        names = " ".join(type(link).__name__ for link in _chain(error))
        return bool(
            _BROKEN_OFF.search(names) or (self._has_answered and _UNREACHABLE.search(names))
        )

    def _final_error(self, verb: str, error: Exception) -> Exception:
        code = status(error)
        if code in (404, 410) or type(error) is FileNotFoundError:
            return FileNotFoundError(_cause(error))
        kind = RefusedError if code in (401, 403) else StoreError
        advice = "Check the name, the credentials and the network."
        return kind(self._url, verb, _cause(error), advice)


def status(error: BaseException) -> int | None:
    """The HTTP status behind a client's error, if the server has answered with a failure."""
    for link in _chain(error):
        response: Any = getattr(link, "response", None)
        is_botocore = isinstance(response, dict)
        for code in (
            is_botocore and response.get("ResponseMetadata", {}).get("HTTPStatusCode"),
            getattr(response, "status_code", None),  # requests, httpx and Azure
            getattr(link, "code", None),  # gcsfs
        ):
            if isinstance(code, int) and code >= 400:
                return code
    return None


def _asked_pause(error: Exception) -> float:
    """The seconds that a Retry-After header asks for, as a number or as a date; or else 0."""
    for link in _chain(error):
        headers: Any = getattr(getattr(link, "response", None), "headers", {})
        if asked := headers.get("Retry-After"):
            if asked.isdecimal():
                return float(asked)
            with contextlib.suppress(ValueError):
                return email.utils.parsedate_to_datetime(asked).timestamp() - time.time()
    return 0.0


def _cause(error: Exception) -> str:
    """The status, or else the innermost error: the outer ones repeat it, with the whole URL."""
    if (code := status(error)) is not None:
        said = f"HTTP {code} {client.responses.get(code, '')}".strip()
        is_explained = type(error) is PermissionError  # by s3fs, as with "The token has expired."
        return f"{said}: {_first_line(error)}" if is_explained else said
    return "no answer in time" if _is_timeout(error) else _first_line([*_chain(error)][-1])


def _is_timeout(error: Exception) -> bool:
    return any("Timeout" in type(link).__name__ for link in _chain(error))


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:300].rstrip(".") or type(error).__name__


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
