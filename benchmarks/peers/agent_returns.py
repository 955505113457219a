"""Stable-Baselines3's test return, with tuned settings, judged as our agents are.

    PEER/bin/python benchmarks/peers/agent_returns.py ppo|sac SEED

PPO has the settings that RL Baselines3 Zoo tuned for LunarLander, and SAC its settings for Hopper.
"""

import sys
import tempfile
import time
from typing import Any

import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

PPO = {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}
ROWS: dict[str, tuple[Any, str, int, int, dict[str, Any]]] = {
    "ppo": (sb3.PPO, "LunarLander-v3", 1_000_000, 16, PPO),
    "sac": (sb3.SAC, "Hopper-v5", 100_000, 1, {"learning_starts": 10_000}),
}
VALIDATIONS = 10
VALIDATION_EPISODES = 8
TEST_EPISODES = 100


def main() -> None:
    """Prints the returns of the best policy by validation and of the last, and the seconds."""
    algorithm, name, steps, copies, settings = ROWS[sys.argv[1]]
    seed = int(sys.argv[2])
    began = time.perf_counter()
    model = algorithm("MlpPolicy", make_vec_env(name, copies, seed), seed=seed, **settings)
    with tempfile.TemporaryDirectory() as folder:
        validation = EvalCallback(
            make_vec_env(name, VALIDATION_EPISODES, 10_000),
            n_eval_episodes=VALIDATION_EPISODES,
            eval_freq=steps // copies // VALIDATIONS,
            best_model_save_path=folder,
            verbose=0,
        )
        model.learn(steps, validation)
        policies = {"best": algorithm.load(f"{folder}/best_model"), "last": model}
    for label, policy in policies.items():
        mean, _ = evaluate_policy(policy, make_vec_env(name, 10, 20_000), TEST_EPISODES)
        print(name, seed, label, f"{mean:.0f}")
    print(f"in {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    main()
