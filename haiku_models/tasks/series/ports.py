"""A window's columns as the inputs of an ONNX file, with windows to prove the file on.

Axes: B windows, N windows of the trial, W steps of a window, H steps ahead, L past steps of the
covariates, P periods of the calendar.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data.series.calendar import DAY
from haiku_models.data.series.panel import Panel
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.features import CategoryFeature
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.raw import RawEncoder
from haiku_models.tasks import table_ports
from haiku_models.tasks.series.backtest import Origins
from haiku_models.tasks.series.windows import Windows
from haiku_models.training.servable import TRIAL_ROWS, Inputs, Port
from haiku_models.training.state import PyTree

_OTHER = "(any other value)"
_NOT_KNOWN = "(not known)"


def trial(windows: Windows, panel: Panel, is_shown: np.ndarray) -> Origins:
    """Origins at the ends of some series, and a horizon earlier, where covariates are known."""
    ends = (panel.starts + panel.lengths)[:: -(-2 * len(panel) // TRIAL_ROWS)]
    earlier = ends - panel.horizon
    is_usable = (earlier > panel.starts[panel.series[ends]]) & ~np.isnan(
        panel.values[np.maximum(earlier - 1, 0)]
    )
    return Origins(windows, panel, np.append(ends, earlier[is_usable]), is_shown)


def inputs(origins: Origins, options: ReadOptions) -> Inputs:
    """The target [B, W], the times ahead, fixed columns [B] and other columns [B, L + H]."""
    windows = origins.windows
    layout = windows.layout
    window = origins.raw_windows(origins.slots)
    meaning = f"the latest values, oldest first, with {layout.calendar}; NaN where there is none"
    history = Port(layout.encoder.target.names[0], window["history"].astype(np.float32), meaning)
    steps = window["phases"].shape[1]
    days = layout.calendar.times(origins.panel.ticks[origins.ahead[:, :steps]]) / DAY
    which = "each step ahead" if steps > 1 else "the first step ahead"
    zone = ", in UTC" if layout.clock.in_utc else ", on the local clock"
    time = Port(
        layout.clock.names[0],
        days if steps > 1 else days[:, 0],
        f"days since 1970-01-01 at {which}{zone}",
        is_time=True,
    )
    static = _ports(layout.static, window["static"], options, "")
    covariates = _ports(
        layout.covariates, window["covariates"], options, ". The latest steps, then the steps ahead"
    )
    is_hidden = np.zeros(window["covariates"].shape[1:], bool)
    is_hidden[-layout.horizon :] = ~origins.is_shown

    def joined(given: Mapping[str, Any]) -> PyTree:
        values = given[history.name].astype(float)

        def raw(ports: list[Port], name: str) -> jax.Array:
            if not ports:
                return jnp.zeros((len(values), *window[name].shape[1:]))
            return table_ports.stacked(ports, given)[0]

        phases = jnp.zeros((len(values), steps, 0))
        if windows.periods:
            rounded, rest = given[time.name]
            phases = _phases(rounded, rest, windows).reshape(len(values), steps, -1)
        return {
            "history": values,
            "phases": phases,
            "static": raw(static, "static"),
            "covariates": jnp.where(is_hidden[None], jnp.nan, raw(covariates, "covariates")),
        }

    return Inputs([history, *[time] * bool(windows.periods), *static, *covariates], joined)


def _phases(rounded: jax.Array, rest: jax.Array, windows: Windows) -> jax.Array:
    """Maps days [...], as two float32 parts, to [..., P]. Whole days are taken out first."""
    whole = jnp.floor(rounded)
    within = rounded - whole + rest
    periods = (seconds / DAY for seconds in windows.periods)
    return jnp.stack([(within + (whole % p if p > 1 else 0)) / p for p in periods], axis=-1)


def _ports(encoder: TableEncoder, raw: np.ndarray, options: ReadOptions, more: str) -> list[Port]:
    """Makes ports of `raw` values [N, ..., F]."""
    ports = []
    for index, feature in enumerate(RawEncoder(encoder).features):
        values = raw[..., index]
        if isinstance(feature, CategoryFeature):
            texts = np.array([*feature.known, _NOT_KNOWN, _OTHER], object)
            values = texts[np.nan_to_num(values, nan=-2).astype(int)]
        port = table_ports.port(feature, values, encoder, options)
        if port.codes:
            meaning = f"{port.meaning}; {_NOT_KNOWN!r} at a step that has no row"
            port = port._replace(meaning=meaning, codes={**port.codes, _NOT_KNOWN: np.nan})
        ports.append(port._replace(meaning=port.meaning + more))
    return ports
