"""Comparing the records of two runs whose arrays are laid out differently: split or reordered."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from haiku_models.battery import arrays, tolerance
from haiku_models.battery.locating import Judge
from haiku_models.battery.recording import Event, Record


def joined(parts: Record, whole: Record) -> Record:
    """Makes, of the record of a batch that was split over devices, one like the `whole` batch's.

    Each device must differentiate its own mean loss, and the devices' gradients be averaged.
    """
    result = {}
    for event, pieces, wanted in _by_lane(parts, whole):
        axes = np.flatnonzero(np.not_equal(pieces[0].shape, wanted.shape))
        if len(axes) == 0 and arrays.is_float(wanted):
            result[event] = np.asarray(arrays.numbers(pieces).mean(axis=0), wanted.dtype)
        elif len(axes) == 1:
            array = np.concatenate(pieces, axes[0])
            result[event] = (array / len(pieces)).astype(array.dtype) if event.backward else array
    return result


def joined_in_time(parts: Record, whole: Record) -> Record:
    """As `joined`, for a sequence that was given in pieces. What it leaves behind is the last's."""
    result = {}
    for event, pieces, wanted in _by_lane(_counted_by_lane(parts), whole):
        axes = np.flatnonzero(np.not_equal(pieces[0].shape, wanted.shape))
        if len(axes) == 0 and event.site.role in ("output", "new state"):
            result[event] = pieces[-1]
        elif len(axes) == 1 and sum(x.shape[axes[0]] for x in pieces) == wanted.shape[axes[0]]:
            result[event] = np.concatenate(pieces, axes[0])
    return result


def _counted_by_lane(record: Record) -> Record:
    """Numbers each lane's calls from 0. A piece of another length is traced anew, and counts on."""
    firsts: dict[tuple[int, str, str], int] = {}
    result = {}
    for event in sorted(record, key=lambda event: event.site.call):
        method, number = event.site.call
        first = firsts.setdefault((event.lane, event.site.module, method), number)
        site = dataclasses.replace(event.site, call=(method, number - first))
        result[event._replace(site=site)] = record[event]
    return result


def _by_lane(parts: Record, whole: Record) -> Iterator[tuple[Event, list[np.ndarray], np.ndarray]]:
    """Yields each event of `whole` with its array in each lane of `parts`, and with its own."""
    lanes: dict[Event, dict[int, np.ndarray]] = collections.defaultdict(dict)
    for event, array in parts.items():
        lanes[event._replace(lane=0)][event.lane] = array
    for event, wanted in whole.items():
        pieces = [piece for _, piece in sorted(lanes[event].items())]
        if pieces and pieces[0].ndim == wanted.ndim:
            yield event, pieces, wanted


def in_any_order(
    expected: np.ndarray, found: np.ndarray, relative: float, nudged: Sequence[np.ndarray]
) -> tolerance.Gap | None:
    """A `Judge` for arrays that hold the same values, laid out in a way that is not known."""
    if not arrays.is_float(expected):  # Indices are rightly others in another layout.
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
