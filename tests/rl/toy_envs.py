"""Environments whose right answers are known, in gymnax's style and in Gymnasium's."""

from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces


class Rules(NamedTuple):
    limit: int = 3
    ends: bool = False


class Counter:
    """Observes its step and pays 1. At `limit` it is cut short, or else it `ends`."""

    default_params = Rules()

    def __init__(self, continuous=False, blind=False):
        self.continuous, self.blind = continuous, blind

    def observation_space(self, params):
        return spaces.Box(0, 100, (1,))

    def action_space(self, params):
        return spaces.Box(-1, 1, (1,)) if self.continuous else spaces.Discrete(2)

    def reset_env(self, key, params):
        return self.observe(0), 0

    def step_env(self, key, time, action, params):
        return self.observe(time + 1), time + 1, 1, params.ends & (time + 1 >= params.limit), {}

    def is_truncated(self, time, params):
        return (time >= params.limit) & (not params.ends)

    def observe(self, time):
        return jnp.array([1 if self.blind else time], float)


class OldRules(NamedTuple):
    limit: int = 3
    ends: bool = True
    max_steps_in_episode: int = 3


class OldCounter(Counter):
    """As before gymnax 1, it says the same at its time limit as at an end."""

    default_params = OldRules()

    def is_terminal(self, time, params):
        return time >= params.limit


class Aim:
    """One step: it pays for an action near 10 times the observation, which is 0 to 1."""

    default_params = None

    def observation_space(self, params):
        return spaces.Dict({"goal": spaces.Box(0, 1, (1,)), "mood": spaces.Discrete(2)})

    def action_space(self, params):
        return spaces.Box(-5, 15, (1,))

    def reset(self, key, params):
        goal = jax.random.uniform(key, (1,))
        return {"goal": goal, "mood": 1}, {"goal": goal, "key": key}

    def step(self, key, state, action, params):
        reward = -jnp.sum((action / 10 - state["goal"]) ** 2)
        observation, state = self.reset(key, params)
        return observation, state, reward, True, False, {"final_observation": observation}


class OldStyle(Aim):
    def step(self, key, state, action, params):
        return *self.reset(key, params), 0.0, True, {}


class HostCounter(gymnasium.Env):
    """As `Counter`. It reuses its observation's memory, as some environments do."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, limit=3, ends=False, blind=False, reward=1.0):
        self.limit, self.ends, self.blind, self.reward = limit, ends, blind, float(reward)
        self.buffer = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        over = self.time >= self.limit
        return self.observe(), self.reward, over and self.ends, over and not self.ends, {}

    def observe(self):
        self.buffer[0] = 1 if self.blind else self.time
        return self.buffer


def self_resetting(**kwargs):
    return gymnasium.wrappers.Autoreset(HostCounter(**kwargs))


class Untidy(gymnasium.Env):
    """A reward of shape [1], infos that differ in kind, and float64 bounds."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(-0.1, 0.1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        info = {"hit": None if action[0] > 0 else 3}
        return np.zeros(1, np.float32), -(action**2), np.array([True]), False, info


class Outdated(HostCounter):
    def reset(self):
        return self.buffer


class Cart(Counter):
    """Its position becomes a float only in the second step."""

    def reset_env(self, key, params):
        return jnp.zeros(1), (0, 0)

    def step_env(self, key, state, action, params):
        position = state[0] + state[1]
        return jnp.array([position], float), (position, state[1] + 0.1), 0, False, {}

    def is_truncated(self, state, params):
        return False


def several(**kwargs):
    return gymnasium.vector.SyncVectorEnv([HostCounter] * 2)


class Colours(gymnasium.Env):
    """One step: it pays for naming the colour, as an action from 5."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = spaces.Dict(
        {"colour": spaces.Discrete(3, start=1), "noise": spaces.Box(-9, 9, (2,))}
    )
    action_space = spaces.Discrete(3, start=5)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.colour, self.steps = int(self.np_random.integers(1, 4)), 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(action == self.colour + 4), True, False, {}

    def observe(self):
        return {"colour": self.colour, "noise": self.np_random.normal(size=2).astype(np.float32)}

    def render(self):
        return np.full((4, 4, 3), 100 * self.steps, np.uint8)
