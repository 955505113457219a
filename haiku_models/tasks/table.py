"""Tables as inputs. The dataset encodes the rows; an exported program repeats that in JAX.

Axes: B rows, F features, D encoded inputs.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from haiku_models.data.examples import Examples
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.features import CategoryFeature, DateFeature, NumberFeature
from haiku_models.data.tables.free_text import TextFeature
from haiku_models.errors import UsageError
from haiku_models.tasks import diagnosis, shapley
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.unseen_values import Blank

_MEANINGS = {
    "number": "the number, or NaN if it is missing",
    "date": "days since 1970-01-01, or NaN if it is missing",
    "category": "an index into `values`, whatever the case and spacing, or -1 for any other",
}
_LEAST_ROWS_PER_DEVICE = 1024
_ROWS_FOR_BACKGROUND = 20_000


class TableInputs(Encoder):
    """Inputs [B, D], the continuous ones first."""

    SUITS_TREES = True
    TRAINS_QUICKLY = True

    @functools.cached_property
    def table_encoder(self) -> TableEncoder:
        """How each column is encoded."""
        return TableEncoder.from_json(self.fitted)

    def least_rows_per_device(self) -> int:
        return _LEAST_ROWS_PER_DEVICE

    def fit(self, inputs: Any) -> dict[str, Any]:
        return {"max_embedded": self.config.get("max_embedded"), "num_rows": len(inputs)}

    def refit(self, inputs: Any, earlier: Mapping[str, Any]) -> dict[str, Any]:
        return {key: earlier.get(key) for key in ("max_embedded", "num_rows")}

    def data_info(self) -> dict[str, Any]:
        """A model embeds its "num_continuous" leading inputs, which widens each about sevenfold."""
        count = self.fitted["data_info"].get("num_continuous")
        most = self.fitted.get("max_embedded")
        embedded = 0 if most is not None and count > most else count
        return {"num_continuous": embedded, "num_rows": self.fitted.get("num_rows")}

    def linear_features(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        return dict(parts)

    def inputs_by_column(self) -> dict[str, list[int]]:
        places = zip(self.table_encoder.features, self.table_encoder.places, strict=True)
        return {feature.name: [*continuous, *flags] for feature, (continuous, flags) in places}

    def blanks(self) -> list[Blank]:
        found = []
        for feature, places in zip(
            self.table_encoder.features, self.table_encoder.places, strict=True
        ):
            continuous, flags = places
            if isinstance(feature, CategoryFeature):
                found.append(Blank(continuous, flags, np.zeros(len(continuous) + len(flags))))
            elif isinstance(feature, NumberFeature) and feature.marks_gaps:
                found.append(Blank(continuous, flags, feature.gap))
        return found

    def directions(self) -> list[int]:
        directions = np.zeros(sum(map(len, self.inputs_by_column().values())), int)
        for feature, places in zip(
            self.table_encoder.features, self.inputs_by_column().values(), strict=True
        ):
            directions[places[0]] = feature.direction
        return directions.tolist()

    def background(self) -> np.ndarray:
        """A run that stored none has the average row."""
        rows = self.fitted.get("background") or [[0] * len(self.directions())]
        return np.array(rows, self.precision.dtype)

    def cells(self, column: str, examples: Examples) -> pd.Series | None:
        (feature,) = (each for each in self.table_encoder.features if each.name == column)
        name = examples.table.find(column)
        if examples.columns is None or name is None or isinstance(feature, TextFeature):
            return None
        options = dataclasses.replace(examples.columns.options, marker_columns=())
        columns = Columns(examples.table, options, self.table_encoder.conventions)
        if isinstance(feature, CategoryFeature):
            codes = dataclasses.replace(feature, name=name).codes(columns)[examples.rows]
            known = np.array([value or "(missing)" for value in feature.known], object)
            return pd.Series(np.where(codes < 0, "(other)", known[codes.clip(0)]), dtype="str")
        values = pd.Series(dataclasses.replace(feature, name=name).read(columns)[examples.rows])
        return diagnosis.as_dates(values) if isinstance(feature, DateFeature) else values

    def to_json(self, inputs: np.ndarray) -> dict[str, Any]:
        encoder = self.table_encoder
        if len(encoder.features) > shapley.MOST_COLUMNS:
            return {}
        sample = inputs[:: len(inputs) // _ROWS_FOR_BACKGROUND + 1]
        rows = shapley.background(sample, len(encoder.features), encoder.num_continuous)
        return {"background": rows.astype(float).round(4)}

    def export_inputs(self) -> tuple[np.ndarray, dict[str, Any]]:
        example = np.zeros((1, len(self.table_encoder.features)), self.precision.dtype)
        return example, {"columns": raw_columns(self.table_encoder)}

    def from_export(self, given: jax.Array) -> jax.Array:
        return encode_raw(self.table_encoder, given)


def raw_columns(encoder: TableEncoder) -> list[dict[str, Any]]:
    """Says what each of the F raw values is. They are in the training table's order."""
    by_name = {feature.name: feature for feature in encoder.features}
    columns = []
    for feature in (by_name[name] for name in encoder.layouts[0]):
        if isinstance(feature, TextFeature):
            raise UsageError(
                f"export: column {feature.name!r} is free text, and an exported program takes only "
                "numbers. Use predict, or train with that column in data.ignore."
            )
        about: dict[str, Any] = {"name": feature.name, "give": _MEANINGS[feature.kind]}
        if isinstance(feature, CategoryFeature):
            about["values"] = list(_codes(feature))
        else:
            about |= {"unit": feature.unit} if feature.unit else {}
            codes = dict(zip(feature.words, _word_codes(feature), strict=True))
            about |= {"numbers_for_words": codes} if codes else {}
        columns.append(about)
    return columns


