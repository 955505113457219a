"""Forecasts from chosen origins of a panel: its rolling origins, or the ends of its series.

Axes: N origins, H steps ahead, R slots, F columns that change with time.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Self

import jax
import numpy as np

from haiku_models.data.series.panel import Panel
from haiku_models.nets.series import latest_season
from haiku_models.tasks.heads.regression import Gaussians
from haiku_models.tasks.series.forecasts import Predicted, Truth
from haiku_models.tasks.series.windows import Source, Windows
from haiku_models.training.state import PyTree

Method = Callable[[PyTree], Gaussians]
"""Maps `Windows.scaled` windows to forecasts [N, H] in their frames."""

_VALUES_AT_ONCE = 2**21


@dataclasses.dataclass(frozen=True)
class Origins:
    """N origins of a panel.

    Attributes:
      windows: the encoder.
      panel: the series.
      slots: [N], the first slot that each forecast is for.
      is_shown: [F], the covariates whose steps ahead a method may see.
    """

    windows: Windows
    panel: Panel
    slots: np.ndarray
    is_shown: np.ndarray

    @classmethod
    def rolling(
        cls, windows: Windows, panel: Panel, span: range, is_shown: np.ndarray, most: int
    ) -> Self:
        """Spreads origins over a `span` of ticks, for `most` forecasts or fewer.

        All series have the same origins, and the last is a horizon before the span's end. A
        forecast needs a value in its window, and a value to be scored on.
        """
        horizon = panel.horizon
        panel = panel.before(span.stop)
        last = max(span.stop - horizon, span.start)
        slots = np.flatnonzero((span.start <= panel.ticks) & (panel.ticks <= last))
        seen = np.append(0, np.cumsum(~np.isnan(panel.values)))  # values before each slot
        series = panel.series[slots]
        first = np.maximum(slots - windows.length, panel.starts[series])
        stop = np.minimum(slots + horizon, (panel.starts + panel.lengths)[series])
        slots = slots[(seen[slots] > seen[first]) & (seen[stop] > seen[slots])]
        stride = -(-len(slots) // most) or 1
        while math.gcd(stride, windows.season) > 1:  # Origins then fall all over the season.
            stride += 1
        ticks = panel.ticks[slots]
        slots = slots[(ticks.max(initial=span.start) - ticks) % stride == 0]
        if len(slots) > 2 * most:  # Even a single tick has that many series.
            slots = np.sort(np.random.default_rng(0).choice(slots, most, replace=False))
        return cls(windows, panel, slots, is_shown)

    @property
    def ahead(self) -> np.ndarray:
        """[N, H], the slots that are forecast."""
        return np.add.outer(self.slots, np.arange(self.panel.horizon))

    @functools.cached_property
    def truth(self) -> Truth:
        """The values that followed each origin."""
        panel = self.panel
        scales = panel.scales(self.windows.season)[self.slots]
        return Truth(panel.values[self.ahead], scales[:, None], panel.ticks[self.ahead])

    def forecast(self, method: Method) -> Predicted:
        """Runs a method on some windows at a time."""
        width = self.windows.length * (1 + len(self.is_shown))
        size = 2 ** (_VALUES_AT_ONCE // width).bit_length()
        chunks = []
        for start in range(0, len(self.slots), size):
            raw = self.raw_windows(self.slots[start : start + size])
            frame = self.windows.frame(raw["history"])
            window = self.windows.scaled(raw, frame)
            scaled = jax.tree.map(lambda array: array.astype(np.float64), method(window))
            chunks.append(Predicted.of(scaled, window, frame))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *chunks)

    def seasonal_naive(self, window: PyTree) -> Gaussians:
        """The `Method` that repeats the latest season, with the variance of a random walk."""
        season = self.windows.season
        history = window["history"]
        cycles, steps = np.divmod(np.arange(self.panel.horizon), season)
        mean = latest_season(np.nan_to_num(history), 1.0 - np.isnan(history), season)[:, steps]
        return Gaussians(mean, np.broadcast_to(1.0 + cycles, mean.shape))

    def raw_windows(self, slots: np.ndarray) -> PyTree:
        """Returns the unscaled windows before some of the `slots`."""
        return self.windows.cut(self._source, self.panel.series[slots], slots, self.is_shown[None])

    @functools.cached_property
    def _source(self) -> Source:
        return self.windows.source(self.panel)
