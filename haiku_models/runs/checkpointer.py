"""jaxline's `Checkpointer` interface, on disk.

Axes: D devices.
"""

import contextlib
import json
import logging
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxline import utils
from ml_collections import ConfigDict

from haiku_models.compat import patches
from haiku_models.hardware import hosts
from haiku_models.runs import containers, migrate, trees
from haiku_models.runs.store import Series
from haiku_models.runs.trees import Nested

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_IN_MEMORY = "in memory"
_RNG = "train_step_rng"


class NoMoreCheckpoints(Exception):  # noqa: N818 - it ends a loop, as StopIteration does
    """Raised through jaxline's evaluation loop, which has no other way out."""


class DiskCheckpointer:
    """Saves each series of jaxline's state under `path`.

    All hosts must save and restore the "latest" series together. Only the chief uses the disk.

    Args:
      path: a run's checkpoints folder.
      keep: how many checkpoints of the "latest" series to keep; of any other, one is kept.
      mode: jaxline's. Each `eval_NAME` has different scores, and so a separate "best" series.
      in_memory_too: whether to start from jaxline's in-memory checkpoint while the disk has none,
        and to keep the newest checkpoint in memory too.
      upload: as for `Series`.
    """

    def __init__(
        self,
        path: Path,
        keep: int,
        mode: str = "train",
        *,
        in_memory_too: bool = False,
        upload: Callable[[], None] = lambda: None,
    ) -> None:
        self._upload = upload
        self._in_memory_too = in_memory_too
        self._path = path
        self._keep = keep
        self._best = f"best-{mode}" if mode.startswith("eval_") else "best"
        self._states: dict[str, ConfigDict] = {}
        self._series: dict[str, Series] = {}

    def series(self, name: str) -> Series:
        """Returns a series' store."""
        if name not in self._series:
            folder = self._path / (self._best if name == "best" else name)
            self._series[name] = Series(folder, self._keep if name == "latest" else 1, self._upload)
        return self._series[name]

    def get_experiment_state(self, ckpt_series: str) -> ConfigDict:
        return self._states.setdefault(ckpt_series, ConfigDict(type_safe=False))

    def save(self, ckpt_series: str) -> None:
        self.write(ckpt_series, self.get_experiment_state(ckpt_series))

    def write(self, ckpt_series: str, jaxline_state: Mapping[str, Any]) -> None:
        """Takes a snapshot of the state's experiment, and starts to save both."""
        state = dict(jaxline_state.items())
        experiment = state.pop("experiment_module")
        snapshot = experiment.snapshot_state()
        if self._in_memory_too:
            patches.set_memory_checkpoint(ckpt_series, state | {"experiment_module": snapshot})
        if ckpt_series != "latest":  # An evaluator saves only what is better, at whatever step.
            self.series(ckpt_series).outdate()
        is_pmapped = _has_device_axis(state.get(_RNG))
        if is_pmapped:
            state[_RNG] = utils.get_first(state[_RNG])
        # This copies the arrays: the next update will donate them while the save is under way.
        whole = {"experiment": snapshot, "jaxline": state}
        tree, outline = containers.take_apart(whole)
        tree["outline"] = json.dumps(outline)
        tree["rng_is_pmapped"] = is_pmapped
        tree["devices"] = _arrays_by_device(experiment, on_all_hosts=ckpt_series == "latest")
        if hosts.is_chief():
            self.series(ckpt_series).save(state["global_step"], tree)

    def restore(self, ckpt_series: str) -> None:
        state = self.get_experiment_state(ckpt_series)
        experiment = state.experiment_module
        if self.restore_path(ckpt_series) == _IN_MEMORY:
            given = patches.memory_checkpoint(ckpt_series) or {}
            experiment.restore_from_snapshot(given.pop("experiment_module"))
            state.update(given)
            return
        is_shared = ckpt_series == "latest"
        series = self.series(ckpt_series)
        stored = _load_from_chief(series) if is_shared and hosts.count() > 1 else series.load()[1]
        tree = migrate.checkpoint(stored, experiment.snapshot_state)
        whole = _rebuilt(tree, experiment)
        experiment.restore_from_snapshot(whole["experiment"])
        _restore_by_device(experiment, tree.get("devices", {}), on_all_hosts=is_shared)
        for key, value in whole["jaxline"].items():
            is_pmapped = key == _RNG and tree["rng_is_pmapped"]
            state[key] = utils.bcast_local_devices(value) if is_pmapped else value

    def can_be_restored(self, ckpt_series: str) -> bool:
        return self.restore_path(ckpt_series) is not None

    def restore_path(self, ckpt_series: str) -> str | None:
        series = self.series(ckpt_series)
        steps = hosts.from_chief(series.steps) if ckpt_series == "latest" else series.steps()
        if not steps and self._in_memory_too and patches.memory_checkpoint(ckpt_series):
            return _IN_MEMORY
        return str(series.path / str(steps[-1])) if steps else None

    def check(self) -> None:
        """Raises the error of a background save that has failed."""
        for series in self._series.values():
            series.check()

    def wait_for_checkpointing_to_finish(self) -> None:
        for series in list(self._series.values()):
            series.wait()


