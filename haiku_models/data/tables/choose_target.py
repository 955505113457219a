"""Deciding what a table's target columns ask for, and reading their values."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from haiku_models import findings
from haiku_models.data import labels
from haiku_models.data.tables import builtin, cells, kinds, numbers, rounding, totals, vocabulary
from haiku_models.data.tables.choose_features import warn_of_merged_spellings
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.options import items
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import Table
from haiku_models.data.tables.targets import (
    TRANSFORMS,
    AnyTarget,
    ClassTarget,
    NumberTargets,
    Scaling,
    SeparateTargets,
    Target,
)
from haiku_models.errors import UsageError, counted, listing

logger = findings.logger(__name__)

MAX_CLASSES = 1000
FEW_VALUES = 20
CLASS_NAMES = ("class", "label", "category")


def target_names(table: Table, spec: TableSpec) -> list[str]:
    """Returns the target columns."""
    wanted = items(spec.target) or items(builtin.usual_settings(spec.path).get("target"))
    if not wanted:
        raise UsageError(
            f"data.target: say which column of {table.source} to predict, with "
            f"--config.data.target=NAME. It has {listing([repr(n) for n in table.names], 30)}."
        )
    return table.columns_named("data.target", wanted)


def choose_target(
    columns: Columns,
    spec: TableSpec,
    names: Sequence[str],
    rows: np.ndarray,
    scaling: Scaling,
    keeps_gaps: bool = False,
) -> Target:
    """Fits the target to the training `rows`; the other rows' labels are not used.

    With `keeps_gaps`, a row needs only one of several targets.
    """
    if choose_task(columns, spec, names, rows) == "regression":
        return _fit_numbers(columns, spec, names, rows, scaling, keeps_gaps and len(names) > 1)
    if len(names) > 1:
        raise UsageError(
            f"data.target: classification takes one column, got {listing(names)}. Train a run for "
            "each, or set data.task=regression if they are numbers."
        )
    if spec.target_transform or spec.target_bounds:
        raise UsageError(
            f"data.target_transform and data.target_bounds are for regression, but {names[0]!r} is "
            "read as classes. Unset them, or set data.task=regression."
        )
    return _fit_classes(columns, names[0], rows, fewest=1 if spec.task else 2)


def read_target(
    columns: Columns, target: Target, *, masks_missing: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Returns every row's target, and [N] whether it is usable. Warns of unusable rows.

    Numbers come as [N, T] in their own units, and classes as [N] indices: -1 for a class that
    the training rows lack. With `masks_missing`, only mistyped labels are reported.
    """
    table = columns.table
    if isinstance(target, ClassTarget):
        values = columns.lookup(target.names[0], target.classes)
        strays = _mistyped_classes(columns, target.names[0])
        values[strays[values[strays] < 0]] = vocabulary.MISSING
        usable = values != vocabulary.MISSING
        values = np.maximum(values, vocabulary.UNSEEN)
        unseen = np.flatnonzero(usable & (values < 0))
        if len(unseen):
            logger.warning(
                "%s, %s: no training row has the class of these rows, so they count as mistakes.",
                *(table.source, table.locate(unseen)),
            )
        mistyped = {target.names[0]: strays[~usable[strays]]}
    else:
        values = _number_values(columns, target)
        usable = _are_usable(values, target)
        mistyped = {name: columns.numbers(name, None).unreadable for name in target.names}
    named = [
        f"{table.locate([row])} has {table.cell(row, name)} in column {name!r}"
        for name, rows in mistyped.items()
        for row in rows.tolist()
    ]
    if named and (masks_missing or (isinstance(target, NumberTargets) and target.allows_gaps)):
        logger.warning("%s: %s. That counts as no label.", table.source, listing(named, 5))
        named = []
    if not masks_missing and len(dropped := np.flatnonzero(~usable)):
        logger.warning(
            "%s: dropped %s without a usable target: %s.%s",
            *(table.source, counted(len(dropped), "row"), table.locate(dropped)),
            f" Expected a number, but {listing(named, 5)}."
            if named
            else _missing_class_advice(table, target, dropped),
        )
    return values, usable


