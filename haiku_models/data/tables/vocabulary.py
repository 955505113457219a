"""The values of a category column, and finding a value among them however it is typed."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from haiku_models.data.tables import cells, numbers

UNSEEN = -1
MISSING = -2  # among values that do not include ""


def fold(text: str) -> str:
    """The form in which "USA", "usa" and "usa." are equal."""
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
        leader = usual.setdefault(fold(value), value)
        is_rare = count < 3 or (4 * count < counts[leader] and len(value) > 2)
        if value != leader and (is_rare or fold(value) in ("true", "false", "yes", "no")):
            merged[value] = leader
        counts[merged.get(value, value)] += int(count)
    return dict(counts.most_common()), merged


def in_order(counts: Mapping[str, int]) -> list[str]:
    """Sorts values, so that their inputs stay in place however "missing" was spelt."""

    def key(value: str) -> tuple[bool, str, int]:
        is_word = value in cells.NAMES or not cells.is_missing_text(value)
        return is_word, fold(value), -counts[value]

    return sorted(counts, key=key)


def indices(
    texts: pd.Series, values: Sequence[str], is_missing: pd.Series, *, by_value: bool
) -> np.ndarray:
    """Returns the place in `values` of each of [K] cleaned texts, or UNSEEN or MISSING.

    Args:
      texts: what to look up.
      values: the training rows' values.
      is_missing: [K], which texts mean "no value" unless they are among the `values`.
      by_value: whether the texts were numbers, which have lost the zeros of a code like 007.
    """
    exact = {value: index for index, value in enumerate(values)}
    alike: dict[str | float, int] = {fold(value): index for value, index in reversed(exact.items())}
    if by_value:
        figures = numbers.parse(pd.Series(values, dtype="str"), ".", "").values.tolist()
        alike |= {figure: index for index, figure in reversed(list(enumerate(figures)))}

    def find(text: str, missing: bool) -> int:
        if text in exact:
            return exact[text]
        if missing:
            is_class = text.lower() in cells.MISSING_UNLESS_CLASS and fold(text) in alike
            return alike[fold(text)] if is_class else exact.get("", MISSING)
        return alike.get(fold(text), alike.get(float(text), UNSEEN) if by_value else UNSEEN)

    return np.array(list(map(find, texts.tolist(), is_missing.tolist())), np.int32)