class Following:
    """Wraps an evaluator's checkpointer, so that asking for a path waits for a new checkpoint.

    jaxline would look every ten seconds, for ever.

    Args:
      checkpointer: any jaxline checkpointer.
      more_expected: tells whether another checkpoint may yet come.
      initial_weights: whether to say once that there is none yet, so that jaxline evaluates
        the initial weights.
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
            # Asked first, or a last checkpoint could be missed.
            expected = hosts.from_chief(self._more_expected)
            path = self._checkpointer.restore_path(ckpt_series)
            if path is not None and path != self._last:
                self._last = path
                return path
            if not expected:
                raise NoMoreCheckpoints
            time.sleep(_POLL_SECONDS)


def _has_device_axis(key: Any) -> bool:
    """An experiment may override `initialize_train_step_rng` to keep just one key."""
    if key is None:
        return False
    return key.ndim > (0 if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else 1)


def _rebuilt(tree: Nested, experiment: Any) -> dict[str, Any]:
    outline = json.loads(tree["outline"])
    current = {}
    if containers.needs_current(outline):
        with contextlib.suppress(Exception):  # There may be no state before the first step.
            current["experiment"] = experiment.snapshot_state()
    return containers.put_together(tree, outline, current)


def _load_from_chief(series: Series) -> Nested:
    """Has the chief load the newest checkpoint, and send it to the other hosts."""
    arrays: list[np.ndarray] = []

    def described() -> list[Any]:
        leaves = list(trees.items(series.load()[1]))
        found = [(p, np.asarray(x)) for p, x in leaves if isinstance(x, np.ndarray | np.generic)]
        arrays.extend(array for _, array in found)
        values = [(p, x) for p, x in leaves if not isinstance(x, np.ndarray | np.generic)]
        return [values, [(path, array.shape, array.dtype.name) for path, array in found]]

    leaves, shapes = hosts.from_chief(described)
    content = hosts.chiefs_bytes(b"".join(array.tobytes() for array in arrays))
    start = 0
    for path, shape, dtype in shapes:
        flat = np.frombuffer(content, jnp.dtype(dtype), int(np.prod(shape)), start)
        leaves.append((path, flat.reshape(shape).copy()))
        start += flat.nbytes
    return trees.from_items(leaves)


def _arrays_by_device(experiment: Any, *, on_all_hosts: bool) -> Nested:
    """The arrays [D, ...] of `CHECKPOINT_ATTRS` that differ by device: jaxline saves only row 0."""
    found: Nested = {}
    for name in experiment.CHECKPOINT_ATTRS:
        leaves = dict(enumerate(jax.tree.leaves(getattr(experiment, name, None))))
        leaves = {index: leaf for index, leaf in leaves.items() if _is_by_device(leaf)}
        sums = [[zlib.crc32(row.tobytes()) for row in _to_host(x)] for x in leaves.values()]
        by_host = hosts.gathered(sums) if on_all_hosts else [sums]
        for (index, leaf), *rows in zip(leaves.items(), *by_host, strict=True):
            if len(np.unique(rows)) > 1:
                array = hosts.joined(_to_host(leaf)) if on_all_hosts else _to_host(leaf)
                found.setdefault(name, {})[str(index)] = array
    return found


def _restore_by_device(experiment: Any, stored: Nested, *, on_all_hosts: bool) -> None:
    """Gives each device its saved row, after jaxline has given row 0 to all of them."""
    local = jax.local_devices()
    count = jax.process_count() if on_all_hosts else 1
    for name, arrays in stored.items():
        leaves, structure = jax.tree.flatten(getattr(experiment, name, None))
        saved_count = len(next(iter(arrays.values())))
        if saved_count != len(local) * count:
            logger.warning(
                "%s differed between the %d devices that saved it. These %d all get the first's.",
                *(name, saved_count, len(local) * count),
            )
            continue
        for index, array in arrays.items():
            if int(index) < len(leaves):
                share = np.split(array, count)[jax.process_index() if on_all_hosts else 0]
                leaves[int(index)] = _like(leaves[int(index)], patches.put_sharded(share, local))
        if leaves:
            setattr(experiment, name, jax.tree.unflatten(structure, leaves))


def _is_by_device(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return is_array and leaf.shape[:1] == (jax.local_device_count(),)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _to_host(leaf: Any) -> np.ndarray:
    return np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _like(leaf: Any, array: jax.Array) -> jax.Array:
    if _is_key(leaf):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
    return array
