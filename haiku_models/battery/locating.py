"""Finds the first wrong array in the record of a run."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from haiku_models.battery import arrays, tolerance
from haiku_models.battery.recording import Event, Record

Judge = Callable[[np.ndarray, np.ndarray, float, Sequence[np.ndarray]], tolerance.Gap | None]
"""As `tolerance.gap`, for arrays inside a model that need not be equal entry for entry."""


class Place(NamedTuple):
    """Where a fault begins.

    Attributes:
      module: the module at fault, if any.
      text: the direction, the array, and what is wrong with it.
      event: the first wrong value.
    """

    module: str | None
    text: str
    event: Event


def first_difference(
    expected: Record,
    found: Record,
    nudged: Sequence[Record],
    relative: float,
    judge: Judge = tolerance.gap,
) -> Place | None:
    """Compares the events that both records have: forward first, since gradients follow from it."""
    if judge is tolerance.gap:
        expected, *nudged = (_with_repeats(record, found) for record in (expected, *nudged))
    for backward in (False, True):
        wrong = {}
        for event, array in expected.items():
            if event.backward == backward and event in found:
                moved = [record[event] for record in nudged if event in record]
                if gap := judge(array, arrays.to_host(found[event]), relative, moved):
                    wrong[event] = gap.text
        if wrong:
            return _earliest(wrong, expected)
    return None


def first_not_finite(record: Record) -> Place | None:
    """Returns the first NaN or infinity, except inputs that a module turns into finite outputs."""
    repaired = _repaired_inputs(record)
    minus_is_mask = any((array == -np.inf).any() for _, array in repaired)
    wrong = {
        event: text
        for event, array in record.items()
        if (text := not_finite(array, allow_minus_infinity=minus_is_mask and not event.backward))
    }
    last_repaired = max((order for order, _ in repaired), default=0)
    later = {e: text for e, text in wrong.items() if e.backward or e.site.order > last_repaired}
    return _earliest(later or wrong, record) if wrong else None


def not_finite(array: np.ndarray, allow_minus_infinity: bool = False) -> str | None:
    """Says which entries of a host array are NaN or infinite, if any are."""
    values = arrays.numbers(array)
    bad = ~np.isfinite(values)
    if allow_minus_infinity and not bad.all():
        bad &= values != -np.inf
    if not bad.any():
        return None
    index = tolerance.first_index(bad)
    if not index:
        return f"is {values[index]}"
    count = f"{int(bad.sum()):,} of {bad.size:,} entries are not finite"
    return f"has {values[index]} at {list(index)} ({count})"


def _with_repeats(record: Record, other: Record) -> Record:
    """Duplicates the events that `other` has twice, as under remat: both must match.

    The events then take `other`'s order, as XLA may run the repeated pass first.
    """
    counts, other_counts = (collections.Counter(event[:3] for event in r) for r in (record, other))
    repeats = {
        event._replace(visit=event.visit + counts[event[:3]]): array
        for event, array in record.items()
        if other_counts[event[:3]] == 2 * counts[event[:3]]
    }
    both = record | repeats
    return {event: both[event] for event in other if event in both} if repeats else record


def _earliest(wrong: Mapping[Event, str], record: Record) -> Place:
    """Picks the first event to arrive. XLA may reorder independent work, so code order decides."""
    visits = collections.Counter(event[:3] for event in record)

    def stage(event: Event) -> tuple[bool, int, int]:
        return event.backward, event.visit, visits[event[:3]]

    arrived = next(iter(wrong))
    sign = -1 if arrived.backward else 1
    same_stage = (event for event in wrong if stage(event) == stage(arrived))
    first = min(same_stage, key=lambda event: (sign * event.site.order, event.shard))
    module, array = first.site.blame(first.backward)
    direction = "backward" if first.backward else "forward"
    when = f", on visit {first.visit + 1} of {visits[first[:3]]}" if visits[first[:3]] > 1 else ""
    return Place(module, f"{direction}{when}, {array} {wrong[first]}", first)


def _repaired_inputs(record: Record) -> list[tuple[int, np.ndarray]]:
    """Finds non-finite inputs of calls with finite outputs, each with the order of the output."""
    inputs = []
    ends: dict[object, float] = {}
    for (site, backward, _, _), array in record.items():
        call = site.module, site.call
        if backward or not arrays.is_float(array):
            continue
        finite = np.isfinite(array).all()
        if site.role == "input" and not finite:
            inputs.append((call, array))
        elif site.role == "output":
            ends[call] = max(ends.get(call, 0), site.order if finite else np.inf)
    return [(int(ends[call]), array) for call, array in inputs if ends.get(call, np.inf) < np.inf]
