"""The values of a category column, and finding a value among them however it is typed."""

import collections
from collections.abc import Sequence

import numpy as np
import pandas as pd


def fold(text: str) -> str:
    """The form in which "USA", "usa" and "usa." are equal."""
    return text.casefold().removesuffix(".")


def count_values(text: pd.Series) -> tuple[dict[str, int], dict[str, str]]:
    """Counts the values of [N] cleaned cells, merging rare spellings into the usual one.

    Spellings that are both common stay apart, as "CO" and "Co" should.

    Returns:
      The counts, most frequent first, and the spelling that each merged one was read as.
    """
    counts: collections.Counter[str] = collections.Counter()
    usual: dict[str, str] = {}
    merged = {}
    for value, count in sorted(text.value_counts().items(), key=lambda item: (-item[1], item[0])):
        leader = usual.setdefault(fold(value), value)
        is_rare = count < 3 or 4 * count < counts[leader]
        if value != leader and (is_rare or fold(value) in ("true", "false", "yes", "no")):
            merged[value] = leader
        counts[merged.get(value, value)] += int(count)
    return dict(counts.most_common()), merged


def indices(text: pd.Series, values: Sequence[str]) -> np.ndarray:
    """Returns the place in `values` of each of [N] cleaned cells, or -1."""
    exact = {value: index for index, value in enumerate(values)}
    folded = {fold(value): index for value, index in reversed(exact.items())}
    codes, uniques = pd.factorize(text)
    found = [exact.get(value, folded.get(fold(value), -1)) for value in uniques.tolist()]
    return np.array(found, np.int32)[codes]
