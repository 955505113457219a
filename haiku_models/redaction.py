"""Removing secrets from whatever is written or printed. No other module decides what is secret.

A secret is a URL's password or signature, or the value of a key with a name such as `api_key`.
The config in memory keeps its secrets. Files get `settings`, and messages get `text`.
"""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "***"

_SECRET_WORDS = (
    "password|passwd|pwd|passphrase|secret|credentials?|auth|authorization|cookie|apikey|"
    "(?:api|access|account|auth|licen[cs]e|private|secret)_key"
)
_SECRET_KEY = re.compile(rf"(?:.*_)?(?:{_SECRET_WORDS})")
# These also name ordinary settings: a model's arguments, pad_token="<pad>", pool_token="average".
_MAYBE_SECRET_KEY = re.compile(r"(?:.*_)?(?:token|signature)")
_MODEL_KEY = re.compile(r"(?:experiment_kwargs\.config\.|identity\.)?model\.")
_WORD = re.compile(r"[<\[].*|[a-z]{1,15}")
_URL = re.compile(r"""\b[a-zA-Z][a-zA-Z0-9+.-]{0,30}://[^\s"<>]*[^\s"<>']""")
_PASSWORD = re.compile(r"(://[^/:@]*:|https?://(?=[^/:@]+@))[^/]*(?=@)")
_SECRET_PARAMETER = re.compile(
    rf"(?i)([?&;#](?:code|[\w.-]*(?:{_SECRET_WORDS}|token|signature|key|keyid|sig|pass|jwt|hmac))=)"
    r"[^&#]+?(?=[&#]|[.,:;)']*$)"
)
_SHORTEST_TOKEN = 6  # Anything shorter would also match ordinary words and numbers.

_known_secrets: set[str] = set()


def settings(value: Any, key: str = "") -> Any:
    """Returns a config's plain values, or the value of one dotted `key`, with the secrets hidden.

    It also remembers the secrets, so that `text` hides them from then on.
    """
    if isinstance(value, Mapping):
        return {name: settings(item, _inner_key(key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [settings(item, key) for item in value]
    if _is_secret(key, value):
        if len(str(value)) >= _SHORTEST_TOKEN:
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
    return is_hidden(settings(value, key), key)


def is_hidden(value: Any, key: str = "") -> bool:
    """Whether a stored value has lost a secret, and so cannot be used as it is."""
    return any(
        _is_secret(name, leaf) if leaf == HIDDEN else any(HIDDEN in u for u in _URL.findall(leaf))
        for name, leaf in _strings(value, key)
    )


def _is_secret(key: str, value: Any) -> bool:
    if not isinstance(value, str | int) or isinstance(value, bool):
        return False
    is_long = len(str(value)) >= _SHORTEST_TOKEN
    if _has_name(key, _SECRET_KEY):
        return is_long or (isinstance(value, str) and bool(value))
    if not isinstance(value, str) or not _has_name(key, _MAYBE_SECRET_KEY) or _MODEL_KEY.match(key):
        return False
    return value == HIDDEN or (is_long and not _WORD.fullmatch(value))


def _has_name(key: str, pattern: re.Pattern[str]) -> bool:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", key).lower()
    return pattern.fullmatch(snake_case) is not None


def _inner_key(key: str, name: Any) -> str:
    """Everything inside a section such as `credentials` is secret."""
    return key if _has_name(key, _SECRET_KEY) else f"{key}.{name}".removeprefix(".")


def _strings(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _strings(item, _inner_key(key, name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item, key)
    elif isinstance(value, str):
        yield key, value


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
            with contextlib.suppress(TypeError, ValueError):  # A handler reports a bad format.
                message = record.getMessage()
                if text(message) != message:
                    record.msg = text(message)
                    record.args = ()
        return record

    logging.setLogRecordFactory(make_redacted)


_filter_log_records()
