"""The encoder of series: the window before an origin, as a model takes it.

An origin is the first step that a forecast is for. The same functions cut and scale windows in
JAX for training and exports, and in NumPy's float64 for everything else.

Axes: B windows, W steps of a window, H steps ahead, L past steps of the covariates, R slots of a
panel, S series, F columns that change with time, G fixed columns, P periods of the calendar.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data.series.layout import Layout
from haiku_models.data.series.panel import Panel
from haiku_models.data.series.spec import SeriesSpec
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.raw import RawEncoder
from haiku_models.training.state import PyTree

_LONGEST_SEASON = 2016  # a week, in steps of five minutes
_LONGEST_WINDOW = 2880
_COVARIATE_STEPS = 128
_HARMONICS = np.arange(1, 4)
_EXACT_SEASON = 1e-4  # of a window's spread


class Source(NamedTuple):
    """The arrays that windows are cut from."""

    values: Any  # [R]
    covariates: Any  # [R, F]
    static: Any  # [S, G]
    starts: Any  # [S], each series' first slot
    first_phases: Any  # [S], the row of `phases` for that slot
    phases: Any  # [any, P], by tick


class Frame(NamedTuple):
    """What maps a model's numbers to a window's units. Each array is [B, 1]."""

    centre: Any
    unit: Any
    floor: Any  # 0 or minus infinity

    def decode(self, scaled: Any) -> Any:
        """Maps [B, H] to the series' units."""
        return scaled.__array_namespace__().maximum(self.centre + self.unit * scaled, self.floor)


