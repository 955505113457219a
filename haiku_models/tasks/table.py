"""Tables as inputs. The dataset encodes the rows; an exported program repeats that in JAX.

Axes: B rows, F features, D encoded inputs.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from haiku_models.data.examples import Examples
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.features import CategoryFeature, DateFeature, NumberFeature
from haiku_models.data.tables.free_text import TextFeature
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.raw import RawEncoder
from haiku_models.data.tables.spec import TableSpec
from haiku_models.tasks import diagnosis, shapley, table_ports
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.unseen_values import Blank
from haiku_models.training.servable import Inputs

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

    @functools.cached_property
    def raw_encoder(self) -> RawEncoder:
        """Encodes what an exported program takes."""
        return RawEncoder(self.table_encoder, self._options)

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
        encoder = self.table_encoder
        found = []
        for feature, (continuous, flags) in zip(encoder.features, encoder.places, strict=True):
            if isinstance(feature, CategoryFeature):
                found.append(Blank(continuous, flags, np.zeros(len(continuous) + len(flags))))
            elif isinstance(feature, NumberFeature) and feature.marks_gaps:
                found.append(Blank(continuous, flags, feature.gap))
        return found

    def directions(self) -> list[int]:
        places = self.inputs_by_column()
        directions = np.zeros(sum(map(len, places.values())), int)
        for feature in self.table_encoder.features:
            directions[places[feature.name][0]] = feature.direction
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
        return example, {"columns": self.raw_encoder.about()}

    def from_export(self, given: jax.Array) -> jax.Array:
        return self.raw_encoder.encode(given)

    def check_servable(self) -> None:
        _ = self.raw_encoder  # It refuses a free text.

    def served_inputs(self, held_out: Examples | None) -> Inputs:
        return table_ports.inputs(self.table_encoder, self._options, held_out)

    @property
    def _options(self) -> ReadOptions:
        return TableSpec.from_section(self.config.data).options_for_new_rows
