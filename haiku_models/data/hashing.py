"""64-bit hashes of values. A stored run's split depends on them, so they must never change.

Axes: N values.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def mixed(values: np.ndarray, other: np.ndarray | int = 0) -> np.ndarray:
    """Hashes each pair of whole numbers [N] with SplitMix64's finaliser (Steele et al. 2014)."""
    salt = np.atleast_1d(other).astype(np.uint64) + np.uint64(1)
    return _scrambled(_scrambled(values.astype(np.uint64)) + salt * _GOLDEN_RATIO)


def of_texts(texts: Any) -> np.ndarray:
    """Hashes [N] strings, or anything else by its `str`."""
    codes, distinct = pd.factorize(pd.Series(texts), use_na_sentinel=False)
    encoded = (str(text).encode(errors="surrogatepass") for text in distinct.tolist())
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in encoded)
    return np.frombuffer(digests, "<u8")[codes]


def of_numbers(values: np.ndarray) -> np.ndarray:
    """Hashes [N] floats. Fractions count to single precision, which any saved copy keeps."""
    with np.errstate(over="ignore"):
        rounded = np.where(values == np.floor(values), values, values.astype(np.float32))
    return mixed(np.where(np.isnan(values), np.inf, rounded + 0.0).view(np.uint64))


def of_rows(columns: Iterable[np.ndarray], count: int) -> np.ndarray:
    """Joins the hashes [N] of each of a row's cells, for `count` rows."""
    hashes = np.zeros(count, np.uint64)
    for column in columns:
        hashes = _scrambled(hashes * _GOLDEN_RATIO + column)
    return hashes


def occurrences(values: np.ndarray) -> np.ndarray:
    """Returns how often each of [N] values occurs among them."""
    codes = pd.factorize(values)[0]
    return np.bincount(codes)[codes]


def _scrambled(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
