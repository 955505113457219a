"""Which windows a run trains on. The origins are drawn on the host, and cut out on the devices.

Axes: N origins, B rows of a batch, H steps ahead, R slots, S series, F columns that change.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.data.series.panel import Panel
from haiku_models.tasks.series import synthetic
from haiku_models.tasks.series.windows import Source, Windows
from haiku_models.training import shuffling
from haiku_models.training.objective import ROW_WEIGHTS
from haiku_models.training.program import Sampler
from haiku_models.training.state import PyTree

NUM_ORIGINS = 2**19
_MOST_REPEATS = 100  # of a real value among their targets, on average
_SYNTHETIC_SHARES = (0.25, 0.998)
_SYNTHETIC_VALUES = 2**20
_MOST_WEIGHT = 20.0


class TrainingOrigins(NamedTuple):
    """Where the training windows are cut."""

    series: Any  # [N]
    slots: Any  # [N]
    scales: Any  # [N], MASE's scale of the series, or NaN
    is_shown: Any  # [N, F], whether a covariate's steps ahead are given


@dataclasses.dataclass(frozen=True)
class WindowSampler:
    """Draws windows whose targets all lie before some tick.

    Attributes:
      windows: the encoder.
      known_ahead: [F], the covariates that will be known ahead; or None if any may be.
      synthetic_share: of the windows; or None, for more where there are few real windows.
      batch_size: of the global batch.
      dtype: of the model.
    """

    windows: Windows
    known_ahead: np.ndarray | None
    synthetic_share: float | None
    batch_size: int
    dtype: Any

    def before(self, panel: Panel, tick: int) -> Sampler:
        """Returns the training data. Its arrays have the same shapes for any `tick`."""
        panel = panel.before(tick)
        made_up = self._synthetic()
        has_target = ~np.isnan(panel.values) & ~np.isnan(np.roll(panel.values, 1))
        share = self.synthetic_share
        if share is None:
            enough = _MOST_REPEATS * has_target.sum() / panel.horizon
            share = np.clip(1 - enough / NUM_ORIGINS, *_SYNTHETIC_SHARES)
        count = round((1 - share) * NUM_ORIGINS) * has_target.any()
        series, slots, scales = self._spread(panel, count)
        more_series, more_slots, more_scales = self._spread(made_up, NUM_ORIGINS - count)
        origins = TrainingOrigins(
            np.append(series, more_series + len(panel)).astype(np.int32),
            np.append(slots, more_slots + len(panel.values)).astype(np.int32),
            np.append(scales, more_scales),
            self._shown(panel.covariates.shape[1]),
        )
        source = self.windows.source(panel)._replace(
            values=np.append(panel.values, made_up.values),
            starts=np.append(panel.starts, made_up.starts + len(panel.values)),
        )
        arrays = jax.tree.map(self._for_devices, (source, origins))
        return Sampler(int(has_target.sum()), arrays, self._draw)

    def _synthetic(self) -> Panel:
        windows = self.windows
        horizon = windows.layout.horizon
        length = 2 * windows.length + horizon
        count = _SYNTHETIC_VALUES // length
        values = synthetic.generate(count, length, windows.season)
        values = np.pad(values, ((0, 0), (0, horizon)), constant_values=np.nan).ravel()
        zeros = np.zeros(count, int)
        nothing = np.empty((count, 0))
        return Panel(
            nothing, nothing[0], zeros, zeros + length, horizon, zeros, values, nothing, nothing
        )

    def _spread(self, panel: Panel, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns `count` origins' series, slots and scales.

        As in MASE, all series count alike, unless they are too short to fill a window. Later
        origins are likelier: half lie in a series' last quarter.
        """
        slots = np.flatnonzero(~np.isnan(panel.values[1:] + panel.values[:-1])) + 1
        series = panel.series[slots]
        sizes = np.bincount(series, minlength=len(panel))
        later = np.cumsum(sizes)[series] - np.arange(len(slots))  # 1 for a series' last origin
        chances = (np.sqrt(later) - np.sqrt(later - 1)) / np.sqrt(sizes[series])
        totals = np.cumsum(chances * np.minimum(sizes[series], self.windows.length / 2))
        chosen = np.searchsorted(
            totals, (np.arange(count) + 0.5) / max(count, 1) * totals[-1:].sum()
        )
        scales = panel.scales(self.windows.season)[panel.starts + panel.lengths]
        return series[chosen], slots[chosen], scales[series[chosen]]

    def _shown(self, num_columns: int) -> np.ndarray:
        """Hides covariates at random, so that one model serves whichever are known later."""
        rng = np.random.default_rng(0)
        may_show = np.ones(num_columns, bool) if self.known_ahead is None else self.known_ahead
        none_some_all = (0.4, 0.2, 0.4) if self.known_ahead is None else (0.0, 0.2, 0.8)
        chances = rng.choice([0, 0.5, 1], (NUM_ORIGINS, 1), p=none_some_all)
        return may_show & (rng.random((NUM_ORIGINS, num_columns), np.float32) < chances)

    def _for_devices(self, array: np.ndarray) -> np.ndarray:
        return array.astype({"f": self.dtype, "i": np.int32, "b": bool}[array.dtype.kind])

    def _draw(
        self,
        arrays: tuple[Source, TrainingOrigins],
        keys: jax.Array,
        step: jax.Array,
        rows: jax.Array,
    ) -> PyTree:
        source, all_origins = arrays
        windows = self.windows
        positions = step.astype(jnp.uint32) * self.batch_size + rows.astype(jnp.uint32)
        chosen = shuffling.example_indices(keys, positions, NUM_ORIGINS)
        origins = jax.tree.map(lambda array: array[chosen], all_origins)
        window = windows.cut(source, origins.series, origins.slots, origins.is_shown)
        frame = windows.frame(window["history"])
        targets = source.values[origins.slots[:, None] + jnp.arange(windows.layout.horizon)[None]]
        # With these weights, the absolute error in a window's unit becomes MASE's.
        weights = jnp.nan_to_num(frame.unit[:, 0] / origins.scales, nan=1.0)
        return {
            "inputs": windows.prepare(windows.scaled(window, frame)),
            "targets": (targets - frame.centre) / frame.unit,
            ROW_WEIGHTS: jnp.minimum(weights, _MOST_WEIGHT),
        }
