"""Removing secrets from whatever is written or printed. No other module decides what is secret.

A secret is a URL's password or signature, or the value of a key with a name such as `api_key`.
The config in memory keeps its secrets. Files get `settings`, and messages get `text`.
"""

import logging
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"

_SECRET_WORDS = (
    "password|passwd|pwd|passphrase|secret|credentials?|auth|authorization|cookie|signature|"
    "apikey|(?:api|access|account|auth|licen[cs]e|private|secret)_key"
)
_VOCABULARY_TOKEN = r"(?:^|_)(?:pad|bos|eos|unk|sep|cls|mask|start|stop|end)_token$"
_SECRET_KEY = re.compile(rf"(?!.*{_VOCABULARY_TOKEN})(?:.*_)?(?:{_SECRET_WORDS}|token)")
_URL = re.compile(r"""\b[a-zA-Z][a-zA-Z0-9+.-]{0,30}://[^\s'"<>]+""")
_PASSWORD = re.compile(r"(://[^/:@]*:|https?://(?=[^/:@]+@))[^/]*(?=@)")
_SECRET_PARAMETER = re.compile(
    rf"(?i)([?&;#](?:code|[\w.-]*(?:{_SECRET_WORDS}|token|key|keyid|sig|pass|jwt|hmac))=)"
    r"[^&#]+?(?=[&#]|[.,:;)]*$)"
)
_SHORTEST_IN_TEXT = 6  # A shorter secret would also match ordinary words and numbers.

_known_secrets: set[str] = set()


def settings(value: Any, key: str = "") -> Any:
    """Returns a config's plain values, or the value of one dotted `key`, with the secrets hidden.

    It also remembers the secrets, so that `text` hides them from then on.
    """
    if isinstance(value, Mapping) and not _is_secret_key(key):
        return {name: settings(item, str(name)) for name, item in value.items()}
    if isinstance(value, Mapping):  # Everything inside `credentials` is secret.
        return {name: settings(item, key) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [settings(item, key) for item in value]
    is_long_number = isinstance(value, int) and len(str(value)) >= _SHORTEST_IN_TEXT
    if _is_secret_key(key) and value and (isinstance(value, str) or is_long_number):
        if len(str(value)) >= _SHORTEST_IN_TEXT:
            _known_secrets.add(str(value))
        return HIDDEN
    return _without_url_secrets(value) if isinstance(value, str) else value


def text(message: str) -> str:
    """Returns a message with its URLs' secrets hidden, and those that `settings` has seen."""
    for secret in sorted(_known_secrets, key=len, reverse=True):
        message = message.replace(secret, HIDDEN)
    return _without_url_secrets(message)


def has_secret(value: Any, key: str = "") -> bool:
    """Whether `settings` would hide a part of a value, or has hidden one."""
    return HIDDEN in repr(settings(value, key))


def is_hidden(value: Any) -> bool:
    """Whether a stored value has lost a secret, and so cannot be used as it is."""
    return re.search(rf"[=:/']{re.escape(HIDDEN)}", repr(value)) is not None


def _is_secret_key(key: str) -> bool:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", key).lower()
    return _SECRET_KEY.fullmatch(snake_case) is not None


def _without_url_secrets(message: str) -> str:
    def hide(url: re.Match[str]) -> str:
        return _SECRET_PARAMETER.sub(rf"\1{HIDDEN}", _PASSWORD.sub(rf"\1{HIDDEN}", url[0]))

    return _URL.sub(hide, message)


def _filter_log_records() -> None:
    """Covers every handler, a user's included. jaxline logs the whole config through absl."""
    make_record = logging.getLogRecordFactory()

    def make_redacted(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if str(record.name).partition(".")[0] in ("haiku_models", "absl"):
            message = record.getMessage()
            if text(message) != message:
                record.msg = text(message)
                record.args = ()
        return record

    logging.setLogRecordFactory(make_redacted)


_filter_log_records()
