"""jaxline's `Checkpointer` interface, on disk."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxline import utils
from ml_collections import ConfigDict

from haiku_models.runs import trees
from haiku_models.runs.store import Series

_POLL_SECONDS = 0.1


class NoMoreCheckpoints(Exception):  # noqa: N818 - it ends a loop, as StopIteration does
    """Raised through jaxline's evaluation loop, which has no other way out."""


class DiskCheckpointer:
    """Saves each series of jaxline's state under `path`.

    Args:
      path: a run's checkpoints folder.
      keep: how many checkpoints of the "latest" series to keep; of any other, one is kept.
    """

    def __init__(self, path: Path, keep: int) -> None:
        self._path = path
        self._keep = keep
        self._states: dict[str, ConfigDict] = {}
        self._series: dict[str, Series] = {}

    def series(self, name: str) -> Series:
        """Returns a series' store."""
        if name not in self._series:
            self._series[name] = Series(self._path / name, self._keep if name == "latest" else 1)
        return self._series[name]

    def get_experiment_state(self, ckpt_series: str) -> ConfigDict:
        return self._states.setdefault(ckpt_series, ConfigDict(type_safe=False))

    def save(self, ckpt_series: str) -> None:
        state = dict(self.get_experiment_state(ckpt_series).items())
        snapshot = state.pop("experiment_module").snapshot_state()
        state["train_step_rng"] = utils.get_first(state.get("train_step_rng"))
        tree = trees.to_nested({"experiment": snapshot, "jaxline": state})
        tree["only_dicts"] = trees.is_nested(snapshot)
        # Copied now: the next update will donate these buffers while the save is under way.
        self.series(ckpt_series).save(state["global_step"], jax.tree.map(_copy_to_host, tree))

    def restore(self, ckpt_series: str) -> None:
        _, tree = self.series(ckpt_series).load()
        state = self.get_experiment_state(ckpt_series)
        experiment, snapshot = state.experiment_module, tree.get("experiment", {})
        if not tree["only_dicts"]:
            snapshot = trees.from_nested(experiment.snapshot_state(), snapshot)
        experiment.restore_from_snapshot(snapshot)
        for key, value in tree["jaxline"].items():
            state[key] = utils.bcast_local_devices(value) if key == "train_step_rng" else value

    def can_be_restored(self, ckpt_series: str) -> bool:
        return bool(self.series(ckpt_series).steps())

    def restore_path(self, ckpt_series: str) -> str | None:
        series = self.series(ckpt_series)
        steps = series.steps()
        return str(series.path / str(steps[-1])) if steps else None

    def wait_for_checkpointing_to_finish(self) -> None:
        for series in self._series.values():
            series.wait()


class Following:
    """Wraps an evaluator's checkpointer, so that asking for a path waits for a new checkpoint.

    jaxline would look every ten seconds, for ever.

    Args:
      checkpointer: any jaxline checkpointer.
      more_expected: tells whether another checkpoint may yet come.
      initial_weights: whether to say once that there is none yet, so that jaxline evaluates those.
    """

    def __init__(
        self, checkpointer: Any, more_expected: Callable[[], bool], initial_weights: bool
    ) -> None:
        self._initial_weights = initial_weights
        self._checkpointer = checkpointer
        self._more_expected = more_expected
        self._last: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._checkpointer, name)

    def restore_path(self, ckpt_series: str) -> str | None:
        if self._initial_weights and not self._checkpointer.can_be_restored(ckpt_series):
            self._initial_weights = False
            return None
        while True:
            expected = self._more_expected()  # Asked first, or a last checkpoint could be missed.
            path = self._checkpointer.restore_path(ckpt_series)
            if path is not None and path != self._last:
                self._last = path
                return path
            if not expected:
                raise NoMoreCheckpoints
            time.sleep(_POLL_SECONDS)


def _copy_to_host(leaf: Any) -> Any:
    return np.array(leaf) if isinstance(leaf, jax.Array | np.ndarray) else leaf
