"""Brax's PPO, which prints a line of JSON at each evaluation.

    haiku-models run --legacy_jax benchmarks/peers/brax_ppo.py TASK BACKEND SETTINGS STEPS SEED

The SETTINGS "ant" and "humanoid" are those of Brax's training notebook, which has none of PPO for
hopper. "small" is ant's, with a batch for a CPU.
"""

import json
import sys
from typing import Any

from brax import envs
from brax.training.agents.ppo import train as ppo

COMMON = {"episode_length": 1000, "normalize_observations": True, "num_minibatches": 32}
COMMON |= {"discounting": 0.97, "learning_rate": 3e-4, "num_evals": 10, "deterministic_eval": True}
ANT = {"num_envs": 4096, "batch_size": 2048, "unroll_length": 5, "num_updates_per_batch": 4}
ANT |= {"reward_scaling": 10, "entropy_cost": 1e-2}
HUMANOID = {"num_envs": 2048, "batch_size": 1024, "unroll_length": 10, "num_updates_per_batch": 8}
HUMANOID |= {"reward_scaling": 0.1, "entropy_cost": 1e-3}
SMALL = ANT | {"num_envs": 128, "batch_size": 64, "num_eval_envs": 16}
SMALL |= {"num_evals": 7, "deterministic_eval": False}
SETTINGS = {"ant": ANT, "humanoid": HUMANOID, "small": SMALL}


def report(step: int, metrics: dict[str, Any]) -> None:
    """Prints an evaluation, with the names that metrics.jsonl has."""
    score = float(metrics["eval/episode_reward"])
    print(json.dumps({"validation/env_steps": step, "validation/return": score}), flush=True)


def main() -> None:
    """Trains with the given settings."""
    task, backend, chosen, steps, seed = sys.argv[1:]
    settings: dict[str, Any] = COMMON | SETTINGS[chosen]
    environment = envs.get_environment(task, backend=backend)
    ppo.train(environment, int(steps), seed=int(seed), progress_fn=report, **settings)


if __name__ == "__main__":
    main()
