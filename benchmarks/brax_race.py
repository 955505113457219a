"""rl_ppo beside Brax's PPO on an accelerator: steps a second, and the time to the same return.

    .venv/bin/python benchmarks/brax_race.py [--tasks=ant] [--steps=N] [--seed=101]

Ours has its defaults, and Brax's has its notebook's settings and physics. They take turns, with
nothing compiled, and a line is printed as each ends. Seconds count from the start of the process.
On any other task, Brax's has small settings, which suit a CPU. --minutes (8) ends the race.
"""

import argparse
import contextlib
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from accept.bench import BENCHMARKS, COMMAND, Bench, UnfinishedError

BACKEND = "positional"
PUBLISHED = "ant", "humanoid"


class Evaluation(NamedTuple):
    """A point of a learning curve."""

    env_steps: int
    score: float
    seconds: float


class Curve(NamedTuple):
    """A run's evaluations, and the time of its whole process."""

    evaluations: list[Evaluation]
    seconds: float

    @property
    def best(self) -> float:
        """The highest return."""
        return max(evaluation.score for evaluation in self.evaluations)

    @property
    def steps_a_second(self) -> float:
        """From the first evaluation after training began, so with evaluating but not compiling.

        NaN for a run so short that it has one such evaluation.
        """
        trained = [each for each in self.evaluations if each.env_steps]
        if len(trained) < 2:
            return math.nan
        first, *_, last = trained
        return (last.env_steps - first.env_steps) / (last.seconds - first.seconds)

    def seconds_to(self, score: float) -> float:
        """When an evaluation first reached `score`."""
        return next(each.seconds for each in self.evaluations if each.score >= score)

    def __str__(self) -> str:
        scores = ", ".join(f"{e.score:,.0f} at {e.seconds:.0f} s" for e in self.evaluations)
        return f"{self.steps_a_second:,.0f} steps a second; {self.seconds:.0f} s in all; {scores}"


def watched(bench: Bench, *words: Any, log: Path | None = None) -> Curve:
    """Runs `haiku-models`, and notes when each evaluation appears in a `log` or in its output."""
    began = time.monotonic()
    process = bench.start(*COMMAND, *words)
    seen: dict[int, Evaluation] = {}

    def note() -> None:
        text = log.read_text() if log and log.exists() else process.printed
        for line in text.split("\n")[:-1]:
            if line.startswith("{") and '"validation/return"' in line:
                row = json.loads(line)
                point = row["validation/env_steps"], row["validation/return"]
                seen.setdefault(point[0], Evaluation(*point, time.monotonic() - began))
        time.sleep(0.05)

    process.wait_until(note)
    with contextlib.suppress(UnfinishedError):  # The curve so far still counts.
        process.finish()
    note()
    if not seen:
        raise SystemExit("The time ran out before a first evaluation. Raise --minutes.")
    return Curve(list(seen.values()), time.monotonic() - began)


def ours(bench: Bench, task: str, steps: int, seed: int) -> Curve:
    """Trains rl_ppo."""
    run = bench.folder / f"{task}-{seed}"
    settings = {"env.name": f"brax:{task}", "env.kwargs.backend": BACKEND, "env.steps": steps}
    settings |= {"random_seed": seed, "checkpoint_dir": run}
    flags = (f"--config.{key}={value}" for key, value in settings.items())
    return watched(bench, "train", "--config=rl_ppo", *flags, log=run / "metrics.jsonl")


def theirs(bench: Bench, task: str, steps: int, seed: int) -> Curve:
    """Trains Brax's PPO."""
    script = BENCHMARKS / "peers" / "brax_ppo.py"
    settings = task if task in PUBLISHED else "small"
    return watched(bench, "run", "--legacy_jax", script, task, BACKEND, settings, steps, seed)


def main() -> None:
    """Prints each side's curve, and when each reached the lower of their best returns."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=lambda text: text.split(","), default=["ant"])
    parser.add_argument("--steps", type=int, default=50_000_000)
    parser.add_argument("--seed", type=int, default=101)
    parser.add_argument("--minutes", type=float, default=8)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Bench(Path(scratch), sys.stderr, 60 * arguments.minutes) as bench,
    ):
        for task in arguments.tasks:
            curves = {}
            for side, train in {"ours": ours, "Brax's": theirs}.items():
                curves[side] = train(bench, task, arguments.steps, arguments.seed)
                print(f"{task}, {side}: {curves[side]}", flush=True)
            goal = min(curve.best for curve in curves.values())
            times = (f"{side} {curve.seconds_to(goal):.0f} s" for side, curve in curves.items())
            print(f"{task}, to a return of {goal:,.0f}: {'; '.join(times)}", flush=True)


if __name__ == "__main__":
    main()
