"""Gymnasium environments, stepped on the host.

Axes: T steps of a rollout, B environments, E episodes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from haiku_models.errors import RunError
from haiku_models.rl import workers
from haiku_models.rl.episodes import Episodes
from haiku_models.rl.sources import Source
from haiku_models.rl.spaces import Observation
from haiku_models.rl.stepper import Record, Wanted
from haiku_models.rl.transitions import Transitions

Act = Callable[[Observation, np.ndarray, int], Any]
"""Is given observations [B, ...], which of them begin an episode, and the number of the step."""


class HostedEnvironments:
    """B copies of an environment. Close them when done.

    Args:
      source: makes one.
      wanted: what to read from them.
      dtypes: of the arrays of an observation.
      count: B.
      subprocesses: whether each gets a process of its own.
    """

    def __init__(
        self,
        source: Source,
        wanted: Wanted,
        dtypes: Sequence[np.dtype],
        count: int,
        subprocesses: bool = False,
    ) -> None:
        kind = workers.Subprocesses if subprocesses else workers.InProcess
        self._workers = kind(source, wanted, count)
        self._name = source.name
        self._info_keys = wanted.info_keys
        self._dtypes = dtypes
        self._count = count
        self._each: list[Any] = [None] * count  # its observation
        self._first = np.ones(count, bool)

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        """Begins a new episode in some, by index: from a seed, or from the one after its last."""
        observed = self._workers.call("reset", {index: (seed,) for index, seed in seeds.items()})
        for index, observation in zip(seeds, observed, strict=True):
            self._each[index] = observation
            self._first[index] = True

    def rollout(self, act: Act, length: int) -> Transitions:
        """Takes `length` steps. `act` returns the algorithm's actions and the environment's."""
        steps = []
        observation = self._stacked(self._each)
        for time in range(length):
            first = self._first.copy()
            action, own_action = act(observation, first, time)
            seen = self._step(range(self._count), own_action)
            steps.append(seen._replace(observation=observation, action=action, first=first))
            ended = np.flatnonzero(seen.terminated | seen.truncated).tolist()
            self.reset(dict.fromkeys(ended))
            observation = self._stacked(self._each) if ended else seen.next_observation
        seen = jax.tree.map(lambda *arrays: np.stack(arrays, axis=1), *steps)
        dtype = jax.dtypes.canonicalize_dtype(float)
        return seen._replace(
            reward=seen.reward.astype(dtype),
            own_reward=seen.own_reward.astype(dtype),
            info={key: seen.info[..., i].astype(dtype) for i, key in enumerate(self._info_keys)},
        )

    def play(self, act: Act, seeds: Sequence[int], limit: int) -> Episodes:
        """Plays an episode of up to `limit` steps for each seed, B at a time."""
        episodes = Episodes.empty(len(seeds), len(self._info_keys), np)
        playing = dict(enumerate(range(min(len(seeds), self._count))))  # by environment
        begun = len(playing)
        self.reset(dict(enumerate(np.resize(seeds, self._count).tolist())))
        time = 0
        while playing:
            actions = np.asarray(act(self._stacked(self._each), self._first.copy(), time))
            seen = self._step(list(playing), actions)
            own = list(playing.values())
            before = Episodes(*(array[own] for array in episodes))
            ends = seen.terminated | seen.truncated
            after = before.after(seen.own_reward, seen.reward, ends, seen.info)
            for array, part in zip(episodes, after, strict=True):
                array[own] = part
            for index in np.array(list(playing))[ends | (after.lengths >= limit)].tolist():
                del playing[index]
                if begun < len(seeds):
                    self.reset({index: seeds[begun]})
                    playing[index] = begun
                    begun += 1
            time += 1
        return episodes

    def records(self) -> list[Record]:
        """Returns each one's episode so far."""
        return self._workers.call("record", dict.fromkeys(range(self._count), ()))

    def replay(self, records: Sequence[Record]) -> list[int]:
        """Takes up those episodes. Returns the indices of those that differed, and began anew."""
        self._each = self._workers.call("replay", dict(enumerate((own,) for own in records)))
        self._first = np.array([not record.actions for record in records])
        failed = [index for index, observation in enumerate(self._each) if observation is None]
        self.reset(dict.fromkeys(failed))
        return failed

    def close(self) -> None:
        """Ends the environments, and their processes."""
        self._workers.close()

    def _step(self, indices: Sequence[int], actions: np.ndarray) -> Transitions:
        """Steps some, by their rows of `actions`. What came before the step is left blank."""
        steps = self._workers.call("step", {index: (actions[index],) for index in indices})
        for index, step in zip(indices, steps, strict=True):
            self._each[index] = step.observation
        self._first[:] = False
        observations, *others = zip(*steps, strict=True)
        reward, own_reward, terminated, truncated, info = map(np.array, others)
        self._require_finite("reward", reward)
        after = self._stacked(observations)
        return Transitions([], None, reward, after, terminated, truncated, None, own_reward, info)

    def _stacked(self, observations: Sequence[Observation]) -> Observation:
        by_part = zip(zip(*observations, strict=True), self._dtypes, strict=True)
        stacked = [np.array(arrays, dtype) for arrays, dtype in by_part]
        for array in stacked:
            self._require_finite("observation", array)
        return stacked

    def _require_finite(self, what: str, array: np.ndarray) -> None:
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise RunError(
                f"{self._name} returned a value that is not finite as its {what}. Earlier "
                "checkpoints are kept."
            )


def to_nested(records: Sequence[Record]) -> dict[str, np.ndarray]:
    """The stored form of some episodes, which has no empty array."""
    actions = [action for record in records for action in record.actions]
    checksums = [checksum for record in records for checksum in record.checksums]
    arrays = {
        "seeds": np.array([record.seed for record in records], np.uint32),
        "lengths": np.array([len(record.checksums) for record in records], np.int32),
        "actions": np.array(actions),
        "checksums": np.array(checksums, np.uint32),
    }
    return {name: array for name, array in arrays.items() if array.size}


def from_nested(stored: Mapping[str, np.ndarray]) -> list[Record]:
    """The inverse of `to_nested`."""
    actions = iter(stored.get("actions", ()))
    checksums = iter(stored.get("checksums", ()))
    return [
        Record(
            int(seed),
            [next(actions) for _ in range(length - 1)],
            [int(next(checksums)) for _ in range(length)],
        )
        for seed, length in zip(stored["seeds"], stored["lengths"], strict=True)
    ]
