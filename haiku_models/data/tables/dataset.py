"""From a `TableSpec` to training, validation and test arrays.

Axes: N rows of a part, D encoded inputs, T targets.
"""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from haiku_models.data import splits
from haiku_models.data.tables import cells, leaks, vocabulary
from haiku_models.data.tables.choose_features import choose_features
from haiku_models.data.tables.choose_target import choose_target, read_target, target_names
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.encoder import Inputs, TableEncoder
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.spec import TableSpec, items
from haiku_models.data.tables.table import Table
from haiku_models.data.tables.targets import ClassTarget, Scaling
from haiku_models.errors import UsageError, counted, listing

logger = logging.getLogger(__name__)

_COLUMNS_SHOWN = 40


class Part(NamedTuple):
    """The rows of one part."""

    table: Table  # the file that they come from
    rows: np.ndarray  # [N], their row numbers in it
    inputs: np.ndarray  # [N, D]
    targets: np.ndarray  # [N, T] in their own units, or [N] class indices


@dataclasses.dataclass(frozen=True)
class TableDataset:
    """A table, split and encoded. `parts` has no "test" if none was asked for."""

    parts: Mapping[str, Part]
    encoder: TableEncoder
    num_continuous: int
    fingerprints: dict[str, str]  # of each file's content, by its key in the config


def load(
    spec: TableSpec,
    scaling: Scaling = "standard",
    dtype: Any = np.float32,
    encoder: TableEncoder | None = None,
) -> TableDataset:
    """Reads, splits and encodes a table, and says how each column was understood.

    A run that is under way gives the `encoder` that it has. Otherwise one is fitted.
    """
    table = whole(read_table(spec.path, spec.read_options))
    columns = Columns(table, spec.read_options, encoder.conventions if encoder else None)
    names = target_names(table, spec)
    assigned = assign_parts(columns, spec)
    training = np.flatnonzero(assigned == splits.TRAIN)
    check_part(spec, "train", training, table)

    target = encoder.target if encoder else choose_target(columns, spec, names, training, scaling)
    values, usable = read_target(columns, target)
    if encoder is None:
        features, ignored = choose_features(columns, spec, training[usable[training]], names)
        encoder = TableEncoder(features, target, table.names, table.has_header, columns.conventions)
    else:
        ignored = dict.fromkeys(table.names, "as when the run began")

    # Encoded part by part, so that each part is a slice and not a copy.
    own_rows = [np.flatnonzero((assigned == index) & usable) for index in range(len(splits.PARTS))]
    inputs = _encode_whole(encoder, columns, dtype, np.concatenate(own_rows))
    own_inputs = np.split(inputs.values, np.cumsum([len(rows) for rows in own_rows[:-1]]))
    parts, fingerprints = {}, {"data.path": table.fingerprint()}
    for part, rows, encoded in zip(splits.PARTS, own_rows, own_inputs, strict=True):
        if path := getattr(spec, f"{part}_path", None):
            parts[part] = _load_part(path, spec, encoder, dtype)
            fingerprints[f"data.{part}_path"] = parts[part].table.fingerprint()
        elif part != "test" or spec.test_fraction:
            parts[part] = Part(table, rows, encoded, values[rows])
    for part, loaded in parts.items():
        check_part(spec, part, loaded.rows, loaded.table)

    logger.info("%s", _describe(spec, encoder, ignored, parts))
    train = parts["train"]
    leaks.warn_of_giveaways(columns, encoder.features, train.rows, train.targets)
    if any(spec.fractions) and not (spec.time or spec.group):
        leaks.warn_of_a_series(columns, encoder.features, train.rows, train.targets)
    _warn_of_duplicates(parts)
    return TableDataset(parts, encoder, inputs.num_continuous, fingerprints)


def whole(table: Table) -> Table:
    """Refuses a table with rows that could not be split into their cells."""
    if table.broken:
        raise _bad_rows(table, table.broken, "Correct them, or set data.delimiter.")
    return table


def _encode_whole(encoder: TableEncoder, columns: Columns, dtype: Any, rows: np.ndarray) -> Inputs:
    inputs = encoder.encode(columns, dtype, rows)
    if inputs.unreadable:
        raise _bad_rows(
            columns.table,
            {row: "column " + "; column ".join(why) for row, why in inputs.unreadable.items()},
            "Correct or empty those cells. If they mean no value, list them in data.missing; "
            "if the column holds codes, list it in data.categorical.",
        )
    return inputs


def _bad_rows(table: Table, reasons: Mapping[int, str], advice: str) -> UsageError:
    lines = [f"  {table.locate([row])}: {reasons[row]}" for row in sorted(reasons)[:5]]
    more = [f"  and {len(reasons) - len(lines):,} more"] if len(reasons) > len(lines) else []
    head = f"{table.source}: cannot read {counted(len(reasons), 'row')}."
    return UsageError("\n".join([head, *lines, *more, advice]))


