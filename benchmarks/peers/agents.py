"""An agent in Stable-Baselines3, with the recipe's networks and settings, and no logging."""

import time
from typing import Any

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from timing import peer_settings, tell

ENVIRONMENT_STEPS = {"rl_ppo": 12_000, "rl_dqn": 6000, "rl_sac": 400}


def build(recipe: str, settings: dict[str, Any]) -> Any:
    """Returns the algorithm that our resolved config describes."""
    environments = make_vec_env(settings["env.name"], settings["batch_size"])
    normalize = {
        "norm_obs": settings["normalize_observations"],
        "norm_reward": settings["normalize_rewards"],
    }
    if any(normalize.values()):
        environments = VecNormalize(environments, **normalize)
    activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[settings["model.activation"]]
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
        return sb3.PPO(**shared, **more, n_steps=length)
    shared |= {
        "buffer_size": settings["replay.capacity"],
        "learning_starts": settings["replay.start"],
        "train_freq": length,
        "gradient_steps": settings["replay.updates"],
    }
    if recipe == "rl_sac":
        return sb3.SAC(**shared, tau=settings["sac.tau"])
    period = settings["dqn.target_period"] * length * settings["batch_size"]
    return sb3.DQN(**shared, target_update_interval=period)


def main() -> None:
    """Prints the seconds of a rollout and its updates, on the better of one thread and two."""
    settings, rates = peer_settings(), []
    model = build(recipe := settings["recipe"], settings)
    model.learn(settings.get("replay.start", 0) + 100)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        before, began = model.num_timesteps, time.perf_counter()
        model.learn(ENVIRONMENT_STEPS[recipe], reset_num_timesteps=False)
        rates.append((model.num_timesteps - before) / (time.perf_counter() - began))
    tell(settings["batch_size"] * settings["rollout_length"] / max(rates))


if __name__ == "__main__":
    main()