def read_named(
    columns: Columns, target: AnyTarget, names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """As `read_target`, from the columns `names`. Separate targets need only one label a row."""
    if not isinstance(target, SeparateTargets):
        return read_target(columns, dataclasses.replace(target, names=names))
    each = []
    for column, name in zip(target.columns, names, strict=True):
        renamed = dataclasses.replace(column, names=[name])
        values, usable = read_target(columns, renamed, masks_missing=len(names) > 1)
        each.append(np.where(usable, values.reshape(-1), np.nan))
    values = np.stack(each, axis=1)
    is_empty = np.isnan(values).all(axis=1)
    if len(names) > 1 and is_empty.any():
        table = columns.table
        dropped = np.flatnonzero(is_empty)
        logger.warning(
            "%s: dropped %s with no label at all: %s.",
            *(table.source, counted(len(dropped), "row"), table.locate(dropped)),
        )
    return values, ~is_empty


def subtotal_rows(columns: Columns, names: Sequence[str], table: Table) -> np.ndarray:
    """Finds and reports the rows of the whole `table` that only sum up a target's rows above."""
    rows = totals.labelled_rows(table)
    if not len(rows) or not columns.holds_numbers(names[0]):
        return rows[:0]
    rows = rows[totals.are_subtotals(columns.numbers(names[0]).values, rows)]
    if len(rows):
        logger.warning("%s: dropped the subtotals in %s.", table.source, table.locate(rows))
    return rows


def _missing_class_advice(table: Table, target: Target, dropped: np.ndarray) -> str:
    """Offers the key that keeps rows whose class was taken for a spelling of "missing"."""
    if not isinstance(target, ClassTarget):
        return ""
    words = [word for word in table.text(target.names[0]).iloc[dropped].unique() if word.strip()]
    quoted = listing([cells.quoted(word) for word in words], 3)
    return f" If {quoted} is a class, list it in data.not_missing." if words else ""


def choose_task(columns: Columns, spec: TableSpec, names: Sequence[str], rows: np.ndarray) -> str:
    """Returns `data.task`, or else the task that the training `rows` of the targets suggest."""
    if spec.task:
        return spec.task
    usual = builtin.usual_settings(spec.path)
    if items(usual.get("target")) == list(names):
        return usual["task"]
    categorical = columns.table.columns_named("data.categorical", items(spec.categorical))
    if any(name in categorical or not _is_quantity(columns, name) for name in names):
        return "classification"
    if len(names) > 1 or spec.target_transform or spec.target_bounds:
        return "regression"
    values = columns.numbers(names[0], None).values[rows]
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) > FEW_VALUES or (distinct % 1).any():
        return "regression"
    if len(distinct) == 2 or names[0].casefold() in CLASS_NAMES:
        return "classification"
    logger.info(
        "%r holds only %d different whole numbers. It is predicted as a number; if they are "
        "classes, set data.task=classification.",
        *(names[0], len(distinct)),
    )
    return "regression"


def _is_quantity(columns: Columns, name: str) -> bool:
    """A few values like "3 days" are categories as an input, but numbers as a target."""
    if columns.holds_numbers(name):
        return True
    texts = columns.text(name).drop_duplicates()
    if texts.str.fullmatch("[0-9]*").all():
        logger.info("%r is read as codes. If it is a number, set data.task=regression.", name)
    return kinds.are_spaced(texts) and not len(columns.numbers(name).unreadable)


