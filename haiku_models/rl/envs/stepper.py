"""One Gymnasium environment as people write them, stepped so that its episode can be played again.

Each episode begins from a seed of its own, so that seed and the actions since say where it stands.
Workers use this, so it has no JAX.
"""

import contextlib
import math
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haiku_models.errors import RunError, UsageError
from haiku_models.rl.envs import containers
from haiku_models.rl.envs.containers import kinds
from haiku_models.rl.envs.sources import Source

MAX_RECORDED_STEPS = 100_000
MASK_KEY = "action_mask"
_SEEDS = 2**31
_OUTCOME = struct.Struct("3d")
_API = (
    "reset(seed=None, options=None) returning observation and info, and step(action) returning "
    "observation, reward, terminated, truncated and info"
)


class MaskError(UsageError):
    """What was given as an action mask is none."""


class StepOptions(NamedTuple):
    """What is to be read from an environment, beside its observations and rewards."""

    heads: Sequence[int] = ()  # how many choices each has, if actions are masked
    info_keys: Sequence[str] = ()


class Step(NamedTuple):
    """What an action led to."""

    observation: list[np.ndarray]
    reward: float
    own_reward: float  # beneath all wrappers
    terminated: bool
    truncated: bool
    info: list[float]  # NaN for a key that it lacks


class Record(NamedTuple):
    """An episode so far. It has one checksum more than actions: the first is of the reset."""

    seed: int
    actions: list[Any]
    checksums: list[int]


class Stepper:
    """Makes an environment from `source`, with `more` arguments. Close it when done.

    Attributes:
      environment: with all its wrappers.
      has_given_mask: whether it has, so far.
    """

    def __init__(self, source: Source, wanted: StepOptions, **more: Any) -> None:
        self.environment = source.make(**more)
        self.has_given_mask = False
        self._source = source
        self._wanted = wanted
        self._action_space = self.environment.action_space
        self._parts = list(containers.parts(self.environment.observation_space))
        self._counter = _RewardCounter(self.environment.unwrapped.step)
        # On the object itself: a further wrapper would hide its attributes from the one above.
        self.environment.unwrapped.step = self._counter
        has_method = self.environment.has_wrapper_attr("action_masks")
        self._masks = self.environment.get_wrapper_attr("action_masks") if has_method else None
        self._record = Record(0, [], [])
        self._age = 0

    def reset(self, seed: int | None = None) -> list[np.ndarray]:
        """Begins the episode of that seed, or by default of the one after the last."""
        seed = (self._record.seed + 1) % _SEEDS if seed is None else seed
        try:
            result = self.environment.reset(seed=seed, options=None)
        except TypeError as error:
            if "reset() got an unexpected keyword" not in str(error):
                raise
            result = None
        if not isinstance(result, tuple) or len(result) != 2:
            raise self._outdated()
        self._record = Record(seed, [], [])
        self._age = 0
        observation = self._parts_of(result[0]) + self._mask(result[1])
        self._record.checksums.append(_checksum(observation))
        return observation

    def step(self, action: Any) -> Step:
        """Takes an action. After an episode's last, call `reset`."""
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
        if terminated or truncated:
            mask = self._last_mask(result[4], is_needed=not terminated)
        else:
            mask = self._mask(result[4])
        observation = self._parts_of(result[0]) + mask
        if self._age <= MAX_RECORDED_STEPS:
            self._record.actions.append(recorded)
            outcome = _OUTCOME.pack(reward, terminated, truncated)
            self._record.checksums.append(zlib.crc32(outcome, _checksum(observation)))
        numbers = [self._number(result[4], key) for key in self._wanted.info_keys]
        own_reward = reward if math.isnan(self._counter.total) else self._counter.total
        return Step(observation, reward, own_reward, terminated, truncated, numbers)

    def record(self) -> Record:
        """Returns the present episode: of one that is too long, only its seed."""
        seed, actions, checksums = self._record
        if self._age > MAX_RECORDED_STEPS:
            return Record(seed, [], [])
        return Record(seed, list(actions), list(checksums))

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
        """What it was made as: with the wrappers and the limits that its registration gave it."""
        return repr(self.environment.spec)

    def close(self) -> None:
        """Closes the environment."""
        self.environment.close()

    def _parts_of(self, value: Any) -> list[np.ndarray]:
        """Copies, as an environment may use the same memory for its next observation."""
        return [
            containers.shaped(np.array(containers.at(value, path)), path, part.shape)
            for path, part in self._parts
        ]

    def _mask(self, info: Any) -> list[np.ndarray]:
        """Returns one array, or if actions are not masked none."""
        heads = self._wanted.heads
        if not heads:
            return []
        given = self._masks() if callable(self._masks) else entry(info, MASK_KEY)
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

    def _last_mask(self, info: Any, is_needed: bool) -> list[np.ndarray]:
        """Other libraries ask for none at an episode's end, so an environment may have none."""
        with contextlib.suppress(Exception):
            if is_needed:
                return self._mask(info)
        return self._all_legal()

    def _all_legal(self) -> list[np.ndarray]:
        return [np.ones(sum(self._wanted.heads), bool)] if self._wanted.heads else []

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
    """Stands in for an environment's `step`, which its wrappers may call any number of times."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step
        self._is_inside = False
        self.total = 0.0
        """It is NaN if a reward is no number, but something that a wrapper makes one of."""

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
    if not isinstance(space, kinds.Box):
        return action[()]
    return np.minimum(np.maximum(action, space.low), space.high)  # `clip` takes thrice as long.


def as_mask(given: Any, heads: Sequence[int], where: str) -> np.ndarray:
    """Reads a flag for each choice: in one array, or in one for each head."""
    is_by_head = isinstance(given, list | tuple) and len(given) and np.ndim(given[0])
    mask = np.concatenate([np.ravel(own) for own in given]) if is_by_head else np.ravel(given)
    if len(mask) != sum(heads) or mask.dtype.kind not in "biuf" or not np.all(mask**2 == mask):
        layout = f" ({' + '.join(map(str, heads))}, head by head)" if len(heads) > 1 else ""
        raise MaskError(
            f"{where}: expected an action mask of {sum(heads)} flags{layout}, true or 1 where a "
            f"choice is legal; got {given!r:.120}."
        )
    return mask.astype(bool)


def has_choice(mask: np.ndarray, heads: Sequence[int]) -> bool:
    """Whether a mask leaves every head a legal choice."""
    if len(heads) == 1:
        return bool(mask.any())
    return bool(np.logical_or.reduceat(mask, np.cumsum([0, *heads[:-1]])).all())


def entry(info: Any, key: str) -> Any:
    """Takes "a.b" from a dict's dict, unless it has that key itself."""
    if not isinstance(info, Mapping):
        return None
    outer, dot, inner = key.partition(".")
    return info.get(key) if key in info or not dot else entry(info.get(outer), inner)


def _item(value: Any) -> Any:
    return value if isinstance(value, (float, int)) else np.asarray(value).item()


def _checksum(arrays: Sequence[np.ndarray]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum
