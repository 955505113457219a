"""An agent in Stable-Baselines3 or SBX, with the recipe's networks and settings, and no logging.

agents.py FOLDER [sbx]
"""

import importlib
import sys
import time
from typing import Any

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from timing import peer_settings, tell

ENVIRONMENT_STEPS = {"rl_ppo": 8000, "rl_dqn": 6000, "rl_sac": 400}


def build(recipe: str, settings: dict[str, Any], is_sbx: bool) -> Any:
    """Returns the algorithm that our resolved config describes."""
    library = importlib.import_module("sbx" if is_sbx else "stable_baselines3")
    environments = make_vec_env(
        settings["env.name"].removeprefix("gymnasium:"), settings["batch_size"]
    )
    normalize = {
        "norm_obs": settings["normalize_observations"],
        "norm_reward": settings["normalize_rewards"],
    }
    if any(normalize.values()):
        environments = VecNormalize(environments, **normalize)
    name = settings["model.activation"]
    activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[name]
    if is_sbx:
        activation = getattr(importlib.import_module("jax.nn"), name)
    shared = {
        "policy": "MlpPolicy",
        "env": environments,
        "policy_kwargs": {"net_arch": settings["model.hidden_sizes"], "activation_fn": activation},
        "learning_rate": settings["optimizer.learning_rate"],
        "batch_size": settings["minibatch_size"],
        "gamma": settings["discount"],
        "device": "cpu",
    }
    length = settings["rollout_length"]
    if recipe == "rl_ppo":
        more = {"n_epochs": settings["ppo.epochs"], "ent_coef": settings["ppo.entropy_weight"]}
        return library.PPO(**shared, **more, n_steps=length)
    shared |= {
        "buffer_size": settings["replay.capacity"],
        "learning_starts": settings["replay.start"],
        "train_freq": length,
        "gradient_steps": settings["replay.updates"],
    }
    if recipe == "rl_sac":
        return library.SAC(**shared, tau=settings["sac.tau"])
    period = settings["dqn.target_period"] * length * settings["batch_size"]
    return library.DQN(**shared, target_update_interval=period)


def main() -> None:
    """Prints the seconds of a rollout and its updates. PyTorch gets 1 thread or 2, if better."""
    settings, rates = peer_settings(), []
    recipe = settings["recipe"]
    is_sbx = sys.argv[2:] == ["sbx"]
    model = build(recipe, settings, is_sbx)
    rollout = settings["batch_size"] * settings["rollout_length"]
    model.learn(settings.get("replay.start", 0) + 3 * rollout)  # SBX has then compiled.
    for threads in (2,) if is_sbx else (1, 2):
        torch.set_num_threads(threads)
        before, began = model.num_timesteps, time.perf_counter()
        model.learn(ENVIRONMENT_STEPS[recipe], reset_num_timesteps=False)
        rates.append((model.num_timesteps - before) / (time.perf_counter() - began))
    tell(rollout / max(rates))


if __name__ == "__main__":
    main()
