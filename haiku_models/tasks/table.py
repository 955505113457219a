"""Tables as inputs. The dataset encodes the rows; an exported program repeats that in JAX.

Axes: B rows, F features, D encoded inputs.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.features import CategoryFeature, DateFeature
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.unseen_values import Blank

_MEANINGS = {
    "number": "the number, or NaN if it is missing",
    "date": "days since 1970-01-01, or NaN if it is missing",
    "category": "an index into `values`, whatever the case and spacing, or -1 for any other",
}
_LEAST_ROWS_PER_DEVICE = 1024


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
        return {"max_embedded": self.config.get("max_embedded")}

    def refit(self, inputs: Any, earlier: Mapping[str, Any]) -> dict[str, Any]:
        return {"max_embedded": earlier.get("max_embedded")}

    def data_info(self) -> dict[str, Any]:
        """A model embeds its "num_continuous" leading inputs, which widens each about sevenfold."""
        count = self.fitted["data_info"].get("num_continuous")
        most = self.fitted.get("max_embedded")
        return {"num_continuous": 0 if most is not None and count > most else count}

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
            elif feature.marks_gaps:
                found.append(Blank(continuous, flags, feature.gap))
        return found

    def to_json(self, inputs: Any) -> dict[str, Any]:
        return {}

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
        about: dict[str, Any] = {"name": feature.name, "give": _MEANINGS[feature.kind]}
        if isinstance(feature, CategoryFeature):
            about["values"] = list(_codes(feature))
        elif feature.unit:
            about["unit"] = feature.unit
        columns.append(about)
    return columns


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
        markers = [*feature.markers, *encoder.conventions.markers.get(feature.name, ())]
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
            flags.append(missing - feature.missing_share)
    return jnp.concatenate(continuous + flags, axis=1).astype(raw.dtype)
