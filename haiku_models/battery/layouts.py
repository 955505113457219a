"""Compares the records of two runs whose arrays are laid out differently: split or reordered."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from haiku_models.battery import arrays, tolerance
from haiku_models.battery.locating import Judge
from haiku_models.battery.recording import Event, Record


def joined(parts: Record, whole: Record) -> Record:
    """Joins the record of a batch split over devices, to match the `whole` batch's record.

    It assumes that each device differentiates its local mean loss, and gradients are averaged.
    """
    result = {}
    for event, pieces, target in _by_shard(parts, whole):
        axes = np.flatnonzero(np.not_equal(pieces[0].shape, target.shape))
        if len(axes) == 0 and arrays.is_float(target):
            result[event] = np.asarray(arrays.numbers(pieces).mean(axis=0), target.dtype)
        elif len(axes) == 1:
            array = np.concatenate(pieces, axes[0])
            result[event] = (array / len(pieces)).astype(array.dtype) if event.backward else array
    return result


def joined_in_time(parts: Record, whole: Record) -> Record:
    """As `joined`, for a sequence given in pieces. The final state is the last piece's."""
    result = {}
    for event, pieces, target in _by_shard(_counted_by_shard(parts), whole):
        axes = np.flatnonzero(np.not_equal(pieces[0].shape, target.shape))
        if len(axes) == 0 and event.site.role in ("output", "new state"):
            result[event] = pieces[-1]
        elif len(axes) == 1 and sum(x.shape[axes[0]] for x in pieces) == target.shape[axes[0]]:
            result[event] = np.concatenate(pieces, axes[0])
    return result


def _counted_by_shard(record: Record) -> Record:
    """Renumbers each shard's calls from 0, as retracing for a new length continues the count."""
    firsts: dict[tuple[int, str, str], int] = {}
    result = {}
    for event in sorted(record, key=lambda event: event.site.call):
        method, number = event.site.call
        first = firsts.setdefault((event.shard, event.site.module, method), number)
        site = dataclasses.replace(event.site, call=(method, number - first))
        result[event._replace(site=site)] = record[event]
    return result


def _by_shard(parts: Record, whole: Record) -> Iterator[tuple[Event, list[np.ndarray], np.ndarray]]:
    """Yields each event of `whole`, its array in each shard of `parts`, and its whole array."""
    shards: dict[Event, dict[int, np.ndarray]] = collections.defaultdict(dict)
    for event, array in parts.items():
        shards[event._replace(shard=0)][event.shard] = array
    for event, target in whole.items():
        pieces = [piece for _, piece in sorted(shards[event].items())]
        if pieces and pieces[0].ndim == target.ndim:
            yield event, pieces, target


def in_any_order(
    expected: np.ndarray, found: np.ndarray, relative: float, nudged: Sequence[np.ndarray]
) -> tolerance.Gap | None:
    """A `Judge` for arrays that hold the same values, in an unknown layout."""
    if not arrays.is_float(expected):  # Indices are expected to differ in another layout.
        return None
    direct = tolerance.gap(expected, found, relative, nudged)
    if direct is None or expected.shape != found.shape:
        return None
    first, second, *moved = (np.sort(array, axis=None) for array in (expected, found, *nudged))
    return tolerance.gap(first, second, relative, moved) and direct


def by_rows(size: int) -> Judge:
    """A `Judge` for a batch of `size` rows that was split. Only a merged axis may be reordered."""

    def judge(
        expected: np.ndarray, found: np.ndarray, relative: float, nudged: Sequence[np.ndarray]
    ) -> tolerance.Gap | None:
        has_rows = arrays.is_float(expected) and expected.shape[:1] == (size,)
        return (tolerance.gap if has_rows else in_any_order)(expected, found, relative, nudged)

    return judge
