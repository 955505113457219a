"""Minari's datasets, read and written through its library.

Axes: T steps of an episode.
"""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from haiku_models.errors import UsageError, import_extra
from haiku_models.hardware import backends
from haiku_models.rl import observations
from haiku_models.rl.actions import Actions
from haiku_models.rl.envs import containers, env_spec
from haiku_models.rl.envs.containers import MASK_KEY, gym_spaces
from haiku_models.rl.transitions import Transitions
from haiku_models.tasks.logs import log
from haiku_models.tasks.logs.log import Log, Spaces

_METADATA = "metadata.json"
_FAULTS = (AssertionError, KeyError, OSError, TypeError, ValueError)  # of Minari and its storages


def data_folder(path: Path) -> Path | None:
    """Finds a dataset's files, given its folder or any of them."""
    folder = path.parent if path.name in (_METADATA, "main_data.hdf5") else path
    return next((each for each in (folder / "data", folder) if (each / _METADATA).is_file()), None)


class MinariLog:
    """An open dataset. `source` is its path as the user gave it.

    Attributes:
      spaces: as stored.
    """

    def __init__(self, source: str, folder: Path) -> None:
        self._source = source
        storage = import_extra("minari.dataset.minari_storage", "minari").MinariStorage
        try:
            self._metadata = storage.read_raw_metadata(folder)
            # Without these, Minari would run whichever code the dataset names as its environment.
            for key in {"observation_space", "action_space"} - self._metadata.keys():
                raise ValueError(f"its {_METADATA} has no {key}")
            self._storage = storage.read(folder)
        except _FAULTS as error:
            raise self._damaged(error) from error
        self.spaces = Spaces(self._storage.observation_space, self._storage.action_space)

    def step_count(self) -> int:
        """How many steps the dataset says it has."""
        return int(self._metadata.get("total_steps", 0))

    def environment_id(self) -> str | None:
        """The Gymnasium id of the data's environment, if it was made as registered here."""
        stored = json.loads(self._metadata.get("env_spec") or "{}")
        known = import_extra("gymnasium", "rl").registry.get(stored.get("id"))
        if known is None or stored.get("additional_wrappers"):
            return None
        arguments = {k: v for k, v in stored.get("kwargs", {}).items() if k != "render_mode"}
        has_same_limit = stored.get("max_episode_steps") == known.max_episode_steps
        return known.id if has_same_limit and arguments == known.kwargs else None

    def read(self, spaces: Spaces) -> Log:
        """Reads the episodes, as values of some `spaces`."""
        self._require_fit(spaces)
        try:
            stored = self._storage.get_episodes(range(self._storage.total_episodes))
            episodes = [self._episode(index, each, spaces) for index, each in enumerate(stored)]
        except UsageError:
            raise
        except _FAULTS as error:
            raise self._damaged(error) from error
        if not any(len(episode.returns) for episode in episodes):
            raise log.no_ends(self._source, sum(len(episode.rewards) for episode in episodes))
        _, observed, masks, *others = zip(*episodes, strict=True)
        return Log(
            spaces,
            [np.concatenate(part) for part in zip(*observed, strict=True)],
            None if any(mask is None for mask in masks) else np.concatenate(masks),
            *map(np.concatenate, others),
        )

    def _require_fit(self, spaces: Spaces) -> None:
        """The data may have parts that `env.ignore` drops, and other bounds."""
        try:
            paths = [path for path, _ in containers.parts(spaces.observation)]
            found = [containers.at(self.spaces.observation, path) for path in paths]
        except (LookupError, AttributeError, TypeError):
            found = []
        wanted = [part for _, part in containers.parts(spaces.observation)]
        pair = (
            gym_spaces.Tuple([*parts, each.action])
            for parts, each in ((found, self.spaces), (wanted, spaces))
        )
        if not env_spec.is_alike(*pair):
            raise UsageError(
                f"{self._source}: expected the environment's spaces, {spaces.observation!s:.200} "
                f"and {spaces.action}; got {self.spaces.observation!s:.200} and "
                f"{self.spaces.action}. Is the log of another environment, or of another version?"
            )
        layout = observations.layout(spaces.observation, 0)
        step_size = sum(dtype.itemsize * math.prod(shape) for dtype, shape in layout)
        size, limit = self._storage.total_steps * step_size, backends.host_memory() // 3
        if size > limit:
            raise UsageError(
                f"{self._source}: its observations take {size / 2**30:,.1f} GiB, and the limit is "
                f"a third of this machine's memory, {limit / 2**30:,.1f}. Save fewer episodes."
            )

    def _episode(self, index: int, stored: Mapping[str, Any], spaces: Spaces) -> Log:
        length = len(stored["rewards"])

        def locate(step: int) -> str:
            return f"episode {index}, step {step}"

        def array(name: str, values: Any, *shape: int) -> np.ndarray:
            values = np.asarray(values)
            if len(values) != shape[0] or values.size != math.prod(shape):
                raise UsageError(
                    f"{self._source}: episode {index} has {length:,} rewards, so expected its "
                    f"{name} as {list(shape)}, got {list(values.shape)}. Record it again."
                )
            return values

        def checked(space: Any, *parts: np.ndarray) -> Any:
            return log.checked(self._source, space, parts, locate)

        parts = [
            array("observations", containers.at(stored["observations"], path), length + 1, *p.shape)
            for path, p in containers.parts(spaces.observation)
        ]
        actions = array("actions", stored["actions"], length, *spaces.action.shape)
        flags = (array(name, stored[name], length) for name in ("terminations", "truncations"))
        terminated, truncated = (each > 0 for each in checked(log.FLAGS, *flags))
        is_end = terminated | truncated
        if early := np.flatnonzero(is_end[:-1]).tolist():
            reasons = dict.fromkeys(early, "the episode ends, and yet goes on")
            raise log.bad_steps(self._source, reasons, locate, "Begin a new episode after an end.")
        (rewards,) = checked(log.REWARD, array("rewards", stored["rewards"], length))
        masks = (stored.get("infos") or {}).get(MASK_KEY)
        if masks is not None:
            size = Actions(spaces.action, heads=True).size
            masks = array(MASK_KEY, masks, length + 1, size).reshape(-1, size) > 0
        return Log(
            spaces,
            checked(spaces.observation, *parts),
            masks,
            log.checked_actions(self._source, spaces.action, actions, locate),
            rewards,
            np.array([length]),
            terminated.any(keepdims=True),
            np.array([rewards.sum(dtype=np.float64)] if is_end.any() else []),
        )

    def _damaged(self, error: Exception) -> UsageError:
        return UsageError(
            f"{self._source}: is no whole Minari dataset ({type(error).__name__}: {error}). Copy "
            "or record it again."
        )


def write(
    folder: Path, name: str, spaces: Spaces, episodes: Iterable[Transitions], gym_spec: Any
) -> None:
    """Writes episodes [T, ...] as the dataset `name`. A mask follows an observation's parts."""
    minari = import_extra("minari", "minari")
    storage = minari.dataset.minari_storage.MinariStorage.new(
        folder / "data", *spaces, gym_spec, jpeg_encoding=False
    )
    parts = [part for _, part in containers.parts(spaces.observation)]

    def stored(episode: Transitions) -> Any:
        pairs = zip(episode.observation, episode.next_observation, strict=True)
        arrays = [np.concatenate([each, following[-1:]]) for each, following in pairs]
        cast = (array.astype(part.dtype) for array, part in zip(arrays, parts, strict=False))
        return minari.data_collector.EpisodeBuffer(
            observations=containers.assembled(spaces.observation, cast),
            actions=episode.action.astype(spaces.action.dtype),
            rewards=episode.reward.astype(np.float64),
            terminations=episode.terminated,
            truncations=episode.truncated,
            infos={MASK_KEY: arrays[-1]} if len(arrays) > len(parts) else {},
        )

    storage.update_episodes(map(stored, episodes))
    storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})
