"""Shapley values: what each of a function's columns adds, against a background of rows.

A column that is left out takes a background row's value (Lundberg and Lee 2017). With few columns,
every subset is tried. With more, each background row has one order of the columns and its reverse
(Mitchell et al. 2022). That is exact for effects of single columns and of pairs, and sums exactly.

Axes: N rows, D inputs, C columns, K background rows, M subsets, O outputs.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

MOST_COLUMNS = 500
"""The time for a row grows with the square of the columns."""
_MOST_SUBSETS = 2048  # for one row, over all background rows
_SUBSETS_FOR_ORDERS = 512
_INPUTS_AT_ONCE = 2**23
_DRAWS = 200


class _Plan(NamedTuple):
    """The values of M subsets, each with one background row, are mapped linearly to C values."""

    backgrounds: np.ndarray  # [M], indices
    subsets: np.ndarray  # [M, C], true for the columns that keep the row's value
    coefficients: np.ndarray  # [M, C]


def values(
    function: Callable[[np.ndarray], np.ndarray],
    inputs: np.ndarray,
    background: np.ndarray,
    columns: Sequence[Sequence[int]],
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what each column adds [N, C, O], and the base [O] that it is added to.

    Args:
      function: maps inputs [N, D] to [N, O].
      inputs: [N, D].
      background: [K, D].
      columns: the indices of the inputs that each column makes. Every input is in one column.
    """
    plan = _plan(len(columns), len(background))
    sizes = plan.subsets.sum(axis=1)
    is_empty, is_full = sizes == 0, sizes == len(columns)
    is_mixed = ~is_empty & ~is_full
    column_of_input = np.empty(inputs.shape[1], int)
    for index, places in enumerate(columns):
        column_of_input[places] = index
    is_kept = plan.subsets[is_mixed][:, column_of_input]
    others = background[plan.backgrounds[is_mixed]]

    of_background = function(background)
    added = np.einsum("no,c->nco", function(inputs), plan.coefficients[is_full].sum(axis=0))
    added += plan.coefficients[is_empty].T @ of_background[plan.backgrounds[is_empty]]
    size = max(_INPUTS_AT_ONCE // max(others.size, 1), 1)
    for start in range(0, len(inputs) if len(others) else 0, size):
        mixed = np.where(is_kept[None], inputs[start : start + size, None], others[None])
        outputs = function(mixed.reshape(-1, inputs.shape[1])).reshape(*mixed.shape[:2], -1)
        added[start : start + size] += plan.coefficients[is_mixed].T @ outputs
    return added, of_background.mean(axis=0)


def background(inputs: np.ndarray, num_columns: int, num_continuous: int) -> np.ndarray:
    """Sums up training `inputs` [N, D] in a few rows [K, D], none of which is a training row.

    Of many draws, that with the most usual means is kept. Its continuous inputs are then replaced
    by evenly spread quantiles, in the same order, so columns that go together still do.
    """
    count = int(np.clip(_SUBSETS_FOR_ORDERS // (2 * num_columns), 8, 32))
    draws = np.random.default_rng(0).integers(len(inputs), size=(_DRAWS, count))
    mean = inputs.mean(axis=0)
    rows = inputs[min(draws, key=lambda draw: np.sum((inputs[draw].mean(axis=0) - mean) ** 2))]
    quantiles = np.quantile(inputs[:, :num_continuous], (np.arange(count) + 0.5) / count, axis=0)
    ranks = rows[:, :num_continuous].argsort(axis=0, kind="stable").argsort(axis=0)
    rows[:, :num_continuous] = np.take_along_axis(quantiles, ranks, axis=0)
    return rows


def _plan(count: int, num_backgrounds: int) -> _Plan:
    if 2**count * num_backgrounds <= _MOST_SUBSETS:
        parts = [_all_subsets(count)] * num_backgrounds
        backgrounds = np.arange(num_backgrounds)
    else:
        generator = np.random.default_rng(0)
        repeats = max(_SUBSETS_FOR_ORDERS // (2 * count * num_backgrounds), 1)
        ranks = [generator.permutation(count) for _ in range(num_backgrounds * repeats)]
        parts = [_in_order(each) for rank in ranks for each in (rank, count - 1 - rank)]
        backgrounds = np.arange(len(parts)) // 2 % num_backgrounds
    subsets, coefficients = map(np.concatenate, zip(*parts, strict=True))
    return _Plan(backgrounds.repeat(len(parts[0][0])), subsets, coefficients / len(parts))


def _all_subsets(count: int) -> tuple[np.ndarray, np.ndarray]:
    subsets = np.array([*itertools.product((False, True), repeat=count)])
    shares = np.array([*(1 / (count * math.comb(count - 1, size)) for size in range(count)), 0])
    sizes = subsets.sum(axis=1, keepdims=True)
    return subsets, np.where(subsets, shares[sizes - 1], -shares[sizes])


def _in_order(ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The C + 1 subsets that grow as columns join by their `ranks` [C]. Each adds its step."""
    sizes = np.arange(len(ranks) + 1)[:, None]
    return ranks[None] < sizes, 1.0 * (ranks[None] + 1 == sizes) - (ranks[None] == sizes)
