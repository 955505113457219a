"""An agent in Rejax, with the recipe's networks and settings, and no logging or evaluation.

Its off-policy agents learn after each step of their environments. They get as many transitions and
updates as ours, in as few turns as that allows.
"""

import math
from typing import Any

import jax
import rejax
from timing import peer_settings, step_seconds, tell

STEPS = 20  # of ours, in one call


def build(settings: dict[str, Any]) -> tuple[Any, int]:
    """Returns the algorithm, and how many of its iterations make one of our steps."""
    recipe = settings["recipe"]
    length = settings["rollout_length"]
    transitions = settings["batch_size"] * length
    sizes = {"hidden_layer_sizes": settings["model.hidden_sizes"]}
    network = {"activation": settings["model.activation"]}
    shared = {
        "env": settings["env.name"],
        "learning_rate": settings["optimizer.learning_rate"],
        "gamma": settings["discount"],
        "max_grad_norm": settings["optimizer.clip_norm"] or math.inf,
        "normalize_observations": settings["normalize_observations"],
        "normalize_rewards": settings["normalize_rewards"],
        "agent_kwargs": network,
    }
    if recipe == "rl_ppo":
        of_ppo = {
            "agent_kwargs": network | sizes,
            "num_envs": settings["batch_size"],
            "num_steps": length,
            "num_epochs": settings["ppo.epochs"],
            "num_minibatches": transitions // settings["minibatch_size"],
        }
        return rejax.PPO.create(**shared | of_ppo), 1
    turns = math.gcd(length, settings["replay.updates"])
    shared |= {
        "num_envs": transitions // turns,
        "num_epochs": settings["replay.updates"] // turns,
        "batch_size": settings["minibatch_size"],
        "buffer_size": settings["replay.capacity"],
        "fill_buffer": settings["replay.start"],
    }
    if recipe == "rl_sac":
        return rejax.SAC.create(**shared, **sizes), turns
    if settings["model.hidden_sizes"] != [64, 64]:
        raise SystemExit("Rejax's DQN has two layers of 64, and takes no others.")
    return rejax.DQN.create(**shared), turns


def main() -> None:
    """Prints the seconds of a rollout and its updates."""
    algorithm, turns = build(peer_settings())

    def steps(state: Any) -> Any:
        return jax.lax.fori_loop(0, STEPS * turns, lambda _, s: algorithm.train_iteration(s), state)

    compiled = jax.jit(steps)
    state = compiled(algorithm.init_state(jax.random.PRNGKey(0)))

    def call(number: int) -> None:
        nonlocal state
        state = compiled(state)

    tell(step_seconds(call, 3, lambda: jax.block_until_ready(state)) / STEPS)


if __name__ == "__main__":
    main()
