"""One Gymnasium environment, stepped so that its episode can be played again.

Each episode begins from a new seed, so the seed and the actions so far determine the state.
Workers use this module, so it imports no JAX.
"""

import contextlib
import math
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from haiku_models.errors import RunError, UsageError
from haiku_models.rl.envs import containers
from haiku_models.rl.envs.containers import MASK_KEY, entry, gym_spaces
from haiku_models.rl.envs.masks import as_mask, has_choice, mask_parts
from haiku_models.rl.envs.sources import Source

MAX_RECORDED_STEPS = 100_000
HOW_TO_REPEAT = (
    "For that, it must draw from self.np_random after super().reset(seed=seed), and it and its "
    "wrappers must keep nothing from one episode to the next. For running statistics, use "
    "normalize_observations and normalize_rewards."
)
_SEEDS = 2**31
_OUTCOME = struct.Struct("3d")
_API = (
    "reset(seed=None, options=None) returning observation and info, and step(action) returning "
    "observation, reward, terminated, truncated and info"
)


class StepOptions(NamedTuple):
    """What is to be read from an environment, beside its observations and rewards."""

    heads: Sequence[int] = ()  # each head's number of choices, if actions are masked
    info_keys: Sequence[str] = ()


class Step(NamedTuple):
    """What an action led to."""

    observation: list[np.ndarray]
    reward: float
    raw_reward: float  # beneath all wrappers
    terminated: bool
    truncated: bool
    info: list[float]  # NaN for a key that the step's info lacks


class Record(NamedTuple):
    """An episode so far. There is a checksum for the reset, and one for each action."""

    seed: int
    actions: Any  # a list, or an array, which crosses to another process sooner
    checksums: list[int]


