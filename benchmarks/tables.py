"""A table recipe beside default CatBoost and RealMLP, on tables as people keep them.

    .venv/bin/python benchmarks/tables.py FOLDER [--peer=PYTHON] [--recipe=table_mlp] [--only=A,B]
        [--rows=8000] [--keep=FILE.json] [--config.KEY=VALUE]...

FOLDER has an index.json, which gives each table's "file", its "target" and the columns to "drop".
PYTHON belongs to another environment, with catboost and pytabkit. `--keep` stores the peers'
results, so that they run only once. `--rows` gives a method fewer rows, and tests it on the same.
Seconds are a whole process's on the CPU, with nothing cached.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from timing import command, process, told

PEERS = ("CatBoost", "RealMLP")
MOST_GIVEN = 8000
MOST_TESTED = 5000


def shuffled(folder: Path, about: Mapping[str, Any]) -> pd.DataFrame:
    """The rows that have a target, in the benchmark's order."""
    frame = pd.read_csv(folder / about["file"], header=0 if about.get("header", True) else None)
    frame = frame.rename(columns=str).drop(columns=about["drop"])
    frame = frame.dropna(subset=about["target"])
    frame = frame.iloc[np.random.RandomState(0).permutation(len(frame))]
    return frame.rename(columns=lambda name: f"column {name}" if name.isdecimal() else name)


def split(frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows that a method is given, and the test rows."""
    count = min(MOST_GIVEN, 3 * len(frame) // 4)
    return frame[:count], frame[count : count + MOST_TESTED]


def ours(recipe: str, paths: list[str], target: str, flags: list[str]) -> dict[str, Any]:
    """Trains, and returns the figures of the test."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        settings = {"path": paths[0], "test_path": paths[1], "target": target}
        words = [f"--config.data.{key}={value}" for key, value in settings.items()]
        words += [f"--config={recipe}", f"--config.checkpoint_dir={run}", *flags]
        cost = command("train", *words, HAIKU_MODELS_CACHE=f"{scratch}/cache")
        result = json.loads((run / "result.json").read_text())
        rows = pd.read_csv(run / "test_predictions.csv").sort_values("prediction")
    covered = rows.target.between(rows.lower, rows.upper).to_numpy()
    return {
        "rmse": result["metrics"]["test/rmse"],
        "linear": result["baselines"]["linear"]["test/rmse"],
        "seconds": cost.cpu_seconds,
        "coverage": covered.mean(),
        "least": min(fifth.mean() for fifth in np.array_split(covered, 5)),
        "width": (rows.upper - rows.lower).mean(),
    }


def peer(python: str, name: str, paths: list[str], target: str) -> dict[str, float]:
    """Returns a peer's RMSE and seconds."""
    cost = process(python, Path(__file__).parent / "peers/table_models.py", name, *paths, target)
    return told(cost.printed) | {"seconds": cost.cpu_seconds}


def number(value: float) -> str:
    """Formats a number to four digits."""
    return f"{float(f'{value:.4g}'):,g}"


def main() -> None:
    """Prints a Markdown table, and the geometric mean of the ratios."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer")
    parser.add_argument("--recipe", default="table_mlp")
    parser.add_argument("--only", default="")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--keep", type=Path)
    arguments, flags = parser.parse_known_args()
    index = json.loads((arguments.folder / "index.json").read_text())
    keep = arguments.keep
    peers = json.loads(keep.read_text()) if keep and keep.exists() else {}
    heads = ["Table", "Ours", *PEERS, "Ratio", "Linear", "Coverage", "Least fifth", "Width"]
    print("| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    ratios = []
    seconds = np.zeros(2)
    for name in arguments.only.split(",") if arguments.only else index:
        target = index[name]["target"]
        target = f"column {target}" if target.isdecimal() else target
        with tempfile.TemporaryDirectory() as scratch:
            paths = [f"{scratch}/given.csv", f"{scratch}/test.csv"]
            given, test = split(shuffled(arguments.folder, index[name]))
            given[: arguments.rows].to_csv(paths[0], index=False)
            test.to_csv(paths[1], index=False)
            if arguments.peer and name not in peers:
                peers[name] = {side: peer(arguments.peer, side, paths, target) for side in PEERS}
            if keep:
                keep.write_text(json.dumps(peers))
            result = ours(arguments.recipe, paths, target, flags)
        sides = [result, *peers.get(name, {}).values()]
        cells = [f"{number(side['rmse'])} ({side['seconds']:.0f} s)" for side in sides]
        cells += [""] * (1 + len(PEERS) - len(sides))
        ratios.append(result["rmse"] / min((side["rmse"] for side in sides[1:]), default=np.nan))
        seconds += [side["seconds"] for side in (result, sides[-1])]
        cells += [f"{ratios[-1]:.3f}", number(result["linear"])]
        cells += [f"{result['coverage']:.1%}", f"{result['least']:.1%}", number(result["width"])]
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)
    print(f"Geometric mean of the ratios: {np.exp(np.log(ratios).mean()):.3f}", file=sys.stderr)
    print("Seconds: {:.0f}, and the last peer's {:.0f}".format(*seconds), file=sys.stderr)


if __name__ == "__main__":
    main()
