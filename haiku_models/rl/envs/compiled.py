"""A gymnax-style environment, stepped inside the compiled program.

Axes: T steps of a rollout, B environments.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.errors import UsageError, import_extra
from haiku_models.rl.actions import Actions
from haiku_models.rl.envs import simulators, spaces
from haiku_models.rl.envs.containers import MASK_KEY, entry, gym_spaces, without
from haiku_models.rl.envs.episodes import Episodes
from haiku_models.rl.envs.masks import MaskError, mask_parts
from haiku_models.rl.envs.spaces import Observation
from haiku_models.rl.transitions import Transitions
from haiku_models.training.state import PyTree


class EnvState(NamedTuple):
    """One environment's state between steps."""

    state: PyTree
    observation: Observation
    age: jax.Array  # steps into its episode
    others: PyTree = None  # in a `CompiledGame`


class Outcome(NamedTuple):
    """What a step leads to, before any reset."""

    env_state: EnvState
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    info: jax.Array  # a number for each of the keys, or NaN


class CompiledEnvironment:
    """Pure functions over an environment and its parameters.

    Args:
      environment: has `observation_space(params)` and `action_space(params)`, and either
        `reset_env` and `step_env`, or `reset` and `step` as in gymnax 1.
      params: its parameters.
      max_steps: truncates episodes, in addition to the environment's limit.
      info_keys: the numbers to take from each step's info.
      ignored: the parts of an observation to leave out.

    Attributes:
      mask_size: if above 0, observations end in a mask of so many choices, from the
        environment's `action_masks(state, params)`, or else from its info or its observation.
    """

    def __init__(
        self,
        environment: Any,
        params: Any,
        max_steps: int | None,
        info_keys: Sequence[str],
        ignored: Sequence[str],
    ) -> None:
        self.mask_size = 0
        self._info_keys = info_keys
        self.environment = environment
        self.params = params
        self._max_steps = max_steps
        self.name = type(simulators.inside(environment)).__name__
        self.is_simulated = simulators.inside(environment) is not environment
        self._steps_per_reset = getattr(environment, "steps_per_reset", 1)
        # The `step` of gymnax's base class resets at every call. A rollout resets ahead, in bulk.
        self._overrides_step = _overrides(environment, "step")
        needed = ("reset", "step") if self._overrides_step else ("reset_env", "step_env")
        for method in ("observation_space", "action_space", *needed):
            if not callable(getattr(environment, method, None)):
                raise UsageError(f"env.name: {self.name} must define {method}, as in gymnax.")
        # Before gymnax 1, `done` was also true at the time limit.
        is_old = _overrides(environment, "is_terminal")
        is_old &= not _overrides(environment, "is_terminated")
        self._limit_within_done = getattr(params, "max_steps_in_episode", None) if is_old else None
        whole_space = _as_gymnasium(environment.observation_space(params))
        self.observation_space = without(whole_space, ignored)
        self.action_space = _as_gymnasium(environment.action_space(params))
        self._actions = Actions(self.action_space, heads=True)
        self._masks: Any = getattr(environment, "action_masks", None)
        self._mask_parts = mask_parts(self.observation_space)

    def mask_sources(self) -> tuple[bool, bool]:
        """Whether the environment has a mask in every state, and whether a step's info has one."""
        has_mask = []

        def one_step(key: jax.Array) -> None:
            env_state = self.reset(key)
            state = self.unpacked_state(env_state)
            info = self._advance(key, state, self._blank_action())[5]
            self._read_mask(state, env_state.observation, info)
            has_mask.append(entry(info, MASK_KEY) is not None)

        jax.eval_shape(one_step, jax.random.key(0))
        return callable(self._masks) or bool(self._mask_parts), any(has_mask)

    def reset(self, key: jax.Array) -> EnvState:
        """Starts one episode."""
        return self._packed(self._reset(key))

    def step(self, key: jax.Array, before: EnvState, action: jax.Array) -> Outcome:
        """Takes one action of the environment's action space."""
        outcome = self._step(key, before, action)
        return outcome._replace(env_state=self._packed(outcome.env_state))

    def rollout(
        self,
        act: Callable[..., tuple[jax.Array, PyTree]],
        for_environment: Callable[[jax.Array], jax.Array],
        env_states: EnvState,
        carry: PyTree,
        noise: PyTree,
        keys: jax.Array,
    ) -> tuple[EnvState, PyTree, Transitions]:
        """Steps B environments, with `keys` [B], once for each entry of `noise` [B, T, ...].

        `act` maps a carry, observations, `first`, noise and the time to actions and a new carry.
        """
        length = jax.tree.leaves(noise)[0].shape[1]
        keys = jax.vmap(lambda key: jax.random.split(key, (2, length)), out_axes=2)(keys)
        stride = self._steps_per_reset
        fresh = jax.vmap(jax.vmap(self.reset))(keys[0, ::stride])  # [T / stride, B, ...]

        def one_step(loop_state: Any, inputs: Any) -> tuple[Any, Transitions]:
            before, carry = loop_state
            time, step_keys, step_noise = inputs
            restart = jax.tree.map(lambda array: array[time // stride], fresh)
            first = before.age == 0
            action, carry = act(carry, before.observation, first, step_noise, time)
            after, reward, terminated, truncated, info = jax.vmap(self.step)(
                step_keys, before, for_environment(action)
            )
            transition = Transitions(
                before.observation,
                action,
                reward,
                after.observation,
                terminated,
                truncated,
                first,
                info=dict(zip(self._info_keys, info.T, strict=True)),
                state=jax.vmap(self.whole_state)(before),
                next_state=jax.vmap(self.whole_state)(after),
            )
            return (_select(terminated | truncated, restart, after), carry), transition

        steps = jnp.arange(length), keys[1], _swap(noise)
        (env_states, after), rollout = jax.lax.scan(one_step, (env_states, carry), steps)
        return env_states, after, _swap(rollout)._replace(carry=carry)

    def play(
        self, act: Callable[..., Any], carry: PyTree, key: jax.Array, count: int, limit: int
    ) -> tuple[Episodes, Any]:
        """Plays `count` episodes of up to `limit` steps. Also says if a mask allowed nothing.

        `act` maps a carry, observations, `first` and the time to actions and a new carry.
        """
        start, onwards = jax.random.split(key)

        def one_step(loop_state: Any) -> Any:
            time, episodes, before, carry, is_stuck = loop_state
            if self.mask_size:
                is_stuck |= ~self._actions.has_choice(before.observation[-1]).all()
            keys = jax.random.split(jax.random.fold_in(onwards, time), count)
            actions, carry = act(carry, before.observation, before.age == 0, time)
            after, reward, terminated, truncated, info = jax.vmap(self.step)(keys, before, actions)
            after = _select(episodes.ended, before, after)
            episodes = episodes.after(reward, reward, terminated | truncated, info)
            return time + 1, episodes, after, carry, is_stuck

        first = jax.vmap(self.reset)(jax.random.split(start, count))
        _, episodes, _, _, is_stuck = jax.lax.while_loop(
            lambda loop_state: (loop_state[0] < limit) & ~loop_state[1].ended.all(),
            one_step,
            (0, Episodes.empty(count, len(self._info_keys)), first, carry, False),
        )
        return episodes, is_stuck

    def state_size(self) -> int:
        """The length of `whole_state`, or 0."""
        if not hasattr(self.environment, "whole_state"):
            return 0
        return jax.eval_shape(lambda key: self.whole_state(self.reset(key)), jax.random.key(0)).size

    def whole_state(self, env_state: EnvState) -> jax.Array | None:
        """Returns the numbers that only a critic may see, if the environment has any."""
        read = getattr(self.environment, "whole_state", None)
        return read and jnp.ravel(read(self.unpacked_state(env_state), self.params)).astype(float)

    def unpacked_state(self, env_state: EnvState) -> PyTree:
        """Undoes `_packed`: returns the state in the environment's structure and types."""
        arrays = iter(env_state.state)

        def unpacked(like: Any) -> jax.Array:
            array = next(arrays) if like.size else jnp.zeros(like.shape, like.dtype)
            return jax.random.wrap_key_data(array) if _is_key(like) else array

        return jax.tree.map(unpacked, self._state_shapes)

    @functools.cached_property
    def _state_shapes(self) -> PyTree:
        """The state's shapes and dtypes once stable. A reset may give an int for a later float."""

        def settled(key: jax.Array) -> PyTree:
            action = self._blank_action()
            state = jax.tree.map(jnp.asarray, self._reset(key).state)
            for _ in range(len(jax.tree.leaves(state)) + 1):
                before = [x.dtype for x in jax.tree.leaves(state)]
                state = jax.tree.map(_wider, self._advance(key, state, action)[1], state)
                if [x.dtype for x in jax.tree.leaves(state)] == before:
                    break
            return state

        return jax.eval_shape(settled, jax.random.key(0))

    def _packed(self, env_state: EnvState) -> EnvState:
        """Holds the state as a list of plain arrays, none empty, which a checkpoint can store."""
        shapes = jax.tree.leaves(self._state_shapes)
        pairs = zip(jax.tree.leaves(env_state.state), shapes, strict=True)
        state = [
            jax.random.key_data(x)
            if _is_key(like)
            else jnp.asarray(x, like.dtype).reshape(like.shape)
            for x, like in pairs
            if like.size
        ]
        return env_state._replace(state=state)

    def _reset(self, key: jax.Array) -> EnvState:
        reset = self.environment.reset if self._overrides_step else self.environment.reset_env
        observation, state = reset(key, self.params)
        parts = self._split(observation)
        return EnvState(state, parts + self._mask(state, parts, {}), jnp.int32(0))

    def _step(self, key: jax.Array, before: EnvState, action: jax.Array) -> Outcome:
        observation, state, *rest, info = self._advance(key, self.unpacked_state(before), action)
        reward, terminated, truncated = (jnp.reshape(value, ()) for value in rest)
        terminated = terminated.astype(bool)
        truncated = truncated.astype(bool)
        age = before.age + 1
        if self._limit_within_done is not None:
            is_at_limit = terminated & (age >= self._limit_within_done)
            terminated &= ~is_at_limit
            truncated |= is_at_limit
        if self._max_steps is not None:
            truncated |= age >= self._max_steps
        parts = self._split(observation)
        masks = [
            mask | ((terminated | truncated) & ~self._actions.has_choice(mask[None])[0])
            for mask in self._mask(state, parts, info)
        ]
        after = EnvState(state, parts + masks, age)
        numbers = jnp.array([self._number(info, key) for key in self._info_keys], float)
        return Outcome(after, reward.astype(float), terminated, truncated, numbers)

    def _mask(self, state: PyTree, parts: Observation, info: Any) -> list[jax.Array]:
        """Returns a list of the mask, or an empty list if actions are not masked."""
        return [self._read_mask(state, parts, info)] if self.mask_size else []

    def _read_mask(self, state: PyTree, parts: Observation, info: Any) -> jax.Array:
        size = self._actions.size
        given = self._masks(state, self.params) if callable(self._masks) else entry(info, MASK_KEY)
        if given is None and self._mask_parts:
            given = [parts[index] for index in self._mask_parts]
        if given is None:
            return jnp.ones(size, bool)
        mask = jnp.concatenate([jnp.ravel(part) for part in jax.tree.leaves(given)])
        if len(mask) != size:
            raise MaskError(
                f"{self.name}: expected an action mask of {size} flags, head by head; got "
                f"{len(mask)}."
            )
        return mask.astype(bool)

    def _number(self, info: Mapping[str, Any], key: str) -> jax.Array:
        value = entry(info, key)
        if value is None or isinstance(value, Mapping) or jnp.size(value) != 1:
            raise UsageError(
                f"env.log_info: expected a number as info[{key!r}] of {self.name}, whose info has "
                f"{jax.tree.map(lambda x: list(jnp.shape(x)), info)}."
            )
        return jnp.reshape(value, ())

    def _blank_action(self) -> jax.Array:
        return self._actions.for_environment(self._actions.blank(1))[0]

    def _advance(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[Any, ...]:
        """Returns the true next observation, the state, the reward, terminated, truncated, info."""
        environment = self.environment
        params = self.params
        if self._overrides_step:
            result = environment.step(key, state, action, params)
            if len(result) != 6 or "final_observation" not in result[5]:
                raise UsageError(
                    f"env.name: expected {self.name}.step to return observation, state, reward, "
                    "terminated, truncated and an info with 'final_observation', as in gymnax 1. "
                    "One `done` cannot tell a time limit from an end. Or define step_env instead."
                )
            return result[5]["final_observation"], *result[1:]
        observation, state, reward, terminated, info = environment.step_env(
            key, state, action, params
        )
        is_truncated = getattr(environment, "is_truncated", lambda state, params: False)
        return observation, state, reward, terminated, is_truncated(state, params), info

    def _split(self, observation: Any) -> Observation:
        return [jnp.asarray(part) for part in spaces.split(self.observation_space, observation)]


def _overrides(environment: Any, name: str) -> bool:
    """Whether an environment has a method that does not come from gymnax's base class."""
    method = getattr(type(environment), name, None)
    return method is not None and method.__module__ != "gymnax.environments.environment"


def _as_gymnasium(space: Any) -> Any:
    if isinstance(space, gym_spaces.Space):
        return space
    gymnax_spaces = import_extra("gymnax.environments.spaces", "rl")
    if isinstance(space, gymnax_spaces.Box):  # The bounds may have another shape or dtype.
        shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
        low, high = (np.resize(np.asarray(x, np.float32), shape) for x in (space.low, space.high))
        if np.dtype(space.dtype) == np.uint8:
            return gym_spaces.Box(low.astype(np.uint8), high.astype(np.uint8), shape, np.uint8)
        return gym_spaces.Box(low, high, shape)
    if isinstance(space, gymnax_spaces.Dict):
        return gym_spaces.Dict({key: _as_gymnasium(part) for key, part in space.spaces.items()})
    if isinstance(space, gymnax_spaces.Tuple):
        return gym_spaces.Tuple(map(_as_gymnasium, space.spaces))
    if isinstance(space, gymnax_spaces.Discrete):
        return gym_spaces.Discrete(int(space.n))
    raise UsageError(f"env.name: expected a space of gymnax or Gymnasium, got {space!r}.")


def _wider(new: Any, old: jax.Array) -> jax.Array:
    new = jnp.asarray(new)
    return new if _is_key(new) else new.astype(jnp.result_type(new, old))


def _is_key(like: Any) -> bool:
    return jnp.issubdtype(like.dtype, jax.dtypes.prng_key)


def _select(mask: jax.Array, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(
        lambda a, b: jnp.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, other
    )


def _swap(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array.swapaxes(0, 1), tree)
