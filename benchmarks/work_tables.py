"""`table_mlp` on claim counts and on tables with free text, beside peers with their defaults.

    .venv/bin/python benchmarks/work_tables.py FOLDER [--peer=PYTHON] [--only=A,B]
        [--config.KEY=VALUE]...

FOLDER has the tables of `TABLES`, as Parquet. PYTHON belongs to another environment, with catboost
and skrub. Seconds are a whole process's on the clock, with nothing cached.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from timing import command, process, told

import haiku_models

ROWS_EXPLAINED = 1000


class Table(NamedTuple):
    """What to predict. A table with an `exposure` is scored by deviance, and others by RMSE."""

    target: str
    exposure: str = ""
    most_given: int = 8000


TABLES = {
    "fremtpl2freq": Table("ClaimNb", "Exposure", most_given=10**9),
    "wine_pl": Table("price"),
    "wine_vivino_price": Table("Price"),
}
PEERS = "CatBoost", "HistGradientBoosting"


def ours(table: Table, paths: list[str], flags: list[str]) -> list[str]:
    """Trains, and returns the cells for the score, the coverage, the totals and `explain`."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        settings = {"path": paths[0], "test_path": paths[1], "target": table.target}
        settings |= {"exposure": table.exposure} if table.exposure else {}
        words = [f"--config.data.{key}={value}" for key, value in settings.items()]
        words += ["--config=table_mlp", f"--config.checkpoint_dir={run}", *flags]
        cost = command("train", *words, HAIKU_MODELS_CACHE=f"{scratch}/cache")
        metrics = json.loads((run / "result.json").read_text())["metrics"]
        rows = pd.read_parquet(paths[0])[:ROWS_EXPLAINED]
        began = time.perf_counter()
        haiku_models.load(run).explain(rows)
        explained = time.perf_counter() - began
    score = metrics["test/deviance"] * 100 if table.exposure else metrics["test/rmse"]
    totals = f"{metrics['test/predicted_over_actual']:.3f}" if table.exposure else ""
    coverage = f"{metrics['test/coverage']:.1%}"
    return [f"{score:.4g} ({cost.seconds:.0f} s)", coverage, totals, f"{explained:.1f} s"]


def peer(python: str, name: str, table: Table, paths: list[str]) -> str:
    """Returns a peer's cell."""
    script = Path(__file__).parent / "peers/work_models.py"
    cost = process(python, script, name, *paths, table.target, table.exposure)
    return f"{told(cost.printed)['score']:.4g} ({cost.seconds:.0f} s)"


def main() -> None:
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer")
    parser.add_argument("--only", default="")
    arguments, flags = parser.parse_known_args()
    peers = PEERS if arguments.peer else ()
    heads = ["Table", *peers, "Ours", "Coverage", "Predicted over actual", "Explain"]
    print("| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    for name in arguments.only.split(",") if arguments.only else TABLES:
        table = TABLES[name]
        frame = pd.read_parquet(arguments.folder / f"{name}.parquet")
        frame = frame.iloc[np.random.RandomState(0).permutation(len(frame))]
        count = min(table.most_given, 3 * len(frame) // 4)
        with tempfile.TemporaryDirectory() as scratch:
            paths = [f"{scratch}/given.parquet", f"{scratch}/test.parquet"]
            frame[:count].to_parquet(paths[0], index=False)
            frame[count:].to_parquet(paths[1], index=False)
            cells = [peer(arguments.peer, side, table, paths) for side in peers]
            print(f"| {name} | " + " | ".join(cells + ours(table, paths, flags)) + " |", flush=True)


if __name__ == "__main__":
    main()
