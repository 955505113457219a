"""The time of `predict`, beside scikit-learn's boosting on the same frame; and of distilling.

    .venv/bin/python benchmarks/predicting.py FOLDER [TABLE]...

FOLDER is as for tables.py, whose split this takes. The sides take turns, and each figure is a
median. Categories are of pandas' `category` dtype, as boosting needs. The last column gives the
test RMSE and the coverage of the ensemble, and then of its distilled network.
"""

import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from tables import shuffled, split

import haiku_models as hm
from haiku_models.estimators import Regressor

TABLES = ("abalone", "bike_sharing", "california", "cpu_act", "diamonds", "king_county")
MANY_ROWS = 200_000
TURNS = 7


def medians(calls: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """The seconds of each call, after one to compile."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(TURNS):
        for name, call in calls.items():
            call()
            for _ in range(repeats):
                began = time.perf_counter()
                call()
                seconds[name].append(time.perf_counter() - began)
    return {name: float(np.median(values)) for name, values in seconds.items()}


def by_onnx(model: Any, path: Path, rows: pd.DataFrame) -> Callable[[], Any]:
    """Exports a model, and returns a call of its file on arrays that are ready."""
    model.export(path)
    session = onnxruntime.InferenceSession(path)
    dtypes = {"tensor(string)": object, "tensor(float)": np.float32}
    given = {}
    for each in session.get_inputs():
        column = rows[each.name].astype(str) if each.type == "tensor(string)" else rows[each.name]
        given[each.name] = column.to_numpy(dtypes[each.type])
    return lambda: session.run(None, given)


def measure(frame: pd.DataFrame, target: str, scratch: Path) -> str:
    """Returns a table's row of the benchmark."""
    texts = frame.select_dtypes(exclude="number").columns
    given, test = split(frame.astype(dict.fromkeys(texts, "category")))
    inputs, new = (part.drop(columns=target) for part in (given, test))
    boosting = HistGradientBoostingRegressor().fit(inputs, given[target])
    estimator = Regressor(checkpoint_dir=scratch / "run").fit(inputs, given[target])
    model = hm.load(scratch / "run")
    began = time.perf_counter()
    student = model.distilled(inputs)
    distilling = time.perf_counter() - began
    row, many = new[:1], new.sample(MANY_ROWS, replace=True, random_state=0)
    one = {
        "boosting": lambda: boosting.predict(row),
        "load": lambda: model.predict(row),
        "estimator": lambda: estimator.predict(row),
        "onnx": by_onnx(model, scratch / "model.onnx", row),
    }
    large = {
        "boosting": lambda: boosting.predict(many),
        "load": lambda: model.predict(many),
        "distilled": lambda: student.predict(many),
    }
    cells = []
    for found, unit, scale in ((medians(one, 100), "ms", 1e3), (medians(large, 1), "s", 1)):
        peer = found.pop("boosting")
        cells += [f"{peer * scale:.2f} {unit}"]
        cells += [f"{x * scale:.2f} {unit} ({x / peer:.2f})" for x in found.values()]
    scores = []
    for each in (model, student):
        predicted = each.predict(new)
        rmse = np.sqrt(np.mean((predicted.prediction - test[target]) ** 2))
        scores.append(
            f"{rmse:.5g}, {test[target].between(predicted.lower, predicted.upper).mean():.1%}"
        )
    kinds = f"{inputs.shape[1] - len(texts)}, {len(texts)}"
    return " | ".join([kinds, *cells, *scores, f"{distilling:.0f} s"])


def main(folder: str, *names: str) -> None:
    """Prints a row for each table."""
    warnings.simplefilter("ignore")
    index = json.loads(Path(folder, "index.json").read_text())
    for name in names or TABLES:
        target = index[name]["target"]
        frame = shuffled(Path(folder), index[name])
        with tempfile.TemporaryDirectory() as scratch:
            row = measure(frame, target if target in frame else f"column {target}", Path(scratch))
        print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