def _load_part(path: str, spec: TableSpec, encoder: TableEncoder, dtype: Any) -> Part:
    table = whole(encoder.read(path, spec.read_options))
    columns = encoder.open(table, spec.read_options, with_target=True)
    values, usable = read_target(columns, encoder.target)
    rows = np.flatnonzero(usable)
    return Part(table, rows, _encode_whole(encoder, columns, dtype, rows).values, values[rows])


def assign_parts(columns: Columns, spec: TableSpec) -> np.ndarray:
    """Returns each row's index into `splits.PARTS`."""
    table, fold = columns.table, spec.folding
    if groups := table.columns_named("data.group", items(spec.group)):
        keys = pd.DataFrame({name: columns.text(name).map(vocabulary.fold) for name in groups})
        known = (keys != "").all(axis=1).to_numpy()
        codes = keys[known].groupby(groups, sort=False).ngroup().to_numpy()
        parts = assign_groups(codes, spec) if known.any() else codes
    elif time := table.columns_named("data.time", items(spec.time)):
        times = _read_times(columns, time)
        known = ~np.isnan(times)
        parts = fold.by_time(times[known]) if fold else splits.by_time(times[known], spec.fractions)
    else:
        return assign_groups(np.arange(len(table)), spec)
    if len(dropped := np.flatnonzero(~known)):
        logger.warning(
            "%s: dropped %s with no %s to split by: %s.",
            *(table.source, counted(len(dropped), "row"), "group" if groups else "time"),
            table.locate(dropped),
        )
    assigned = np.full(len(table), splits.NO_PART)
    assigned[known] = parts
    return assigned


def assign_groups(groups: np.ndarray, spec: TableSpec) -> np.ndarray:
    """As `assign_parts`, for `groups` [N] that are numbered in order of first appearance."""
    if spec.folding:
        return spec.folding.by_group(groups)
    return splits.by_group(groups, spec.fractions, spec.split_seed)


def _read_times(columns: Columns, names: list[str]) -> np.ndarray:
    if len(names) > 1:
        raise UsageError(f"data.time: expected one column, got {listing(names)}.")
    table, name = columns.table, names[0]
    kind = columns.kind(name)
    is_number = kind == "number" or (kind == "text" and not len(columns.numbers(name).unreadable))
    read = columns.numbers(name) if is_number else columns.dates(name, in_utc=True)
    if len(read.unreadable):
        reasons = {
            row: f"column {name}: expected a date or a number, got {table.cell(row, name)}"
            for row in read.unreadable.tolist()
        }
        raise _bad_rows(table, reasons, "Write dates as 2024-01-31, or change data.time.")
    return read.values


def check_part(spec: TableSpec, part: str, rows: np.ndarray, table: Table) -> None:
    """Refuses a part with too few of the table's `rows`."""
    if len(rows) < (2 if part == "train" else 1):
        units = "groups" if spec.group else "different times" if spec.time else "rows"
        raise UsageError(
            f"{table.source}: the {part} part gets {counted(len(rows), 'usable row')} of "
            f"{len(table):,}. Give more {units}, or change data.validation_fraction and "
            f"data.{'folds' if spec.folds else 'test_fraction'}."
        )


def _warn_of_duplicates(parts: Mapping[str, Part]) -> None:
    train = parts["train"]
    for name, part in parts.items():
        if part is train:
            continue
        repeated = leaks.repeated_rows((train.inputs, train.targets), (part.inputs, part.targets))
        if repeated.any():
            logger.warning(
                "%s: %d of the %d %s rows repeat a training row (%s), which can flatter the "
                "score. Remove duplicates, or keep them together with data.group.",
                *(part.table.source, repeated.sum(), len(repeated), name),
                part.table.locate(part.rows[repeated]),
            )


def _describe(
    spec: TableSpec, encoder: TableEncoder, ignored: Mapping[str, str], parts: Mapping[str, Part]
) -> str:
    target = encoder.target
    if isinstance(target, ClassTarget):
        about = "classification: " + listing([cells.quoted(value) for value in target.classes])
    else:
        about = "regression" + ("" if target.transform == "none" else f", {target.transform} scale")
    roles = dict.fromkeys(target.names, ("target", about))
    roles |= {name: ("ignored", why) for name, why in ignored.items() if name not in roles}
    roles |= {feature.name: (feature.kind, feature.describe()) for feature in encoder.features}
    shown = set(list(roles)[:_COLUMNS_SHOWN])
    width = min(max(map(len, shown)), 30)
    lines = [
        f"  {name:<{width}}  {roles[name][0]:<8}  {roles[name][1]}"
        for name in encoder.columns
        if name in shown
    ]
    if len(roles) > len(shown):
        lines.append(f"  and {len(roles) - len(shown):,} more; see the run's preprocessing.json")
    how = "by group" if spec.group else "by time" if spec.time else "at random"
    sizes = ", ".join(f"{len(part.rows):,} {name}" for name, part in parts.items())
    split = f", split {how}" if any(spec.fractions) else ""
    return "\n".join([f"{spec.path}: {sizes} rows{split}.", *lines])