@dataclasses.dataclass(frozen=True)
class Windows:
    """What was fitted to the training part, beside the `layout`.

    Attributes:
      layout: the table's columns.
      season: the steps of the shortest season, or 1.
      length: W, a multiple of the `season`.
      periods: the seconds of each period of the calendar that the training part has seen twice.
      usual_change: the unit of a window that holds only zeros.
      is_never_negative: whether no training value was negative.
    """

    layout: Layout
    season: int
    length: int
    periods: Sequence[float]
    usual_change: float
    is_never_negative: bool

    @classmethod
    def fit(cls, layout: Layout, train: Panel, spec: SeriesSpec) -> Self:
        """Chooses the season and the window, unless the `spec` gives them."""
        is_known = ~np.isnan(train.values)
        steps = np.bincount(train.series[is_known])
        usual_steps = np.quantile(steps, 0.5, weights=steps, method="inverted_cdf")
        seasons = layout.calendar.seasons
        usable = [count for count in seasons.values() if count <= min(usual_steps, _LONGEST_SEASON)]
        season = spec.season or min(usable, default=1)
        longest = max((count for count in usable if 2 * count <= usual_steps), default=season)
        wanted = max(6 * season, 4 * layout.horizon, 18, min(2 * longest, longest + 7 * season))
        wanted = spec.window or min(wanted, _LONGEST_WINDOW)
        length = season * max(-(-wanted // season), 2)
        span = np.ptp(train.ticks[is_known])
        periods = [period for period, count in seasons.items() if 2 * count <= span]
        changes = train.scales(season)[train.starts + train.lengths]
        changes = changes[~np.isnan(changes)]
        usual_change = float(np.median(changes)) if len(changes) else 1.0
        return cls(layout, season, length, periods, usual_change, not (train.values < 0).any())

    def to_json(self) -> dict[str, Any]:
        """Returns plain data that `from_json` reads back."""
        return vars(self) | {"layout": self.layout.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Rebuilds the encoder that `to_json` described."""
        fields = {field.name: stored[field.name] for field in dataclasses.fields(cls)}
        fields["layout"] = Layout.from_json(stored["layout"])
        return cls(**fields)

    def source(self, panel: Panel) -> Source:
        """Returns a panel's arrays, with the calendar's phases at its ticks."""
        ticks = np.unique(panel.ticks)
        phases = self.layout.calendar.phases(ticks, self.periods)
        first_phases = np.searchsorted(ticks, panel.first_ticks)
        arrays = panel.values, panel.covariates, panel.static
        return Source(*arrays, panel.starts, first_phases, phases)

    def cut(self, source: Source, series: Any, origins: Any, is_shown: Any) -> dict[str, Any]:
        """Returns the raw windows of `series` [B] before the slots `origins` [B].

        The steps ahead have only the covariates that are `is_shown` [B, F]. NaN is unknown. A
        series beyond those of `source.static` has nothing but values.
        """
        xp = source.values.__array_namespace__()
        horizon = self.layout.horizon
        starts = source.starts[series][:, None]
        is_real = (series < len(source.static))[:, None]
        real = xp.where(is_real[:, 0], series, 0)

        def take(array: Any, slots: Any, is_valid: Any) -> Any:
            taken = array[xp.where(is_valid, slots, 0)]
            return xp.where(is_valid[(..., *[None] * (array.ndim - 1))], taken, xp.nan)

        def slots(before: int, after: int) -> Any:
            return origins[:, None] + xp.arange(-before, after)[None]

        past = slots(self.length, 0)
        around = slots(self._covariate_steps, horizon)
        covariates = take(source.covariates, around, (around >= starts) & is_real)
        is_hidden = (around >= origins[:, None])[:, :, None] & ~is_shown[:, None]
        ahead = slots(0, self._calendar_steps) - starts + source.first_phases[real][:, None]
        return {
            "history": take(source.values, past, past >= starts),
            "phases": take(source.phases, ahead, xp.broadcast_to(is_real, ahead.shape)),
            "static": xp.where(is_real, source.static[real], xp.nan),
            "covariates": xp.where(is_hidden, xp.nan, covariates),
        }

    def frame(self, history: Any) -> Frame:
        """Centres each `history` [B, W] on its latest value, and scales it by its seasonal changes.

        Failing those, the unit is the values' spread, or a tenth of their size.
        """
        xp = history.__array_namespace__()

        def mean(x: Any) -> Any:
            count = (~xp.isnan(x)).sum(axis=1, keepdims=True)
            return xp.where(xp.isnan(x), 0, x).sum(axis=1, keepdims=True) / xp.maximum(count, 1)

        places = xp.where(xp.isnan(history), 0, xp.arange(self.length)[None])
        centre = xp.take_along_axis(history, places.max(axis=1, keepdims=True), axis=1)
        size = xp.abs(centre)
        spread = mean(xp.abs(history - centre))
        change = mean(xp.abs(history[:, self.season :] - history[:, : -self.season]))
        unit = xp.where(size > 0, size / 10, self.usual_change)
        unit = xp.where(spread > xp.finfo(history.dtype).eps * size, spread, unit)
        unit = xp.where(change > _EXACT_SEASON * xp.minimum(unit, spread), change, unit)
        may_be_negative = (history < 0).any(axis=1, keepdims=True) | (not self.is_never_negative)
        return Frame(centre, unit, xp.where(may_be_negative, -xp.inf, 0))

    def scaled(self, window: PyTree, frame: Frame) -> dict[str, Any]:
        """Puts a raw window's values in its `frame`."""
        history = (window["history"] - frame.centre) / frame.unit
        return window | {"history": history, "level": frame.centre / frame.unit}

    def prepare(self, window: PyTree) -> dict[str, jax.Array]:
        """Makes the inputs that nets/series.py describes from `scaled` windows, on the device."""
        history = window["history"]
        angles = 2 * np.pi * window["phases"][..., None] * _HARMONICS[None, None, None]
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        covariates, is_given = _encoded(self.layout.covariates, window["covariates"])
        return {
            "history": jnp.nan_to_num(history),
            "is_known": (~jnp.isnan(history)).astype(history.dtype),
            "level": window["level"],
            "calendar": jnp.nan_to_num(waves).reshape(*waves.shape[:2], -1),
            "static": _encoded(self.layout.static, window["static"])[0],
            "covariates": covariates,
            "is_given": is_given,
        }

    def example(self, dtype: Any) -> dict[str, np.ndarray]:
        """Returns one raw window of zeros."""
        layout = self.layout
        shapes = {
            "history": (self.length,),
            "phases": (self._calendar_steps, len(self.periods)),
            "static": (len(layout.static.features),),
            "covariates": (self._covariate_steps + layout.horizon, len(layout.covariates.features)),
        }
        return {name: np.zeros((1, *shape), dtype) for name, shape in shapes.items()}

    def about(self) -> dict[str, Any]:
        """Returns JSON that says what an exported program's raw window holds."""
        return {
            "history": f"the latest values, with {self.layout.calendar}; NaN where there is none",
            "phases": "from the origin on, a step's seconds since 1970 over each period, modulo 1",
            "periods": self.periods,
            "static": RawEncoder(self.layout.static).about(),
            "covariates": RawEncoder(self.layout.covariates).about(),
            "covariate_steps": f"the latest {self._covariate_steps}, and then the steps ahead",
        }

    @property
    def _calendar_steps(self) -> int:
        """The first step tells the calendar of the rest, but a covariate's effect goes by step."""
        return self.layout.horizon if self.layout.covariates.features else 1

    @property
    def _covariate_steps(self) -> int:
        """L."""
        return min(self.length, self.season * max(_COVARIATE_STEPS // self.season, 3))


def _encoded(encoder: TableEncoder, raw: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Maps raw values [..., F] to inputs [..., C] that are 0 where unknown, and marks the rest."""
    if not encoder.features:
        return raw, raw
    rows = jnp.reshape(raw, (-1, raw.shape[-1]))
    inputs = RawEncoder(encoder).encode(rows).reshape(*raw.shape[:-1], -1)
    columns = np.zeros(inputs.shape[-1], int)
    for feature, (continuous, flags) in zip(encoder.features, encoder.places, strict=True):
        columns[[*continuous, *flags]] = encoder.layouts[0].index(feature.name)
    is_given = ~jnp.isnan(raw[..., columns])
    return jnp.where(is_given, inputs, 0), is_given.astype(raw.dtype)
