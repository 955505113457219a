"""The test returns of the agents, and the regrets of the bandits, with their recipes' settings.

    .venv/bin/python benchmarks/rl_returns.py [--only=rl_ppo] [--bandits=FOLDER]

Each line is the mean of some seeds, trained at once. The CartPole policies of PPO then also play
Gymnasium's CartPole-v1. The lines that start with "memory" need `pip install popgym`, and take an
hour. FOLDER holds the UCI mushroom and Statlog shuttle files.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from haiku_models.config import resolve
from haiku_models.launch import job, modes, predictor

AGENTS = [
    ("rl_ppo", "CartPole-v1", 5),
    ("rl_ppo", "Acrobot-v1", 5),
    ("rl_ppo", "Pendulum-v1", 5),
    ("rl_dqn", "CartPole-v1", 5),
    ("rl_pqn", "CartPole-v1", 5),
    ("rl_sac", "Pendulum-v1", 5),
    ("rl_crossq", "Pendulum-v1", 5),
    ("rl_ppo", "gymnasium:Taxi-v4", 3),
    ("rl_dqn", "gymnasium:Taxi-v4", 3),
]
MEMORIES = ("gru", "transformer_xl", "none")
MEMORY_TASKS = {
    "MemoryChain": {"env.name": "MemoryChain-bsuite", "env.kwargs.memory_length": 20},
    "BlindCartPole": {"env.name": f"{Path(__file__).with_name('memory_envs.py')}:BlindCartPole"},
    "RepeatPreviousEasy": {"env.name": "gymnasium:popgym:popgym-RepeatPreviousEasy-v0"},
    "RepeatPreviousMedium": {"env.name": "gymnasium:popgym:popgym-RepeatPreviousMedium-v0"},
}
TABLES = {"agaricus-lepiota.data.gz": 0, "shuttle.trn.gz": 9}


def train(recipe: str, settings: dict[str, Any], folder: str) -> dict[str, Any]:
    """Runs a recipe, and returns its result.json with the seconds that it took."""
    began = time.perf_counter()
    result = modes.run(job.prepare(resolve.resolve(recipe, settings | {"checkpoint_dir": folder})))
    return (result or {}) | {"seconds": time.perf_counter() - began}


def describe(result: dict[str, Any], metric: str) -> str:
    """The mean over the seeds, and their range."""
    values = [seed["metrics"][metric] for seed in result.get("seeds", [result])]
    return f"{metric} {np.mean(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def in_gymnasium(folder: str, episodes: int = 100) -> list[float]:
    """Each seed's mean return in Gymnasium's CartPole-v1."""
    experiment, best_checkpoints = predictor.open_run(folder)
    environment, means = gymnasium.make("CartPole-v1"), []
    for best in best_checkpoints:
        policy, total = experiment.policy([best]), 0.0  # type: ignore[attr-defined]
        for episode in range(episodes):
            observation, ends = environment.reset(seed=episode)[0], [False]
            while not any(ends):
                observation, reward, *ends, _ = environment.step(policy(observation))
                total += reward
        means.append(total / episodes)
    return means


def main() -> None:
    """Prints a line for each task."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the tasks whose line starts with this")
    parser.add_argument("--bandits", type=Path, help="the folder under which the tables are")
    arguments = parser.parse_args()
    for recipe, name, seeds in AGENTS:
        if f"{recipe} {name}".startswith(arguments.only):
            with tempfile.TemporaryDirectory() as folder:
                result = train(recipe, {"env.name": name, "seeds": seeds}, folder)
                scores = (describe(result, f"test/{key}") for key in ("return", "final_return"))
                print(recipe, name, *scores, f"in {result['seconds']:.0f} s", flush=True)
                if (recipe, name) == AGENTS[0][:2]:
                    print("  in Gymnasium:", in_gymnasium(folder), flush=True)

    for memory, (name, task) in itertools.product(MEMORIES, MEMORY_TASKS.items()):
        if f"memory {memory} {name}".startswith(arguments.only):
            with tempfile.TemporaryDirectory() as folder:
                result = train("rl_ppo", task | {"model.memory": memory, "seeds": 3}, folder)
            scores = (describe(result, f"test/{key}") for key in ("return", "final_return"))
            print("memory", memory, name, *scores, f"in {result['seconds']:.0f} s", flush=True)

    tasks: dict[str, dict[str, Any]] = {"wheel": {}}
    for file, target in TABLES.items() if arguments.bandits else ():
        tasks[file] = {"data.path": str(next(arguments.bandits.rglob(file))), "data.target": target}
    for name, settings in tasks.items():
        if f"bandit_gln {name}".startswith(arguments.only):
            with tempfile.TemporaryDirectory() as folder:
                result = train("bandit_gln", settings | {"seeds": 5}, folder)
            others = {
                key: round(value["test/regret"]) for key, value in result["baselines"].items()
            }
            print("bandit_gln", name, describe(result, "test/regret"), others, flush=True)


if __name__ == "__main__":
    main()
