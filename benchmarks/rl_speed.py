"""Environment steps a second against Stable-Baselines3, with the same networks and settings.

    .venv/bin/python benchmarks/rl_speed.py --peer=PYTHON [--rounds=3] [--config.KEY=VALUE]...

PYTHON is that of another environment, with stable-baselines3. Ours are whole runs of the recipes,
with logging, validation and a checkpoint every 5 s, timed from the first validation to the last;
the time before it, mostly compiling, is stated apart. The peer neither logs nor evaluates, and is
timed once it has started to learn. The two alternate. Use an idle machine.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from haiku_models.config import flags, loading, resolve
from haiku_models.launch import job, modes
from haiku_models.runs import files

# Environment steps: ours, and the peer's.
LENGTHS = {"rl_ppo": (1_000_000, 40_000), "rl_dqn": (200_000, 12_000), "rl_sac": (10_000, 1000)}


def ours(recipe: str, overrides: Mapping[str, Any]) -> tuple[float, float]:
    """Returns the steps a second, and the seconds before the first validation had ended."""
    times = []
    with tempfile.TemporaryDirectory() as folder:
        settings = {"checkpoint_dir": folder, "env.steps": LENGTHS[recipe][0], **overrides}
        config = resolve.resolve(recipe, settings | {"save_checkpoint_interval": 5})

        class Timed(loading.load_class(config.experiment)):  # type: ignore[misc]
            def candidates(self, global_step: int) -> Any:
                found = super().candidates(global_step)
                times.append((global_step * self.step_unit()[1], time.perf_counter()))
                return found

        began = time.perf_counter()
        modes.run(job.prepare(config, Timed))
    (first, start), (last, end) = times[0], times[-1]
    return (last - first) / (end - start), start - began


def theirs(python: str, recipe: str, overrides: Mapping[str, Any]) -> float:
    """Returns the peer's steps a second."""
    settings = resolve.short_keys(files.plain(resolve.resolve(recipe, overrides)))
    script = Path(__file__).with_name("rl_speed_peer.py")
    command = [python, str(script), recipe, str(LENGTHS[recipe][1]), json.dumps(settings)]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def main() -> None:
    """Prints a line for each round of each algorithm."""
    overrides, words = flags.split_overrides(sys.argv[1:])
    parser = flags.Parser(description=__doc__)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=LENGTHS)
    arguments = parser.parse(words)
    for recipe in [arguments.only] if arguments.only else LENGTHS:
        for _ in range(arguments.rounds):
            (rate, wait), peer = ours(recipe, overrides), theirs(arguments.peer, recipe, overrides)
            print(
                f"{recipe}: {rate:,.0f} steps/s after {wait:.1f} s, against {peer:,.0f}: "
                f"{rate / peer:.1f} times",
                flush=True,
            )


if __name__ == "__main__":
    main()
