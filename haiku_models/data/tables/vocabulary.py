"""The values of a category column, and finding a value among them however it is typed."""

import collections
import decimal
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from haiku_models.data.tables import cells, numbers

UNSEEN = -1
MISSING = -2  # among values that do not include ""

_TRUTH_VALUES = {"true": "1", "false": "0"}
# Among other values, these may be letters or names.
_TRUTH_WORDS = {
    **dict.fromkeys(("1", "yes", "y", "t", "on", "ja", "wahr", "vrai", "verdadero"), "1"),
    **dict.fromkeys(("0", "no", "n", "f", "off", "nein", "falsch", "faux", "falso"), "0"),
}
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-][0-9]{1,3})?")
_TIME = re.compile(r"(?:([0-9]{4}-[0-9]{2}-[0-9]{2})[ t])?([0-9]{1,2}):([0-9]{2})(?::00(?:\.0+)?)?")


def fold(text: str) -> str:
    """The form in which all writings of one value are equal.

    Such are "USA" and "usa."; "True", "1" and "01.0"; and "2024-01-31" and "2024-01-31T00:00".
    """
    text = _spelling(text)
    if _NUMBER.fullmatch(text):
        digits = f"{decimal.Decimal(text):f}"  # A float would lose a long id's last digits.
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    if time := _TIME.fullmatch(text):
        day, hour, minute = time.groups("")
        return f"{day} {hour:0>2}:{minute}".removesuffix(" 00:00" if day else "")
    return text


def _spelling(text: str) -> str:
    """As `fold`, but it keeps apart what one file may mean to differ, such as 1.1 and 1.10."""
    return _TRUTH_VALUES.get(_caseless(text), _caseless(text))


def _caseless(text: str) -> str:
    return text.casefold().removesuffix(".")


def count_values(text: pd.Series) -> tuple[dict[str, int], dict[str, str]]:
    """Counts the values of [N] cleaned cells, merging rare spellings into the common spelling.

    Common spellings stay apart, and so do short spellings that recur, like "CO" and "Co".

    Returns:
      The counts, most frequent first, and what each merged spelling was read as.
    """
    counts: collections.Counter[str] = collections.Counter()
    usual: dict[str, str] = {}
    merged = {}
    for value, count in sorted(text.value_counts().items(), key=lambda item: (-item[1], item[0])):
        leader = usual.setdefault(_spelling(value), value)
        is_rare = count < 3 or (4 * count < counts[leader] and len(value) > 2)
        if value != leader and (is_rare or _spelling(value) in ("1", "0", "yes", "no")):
            merged[value] = leader
        counts[merged.get(value, value)] += int(count)
    return dict(counts.most_common()), merged


def in_order(counts: Mapping[str, int]) -> list[str]:
    """Sorts values, so that their inputs stay in place however "missing" was spelt."""

    def key(value: str) -> tuple[bool, str, int]:
        is_word = value in cells.NAMES or not cells.is_missing_text(value)
        return is_word, _caseless(value), -counts[value]

    return sorted(counts, key=key)


def indices(texts: pd.Series, values: Sequence[str], is_missing: pd.Series) -> np.ndarray:
    """Returns the place in `values` of each of [K] cleaned texts, or UNSEEN or MISSING.

    Args:
      texts: what to look up.
      values: the training rows' values.
      is_missing: [K], which texts mean "no value" unless they are among the `values`.
    """
    exact = {value: index for index, value in enumerate(values)}
    caseless = _first_places(map(_caseless, values))

    def find(text: str, missing: bool) -> int:
        if text in exact:
            return exact[text]
        if missing and not (text.lower() in cells.MISSING_UNLESS_CLASS and fold(text) in caseless):
            return exact.get("", MISSING)
        return caseless.get(_caseless(text), UNSEEN)

    found = np.array(list(map(find, texts.tolist(), is_missing.tolist())), np.int32)
    rest = np.flatnonzero(found == UNSEEN)
    if len(rest):
        found[rest] = _by_value(texts.iloc[rest].tolist(), values)
    return found


def _by_value(texts: Sequence[str], values: Sequence[str]) -> list[int]:
    """Finds values that came in another type: 1 among truth values, or 7 among codes like 007."""
    known = list(map(fold, values))
    wanted = list(map(fold, texts))
    if all(value in _TRUTH_WORDS or cells.is_missing_text(value) for value in known):
        known, wanted = ([_TRUTH_WORDS.get(t, t) for t in each] for each in (known, wanted))
    places = _first_places(known)
    # A bare number also stands for the value that has a unit or a decimal comma: 36 for 36 months.
    for mark in ".," if any(map(_NUMBER.fullmatch, wanted)) else "":
        figures = numbers.parse(pd.Series(values, dtype="str"), mark).values.tolist()
        places = _first_places(fold(repr(x)) if abs(x) < 2**53 else "" for x in figures) | places
    return [places.get(text, UNSEEN) for text in wanted]


def _first_places(keys: Iterable[str]) -> dict[str, int]:
    return {key: index for index, key in reversed(list(enumerate(keys)))}
