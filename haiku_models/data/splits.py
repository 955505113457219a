"""Dividing N rows into training, validation and test parts, in units that stay whole."""

import heapq
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from haiku_models.data import hashing

PARTS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
NO_PART = -1
NO_UNIT = np.iinfo(np.uint64).max
"""The key of a row that has no group or time to split by."""
PART_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""What people call a part's folder or file."""
_BLOCK = 10
_SLACK = 0.5  # A part has its share of the units, give or take this much of that share.
_FEW_UNITS = 4  # A part whose share is this many or fewer gets all of its share.
_PERIODS = 10


class Fold(NamedTuple):
    """Fold `number` of a cross-validation with `folds` folds."""

    number: int
    folds: int


class Units(NamedTuple):
    """Which of N rows belong together: copies, an individual's rows, or a period of time.

    The split, cross-validation, target encoding and calibration all go by these.

    Attributes:
      keys: [N], a hash of the content that is equal within a unit.
      times: [N], if later rows must not teach earlier rows.
      by_position: whether a unit's part goes by where the unit first appears, and not by its key.
    """

    keys: np.ndarray
    times: np.ndarray | None = None
    by_position: bool = False

    def take(self, rows: np.ndarray) -> Self:
        """Picks rows by their indices or by a mask."""
        times = None if self.times is None else self.times[rows]
        return self._replace(keys=self.keys[rows], times=times)

    def parts(
        self, fractions: tuple[float, float], seed: int, fold: Fold | None = None
    ) -> np.ndarray:
        """Returns [N] indices into PARTS, given the validation and test `fractions`.

        With a `fold`, that is the test part, and the validation part is a share of the other rows.
        """
        if not len(self.keys):
            return np.arange(0)
        if fold is None:
            return self._drawn(fractions, seed)
        if self.times is None:
            is_tested = self._balanced_folds(fold.folds, seed) == fold.number
            is_before = ~is_tested
        else:  # A model sees only what came before, so the first period is never tested.
            period = self.folds(fold.folds + 1)
            is_tested = period == fold.number + 1
            is_before = period <= fold.number
        parts = np.where(is_tested, TEST, NO_PART)
        parts[is_before] = self.take(is_before).parts((fractions[0], 0), seed + fold.number)
        return parts

    def can_fill(self, fractions: tuple[float, float]) -> bool:
        """Whether a split would leave two rows to train on, and a row for each other part."""
        parts = self.take(self.keys != NO_UNIT).parts(fractions, 0)
        least = np.array([2, *map(bool, fractions)])
        return bool((np.bincount(parts, minlength=len(PARTS)) >= least).all())

    def folds(self, count: int) -> np.ndarray:
        """Returns each row's fold [N], below `count`: whole units, or periods of time."""
        if self.times is not None:
            return np.searchsorted(np.sort(self.times), self.times) * count // len(self.times)
        return np.unique(self.keys, return_inverse=True)[1] % count

    def shuffled(self, seed: int) -> np.ndarray:
        """Returns the rows' indices [N] in a random order."""
        if self.by_position:
            return np.random.PCG64(seed).random_raw(len(self.keys)).argsort()
        return hashing.mixed(self.keys, seed).argsort(kind="stable")

    def clusters(self) -> np.ndarray:
        """Returns [N] labels, equal for rows whose errors may go together."""
        return self.keys if self.times is None else self.folds(_PERIODS)

    def _drawn(self, fractions: tuple[float, float], seed: int) -> np.ndarray:
        if self.times is not None:
            return by_time(self.times, fractions)
        units, keys = pd.factorize(self.keys)
        if self.by_position:
            return by_position(len(keys), fractions, seed)[units]
        draws = hashing.mixed(keys, seed) / 2.0**64
        sizes = np.bincount(units)
        draws[sizes > max(len(units) / 20, 5 * sizes.mean())] += 1  # It would swamp a small part.
        return _by_draws(draws, fractions)[units]

    def _balanced_folds(self, count: int, seed: int) -> np.ndarray:
        """Puts the largest unit first, each into the emptiest of `count` folds."""
        units, keys = pd.factorize(self.keys)
        sizes = np.bincount(units)
        order = self._replace(keys=keys).shuffled(seed)
        folds = np.empty(len(keys), int)
        filled = [(0, fold) for fold in range(count)]
        for unit in order[np.argsort(-sizes[order], kind="stable")].tolist():
            rows, fold = filled[0]
            heapq.heapreplace(filled, (rows + sizes[unit], fold))
            folds[unit] = fold
        return folds[units]


