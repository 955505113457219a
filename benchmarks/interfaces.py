"""Each command and each Python call that users make, on a table of yours and on an environment.

    .venv/bin/python benchmarks/interfaces.py table FILE.csv TARGET [--peer=PYTHON]
    .venv/bin/python benchmarks/interfaces.py agent NAME [--steps=N]
    .venv/bin/python benchmarks/interfaces.py check MODEL

Each is timed twice: with an empty cache, and again. A command is a whole process. Python calls
share a process, so their second time is that of a notebook's second cell. --peer has catboost.
"""

import argparse
import contextlib
import functools
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from timing import command, process

FEW_ROWS = 300
TRIALS = "--over=optimizer.learning_rate=0.01,0.02,0.03,0.04"
_CATBOOST = """
import sys, time, catboost, pandas
rows = pandas.read_csv(sys.argv[1])
target = rows.pop(sys.argv[2])
texts = list(rows.select_dtypes(exclude="number"))
rows = rows.fillna(dict.fromkeys(texts, "missing"))
began = time.perf_counter()
model = catboost.CatBoostRegressor(cat_features=texts, verbose=False, allow_writing_files=False)
model.fit(rows, target)
print(time.perf_counter() - began)
"""


def twice(name: str, work: Callable[[int], Any]) -> None:
    """Prints the seconds of `work(0)` and of `work(1)`."""
    cells = []
    for number in range(2):
        began = time.perf_counter()
        work(number)
        cells.append(f"{time.perf_counter() - began:.2f}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def commands(*lines: str) -> None:
    """Times commands, in which {} stands for the round."""
    for line in lines:
        twice(f"`{line}`", lambda number, line=line: command(*line.format(number).split()))


def table(file: Path, target: str, peer: str | None) -> None:
    """Trains `table_mlp` with its defaults, and uses the run in every way."""
    frame = pd.read_parquet(file) if file.suffix == ".parquet" else pd.read_csv(file)
    frame = frame.sample(frac=1, random_state=0).rename(columns={target: "y"})
    for name, count in {"all": len(frame), "few": FEW_ROWS, "one": 1}.items():
        frame[:count].to_csv(f"{name}.csv", index=False)
    recipe = "--config=table_mlp --config.data.target=y"
    commands(
        f"train {recipe} --config.data.path=all.csv --config.checkpoint_dir=run{{}}",
        "predict run0 one.csv",
        "predict run0 all.csv",
        "explain run0 few.csv",
        "evaluate run0 all.csv",
        "export run0 --output=model{}.onnx",
        "report run0",
        "report run0 run1",
        f"sweep {recipe} --config.data.path=few.csv --config.checkpoint_dir=sweep{{}} {TRIALS}",
    )
    import haiku_models as hm
    from haiku_models.estimators import Regressor

    warnings.simplefilter("ignore")
    inputs = frame.drop(columns="y")
    few = [slice(FEW_ROWS), slice(FEW_ROWS, 2 * FEW_ROWS)]
    twice("`Regressor.fit`, 300 rows", lambda n: Regressor().fit(inputs[few[n]], frame.y[few[n]]))
    train = functools.partial(hm.train, "table_mlp", {"data.target": "y"})
    twice("`hm.train`, 300 rows", lambda number: train(data=frame[few[number]]))
    twice("`hm.load`, and one row", lambda number: hm.load(f"run{number}").predict(inputs[:1]))
    for name in ("all.csv", "few.csv") if peer else ():
        cost = process(peer, "-c", _CATBOOST, name, "y")
        print(f"CatBoost on {name}: {float(cost.printed):.2f} s, in a process of {cost}")
    print("pandas reads all.csv in", process(sys.executable, "-c", _reading("all.csv")))


def agent(name: str, steps: int) -> None:
    """Trains `rl_ppo`, and uses the run in every way."""
    recipe = f"--config=rl_ppo --config.env.name={name} --config.env.steps={steps}"
    commands(
        f"train {recipe} --config.checkpoint_dir=run{{}}",
        "evaluate run0",
        "sample run0 --output=episode{}.gif",
        "export run0 --output=policy{}.onnx",
        "report run0",
    )


def _reading(file: str) -> str:
    return f"import pandas; pandas.read_csv({file!r})"


def main() -> None:
    """Prints a row of a table as each is timed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("table", "agent", "check"))
    parser.add_argument("name")
    parser.add_argument("target", nargs="?")
    parser.add_argument("--peer", type=os.path.abspath)
    parser.add_argument("--steps", type=int, default=200_000)
    arguments = parser.parse_args()
    file = Path(arguments.name).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["HAIKU_MODELS_CACHE"] = f"{scratch}/cache"
        print("| Call | Seconds at first | Again |\n|---|---|---|")
        if arguments.kind == "table":
            table(file, arguments.target, arguments.peer)
        elif arguments.kind == "agent":
            agent(arguments.name, arguments.steps)
        else:
            commands(f"check {arguments.name}")


if __name__ == "__main__":
    main()