def _mistyped_classes(columns: Columns, name: str) -> np.ndarray:
    """The rows with a word among numbered classes, if they are too few to be a class themselves."""
    rows = columns.numbers(name, None).unreadable if columns.holds_numbers(name) else np.arange(0)
    return rows if len(rows) <= max(len(columns.table) // 200, 2) else rows[:0]


def _class_text(columns: Columns, name: str) -> pd.Series:
    text = columns.text(name, classes=True).copy()
    text.iloc[_mistyped_classes(columns, name)] = ""
    return text if (text == "+").any() else text.mask(text.str.fullmatch(r"[-.\u2013\u2014]+"), "")


def _fit_classes(columns: Columns, name: str, rows: np.ndarray, fewest: int) -> ClassTarget:
    source = columns.table.source
    text = _class_text(columns, name).iloc[rows]
    counts, merged = vocabulary.count_values(text[text != ""])
    total = sum(counts.values())
    if not fewest <= len(counts) <= min(MAX_CLASSES, max(total / 2, FEW_VALUES)):
        raise UsageError(
            f"{source}: the target {name!r} has {counted(len(counts), 'different value')} in "
            f"{counted(total, 'training row')} ({listing([cells.quoted(v) for v in counts], 3)}). "
            f"Expected numbers, or 2 to {MAX_CLASSES:,} classes that repeat. Check data.target."
        )
    warn_of_merged_spellings(source, name, merged)
    if len(counts) == 1:
        _warn_of_a_constant(source, name, cells.quoted(*counts))
    singletons = [cells.quoted(value) for value, count in counts.items() if count == 1]
    if singletons:
        logger.warning("%s: in %r, only one training row is %s.", source, name, listing(singletons))
    classes = sorted(counts, key=lambda value: (vocabulary.fold(value), -counts[value]))
    as_numbers = numbers.parse(pd.Series(classes, dtype="str"), ".").values
    classes = [classes[index] for index in as_numbers.argsort(kind="stable")]
    label_type = "text" if name in columns.table.strings else labels.type_of(classes)
    return ClassTarget([name], classes, label_type)


def _fit_numbers(
    columns: Columns,
    spec: TableSpec,
    names: Sequence[str],
    rows: np.ndarray,
    scaling: Scaling,
    allows_gaps: bool,
) -> NumberTargets:
    source = columns.table.source
    transform = spec.target_transform or ("logit" if spec.target_bounds else "none")
    bounds = list(spec.target_bounds or (0.0, 1.0))
    target = NumberTargets(list(names), transform, bounds, allows_gaps=allows_gaps)
    values = _number_values(columns, target)[rows]
    values = values[_are_usable(values, target)]
    is_empty = np.isnan(values).all(axis=0)
    if is_empty.any():
        empty = listing([repr(name) for name in itertools.compress(names, is_empty)])
        raise UsageError(
            f"{source}: the target {empty} holds no number in the training rows, so there is "
            "nothing to learn by regression. Check data.target and data.task."
        )
    for name, column in zip(names, values.T, strict=True):
        if rounding.is_constant(column[~np.isnan(column)]):
            column[:] = np.nanmedian(column)
            _warn_of_a_constant(source, name, f"{column[0]:g}")
    target = target.fit(values, scaling)
    if (
        spec.target_limits is False
        and (np.nanmax(values, axis=0) > np.nanmin(values, axis=0)).all()
    ):
        return target
    return target.with_limits(values, finds_piles=bool(spec.target_limits))


def _are_usable(values: np.ndarray, target: NumberTargets) -> np.ndarray:
    is_known = ~np.isnan(values)
    return is_known.any(axis=1) if target.allows_gaps else is_known.all(axis=1)


def _warn_of_a_constant(source: str, name: str, value: str) -> None:
    logger.warning(
        "%s: the target %r is always %s in the training rows, so that is what is predicted.",
        *(source, name, value),
    )


def _number_values(columns: Columns, target: NumberTargets) -> np.ndarray:
    table = columns.table
    values = np.stack([columns.numbers(name, None).values for name in target.names], axis=1)
    refused = ~np.isnan(values) & ~target.allows(values)
    for name, column in zip(target.names, refused.T, strict=True):
        rows = np.flatnonzero(column)
        if len(rows):
            raise UsageError(
                f"{table.source}, {table.locate(rows)}: the {target.transform} transform needs "
                f"{name!r} to be {TRANSFORMS[target.transform].domain}, got "
                f"{table.cell(rows[0], name)}. Correct that, or change data.target_transform."
            )
    return values
