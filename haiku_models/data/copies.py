"""Telling the copies of one example from examples that are equal by chance.

Copies must stay in one part, or a model is tested on what it has memorised. But in a table of a few
categories every new row repeats some earlier row, and keeping those together would test the model
on combinations that it was denied.

Axes: N examples.
"""

import itertools
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
import scipy  # SciPy imports `sparse` on first use.

from haiku_models.data import hashing

ColumnHashes = Callable[[], Iterable[np.ndarray]]
"""Yields the hashes [N] of one column's cells after another."""

_BEYOND_CHANCE = 100  # how many times as often as independent columns would make it, a row recurs
_FEWEST_DISTINCT = 4  # Fewer examples than this cannot fill the parts unless they are split up.
_FEW_DISTINCT = 10
_USUAL_REPEATS = 5
_UNSEEN_COUNT = 0.1  # the frequency that is assumed for a value which no other row has


def keys_of_examples(hashes: np.ndarray) -> np.ndarray:
    """Returns [N] keys that only copies share, from a hash [N] of each whole example."""
    return _numbered(hashes) if are_few(hashes) else hashes


def keys_of_rows(inputs: ColumnHashes, targets: ColumnHashes, count: int) -> np.ndarray:
    """As `keys_of_examples`, for `count` rows. Only rows with equal inputs go by their targets.

    Repeated measurements of the same inputs count as copies too.
    """
    of_inputs = hashing.of_rows(inputs(), count)
    by_inputs = hashing.occurrences(of_inputs) == 1
    if by_inputs.all():
        return of_inputs
    if not are_few(of_inputs, are_detailed=False):
        by_inputs |= _are_beyond_chance(of_inputs, inputs(), leaves_out_copies=False)
    whole, are_copies = whole_rows(inputs, targets, count)
    return np.select([by_inputs, are_copies], [of_inputs, whole], _numbered(whole))


def whole_rows(
    inputs: ColumnHashes, targets: ColumnHashes, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's hash [N], and [N] whether a row that equals it would be a copy."""
    hashes = hashing.of_rows(itertools.chain(inputs(), targets()), count)
    if are_few(hashes, are_detailed=False):
        least = len(pd.unique(hashes)) / 3
        if are_few(hashes, are_detailed=sum(len(pd.unique(c)) >= least for c in inputs()) > 1):
            return hashes, np.zeros(count, bool)
    columns = itertools.chain(inputs(), targets())
    return hashes, _are_beyond_chance(hashes, columns, leaves_out_copies=True)


def joined(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Merges the `groups` [N] that have copies of one example, by the examples' `keys` [N].

    If that would chain most groups together, they are returned as they are.
    """
    codes, distinct = pd.factorize(groups, sort=True)
    first = pd.Series(codes).groupby(keys).transform("min").to_numpy()
    if (first == codes).all():
        return groups
    links = scipy.sparse.coo_array((np.ones(len(codes)), (codes, first)), (len(distinct),) * 2)
    components = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    if np.bincount(components).max() > max(len(distinct) / 4, 2):
        return groups
    return distinct[np.unique(components, return_index=True)[1]][components][codes]


def are_few(hashes: np.ndarray, *, are_detailed: bool = True) -> bool:
    """Whether so few examples recur so often that they are all the cases there are.

    Examples that `are_detailed`, as images or rows of measurements are, must be a mere handful.
    """
    distinct = len(pd.unique(hashes))
    repeats = len(hashes) / max(distinct, 1)
    most = _FEW_DISTINCT if are_detailed else 4 * repeats
    return distinct < _FEWEST_DISTINCT or (repeats >= _USUAL_REPEATS and distinct <= most)


def _are_beyond_chance(
    hashes: np.ndarray, columns: Iterable[np.ndarray], *, leaves_out_copies: bool
) -> np.ndarray:
    """Compares how often each row occurs with how often independent `columns` would give it.

    With `leaves_out_copies`, a value's frequency is measured on the rows that differ from the row.
    """
    count = len(hashes)
    repeats = hashing.occurrences(hashes)
    log_surprise = np.log(repeats / count / _BEYOND_CHANCE)
    for column in columns:
        frequency = hashing.occurrences(column) - leaves_out_copies * repeats
        log_surprise -= np.log(np.maximum(frequency, _UNSEEN_COUNT) / count)
        if (log_surprise > 0).all():
            break
    return log_surprise > 0


def _numbered(hashes: np.ndarray) -> np.ndarray:
    """Gives equal examples different keys. Which gets which cannot matter, as they are equal."""
    earlier = pd.Series(hashes).groupby(hashes, sort=False).cumcount().to_numpy()
    return hashing.mixed(hashes, earlier)
