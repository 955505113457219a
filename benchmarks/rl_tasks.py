"""The agents' returns on MuJoCo, Box2D and MinAtar, with only the task and the budget given.

    .venv/bin/python benchmarks/rl_tasks.py FOLDER [--only=TEXT] [--figure=docs/curves.png]

Each seed is a separate command, whose run stays in FOLDER. So several copies of this script can
share the work, with `taskset` and `--only`. A last call with no `--only` then prints the table.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from timing import spread, trained

COLOURS = {"rl_ppo": "C0", "rl_pqn": "C1", "rl_sac": "C2", "rl_crossq": "C3"}


class Row(NamedTuple):
    """A recipe on a task, for so many environment steps. No default was chosen by its seeds."""

    recipe: str
    environment: str
    steps: int
    seeds: tuple[int, ...] = (101, 102, 103)

    @property
    def task(self) -> str:
        """The environment's id."""
        return self.environment.removeprefix("gymnasium:")

    def name(self, seed: int) -> str:
        """The name of a seed's run folder."""
        return f"{self.recipe}-{self.task}-{seed}"


ROWS = [
    Row("rl_ppo", "gymnasium:LunarLander-v3", 1_000_000),
    Row("rl_ppo", "gymnasium:Hopper-v5", 1_000_000, (102, 103, 104)),
    Row("rl_ppo", "gymnasium:HalfCheetah-v5", 1_000_000, (105, 106, 107)),
    Row("rl_ppo", "gymnasium:BipedalWalker-v3", 2_000_000, (101, 102)),
    Row("rl_sac", "gymnasium:HalfCheetah-v5", 100_000),
    Row("rl_sac", "gymnasium:Walker2d-v5", 100_000),
    Row("rl_sac", "gymnasium:Hopper-v5", 100_000),
    Row("rl_crossq", "gymnasium:Hopper-v5", 100_000),
    Row("rl_pqn", "Breakout-MinAtar", 10_000_000),
    Row("rl_ppo", "Breakout-MinAtar", 10_000_000),
    # No default was chosen on these tasks for these recipes.
    Row("rl_ppo", "gymnasium:Walker2d-v5", 1_000_000),
    Row("rl_crossq", "gymnasium:Walker2d-v5", 100_000, (101,)),
    Row("rl_pqn", "SpaceInvaders-MinAtar", 5_000_000, (101,)),
]


def result_of(row: Row, seed: int, folder: Path) -> dict[str, Any]:
    """Runs a seed, unless it has been run."""
    settings = {"env.name": row.environment, "env.steps": row.steps, "random_seed": seed}
    return trained(folder / row.name(seed), row.recipe, settings)


def table_line(row: Row, folder: Path) -> str:
    """The means over the seeds, and their ranges."""
    results = [result_of(row, seed, folder) for seed in row.seeds]
    minutes = np.mean([result["seconds"] for result in results]) / 60
    best, last = (
        spread([result["metrics"][metric] for result in results])
        for metric in ("test/return", "test/final_return")
    )
    return f"| `{row.recipe}` | {row.task} | {row.steps:,} | {best} | {last} | {minutes:.1f} |"


def curve(run: Path) -> Any:
    """The environment steps and the return of each validation, [2, validations]."""
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    keys = "validation/env_steps", "validation/return"
    return np.array([[row[key] for key in keys] for row in rows if keys[1] in row]).T


def draw(rows: list[Row], folder: Path, path: Path) -> None:
    """A panel for each task and budget: the seeds' mean validation return, within their range."""
    panels = list(dict.fromkeys((row.task, row.steps) for row in rows))
    figure = Figure(figsize=(2.7 * len(panels), 2.8), layout="constrained")
    axes = dict(zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True))
    for row in rows:
        steps, returns = np.stack([curve(folder / row.name(seed)) for seed in row.seeds], axis=1)
        panel = axes[row.task, row.steps]
        colour = COLOURS[row.recipe]
        panel.plot(steps[0], returns.mean(axis=0), color=colour, label=row.recipe)
        panel.fill_between(steps[0], returns.min(0), returns.max(0), color=colour, alpha=0.2, lw=0)
        panel.set(title=row.task, xlabel="environment steps", xlim=(0, row.steps))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.set_xticks([0, row.steps / 2, row.steps])
        panel.legend(loc="lower right", frameon=False)
    axes[panels[0]].set_ylabel("validation return")
    figure.savefig(path, dpi=90)


def main() -> None:
    """Trains what is missing."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="only the runs whose names have this")
    parser.add_argument("--figure", type=Path, help="where to draw the learning curves")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    rows = [
        row._replace(seeds=seeds)
        for row in ROWS
        if (seeds := tuple(seed for seed in row.seeds if arguments.only in row.name(seed)))
    ]
    for row in rows:
        print(table_line(row, arguments.folder), flush=True)
    if arguments.figure:
        draw(rows, arguments.folder, arguments.figure)


if __name__ == "__main__":
    main()
