"""Small environments with what real ones have: secrets, masks, pictures, wrappers and infos."""

import time
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces, wrappers

LENGTH = 5


class Recall(gymnasium.Env):
    """Shows one of two cues, and pays for naming it at the fifth step.

    Actions 0 and 1 name the cues. Of 2 and 3, one is illegal at each step, as only the mask shows.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(4)

    def __init__(self, masks="method", render_mode=None):
        self.masks = masks
        self.render_mode = render_mode
        if masks == "method":
            self.action_masks = self.legal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self.time = 0
        return self.observe()

    def step(self, action):
        assert self.legal()[action], "illegal"
        self.time += 1
        observation, info = self.observe()
        is_over = self.time == LENGTH
        if is_over:
            info["outcome"] = {"is_success": action == self.cue}
        return observation, float(is_over and action == self.cue), is_over, False, info

    def observe(self):
        self.illegal = 2 + int(self.np_random.integers(2))
        info = {"time": self.time, "word": "text"}
        if self.masks == "info":
            info["action_mask"] = self.legal().astype(np.int8)
        cue = (2 * self.cue - 1) * (self.time == 0)
        return np.array([cue, self.time / LENGTH], np.float32), info

    def legal(self):
        return np.arange(4) != self.illegal

    def render(self):
        return np.full((4, 4, 3), 40 * self.time, np.uint8)


class RecallState(NamedTuple):
    cue: int
    time: int
    illegal: int


class CompiledRecall:
    """As `Recall`. An illegal action costs 100."""

    default_params = None

    def __init__(self, dead_end=False):
        self.dead_end = dead_end

    def observation_space(self, params):
        return Recall.observation_space

    def action_space(self, params):
        return Recall.action_space

    def reset_env(self, key, params):
        cue, illegal = jax.random.randint(key, (2,), 0, 2)
        return jnp.array([2 * cue - 1, 0], float), RecallState(cue, 0, 2 + illegal)

    def step_env(self, key, state, action, params):
        time = state.time + 1
        reward = ((time == LENGTH) & (action == state.cue)) - 100.0 * (action == state.illegal)
        after = RecallState(state.cue, time, 2 + jax.random.randint(key, (), 0, 2))
        return jnp.array([0, time / LENGTH]), after, reward, time == LENGTH, {"time": time}

    def action_masks(self, state, params):
        return (jnp.arange(4) != state.illegal) & ~(self.dead_end & (state.time == 2))


class DeadEnd(Recall):
    def legal(self):
        return super().legal() & (self.time != 2)


class Unseeded(Recall):
    def observe(self):
        observation, info = super().observe()
        return observation + np.random.default_rng().uniform(0, 0.01, 2).astype(np.float32), info


def shaped(**kwargs):
    """It takes two steps at a time, and pays a hundredth and 7 more."""

    class Twice(gymnasium.Wrapper):
        def step(self, action):
            _, reward, *_ = self.env.step(action)
            observation, more, *rest = self.env.step(action)
            return observation, reward + more, *rest

    return wrappers.TransformReward(Twice(Steady()), lambda reward: reward / 100 + 7)


def normalised():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(Steady()))


class Steady(gymnasium.Env):
    """Pays 11 at each of 20 steps."""

    observation_space = spaces.Box(0, 20, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(1, self.time, np.float32), 11.0, self.time == 20, False, {}


class Dials:
    """One step: it pays for each of eight dials that is set as shown. Dial 0 cannot be 3."""

    default_params = None

    def observation_space(self, params):
        return spaces.Discrete(2)

    def action_space(self, params):
        return spaces.MultiDiscrete([4] * 8)

    def reset_env(self, key, params):
        shown = jax.random.randint(key, (), 0, 2)
        return shown, shown

    def step_env(self, key, shown, action, params):
        wanted = (jnp.arange(8) + shown) % 4
        return shown, shown, (action == wanted).mean() - 9 * (action[0] == 3), True, {}

    def action_masks(self, shown, params):
        return jnp.arange(32) != 3


class Reach(Dials):
    """One step: it pays for three numbers near 2, 6 and 300, within very different bounds."""

    action_masks = None

    def action_space(self, params):
        largest = np.finfo(np.float32).max
        low, high = np.float32([[-largest, 5, 100], [largest, np.inf, 400]])
        return spaces.Box(low, high)

    def step_env(self, key, shown, action, params):
        errors = (action - jnp.array([2, 6, 300])) / jnp.array([1, 1, 100])
        return shown, shown, -jnp.abs(errors).sum(), True, {}


class Dot(gymnasium.Env):
    """Pays for naming the half of a picture that has a dot. It is cut short after 6 steps."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    action_space = spaces.Discrete(2)

    def __init__(self, shape=(8, 10), render_mode=None):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward = float(action == self.half)
        self.time += 1
        return self.observe(), reward, False, self.time == 6, {}

    def observe(self):
        picture = np.zeros(self.observation_space.shape, np.uint8)
        self.half = int(self.np_random.integers(2))
        picture[2 + 3 * self.half * (len(picture) > 5), self.np_random.integers(1, 9)] = 255
        return picture

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)


def stacked(channels_last=False, **kwargs):
    environment = wrappers.FrameStackObservation(Dot(**kwargs), 3)
    if not channels_last:
        return environment
    space = spaces.Box(0, 255, (8, 10, 3), np.uint8)
    return wrappers.TransformObservation(environment, lambda x: np.moveaxis(x, 0, -1), space)


def with_camera(**kwargs):
    environment = stacked(**kwargs)
    space = spaces.Dict({"camera": environment.observation_space, "fuel": spaces.Box(0, 1, (2,))})
    fuel = np.float32([0.5, 1])
    return wrappers.TransformObservation(environment, lambda x: {"camera": x, "fuel": fuel}, space)