def _word_codes(feature: NumberFeature) -> list[float]:
    """The number that stands for each word: too large to be a value, and exact in float32."""
    return [-(2.0**100) * (1 + index) for index in range(len(feature.words))]


def _codes(feature: CategoryFeature) -> dict[str, int]:
    """The index into `known` of each known value, and then of each other spelling of one."""
    codes = {value: index for index, value in enumerate(feature.known)}
    spellings = feature.spellings.items()
    return codes | {text: codes[value] for text, value in spellings if value in codes}


def encode_raw(encoder: TableEncoder, raw: jax.Array) -> jax.Array:
    """Maps raw values [B, F] to what `encoder.encode` gives, [B, D]."""
    continuous = []
    flags = []
    places = {name: index for index, name in enumerate(encoder.layouts[0])}
    for feature in encoder.features:
        x = raw[:, places[feature.name], None]
        if isinstance(feature, CategoryFeature):
            codes = jnp.array(list(_codes(feature).values()))
            is_known = (x >= 0) & (x < len(codes))
            code = codes[jnp.where(is_known, x, 0).astype(jnp.int32)]  # [B, 1]
            one_hot = is_known & (code == jnp.arange(len(feature.values))[None])
            centred = one_hot - jnp.array([feature.shares])
            flags.append(jnp.where(one_hot.any(axis=1, keepdims=True), centred, 0))
            if feature.means:
                continuous.append(jnp.where(is_known, jnp.array(feature.means)[code[:, 0]], 0))
            continue
        assert isinstance(feature, NumberFeature)
        words = _word_codes(feature)
        is_word = x == jnp.array([words], x.dtype)  # [B, words]
        markers = [*feature.markers, *encoder.conventions.markers.get(feature.name, ()), *words]
        missing = ~jnp.isfinite(x) | jnp.isin(x, jnp.array(markers, x.dtype))
        x = jnp.where(missing, feature.median, x)
        squashed = jnp.arcsinh((x - feature.median) / (2 * feature.spread))
        continuous.append(
            jnp.where(missing, feature.gap[0], (squashed - feature.mean) / feature.std)
        )
        if isinstance(feature, DateFeature):
            periods = jnp.array([feature.periods], x.dtype)
            angles = 2 * np.pi * (x % periods) / periods
            continuous += [jnp.sin(angles), jnp.cos(angles) - 1]
        if feature.missing_share:
            flags += [missing - feature.missing_share, is_word]
    return jnp.concatenate(continuous + flags, axis=1).astype(raw.dtype)
