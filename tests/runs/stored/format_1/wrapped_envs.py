"""Environments that the first release read in another way than a new run would."""

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers


class Noise(gymnasium.Env):
    """Its pictures are noise, and it pays for each entry of an action by another weight."""

    observation_space = spaces.Box(0, 255, (8, 8), np.uint8)

    def __init__(self, continuous):
        box = spaces.Box(np.float32([0, 1]), np.float32([10, np.inf]))
        self.action_space = box if continuous else spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(3 * action[0] + action[1]), False, False, {}

    def observe(self):
        return self.np_random.integers(0, 256, (8, 8), np.uint8)

    def action_masks(self):
        return [True, False, True, False, False]


def make(continuous=False, normalised=False):
    environment = wrappers.FrameStackObservation(Noise(continuous), 3)
    return wrappers.NormalizeReward(environment) if normalised else environment


gymnasium.register("Noise-v0", make)
