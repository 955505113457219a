"""An agent's environment alone, with random actions on one core: the limit for one process."""

import gymnasium
from timing import peer_settings, step_seconds, tell


def main() -> None:
    """Prints the seconds of as many steps as a rollout has."""
    settings = peer_settings()
    environment = gymnasium.make(settings["env.name"].removeprefix("gymnasium:"))
    environment.reset(seed=0)
    actions = [environment.action_space.sample() for _ in range(1000)]

    def step(number: int) -> None:
        _, _, terminated, truncated, _ = environment.step(actions[number % len(actions)])
        if terminated or truncated:
            environment.reset()

    tell(step_seconds(step, len(actions)) * settings["batch_size"] * settings["rollout_length"])


if __name__ == "__main__":
    main()