class Stepper:
    """Makes an environment from `source`, with `more` arguments. Close it when done.

    Attributes:
      environment: with all its wrappers.
      has_given_mask: whether the environment has given an action mask so far.
    """

    def __init__(self, source: Source, options: StepOptions, **more: Any) -> None:
        self.environment = source.make(**more)
        self.has_given_mask = False
        self._source = source
        self._options = options
        self._action_space = self.environment.action_space
        self._parts = list(containers.parts(self.environment.observation_space))
        self._mask_parts = mask_parts(self.environment.observation_space)
        self._counter = _RewardCounter(self.environment.unwrapped.step)
        # Patched, because another wrapper would hide attributes from the wrappers above.
        self.environment.unwrapped.step = self._counter
        has_method = self.environment.has_wrapper_attr("action_masks")
        self._masks = self.environment.get_wrapper_attr("action_masks") if has_method else None
        self._record = Record(0, [], [])
        self._reported = 0
        self._age = 0

    def reset(self, seed: int | None = None) -> list[np.ndarray]:
        """Begins an episode from `seed`, or by default from the last episode's seed plus 1."""
        seed = (self._record.seed + 1) % _SEEDS if seed is None else seed
        return self._source.limited("reset", self._reset, seed)

    def step(self, action: Any) -> Step:
        """Takes an action. After an episode's last, call `reset`."""
        return self._source.limited("step", self._step, action)

    def unreported(self) -> tuple[int, Record]:
        """Returns how many of the episode's steps earlier calls have given, and the rest of it.

        Of an episode that is too long to record, only the seed is left.
        """
        seed, actions, checksums = self._record
        if self._age > MAX_RECORDED_STEPS:
            return 0, Record(seed, [], [])
        start = self._reported
        self._reported = len(actions)
        return start, Record(seed, np.array(actions[start:]), checksums[start:])

    def replay(self, record: Record) -> list[np.ndarray] | None:
        """Plays an episode again. Returns its last observation, or None once it differs."""
        observation = self.reset(record.seed)
        for index, checksum in enumerate(record.checksums):
            if self._record.checksums[index] != checksum:
                return None
            if index == len(record.actions):
                return observation
            observation = self.step(record.actions[index]).observation
        return None

    def description(self) -> str:
        """The environment's spec, with the wrappers and the limits that its registration added."""
        return repr(self.environment.spec)

    def close(self) -> None:
        """Closes the environment."""
        self._source.close(self.environment)

    def _reset(self, seed: int) -> list[np.ndarray]:
        try:
            result = self.environment.reset(seed=seed, options=None)
        except TypeError as error:
            if "reset() got an unexpected keyword" not in str(error):
                raise
            result = None
        if not isinstance(result, tuple) or len(result) != 2:
            raise self._outdated()
        self._record = Record(seed, [], [])
        self._reported = 0
        self._age = 0
        parts = self._parts_of(result[0])
        observation = parts + self._mask(parts, result[1])
        self._record.checksums.append(_checksum(observation))
        return observation

    def _step(self, action: Any) -> Step:
        action = within_bounds(self._action_space, action)
        recorded = action.copy()
        self._counter.total = 0.0
        result = self.environment.step(action)
        if len(result) != 5:
            raise self._outdated()
        self._age += 1
        reward = float(_item(result[1]))
        terminated = bool(_item(result[2]))
        truncated = bool(_item(result[3])) or self._age == self._source.max_steps
        parts = self._parts_of(result[0])
        if terminated or truncated:
            mask = self._last_mask(parts, result[4], is_needed=not terminated)
        else:
            mask = self._mask(parts, result[4])
        observation = parts + mask
        if self._age <= MAX_RECORDED_STEPS:
            self._record.actions.append(recorded)
            outcome = _OUTCOME.pack(reward, terminated, truncated)
            self._record.checksums.append(zlib.crc32(outcome, _checksum(observation)))
        numbers = [self._number(result[4], key) for key in self._options.info_keys]
        raw_reward = reward if math.isnan(self._counter.total) else self._counter.total
        return Step(observation, reward, raw_reward, terminated, truncated, numbers)

    def _parts_of(self, value: Any) -> list[np.ndarray]:
        """Copies, as an environment may use the same memory for its next observation."""
        return [
            containers.shaped(np.array(containers.at(value, path)), path, part.shape)
            for path, part in self._parts
        ]

    def _mask(self, parts: Sequence[np.ndarray], info: Any) -> list[np.ndarray]:
        """Returns a list of the mask, or an empty list if actions are not masked."""
        heads = self._options.heads
        if not heads:
            return []
        given = self._masks() if callable(self._masks) else entry(info, MASK_KEY)
        if given is None and self._mask_parts:
            given = [parts[index].ravel() for index in self._mask_parts]
        if given is None:
            return self._all_legal()
        self.has_given_mask = True
        mask = as_mask(given, heads, self._source.name)
        if not has_choice(mask, heads):
            raise RunError(
                f"{self._source.name}: its mask leaves no legal action, {self._age} steps into the "
                f"episode of seed {self._record.seed}. End the episode there, or allow one."
            )
        return [mask]

    def _last_mask(
        self, parts: Sequence[np.ndarray], info: Any, is_needed: bool
    ) -> list[np.ndarray]:
        """An environment may have no valid mask at an episode's end: other libraries need none."""
        with contextlib.suppress(Exception):
            if is_needed:
                return self._mask(parts, info)
        return self._all_legal()

    def _all_legal(self) -> list[np.ndarray]:
        return [np.ones(sum(self._options.heads), bool)] if self._options.heads else []

    def _number(self, info: Any, key: str) -> float:
        value = entry(info, key)
        try:
            return math.nan if value is None else float(_item(value))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"env.log_info: expected a number as info[{key!r}], got {value!r:.80}."
            ) from error

    def _outdated(self) -> UsageError:
        name = type(self.environment.unwrapped).__name__
        return UsageError(f"env.name: expected {name} to have {_API}.")


class _RewardCounter:
    """Sums the rewards of the innermost `step`, which wrappers may call any number of times."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step
        self._is_inside = False
        self.total = 0.0
        """NaN if a reward is not a number until a wrapper has converted it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:  # The environment calls itself.
            return self._step(*args, **kwargs)
        self._is_inside = True
        try:
            result = self._step(*args, **kwargs)
        finally:
            self._is_inside = False
        try:
            self.total += float(_item(result[1]))
        except (TypeError, ValueError):
            self.total = math.nan
        return result


def within_bounds(space: Any, action: Any) -> Any:
    """Gives an action its space's dtype, and clips it: float32 may round a bound outwards."""
    action = np.asarray(action, space.dtype)
    if not isinstance(space, gym_spaces.Box):
        return action[()]
    return np.minimum(np.maximum(action, space.low), space.high)  # `clip` takes thrice as long.


def _item(value: Any) -> Any:
    return value if isinstance(value, (float, int)) else np.asarray(value).item()


def _checksum(arrays: Sequence[np.ndarray]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum
