"""Deciding what a table's target columns ask for, and fitting the target to them."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from haiku_models import findings
from haiku_models.data import labels
from haiku_models.data.tables import (
    builtin,
    cells,
    kinds,
    numbers,
    rounding,
    target_values,
    vocabulary,
)
from haiku_models.data.tables.choose_features import warn_of_merged_spellings
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.options import items
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import Table
from haiku_models.data.tables.targets import ClassTarget, NumberTargets, Scaling, Target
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
    values = columns.numbers(names[0]).values[rows]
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


def _class_text(columns: Columns, name: str) -> pd.Series:
    """Empties the typos, and the dashes and dots unless "-" is a class beside "+"."""
    text = columns.text(name, classes=True).copy()
    text.iloc[target_values.mistyped_classes(columns, name)] = ""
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
    values = target_values.read_numbers(columns, target)[rows]
    values = values[target_values.are_usable(values, target)]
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
    all_vary = (np.nanmax(values, axis=0) > np.nanmin(values, axis=0)).all()
    if spec.target_limits is False and all_vary:  # Limits are how a constant is predicted.
        return target
    return target.with_limits(values, finds_piles=bool(spec.target_limits))


def _warn_of_a_constant(source: str, name: str, value: str) -> None:
    logger.warning(
        "%s: the target %r is always %s in the training rows, so that is what is predicted.",
        *(source, name, value),
    )
