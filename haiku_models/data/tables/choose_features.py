"""Deciding which columns of a training table are inputs, and of what kind."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from haiku_models import findings
from haiku_models.data.tables import cells, free_text, markers, quantities, rounding, vocabulary
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.encoder import Feature
from haiku_models.data.tables.features import CategoryFeature, DateFeature, NumberFeature, are_words
from haiku_models.data.tables.free_text import TextFeature
from haiku_models.data.tables.options import items
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import Table, loose_name
from haiku_models.data.weighting import Weighting
from haiku_models.errors import UsageError, listing

logger = findings.logger(__name__)

ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?(id|index|idx|key|no\.?|nr\.?)|row|rownames|#|unnamed: [0-9]+)|.*[a-z](Id|ID)"
)
_CODE_NAME = re.compile(
    r"(?i:.+[ _.-]id|(.*[ _.-])?(zip|zip.?code|post(al)?.?code))|.*[a-z](Id|ID)"
)
FEWEST_IDS = 20
_MOST_SPELLINGS = 20_000
_MOST_FLAGS = 2**26  # in all rows together: 256 MiB
_LEAST_FLAGS = 8  # for a category
_MANY_TEXTS = 100
_MANY_WORDS = 8  # Texts as long as this are sentences, even if they repeat.
_MOST_WORDS = 20
_LEAST_REPEATS = 3  # A text with digits that is rarer than this is a mistyped number.
_KIND_KEYS = {"categorical": "text", "numeric": "number", "dates": "date", "text": "prose"}


def choose_features(
    columns: Columns, spec: TableSpec, rows: np.ndarray, targets: Collection[str]
) -> tuple[list[Feature], dict[str, str]]:
    """As `fit_features`, for a model that needs an input."""
    features, ignored = fit_features(columns, spec, rows, targets)
    if not features:
        reasons = listing([f"{name!r} ({why})" for name, why in ignored.items()])
        raise UsageError(
            f"{columns.table.source}: no column is left to predict from. Ignored: "
            f"{reasons or 'none'}. Name the inputs in data.features, or check data.delimiter. To "
            "forecast a column from its past, use the recipe series_mlp."
        )
    return features, ignored


def fit_features(
    columns: Columns, spec: TableSpec, rows: np.ndarray, targets: Collection[str]
) -> tuple[list[Feature], dict[str, str]]:
    """Fits a feature to the training `rows` of each useful column.

    Returns:
      The features, in an order that does not depend on the file's, and the reason why each other
      column, apart from the targets, is ignored.
    """
    table = columns.table
    given_kinds = _given_kinds(table, spec)
    chosen, ignore, group = (
        table.columns_named(f"data.{key}", items(getattr(spec, key)))
        for key in ("features", "ignore", "group")
    )
    if both := [name for name in chosen if name in targets or name in ignore]:
        raise UsageError(f"data.features: {both[0]!r} is also in data.target or data.ignore.")
    weighting = Weighting.of(table, spec)
    features: list[Feature] = []
    ignored = {}
    for name in (name for name in table.names if name not in targets):
        result: Feature | str
        if name in ignore:
            result = "in data.ignore"
        elif chosen and name not in chosen:
            result = "not in data.features"
        elif not chosen and name in table.nested:
            result = "its fields are columns"
        elif not chosen and name in group:
            result = "it names the groups of the split"
        elif not chosen and name in weighting.names:
            result = "the weight" if name == weighting.weight else "the exposure"
        else:
            result = _fit_column(columns, name, rows, spec, given_kinds.get(name), name in chosen)
        if isinstance(result, str):
            ignored[name] = result
        else:
            features.append(result)
    features = _with_markers(features, columns, spec)
    return sorted(features, key=lambda feature: loose_name(feature.name)), ignored


def with_directions(features: Sequence[Feature], table: Table, spec: TableSpec) -> list[Feature]:
    """Gives the features the directions that `data.increasing` and `data.decreasing` ask for."""
    by_name = {feature.name: feature for feature in features}
    for key, direction in (("increasing", 1), ("decreasing", -1)):
        for name in table.columns_named(f"data.{key}", items(getattr(spec, key))):
            feature = by_name.get(name)
            if not isinstance(feature, NumberFeature):
                raise UsageError(
                    f"data.{key}: expected an input of numbers or dates, but {name!r} is "
                    f"{'a ' + feature.kind if feature else 'no input'}. Write its order as "
                    "numbers, and list it in data.numeric."
                )
            if feature.direction == -direction:
                raise UsageError(f"data.{key}: {name!r} is also to go the other way. Keep one.")
            by_name[name] = dataclasses.replace(feature, direction=direction)
    return list(by_name.values())


def with_fewer_flags(features: Sequence[Feature], spec: TableSpec, num_rows: int) -> list[Feature]:
    """On a long table, flags take most of the memory. So rarer values keep only their means."""
    sizes = np.array([len(f.values) for f in features if isinstance(f, CategoryFeature)])
    most = spec.max_categories
    if most == TableSpec.max_categories:  # A limit that the user has set is kept.
        while most > _LEAST_FLAGS and num_rows * sizes.clip(max=most).sum() > _MOST_FLAGS:
            most -= 1
    return [
        f.with_flags(most) if isinstance(f, CategoryFeature) and f.means else f for f in features
    ]


def warn_of_merged_spellings(source: str, name: str, merged: dict[str, str]) -> None:
    """Says which rare spellings `vocabulary.count_values` merged into a common spelling."""
    if merged:
        pairs = [f"{cells.quoted(rare)} as {cells.quoted(usual)}" for rare, usual in merged.items()]
        logger.warning("%s: in column %r, read %s.", source, name, listing(pairs, limit=5))


def _fit_column(
    columns: Columns,
    name: str,
    rows: np.ndarray,
    spec: TableSpec,
    given: str | None,
    is_chosen: bool,
) -> Feature | str:
    """Returns a feature of the `given` kind or else of a guessed kind, or why there is none."""
    insist = is_chosen or bool(given)
    kind = given or columns.kind(name)
    if not given and kind == "text" and _is_prose(columns, name, rows):
        kind = "prose"
    if kind == "prose":
        return TextFeature.fit(name, columns.text(name).iloc[rows])
    if not given and kind == "number" and are_codes(name, columns.numbers(name).values):
        kind = "text"
    if kind == "text":
        return _fit_text(columns, name, rows, insist, spec.max_categories)
    fitted = _fit_values(columns, name, rows, insist, is_date=kind == "date")
    if not given and type(fitted) is NumberFeature:
        return dataclasses.replace(fitted, words=_words(columns, name))
    return fitted


def _given_kinds(table: Table, spec: TableSpec) -> dict[str, str]:
    given: dict[str, str] = {}
    for key, kind in _KIND_KEYS.items():
        for name in table.columns_named(f"data.{key}", items(getattr(spec, key))):
            if given.setdefault(name, kind) != kind:
                raise UsageError(f"data.{key}: {name!r} is also listed as another kind. Keep one.")
    return given


def are_codes(name: str, values: np.ndarray) -> bool:
    """Whether [N] numbers are categories: whole, repeated, and named like `store_id` or `zip`."""
    if not _CODE_NAME.fullmatch(name):
        return False
    return rounding.are_whole(values) and 2 * len(np.unique(values)) <= len(values)


def _are_mostly_distinct(text: pd.Series) -> bool:
    distinct = text.nunique()
    return bool(distinct > max((text != "").sum() / 2, FEWEST_IDS) or distinct == len(text))


def _is_prose(columns: Columns, name: str, rows: np.ndarray) -> bool:
    """Whether the training `rows` are no category, and yet say more than an id does."""
    text = columns.text(name, classes=True).iloc[rows]
    is_long = text.nunique() > _MANY_TEXTS and text.str.count(" ").mean() >= _MANY_WORDS
    is_candidate = (is_long or _are_mostly_distinct(text)) and not ID_NAME.fullmatch(name)
    return bool(is_candidate) and free_text.is_prose(text)


def _words(columns: Columns, name: str) -> list[str]:
    """Finds and reports the texts among a column's numbers that are values, and not mistakes."""
    rows = columns.numbers(name).unreadable
    if not len(rows):
        return []
    counts, _ = vocabulary.count_values(columns.text(name).iloc[rows])
    is_value = are_words(pd.Series([*counts])) | (np.array([*counts.values()]) >= _LEAST_REPEATS)
    words = list(itertools.compress(counts, is_value))[:_MOST_WORDS]
    if words:
        table = columns.table
        logger.warning(
            "%s, %s, column %r: among the numbers, %s is learnt as a value of its own. If it means "
            "no value, list it in data.missing.",
            table.source,
            table.locate(rows[columns.lookup(name, words)[rows] >= 0]),
            name,
            listing([cells.quoted(word) for word in words], 5),
        )
    return words


