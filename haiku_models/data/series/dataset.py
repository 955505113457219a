"""The training table of a forecast: its columns' roles, its seasons, and its split by time.

Axes: N rows.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from haiku_models import findings
from haiku_models.data.series import layout as layouts
from haiku_models.data.series import times
from haiku_models.data.series.calendar import Calendar
from haiku_models.data.series.layout import Layout
from haiku_models.data.series.panel import Panel
from haiku_models.data.series.rows import Rows
from haiku_models.data.series.spec import SeriesSpec
from haiku_models.data.series.times import Clock
from haiku_models.data.tables import choose_features, choose_target, summary
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.encoder import Feature, TableEncoder
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.options import items
from haiku_models.data.tables.table import loose_name, whole
from haiku_models.data.tables.targets import NumberTargets
from haiku_models.errors import UsageError, counted, listing, require

logger = findings.logger(__name__)

_FEWEST_TIMES = 8
_LEAST_HORIZONS = 1.5  # in a part, so that it has several origins
_MOST_HELD_OUT = 0.25  # of the values, by a part that grows to that length
_MANY_GAPS = 0.1
_MOST_GAPS = 0.98


class Split(NamedTuple):
    """The first ticks of the validation part and of the test part, and the tick after the data."""

    validation: int
    test: int
    end: int


class Loaded(NamedTuple):
    """What `load` found."""

    layout: Layout
    panel: Panel
    split: Split
    fingerprint: str


def load(spec: SeriesSpec, stored: Mapping[str, Any] | None = None) -> Loaded:
    """Reads `spec.path`. A resumed run gives its `stored` layout."""
    assert spec.path is not None
    options = spec.table.read_options
    table = whole(read_table(spec.path, options))
    layout = Layout.from_json(stored) if stored else None
    columns = Columns(table, options, layout.encoder.conventions if layout else None)
    key_names = table.columns_named("data.series", items(spec.series))
    clock = layout.clock if layout else Clock.fit(columns, _time_names(columns, spec, key_names))
    target = _target_name(columns, spec, [*key_names, *clock.names])
    rows = Rows.read(columns, clock, key_names)
    values = layouts.target_values(rows, target)
    is_known = ~np.isnan(values)
    longest = np.bincount(rows.series[is_known]).max()
    if longest < _FEWEST_TIMES:
        raise UsageError(
            f"{table.source}: expected a series of {_FEWEST_TIMES} values or more, but the longest "
            f"has {longest}. Check data.series and data.time."
        )
    if layout:
        calendar = layout.calendar
    else:
        calendar = Calendar.fit(rows.times, rows.gaps, are_dates=clock.are_dates)
    if spec.horizon is None:
        raise UsageError(
            f"data.horizon: say how many steps to forecast, with --config.data.horizon=N. "
            f"{table.source} has {calendar}."
        )
    ticks = rows.ticks(calendar)[0]
    split = _split(ticks[is_known], spec)
    if layout is None:
        layout = _fit_layout(rows, is_known & (ticks < split.validation), target, calendar, spec)
    panel = layout.panel(rows, values)
    _check_lengths(panel, layout, table.source)
    _warn_of_similar_names(rows)
    return Loaded(layout, panel, split, table.fingerprint())


def known_ahead(layout: Layout, spec: SeriesSpec) -> list[str] | None:
    """The changing inputs that `data.known_ahead` names; None if that key is not set."""
    if spec.known_ahead is None:
        return None
    by_loose_name = {loose_name(name): name for name in layout.encoder.columns}
    wanted = [loose_name(name) for name in items(spec.known_ahead)]
    expected = f"some of {listing(layout.covariates.layouts[0]) or 'the inputs, but none changes'}"
    is_input = {*wanted} <= {*by_loose_name} - {loose_name(layout.encoder.target.names[0])}
    require(is_input, "data.known_ahead", expected, spec.known_ahead)
    return [name for name in layout.covariates.layouts[0] if loose_name(name) in wanted]


def _time_names(columns: Columns, spec: SeriesSpec, key_names: Sequence[str]) -> list[str]:
    """`data.time`; or else the only date, with the only time of day if a series repeats a date."""
    table = columns.table
    if items(spec.time):
        return table.columns_named("data.time", items(spec.time))
    dates = [name for name in table.names if columns.kind(name) == "date"]
    if len(dates) != 1:
        raise UsageError(
            f"data.time: say which column of {table.source} has the times, with "
            f"--config.data.time=NAME. It has {listing([repr(n) for n in table.names], 30)}."
        )
    texts = (name for name in table.names if columns.kind(name) == "text")
    of_day = [name for name in texts if not np.isnan(times.shares_of_day(columns, name)).any()]
    repeats_dates = table.frame.duplicated([*dates, *key_names]).any()
    return dates + of_day if len(of_day) == 1 and repeats_dates else dates


def _target_name(columns: Columns, spec: SeriesSpec, taken: Sequence[str]) -> str:
    """`data.target`, or else the only column that is left."""
    table = columns.table
    require(len({*taken}) == len(taken), "data.series", "other columns than data.time", spec.series)
    others = [name for name in table.names if name not in taken and not table.is_blank(name)]
    if not items(spec.target) and len(others) == 1:
        return others[0]
    names = choose_target.target_names(table, spec.table)
    expected = "one column. For several, melt the table and name each series in data.series"
    require(len(names) == 1, "data.target", expected, names)
    require(names[0] not in taken, "data.target", "no column of times or series", names[0])
    return names[0]


def _split(ticks: np.ndarray, spec: SeriesSpec) -> Split:
    """Cuts all series at the same times, given the `ticks` [N] of their values.

    Each part has its share of the values, or more if the horizon needs more.
    """
    assert spec.horizon is not None
    ticks = np.sort(ticks)
    cuts = [int(ticks[-1]) + 1]
    for share in (spec.test_fraction, spec.validation_fraction):
        stop = np.searchsorted(ticks, cuts[-1])
        places = [stop - math.ceil(part * len(ticks)) for part in (share, _MOST_HELD_OUT)]
        by_share, earliest = ticks[np.clip(places, 0, len(ticks) - 1)]
        cut = min(by_share, max(cuts[-1] - math.ceil(_LEAST_HORIZONS * spec.horizon), earliest))
        cuts.append(int(cut) if share else cuts[-1])
    if len(np.unique(ticks[ticks < cuts[-1]])) < 2:
        raise UsageError(
            f"{spec.path}: too few times are left to train on. Lower data.validation_fraction and "
            "data.test_fraction, or give longer series."
        )
    return Split(*reversed(cuts))


def _fit_layout(
    rows: Rows, is_training: np.ndarray, target: str, calendar: Calendar, spec: SeriesSpec
) -> Layout:
    """Chooses and fits the inputs, by the rows for which `is_training` [N]."""
    assert spec.horizon is not None
    columns = rows.columns
    table = columns.table
    training = rows.order[is_training]
    many_valued = [  # Such a key names a series, but is no input.
        name
        for name, texts in zip(rows.key_names, rows.keys.T, strict=True)
        if len(set(texts)) > spec.max_categories
    ]
    as_categories = [*items(spec.categorical), *rows.key_names]
    found, ignored = choose_features.fit_features(
        columns,
        dataclasses.replace(spec.table, categorical=as_categories),
        training,
        [target, *rows.clock.names, *many_valued],
    )
    features: list[Feature] = [f for f in found if f.kind in ("number", "category")]
    ignored |= {f.name: "not numbers or categories" for f in found if f not in features}
    numbers = NumberTargets([target], "none", [0.0, 1.0])
    encoder = TableEncoder(features, numbers, table.names, table.has_header, columns.conventions)
    raw = pd.DataFrame(encoder.raw_values(columns)[training], columns=encoder.layouts[0])
    changes = raw.groupby(rows.series[is_training]).nunique(dropna=False).max() > 1
    static_names = [name for name in raw if not changes[name]]

    def role(feature: Feature) -> tuple[str, str]:
        when = "fixed" if feature.name in static_names else "changing"
        return feature.kind, f"{when}; {feature.describe()}"

    roles = {target: ("target", f"{counted(spec.horizon, 'step')} ahead")}
    roles |= dict.fromkeys(rows.clock.names, ("time", str(calendar)))
    roles |= {name: ("ignored", why) for name, why in ignored.items()}
    roles |= {feature.name: role(feature) for feature in features}
    roles |= dict.fromkeys(rows.key_names, ("series", f"names {len(rows.keys):,} series"))
    logger.info("%s", summary.of_roles(table.names, roles))
    return Layout(encoder, rows.clock, calendar, rows.key_names, static_names, spec.horizon)


def _check_lengths(panel: Panel, layout: Layout, source: str) -> None:
    longest = panel.lengths.max()
    expected = f"less than the {longest:,} steps of the longest series"
    require(layout.horizon < longest, "data.horizon", expected, layout.horizon)
    gaps = 1 - np.isfinite(panel.values).sum() / panel.lengths.sum()
    about = f"{source}: with {layout.calendar}, {gaps:.0%} of the series' steps have no value."
    if gaps > _MOST_GAPS:
        raise UsageError(f"{about} Look for a mistyped time, or sum the rows into longer steps.")
    if gaps > _MANY_GAPS:
        logger.warning("%s Those count as unknown. If they mean 0, add rows that say so.", about)


def _warn_of_similar_names(rows: Rows) -> None:
    """Series' names that differ in case or punctuation may be codes, so they are not merged."""
    spellings = pd.DataFrame(rows.keys).map(loose_name)
    for index in np.flatnonzero(spellings.duplicated())[:1]:
        first = (spellings == spellings.iloc[index]).all(axis=1).argmax()
        logger.warning(
            "%s: (%s) and (%s) are forecast as two series. If they are one, spell them alike.",
            *(rows.columns.table.source, rows.name(first), rows.name(index)),
        )