class Careless(Steady):
    """It has no mask for its last state, and steps itself in place of action 0."""

    def step(self, action):
        return super().step(action) if action else self.step(1)

    def action_masks(self):
        return ([[True, True]] * 20)[self.time]


def fewer_actions():
    return wrappers.TransformAction(Recall(), lambda action: action, spaces.Discrete(2))


class Corridor(gymnasium.Env):
    """Its cells look alike, and the second swaps left and right, so no greedy policy gets through.

    This is Sutton and Barto's short corridor, cut at 30 steps. Without `swaps`, going right does.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, swaps=True, render_mode=None):
        self.swaps = swaps
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.cell = self.time = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        goes_right = action != (self.swaps and self.cell == 1)
        self.cell = max(self.cell + (1 if goes_right else -1), 0)
        self.time += 1
        return np.ones(1, np.float32), -1.0, self.cell == 3, self.time == 30, {}

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)


class Seats(gymnasium.Env):
    """Each of five seats can be taken once. Only the observation says which are free."""

    observation_space = spaces.Dict(
        {"action_mask": spaces.MultiBinary(5), "noise": spaces.Box(0, 1, (2,))}
    )
    action_space = spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.free = np.arange(5) != self.np_random.integers(5)
        return self.observe(), {}

    def step(self, action):
        assert self.free[action], "illegal"
        self.free[action] = False
        return self.observe(), 1.0, not self.free.any(), False, {}

    def observe(self):
        return {"action_mask": self.free.astype(np.int8), "noise": self.np_random.random(2, "f")}


class CompiledSeats:
    """As `Seats`, with the mask in an inner Dict. An illegal action costs 100."""

    default_params = None

    def observation_space(self, params):
        return spaces.Dict({"player": spaces.Dict({"action_mask": spaces.Box(0, 1, (5,))})})

    def action_space(self, params):
        return Seats.action_space

    def reset_env(self, key, params):
        free = jnp.arange(5) != jax.random.randint(key, (), 0, 5)
        return {"player": {"action_mask": free}}, free

    def step_env(self, key, free, action, params):
        after = free.at[action].set(False)
        reward = jnp.where(free[action], 1.0, -100.0)
        return {"player": {"action_mask": after}}, after, reward, ~after.any(), {}


class Codes(gymnasium.Env):
    """One step: it pays for saying whether a grid's middle cell has the code 1 or 2."""

    action_space = spaces.Discrete(2)

    def __init__(self, scale=1, side=5, dtype="uint8"):
        self.scale = scale
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.dtype(dtype).type)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        self.grid = np.ones(self.observation_space.shape, self.observation_space.dtype)
        self.grid[2, 2, 0] += self.answer
        return self.grid * self.scale, {}

    def step(self, action):
        return self.grid * self.scale, float(action == self.answer), True, False, {}


class Line(gymnasium.Env):
    """Walks a line of 12 cells towards a goal. Cell 0 is a pit, which ends an episode too."""

    observation_space = spaces.Dict(
        achieved_goal=spaces.Box(0, 11, (1,)), desired_goal=spaces.Box(0, 11, (1,))
    )
    action_space = spaces.Discrete(2)

    def __init__(self, takes_batches=True, needs_info=False):
        self.axis = -1 if takes_batches else None
        self.needs_info = needs_info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = np.float32(1 + self.np_random.permutation(11)[:2, None])
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place = np.minimum(self.place + 2 * action - 1, 11, dtype=np.float32)
        goals = self.place, self.goal, {"cost": 0}
        is_over = self.compute_terminated(*goals) or self.place[0] == 0
        observation = {"achieved_goal": self.place, "desired_goal": self.goal}
        return observation, self.compute_reward(*goals), is_over, False, {}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(self.axis) - (self.needs_info and info["cost"])

    def compute_terminated(self, achieved, desired, info):
        return bool(achieved[0] == desired[0])


def scaled_line():
    return wrappers.TransformReward(Line(), lambda reward: reward / 10)


class WideLine(Line):
    """Its goals have 300 numbers, which replay stores as frames. Only the first number counts."""

    observation_space = spaces.Dict(
        dict.fromkeys(Line.observation_space, spaces.Box(0, 99, (300,)))
    )

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        return self.widened(observation), info

    def step(self, action):
        observation, *rest = super().step(action)
        return self.widened(observation), *rest

    def widened(self, observation):
        return {
            key: np.pad(x, (0, 299), constant_values=9 * x[0]) for key, x in observation.items()
        }

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved[:1] - desired[:1]).sum()

    def compute_terminated(self, achieved, desired, info):
        return np.array_equal(achieved[:1], desired[:1])


class Bits:
    """An action flips one of ten bits. Each step costs 1 until all match the goal."""

    default_params = None

    def observation_space(self, params):
        return spaces.Dict(
            achieved_goal=spaces.MultiBinary(10), desired_goal=spaces.MultiBinary(10)
        )

    def action_space(self, params):
        return spaces.Discrete(10)

    def reset_env(self, key, params):
        bits, goal = jax.random.randint(key, (2, 10), 0, 2)
        return ({"achieved_goal": bits, "desired_goal": goal},) * 2

    def step_env(self, key, state, action, params):
        state = state | {"achieved_goal": state["achieved_goal"] ^ (jnp.arange(10) == action)}
        reward = self.compute_reward(state["achieved_goal"], state["desired_goal"], {})
        return state, state, reward, reward == 0, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return jnp.all(achieved == desired) - 1.0


class Slow(Recall):
    def step(self, action):
        time.sleep(0.004)
        return super().step(action)
