"""Dividing examples of any kind into parts, and checking the parts.

Axes: N examples.
"""

import itertools
import logging
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from haiku_models.data import splits
from haiku_models.data.examples import Examples
from haiku_models.data.tables import vocabulary
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.options import items
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import bad_rows
from haiku_models.errors import UsageError, counted, listing

logger = logging.getLogger(__name__)

_MOST_NAMED = 100
_COPIES_NAMED = 5


def assign(examples: Examples, spec: TableSpec, *, largest_first: bool = False) -> np.ndarray:
    """Returns [N] indices into `splits.PARTS`. An unreadable example gets `splits.NO_PART`.

    With `largest_first`, the rarest groups are held out, in place of random groups.
    """
    readable = examples.is_readable
    rows = examples.rows[readable]
    assigned = np.full(len(examples), splits.NO_PART)
    if examples.groups is not None:
        groups = pd.factorize(examples.groups[rows])[0]
        if largest_first and not spec.folds:
            assigned[readable] = splits.largest_groups_first(groups, spec.fractions)
        else:
            assigned[readable] = assign_groups(groups, spec)
    elif examples.columns is not None:
        assigned[readable] = assign_rows(examples.columns, spec)[rows]
    else:
        assigned[readable] = assign_groups(np.arange(len(rows)), spec)
    return assigned


def assign_rows(columns: Columns, spec: TableSpec) -> np.ndarray:
    """Returns each of a table's rows' index into `splits.PARTS`, or `splits.NO_PART`."""
    table = columns.table
    fold = spec.folding
    groups = table.columns_named("data.group", items(spec.group))
    time = table.columns_named("data.time", items(spec.time))
    if groups:
        keys = pd.DataFrame({name: columns.text(name).map(vocabulary.fold) for name in groups})
        known = (keys != "").all(axis=1).to_numpy()
        codes = keys[known].groupby(groups, sort=False).ngroup().to_numpy()
        parts = assign_groups(codes, spec) if known.any() else codes
    elif time:
        times = _read_times(columns, time)
        known = ~np.isnan(times)
        parts = fold.by_time(times[known]) if fold else splits.by_time(times[known], spec.fractions)
    else:
        return assign_groups(np.arange(len(table)), spec)
    dropped = np.flatnonzero(~known)
    if len(dropped):
        logger.warning(
            "%s: dropped %s with no %s to split by: %s.",
            *(table.source, counted(len(dropped), "row"), "group" if groups else "time"),
            table.locate(dropped),
        )
    assigned = np.full(len(table), splits.NO_PART)
    assigned[known] = parts
    return assigned


def assign_groups(groups: np.ndarray, spec: TableSpec) -> np.ndarray:
    """As `assign_rows`, for `groups` [N] that are numbered in order of first appearance."""
    if spec.folding:
        return spec.folding.by_group(groups)
    return splits.by_group(groups, spec.fractions, spec.split_seed)


def _read_times(columns: Columns, names: list[str]) -> np.ndarray:
    if len(names) > 1:
        raise UsageError(f"data.time: expected one column, got {listing(names)}.")
    table = columns.table
    (name,) = names
    kind = columns.kind(name)
    is_number = kind == "number" or (kind == "text" and not len(columns.numbers(name).unreadable))
    read = columns.numbers(name) if is_number else columns.dates(name, in_utc=True)
    if len(read.unreadable):
        reasons = {
            row: f"column {name}: expected a date or a number, got {table.cell(row, name)}"
            for row in read.unreadable.tolist()
        }
        raise bad_rows(table, reasons, "Write dates as 2024-01-31, or change data.time.")
    return read.values


def check_size(part: str, count: int, whole: Examples, spec: TableSpec, noun: str) -> None:
    """Refuses a part that gets too few examples: `count` of the `whole` file's."""
    if count < (2 if part == "train" else 1):
        units = "groups" if spec.group else "different times" if spec.time else f"{noun}s"
        keys = (
            "data.validation_fraction"
            if whole.groups is None
            else "data.split, data.validation_fraction"
        )
        raise UsageError(
            f"{whole.source}: the {part} part gets {counted(count, f'usable {noun}')} of "
            f"{len(whole):,}, which are too few to split. Give more {units}, or change "
            f"{keys} and data.{'folds' if spec.folds else 'test_fraction'}."
        )


def report_unreadable(files: Collection[Examples], noun: str, skip: bool) -> None:
    """Refuses the examples that cannot be used, or with `skip` only warns of them."""
    bad = [(file, row) for file in files for row in sorted(file.errors)]
    if not bad:
        return
    lines = [f"\n  {file.locate(row)} {file.errors[row]}" for file, row in bad[:_MOST_NAMED]]
    if len(bad) > _MOST_NAMED:
        lines.append(f"\n  and {len(bad) - _MOST_NAMED:,} more")
    total = sum(len(file.errors) + int(file.is_readable.sum()) for file in files)
    named = f"{len(bad):,} of {counted(total, noun)}:{''.join(lines)}"
    if any(file.columns and not file.is_readable.any() for file in files):
        raise UsageError(f"Cannot use {named}\nCheck data.column.")
    if not skip:
        raise UsageError(
            f"Cannot use {named}\nMend or remove them, or give --config.data.skip_corrupt to "
            "leave them out."
        )
    logger.warning("Leaving out %s", named)


def warn_of_copies(parts: Mapping[str, Examples], noun: str) -> None:
    """Copies are kept, as public benchmarks have them, but they flatter a score."""
    digests = {
        name: pd.Series(part.digests[part.rows])
        for name, part in parts.items()
        if part.digests is not None
    }
    for earlier, later in itertools.combinations(digests, 2):
        copies = np.flatnonzero(digests[later].isin(digests[earlier]))
        if not len(copies):
            continue
        part = parts[later]
        pairs = []
        for index in copies[:_COPIES_NAMED]:
            original = np.argmax(digests[earlier].to_numpy() == digests[later][index])
            ids = (
                part.name(int(part.rows[index])),
                parts[earlier].name(parts[earlier].rows[original]),
            )
            pairs.append("{} = {}".format(*ids))
        logger.warning(
            "%s: %s of the %s %s %ss repeat a %s %s, which can flatter the score. The "
            "first is %s. Copies by id: %s. Remove duplicates%s.",
            *(part.source, f"{len(copies):,}", f"{len(part):,}", later, noun),
            *("training" if earlier == "train" else earlier, noun),
            part.locate(int(part.rows[copies[0]])).removeprefix(f"{part.source}, "),
            ", ".join(pairs) + ", ..." * (len(copies) > _COPIES_NAMED),
            ", or keep them together with data.group" if part.columns else "",
        )


def describe(parts: Mapping[str, Examples], spec: TableSpec, noun: str, how: str = "") -> str:
    """Says how large the parts are, and `how` they were made if `spec` does not tell."""
    how = "by group" if spec.group else "by time" if spec.time else how or "at random"
    sizes = ", ".join(f"{len(part):,} {name}" for name, part in parts.items())
    split = f", split {how}" if any(spec.fractions) else ""
    return f"{spec.path}: {sizes} {noun}s{split}."
