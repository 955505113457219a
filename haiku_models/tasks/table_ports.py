"""A table's columns as the inputs of an ONNX file, with rows to prove the file on.

Axes: B batch, N rows of the trial, F features in the training table's order.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from haiku_models.data.examples import Examples
from haiku_models.data.tables import cells, typed, vocabulary
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.features import CategoryFeature, DateFeature, NumberFeature
from haiku_models.data.tables.options import ReadOptions, items
from haiku_models.data.tables.raw import RawEncoder, word_codes
from haiku_models.training.servable import OTHER, TRIAL_ROWS, Inputs, Port, require_float32

_UNSEEN = "a value that training never saw"
_SHARE_OF_GAPS = 0.05
_CASES: tuple[Callable[[str], str], ...] = str, str.lower, str.upper, str.title
_TRUTHS = ("0", "1", "true", "false", "yes", "no")


def inputs(encoder: TableEncoder, options: ReadOptions, held_out: Examples | None) -> Inputs:
    """The trial has generated rows, with gaps and unseen values, and then any `held_out` rows."""
    raw = RawEncoder(encoder, options)
    rng = np.random.default_rng(0)
    trial = {feature.name: _generated(feature, rng) for feature in raw.features}
    if held_out is not None:
        columns = encoder.open(held_out.table, options, with_target=False)
        for feature in raw.features:
            if isinstance(feature, CategoryFeature):
                values = columns.text(feature.name, classes=True).to_numpy(object)
            else:
                values = feature.read(columns)
            trial[feature.name] = np.append(trial[feature.name], values[held_out.rows])
    # `predict` gets what float32 can hold, so that only the file is on trial.
    ports = [port(feature, trial[feature.name], encoder, options) for feature in raw.features]
    frame = pd.DataFrame(
        {f.name: _as_given(f, p.trial, encoder) for f, p in zip(raw.features, ports, strict=True)}
    )
    of_words = {}
    for feature in raw.features:
        if isinstance(feature, NumberFeature) and feature.words:
            words = of_words[feature.name] = _port_of_words(feature, len(frame), rng)
            frame[feature.name] = frame[feature.name].where(words.trial == "", words.trial)

    def joined(given: Mapping[str, Any]) -> jax.Array:
        worded = {
            name: jnp.where(given[words.name] == OTHER, given[name], given[words.name])
            for name, words in of_words.items()
        }
        return raw.encode(*stacked(ports, {**given, **worded}))

    return Inputs([*ports, *of_words.values()], joined, frame)


def port(
    feature: NumberFeature | CategoryFeature,
    trial: np.ndarray,
    encoder: TableEncoder,
    options: ReadOptions,
) -> Port:
    """Returns a column's input, given its `trial`: texts, or float64 numbers."""
    name = feature.name
    if isinstance(feature, CategoryFeature):
        meaning = "a category's text; empty for a gap"
        return Port(name, trial.astype(object), meaning, _codes(feature, encoder, options))
    if isinstance(feature, DateFeature):
        is_local = encoder.conventions.local_times
        clock = "on the local clock, with any zone dropped" if is_local else "in UTC"
        return Port(name, trial, f"days since 1970-01-01 {clock}, or NaN for a gap", is_time=True)
    require_float32(f"column {name!r}", feature.median, feature.spread)
    unit = f", in {feature.unit}" if feature.unit else ""
    return Port(name, trial.astype(np.float32), f"a number{unit}, or NaN for a gap")


def stacked(ports: Sequence[Port], given: Mapping[str, Any]) -> tuple[jax.Array, jax.Array | None]:
    """Returns raw values [B, ..., F], and what rounding has left of any dates."""
    pairs = [given[each.name] if each.is_time else (given[each.name], None) for each in ports]
    raw = jnp.stack([rounded for rounded, _ in pairs], axis=-1).astype(float)
    if not any(each.is_time for each in ports):
        return raw, None
    rests = [jnp.zeros_like(rounded) if rest is None else rest for rounded, rest in pairs]
    return raw, jnp.stack(rests, axis=-1).astype(float)


def _codes(
    feature: CategoryFeature, encoder: TableEncoder, options: ReadOptions
) -> dict[str, float]:
    """Looks up, as `predict` would, the usual spellings of each value and of a gap."""
    gaps = [*cells.MISSING, *cells.MISSING_UNLESS_CLASS, *cells.standard_missing(())]
    values = [*feature.known, *feature.spellings, *gaps, *items(options.missing), *_TRUTHS]
    values += [f"{value}.0" for value in values if value.lstrip("-").isdecimal()]
    texts = list(dict.fromkeys(change(value) for value in values for change in _CASES))
    table = typed.from_columns("export", {feature.name: pd.Series(texts, dtype="str")})
    codes = feature.codes(Columns(table, options, encoder.conventions))
    numbers = np.where(codes == vocabulary.MISSING, np.nan, codes).tolist()
    return {text: code for text, code in zip(texts, numbers, strict=True) if code != OTHER}


def _port_of_words(feature: NumberFeature, count: int, rng: np.random.Generator) -> Port:
    """A further input for a column with words among its numbers, which float32 cannot hold."""
    words = np.array(feature.words, object)
    trial = np.where(rng.random(count) < _SHARE_OF_GAPS, rng.choice(words, count), "")
    codes = {
        change(word): code
        for change in reversed(_CASES)
        for word, code in zip(feature.words, word_codes(feature), strict=True)
    }
    meaning = f"one of {feature.words} in place of the number {feature.name}, and else empty"
    return Port(f"{feature.name}_word", trial, meaning, codes)


def _generated(feature: NumberFeature | CategoryFeature, rng: np.random.Generator) -> np.ndarray:
    is_gap = rng.random(TRIAL_ROWS) < _SHARE_OF_GAPS
    if isinstance(feature, CategoryFeature):
        texts = rng.choice(np.array([*feature.known, _UNSEEN], object), TRIAL_ROWS)
        return np.where(is_gap, "", texts)
    values = rng.normal(feature.median, feature.spread, TRIAL_ROWS).clip(feature.low, feature.high)
    return np.where(is_gap, np.nan, values)


def _as_given(feature: Any, values: np.ndarray, encoder: TableEncoder) -> Any:
    """A column of the trial, in a form that `predict` cannot misread."""
    if isinstance(feature, DateFeature):
        return (values * 86_400e6).astype("datetime64[us]")
    if isinstance(feature, NumberFeature) and (
        feature.words or feature.name in encoder.conventions.scaled
    ):
        return ["" if np.isnan(value) else f"{value:.9f}{feature.unit}" for value in values]
    return values