def _fit_text(
    columns: Columns, name: str, rows: np.ndarray, insist: bool, max_categories: int
) -> Feature | str:
    text = columns.text(name, classes=True).iloc[rows]
    if not insist and _are_mostly_distinct(text):
        return f"like an id: {text.nunique():,} values in {int((text != '').sum()):,} rows"
    counts, merged = vocabulary.count_values(text)
    if len(counts) == 1:
        return "empty" if "" in counts else "constant"
    warn_of_merged_spellings(columns.table.source, name, merged)
    feature = CategoryFeature.fit(name, counts, max_categories)
    return dataclasses.replace(feature, spellings=_spellings(columns, name, rows, list(counts)))


def _spellings(columns: Columns, name: str, rows: np.ndarray, values: list[str]) -> dict[str, str]:
    """Maps the training `rows`' other spellings of the `values` to those values."""
    written = columns.table.text(name).iloc[rows].drop_duplicates()
    others = written[~written.isin(values)].head(_MOST_SPELLINGS)
    codes = columns.lookup(name, values)[others.index] if len(others) else []
    return {text: values[code] for text, code in zip(others, codes, strict=True) if code >= 0}


def _with_markers(features: list[Feature], columns: Columns, spec: TableSpec) -> list[Feature]:
    """Lists for each number the markers that new rows may bring, though training had none there."""
    candidates = {*markers.USUAL, *itertools.chain(*columns.conventions.markers.values())}
    candidates -= {*quantities.listed_numbers(spec.not_missing)}
    listed = [value for value in quantities.listed_numbers(spec.missing) if np.isfinite(value)]

    def with_markers(feature: Feature) -> Feature:
        if type(feature) is not NumberFeature:
            return feature
        impossible = markers.beyond(candidates, feature.low, feature.high)
        return dataclasses.replace(feature, markers=[*listed, *impossible])

    return list(map(with_markers, features))


def _fit_values(
    columns: Columns, name: str, rows: np.ndarray, insist: bool, *, is_date: bool
) -> Feature | str:
    read = columns.dates(name) if is_date else columns.numbers(name)
    values = read.values[rows]
    present = values[~np.isnan(values)]
    if not len(present) and len(read.unreadable):
        table, row = columns.table, read.unreadable[0]
        raise UsageError(
            f"{table.source}, {table.locate([row])}, column {name!r}: cannot read "
            f"{table.cell(row, name)} or any other cell. Write numbers plainly and dates as "
            "2024-01-31 12:00+01:00, or list the column in data.ignore."
        )
    if not len(present):
        return "empty"
    if len(present) == len(values) and not len(read.unreadable) and rounding.is_constant(present):
        return "constant"
    is_whole = (values == np.floor(values)).all()
    if not insist and not is_date and is_whole and len(np.unique(values)) == len(rows):
        counts_rows = read.values[0] in (0, 1) and (np.diff(read.values) == 1).all()
        if ID_NAME.fullmatch(name) or (counts_rows and len(columns.table.names) > 2):
            return "like an id: a different whole number in every row"
    return (DateFeature if is_date else NumberFeature).fit(columns, name, rows)
