"""Dividing N rows into training, validation and test parts. No split looks at the target."""

import heapq
from typing import NamedTuple

import numpy as np

PARTS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
NO_PART = -1
PART_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""What people call a part's folder or file."""
_BLOCK = 10


def at_random(count: int, fractions: tuple[float, float], seed: int) -> np.ndarray:
    """Returns [N] indices into PARTS, given the validation and test `fractions`.

    Each block of ten rows is shuffled separately, over the tenths of [0, 1). So the parts have
    nearly their exact sizes, and yet a row's part does not change when rows are appended. Only
    when that would leave a part empty are the rows ranked all together.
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


def by_group(groups: np.ndarray, fractions: tuple[float, float], seed: int) -> np.ndarray:
    """As `at_random`, for whole `groups` [N], numbered from 0 in order of first appearance."""
    return at_random(groups.max() + 1, fractions, seed)[groups]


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


class Fold(NamedTuple):
    """Fold `number` of a cross-validation. `validation` is a share of the other folds' rows."""

    number: int
    folds: int
    validation: float
    seed: int

    def by_group(self, groups: np.ndarray) -> np.ndarray:
        """Returns [N] indices into PARTS. Each of the `groups` [N] is tested in one fold."""
        sizes = np.bincount(groups)
        order = np.lexsort((np.random.PCG64(self.seed).random_raw(len(sizes)), -sizes))
        parts, filled = np.full(len(sizes), TEST), [(0, fold) for fold in range(self.folds)]
        for group in order.tolist():  # The largest first, each to the emptiest fold.
            rows, fold = filled[0]
            heapq.heapreplace(filled, (rows + sizes[group], fold))
            parts[group] = TEST if fold == self.number else TRAIN
        if len(rest := np.flatnonzero(parts == TRAIN)):
            parts[rest] = at_random(len(rest), (self.validation, 0), self.seed + self.number)
        return parts[groups]

    def by_time(self, times: np.ndarray) -> np.ndarray:
        """Cuts `times` [N] into `folds + 1` periods, and tests period `number + 1`.

        A model sees only what came before, so the first period is never tested.
        """
        period = np.searchsorted(np.sort(times), times) * (self.folds + 1) // max(len(times), 1)
        parts = np.where(period == self.number + 1, TEST, NO_PART)
        parts[period <= self.number] = by_time(times[period <= self.number], (self.validation, 0))
        return parts