def _by_draws(draws: np.ndarray, fractions: tuple[float, float]) -> np.ndarray:
    """Tests the units whose uniform `draws` [U] are lowest, and validates on the next lowest.

    A unit's draw alone decides, so the unit keeps its part when others come or go. Only where
    chance would leave a part far from its size, as among few units, does the part's edge move.
    With no test part to protect the size is exact, so that equal tables share compiled programs.
    """
    order = np.argsort(draws, kind="stable")
    parts = np.full(len(draws), TRAIN)
    start = 0
    edge = 0.0
    for part, fraction in ((TEST, fractions[1]), (VALIDATION, fractions[0])):
        if not fraction:
            continue
        edge += fraction
        share = fraction * len(draws)
        slack = _SLACK * min(share, (1 - sum(fractions)) * len(draws) / 2) if fractions[1] else 0
        least = max(round(share - slack), min(round(share), _FEW_UNITS), 1)
        size = max(min(int(np.sum(draws < edge)) - start, round(share + slack)), least)
        parts[order[start : start + size]] = part
        start += size
    return parts


def by_position(count: int, fractions: tuple[float, float], seed: int) -> np.ndarray:
    """Returns the parts of `count` units, by shuffling each block of ten over the tenths of [0, 1).

    Only when that would leave a part empty are the units ranked all together.
    """
    blocks = -(-count // _BLOCK)
    # NumPy promises that a bit generator's raw stream stays the same, but not its distributions.
    raw = np.random.PCG64(seed).random_raw(blocks * 2 * _BLOCK).reshape(blocks, 2, _BLOCK)
    tenth = raw[:, 0].argsort(axis=-1)
    place = ((tenth + (raw[:, 1] >> 11) / 2**53) / _BLOCK).reshape(-1)[:count]
    validation, test = fractions
    parts = np.select([place < test, place < test + validation], [TEST, VALIDATION], TRAIN)
    wanted = {TRAIN} | ({VALIDATION} if validation else set()) | ({TEST} if test else set())
    return parts if set(np.unique(parts)) == wanted else by_time(-place, fractions)


def largest_groups_first(groups: np.ndarray, fractions: tuple[float, float]) -> np.ndarray:
    """Fills the parts in turn with whole `groups` [N], so that the rarest are held out.

    This is MoleculeNet's scaffold split. Groups are numbered in order of first appearance, and of
    two that are equally large the later comes first.
    """
    sizes = np.bincount(groups)
    limits = len(groups) * (1 - np.array([sum(fractions), fractions[1]])) + 1e-9
    parts, train, validation = np.full(len(sizes), TEST if fractions[1] else VALIDATION), 0, 0
    for group in np.argsort(sizes, kind="stable")[::-1]:
        if train + sizes[group] <= limits[0]:
            parts[group], train = TRAIN, train + sizes[group]
        elif fractions[0] and train + validation + sizes[group] <= limits[1]:
            parts[group], validation = VALIDATION, validation + sizes[group]
    return parts[groups]


def by_time(times: np.ndarray, fractions: tuple[float, float]) -> np.ndarray:
    """Makes the latest `times` [N] the test part, and the next latest the validation part.

    Rows with equal times stay together.
    """
    parts = np.full(len(times), TRAIN)
    for part, fraction in ((TEST, fractions[1]), (VALIDATION, fractions[0])):
        rest = np.sort(times[parts == TRAIN])
        if fraction and len(rest):
            size = min(max(round(fraction * len(times)), 1), len(rest))
            parts[(parts == TRAIN) & (times >= rest[-size])] = part
    return parts
